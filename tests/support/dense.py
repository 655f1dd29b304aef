"""The reference for every layout: each family in plain torch on one process, sharing no code with the engine."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from lakemill_training.models.architecture import Architecture


def tiny(family, **changes):
    """Awkward on purpose: a prime vocabulary, an odd number of layers, and shared key-value heads but in GPT-2."""
    shape = {"vocab": 257, "positions": 17, "layers": 3, "hidden": 20, "heads": 8, "head_dim": 4, "ffn_hidden": 28}
    shape |= {"kv_heads": 8 if family == "gpt2" else 4, "tied": True, "bos_id": 0, "eos_id": 0}
    return Architecture(family=family, **shape | changes)


class Weights(dict):
    """Random values for every parameter, norms and biases included, so that no mistake hides behind a 0 or a 1."""

    def __init__(self, model):
        generator = torch.Generator().manual_seed(7)
        for name, shape in model.shapes().items():
            values = 0.2 * torch.randn(shape, generator=generator, dtype=torch.float64)
            self[name] = values + 1 if name.endswith("norm.weight") else values

    def read(self, name, box):
        return self[name][box.slices]


def batch(model, train, step):
    return np.random.default_rng(step).integers(model.vocab, size=(train.global_batch, train.seq_len + 1))


def logits(model, weights, ids):
    gpt2, length = model.family == "gpt2", ids.shape[1]

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        x = x - x.mean(-1, keepdim=True) if gpt2 else x
        x = x / (x.square().mean(-1, keepdim=True) + model.norm_eps).sqrt()
        return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def heads(name, x, rotate):
        x = linear(name, x).unflatten(-1, (-1, model.head_dim)).transpose(1, 2)
        if f"{name}_norm.weight" in weights:
            x = norm(f"{name}_norm", x)
        if rotate:
            speeds = model.rope_base ** (-torch.arange(0, model.head_dim, 2).double() / model.head_dim)
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * torch.arange(length)[:, None] * speeds)
            x = torch.cat([turned.real, turned.imag], -1)
        return x.repeat_interleave(model.heads // x.shape[1], 1)

    x = weights["embedding.weight"][ids] + (weights["positions.weight"][:length] if gpt2 else 0)
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    for block in (f"blocks.{layer}" for layer in range(model.layers)):
        y = norm(f"{block}.attention_norm", x)
        q, k, v = (heads(f"{block}.attention.{n}", y, not gpt2 and n != "value") for n in ("query", "key", "value"))
        pattern = (q @ k.mT / math.sqrt(model.head_dim)).masked_fill(future, -math.inf).softmax(-1)
        x = x + linear(f"{block}.attention.out", (pattern @ v).transpose(1, 2).flatten(2))
        y = norm(f"{block}.ffn_norm", x)
        up = linear(f"{block}.ffn.up", y)
        y = F.gelu(up, approximate="tanh") if gpt2 else F.silu(linear(f"{block}.ffn.gate", y)) * up
        x = x + linear(f"{block}.ffn.down", y)
    return norm("norm", x) @ weights["embedding.weight" if model.tied else "head.weight"].T


class Muon(torch.optim.Optimizer):
    """One matrix at a time, with the Newton-Schulz polynomial applied to its singular values."""

    def __init__(self, parameters, settings):
        super().__init__(parameters, {})
        self.settings = settings

    @torch.no_grad()
    def step(self):
        lr, beta = self.settings.lr, self.settings.muon_momentum
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight]["sum"] = beta * self.state[weight].get("sum", 0) + weight.grad
            left, values, right = torch.linalg.svd(weight.grad + beta * momentum, full_matrices=False)
            values = values / values.norm()
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            weight *= 1 - lr * self.settings.weight_decay
            weight -= lr * 0.2 * math.sqrt(max(weight.shape)) * (left * values) @ right


def optimizers(weights, settings):
    ratios = {"embedding": settings.embedding_lr_ratio, "positions": settings.embedding_lr_ratio}
    ratios["head"] = settings.output_lr_ratio
    groups, hidden = [], []
    for name, weight in weights.items():
        ratio = ratios.get(name.partition(".")[0], 1)
        if settings.optimizer == "muon" and name.startswith("blocks") and weight.ndim == 2:
            hidden.append(weight)
        else:
            decay = settings.weight_decay / ratio if weight.ndim == 2 else 0
            groups.append({"params": [weight], "lr": settings.lr * ratio, "weight_decay": decay})
    adamw = torch.optim.AdamW(groups, settings.lr, settings.betas, foreach=False)
    return [adamw, Muon(hidden, settings)] if hidden else [adamw]


def train(model, settings):
    """Stock AdamW and clipping at a constant rate. Gives what `support.layouts.train` gives."""
    weights = Weights(model)
    parameters = [weight.requires_grad_() for weight in weights.values()]
    updaters = optimizers(weights, settings)
    result = {"sample_losses": [], "norms": []}
    for step in range(1, settings.steps + 1):
        ids = torch.from_numpy(batch(model, settings, step))
        scores = logits(model, weights, ids[:, :-1])
        losses = F.cross_entropy(scores.mT, ids[:, 1:], reduction="none")
        for updater in updaters:
            updater.zero_grad()
        (losses + settings.z_loss * scores.logsumexp(-1).square()).mean().backward()
        result.setdefault("gradients", {name: weight.grad.clone() for name, weight in weights.items()})
        result["sample_losses"].append(losses.mean(1).tolist())
        result["norms"].append(torch.nn.utils.clip_grad_norm_(parameters, settings.grad_clip).item())
        for updater in updaters:
            updater.step()
    ids = torch.from_numpy(batch(model, settings, 0))
    held_out = F.cross_entropy(logits(model, weights, ids[:, :-1]).mT, ids[:, 1:]).item()
    return result | {"held_out": held_out, "weights": {name: weight.detach() for name, weight in weights.items()}}
