"""`trace step`: the documents of one step, with the worst first."""

import json
import math
from collections import defaultdict
from itertools import islice
from typing import Any

from lakemill.errors import UsageError
from lakemill.lineage.documents import DocumentNamer
from lakemill.lineage.losses import SampleLosses
from lakemill.lineage.replay import Reading, Replay
from lakemill.registry.model_records import ModelRecord
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.records import DamagedFile


class TokenSpan(Record):
    sample: int  # its row in the global batch
    position: int  # within the sample
    start: int  # within the document
    tokens: int
    loss: float | None  # the whole sample's, in nats a token; None if it is unknown, or was not finite


class StepDocument(Record):
    doc_id: str | None
    key: str | None = None
    origin: str | None
    source: str
    erased: bool = False
    tokens: int
    loss: float | None  # that of its worst sample
    spans: list[TokenSpan]
    metadata: dict[str, Any] = {}


class StepTrace(Record):
    step: int
    loss: float | None
    spike: bool
    skipped: bool = False  # it read these documents, and changed nothing
    documents: list[StepDocument]


def trace_steps(home: Home, record: ModelRecord, steps: list[int], name_documents: DocumentNamer) -> list[StepTrace]:
    for step in steps:
        if not 1 <= step <= record.trained.steps:
            raise UsageError(f"This model has no step {step}: its steps are 1 to {record.trained.steps:,}.")
    replay = Replay(home, record)
    traces = [_trace(home, record, replay, step) for step in steps]
    wanted = {(each.source, each.doc_id) for trace in traces for each in trace.documents if each.doc_id}
    names = name_documents(home, record.curated.snapshot_id, wanted)

    def named(document: StepDocument) -> StepDocument:
        name = names.get((document.source, document.doc_id or ""))
        return document.model_copy(update=name.model_dump()) if name else document

    return [trace.model_copy(update={"documents": list(map(named, trace.documents))}) for trace in traces]


def _trace(home: Home, record: ModelRecord, replay: Replay, step: int) -> StepTrace:
    folder = record.trained.sample_losses
    stored = SampleLosses(home.locate(folder)).of(step) if folder else None
    losses = [None] * replay.plan.global_batch if stored is None else list(map(_finite, stored.tolist()))
    by_document: dict[str, list[Reading]] = defaultdict(list)
    for reading in replay.readings(step):
        by_document[reading.place].append(reading)
    documents = []
    for place, readings in by_document.items():
        spans = [TokenSpan(**vars(reading), loss=losses[reading.sample]) for reading in readings]
        spans.sort(key=_severity, reverse=True)
        doc_id, source = readings[0].doc_id, readings[0].source
        tokens, origin = sum(span.tokens for span in spans), None if doc_id else place
        documents.append(
            StepDocument(doc_id=doc_id, origin=origin, source=source, tokens=tokens, loss=spans[0].loss, spans=spans)
        )
    documents.sort(key=lambda document: _severity(document.spans[0]), reverse=True)
    loss = None if stored is None else _finite(float(stored.mean(dtype=float)))
    if record.recipe["train"].get("mask_documents") or any(stream.packed for stream in replay.plan.streams):
        loss = _logged_loss(home, record, step)  # the samples count different numbers of targets
    spike, skipped = step in record.trained.spikes, step in record.trained.skipped_steps
    return StepTrace(step=step, loss=loss, spike=spike, skipped=skipped, documents=documents)


def _logged_loss(home: Home, record: ModelRecord, step: int) -> float | None:
    try:
        with home.locate(record.trained.metrics).open() as lines:
            return json.loads(next(islice(lines, step - 1, None))).get("loss")
    except (FileNotFoundError, StopIteration, ValueError):
        raise DamagedFile.at(record.trained.metrics) from None


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None


def _severity(span: TokenSpan) -> tuple[float, int]:
    """Rank a span by its sample's loss, and among the spans of one sample by how much of it they fill."""
    return math.inf if span.loss is None else span.loss, span.tokens
