"""The fixed material that models are scored on, as `prepare` read it: reference text and tasks."""

from typing import Any, Literal

from lakemill.storage.artifacts import Record

TaskKind = Literal["choice", "cloze", "answer", "named"]


class ReferenceDocument(Record):
    doc_id: str
    entry: int  # its place in `evaluate.reference`
    origin: str
    text: str


class Question(Record):
    prompt: str
    answers: list[str]  # the right one, and any others that count as right
    choices: list[str] = []  # of a multiple-choice question, the right one among them


class TaskSuite(Record):
    name: str
    kind: TaskKind  # the shape of a file's rows, or "named" for a task of lm-evaluation-harness
    content_id: str  # changes with the questions and with how they are asked
    questions: list[Question]  # all of a file's, as the examples come from any; a named task's up to its limit
    texts: list[str]  # what must stay out of training
    metric: str  # the one that the gate checks
    num_fewshot: int | None = None
    limit: int | None = None


class Suites(Record):
    reference: list[ReferenceDocument] = []
    reference_id: str | None = None
    tasks: list[TaskSuite] = []
    warnings: list[str] = []

    def identity(self) -> dict[str, Any]:
        """Return the content ids, for a fingerprint. It is empty if there is neither reference text nor a task."""
        tasks = {task.name: task.content_id for task in self.tasks}
        return {name: value for name, value in (("reference", self.reference_id), ("tasks", tasks)) if value}

    def texts(self) -> set[str]:
        """Collect the text that no run may train on."""
        return {each.text for each in self.reference} | {text for task in self.tasks for text in task.texts}
