import random

import numpy as np
import pytest
import torch

from lakemill.errors import UsageError
from lakemill_serving import interpret
from lakemill_serving.interpret.activations import run
from lakemill_serving.interpret.circuit import _circuit_alone
from lakemill_serving.interpret.ioi_task import batches, single_token_names
from lakemill_serving.interpret.sentences import generate
from lakemill_serving.interpret.subject import Head, open_subject
from lakemill_serving.interpret.sweeps import Contrast, Receiver, patch_paths
from support.inspection import HEADS, LAYERS, Hooked, of_head, tiny_model


def task(pair, count=16):
    subject, rng = open_subject(pair, None), random.Random(0)
    names = single_token_names(subject)
    return subject.network, batches(subject, generate(count, list(names), rng), names, rng)


def texts(tokenizer, batch):
    for ids, control, (right, wrong) in zip(batch.ids, batch.control_ids, batch.answers, strict=True):
        answers = {"answer": tokenizer.decode([right]), "against": tokenizer.decode([wrong])}
        yield tokenizer.decode(ids), tokenizer.decode(control), answers


def test_positions_point_at_the_names_and_controls_replace_them_all(pair):
    for batch in task(pair, 64)[1]:
        at = {name: batch.ids[torch.arange(len(batch.ids)), where] for name, where in batch.positions.items()}
        assert torch.equal(at["IO"], batch.answers[:, 0])
        assert torch.equal(at["S1"], batch.answers[:, 1]) and torch.equal(at["S2"], batch.answers[:, 1])
        assert (batch.positions["IO"] < batch.positions["S1"]).float().mean() == 0.5
        for ids, control in zip(batch.ids, batch.control_ids, strict=True):
            strangers = set(control[ids != control].tolist())
            assert len(strangers) == 3 and not strangers & set(ids.tolist())


def test_a_path_from_one_position_of_each_prompt_equals_the_four_pass_algorithm():
    pair = tiny_model("gpt2")
    hooked, (network, (batch, *_)) = Hooked(*pair), task(pair)
    contrast = Contrast(network, run(network, batch.ids), run(network, batch.control_ids), batch.answers)
    where = batch.positions["S1+1"]
    assert len(set(where.tolist())) == 2
    ours = patch_paths(contrast, 0, [Receiver(Head(1, 2), "k"), Receiver(Head(2, 1), "v")], where)
    for index, (text, control, answers) in enumerate(texts(pair[1], batch)):
        for head in range(HEADS):
            patches = hooked.path_patches(text, control, (0, head), [(1, 2, "k"), (2, 1, "v")], int(where[index]))
            assert ours[head, index].item() == pytest.approx(hooked.difference(text, patches, **answers), abs=1e-4)


def test_the_circuit_alone_equals_mean_ablation_with_hooks(pair):
    hooked, (network, (batch, *_)) = Hooked(*pair), task(pair)
    rows = list(texts(pair[1], batch))
    controls = [hooked.run(control)[1] for _, control, _ in rows]
    means = {name: torch.stack([seen[name] for seen in controls]).mean(0) for name in controls[0]}

    def ablated(circuit):
        scores = []
        for index, (text, _, answers) in enumerate(rows):
            dead = torch.ones(LAYERS, *means["z", 0].shape, dtype=torch.bool)
            for (layer, head), at in circuit:
                dead[layer, batch.positions[at][index], of_head(head)] = False
            scores.append(hooked.difference(text, [(("z", n), dead[n], means) for n in range(LAYERS)], **answers))
        return np.mean(scores)

    circuit = {(Head(0, 1), "S1+1"), (Head(1, 0), "S2"), (Head(2, 3), "END")}
    assert _circuit_alone(network, [batch], circuit) == pytest.approx((ablated(circuit), ablated(())), abs=1e-4)


def test_a_model_that_guesses_is_told_that_it_cannot_do_the_task(pair):
    with pytest.raises(UsageError, match=r"cannot do the indirect-object task: it prefers the right name in \d+%"):
        interpret.ioi(pair, prompts=16)


def test_a_tokenizer_without_whole_names_is_told_so():
    with pytest.raises(UsageError, match=r"cannot do the indirect-object task.*single tokens.*Mary is \["):
        interpret.ioi(tiny_model("llama", names=False))


@pytest.mark.parametrize("arguments", [{"prompts": 3}, {"threshold": 0}, {"threshold": float("nan")}])
def test_impossible_settings_are_refused_before_the_model_loads(arguments):
    with pytest.raises(UsageError, match=r"Use (16|one such)"):
        interpret.ioi("champion", **arguments)
