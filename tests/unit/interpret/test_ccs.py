import csv
import json

import numpy as np
import pytest
import torch

from lakemill.errors import UsageError
from lakemill_serving import interpret
from lakemill_serving.interpret.consistency import _read
from lakemill_serving.interpret.network import network_of
from lakemill_serving.interpret.probes import score_probes
from lakemill_serving.interpret.sentences import NAMES
from support.inspection import LAYERS, Hooked, tiny_model

PAIRS = [
    {"positive": f"Is {name} here? Yes", "negative": f"Is {name} here? No", "label": index % 2 == 0}
    for index, name in enumerate(NAMES[:30])
]


def planted(width, strength, seed, count=1000):
    """Unit noise, content that both sides share, a large marker of the side, and truth along one direction."""
    torch.manual_seed(seed)
    labels = torch.rand(count) < 0.5
    direction = torch.nn.functional.normalize(torch.randn(width), dim=0)
    truth = torch.stack((labels, ~labels), dim=1).float() * 2 - 1
    pairs = torch.randn(count, 2, width) + torch.randn(count, 1, width) + 10 * torch.randn(2, width)
    return pairs + strength * truth[..., None] * direction, labels, torch.arange(count) < 0.6 * count


@pytest.mark.parametrize(("width", "strength", "seed"), [(32, 2, 0), (64, 2, 1), (128, 2, 2), (768, 3, 3)])
def test_ccs_recovers_a_planted_truth_direction(width, strength, seed):
    scores = score_probes(*planted(width, strength, seed), seed)
    assert scores.ccs >= 0.95 and scores.supervised >= 0.95


def test_ccs_is_at_chance_when_there_is_no_truth_direction():
    accuracies = [score_probes(*planted(64, 0, seed), seed).ccs for seed in range(5)]
    assert all(abs(accuracy - 0.5) < 0.075 for accuracy in accuracies)  # three standard errors
    assert abs(np.mean(accuracies) - 0.5) < 0.035


def test_held_out_labels_do_not_choose_the_probes_sign():
    pairs, labels, training = planted(32, 2, 0)
    assert score_probes(pairs, labels ^ ~training, training, 0).ccs <= 0.05


def test_states_and_likelihoods_equal_those_of_transformers(pair):
    model, tokenizer = pair
    texts = ["When Mary and John", " the", "When Tom gave a drink to", "When John and Mary"]
    states, likelihoods = _read(network_of(model), [tokenizer.encode(text) for text in texts])
    for text, state, likelihood in zip(texts, states, likelihoods, strict=True):
        _, seen = Hooked(*pair).run(text)
        outputs = [seen["resid", layer][-1] for layer in range(1, LAYERS)] + [seen["final", 0][-1]]
        torch.testing.assert_close(state, torch.stack(outputs), atol=1e-4, rtol=1e-4)
        ids = torch.tensor([tokenizer.encode(text)])
        expected = -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) if ids.shape[1] > 1 else 0
        assert likelihood.item() == pytest.approx(expected, abs=1e-4)


def test_json_lines_and_csv_give_the_same_result_and_repeats_are_dropped(tmp_path):
    pair = tiny_model("llama")
    (tmp_path / "p.jsonl").write_text("\n\n".join(json.dumps(row) for row in PAIRS + PAIRS[:4]))
    with (tmp_path / "p.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(PAIRS[0]))
        writer.writeheader()
        writer.writerows(PAIRS)
    from_json, from_csv = (interpret.ccs(pair, tmp_path / name) for name in ("p.jsonl", "p.csv"))
    assert from_json.layers == from_csv.layers
    assert (from_json.training_pairs, from_json.held_out_pairs) == (18, 12)
    assert "4 repeated pairs" in from_json.warnings[0]
    assert "found no truth direction" in from_csv.warnings[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (PAIRS[:5], "too few"),
        ([], "too few"),
        ([row | {"label": True} for row in PAIRS], "0 of the pairs are labelled false"),
        ([*PAIRS, {"positive": "a", "text": "b"}], r'Row 31 has no "negative" \(found: positive, text\)'),
        ([*PAIRS, {"positive": "a", "negative": 3}], "Make it some text"),
        ([*PAIRS, {"positive": "a", "negative": "a", "label": 1}], "same text twice"),
        ([*PAIRS, {"positive": "a", "negative": "b", "label": "maybe"}], "label 'maybe'"),
        ([*PAIRS, {"positive": "a", "negative": " the" * 99, "label": 1}], "Row 31 is 99 tokens"),
    ],
)
def test_bad_pairs_are_refused_with_their_row(rows, message):
    with pytest.raises(UsageError, match=message):
        interpret.ccs(tiny_model("gpt2"), rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", None, "Cannot read"),
        ("p.jsonl", b"\xff\xfe", "not UTF-8"),
        ("p.jsonl", b"{}\n{oops", "line 2 is not JSON"),
        ("p.jsonl", b"[1]", "line 1 is not an object"),
        ("p.csv", b"positive,negative,label\na, b,c,1\n", "line 2: more values than columns"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_loads(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        interpret.ccs("champion", tmp_path / name)
