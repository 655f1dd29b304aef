"""Reading the examples that teach a quality filter."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from lakemill.config.quality import FEWEST_EXAMPLES, Examples, Quality
from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.lineage.erasures import Blocklist
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.wording import counted
from lakemill_etl.ingestion.side_files import read_documents

CHARACTERS = 10_000  # of one example
MOST_CHARACTERS = 8_000_000  # of each kind


@dataclass
class ExampleSet:
    """Texts by doc_id. Of more than a filter can use, those with the lowest ids, which is a fair draw."""

    good: dict[str, str] = field(default_factory=dict)
    bad: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, home: Home, settings: Quality, key: str) -> Self:
        """Read and check the examples. `key` names their section of the config."""
        found, erased = cls(), Blocklist.read(home, "").doc_ids
        flaws = {
            kind: _read(home, entries, f"{key}.{kind}", texts, erased)
            for kind, entries, texts in (("good", settings.good, found.good), ("bad", settings.bad, found.bad))
            if entries
        }
        if both := found.good.keys() & found.bad.keys():
            found.warnings.append(f"{key} leaves out {counted(len(both), 'text')} given as both good and bad.")
        for kind, its_flaws in flaws.items():
            texts = getattr(found, kind)
            for doc_id in both:
                del texts[doc_id]
            left_out = (
                f"{counted(len(its_flaws), 'row')} or file{'s' * (len(its_flaws) > 1)}, such as {its_flaws[0]}"
                if its_flaws
                else ""
            )
            if len(texts) < FEWEST_EXAMPLES:
                cause = f" {len(both):,} are given as both good and bad." if both else ""
                cause += f" It leaves out {left_out}." if left_out else ""
                raise UsageError(
                    f"{key}.{kind} has {counted(len(texts), 'different example')}, and needs at least "
                    f"{FEWEST_EXAMPLES}; a few hundred teach well.{cause} Add examples. Name another column as "
                    "{path: PATH, text_field: FIELD}, and a text file with an example a line as "
                    "{path: PATH, format: lines}."
                )
            found.warnings += [f"{key}.{kind} leaves out {left_out}."] if left_out else []
        return found

    @property
    def content_id(self) -> str:
        return digest([sorted(self.good), sorted(self.bad)])


def trim(texts: dict[str, str]) -> None:
    """Drop the highest ids beyond MOST_CHARACTERS."""
    size = 0
    for doc_id in sorted(texts):
        if (size := size + len(texts[doc_id])) > MOST_CHARACTERS:
            del texts[doc_id]


def _read(home: Home, entries: list[Examples], key: str, texts: dict[str, str], erased: Collection[str]) -> list[str]:
    """Fill `texts`, and return a note on each row that gave none."""
    flaws, unchecked, limit = [], 0, "g"
    for entry in entries:
        source = Source(name="examples", **entry.model_dump())
        rows = 0
        for rows, row in enumerate(read_documents(home, source), 1):  # noqa: B007
            if "reason" in row:
                flaws.append(f"{row['origin']}: {row.get('detail')}")
            elif row["doc_id"] in erased:
                flaws.append(f"{row['origin']}: it was erased")
            elif row["doc_id"] < limit:
                texts[row["doc_id"]] = row["text"][:CHARACTERS]
                if (unchecked := unchecked + len(texts[row["doc_id"]])) > 2 * MOST_CHARACTERS:
                    limit, unchecked = _trimmed_above(texts, limit), 0
        if not rows:
            cause = "has no row that meets its `where`" if entry.where else "is no file or folder with text"
            raise UsageError(f"{key} names {entry.path}, which {cause}. Give at least {FEWEST_EXAMPLES} examples.")
    trim(texts)
    return flaws


def _trimmed_above(texts: dict[str, str], limit: str) -> str:
    """Trim, and return the lowest id that has been dropped: no higher one may enter later."""
    before = set(texts)
    trim(texts)
    return min([limit, *(before - texts.keys())])
