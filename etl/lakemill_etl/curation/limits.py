"""Stopping a curation that would drop too much of a source."""

import sys
from collections.abc import Mapping

from lakemill.errors import UsageError
from lakemill_etl.curation import rules
from lakemill_etl.curation.excerpts import excerpts
from lakemill_etl.curation.findings import Drops, Findings
from lakemill_etl.tables.store import Tables

_AUTO_SHARE, _AUTO_TOLERATED = 0.8, 20
_SHOWN_RULES, _SHOWN_CHARACTERS = 3, 200


def check_dropped(tables: Tables, findings: Findings, kept: Mapping[str, int]) -> None:
    """Raise if a source would lose too much, given what each has `kept`. Rows removed on request do not count."""
    limit = tables.home.config.curate.max_dropped_share
    for source in sorted({drops.source for drops in findings.drops}):
        found = [drops for drops in findings.drops if drops.source == source and drops.reason not in rules.ON_REQUEST]
        rows = kept.get(source, 0) + sum(drops.rows for drops in found)
        blamed = [drops for drops in found if limit != "auto" or drops.reason not in rules.DUPLICATES]
        count = sum(drops.rows for drops in blamed)
        if limit == "auto":
            over = count > _AUTO_SHARE * rows and (count > _AUTO_TOLERATED or count == rows)
        else:
            over = count > limit * rows
        if over:
            worst = sorted(blamed, key=lambda drops: -drops.rows)[:_SHOWN_RULES]
            _show_on_terminal(tables, worst)
            listing = "".join(
                f"\n  {drops.rows:,} {drops.reason}, such as {', '.join(example.origin for example in drops.examples)}"
                for drops in worst
            )
            raise UsageError(
                f'Curation would drop {count:,} of the {rows:,} documents of source "{source}" ({count / rows:.0%}), '
                f"so nothing was committed:{listing}\n"
                "Change the rule's setting under curate, or raise curate.max_dropped_share to go on without them."
            )


def _show_on_terminal(tables: Tables, worst: list[Drops]) -> None:
    """Print the examples' text, but only to a terminal: errors and logs are stored where erasure cannot reach."""
    if sys.stderr.isatty():
        texts = excerpts(tables, [example for drops in worst for example in drops.examples], _SHOWN_CHARACTERS)
        for drops in worst:
            for example in drops.examples:
                print(f"{drops.reason} {example.origin!r}: {texts.get(example.doc_id, '')!r}", file=sys.stderr)
