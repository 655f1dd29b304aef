"""Messages that have been read and not yet committed."""

import time
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config.sources import Kafka
from lakemill.lineage.erasures import Blocklist
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.ledger import InputProgress, Ledger
from lakemill_etl.ingestion.outcome import Tally, erased
from lakemill_etl.readers.fields import as_key, from_record
from lakemill_etl.readers.json_rows import fast_reader, parse
from lakemill_etl.readers.rows import ParsedDocument, ParsedRow, ReadOptions, Reject, doc_id, document, too_large
from lakemill_etl.streaming.position import message_digest
from lakemill_etl.tables.schemas import SCHEMAS

_ROW_OVERHEAD = 300
_ROW = 1  # to the readers, a value is the only row of a file
_TOMBSTONE = ParsedDocument(_ROW, doc_id(b""), None, b"")
_LAST_MILLISECOND = 253_402_300_799_999  # of the year 9999; producers may write any number


@dataclass
class _Columns:
    """The accepted messages, by column. Texts become Arrow at once, so that the next poll reuses their memory."""

    texts: list[pa.Array] = field(default_factory=list)
    doc_ids: list[str] = field(default_factory=list)
    value_ids: list[str | None] = field(default_factory=list)
    message_keys: list[str | None] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    times: list[int | None] = field(default_factory=list)

    def extend(self, name: str, messages: list[ConsumerRecord], rows: list[ParsedRow]) -> int:
        """Append one partition's accepted messages, and return the size of their text."""
        _, doc_ids, value_ids, texts, *_ = zip(*rows, strict=True)
        self.texts.append(pa.array(texts, pa.large_binary()).view(pa.large_string()))
        self.doc_ids += doc_ids
        self.value_ids += value_ids
        self.message_keys += [as_key(message.key) for message in messages]
        self.inputs += [name] * len(rows)
        self.offsets += [message.offset for message in messages]
        self.times += [message.timestamp for message in messages]
        return sum(map(len, texts))

    def as_arrow(self, source: str, generation: int, *, has_id_field: bool) -> pa.Table:
        if not self.texts:
            return SCHEMAS["raw"].empty_table()
        keys, ids, inputs = (pa.array(each, pa.string()) for each in (self.message_keys, self.value_ids, self.inputs))
        offsets, times = pa.array(self.offsets, pa.int64()), pa.array(self.times, pa.int64())
        plausible = pc.and_(pc.greater_equal(times, 0), pc.less_equal(times, _LAST_MILLISECOND))
        text = pa.chunked_array(self.texts)
        columns = {
            "doc_id": pa.array(self.doc_ids, pa.string()),
            "key": pc.coalesce(ids, keys) if has_id_field else pc.coalesce(keys, ids),
            "origin": pc.binary_join_element_wise(inputs, offsets.cast(pa.string()), "@"),
            "text": text,
            "source": pa.repeat(source, len(text)),
            "input": inputs,
            "position": offsets,
            "generation": pa.repeat(generation, len(text)),
            "update_key": pc.coalesce(keys, ids) if has_id_field else keys,
            "timestamp": pc.if_else(plausible, times, None).cast(pa.timestamp("ms", "UTC")),
            "tombstone": pc.equal(pc.binary_length(text), 0),  # no document is empty
        }
        return pa.table(columns)


class MessageBatch:
    def __init__(self, kafka: Kafka, options: ReadOptions, blocklist: Blocklist) -> None:
        self._is_json, self._options, self._blocklist = kafka.value == "json", options, blocklist
        self._max_row_bytes, self._ordinary_row = options.max_row_bytes, fast_reader(options)
        self._raw = _Columns()
        self._rejects = RowBuffer("rejects", ("origin", "reason", "detail", "input", "position"))
        self._accepted: Counter[str] = Counter()
        self._text_bytes: Counter[str] = Counter()
        self._last_accepted: dict[str, int] = {}
        self._last: dict[str, ConsumerRecord] = {}
        self.tally = Tally()
        self.opened: float | None = None  # when its first message came
        self.size = 0

    def add(self, name: str, messages: list[ConsumerRecord]) -> None:
        """Parse one partition's messages, and add each as an accepted row or a reject."""
        if not messages:
            return
        self._last[name] = messages[-1]
        self.opened = self.opened or time.monotonic()
        self.size += len(messages) * _ROW_OVERHEAD
        rows = [self._read(message) for message in messages]
        if self._blocklist:
            rows = list(map(self._unless_erased, messages, rows))
        if Reject in map(type, rows):
            for message, row in zip(messages, rows, strict=True):
                if isinstance(row, Reject):
                    self._rejects.rows.append(
                        (f"{name}@{message.offset}", row.reason, row.detail, name, message.offset)
                    )
                    self.tally.reject(f"{name}@{message.offset}", row.reason, row.detail)
            messages = [message for message, row in zip(messages, rows, strict=True) if isinstance(row, ParsedDocument)]
            rows = [row for row in rows if isinstance(row, ParsedDocument)]
        if rows:
            size = self._raw.extend(name, messages, rows)
            self._accepted[name] += len(rows)
            self._text_bytes[name] += size
            self._last_accepted[name] = messages[-1].offset
            self.tally.accepted += len(rows)
            self.size += size

    def tables(self, source: str, generation: int) -> tuple[pa.Table, pa.Table]:
        """Return the batch's rows for `raw` and for `rejects`."""
        raw = self._raw.as_arrow(source, generation, has_id_field=self._options.id_field is not None)
        return raw, self._rejects.take(source=source)

    def advance(self, ledger: Ledger, offsets: dict[str, int], generation: int) -> dict[str, InputProgress]:
        """Return the ledger's inputs as they will be once this batch is committed."""
        inputs = dict(ledger.inputs)
        for name, offset in offsets.items():
            item = inputs[name]
            update: dict[str, object] = {"offset": offset}
            if message := self._last.get(name):
                update["last"] = (message.offset, message_digest(message))
            if self._accepted[name]:
                accepted = item.accepted + self._accepted[name]
                update |= {
                    # It must not depend on how the messages were divided into batches.
                    "digest": f"{ledger.reading} {accepted} {self._last_accepted[name]}",
                    "accepted": accepted,
                    "text_bytes": item.text_bytes + self._text_bytes[name],
                    "generation": generation,
                }
            inputs[name] = item.model_copy(update=update)
        return inputs

    def _unless_erased(self, message: ConsumerRecord, row: ParsedRow) -> ParsedRow:
        if isinstance(row, Reject):
            return row
        message_key = as_key(message.key)
        key = row.key or message_key if self._options.id_field else message_key or row.key
        text_id = "" if row is _TOMBSTONE else row.doc_id  # all tombstones share one doc_id
        return erased(_ROW) if self._blocklist.blocks(text_id, key) else row

    def _read(self, message: ConsumerRecord) -> ParsedRow:
        value, options = message.value, self._options
        if value is None and message.key:
            return _TOMBSTONE
        if not value:
            return document(_ROW, None if value is None else "", None, options)
        if len(value) > self._max_row_bytes:
            return too_large(_ROW, options)
        if self._is_json and (row := self._ordinary_row(_ROW, value)):
            return row
        try:
            text = value.decode()
        except UnicodeDecodeError:
            return Reject(_ROW, "undecodable", "the value is not UTF-8 text")
        if not self._is_json:
            return document(_ROW, text, None, options)
        records = parse(_ROW, text, options)
        if isinstance(records, Reject):
            hint = "; if values are plain text, set kafka.value to text" * (records.reason == "malformed")
            return records._replace(detail=records.detail + hint)
        if len(records) != 1:
            return Reject(_ROW, "malformed", f"the value holds {len(records)} JSON values, not one")
        return from_record(_ROW, records[0], options)
