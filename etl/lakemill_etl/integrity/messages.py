"""Getting back a topic's lost rows: from files that the table no longer lists, and then from the broker."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.config.sources import Source
from lakemill.lineage.erasures import Blocklist
from lakemill.storage.hashing import digest
from lakemill.storage.problems import Repairs
from lakemill.storage.records import DamagedFile
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.integrity.ledgers import configured, count_rows
from lakemill_etl.readers.rows import MEGABYTE, ReadOptions
from lakemill_etl.streaming.batch import MessageBatch
from lakemill_etl.streaming.earlier_rows import rows_with_keys
from lakemill_etl.streaming.position import blank_ledger, input_name, is_recreated, partitions_of
from lakemill_etl.streaming.topic import PositionLost, Topic
from lakemill_etl.streaming.values import MessageReader
from lakemill_etl.tables.parts import PartFile, PartWriter, below, read_part, write_part
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables


class _Offsets:
    """The offsets of each input that have a row, in either table."""

    def __init__(self, ledger: Ledger) -> None:
        self._ends = {name: item.offset for name, item in ledger.inputs.items()}
        self._held: dict[str, list[np.ndarray]] = {name: [np.empty(0, np.int64)] for name in ledger.inputs}

    def take_new(self, rows: pa.Table) -> pa.Table:
        """Return the rows that the ledger has passed and that no table has, and count them as held."""
        rows, fresh = below(rows, self._ends), [rows.slice(0, 0)]
        for name in pc.unique(rows["input"]).to_pylist():
            own = rows.filter(pc.equal(rows["input"], name))
            fresh.append(own.filter(~np.isin(own["position"].to_numpy(), np.concatenate(self._held[name]))))
            self._held[name].append(fresh[-1]["position"].to_numpy())
        return pa.concat_tables(fresh)


def recover_messages(
    tables: Tables, name: str, ledger: Ledger, whole: list[PartFile], repairs: Repairs
) -> tuple[Ledger, list[PartFile]]:
    """Return the ledger as it is to be, and the files of the rows that were found again."""
    offsets, locate = _Offsets(ledger), tables.home.locate
    for part in [*whole, *ledger.rejects]:
        offsets.take_new(pa.concat_tables(read_part(locate(part.uri), ["input", "position"])))
    blocklist, source = Blocklist.read(tables.home, name), configured(tables.home, name)
    with PartWriter(tables.data("raw"), SCHEMAS["raw"], (name,)) as raw:
        for rows in _unlisted_rows(tables, name, {part.uri for part in whole}):
            pairs = zip(rows["doc_id"].to_pylist(), rows["key"].to_pylist(), strict=True)
            raw.write(offsets.take_new(rows.filter(pa.array([not blocklist.blocks(*pair) for pair in pairs]))))
    found = list(raw.parts)
    with PartWriter(tables.data("rejects"), SCHEMAS["rejects"], (name,)) as rejects:
        if source and source.kafka and _reads_alike(source, ledger):
            for batch, generation in _read_topic(tables, source, ledger, blocklist):
                batch.complete(partial(rows_with_keys, tables, whole + found))
                accepted, rejected = batch.tables(name, generation)
                found += write_part(tables.data("raw"), offsets.take_new(accepted), SCHEMAS["raw"], (name,))
                rejects.write(offsets.take_new(rejected))
    counts, inputs = count_rows(tables, whole + found), dict(ledger.inputs)
    for partition, item in ledger.inputs.items():
        now = counts.get(partition, InputProgress())
        if now.accepted < item.accepted:
            repairs.note_lost(
                f"{item.accepted - now.accepted:,} messages of {partition} before offset {item.offset}, which the "
                f'topic of source "{name}" no longer has.'
            )
        if (now.accepted, now.text_bytes) != (item.accepted, item.text_bytes):
            changes = {"accepted": now.accepted, "text_bytes": now.text_bytes, "digest": digest(now.digest)}
            inputs[partition] = item.model_copy(update=changes)
    return ledger.model_copy(update={"inputs": inputs, "rejects": ledger.rejects + rejects.parts}), found


def _reads_alike(source: Source, ledger: Ledger) -> bool:
    blank = blank_ledger(source)
    return (blank.place, blank.reading) == (ledger.place, ledger.reading)


def _unlisted_rows(tables: Tables, name: str, listed: set[str]) -> Iterator[pa.Table]:
    """Read the source's other files, the newest first: those that were merged, or that a lost manifest listed."""
    files = [info for info in tables.data("raw").walk() if info.uri.endswith(f"/{name}.parquet")]
    for info in sorted(files, key=lambda info: -info.modified):
        with suppress(DamagedFile):
            if info.uri not in listed:
                yield from read_part(tables.home.locate(info.uri))


def _read_topic(
    tables: Tables, source: Source, ledger: Ledger, blocklist: Blocklist
) -> Iterable[tuple[MessageBatch, int]]:
    """Yield, in batches with their generation, all the messages that the ledger has passed and the broker has."""
    assert source.kafka
    config, known = tables.home.config, partitions_of(ledger)
    reader = MessageReader(source, ReadOptions.of(source, config.ingest))
    with Topic(source) as topic:
        bounds = topic.bounds()
        if is_recreated(topic, ledger, bounds):
            return
        for number, item in known.items():
            batch = MessageBatch(reader, blocklist)
            offset, progressed = bounds[number].earliest, time.monotonic()
            topic.seek({number: offset})
            while offset < item.offset:
                try:
                    batch.add(input_name(ledger, number), topic.poll().get(number, []))
                    position = topic.position(number) or offset
                except PositionLost:  # retention has moved on meanwhile
                    topic.seek({number: (position := topic.bounds()[number].earliest)})
                if position > offset:
                    offset, progressed = position, time.monotonic()
                elif time.monotonic() - progressed > source.kafka.timeout_seconds:
                    raise topic.failure(TimeoutError())
                if offset >= item.offset or batch.size >= config.ingest.commit_megabytes * MEGABYTE:
                    yield batch, item.generation
                    batch = MessageBatch(reader, blocklist)
