"""Making lm-evaluation-harness's task objects: its own by name, and those for a user's questions."""

import difflib
import logging
import os
import random
from collections.abc import Iterator
from functools import cache
from operator import itemgetter
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # these two are read when the libraries are imported
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

import datasets
import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from lakemill.config.evaluation import Task
from lakemill.errors import LakemillError, UsageError
from lakemill.storage.hashing import digest
from lakemill.storage.suites import Question, TaskSuite

SEED = 1234  # the harness's own, so that few-shot examples and scores equal those of its command line
LoadedTasks = dict[str, Any]  # as TaskManager.load gives them: "tasks" and "groups", each by name

logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of every custom dataset and every loaded model
datasets.disable_progress_bars()
datasets.logging.set_verbosity_error()

_EXACT_MATCH = {"metric": "exact_match", "ignore_case": True, "regexes_to_ignore": [r"^\s+", r"[\s.!]+$"]}
_FILE_TASKS: dict[str, dict[str, Any]] = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": itemgetter("choices"),
        "doc_to_target": lambda row: row["choices"].index(row["answers"][0]),
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "cloze": {
        "output_type": "loglikelihood",
        "doc_to_target": lambda row: f" {row['answers'][0]}",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "answer": {"output_type": "generate_until", "doc_to_target": itemgetter("answers"), "metric_list": [_EXACT_MATCH]},
}


def file_task(suite: TaskSuite, answer_tokens: int) -> LoadedTasks:
    """Make the task that asks a user's questions. Their text passes through no template."""
    rows = datasets.Dataset.from_list([question.model_dump() for question in suite.questions])
    settings = {
        "task": suite.name,
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "fewshot_split": "test",  # the harness then never shows a question its own answer
        "doc_to_text": itemgetter("prompt"),
        **_FILE_TASKS[suite.kind],
    }
    if suite.kind == "answer":
        settings["generation_kwargs"] = {"until": ["\n"], "do_sample": False, "max_gen_toks": answer_tokens}
    return _with_examples({"tasks": {suite.name: ConfigurableTask(config=settings)}, "groups": {}}, suite.num_fewshot)


def named_task(settings: Task) -> tuple[LoadedTasks, TaskSuite]:
    """Load one of the harness's tasks, groups or tags, with its data, and describe what it asks."""
    loaded = _with_examples(_load(settings.name), settings.num_fewshot)
    tasks = list(loaded["tasks"].values())
    if any(getattr(task, "UNSAFE_CODE", False) for task in tasks):
        raise UsageError(
            f'Task "{settings.name}" runs the code that a model writes, which lakemill does not. Remove it.'
        )
    metric = _gate_metric(settings, tasks)
    try:
        questions = [_question(task, row) for task in tasks for _, row in task.doc_iterator(limit=settings.limit)]
        for task in tasks:  # too many examples would otherwise show only after training
            task.fewshot_context(doc=task.eval_docs[0], num_fewshot=task.config.num_fewshot)
            task.set_fewshot_seed(SEED)
    except Exception as error:  # a task's own code may raise anything
        raise UsageError(
            f'Task "{settings.name}" cannot put its questions ({first_line(error)}). '
            "Lower its num_fewshot, or remove it."
        ) from error
    texts = {text for task in tasks for row in task.eval_docs for text in _strings(row)}
    texts |= {f"{question.prompt} {answer}" for question in questions for answer in question.answers}
    how = [[task.task_name, str(task.VERSION), task.config.num_fewshot] for task in tasks]
    return loaded, TaskSuite(
        name=settings.name,
        kind="named",
        content_id=digest([how, [question.model_dump() for question in questions], metric]),
        questions=questions,
        texts=sorted(texts),
        metric=metric,
        num_fewshot=settings.num_fewshot,
        limit=settings.limit,
    )


@cache
def _manager() -> TaskManager:
    return TaskManager()


def _load(name: str) -> LoadedTasks:
    known = _manager().all_tasks
    if name not in known:
        close = difflib.get_close_matches(name, known, 3)
        raise UsageError(
            f'evaluate.tasks names "{name}", which lm-evaluation-harness does not have. '
            + (f"Did you mean {' or '.join(close)}? " if close else "`lm-eval ls tasks` lists its tasks. ")
            + "A file of your own is given as {name: NAME, path: FILE}."
        )
    random.seed(0)  # some tasks shuffle their choices
    np.random.seed(SEED)
    try:
        return dict(_manager().load([name]))
    except ImportError as error:
        raise UsageError(f'Task "{name}" needs another package ({first_line(error)}). Install it.') from error
    except Exception as error:  # those of `datasets`, of the Hub's client and of a task's own code share no base
        raise LakemillError(
            f'Task "{name}" needs to download its data set, and could not get it ({first_line(error)}). Check the '
            "network, and HF_TOKEN if it is gated. Offline, copy HF_HOME from a machine that has run the task, or give "
            "the questions as a file: {name: NAME, path: FILE}."
        ) from error


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:300]


def _with_examples(loaded: LoadedTasks, count: int | None) -> LoadedTasks:
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", count if count is not None else task.config.num_fewshot or 0)
        task.set_fewshot_seed(SEED)
    return loaded


def _gate_metric(settings: Task, tasks: list[Any]) -> str:
    """Choose among the metrics that are a mean over questions, since only those can be paired."""
    means = [[name for name, how in task.aggregation().items() if how is mean] for task in tasks]
    usable = [name for name in means[0] if all(name in others for others in means)]
    if not usable:
        raise UsageError(
            f'Task "{settings.name}" has no metric that scores each question, so the gate cannot compare models on it. '
            "Remove it. For perplexity, put the text under evaluate.reference."
        )
    if settings.metric not in (None, *usable):
        raise UsageError(
            f'The gate cannot check task "{settings.name}" by "{settings.metric}". Use {" or ".join(usable)}.'
        )
    return settings.metric or usable[0]


def _question(task: Any, row: dict[str, Any]) -> Question:
    prompt, target = task.doc_to_text(row), task.doc_to_target(row)
    choices = [str(choice) for choice in task.doc_to_choice(row)] if task.config.doc_to_choice is not None else []
    if isinstance(prompt, int):  # the choices are prompts, all with one ending
        return Question(prompt=f"… {target}", choices=choices, answers=[choices[prompt]])
    targets = target if isinstance(target, list) else [target]
    answers = [choices[each] if isinstance(each, int) and 0 <= each < len(choices) else str(each) for each in targets]
    return Question(prompt=str(prompt), choices=choices, answers=[answer.strip() for answer in answers])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
