"""The held-out documents that a run's models are scored on."""

from collections import defaultdict
from dataclasses import dataclass, replace

import pyarrow.parquet as pq

from lakemill.errors import UsageError
from lakemill.pipeline.stage import StageContext
from lakemill.storage.artifacts import Curated, Trained


@dataclass(frozen=True, order=True)
class HeldOutDocument:
    doc_id: str
    source: str
    text: str


def held_out_documents(context: StageContext) -> list[HeldOutDocument]:
    """Sample each source's held-out text up to the configured size: the lowest ids, which are stable hashes."""
    files = [
        *context.result(Curated).held_out_files,
        *context.result(Trained).held_out_files,
    ]
    budget = max(int(context.config.evaluate.max_megabytes_per_source * 1e6), 1)
    by_source: dict[str, list[HeldOutDocument]] = defaultdict(list)
    for uri in files:
        with context.home.locate(uri).open() as file:
            # Arrow's threads stay out of it: one that still holds Python's bytes at exit aborts the process.
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for batch in parquet.iter_batches(4096, columns=["doc_id", "source", "text"], use_threads=False):
                for row in batch.to_pylist():
                    by_source[row["source"]].append(HeldOutDocument(**row))
                by_source.update({name: _first(documents, budget) for name, documents in by_source.items()})
    chosen = [_cut(document, budget) for name in sorted(by_source) for document in by_source[name] if document.text]
    if not chosen:
        raise UsageError("No document is held out, so the model cannot be scored. Raise curate.validation_fraction.")
    return chosen


def _first(documents: list[HeldOutDocument], budget: int) -> list[HeldOutDocument]:
    kept = []
    for document in sorted(documents):
        if budget <= 0:
            break
        kept.append(document)
        budget -= len(document.text.encode())
    return kept


def _cut(document: HeldOutDocument, budget: int) -> HeldOutDocument:
    return replace(document, text=document.text[:budget])
