"""The learning rate of each step: a linear warm-up, and then the configured decay."""

import math

from lakemill.config.training import Train


def warmup_steps(train: Train) -> int:
    return min(train.steps // 10, 2000) if train.warmup_steps is None else train.warmup_steps


def last_steady_step(train: Train) -> int:
    """The step after which `wsd` decays: up to it, a longer run is the same. 0 for the other schedules."""
    return train.steps - max(round(train.steps * train.decay_share), 1) if train.decay == "wsd" else 0


def learning_rate(train: Train, step: int) -> float:
    """The rate of a step, which counts from 1."""
    warmup = warmup_steps(train)
    if train.decay == "wsd":  # the decay ends where it should even if the warm-up reaches into it
        steady = last_steady_step(train)
        fallen = max(step - steady, 0) / (train.steps - steady)
        return train.lr * min(step / max(warmup, 1), 1 - (1 - train.min_lr_ratio) * fallen)
    if step <= warmup:
        return train.lr * step / warmup
    done = (step - warmup - 1) / max(train.steps - warmup - 1, 1)
    height = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[train.decay]
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * height)
