"""The contract between the engine and a stage.

A stage is a module, named in `lakemill.graph`. It imports torch or pyspark only inside `run`, so that checking it and
finding it cached are quick. It defines:

    run(context) -> Outcome
    pin(home) -> JSON          optional: `prepare` calls it to check what it can and fix what the run will use

A cached stage also defines:

    VERSION: int               raised whenever the same inputs would give another result
    identity(context) -> dict  everything that changes the result, by name; its hash is the fingerprint
    reuse(context, outcome) -> bool   optional: whether a stored result is still whole; it may make it current again
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from lakemill.artifacts import Champion, Record
from lakemill.config import Config
from lakemill.home import Home
from lakemill.storage import Location

R = TypeVar("R", bound=Record)


class Outcome(Record):
    outputs: dict[str, Any]  # shown to users by `run --json`, and so a public surface
    details: dict[str, Any] = {}  # for later stages only
    content_id: str = ""  # equal ids promise equal content; a cached stage that gives none gets its `work_id`
    idle: bool = False  # there was nothing to do
    reused: bool = False  # a stage without a fingerprint found its result already in place
    summary: str = ""  # one line for people

    @classmethod
    def of(cls, record: Record, *, internal: tuple[str, ...] = (), content_id: str = "", summary: str = "") -> Self:
        """Publish a record's fields as outputs, but for the `internal` ones."""
        outputs = record.model_dump(mode="json")
        details = {name: outputs.pop(name) for name in internal}
        return cls(outputs=outputs, details=details, content_id=content_id, summary=summary)

    def read(self, kind: type[R]) -> R:
        return kind.model_validate(self.outputs | self.details)


@dataclass(frozen=True)
class StageContext:
    home: Home
    run_id: str
    attempt: Location  # a new, empty folder for this attempt's results
    work: Location  # the parent of `attempt`, shared by all attempts at the same work: checkpoints go here
    work_id: str = ""  # names that work: the same on a retry, and new when the fingerprint changes or on --force
    pinned: Any = None  # what this stage's `pin` returned
    upstream: Mapping[str, Outcome] = field(default_factory=dict)  # every earlier stage of this run, by name
    champion: Champion | None = None
    parent: Champion | None = None  # the champion, when this run continues from it
    forced: bool = False  # by --force: reuse no earlier file
    confirm_lease: Callable[[], None] = lambda: None  # call before changing anything shared, such as an alias

    @property
    def config(self) -> Config:
        return self.home.config
