"""Counting an ingestion's rows, and judging whether it rejected too many."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from lakemill.config import Config
from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.lineage.erasures import ERASED
from lakemill_etl.readers.fields import listed
from lakemill_etl.readers.rows import FOUND_BUT_UNUSABLE, Lacking, ReadOptions, Reject

log = logging.getLogger(__name__)

_AUTO_SHARE, _AUTO_TOLERATED = 0.25, 20
_EXAMPLES_PER_REASON = 2
_COLUMNS_REMEMBERED = 50


def erased(position: int) -> Reject:
    return Reject(position, ERASED, "removed by `lakemill erase`")


@dataclass
class Tally:
    accepted: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    not_matching: int = 0
    lacking: frozenset[str] | None = None  # the named columns that no row has had; None before the first row
    found: dict[str, None] = field(default_factory=dict)  # some columns that the rows have instead

    @property
    def rejected(self) -> int:
        return self.reasons.total()

    @property
    def read(self) -> int:
        return self.accepted + self.rejected + self.not_matching

    def note_columns(self, lacking: Lacking | None) -> None:
        """Note what a row lacks. Call it for every row that is accepted or does not match."""
        if self.lacking is None or self.lacking:
            self._narrow(lacking.columns if lacking else (), lacking.found if lacking else ())

    def columns_had(self, options: ReadOptions) -> list[str]:
        """List the named columns that some row has had, for a later run's `check_columns`."""
        if self.lacking is None or options.is_plain:
            return []
        return [column for column in options.columns if column not in self.lacking]

    def _narrow(self, columns: Iterable[str], found: Iterable[str]) -> None:
        self.lacking = frozenset(columns) if self.lacking is None else self.lacking.intersection(columns)
        if len(self.found) < _COLUMNS_REMEMBERED:
            self.found |= dict.fromkeys(found)

    def reject(self, origin: str, reason: str, detail: str) -> None:
        self.reasons[reason] += 1
        if self.reasons[reason] <= _EXAMPLES_PER_REASON:
            self.examples.setdefault(reason, []).append(f"{origin}: {detail}")

    def add(self, other: "Tally") -> None:
        self.accepted += other.accepted
        self.not_matching += other.not_matching
        if other.lacking is not None:
            self._narrow(other.lacking, other.found)
        self.reasons += other.reasons
        for reason, examples in other.examples.items():
            self.examples[reason] = [*self.examples.get(reason, []), *examples][:_EXAMPLES_PER_REASON]

    def listing(self) -> str:
        return "".join(
            f"\n  {count:,} {reason}, such as {example}" if index == 0 else f"\n    and {example}"
            for reason, count in self.reasons.most_common()
            for index, example in enumerate(self.examples[reason])
        )


def check_field(config: Config, source: Source, tally: Tally, *, ever_found: bool) -> None:
    """Refuse a text field that no record has, unless the records are strays among whole-file documents."""
    ever_found = ever_found or any(tally.reasons[reason] for reason in (*FOUND_BUT_UNUSABLE, ERASED))
    if not ever_found and tally.reasons["missing_field"] >= max(tally.accepted, 1):
        example, key = tally.examples["missing_field"][0], f"sources[{config.sources.index(source)}]"
        lack = "holds a conversation" if source.kind == "chat" else "has its text field"
        other = f" If its rows are conversations, set {key}.kind to chat." * suggests_chat(source.kind, example)
        raise UsageError(f'No row of source "{source.name}" {lack}. {example}. Set {key}.text_field.{other}')


def suggests_chat(kind: str, detail: str) -> bool:
    """Whether the fields that a `missing_field` reject of a text source lists are those of a conversation."""
    return kind == "text" and bool(re.search(r"found: .*\b(messages|conversations|instruction|prompt)\b", detail))


def check_columns(config: Config, source: Source, tally: Tally, *, ever_found: Collection[str]) -> list[str]:
    """Refuse a text field or a column of `where` that no row has, and return a warning of such a `metadata` column.

    `ever_found` are the columns that earlier rows had, under the same settings.
    """
    options, lacking = ReadOptions.of(source, config.ingest), (tally.lacking or frozenset()).difference(ever_found)

    def absent(key: str, columns: tuple[str, ...]) -> str | None:
        names = " or ".join(f'"{column}"' for column in columns if column in lacking)
        problem = f'No row of source "{source.name}" has a column {names} (found: {listed(list(tally.found))}).'
        return f"{problem} Correct sources[{config.sources.index(source)}].{key}." if names else None

    if problem := absent("where", options.where_columns):
        raise UsageError(f"{problem} A value is written in single quotes.")
    if problem := absent("text_field", options.text_fields):
        raise UsageError(problem)
    if problem := absent("metadata", options.metadata):
        log.warning("%s Until then it is null.", problem)
    return [problem] if problem else []


def check_share(config: Config, source: Source, tally: Tally, *, has_documents: bool) -> None:
    limit = config.ingest.max_rejected_share
    rejected = tally.rejected - tally.reasons["incomplete"] - tally.reasons[ERASED]  # neither is a fault
    sound = tally.accepted + tally.not_matching
    share = rejected / max(rejected + sound, 1)
    if limit == "auto":
        over = share > _AUTO_SHARE and (rejected > _AUTO_TOLERATED or not has_documents)
    else:
        over = share > limit
    if over:
        raise UsageError(
            f'{rejected:,} of {rejected + sound:,} new rows of source "{source.name}" ({share:.0%}) were '
            f"rejected, so none were committed:{tally.listing()}\n"
            "Fix the rows or the source's settings, or raise ingest.max_rejected_share to go on without them."
        )


def report_rejects(source: Source, tally: Tally) -> None:
    if tally.rejected:
        count = f"{tally.rejected:,} row{'s' * (tally.rejected > 1)}"
        log.warning('Rejected %s of "%s" (see `lakemill data dump rejects`):%s', count, source.name, tally.listing())
