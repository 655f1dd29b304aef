"""The tables' part in an erasure, as core's procedure asks for it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.chat.transcript import messages_in
from lakemill.errors import UsageError
from lakemill.lineage.documents import DocumentRow
from lakemill.lineage.erasures import Erasure, Selection, Selector
from lakemill.providers.etl import NearDuplicates, TableEraser
from lakemill.storage.home import Home
from lakemill_etl.curation.dedup.similarity import near_duplicates_of
from lakemill_etl.erasure.purge import Purge
from lakemill_etl.erasure.quotes import Quotes, erase_quotes
from lakemill_etl.erasure.selection import select
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.lineage.search import NAMING, among, beside_upkeep, current_files, search, stored_files
from lakemill_etl.readers.comparing import as_time
from lakemill_etl.readers.metadata import decoded, strings_in
from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.store import existing_table

_COMPARED_CHARACTERS = 64_000_000
_TELLING_CHARACTERS = 10


class IcebergEraser(TableEraser):
    def __init__(self, home: Home) -> None:
        if reason := home.why_not_writable():
            raise UsageError(reason)
        found = existing_table(home, "raw")
        if found is None:
            raise UsageError(f'Pipeline "{home.config.name}" has ingested nothing into {home.root}. Check -c and home.')
        self._tables, raw = found
        if not self._tables.owns(raw):
            raise UsageError(
                f"The tables of {home.root} name their files by another path, {raw.location()}. Set home as it was "
                "when they were made, or run `lakemill verify`."
            )

    def writers_lease(self) -> AbstractContextManager[object]:
        return ledgers.writers_lease(self._tables)

    def select(self, selector: Selector) -> Selection:
        return beside_upkeep(lambda: select(self._tables, selector))  # a preview holds no lease

    def near_duplicates(self, doc_ids: Collection[str]) -> NearDuplicates:
        return beside_upkeep(lambda: self._near_duplicates(doc_ids))

    def _near_duplicates(self, doc_ids: Collection[str]) -> NearDuplicates:
        texts: list[str] = []
        size, only_of_first = 0, None
        for text in self._texts(doc_ids):
            if (size := size + len(text)) > _COMPARED_CHARACTERS and texts:
                only_of_first = len(texts)
                break
            texts.append(text)
        is_chosen = among("doc_id", doc_ids)

        def is_near(rows: pa.Table) -> pa.Array:
            return pc.and_not(pa.array(near_duplicates_of(texts, rows["text"])), is_chosen(rows))

        files = current_files(self._tables, "raw") if texts else []
        near = search(self._tables, files, [*NAMING, "text"], is_near, omit=["text"])
        return NearDuplicates([DocumentRow(**row) for row in near], only_of_first)

    def remove(self, erasure: Erasure, searched: Sequence[str]) -> None:
        turns = ([content for _, content in messages_in(text)] or [text] for text in self._texts(erasure.doc_ids))
        openings = (text[:200] for texts in turns for text in texts)
        erase_quotes(self._tables.home, Quotes([*searched, *openings, *self._metadata_texts(erasure.doc_ids)]))
        Purge(self._tables, erasure).run()

    def _metadata_texts(self, doc_ids: Collection[str]) -> set[str]:
        """Collect the values that a filter's error may have quoted. Short ones, and times, would match any log."""
        rows = search(self._tables, stored_files(self._tables, "raw"), ["doc_id", "metadata"], among("doc_id", doc_ids))
        texts = {text for row in rows for text in strings_in(decoded(row["metadata"]))}
        return {text for text in texts if len(text) >= _TELLING_CHARACTERS and not as_time(text)}

    def _texts(self, doc_ids: Collection[str]) -> Iterator[str]:
        """Yield each text once, for as many of the documents as `raw` still holds."""
        tables, missing, is_chosen = self._tables, set(doc_ids), among("doc_id", doc_ids)
        for uri in stored_files(tables, "raw"):
            if missing and search(tables, [uri], ["doc_id"], is_chosen):
                for rows in read_part(tables.home.locate(uri), ["doc_id", "text"]):
                    for row in rows.filter(is_chosen(rows)).to_pylist():
                        if row["doc_id"] in missing:
                            missing.remove(row["doc_id"])
                            yield row["text"]
