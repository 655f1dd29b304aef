"""The quality filter: what teaches it, and how much it keeps."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from lakemill.config.formats import Format
from lakemill.config.section import Count, HubIdOrPath, Place, Section, Share

FEWEST_EXAMPLES = 10  # of each kind
_USUAL_MIN_SCORE = 0.5


class Examples(Section):
    path: Place
    """A file, a folder or a glob, local or `s3://`, in any format that a source can have."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field that holds the text."""
    format: Format = "auto"
    """The [format](formats.md) of every file, such as `lines` for an example a line."""
    where: Annotated[str, Field(min_length=1)] | None = None
    """An SQL [condition](metadata.md#choosing-rows) that a row must meet, such as `label = 1`."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


class Quality(Section):
    good: Annotated[list[Examples], BeforeValidator(_listed)] = []
    """Examples of the text to keep: a path, or a list."""
    bad: Annotated[list[Examples], BeforeValidator(_listed)] = []
    """Examples of the text to drop. Without them, a sample of the lake stands in."""
    model: HubIdOrPath | None = None
    """A [Hugging Face classifier](quality.md#a-hugging-face-classifier) to use in place of examples: an id, or a folder
    (local or `s3://`)."""
    label: Annotated[str, Field(min_length=1)] | None = None
    """The label of `model` that means good, where its labels do not tell."""
    min_score: Share | None = None
    """Keep the documents whose probability of being good is at least this. By default 0.5."""
    keep_share: Annotated[Share, Field(gt=0)] | None = None
    """In place of `min_score`: keep [this share](quality.md#choosing-how-much-to-keep) of the documents, the best."""
    edition: Count = 1
    """Raise it to sample the lake again, and to find the score of `keep_share` anew."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_score is not None and self.keep_share is not None:
            raise ValueError("sets both min_score and keep_share; choose one")
        if self.model and (self.good or self.bad):
            raise ValueError("sets both examples and a model; choose one")
        if self.bad and not self.good:
            raise ValueError(f"has only bad examples; it needs at least {FEWEST_EXAMPLES} good ones too, as good")
        if self.label and not self.model:
            raise ValueError("sets label, which applies only to a model")
        return self

    @property
    def has_teacher(self) -> bool:
        return bool(self.good or self.model)

    @property
    def fixed_threshold(self) -> float | None:
        """The lowest score that is kept, or None if the documents' scores decide it."""
        return None if self.keep_share else _USUAL_MIN_SCORE if self.min_score is None else self.min_score

    def places(self) -> dict[str, str]:
        """List the files and folders that this names, by key."""
        examples = {"good": self.good, "bad": self.bad}
        found = {f"{kind}[{n}].path": each.path for kind in examples for n, each in enumerate(examples[kind])}
        return found | ({"model": self.model} if self.model else {})
