"""The tuned recipe on half the tokens or fewer, beside the default one at its best rate. Exits 1 if a target is missed.

Both have the same depth, width, batch and tokenizer. Times are the whole `train` stage's, on one core.
"""

import sys
from statistics import mean

from _curating import workplace, write_jsonl
from _recipes import TUNED, changed, on_all_cores, run

STEPS, SEEDS, RATES, MOST_TIME = 400, (1, 2, 3), (1.5e-3, 3e-3, 6e-3, 1.2e-2), 0.6
DEFAULT = {"train": {"steps": STEPS}}
LARGER, LARGER_STEPS = {"layers": 5, "hidden": 192, "heads": 6}, 160  # Muon's share of a step grows with the width
EMBEDDING_LR = TUNED["train"]["lr"] * TUNED["train"]["embedding_lr_ratio"]
WITHOUT = {
    "Muon (AdamW at 3e-3)": {
        "train": {
            "optimizer": "adamw",
            "lr": 3e-3,
            "embedding_lr_ratio": EMBEDDING_LR / 3e-3,
            "output_lr_ratio": TUNED["train"]["lr"] / 3e-3,
        }
    },
    "QK-norm": {"model": {"family": "llama"}},
    "the embedding's own rate": {"train": {"embedding_lr_ratio": 1}},
    "that rate, and an untied output layer": {"model": {"tie_embeddings": True}, "train": {"embedding_lr_ratio": 1}},
    "fan_in": {"train": {"init": "gpt2"}},
    "WSD (cosine)": {"train": {"decay": "cosine"}},
    "the tuned betas, momentum and weight decay": {
        "train": {"betas": [0.9, 0.95], "muon_momentum": 0.95, "weight_decay": 0.1}
    },
    "z-loss": {"train": {"z_loss": 0}},
}


def measure(scratch, recipes):
    """Each named recipe's bits per byte and seconds."""

    def one(folder, name):
        lake = {"sources": [{"name": "docs", "path": str(scratch / "lake.jsonl")}]}
        stages = run(folder, lake | recipes[name], "--until=evaluate")
        figures = stages["evaluate"]["outputs"]["bits_per_byte"], stages["train"]["seconds"]
        print(f"  {name}: {figures[0]:.4f} bits per byte, {figures[1]:.0f} s", flush=True)
        return figures

    return dict(zip(recipes, on_all_cores(one, recipes, scratch), strict=True))


def compare(scratch, shape, seeds, steps):
    """The default's rate is chosen on the first seed. Returns whether the targets are met."""

    def default(lr, seed):
        return f"default, lr {lr:g}, seed {seed}", changed(DEFAULT, model=shape, train={"lr": lr, "seed": seed})

    tuned = {f"tuned, seed {seed}": changed(TUNED, model=shape, train={"steps": steps, "seed": seed}) for seed in seeds}
    found = measure(scratch, dict(default(lr, seeds[0]) for lr in RATES) | tuned)
    best = min(RATES, key=lambda lr: found[default(lr, seeds[0])[0]])
    found |= measure(scratch, dict(default(best, seed) for seed in seeds[1:]))
    theirs, ours = (
        [mean(column) for column in zip(*(found[name] for name in names), strict=True)]
        for names in ([default(best, seed)[0] for seed in seeds], tuned)
    )
    met = ours[0] <= theirs[0] and ours[1] <= MOST_TIME * theirs[1]
    print(
        f"  tuned {ours[0]:.4f} against {theirs[0]:.4f} at lr {best:g}, in {steps / STEPS:.0%} of the tokens and "
        f"{ours[1] / theirs[1]:.0%} of the time (target: no higher, in {MOST_TIME:.0%}): {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        write_jsonl(scratch / "lake.jsonl", corpus.texts[: len(corpus.texts) // 8])  # more than any run reads
        print("4 layers, width 128")
        met = compare(scratch, {}, SEEDS, STEPS // 2)
        print(f"the tuned recipe, seed {SEEDS[0]}, without")
        first = changed(TUNED, train={"steps": STEPS // 2, "seed": SEEDS[0]})
        measure(scratch, {name: changed(first, **sections) for name, sections in WITHOUT.items()})
        print(f"{LARGER['layers']} layers, width {LARGER['hidden']}")
        met &= compare(scratch, LARGER, SEEDS[:1], LARGER_STEPS)
    sys.exit(not met)
