"""Messages that have been read and not yet committed."""

import time
from collections import Counter

import pyarrow as pa
from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config.sources import Kafka
from lakemill_etl.ingestion.batches import RowBuffer
from lakemill_etl.ingestion.ledger import Input, Ledger
from lakemill_etl.ingestion.outcome import Tally
from lakemill_etl.readers.fields import as_key, from_record
from lakemill_etl.readers.json_rows import parse
from lakemill_etl.readers.rows import Document, ReadOptions, Reject, Row, doc_id, document, too_large
from lakemill_etl.streaming.position import fingerprint

_RAW = ("doc_id", "key", "origin", "text", "input", "position", "update_key", "timestamp", "tombstone")
_ROW_OVERHEAD = 300
_ROW = 1  # to the readers, a value is the only row of a file
_NO_TEXT = doc_id(b"")
_LAST_MILLISECOND = 253_402_300_799_999  # of the year 9999; producers may write any number


class Batch:
    def __init__(self, kafka: Kafka, options: ReadOptions) -> None:
        self._is_json, self._options = kafka.value == "json", options
        self._raw = RowBuffer("raw", _RAW)
        self._rejects = RowBuffer("rejects", ("origin", "reason", "detail", "input", "position"))
        self._accepted: Counter[str] = Counter()
        self._text_bytes: Counter[str] = Counter()
        self._last_accepted: dict[str, int] = {}
        self._last: dict[str, ConsumerRecord] = {}
        self.tally = Tally()
        self.opened: float | None = None  # when its first message came
        self.size = 0

    def add(self, name: str, messages: list[ConsumerRecord]) -> None:
        rows, read, size = self._raw.rows, self._read, 0
        before, id_replaces = len(rows), self._options.id_field is not None
        for message in messages:
            offset, key, value = message.offset, as_key(message.key), message.value
            place = f"{name}@{offset}"
            when = message.timestamp * 1000 if 0 <= (message.timestamp or -1) <= _LAST_MILLISECOND else None
            if value is None and key is not None:
                rows.append((_NO_TEXT, key, place, b"", name, offset, key, when, True))
            elif isinstance(row := read(value), Document):
                shown, replaces = (row.key or key, key or row.key) if id_replaces else (key or row.key, key)
                rows.append((row.doc_id, shown, place, row.utf8, name, offset, replaces, when, False))
                size += len(row.utf8)
            else:
                self._rejects.rows.append((place, row.reason, row.detail, name, offset))
                self.tally.reject(place, row.reason, row.detail)
        if accepted := len(rows) - before:
            self._accepted[name] += accepted
            self._text_bytes[name] += size
            self._last_accepted[name] = rows[-1][_RAW.index("position")]
            self.tally.accepted += accepted
        if messages:
            self._last[name] = messages[-1]
            self.opened = self.opened or time.monotonic()
            self.size += size + len(messages) * _ROW_OVERHEAD

    def tables(self, source: str, generation: int) -> tuple[pa.Table, pa.Table]:
        return self._raw.take(source=source, generation=generation), self._rejects.take(source=source)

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

    def _read(self, value: bytes | None) -> Row:
        options = self._options
        if not value:
            return document(_ROW, None if value is None else "", None, options)
        if len(value) > options.max_row_bytes:
            return too_large(_ROW, options)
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
