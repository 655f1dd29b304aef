"""The held-out documents that a run's models are scored on."""

from collections import defaultdict
from dataclasses import dataclass, replace

import pyarrow.parquet as pq

from lakemill.artifacts import Curated, Trained
from lakemill.errors import UsageError
from lakemill.stage import StageContext


@dataclass(frozen=True, order=True)
class Document:
    doc_id: str
    source: str
    text: str


def held_out_documents(context: StageContext) -> list[Document]:
    """Up to the configured size from each source. Taking the lowest ids, which are hashes, gives a stable sample."""
    files = [
        *context.upstream["curate"].read(Curated).held_out_files,
        *context.upstream["train"].read(Trained).held_out_files,
    ]
    budget = max(int(context.config.evaluate.max_megabytes_per_source * 1e6), 1)
    by_source: dict[str, list[Document]] = defaultdict(list)
    for uri in files:
        with context.home.locate(uri).open() as file:
            for batch in pq.ParquetFile(file).iter_batches(4096, columns=["doc_id", "source", "text"]):
                for row in batch.to_pylist():
                    by_source[row["source"]].append(Document(**row))
                by_source.update({name: _first(documents, budget) for name, documents in by_source.items()})
    chosen = [_cut(document, budget) for name in sorted(by_source) for document in by_source[name] if document.text]
    if not chosen:
        raise UsageError("No document is held out, so the model cannot be scored. Raise curate.validation_fraction.")
    return chosen


def _first(documents: list[Document], budget: int) -> list[Document]:
    kept = []
    for document in sorted(documents):
        if budget <= 0:
            break
        kept.append(document)
        budget -= len(document.text.encode())
    return kept


def _cut(document: Document, budget: int) -> Document:
    return replace(document, text=document.text[:budget])
