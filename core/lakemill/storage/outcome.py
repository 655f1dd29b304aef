"""How a stage's result is stored, in its manifest and in the record of each run that used it."""

from typing import Any, Self, TypeVar

from lakemill.storage.artifacts import Artifact, Record

ArtifactT = TypeVar("ArtifactT", bound=Artifact)


class Outcome(Record):
    """An artifact as JSON values, with what the engine must know of it. Stages use `of` and `read`, not the values."""

    outputs: dict[str, Any]  # shown to users by `run --json`, and so a public surface
    details: dict[str, Any] = {}  # for later stages only
    content_id: str = ""  # equal ids promise equal content; a cached stage that gives none gets its `work_id`
    idle: bool = False  # there was nothing to do
    reused: bool = False  # a stage without a fingerprint found its result already in place
    summary: str = ""  # one line for people

    @classmethod
    def of(
        cls, artifact: Artifact, *, content_id: str = "", summary: str = "", idle: bool = False, reused: bool = False
    ) -> Self:
        return cls(outputs={}, content_id=content_id, summary=summary, idle=idle, reused=reused).holding(artifact)

    def holding(self, artifact: Artifact) -> Self:
        """Return a copy that stores `artifact` in place of the present one."""
        outputs = artifact.model_dump(mode="json")
        details = {name: outputs.pop(name) for name in artifact.internal}
        return self.model_copy(update={"outputs": outputs, "details": details})

    def read(self, kind: type[ArtifactT]) -> ArtifactT:
        return kind.model_validate(self.outputs | self.details)
