"""What the config's paths stand for: evaluation text, users' filters, blocklists and the quality filter's teachers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from pydantic import SerializerFunctionWrapHandler, model_serializer

from lakemill.config import Config
from lakemill.config.curation import Curate
from lakemill.errors import UsageError
from lakemill.storage.artifacts import Record
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill_etl.curation.annotators.blocklist import BlockedUrls
from lakemill_etl.curation.annotators.custom import CustomFilter
from lakemill_etl.curation.annotators.evaluation_files import evaluation_items
from lakemill_etl.curation.annotators.examining import Examiner
from lakemill_etl.curation.quality.examples import ExampleSet
from lakemill_etl.curation.quality.teaching import QualityFilter, QualitySection, quality_sections
from lakemill_etl.readers.fields import wanted_among

if TYPE_CHECKING:
    from lakemill_etl.curation.annotators.overlap import Overlap


class CurationInputs(Record):
    """The content ids of what stands behind the config's paths."""

    decontaminate: str  # of the evaluation text
    custom_filters: list[str]  # of each filter's code
    others: dict[str, str] = {}  # by source and key: of its filters' code, its blocklist and its quality's teacher
    warnings: list[str] = []

    @model_serializer(mode="wrap")
    def _as_first_released(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key not in ("others", "warnings")}


@dataclass(frozen=True)
class Materials:
    config: Config
    settings: dict[str, Curate]  # by source
    items: list[str]
    custom: dict[str, CustomFilter]  # by its entry in the config
    blocklists: dict[str, BlockedUrls]  # by source
    quality: list[QualitySection]

    @classmethod
    def read(cls, home: Home) -> Self:
        """Read and check them all."""
        config = home.config
        settings = {source.name: config.curation_of(source) for source in config.sources if not source.indexed}
        every = [config.curate, *settings.values()]
        if codes := [code for each in every for code in each.languages]:
            from lakemill_etl.curation.annotators.languages import check_codes

            check_codes(codes)
        items = evaluation_items(home)
        paths = dict.fromkeys(path for each in every for path in each.custom_filters)
        custom = {path: CustomFilter.load(path) for path in paths}
        return cls(config, settings, items, custom, _blocklists(home, settings), quality_sections(home))

    def pinned(self) -> CurationInputs:
        others = {f"{name} blocklist": each.content_id for name, each in self.blocklists.items()}
        others |= {f"{name} quality": each.teacher.content_id for each in self.quality for name in each.sources}
        for source in self.config.sources:
            if paths := source.curate.custom_filters:
                others[f"{source.name} custom_filters"] = digest([self.custom[path].content_id for path in paths])
        return CurationInputs(
            decontaminate=digest(self.items),
            custom_filters=[self.custom[path].code_id for path in self.config.curate.custom_filters],
            others=others,
            warnings=list(self._warnings()),
        )

    def examiners(self, protected: Sequence[str], quality: Sequence[QualityFilter]) -> dict[str, Examiner]:
        """Make each source's examiner. `protected` is the further text that is kept out of training."""
        texts = sorted({*self.items, *protected})
        overlap, scorers = (
            self._overlap(texts),
            {name: each.scorer for each in quality for name in each.section.sources},
        )
        return {
            name: Examiner(
                settings,
                custom=tuple(self.custom[path] for path in settings.custom_filters),
                overlap=overlap,
                evaluation_id=digest(texts),
                blocklist=self.blocklists.get(name),
                quality=scorers.get(name),
                is_chat=name in self.config.chat_sources,
            )
            for name, settings in self.settings.items()
        }

    def _overlap(self, texts: list[str]) -> "Overlap | None":
        settings = self.config.curate
        if not settings.decontaminate and not texts:
            return None
        from lakemill_etl.curation.annotators.overlap import SHORTEST_ITEM, Overlap  # numba takes a second to load

        overlap = Overlap.of(texts, settings.decontaminate_words)
        asked_for = overlap if texts == self.items else Overlap.of(self.items, settings.decontaminate_words)
        if settings.decontaminate and not asked_for.ngrams:
            raise UsageError(
                f"No text in the files of curate.decontaminate has {min(SHORTEST_ITEM, settings.decontaminate_words)} "
                "words, so nothing could match. Check the files, or lower curate.decontaminate_words."
            )
        return overlap

    def _warnings(self) -> Iterator[str]:
        yield from (
            text for each in self.quality if isinstance(each.teacher, ExampleSet) for text in each.teacher.warnings
        )
        for name, settings in self.settings.items():
            if settings.blocklist and name not in self.blocklists:
                yield (
                    f'The blocklist cannot check source "{name}", which keeps no {settings.blocklist.field}. Add that '
                    "to its metadata, or give it curate: {blocklist: false}."
                )


def settings_identity(settings: Curate) -> dict[str, Any]:
    """Give the settings as they enter a fingerprint: without unused limits, and without paths."""
    values = settings.hashed(exclude={"gopher", "fineweb"} - {settings.filters})
    values |= {"exclude": digest(sorted(settings.exclude)), "decontaminate": None, "custom_filters": None}
    if settings.blocklist:
        values["blocklist"] = True
    if settings.quality:
        values["quality"] = settings.quality.hashed(exclude={"good", "bad", "model", "label"})
    return values


def _blocklists(home: Home, settings: dict[str, Curate]) -> dict[str, BlockedUrls]:
    """Load the blocklist of each source that keeps the field that it needs."""
    by_text = {each.blocklist.model_dump_json(): each.blocklist for each in settings.values() if each.blocklist}
    load, found = cache(lambda text: BlockedUrls.load(home, by_text[text])), {}
    for source in home.config.sources:
        blocklist = settings[source.name].blocklist if source.name in settings else None
        if blocklist and wanted_among([blocklist.field], source.metadata):
            found[source.name] = load(blocklist.model_dump_json())
    if by_text and not found:
        field = next(iter(by_text.values())).field
        raise UsageError(
            f"The blocklist has nothing to check, since no source keeps {field}. Add metadata: [{field}] to the "
            "sources, or name the field that they keep as blocklist.field."
        )
    return found
