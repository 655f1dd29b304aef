"""Turning one message into its key and a row, whichever serializer and envelope it was written with."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kafka.consumer.fetcher import ConsumerRecord

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill_etl.readers.fields import DEFAULT_ID_FIELD, as_key, from_record, from_text, lookup
from lakemill_etl.readers.json_rows import fast_reader, parse
from lakemill_etl.readers.rows import (
    Lacking,
    NotMatching,
    ParsedDocument,
    ReadOptions,
    Reject,
    doc_id,
    document,
    too_large,
)
from lakemill_etl.streaming import debezium
from lakemill_etl.streaming.debezium import ChangeEvent, StoredRow
from lakemill_etl.streaming.schema_registry import FRAME_BYTES, SchemaRegistry, Undecodable, avro_datum, is_framed

ROW = 1  # to the readers, a value is the only row of a file
TOMBSTONE = ParsedDocument(ROW, doc_id(b""), None, b"")
_USE_ENVELOPE = "set kafka.envelope to debezium, and text_field to a column of the table"
_GLUE_FRAMES = (b"\x03\x00", b"\x03\x05")


class LeftOut(NamedTuple):
    """A message that `where` leaves out. It still replaces the earlier ones with its key."""

    key: str | None
    lacking: Lacking | None


class PartialUpdate(NamedTuple):
    """A change event with placeholders, which only its key's earlier row can fill."""

    key: str | None
    record: dict[str, Any]
    unavailable: list[str]


class JoinedDocument(NamedTuple):
    """A change event's document that is made of several text fields."""

    document: ParsedDocument
    field_sizes: str


MessageRow = ParsedDocument | JoinedDocument | Reject | LeftOut | PartialUpdate


class MessageReader:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        assert source.kafka
        self._source, self._topic, self.options = source.name, source.kafka.topic, options
        self._is_json, self._has_envelope = source.kafka.value == "json", source.kafka.envelope == "debezium"
        self._registry = SchemaRegistry(source) if source.kafka.schema_registry else None
        self._max_row_bytes = options.max_row_bytes
        self._ordinary_row = fast_reader(options) if self._is_json and not self._has_envelope else None
        self.keyed = source.kafka.keyed
        self.updates_by_id = self._has_envelope or options.id_field is not None  # if a message has no key
        self.warnings: dict[str, None] = {}

    def keys(self, messages: list[ConsumerRecord]) -> list[str | None]:
        if self._registry is None and not self._has_envelope:
            return [as_key(message.key) for message in messages]
        return [self._key(message.key) if message.key else None for message in messages]

    def read(self, message: ConsumerRecord) -> MessageRow:
        value = message.value
        if value is None and message.key:
            return TOMBSTONE
        if not value:
            return self._of_text(None if value is None else "")
        if len(value) > self._max_row_bytes:
            return too_large(ROW, self.options)
        if self._ordinary_row and (ordinary := self._ordinary_row(ROW, value)):
            return ordinary
        if value.startswith(_GLUE_FRAMES):
            return Reject(ROW, "undecodable", "the value is framed by AWS Glue's Schema Registry, which is not read")
        decode = self._framed if is_framed(value) else self._json if self._is_json else self._text
        if isinstance(decoded := decode(value), Reject):
            return decoded
        if not self._is_json:
            return self._of_text(decoded)
        if self._has_envelope:
            return self._of_event(decoded, has_key=bool(message.key))
        row = self._of_record(decoded)
        return self._without_envelope(row) if debezium.change_event(decoded) else row

    def complete(self, update: PartialUpdate, earlier: StoredRow | None) -> MessageRow:
        """Fill an update's placeholders from the row that it replaces."""
        known = debezium.stored_fields(earlier, self.options) if earlier else {}
        if unknown := [field for field in update.unavailable if field not in known]:
            detail = f'the update leaves out the long column "{unknown[0]}", and no earlier row has its value'
            return Reject(ROW, "unavailable", f"{detail}; set the table's REPLICA IDENTITY to FULL")
        return self._of_table_row(update.record | {field: known[field] for field in update.unavailable}, "u")

    def _key(self, data: bytes) -> str | None:
        """Spell a key as its one column's value, or as JSON if it has several. Any other key stays as it is."""
        key: Any = None
        if self._registry and is_framed(data):
            with suppress(Undecodable):  # a binary number begins with a zero byte too
                schema = self._registry.schema_of(data)
                if schema.kind != "PROTOBUF":
                    key = avro_datum(schema, data) if schema.kind == "AVRO" else self._json(data[FRAME_BYTES:])
        elif self._has_envelope:
            key = debezium.without_schema(self._json(data))
        if key is None or isinstance(key, Reject):
            return as_key(data)
        if isinstance(key, dict):
            columns = {name: as_key(value) for name, value in key.items()}
            return next(iter(columns.values())) if len(key) == 1 else json.dumps(columns, sort_keys=True)
        return as_key(key)

    def _framed(self, value: bytes) -> Any:
        if self._registry is None:
            detail = "the value has Schema Registry's frame; set kafka.schema_registry to the registry's URL"
            return Reject(ROW, "undecodable", detail)
        try:
            schema = self._registry.schema_of(value)
            if schema.kind == "AVRO":
                return avro_datum(schema, value)
        except Undecodable as error:
            return Reject(ROW, "undecodable", f"the value is {error}")
        if schema.kind != "JSON":
            raise UsageError(
                f'Topic "{self._topic}" holds {schema.kind.title()} values, and only Avro and JSON are read from '
                f'Schema Registry. Copy it to a topic in one of those, and name that in source "{self._source}".'
            )
        return self._json(value[FRAME_BYTES:])

    def _text(self, data: bytes) -> str | Reject:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return Reject(ROW, "undecodable", "the value is not UTF-8 text")

    def _json(self, data: bytes) -> Any:
        """Return the one JSON value, or a Reject."""
        if isinstance(text := self._text(data), Reject):
            return text
        if isinstance(values := parse(ROW, text, self.options), Reject):
            may_be_text = values.reason == "malformed" and not (self._has_envelope or self._registry)
            return values._replace(
                detail=values.detail + "; if values are plain text, set kafka.value to text" * may_be_text
            )
        if len(values) != 1:
            return Reject(ROW, "malformed", f"the value holds {len(values)} JSON values, not one")
        return values[0]

    def _of_text(self, text: Any) -> MessageRow:
        row = from_text(ROW, text, {}, self.options) if text else document(ROW, text, None, self.options)
        return LeftOut(None, row.lacking) if isinstance(row, NotMatching) else row

    def _of_record(self, record: Any) -> MessageRow:
        row = from_record(ROW, record, self.options)
        return LeftOut(self._id(record), row.lacking) if isinstance(row, NotMatching) else row

    def _id(self, record: Any) -> str | None:
        is_record = isinstance(record, Mapping)
        return as_key(lookup(record, self.options.id_field or DEFAULT_ID_FIELD)) if is_record else None

    def _without_envelope(self, row: MessageRow) -> MessageRow:
        warning = (
            f'Topic "{self._topic}" holds Debezium change events. Read as they are, a deleted row may stay in '
            f'training. In source "{self._source}", {_USE_ENVELOPE}.'
        )
        self.warnings[warning] = None
        if isinstance(row, ParsedDocument) and debezium.PLACEHOLDER in row.utf8.split(b"\n\n"):
            row = Reject(ROW, "unavailable", "the text is a placeholder for an unchanged column")
        if isinstance(row, Reject):
            return row._replace(detail=f"{row.detail}; this is a Debezium change event, so {_USE_ENVELOPE}")
        return row

    def _of_event(self, value: Any, *, has_key: bool) -> MessageRow:
        if has_key and debezium.without_schema(value) is None:  # some converters wrap a tombstone too
            return TOMBSTONE
        match debezium.change_event(value):
            case None:
                detail = "the value is not a Debezium change event; if the events are flattened, remove kafka.envelope"
                return Reject(ROW, "malformed", detail)
            case ChangeEvent("d", before, _) if has_key or self._id(before):
                return TOMBSTONE._replace(key=self._id(before))
            case ChangeEvent("c" | "r" | "u" as operation, _, after):
                # MongoDB's connector sends the document as a string of JSON.
                row = self._json(after.encode(errors="replace")) if isinstance(after, str) else after
                return row if isinstance(row, Reject) else self._of_table_row(row, operation)
            case ChangeEvent("d" | "t" as operation, _, _):
                what = "a TRUNCATE of the table" if operation == "t" else "a delete that has no key or id"
                warning = (
                    f'Topic "{self._topic}" holds {what}, which cannot be applied, so deleted rows stay in training. '
                    "`lakemill data dump rejects` gives its offset, and `lakemill erase` removes rows."
                )
                self.warnings[warning] = None
                return Reject(ROW, "not_applied", what)
        return Reject(ROW, "not_an_object", "the event is a message, and no row of the table")

    def _of_table_row(self, record: Any, operation: str) -> MessageRow:
        row, options = self._of_record(record), self.options
        unavailable = debezium.unavailable_fields(record, options) if isinstance(record, dict) else []
        if unavailable and not (isinstance(row, LeftOut) and set(unavailable).isdisjoint(options.where_columns)):
            return PartialUpdate(self._id(record), record, unavailable)
        if isinstance(row, Reject) and operation == "u" and row.reason in ("null_text", "empty_text"):
            return TOMBSTONE._replace(key=self._id(record))  # the table no longer has the earlier text
        if isinstance(row, ParsedDocument) and (sizes := debezium.field_sizes(record, row.utf8, options)):
            return JoinedDocument(row, sizes)
        return row
