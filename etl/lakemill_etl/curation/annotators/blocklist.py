"""Blocking documents by the address in their metadata."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa

from lakemill.config.filters import UrlBlocklist
from lakemill.errors import UsageError
from lakemill.storage.home import Home
from lakemill_etl.curation import rules
from lakemill_etl.curation.annotators.annotator import Annotator, Batch, Columns, Failures, marked
from lakemill_etl.readers import read_file
from lakemill_etl.readers.fields import lookup
from lakemill_etl.readers.metadata import decoded
from lakemill_etl.readers.rows import BadFile, ParsedDocument, ReadOptions, Reject, origin

_MOST_PARTS = 16  # of a host or a path, to look up


@dataclass(eq=False)
class BlockedUrls(Annotator):
    field: str
    entries: np.ndarray  # sorted hashes, since a published list may have millions
    carried = ("lacks_url",)

    @classmethod
    def load(cls, home: Home, settings: UrlBlocklist) -> Self:
        hashes = []
        for place, entry in _entries(home, settings):
            host, path, query = _parts(entry.removeprefix("*").removeprefix("."))
            if not host or not all(
                label.replace("-", "").replace("_", "").isalnum() for label in host if ":" not in label
            ):
                raise UsageError(f"{place} is no domain or address. Give one a line, such as example.com/ads.")
            hashes.append(_hash(host, path, query))
        if not hashes:
            raise UsageError(f"The blocklist {settings.files[0]} has no entry. Give a domain or an address a line.")
        return cls(settings.field, np.unique(np.array(hashes, np.uint64)))

    @property
    def reads_metadata(self) -> bool:
        return True

    def identity(self) -> Any:
        return [self.field, hashlib.sha256(self.entries.tobytes()).hexdigest()]

    def annotate(self, batch: Batch) -> Columns:
        assert batch.metadata is not None
        values = (lookup(decoded(stored), self.field) for stored in batch.metadata.to_pylist())
        matching = [list(_matching_entries(url)) if isinstance(url, str) else [] for url in values]
        hashes = np.array([each for some in matching for each in some], np.uint64)
        counts = np.array(list(map(len, matching)))
        listed = self.entries[np.searchsorted(self.entries, hashes) % len(self.entries)] == hashes
        blocked = np.bincount(np.repeat(np.arange(len(counts)), counts), listed, len(counts)) > 0
        return {"blocked": blocked, "lacks_url": counts == 0}

    def failures(self, columns: pa.Table) -> Failures:
        return {rules.BLOCKED: marked(columns["blocked"])}


def _entries(home: Home, settings: UrlBlocklist) -> Iterator[tuple[str, str]]:
    """Yield each entry, after where it stands."""
    yield from ((f"blocklist.urls[{number}]", url.strip()) for number, url in enumerate(settings.urls))
    for uri in settings.files:
        try:
            for row in read_file(home.locate(uri), ReadOptions(format="lines")):
                if isinstance(row, Reject) and row.reason != "empty_text":
                    raise BadFile(row.reason, f"line {row.position}: {row.detail}")
                words = row.utf8.decode().partition("#")[0].split() if isinstance(row, ParsedDocument) else []
                is_hosts_line = len(words) > 1 and words[0] in ("0.0.0.0", "127.0.0.1", "::", "::1")
                for entry in words[1:] if is_hosts_line else [" ".join(words)] * bool(words):
                    yield origin(uri, row.position), entry
        except (BadFile, OSError) as error:
            cause = error.row.detail if isinstance(error, BadFile) else error.strerror
            raise UsageError(f"Cannot read the blocklist {uri} ({cause}). Name one text file, in UTF-8.") from None


def _matching_entries(url: str) -> Iterator[int]:
    """Hash every entry that would block an address: its host or a domain above it, with any start of its path."""
    host, path, query = _parts(url.strip())
    for domain in (host[first:] for first in range(len(host))[-_MOST_PARTS:]):
        yield from (_hash(domain, path[:depth], "") for depth in range(min(len(path), _MOST_PARTS) + 1))
        yield _hash(domain, path, query)


def _parts(url: str) -> tuple[list[str], list[str], str]:
    """Split an address into its host's labels, its path's segments and its query, as spelled in no special way."""
    try:
        parts = urlsplit(url if "://" in url[:12] or url.startswith("//") else f"//{url}")
    except ValueError:
        return [], [], ""
    host = (parts.hostname or "").strip(".")
    with suppress(UnicodeError):
        host = host if host.isascii() else host.encode("idna").decode()
    return (
        host.split(".") if host else [],
        [each for each in unquote(parts.path).lower().split("/") if each],
        parts.query,
    )


def _hash(host: list[str], path: list[str], query: str) -> int:
    entry = f"{'.'.join(host)}/{'/'.join(path)}?{query}".encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(entry, digest_size=8).digest())
