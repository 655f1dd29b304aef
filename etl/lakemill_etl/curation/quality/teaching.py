"""From a `quality` section of the config to its scorer, teaching the filter if `home` does not hold it yet."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.config.quality import FEWEST_EXAMPLES, Quality
from lakemill.errors import UsageError
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.records import read_record
from lakemill.wording import counted
from lakemill_etl.curation import rules
from lakemill_etl.curation.quality import stored
from lakemill_etl.curation.quality.classifier import Classifier
from lakemill_etl.curation.quality.examples import CHARACTERS, ExampleSet, trim
from lakemill_etl.curation.quality.scoring import ClassifierScorer, Scorer, TaughtScorer
from lakemill_etl.curation.quality.stored import AppliedQuality, Lesson, TaughtFilter, Threshold
from lakemill_etl.curation.rawfiles import RawFile, in_groups
from lakemill_etl.spark.jobs import Addressed, run_each
from lakemill_etl.tables.parts import read_part

log = logging.getLogger(__name__)

_LAKE_EXAMPLES, _RANKED = 3000, 200_000  # about how many documents stand in for bad examples, and decide `keep_share`


@dataclass(frozen=True)
class QualitySection:
    """A `quality` section with what it names, and the sources that it applies to."""

    key: str
    owner: str  # the source that has it as its own, or "" for the pipeline's
    settings: Quality
    sources: list[str]
    teacher: ExampleSet | Classifier

    @property
    def name(self) -> str:
        """Name what is stored for it. New documents leave that as it is."""
        of_lake = self.owner if self.settings.good and not self.settings.bad else None
        return digest([self.teacher.content_id, self.settings.edition, of_lake])


def quality_sections(home: Home) -> list[QualitySection]:
    """Read and check the examples and models of every `quality` section that some source uses."""
    config, found = home.config, dict[str, QualitySection]()
    for number, source in enumerate(config.sources):
        if not source.indexed and (settings := config.curation_of(source).quality):
            key, owner = (
                (f"sources[{number}].curate.quality", source.name) if source.curate.quality else ("curate.quality", "")
            )
            if key not in found:
                teacher = (Classifier.find if settings.model else ExampleSet.read)(home, settings, key)
                found[key] = QualitySection(key, owner, settings, [], teacher)
            found[key].sources.append(source.name)
    return list(found.values())


class QualityFilter:
    """A section's scorer in one curation. With `keep_share`, its threshold may wait for the documents' scores."""

    def __init__(
        self,
        home: Home,
        section: QualitySection,
        files: list[RawFile],
        rows: Mapping[str, int],
        *,
        settles: bool = True,
    ) -> None:
        """Unless it `settles`, what it learns from the present documents is not kept for later curations."""
        self.section, self._home, self._settles = section, home, settles
        self._rows = max(sum(rows[source] for source in section.sources), 1)
        self._lesson: Lesson | None = None
        if isinstance(section.teacher, Classifier):
            self.scorer: Scorer = ClassifierScorer(classifier=section.teacher)
        else:
            file = stored.filter_file(home, section.name)
            if not (file.exists() or settles or section.teacher.bad):
                sample = [
                    section.name,
                    [each.location.uri for each in files],
                    section.sources,
                    home.config.curate.exclude,
                ]
                file = stored.filter_file(home, digest(sample))
            if not file.exists():
                self._teach(section.teacher, files).write(file)
            taught = TaughtFilter.read(file)
            self.scorer, self._lesson = TaughtScorer(file=file, filter_id=taught.content_id), taught.lesson
        settings = section.settings
        name = digest([self.scorer.identity(), settings.edition, settings.keep_share, section.owner])
        self._threshold_file, threshold = stored.threshold_file(home, name), settings.fixed_threshold
        if threshold is None and self._threshold_file.exists():
            threshold = read_record(self._threshold_file, Threshold).min_score
        self.needs_threshold = threshold is None and settings.keep_share != 1
        self.scorer.min_score = threshold or 0.0

    @property
    def ranked_share(self) -> float:
        return _RANKED / self._rows

    def set_threshold(self, scores: np.ndarray) -> None:
        """Keep the best share of these scores, now and in later curations."""
        if len(scores) and (share := self.section.settings.keep_share):
            self.scorer.min_score = float(np.sort(scores)[-max(round(share * len(scores)), 1)])
            if self._settles:
                self._threshold_file.write_json(Threshold(min_score=self.scorer.min_score).model_dump())

    def applied(self) -> AppliedQuality:
        section = self.section
        return AppliedQuality(
            key=section.key,
            sources=section.sources,
            min_score=self.scorer.min_score,
            keep_share=section.settings.keep_share,
            model=section.settings.model,
            **(self._lesson.model_dump() if self._lesson else {}),
        )

    def _teach(self, examples: ExampleSet, files: list[RawFile]) -> TaughtFilter:
        from lakemill_etl.curation.quality.fitting import teach  # scikit-learn takes a second to load

        bad = examples.bad or self._lake_sample(examples, files)
        taught = teach(examples.good, bad, against_lake=not examples.bad)
        other = f"{len(bad):,} bad ones" if examples.bad else f"{len(bad):,} documents of the lake"
        log.info("%s learned from %s good examples and %s.", self.section.key, f"{len(examples.good):,}", other)
        return taught

    def _lake_sample(self, examples: ExampleSet, files: list[RawFile]) -> dict[str, str]:
        config, share = self._home.config, (_LAKE_EXAMPLES + len(examples.good)) / self._rows
        groups = list(in_groups((file, 1) for file in files if file.source in self.section.sources))
        found = run_each(config.spark, "Sampling the lake", partial(_sampled, share, config.curate.exclude), groups)
        texts = {doc_id: text for some in found for doc_id, text in some.items() if doc_id not in examples.good}
        if len(texts) < FEWEST_EXAMPLES:
            raise UsageError(
                f"{self.section.key} has only good examples, and the lake has {counted(len(texts), 'other document')} "
                f"to set against them, where it needs at least {FEWEST_EXAMPLES}. Add documents, or bad examples."
            )
        trim(texts)
        return texts


def ranked_rows(shares: Mapping[str, float], exclude: list[str], rows: pa.Table) -> Addressed:
    """Send to one bucket the scores of each source's share of the rows that the other filters have left."""
    live, _ = rules.partition(rules.drop_judged(rules.drop_excluded(rows, exclude)))
    bounds = pa.array(list(shares.values())).take(pc.index_in(live["source"], pa.array(list(shares)))).fill_null(0)
    yield 0, live.select(["source", "doc_id", "quality"]).filter(_drawn(live, bounds.to_numpy()))


def distinct_scores(groups: list[list[str]], _bucket: int, tables: list[pa.Table]) -> list[np.ndarray]:
    """Give each group of sources one score for each different document."""
    rows = pa.concat_tables(tables)
    theirs = (rows.filter(pc.is_in(rows["source"], pa.array(sources))) for sources in groups)
    return [
        each.group_by(["doc_id", "quality"], use_threads=False).aggregate([])["quality"].to_numpy() for each in theirs
    ]


def _sampled(share: float, exclude: list[str], files: list[RawFile]) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in files:
        live, _ = rules.partition(rules.drop_excluded(file.arrived(file.rows()), exclude))
        wanted = live["doc_id"].filter(_drawn(live, share)).combine_chunks()
        for rows in read_part(file.location, ["doc_id", "text"]) if len(wanted) else ():
            rows = rows.filter(pc.is_in(rows["doc_id"], wanted))
            texts = pc.utf8_slice_codeunits(rows["text"], 0, CHARACTERS)
            found.update(zip(rows["doc_id"].to_pylist(), texts.to_pylist(), strict=True))
    return found


def _drawn(rows: pa.Table, share: float | np.ndarray) -> np.ndarray:
    """Draw by the third word of doc_id: the first orders the shards, and the second splits."""
    return rules.id_words(rows["doc_id"])[:, 2] < share * 2**32
