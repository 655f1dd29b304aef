"""The beginnings of example documents, from the tables as they are now: what has been erased is not found."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.chat.transcript import TURN_MARK, messages_in
from lakemill.errors import LakemillError
from lakemill_etl.curation.findings import ExampleRow
from lakemill_etl.curation.redaction import redact
from lakemill_etl.tables.parts import PartFile, read_part
from lakemill_etl.tables.store import Tables

_TURNS_SHOWN = 4


def excerpts(tables: Tables, examples: Sequence[ExampleRow], length: int) -> dict[str, str]:
    """Fetch the first characters of the examples by `quote_id`, and of the documents that they duplicate by doc_id."""
    raw, curated = (tables.parts(table) if (table := tables.find(name)) else [] for name in ("raw", "curated"))
    hinted, sources = {example.file for example in examples}, {example.source for example in examples}
    raw = sorted((part for part in raw if part.partition[0] in sources), key=lambda part: part.uri not in hinted)
    texts = _search(tables, raw, {example.doc_id for example in examples})
    originals = {example.duplicate_of for example in examples if example.duplicate_of}
    texts |= _search(tables, curated, originals - texts.keys())
    quotes = {doc_id: texts[doc_id] for doc_id in originals & texts.keys()}
    quotes |= {
        each.quote_id: texts[each.doc_id][slice(*each.span or [None])] for each in examples if each.doc_id in texts
    }
    shown = pa.array(quotes.values(), pa.large_string())
    shown = redact(shown) if tables.home.config.curate.redact_pii else shown
    return {name: _opening(text, length) for name, text in zip(quotes, shown.to_pylist(), strict=True)}


def _opening(text: str, length: int) -> str:
    """Cut a text short. Of a conversation, the first turns share the room, or a system prompt would take it all."""
    if messages := messages_in(text):
        shown = messages[:_TURNS_SHOWN]
        lines = [
            f"{role}: {_opening(content.replace(TURN_MARK, ' '), length // len(shown))}" for role, content in shown
        ]
        return "\n".join(lines + ["…"] * (len(messages) > len(shown)))
    return text[:length] + "…" * (len(text) > length)


def _search(tables: Tables, parts: Iterable[PartFile], doc_ids: set[str]) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for part in parts:
        low, high = part.id_range or ("0", "g")
        wanted = pa.array([doc_id for doc_id in doc_ids - found.keys() if low <= doc_id <= high], pa.string())
        file = tables.home.locate(part.uri)
        with suppress(LakemillError):
            if len(wanted) and any(pc.any(pc.is_in(r["doc_id"], wanted)).as_py() for r in read_part(file, ["doc_id"])):
                for rows in read_part(file, ["doc_id", "text"]):
                    rows = rows.take(pc.index_in(wanted, rows["doc_id"].combine_chunks()).drop_null())
                    texts = rows["text"].cast(pa.large_binary())
                    found.update(zip(rows["doc_id"].to_pylist(), texts.to_pylist(), strict=True))
    return found
