"""The learning rate of each step: a linear warm-up, and then the configured decay."""

import math

from lakemill.config.training import Train


def learning_rate(train: Train, step: int) -> float:
    """The rate of a step, which counts from 1."""
    warmup = min(train.steps // 10, 2000) if train.warmup_steps is None else train.warmup_steps
    if step <= warmup:
        return train.lr * step / warmup
    done = (step - warmup - 1) / max(train.steps - warmup - 1, 1)
    height = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[train.decay]
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * height)
