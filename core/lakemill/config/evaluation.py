"""What a model is scored on, and what it must show to become the champion."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lakemill.config.section import Count, Place, Positive, Section, Share, Whole

Precision = Literal["auto", "fp32", "bf16"]


class Reference(Section):
    path: Place
    """A file, a folder or a glob, local or `s3://`, in any format that a source can have."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field that holds the text."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class Task(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)]
    """Names the task in scores and checks. Without `path`, it is a task, group or tag of lm-evaluation-harness."""
    path: Place | None = None
    """A [file of your own questions](evaluation.md#your-own-questions), local or `s3://`."""
    num_fewshot: Whole | None = None
    """How many solved examples precede each question. By default none, or as many as a named task sets."""
    limit: Count | None = None
    """Ask only the first questions: this many of each task in a group."""
    suffix: str = ""
    """Text to put after each prompt, such as `"\\nAnswer:"`. Only with `path`."""
    metric: str | None = None
    """The metric that the gate checks, such as `acc_norm`. By default, the task's first that scores each item."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_a_name_or_a_file(self) -> Self:
        if self.path is None and ("/" in self.name or self.name.lower().endswith((".jsonl", ".json", ".csv"))):
            raise ValueError("looks like a file. Write it as {name: NAME, path: FILE}")
        if self.path is None and self.suffix:
            raise ValueError("sets suffix, which applies only to a task with a path")
        return self


class Evaluate(Section):
    max_megabytes_per_source: Positive = 2.0
    """How much is scored of each source's held-out text, and of each entry of `reference`. The gate also takes this
    much of each source's old documents, and of its new ones."""
    prompts: list[str] = ["The", "In the", "This is"]
    """The prompts of the samples on the model card and the comparison page."""
    head_scores: bool = False
    """Also score every attention head, and [log the scores](inspect.md#comparing-versions-in-mlflow) to the MLflow
    run."""
    reference: list[Reference] = []
    """[Fixed text](evaluation.md#reference-text) that no run trains on, which shows what a model forgets. An entry may
    be just its path."""
    tasks: list[Task] = []
    """[Questions](evaluation.md#tasks) that every model is asked. An entry may be just its name. They need the `tasks`
    extra."""
    precision: Precision = "auto"
    """What models are scored in. `auto` is bf16 on GPUs that have it, and otherwise fp32."""
    gpus: Whole | None = None
    """The GPUs that scoring asks for on AWS and Kubernetes. By default, [what the layout
    suggests](evaluation.md#large-models)."""

    def places(self) -> dict[str, str]:
        """Map the keys that name files to those files."""
        reference = {f"evaluate.reference[{number}]": each.path for number, each in enumerate(self.reference)}
        return reference | {
            f"evaluate.tasks[{number}]": each.path for number, each in enumerate(self.tasks) if each.path
        }

    @field_validator("tasks")
    @classmethod
    def _names_differ(cls, tasks: list[Task]) -> list[Task]:
        for name, count in Counter(task.name for task in tasks).items():
            if count > 1:
                raise ValueError(f'has {count} tasks named "{name}"; give each its own name')
        return tasks


class Gate(Section):
    max_source_regression: Annotated[float, Field(ge=0)] = 0.02
    """How far above the champion's the bits per byte may be on any source, on old data or on new data. 0.02 is 2%."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """The one-sided confidence with which the overall gain must be above zero, and a loss on a task must be shown."""
    max_reference_regression: Annotated[float, Field(ge=0)] = 0.05
    """How far the bits per byte on the reference text may be above the champion's, and above the base model's. 0.05 is
    5%."""
    max_task_regression: Share = 0.02
    """How far a task's score may fall below the champion's, and below the base model's. 0.02 is 2 points of accuracy. A
    larger fall that could be chance passes."""
