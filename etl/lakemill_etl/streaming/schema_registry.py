"""Decoding what Schema Registry's serializers write: a zero byte, a schema's id in four bytes, and then the data."""

import io
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import fastavro
import httpx

from lakemill import secrets
from lakemill.config.sources import Source
from lakemill.errors import LakemillError, UsageError

FRAME_BYTES = 5
_NO_SUCH_SCHEMA = 40403  # the registry's own code, which tells an unknown id from a wrong URL


class Undecodable(Exception):
    """One key or value is not what its frame says. Any other error is the registry's, and rejects no message."""


@dataclass(frozen=True)
class Schema:
    kind: str  # AVRO, JSON or PROTOBUF
    avro: Any = None  # as fastavro has parsed it


def is_framed(data: bytes) -> bool:
    return data[:1] == b"\0" and len(data) >= FRAME_BYTES


def avro_datum(schema: Schema, data: bytes) -> Any:
    """Decode framed Avro, which must use every byte."""
    stream = io.BytesIO(data[FRAME_BYTES:])
    try:
        datum = fastavro.schemaless_reader(stream, schema.avro)
    except Exception as error:  # bad bytes raise many kinds
        raise Undecodable(f"not Avro of schema {_schema_id(data)} ({type(error).__name__})") from None
    if stream.read(1):
        raise Undecodable(f"not Avro of schema {_schema_id(data)} (bytes are left over)")
    return datum


class SchemaRegistry:
    """Fetches each schema once. The user and password come from the URL."""

    def __init__(self, source: Source) -> None:
        assert source.kafka and source.kafka.schema_registry
        self._source, self._timeout = source.name, source.kafka.timeout_seconds
        url = httpx.URL(source.kafka.schema_registry)
        self._login = (url.username, url.password) if url.username else None
        self._url = secrets.without_login(source.kafka.schema_registry).rstrip("/")  # httpx logs each URL
        self._schemas: dict[int, Schema | None] = {}

    def schema_of(self, data: bytes) -> Schema:
        number = _schema_id(data)
        if number not in self._schemas:
            self._schemas[number] = self._fetch(number) if number > 0 else None
        if (schema := self._schemas[number]) is None:
            raise Undecodable(f"written with schema {number}, which {self._url} does not have")
        return schema

    def check(self) -> None:
        """Raise if the registry cannot be asked."""
        self._get("schemas/ids/1")

    def _fetch(self, number: int) -> Schema | None:
        if (entry := self._get(f"schemas/ids/{number}")) is None:
            return None
        if (kind := entry.get("schemaType") or "AVRO") != "AVRO":
            return Schema(kind)
        try:
            return Schema(kind, self._parse(entry, {}, set()))
        except (ValueError, KeyError, TypeError, fastavro.schema.SchemaParseException) as error:
            raise UsageError(
                f"Schema {number} in {self._url} is not valid Avro ({error!r}). Correct it there."
            ) from None

    def _parse(self, entry: dict[str, Any], named: dict[str, Any], seen: set[str]) -> Any:
        """Parse an Avro schema after those that it refers to, whose types gather in `named`."""
        for reference in entry.get("references") or ():
            path = f"subjects/{quote(reference['subject'], safe='')}/versions/{int(reference['version'])}?deleted=true"
            if path not in seen:
                seen.add(path)
                self._parse(self._get(path) or {}, named, seen)
        return fastavro.parse_schema(json.loads(entry["schema"]), named, _ignore_default_error=True)

    def _get(self, path: str) -> dict[str, Any] | None:
        try:
            reply = httpx.get(f"{self._url}/{path}", auth=self._login, timeout=self._timeout)
            entry = reply.json() if reply.status_code in (200, 404) else None
        except httpx.HTTPError as error:
            raise self._failure(str(error) or type(error).__name__) from None
        except ValueError:
            raise self._failure("the answer is not JSON") from None
        if isinstance(entry, dict) and entry.get("error_code") == _NO_SUCH_SCHEMA:
            return None
        if not isinstance(entry, dict) or "schema" not in entry:
            raise self._failure(f"it answered {reply.status_code} {reply.reason_phrase}, and no schema")
        return entry

    def _failure(self, cause: str) -> LakemillError:
        return LakemillError(
            secrets.scrub(
                f"Cannot ask the Schema Registry at {self._url}: {cause}. No message was rejected for this. Check that "
                f'it is up, and the URL, user and password in kafka.schema_registry of source "{self._source}".'
            )
        )


def _schema_id(data: bytes) -> int:
    return int.from_bytes(data[1:FRAME_BYTES], signed=True)
