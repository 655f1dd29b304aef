"""The split's history, which keeps what a model trained on from ever being held out."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.table import Table

from lakemill.indexed.doc_ids import DamagedDocIds, doc_ids_of
from lakemill.pipeline.results import StoredResults
from lakemill.registry.model_records import all_model_records
from lakemill.storage.artifacts import Curated
from lakemill.storage.problems import Depth, Flaw, Problem, Repairs, Survey
from lakemill.storage.records import DamagedFile
from lakemill_etl.curation.rules import id_words
from lakemill_etl.curation.split import history
from lakemill_etl.curation.split.assignment import HISTORY, RESERVED, TRAIN, VALIDATION
from lakemill_etl.integrity.registration import UNDONE
from lakemill_etl.integrity.snapshots import SnapshotReader, part_flaw
from lakemill_etl.tables.parts import read_part, write_part
from lakemill_etl.tables.store import Tables

_OUTLOOK = "makes the split's history again from `curated` and the models' shards"


def problems(survey: Survey, tables: Tables, curated: Table) -> Iterator[Problem]:
    mend = partial(_rebuild, survey.depth)
    flaws: dict[str, Flaw]
    try:
        parts = history.read_history(tables, curated).parts
        flaws = {part.uri: flaw for part in parts if (flaw := part_flaw(survey, part))}
    except DamagedFile:
        uri = curated.properties[history.PROPERTY]
        flaws = {uri: survey.flaw(uri) or "damaged"}
    for uri, flaw in flaws.items():
        yield Problem.of(f"{uri}, of the split's history, is {flaw}.", flaw, _OUTLOOK, mend, stops_runs=True)
    if not flaws and (tables.folder("curated") / "metadata" / UNDONE).exists():
        yield Problem("The split's history lacks the last curation.", _OUTLOOK, mend, stops_runs=True)


def _rebuild(depth: Depth, repairs: Repairs) -> None:
    home, tables = repairs.home, Tables(repairs.home)
    with tables.writers_lease():
        curated, survey = tables.load("curated"), Survey(home, depth)
        if not list(problems(survey, tables, curated)):
            return
        seen = pa.concat_tables([HISTORY.empty_table(), *_evidence(survey, tables, curated)])
        trained = seen.filter(pc.equal(seen["state"], TRAIN))["doc_id"].combine_chunks()
        doc_ids = pa.chunked_array([pc.unique(seen["doc_id"]).sort()])
        by_id = id_words(doc_ids)[:, 1] < home.config.curate.validation_fraction * 2**32
        states = np.where(pc.is_in(doc_ids, trained).to_numpy(), TRAIN, np.where(by_id, VALIDATION, RESERVED))
        rows = pa.table([doc_ids, pa.array(states, pa.string())], schema=HISTORY)
        for file, _ in StoredResults(home, Curated.stage).manifests():  # each was made under the lost history
            file.delete()
        parts = write_part(tables.folder("curated") / "splits", rows, HISTORY, ("splits",))
        with tables.errors(), curated.transaction() as transaction:
            transaction.set_properties(history.write_history(tables, history.SplitHistory(parts=parts)))
        (tables.folder("curated") / "metadata" / UNDONE).delete()


def _evidence(survey: Survey, tables: Tables, curated: Table) -> Iterator[pa.Table]:
    """Yield documents with a split that each has been in."""
    home, reader = survey.home, SnapshotReader(survey, curated)
    with suppress(DamagedFile):
        for part in history.read_history(tables, curated).parts:
            if not reader.flaw(part):
                yield from (rows.cast(HISTORY) for rows in read_part(home.locate(part.uri)))
    for part in {part for snapshot in curated.snapshots() for part in reader.read(snapshot).parts}:
        for rows in read_part(home.locate(part.uri), ["doc_id", "split"]):
            yield rows.rename_columns(HISTORY.names).cast(HISTORY)
    for shard in {shard for record in all_model_records(home) for shard in record.tokenized.shards}:
        with suppress(DamagedDocIds):
            text = doc_ids_of(home, [shard]).tobytes().hex()
            doc_ids = [text[start : start + 32] for start in range(0, len(text), 32)]
            yield pa.table([doc_ids, [shard.split] * len(doc_ids)], schema=HISTORY)
