"""The protocol between the engine and a stage. docs/extending.md walks through adding one.

A stage is a subclass of `Stage` or `CachedStage`, named by an entry of the graph. It implements the abstract methods,
and overrides only the hooks that it needs.

`gc`, `erase` and `verify` load every stage to ask its hooks, on machines that may have only the `etl` extra. So a
stage's module imports other extras' libraries inside its methods, which also keeps a cached stage quick.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar, Generic, TypeVar, cast, get_type_hints

from pydantic import TypeAdapter

from lakemill.config import Config
from lakemill.lineage.documents import DocumentNamer
from lakemill.pipeline.results import StoredResults
from lakemill.storage import Location
from lakemill.storage.artifacts import Artifact, Champion, InUse
from lakemill.storage.home import Home
from lakemill.storage.outcome import ArtifactT, Outcome
from lakemill.storage.problems import Problem, Survey
from lakemill.storage.suites import Suites
from lakemill.storage.variants import Variant

PinT = TypeVar("PinT")


@dataclass(frozen=True)
class StageContext(Generic[PinT]):
    """All that one attempt at a stage is given."""

    home: Home
    run_id: str
    attempt: Location  # a new, empty folder for this attempt's results
    work: Location  # the parent of `attempt`, shared by all attempts at the same work: checkpoints go here
    pinned: PinT  # what this stage's `pin` returned
    work_id: str = ""  # names that work: the same on a retry, and new when the fingerprint changes or on --force
    upstream: Mapping[str, Outcome] = field(default_factory=dict)  # the stages that this one waited for, by name
    champion: Champion | None = None
    parent: Champion | None = None  # what this run continues from: the champion, or a clean ancestor of an erased one
    variant: Variant | None = None  # then change nothing that a production run would read
    production: Outcome | None = None  # to a variant's stage that `chooses_held_out`: its result for production
    started: datetime = field(default_factory=lambda: datetime.now(UTC))  # when the run began, before any pin
    forced: bool = False  # by --force: reuse no earlier file
    confirm_lease: Callable[[], None] = lambda: None  # call before changing anything outside `home`, such as an alias
    suites: Callable[[], Suites] = Suites  # reads the reference text and the tasks that `prepare` pinned
    # Core answers these two from the tables, so that no other package has to know of ETL.
    data_report: Callable[[], str] = lambda: ""  # renders this run's data report
    name_documents: DocumentNamer = lambda home, snapshot_id, wanted: {}

    @property
    def config(self) -> Config:
        return self.home.config

    def result(self, kind: type[ArtifactT]) -> ArtifactT:
        """Read the result of an earlier stage of this run."""
        return self.upstream[kind.stage].read(kind)

    def content_id(self, kind: type[Artifact]) -> str:
        """Return the id of an earlier stage's result, for use in a fingerprint."""
        return self.upstream[kind.stage].content_id


@dataclass(frozen=True)
class Erasing:
    """What an erasure tells each stage."""

    doc_ids: Collection[str]
    clean_models: Collection[str]  # the ids of the models that read none of them: any other may recite them


class Stage(ABC, Generic[PinT]):
    """A stage that runs every time, and finds out by itself whether there is anything to do."""

    artifact: ClassVar[type[Artifact]] = Artifact  # the type of its result, whose `in_use` tells `gc` what to keep
    needs_champion: ClassVar[bool] = False  # then `prepare` looks it up, for `context.champion` and `context.parent`
    needs_suites: ClassVar[bool] = False  # then `prepare` reads them, for `context.suites`
    writes_tables: ClassVar[bool] = False  # then `gc` expires no snapshot while it runs

    def pin(self, home: Home) -> PinT:
        """Check what can be checked when the run begins, and fix the inputs that could change before this stage."""
        return cast(PinT, None)

    def warnings(self, home: Home, pinned: PinT) -> list[str]:
        """Say what is risky in a run that `pin` lets begin. `prepare` logs it, and the closing summary repeats it."""
        return []

    @abstractmethod
    def run(self, context: StageContext[PinT]) -> Outcome:
        """Do the work. A killed attempt is followed by another, so this must be safe to repeat."""

    def outputs_when_skipped(self, context: StageContext[PinT]) -> dict[str, Any]:
        """Return what to show beside the `reason` when an earlier stage has decided that the run stops."""
        return {}

    def in_use(self, outcome: Outcome) -> InUse:
        """Name the files and snapshots that `gc` must keep for as long as it keeps this outcome."""
        return outcome.read(self.artifact).in_use()

    def erase(self, stored: StoredResults, erasing: Erasing) -> None:
        """Remove erased text from this stage's stored results. It is repeated if the erasure is cut short."""
        return

    def problems(self, stored: StoredResults, survey: Survey) -> Iterator[Problem]:
        """Check the files of this stage's stored results for `verify`, and say how `repair` mends each."""
        return iter(())

    @property
    def pin_format(self) -> TypeAdapter[PinT]:
        """Converts a pin to JSON and back, by the return annotation of `pin`."""
        return TypeAdapter(get_type_hints(self.pin)["return"])


class CachedStage(Stage[PinT]):
    """A stage whose result is a pure function of its `identity`, and is stored under the hash of that."""

    version: ClassVar[int]  # raised whenever the same inputs would give another result
    gc_kind: ClassVar[str | None] = None  # `gc` frees unused results under this heading; with None, it keeps them all
    resumes: ClassVar[bool] = False  # from what lies in `work`, so no two runs may be there at once
    chooses_held_out: ClassVar[bool] = False  # then a variant first runs it with production's config

    @abstractmethod
    def identity(self, context: StageContext[PinT]) -> dict[str, Any]:
        """Return everything that changes the result, as JSON values by name. Config goes in by `Section.hashed`."""

    def identity_apart(self, context: StageContext[PinT]) -> Any:
        """Return a JSON value if production must not reuse what this variant would make. It joins the identity."""
        return None

    def with_held_out_of(self, outcome: Outcome, production: Outcome) -> Outcome:
        """Give a variant's result the held-out documents of production's."""
        return outcome

    def reuse(self, context: StageContext[PinT], outcome: Outcome) -> bool:
        """Check that a stored result is still whole, and make it current again where that takes work."""
        return True

    def reason_to_skip(self, context: StageContext[PinT]) -> str | None:
        """Say why the run should stop here, if it should. It is asked on a cache miss, unless the stage is forced."""
        return None

    def bulk(self, part: Location) -> Iterator[Location]:
        """Yield what `gc` may free of a file or folder in `work`, once only an older model's lineage needs it."""
        return iter(())
