"""The indirect-object task in one model's tokens: batches of sentences whose positions line up."""

import random
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from lakemill.errors import UsageError
from lakemill_serving.interpret.sentences import NAMES, Sentence
from lakemill_serving.interpret.subject import Subject

_FEWEST_NAMES = 5  # two for a sentence, and three others for its control
_LARGEST_BATCH = 32


@dataclass(frozen=True)
class IoiBatch:
    """Sentences of one template and layout. Each control is its sentence with three other names."""

    ids: Tensor  # [prompt, position]
    control_ids: Tensor
    answers: Tensor  # [prompt, 2]: the indirect object and the subject
    positions: dict[str, Tensor]  # IO, S1, S1+1, S2 and END, each [prompt]


def single_token_names(subject: Subject) -> dict[str, int]:
    spelled = {name: subject.continuation("to", " " + name) for name in NAMES}
    names = {name: ids[0] for name, ids in spelled.items() if len(ids) == 1}
    if len(names) < _FEWEST_NAMES:
        example = next(name for name in NAMES if name not in names)
        raise UsageError(
            f"{subject.name} cannot do the indirect-object task: it needs {_FEWEST_NAMES} first names that are single "
            f"tokens, and the tokenizer has {len(names)} ({example} is {subject.pieces(spelled[example])}). "
            "Try `inspect heads` on this model, or `inspect ioi` on a larger one such as openai-community/gpt2."
        )
    return names


def batches(subject: Subject, sentences: list[Sentence], names: dict[str, int], rng: random.Random) -> list[IoiBatch]:
    layouts: dict[tuple[int, ...], list[tuple[Sentence, list[int], list[int]]]] = defaultdict(list)
    for sentence in sentences:
        ids = subject.encode(sentence.text, "An indirect-object sentence")
        control = subject.encode(sentence.with_other_names(list(names), rng).text, "An indirect-object sentence")
        slots = [index for index, token in enumerate(ids) if token in {names[name] for name in sentence.names}]
        if len(slots) != 3 or len(control) != len(ids):
            raise UsageError(
                f"{subject.name} cannot do the indirect-object task: its tokenizer does not keep the names apart in "
                f"{subject.pieces(ids)}. Try `inspect heads` on this model."
            )
        layouts[sentence.template, len(ids), *slots].append((sentence, ids, control))
    return [
        _batch(rows[start : start + _LARGEST_BATCH], names, *layout[1:])
        for layout, rows in layouts.items()
        for start in range(0, len(rows), _LARGEST_BATCH)
    ]


def _batch(rows: list[tuple[Sentence, list[int], list[int]]], names: dict[str, int], *layout: int) -> IoiBatch:
    length, first, second, third = layout
    sentences, ids, controls = zip(*rows, strict=True)
    object_first = torch.tensor([sentence.object_first for sentence in sentences])
    s1 = torch.where(object_first, second, first)
    return IoiBatch(
        ids=torch.tensor(ids),
        control_ids=torch.tensor(controls),
        answers=torch.tensor([(names[s.indirect_object], names[s.subject]) for s in sentences]),
        positions={
            "IO": torch.where(object_first, first, second),
            "S1": s1,
            "S1+1": s1 + 1,
            "S2": torch.full_like(s1, third),
            "END": torch.full_like(s1, length - 1),
        },
    )
