import re

import numpy as np
import pytest
import torch

from lakemill.errors import UsageError
from lakemill_serving import interpret
from lakemill_serving.interpret.detection import head_scores
from support.inspection import CLEAN, HEADS, LAYERS, of_head, tiny_model

TEXT = "When Mary and John went to the store, Mary and John gave the drink to"
RULES = {
    "previous_token": lambda ids, query, key: key == query - 1,
    "duplicate_token": lambda ids, query, key: key < query and ids[key] == ids[query],
    "induction": lambda ids, query, key: key > 0 and ids[key - 1] == ids[query],
    "target": lambda ids, query, key: key == 0,
}


def first_token(tokens):
    return [[key == 0 for key in range(len(tokens))] for _ in tokens]


def test_scores_are_the_mean_attention_on_the_target(pair):
    model, tokenizer = pair
    ids = tokenizer.encode(TEXT)
    attention = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions)
    result = interpret.heads(pair, prompts=TEXT, patterns=list(RULES)[:3], target=first_token)
    for name, rule in RULES.items():
        targets = {query: [key for key in range(query + 1) if rule(ids, query, key)] for query in range(len(ids))}
        shares = [attention[:, :, query, keys].sum(-1) for query, keys in targets.items() if keys]
        np.testing.assert_allclose(result.patterns[name].scores, torch.stack(shares).mean(0), atol=1e-5)


def test_a_planted_previous_token_head_is_the_only_head_detected():
    model, tokenizer = tiny_model("llama")
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight.zero_()
            projection.bias.zero_()
    # Constant queries and keys under RoPE see only distance. This query is the key, turned back by one position.
    attention, angles = model.model.layers[1].self_attn, model.model.rotary_emb.inv_freq
    attention.q_proj.bias[of_head(2)] = 30 * torch.cat((angles.cos(), -angles.sin()))
    attention.k_proj.bias[of_head(1)] = 30 * torch.cat((angles**0, 0 * angles))
    found = interpret.heads((model, tokenizer)).patterns
    assert {name: each.detected for name, each in found.items()} == {
        "previous_token": ["1.2"],
        "duplicate_token": [],
        "induction": [],
    }
    assert found["induction"].scores[0][0] == pytest.approx(found["induction"].chance, abs=1e-6)
    metrics = head_scores(model, tokenizer)
    assert metrics["heads/previous_token/best"] == metrics["heads/previous_token/1.2"] > 0.99
    assert metrics["heads/previous_token/detected"] == 1


def test_head_scores_repeat_and_are_valid_mlflow_metrics(pair):
    metrics = head_scores(*pair)
    assert metrics == head_scores(*pair)
    assert len(metrics) == 3 * (LAYERS * HEADS + 2)
    assert all(re.fullmatch(r"\w+(/\w[\w.]*)+", key) and type(value) is float for key, value in metrics.items())


def test_patterns_that_a_prompt_lacks_are_named_and_not_scored(pair):
    result = interpret.heads(pair, prompts="When Mary and John")
    assert list(result.patterns) == ["previous_token"]
    assert "induction occurs nowhere" in result.warnings[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patterns": "copy"}, "no pattern 'copy'"),
        ({"patterns": "induction", "prompts": "When Mary"}, "occurs nowhere"),
        ({"target": [[1]]}, "Give that prompt"),
        ({"target": [[1]], "prompts": CLEAN}, "must be 14 rows"),
        ({"target": [[1], [0, "x"]], "prompts": "When Mary"}, "must be 2 rows"),
        ({"target": [[0, 1], [0, 0]], "prompts": "When Mary"}, "above its diagonal"),
    ],
)
def test_bad_patterns_are_refused_with_their_cause(arguments, message):
    with pytest.raises(UsageError, match=message):
        interpret.heads(tiny_model("gpt2"), **arguments)


def test_the_page_shows_every_heads_score_however_small(pair):
    result = interpret.heads(pair)
    cells = re.findall(r'<td[^>]* title="layer[^>]*>([^<]*)</td>', result.to_html())
    assert len(cells) == len(result.patterns) * LAYERS * HEADS and all(cell.endswith("%") for cell in cells)


@pytest.mark.parametrize("text", ["“naïve” 日本", "a 🙂🙂 é"])
def test_characters_that_span_tokens_are_shown_as_they_were_written(pair, text):
    tokens = interpret.attention(pair, text).tokens
    assert len(tokens) == len(pair[1].encode(text)) and "".join(tokens).replace("…", "") == text
