"""Messages that have been read and not yet committed."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from kafka.consumer.fetcher import ConsumerRecord

from lakemill.lineage.erasures import Blocklist
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.ingestion.outcome import Tally, erased
from lakemill_etl.readers.rows import ParsedDocument, Reject
from lakemill_etl.streaming.debezium import StoredRow
from lakemill_etl.streaming.earlier_rows import KeyHistory
from lakemill_etl.streaming.position import message_digest
from lakemill_etl.streaming.values import (
    ROW,
    TOMBSTONE,
    JoinedDocument,
    LeftOut,
    MessageReader,
    MessageRow,
    PartialUpdate,
)
from lakemill_etl.tables.schemas import SCHEMAS

_ROW_OVERHEAD = 300
_LAST_MILLISECOND = 253_402_300_799_999  # of the year 9999; producers may write any number

_Stored = tuple[ConsumerRecord, str | None, ParsedDocument, str | None]  # with its key, and its field sizes
FindRows = Callable[[Collection[str]], Iterable[pa.Table]]  # gives the committed rows that have these update keys


class _Run(NamedTuple):
    """Some of one partition's messages, with what goes into `raw` for each."""

    messages: Sequence[ConsumerRecord]
    keys: Sequence[str | None]
    rows: Sequence[ParsedDocument]
    field_sizes: Sequence[str | None]


@dataclass
class _Columns:
    """The rows for `raw`, by column. Texts become Arrow at once, so that the next poll reuses their memory."""

    texts: list[pa.Array] = field(default_factory=list)
    doc_ids: list[str] = field(default_factory=list)
    value_ids: list[str | None] = field(default_factory=list)
    message_keys: list[str | None] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    times: list[int | None] = field(default_factory=list)
    metadata: list[str | None] = field(default_factory=list)
    field_sizes: list[str | None] = field(default_factory=list)

    def extend(self, name: str, run: _Run) -> int:
        """Append one partition's rows, and return the size of their text."""
        messages, keys, rows, field_sizes = run
        _, doc_ids, value_ids, texts, metadata, *_ = zip(*rows, strict=True)
        self.texts.append(pa.array(texts, pa.large_binary()).view(pa.large_string()))
        self.doc_ids += doc_ids
        self.value_ids += value_ids
        self.message_keys += keys
        self.inputs += [name] * len(rows)
        self.offsets += [message.offset for message in messages]
        self.times += [message.timestamp for message in messages]
        self.metadata += metadata
        self.field_sizes += field_sizes
        return sum(map(len, texts))

    def as_arrow(self, source: str, generation: int, reader: MessageReader) -> pa.Table:
        if not self.texts:
            return SCHEMAS["raw"].empty_table()
        keys, ids, inputs = (pa.array(each, pa.string()) for each in (self.message_keys, self.value_ids, self.inputs))
        offsets, times = pa.array(self.offsets, pa.int64()), pa.array(self.times, pa.int64())
        plausible = pc.and_(pc.greater_equal(times, 0), pc.less_equal(times, _LAST_MILLISECOND))
        text = pa.chunked_array(self.texts)
        columns = {
            "doc_id": pa.array(self.doc_ids, pa.string()),
            "key": pc.coalesce(ids, keys) if reader.options.id_field else pc.coalesce(keys, ids),
            "origin": pc.binary_join_element_wise(inputs, offsets.cast(pa.string()), "@"),
            "text": text,
            "source": pa.repeat(source, len(text)),
            "input": inputs,
            "position": offsets,
            "generation": pa.repeat(generation, len(text)),
            "update_key": pc.coalesce(keys, ids) if reader.updates_by_id else keys,
            "timestamp": pc.if_else(plausible, times, None).cast(pa.timestamp("ms", "UTC")),
            "tombstone": pc.equal(pc.binary_length(text), 0),  # no document is empty
            "metadata": pa.array(self.metadata, pa.large_string()),
            "field_sizes": pa.array(self.field_sizes, pa.string()),
        }
        return pa.table(columns)


class MessageBatch:
    def __init__(self, reader: MessageReader, blocklist: Blocklist) -> None:
        self._reader, self._blocklist = reader, blocklist
        self._raw = _Columns()
        self._rejects = RowBuffer("rejects", ("origin", "reason", "detail", "input", "position"))
        self._partial: list[tuple[str, ConsumerRecord, str | None, PartialUpdate]] = []
        self._stored: Counter[str] = Counter()  # each partition's rows for `raw`
        self._text_bytes: Counter[str] = Counter()
        self._last_stored: dict[str, int] = {}
        self._last: dict[str, ConsumerRecord] = {}
        self.tally = Tally()
        self.opened: float | None = None  # when its first message came
        self.size = 0

    @property
    def has_documents(self) -> bool:
        return self._text_bytes.total() > 0

    def add(self, name: str, messages: list[ConsumerRecord]) -> None:
        """Parse one partition's messages. Call `complete` once the batch has them all."""
        if not messages:
            return
        self._last[name] = messages[-1]
        self.opened = self.opened or time.monotonic()
        self.size += len(messages) * _ROW_OVERHEAD
        keys, rows = self._reader.keys(messages), list[Any](map(self._reader.read, messages))
        if self._reader.options.is_plain and not self._blocklist and set(map(type, rows)) == {ParsedDocument}:
            self.tally.accepted += len(rows)
            self._store(name, _Run(messages, keys, rows, [None] * len(rows)))
        else:
            self._sort_out(name, messages, keys, rows)

    def complete(self, find_rows: FindRows) -> None:
        """Settle the updates that left a column out, each with the row that it replaces."""
        waiting, self._partial = self._partial, []
        if not waiting:
            return
        wanted = {key or update.key or "" for _, _, key, update in waiting}
        history = KeyHistory(wanted)
        for rows in [*find_rows(wanted), self._raw.as_arrow("", 0, self._reader)]:
            history.extend(rows)
        for name, message, key, update in waiting:
            place = key or update.key or "", name, message.offset, message.timestamp or 0
            row = self._reader.complete(update, history.before(*place))
            for _, _, stored, sizes in self._sort_out(name, [message], [key], [row]):
                history.add(*place, StoredRow(stored.utf8, stored.metadata, sizes))

    def tables(self, source: str, generation: int) -> tuple[pa.Table, pa.Table]:
        """Return the batch's rows for `raw` and for `rejects`."""
        assert not self._partial
        return self._raw.as_arrow(source, generation, self._reader), self._rejects.take(source=source)

    def advance(self, ledger: Ledger, offsets: dict[str, int], generation: int) -> dict[str, InputProgress]:
        """Return the ledger's inputs as they will be once this batch is committed."""
        inputs = dict(ledger.inputs)
        for name, offset in offsets.items():
            item = inputs[name]
            update: dict[str, object] = {"offset": offset}
            update["ages"] = {age: last for age, last in item.ages.items() if last >= offset}
            if message := self._last.get(name):
                update["last"] = (message.offset, message_digest(message))
                update["columns"] = sorted({*item.columns, *self.tally.columns_had(self._reader.options)})
            if self._stored[name]:
                accepted = item.accepted + self._stored[name]
                update |= {
                    # It must not depend on how the messages were divided into batches.
                    "digest": f"{ledger.reading} {accepted} {self._last_stored[name]}",
                    "accepted": accepted,
                    "text_bytes": item.text_bytes + self._text_bytes[name],
                    "generation": generation,
                }
            inputs[name] = item.model_copy(update=update)
        return inputs

    def _sort_out(
        self, name: str, messages: list[ConsumerRecord], keys: list[str | None], rows: list[MessageRow]
    ) -> list[_Stored]:
        """Count each message and put it where it belongs. Return those that went to `raw`."""
        stored: list[_Stored] = []
        for message, key, found in zip(messages, keys, rows, strict=True):
            row, sizes = found if isinstance(found, JoinedDocument) else (found, None)
            is_erased = bool(self._blocklist) and not isinstance(row, Reject) and self._is_erased(key, row)
            if isinstance(row, LeftOut):
                self.tally.not_matching += 1
                self.tally.note_columns(row.lacking)
                if self._reader.keyed and (key or (self._reader.updates_by_id and row.key)) and not is_erased:
                    stored.append((message, key, TOMBSTONE._replace(key=row.key), None))
            elif isinstance(row, Reject) or is_erased:
                reject, origin = row if isinstance(row, Reject) else erased(ROW), f"{name}@{message.offset}"
                self._rejects.rows.append((origin, reject.reason, reject.detail, name, message.offset))
                self.tally.reject(origin, reject.reason, reject.detail)
            elif isinstance(row, PartialUpdate):
                self._partial.append((name, message, key, row))
                self.size += len(message.value)
            else:
                self.tally.accepted += 1
                if row.utf8:
                    self.tally.note_columns(row.lacking)
                stored.append((message, key, row, sizes))
        if stored:
            self._store(name, _Run(*zip(*stored, strict=True)))
        return stored

    def _store(self, name: str, run: _Run) -> None:
        size, messages, rows = self._raw.extend(name, run), run.messages, run.rows
        self._stored[name] += len(rows)
        self._text_bytes[name] += size
        self._last_stored[name] = max(messages[-1].offset, self._last_stored.get(name, 0))
        self.size += size + (sum(len(row.metadata or "") for row in rows) if self._reader.options.metadata else 0)

    def _is_erased(self, message_key: str | None, row: ParsedDocument | LeftOut | PartialUpdate) -> bool:
        key = row.key or message_key if self._reader.options.id_field else message_key or row.key
        text_id = row.doc_id if isinstance(row, ParsedDocument) and row.utf8 else ""  # all tombstones share one
        return self._blocklist.blocks(text_id, key)
