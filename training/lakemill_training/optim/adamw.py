"""AdamW, which works element by element and so needs nothing from other ranks."""

from collections import defaultdict
from typing import ClassVar

import torch
from torch.optim.adamw import adamw

from lakemill.config.training import Train
from lakemill_training.optim.rule import Slot


class AdamW:
    moments: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def __init__(self, train: Train) -> None:
        self._train = train
        self._lr_ratios = {
            "embedding.weight": train.embedding_lr_ratio,
            "positions.weight": train.embedding_lr_ratio,
            "head.weight": train.output_lr_ratio,
        }

    def update(self, slots: list[Slot], lr: float, count: int) -> None:
        groups: dict[tuple[float, float], list[Slot]] = defaultdict(list)
        for slot in slots:
            if slot.weight.numel():
                ratio = self._lr_ratios.get(slot.placement.name, 1.0)
                decay = self._train.weight_decay if slot.weight.ndim > 1 else 0.0  # norms and biases do not decay
                groups[ratio, decay].append(slot)
        for (ratio, decay), group in groups.items():
            counts = torch.full([len(group)], count - 1, dtype=torch.float32, device=group[0].weight.device)
            adamw(
                [slot.weight for slot in group],
                [slot.gradient for slot in group],
                [slot.moments[0] for slot in group],
                [slot.moments[1] for slot in group],
                max_exp_avg_sqs=[],
                state_steps=list(counts.unbind()),
                fused=True,
                amsgrad=False,
                beta1=self._train.betas[0],
                beta2=self._train.betas[1],
                lr=lr * ratio,
                weight_decay=decay / ratio,  # a higher rate does not shrink the weights faster
                eps=1e-8,
                maximize=False,
            )
