"""What core asks of the `serving` package, beside its stages: scoring, generating, serving and inspecting."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lakemill.chat.transcript import Message
from lakemill.config import Config
from lakemill.config.evaluation import Task
from lakemill.registry.model_records import ModelRecord
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites, TaskSuite
from lakemill.storage.verdicts import Judgement, ModelScores, Ranking

LazyConfig = Callable[[], Config]  # called only if the model is a registered one


class Continuation(Record):
    model: str
    version: int | None  # None for a folder or a Hugging Face id
    prompt: str
    text: str


class Entrant(NamedTuple):
    """One combination of an experiment, with its model for each seed."""

    name: str
    values: dict[str, Any]
    models: list[ModelRecord]


class NamedRow(NamedTuple):
    """One row of a user's file. `where` names it in errors."""

    where: str
    fields: dict[str, Any]


Rows = Path | list[NamedRow]


class Inspection(Protocol):
    """What one `inspect` command found. Its `str` is a few lines for the terminal."""

    @property
    def warnings(self) -> list[str]: ...

    def to_dict(self) -> dict[str, Any]: ...

    def to_html(self) -> str: ...


class Interpreter(Protocol):
    """The functions of `lakemill_serving.interpret`, as far as the command line uses them."""

    def attention(self, model: str, prompt: str, *, heads: Sequence[str], config: LazyConfig) -> Inspection: ...

    def attribution(self, model: str, prompt: str, *, answer: str, against: str, config: LazyConfig) -> Inspection: ...

    def patch(
        self,
        model: str,
        clean: Sequence[str],
        corrupted: Sequence[str],
        *,
        answer: Sequence[str],
        against: Sequence[str],
        over: Sequence[str],
        path_to: Sequence[str],
        noise: bool,
        config: LazyConfig,
    ) -> Inspection: ...

    def heads(
        self,
        model: str,
        *,
        patterns: Sequence[str],
        prompts: Sequence[str],
        target: list[list[float]] | None,
        seed: int,
        config: LazyConfig,
    ) -> Inspection: ...

    def ioi(self, model: str, *, prompts: int, threshold: float, seed: int, config: LazyConfig) -> Inspection: ...

    def ccs(self, model: str, pairs: Rows, *, seed: int, config: LazyConfig) -> Inspection: ...

    def swap_graph(
        self, model: str, component: str, *, prompts: Rows | None, position: int, seed: int, config: LazyConfig
    ) -> Inspection: ...


class Serving(Protocol):
    @abstractmethod
    def generate(
        self, ref: str, config: LazyConfig, prompt: str, *, max_tokens: int, temperature: float, seed: int
    ) -> Continuation:
        """Continue a prompt with the model that `ref` names."""

    @abstractmethod
    def chat(
        self,
        ref: str,
        config: LazyConfig,
        messages: Sequence[Message],
        *,
        max_tokens: int,
        temperature: float,
        seed: int,
    ) -> Continuation:
        """Have the model that `ref` names answer the last of some messages."""

    @abstractmethod
    def named_task(self, task: Task) -> TaskSuite:
        """Load a task of lm-evaluation-harness, which may download its data, and list what it asks."""

    @abstractmethod
    def score(self, home: Home, suites: Suites, held_out_files: Sequence[str], ref: str) -> ModelScores:
        """Score the model that `ref` names."""

    @abstractmethod
    def compare(
        self, home: Home, suites: Suites, held_out_files: Sequence[str], a: str, b: str
    ) -> tuple[Judgement, str]:
        """Judge model `b` as the gate would if `a` were the champion, and render the comparison page."""

    @abstractmethod
    def rank(
        self, home: Home, suites: Suites, name: str, entrants: Sequence[Entrant], failed: Sequence[str]
    ) -> tuple[Ranking, str]:
        """Rank an experiment's variants on the same documents, and render the page of their curves."""

    @abstractmethod
    def serve(self, ref: str, config: Config | None, host: str, port: int) -> None:
        """Run the HTTP server until a signal."""

    @abstractmethod
    def interpreter(self) -> Interpreter:
        """Load the methods of `lakemill inspect`."""
