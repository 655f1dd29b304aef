import numpy as np
import pytest

from lakemill.errors import UsageError
from lakemill_serving import interpret
from lakemill_serving.interpret import activations
from support.inspection import ANSWERS, CLEAN, CORRUPTED, HEADS, LAYERS, Hooked, of_head, tiny_model


def expected_shares(hooked, base, donor, columns, patches):
    own, other = hooked.difference(base), hooked.difference(donor)
    grid = [[hooked.difference(base, patches(layer, column)) for column in range(columns)] for layer in range(LAYERS)]
    return (np.array(grid) - own) / (other - own)


@pytest.mark.parametrize(("noise", "tokens_at_once"), [(False, 2048), (True, 30)])
def test_sweeps_equal_whole_forward_passes_with_hooks(pair, noise, tokens_at_once, monkeypatch):
    monkeypatch.setattr(activations, "_TOKENS_AT_ONCE", tokens_at_once)
    hooked = Hooked(*pair)
    base, donor = (CLEAN, CORRUPTED) if noise else (CORRUPTED, CLEAN)
    _, source = hooked.run(donor)
    result = interpret.patch(pair, CLEAN, CORRUPTED, **ANSWERS, noise=noise)
    length = len(result.clean_tokens[0])
    for grid, columns, patches in (
        (result.residual, length, lambda layer, position: [(("resid", layer), position, source)]),
        (result.mlps, length, lambda layer, position: [(("mlp", layer), position, source)]),
        (result.heads, HEADS, lambda layer, head: [(("z", layer), (..., of_head(head)), source)]),
    ):
        np.testing.assert_allclose(grid, expected_shares(hooked, base, donor, columns, patches), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "receivers"),
    [
        ("gpt2", []),
        ("gpt2", [(2, 1, "q")]),
        ("gpt2", [(1, 0, "k"), (1, 3, "v"), (2, 2, "v"), (2, 2, "q")]),
        ("llama", []),
        ("llama", [(1, 2, "q"), (2, 0, "q")]),
    ],
)
def test_path_patching_equals_the_four_pass_algorithm(family, receivers):
    pair = tiny_model(family)
    hooked = Hooked(*pair)
    names = [f"{layer}.{head}:{which}" for layer, head, which in receivers] or "logits"
    result = interpret.patch(pair, CLEAN, CORRUPTED, **ANSWERS, path_to=names, noise=True)
    expected = expected_shares(
        hooked, CLEAN, CORRUPTED, HEADS, lambda *sender: hooked.path_patches(CLEAN, CORRUPTED, sender, receivers)
    )
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(result.paths, expected, atol=2e-4)


def test_a_path_to_grouped_keys_reaches_only_the_named_head():
    grouped, tokenizer = tiny_model("llama")
    config = grouped.config.to_dict() | {"num_key_value_heads": HEADS}
    ungrouped = type(grouped)(type(grouped.config)(**config)).eval().requires_grad_(False)
    ungrouped.load_state_dict(
        {
            name: value.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
            if "k_proj" in name or "v_proj" in name
            else value
            for name, value in grouped.state_dict().items()
        }
    )
    hooked, receivers = Hooked(ungrouped, tokenizer), [(1, 1, "k"), (1, 1, "v")]
    expected = expected_shares(
        hooked, CORRUPTED, CLEAN, HEADS, lambda *sender: hooked.path_patches(CORRUPTED, CLEAN, sender, receivers)
    )
    result = interpret.patch((grouped, tokenizer), CLEAN, CORRUPTED, **ANSWERS, path_to="1.1:kv")
    np.testing.assert_allclose(result.paths, expected, atol=2e-4)


def test_several_pairs_are_averaged_in_logits(pair):
    def in_logits(result):
        return np.array(result.heads) * (result.clean_logit_difference - result.corrupted_logit_difference)

    other = CLEAN.replace("Mary", "Anna"), CLEAN.replace("Mary", "Paul")
    first = interpret.patch(pair, CLEAN, CORRUPTED, **ANSWERS, over="heads")
    second = interpret.patch(pair, *other, answer=" Anna", against=" John", over="heads")
    both = interpret.patch(
        pair, [CLEAN, other[0]], [CORRUPTED, other[1]], answer=[" Mary", " Anna"], against=" John", over="heads"
    )
    np.testing.assert_allclose(in_logits(both), (in_logits(first) + in_logits(second)) / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corrupted": CORRUPTED + " the"}, "14 tokens and the corrupted one is 15"),
        ({"corrupted": CLEAN}, "are the same"),
        ({"corrupted": [CORRUPTED] * 2}, "in pairs"),
        ({"clean": [CLEAN, " the store"], "corrupted": [CORRUPTED, " the park"]}, "pairs of one length"),
        ({"answer": [" Mary", " Tom"]}, "once for each pair"),
        ({"answer": " Zebulon"}, "single tokens"),
        ({"over": "neurons"}, "Cannot patch over"),
        ({"path_to": "1.1"}, "heads with their inputs"),
        ({"path_to": ["logits", "1.1:q"]}, "logits alone"),
        ({"path_to": "9.9:q"}, "no head"),
        ({"path_to": "0.1:q"}, "No head comes before"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises(UsageError, match=message):
        interpret.patch(tiny_model("gpt2"), **{"clean": CLEAN, "corrupted": CORRUPTED, **ANSWERS, **change})


def test_a_model_that_cannot_tell_the_prompts_apart_gets_no_picture():
    model, tokenizer = tiny_model("llama")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    with pytest.raises(UsageError, match="cannot tell these prompts apart"):
        interpret.patch((model, tokenizer), CLEAN, CORRUPTED, **ANSWERS)


def test_a_model_that_does_the_task_backwards_is_said_to(pair):
    results = [interpret.patch(pair, *two, **ANSWERS, over="heads") for two in ((CLEAN, CORRUPTED), (CORRUPTED, CLEAN))]
    backwards = min(results, key=lambda result: result.clean_logit_difference)
    assert "does not do this task" in backwards.warnings[0]
    assert "does not do this task" in backwards.to_html()
