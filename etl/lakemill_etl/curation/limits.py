"""Stopping a curation that would drop too much of a source, and warning of one that drops much."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping

from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.wording import counted
from lakemill_etl.curation import rules
from lakemill_etl.curation.excerpts import excerpts
from lakemill_etl.curation.findings import Drops, Findings
from lakemill_etl.curation.quality.stored import AppliedQuality
from lakemill_etl.tables.store import Tables

_AUTO_SHARE, _AUTO_TOLERATED = 0.8, 20
_SHARE_DRIFT = 0.15
_SHOWN_RULES, _SHOWN_CHARACTERS = 3, 200


def check_dropped(tables: Tables, findings: Findings, kept: Mapping[str, int]) -> None:
    """Raise if a source would lose too much, given what each has `kept`. Rows removed on request do not count."""
    config = tables.home.config
    limit, qualities = config.curate.max_dropped_share, {s.name: config.curation_of(s).quality for s in config.sources}
    for source in sorted({drops.source for drops in findings.drops}):
        found = [drops for drops in findings.drops if drops.source == source and drops.reason not in rules.ON_REQUEST]
        rows = kept.get(source, 0) + sum(drops.rows for drops in found)
        by_share = (quality := qualities[source]) and quality.keep_share
        expected = (*rules.DUPLICATES, rules.LOW_QUALITY) if by_share else rules.DUPLICATES
        blamed = [drops for drops in found if limit != "auto" or drops.reason not in expected]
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


def losses(config: Config, findings: Findings, kept: Mapping[str, int], kept_bytes: Mapping[str, int]) -> Iterator[str]:
    """Word what each source has lost, or has left unchecked, that its user may not expect."""
    for source in (source for source in config.sources if not source.indexed):
        name, settings = source.name, config.curation_of(source)
        dropped = Counter({drops.reason: drops.rows for drops in findings.drops if drops.source == name})
        rows = kept.get(name, 0) + dropped.total() - sum(dropped[reason] for reason in rules.ON_REQUEST)
        exact, near = (dropped[reason] for reason in rules.DUPLICATES)
        if exact + near > rows / 2:
            remedy = "Check that its text_field is the right one, and that no other source has the same files."
            if near > exact:
                can_cut = source.kind == "text" and not settings.boilerplate
                setting = "curate.boilerplate: true, or dedup: exact" if can_cut else "curate.dedup: exact"
                remedy = f"If they only share a long header or template, set {setting}."
            yield f'Source "{name}" loses {exact + near:,} of its {rows:,} documents as duplicates. {remedy}'
        elif not kept.get(name):
            yield f'Source "{name}" has no documents after curation.'
        if (cut := findings.boilerplate_bytes.get(name, 0)) > kept_bytes.get(name, 0):
            yield (
                f'{cut / (cut + kept_bytes[name]):.0%} of the text of source "{name}" was removed as boilerplate. If '
                "its documents are versions of each other, give it curate: {boilerplate: false}."
            )
        if (unchecked := findings.without_url.get(name)) and settings.blocklist:
            yield (
                f'The blocklist could not check {counted(unchecked, "document")} of source "{name}", which stay: '
                f"they have no {settings.blocklist.field}."
            )


def drift(quality: AppliedQuality, findings: Findings) -> Iterator[str]:
    """Warn if the documents that came after `keep_share` was first applied have moved the share far."""
    scored = sum(sum(each.rows) for source, each in findings.scores.items() if source in quality.sources)
    low = sum(d.rows for d in findings.drops if d.reason == rules.LOW_QUALITY and d.source in quality.sources)
    if quality.keep_share and scored and abs(1 - low / scored - quality.keep_share) > _SHARE_DRIFT:
        yield (
            f"{quality.key}.keep_share is {quality.keep_share:g}, but {1 - low / scored:.0%} of the documents are "
            f"kept: its threshold stays as it was first found. To find it anew, raise {quality.key}.edition."
        )


def _show_on_terminal(tables: Tables, worst: list[Drops]) -> None:
    """Print the examples' text, but only to a terminal: errors and logs are stored where erasure cannot reach."""
    if sys.stderr.isatty():
        texts = excerpts(tables, [example for drops in worst for example in drops.examples], _SHOWN_CHARACTERS)
        for drops in worst:
            for example in drops.examples:
                print(f"{drops.reason} {example.origin!r}: {texts.get(example.doc_id, '')!r}", file=sys.stderr)
