"""Messages that have been read and not yet committed."""

import time
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config.sources import Kafka
from lakemill.erasures import Blocklist
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.ledger import Input, Ledger
from lakemill_etl.ingestion.outcome import Tally, erased
from lakemill_etl.readers.fields import as_key, from_record
from lakemill_etl.readers.json_rows import ordinary_row, parse
from lakemill_etl.readers.rows import Document, ReadOptions, Reject, Row, doc_id, document, too_large
from lakemill_etl.streaming.position import fingerprint
from lakemill_etl.tables.parts import text_bytes
from lakemill_etl.tables.schemas import SCHEMAS

_ROW_OVERHEAD = 300
_ROW = 1  # to the readers, a value is the only row of a file
_TOMBSTONE = Document(_ROW, doc_id(b""), None, b"")
_LAST_MILLISECOND = 253_402_300_799_999  # of the year 9999; producers may write any number


class Batch:
    def __init__(self, kafka: Kafka, options: ReadOptions, blocklist: Blocklist) -> None:
        self._is_json, self._options, self._blocklist = kafka.value == "json", options, blocklist
        self._max_row_bytes = options.max_row_bytes
        self._raw: list[pa.Table] = []
        self._rejects = RowBuffer("rejects", ("origin", "reason", "detail", "input", "position"))
        self._accepted: Counter[str] = Counter()
        self._text_bytes: Counter[str] = Counter()
        self._last_accepted: dict[str, int] = {}
        self._last: dict[str, ConsumerRecord] = {}
        self.tally = Tally()
        self.opened: float | None = None  # when its first message came
        self.size = 0

    def add(self, name: str, messages: list[ConsumerRecord]) -> None:
        """Take one partition's messages. They become Arrow at once, so that their memory is reused by the next."""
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
            messages = [message for message, row in zip(messages, rows, strict=True) if isinstance(row, Document)]
            rows = [row for row in rows if isinstance(row, Document)]
        if rows:
            self._raw.append(table := self._as_arrow(name, messages, rows))
            self._accepted[name] += len(rows)
            self._text_bytes[name] += (size := text_bytes(table))
            self._last_accepted[name] = messages[-1].offset
            self.tally.accepted += len(rows)
            self.size += size

    def tables(self, source: str, generation: int) -> tuple[pa.Table, pa.Table]:
        """The rows for `raw` and for `rejects`."""
        raw = SCHEMAS["raw"].empty_table()
        if self._raw:
            raw = pa.concat_tables(self._raw)
            for name, value in (("source", source), ("generation", generation)):
                raw = raw.append_column(name, pa.repeat(value, len(raw)))
        return raw, self._rejects.take(source=source)

    def _as_arrow(self, name: str, messages: list[ConsumerRecord], rows: list[Row]) -> pa.Table:
        _, doc_ids, value_ids, texts = zip(*rows, strict=True)
        message_keys = pa.array([as_key(message.key) for message in messages], pa.string())
        ids = pa.array(value_ids, pa.string())
        offsets = pa.array([message.offset for message in messages], pa.int64())
        times = pa.array([message.timestamp for message in messages], pa.int64())
        plausible = pc.and_(pc.greater_equal(times, 0), pc.less_equal(times, _LAST_MILLISECOND))
        text = pa.array(texts, pa.large_binary())
        has_id_field = self._options.id_field is not None
        columns = {
            "doc_id": pa.array(doc_ids, pa.string()),
            "key": pc.coalesce(ids, message_keys) if has_id_field else pc.coalesce(message_keys, ids),
            "origin": pc.binary_join_element_wise(name, offsets.cast(pa.string()), "@"),
            "text": text.view(pa.large_string()),
            "input": pa.repeat(name, len(rows)),
            "position": offsets,
            "update_key": pc.coalesce(message_keys, ids) if has_id_field else message_keys,
            "timestamp": pc.if_else(plausible, times, None).cast(pa.timestamp("ms", "UTC")),
            "tombstone": pc.equal(pc.binary_length(text), 0),  # no document is empty
        }
        return pa.table(columns)

    def advance(self, ledger: Ledger, offsets: dict[str, int], generation: int) -> dict[str, Input]:
        """The ledger's inputs once this batch is in."""
        inputs = dict(ledger.inputs)
        for name, offset in offsets.items():
            item = inputs[name]
            update: dict[str, object] = {"offset": offset}
            if message := self._last.get(name):
                update["last"] = (message.offset, fingerprint(message))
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

    def _unless_erased(self, message: ConsumerRecord, row: Row) -> Row:
        if isinstance(row, Reject):
            return row
        message_key = as_key(message.key)
        key = row.key or message_key if self._options.id_field else message_key or row.key
        text_id = "" if row is _TOMBSTONE else row.doc_id  # all tombstones share one doc_id
        return erased(_ROW) if self._blocklist.blocks(text_id, key) else row

    def _read(self, message: ConsumerRecord) -> Row:
        value, options = message.value, self._options
        if value is None and message.key:
            return _TOMBSTONE
        if not value:
            return document(_ROW, None if value is None else "", None, options)
        if len(value) > self._max_row_bytes:
            return too_large(_ROW, options)
        if self._is_json and (row := ordinary_row(_ROW, value, options)):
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
