"""What this package offers core, beside its stages. Each method imports what it needs, since torch is slow to load."""

from collections.abc import Sequence

from lakemill.chat.transcript import Message
from lakemill.config import Config
from lakemill.config.evaluation import Task
from lakemill.errors import UsageError
from lakemill.providers.serving import Continuation, Entrant, Interpreter, LazyConfig, Serving
from lakemill.storage.home import Home
from lakemill.storage.suites import Suites, TaskSuite
from lakemill.storage.verdicts import Judgement, ModelScores, Ranking


class ServingProvider(Serving):
    def generate(
        self, ref: str, config: LazyConfig, prompt: str, *, max_tokens: int, temperature: float, seed: int
    ) -> Continuation:
        from lakemill_serving.devices import best_device
        from lakemill_serving.lakemill_generation import generate
        from lakemill_serving.loading import load_model

        loaded = load_model(ref, config, device=best_device())
        text = generate(loaded.model, loaded.tokenizer, prompt, max_tokens, temperature, seed)
        return Continuation(model=loaded.name, version=loaded.version, prompt=prompt, text=text)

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
        from jinja2 import TemplateError

        from lakemill_serving.devices import best_device
        from lakemill_serving.lakemill_generation import NO_TEMPLATE, chat
        from lakemill_serving.loading import load_model

        loaded, turns = load_model(ref, config, device=best_device()), [each._asdict() for each in messages]
        if not loaded.tokenizer.chat_template:
            remedy = "Leave out --chat, or train it with a source of kind chat"
            raise UsageError(f"{loaded.name} cannot chat: {NO_TEMPLATE}. {remedy}.")
        try:
            text = chat(loaded.model, loaded.tokenizer, turns, max_tokens, temperature, seed)
        except TemplateError as error:
            raise UsageError(f"The chat template of {loaded.name} refuses these messages: {error}") from None
        return Continuation(model=loaded.name, version=loaded.version, prompt=messages[-1].content, text=text)

    def named_task(self, task: Task) -> TaskSuite:
        from lakemill_serving.evaluation.task_loading import named_task

        return named_task(task)[1]

    def score(self, home: Home, suites: Suites, held_out_files: Sequence[str], ref: str) -> ModelScores:
        from lakemill_serving.release import by_hand

        return by_hand.score(home, suites, held_out_files, ref)

    def compare(
        self, home: Home, suites: Suites, held_out_files: Sequence[str], a: str, b: str
    ) -> tuple[Judgement, str]:
        from lakemill_serving.release import by_hand

        return by_hand.compare(home, suites, held_out_files, a, b)

    def rank(
        self, home: Home, suites: Suites, name: str, entrants: Sequence[Entrant], failed: Sequence[str]
    ) -> tuple[Ranking, str]:
        from lakemill_serving.release import curves, ranking

        ranked = ranking.rank(home, suites, entrants)
        return ranked, curves.experiment_page(home, name, ranked, entrants, failed)

    def serve(self, ref: str, config: Config | None, host: str, port: int) -> None:
        from lakemill_serving.server.running import serve

        serve(ref, config, host, port)

    def interpreter(self) -> Interpreter:
        from lakemill_serving import interpret

        return interpret
