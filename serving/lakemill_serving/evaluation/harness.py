"""Asking a model a task's questions, through lm-evaluation-harness."""

import math
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from lm_eval.api import task as harness_task
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from scipy.special import softmax
from tqdm import tqdm

from lakemill.config.evaluation import Task
from lakemill.errors import LakemillError
from lakemill.progress import Report, progress
from lakemill.storage.suites import Question, TaskSuite
from lakemill_serving.evaluation.scores import TaskFailed, TaskScores
from lakemill_serving.evaluation.task_loading import SEED, LoadedTasks, file_task, first_line, named_task
from lakemill_serving.loading import LoadedModel

_CPU_BATCH, _LARGEST_GPU_BATCH = 8, 64
_SPARE_TOKENS = 8  # that a short answer may take beyond the longest right one

_Request = tuple[Any, list[int], list[int]]  # its texts, and the tokens of its context and its continuation
_Sample = dict[str, Any]  # the harness's log of one question

harness_task.tqdm = partial(tqdm, disable=True)  # its one bar that no argument turns off


def run_task(loaded: LoadedModel, suite: TaskSuite) -> TaskScores:
    tasks = _tasks(loaded, suite)
    try:
        with progress(f"{loaded.name} on {suite.name}") as report, torch.random.fork_rng():
            torch.manual_seed(SEED)
            results = evaluate(_Model(loaded, report), tasks, limit=suite.limit, bootstrap_iters=0)
        return _scores(suite, tasks, results)
    except TaskFailed:
        raise
    except Exception as error:  # the harness asserts, and a task's own code may raise anything
        raise TaskFailed(
            f'Task "{suite.name}" failed on {loaded.name} ({first_line(error)}). Remove it from evaluate.tasks, or '
            "change its settings."
        ) from error


def _tasks(loaded: LoadedModel, suite: TaskSuite) -> LoadedTasks:
    if suite.kind != "named":
        answers = [f" {answer}" for question in suite.questions for answer in question.answers]
        longest = max(map(len, loaded.tokenizer(answers, add_special_tokens=False)["input_ids"]))
        return file_task(suite, min(longest + _SPARE_TOKENS, max(loaded.context // 2, 1)))
    tasks, found = named_task(
        Task(name=suite.name, num_fewshot=suite.num_fewshot, limit=suite.limit, metric=suite.metric)
    )
    if found.content_id != suite.content_id:
        raise LakemillError(f'The questions of task "{suite.name}" changed after this run began. Start a new run.')
    return tasks


class _Model(HFLM):
    """The harness's wrapper of a `transformers` model, with our progress bar, and with no limit on a continuation."""

    def __init__(self, loaded: LoadedModel, report: Report) -> None:
        on_gpu = loaded.model.device.type == "cuda"
        super().__init__(
            loaded.model,
            backend="causal",
            tokenizer=loaded.tokenizer,
            max_length=loaded.context,
            batch_size="auto" if on_gpu else _CPU_BATCH,
            max_batch_size=_LARGEST_GPU_BATCH,
            softmax_dtype="float32",
        )
        self._name, self._report, self._answered = loaded.name, report, count(1)
        self.set_cache_hook(self)

    def add_partial(self, *_: Any) -> None:
        """Count a request that has been answered. The harness calls this on its cache hook."""
        self._report(next(self._answered))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        self._report(0, total=len(requests))
        return super().loglikelihood(requests, disable_tqdm)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        self._report(0, total=len(requests))
        return super().generate_until(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[_Request], *_: Any, **__: Any) -> list[tuple[float, bool]]:
        """Score a continuation that is longer than the model's context in pieces, where the harness would fail."""
        pieces = [self._pieces(*request) for request in requests]
        scored = iter(super()._loglikelihood_tokens([each for split in pieces for each in split], disable_tqdm=True))
        by_request = (list(islice(scored, len(split))) for split in pieces)
        results = [(sum(nats for nats, _ in each), all(greedy for _, greedy in each)) for each in by_request]
        if any(math.isnan(likelihood) for likelihood, _ in results):  # or the first choice would count as its answer
            raise TaskFailed(f"{self._name} computes NaN: its weights are damaged, or its training diverged.")
        return results

    def _pieces(self, texts: Any, context: list[int], continuation: list[int]) -> list[_Request]:
        size = len(continuation) if len(continuation) <= self.max_length else max(self.max_length // 2, 1)
        starts = range(0, len(continuation), size)
        return [(texts, context + continuation[:start], continuation[start : start + size]) for start in starts]


def _scores(suite: TaskSuite, tasks: LoadedTasks, results: Any) -> TaskScores:
    # A task with several ways to extract an answer logs each question once for each. The first is its own choice.
    logs = [results["samples"][name] for name in tasks["tasks"]]
    samples = [sample for log in logs for sample in log if sample["filter"] == log[0]["filter"]]
    values = [float(sample[suite.metric]) for sample in samples]
    if not np.isfinite(values).all():
        raise ValueError(f"{suite.metric} is not a number for every question")
    reported = {
        key.partition(",")[0]: float(value)
        for key, value in results["results"].get(suite.name, {}).items()
        if key.endswith(f",{samples[0]['filter']}") and isinstance(value, float | int) and math.isfinite(value)
    }
    details = [_detail(question, sample) for question, sample in zip(suite.questions, samples, strict=False)]
    return TaskScores(
        metrics=reported | {suite.metric: float(np.mean(values))},
        higher_is_better=next(iter(tasks["tasks"].values())).higher_is_better().get(suite.metric) is not False,
        values=values,
        likelihoods=[likelihood for likelihood, _ in details],
        answers=[answer for _, answer in details],
    )


def _detail(question: Question, sample: _Sample) -> tuple[float | None, str | None]:
    """Return the probability that the model gave the right answer, and the answer that it gave."""
    responses = sample["filtered_resps"]
    if not isinstance(responses[0], tuple):
        return None, str(responses[0])
    likelihoods = [likelihood for likelihood, _ in responses]
    if not question.choices:
        return math.exp(likelihoods[0]), None
    shares = softmax(likelihoods[: len(question.choices)])
    right = [
        share for share, choice in zip(shares, question.choices, strict=False) if choice.strip() in question.answers
    ]
    return float(sum(right)), question.choices[int(np.argmax(shares))]
