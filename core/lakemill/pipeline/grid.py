"""From an experiment's `--vary KEY=V1,V2` to the config of each of its runs. Nothing runs until all are valid."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from lakemill.config import Config
from lakemill.config.bounded_yaml import parse_yaml
from lakemill.errors import UsageError
from lakemill.pipeline.config_file import load_config
from lakemill.pipeline.variants import TRIED_SECTIONS, as_variant, check_name, section_of

MOST_RUNS = 64


@dataclass(frozen=True)
class Trial:
    name: str
    overrides: list[str]
    config: Config


@dataclass(frozen=True)
class Combination:
    name: str
    values: dict[str, Any]  # by dotted key
    overrides: list[str]  # all that sets it apart from production
    trials: list[Trial] = field(default_factory=list)  # one for each seed

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"No variant was run, since {' '.join(self.overrides)} is wrong. {error}") from None


def combinations(
    name: str, file: Path, overrides: Sequence[str], vary: Sequence[str], seeds: int, production: Config
) -> list[Combination]:
    check_name(name, "An experiment")
    axes = dict(map(_axis, vary))
    if not axes or len(axes) < len(vary):
        raise UsageError("Give --vary once for each key, such as: --vary train.lr=0.001,0.003")
    if seeds > 1 and "train.seed" in axes:
        raise UsageError("--seeds sets train.seed, so that cannot be varied too. Drop one of the two.")
    if (runs := math.prod(map(len, axes.values())) * seeds) > MOST_RUNS:
        raise UsageError(f"That grid has {runs:,} runs, and the most is {MOST_RUNS}. Use fewer values or seeds.")
    common, grid = [each for each in overrides if section_of(each) in TRIED_SECTIONS], []
    for number, chosen in enumerate(product(*axes.values()), 1):
        values = dict(zip(axes, chosen, strict=True))
        own = [f"{key}={_spelled(value)}" for key, value in values.items()]
        combination = Combination(f"{name}-{number}", values, common + own)
        with combination.blamed():
            first = load_config(file, [*overrides, *own]).train.seed
            for seed in range(first, first + seeds):
                trial_name, its = combination.name, own
                if seed != first:
                    trial_name, its = f"{trial_name}-seed{seed}", [*own, f"train.seed={seed}"]
                config = load_config(file, [*overrides, *its])
                as_variant(trial_name, config, production)
                combination.trials.append(Trial(trial_name, its, config))
        grid.append(combination)
    return grid


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    values = [_as_number(value) for value in parse_yaml(f"[{listed}]", f"--vary {key[:100]}")]
    if not values:
        raise UsageError(f'--vary takes KEY=V1,V2, such as train.lr=0.001,0.003, and got "{text}".')
    if section_of(key) not in TRIED_SECTIONS:
        raise UsageError(f"--vary {key} changes no model. Vary a key under: {', '.join(TRIED_SECTIONS)}.")
    if len(set(map(_spelled, values))) < len(values):
        raise UsageError(f"--vary {key} has a value twice. To repeat a run with other seeds, use --seeds.")
    return key, values


def _as_number(value: Any) -> Any:
    """YAML takes 3e-4 for text."""
    with suppress(ValueError):
        if isinstance(value, str) and "e" in value.lower():
            return float(value)
    return value


def _spelled(value: Any) -> str:
    is_word = isinstance(value, str) and value.isidentifier() and parse_yaml(value, "--vary") == value
    return value if is_word else json.dumps(value, default=str)
