"""Memory per rank on real gloo ranks, as a share of one process's. Exits 1 if a target is missed.

The figures count bytes, not seconds, so they do not depend on how busy the machine is.
"""

import os
import sys
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from _training_ranks import on_ranks
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from lakemill.config.training import Model, Parallel, Train
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.architecture import design
from lakemill_training.models.initialization import RandomWeights
from lakemill_training.parallel.mesh import Mesh

VOCAB = 1024
Measure = Callable[[Trainer, Callable[[], object]], int]


def optimizer_state(trainer: Trainer, step: Callable[[], object]) -> int:
    step()
    return sum(tensor.nbytes for tensor in trainer.optimizer.tensors())


def saved_for_backward(parameters: Iterable[Tensor], step: Callable[[], object]) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so no address comes twice
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step()
    weights = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def saved_activations(trainer: Trainer, step: Callable[[], object]) -> int:
    return saved_for_backward(trainer.model.parameters(), step)


def peak_of_a_step(trainer: Trainer, step: Callable[[], object]) -> int:
    """The allocator's high-water mark above the weights, gradients and optimizer, kernels' scratch included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _measured(measure: Measure, family: Any, train: Train, parallel: Parallel) -> int:
    model = design(Model(family=family, hidden=256, heads=8), vocab=VOCAB, seq_len=train.seq_len, eod_id=0)
    trainer = Trainer(model, train, parallel, Mesh.build(parallel, torch.device("cpu")), torch.float32)
    trainer.optimizer.load(RandomWeights(model, 0))
    tokens = np.random.default_rng(0).integers(VOCAB, size=(1, train.seq_len + 1))
    return measure(trainer, lambda: trainer.step(1, tokens))


def worst_rank(measure: Measure, family: str, seq_len: int = 512, recompute: bool = False, **layout: Any) -> int:
    parallel = Parallel(**layout)
    train = Train(seq_len=seq_len, global_batch=parallel.data, micro_batch=1, recompute=recompute)
    return max(on_ranks(parallel.ranks, _measured, measure, family, train, parallel))


def saved_by_transformers(trainer: Trainer, _step: Callable[[], object]) -> int:
    from transformers import AutoConfig, AutoModelForCausalLM

    from lakemill_training.models.huggingface.config import to_config

    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_config(trainer.model.architecture))).train()
    ids = torch.zeros(1, trainer.model.architecture.positions, dtype=torch.int64)
    return saved_for_backward(peer.parameters(), lambda: peer(ids, labels=ids, use_cache=False))


def main() -> int:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    print(f"4 layers, width 256, 8 heads, vocabulary {VOCAB:,}, one sequence of 512 tokens a rank, fp32")
    missed = False
    for family in ("llama", "gpt2"):
        dense = {
            measure: worst_rank(measure, family) for measure in (optimizer_state, saved_activations, peak_of_a_step)
        }
        rows: list[tuple[str, Measure, dict[str, Any], float | None]] = [
            ("optimizer state, data 4, ZeRO-1", optimizer_state, {"data": 4, "zero": 1}, 0.30),
            ("saved activations, tensor 2", saved_activations, {"tensor": 2}, None),
            ("saved activations, tensor 2 + sequence", saved_activations, {"tensor": 2, "sequence": True}, 0.60),
            ("saved activations, context 2", saved_activations, {"context": 2, "sequence": True}, 0.60),
            ("saved activations, 10 x the length", saved_activations, {"seq_len": 5120}, 11),
            ("peak of a step, 10 x the length", peak_of_a_step, {"seq_len": 5120}, 11),
            ("peak of a step, recompute", peak_of_a_step, {"recompute": True}, None),
        ]
        for label, measure, options, target in rows:
            size = worst_rank(measure, family, **options)
            ratio = size / dense[measure]
            verdict = "" if target is None else f"target {target:g}: {'met' if ratio <= target else 'MISSED'}"
            missed |= target is not None and ratio > target
            print(f"{family:6} {label:40} {size / 2**20:7.1f} MiB {ratio:7.3f} x one process  {verdict}")
        ours = dense[saved_activations]
        ratio = ours / worst_rank(saved_by_transformers, family)
        print(f"{family:6} {'saved activations, one process':40} {ours / 2**20:7.1f} MiB {ratio:7.3f} x transformers")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
