import numpy as np
import pytest
import torch

from lakemill.errors import UsageError
from lakemill_serving import interpret
from support.inspection import Hooked, of_head, tiny_model

PROMPTS = [
    {"prompt": f"{start} {name} went to the {place}", "name": name, "place": place}
    for start in ("When", "Then, John and")
    for name in ("Mary", "Tom")
    for place in ("store", "park", "school")
]


@pytest.mark.parametrize(
    ("component", "position", "name", "columns"),
    [("1.2", -1, ("z", 1), of_head(2)), ("0.1", -3, ("z", 0), of_head(1)), ("mlp0", 1, ("mlp", 0), slice(None))],
)
def test_divergences_equal_whole_forward_passes_with_hooks(pair, component, position, name, columns):
    hooked = Hooked(*pair)
    result = interpret.swap_graph(pair, component, prompts=PROMPTS, position=position)
    runs = [hooked.run(text) for text in result.prompts]
    for i in (0, 7):
        for j, (_, seen) in enumerate(runs):
            swapped, _ = hooked.run(result.prompts[i], [(name, (position, columns), seen)])
            own, other = (torch.distributions.Categorical(logits=x.double()) for x in (runs[i][0], swapped))
            expected = torch.distributions.kl_divergence(own, other).item()
            assert result.divergences[i][j] == pytest.approx(expected, abs=1e-5)
    kernel = np.exp(-np.square(result.divergences) / (2 * result.bandwidth**2))
    np.testing.assert_allclose(result.weights, (kernel + kernel.T) / 2 - np.eye(len(PROMPTS)), atol=1e-9)


def test_a_component_that_sees_only_the_place_groups_prompts_by_place():
    model, tokenizer = tiny_model("llama")
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    features = interpret.swap_graph((model, tokenizer), "mlp0", prompts=PROMPTS).features
    assert features["place"].adjusted_rand_index == 1
    assert abs(features["place"].shuffled_mean) < 0.05 and features["place"].shuffled_95th_percentile < 0.5
    assert features["name"].adjusted_rand_index < 0.1


def test_generated_prompts_work_when_names_are_several_tokens():
    result = interpret.swap_graph(tiny_model("llama", names=False), "mlp2")
    assert {"object_name", "subject_name", "object_position"} <= set(result.features)
    assert len(result.communities) == len(result.prompts) == 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"component": "9.9"}, "no head"),
        ({"component": "mlp3"}, "mlp0 to mlp2"),
        ({"position": 6}, "no position 6"),
        ({"position": 1}, "changes no output"),
        ({"prompts": PROMPTS[:3]}, "Give 8 to 500"),
        ({"prompts": [{"prompt": "a"}] * 8}, "no features"),
        ({"prompts": [*PROMPTS, {"prompt": "a"}]}, 'Row 13 has no "name"'),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises(UsageError, match=message):
        interpret.swap_graph(tiny_model("gpt2"), **{"component": "2.0", "prompts": PROMPTS, **change})
