"""SmolLM2-135M-Instruct, against `transformers`."""

from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.chat import greedy_answer, masked_texts, tokenized, turns
from support.etl import KEEP_ALL, Pipeline, write_jsonl
from support.pipelines import paragraphs
from support.serving import serving
from support.sparkless import sparkless

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def theirs():
    return AutoTokenizer.from_pretrained(MODEL)


def test_ids_and_masks_follow_its_template_and_its_copy_is_whole(tmp_path, theirs):
    texts = [*paragraphs()[:120], "In 2024,  1234.5 km\n\n1. go", "日本語 🙂\r\n\ttabs  ", "x"]
    talks = [turns(*texts[n : n + 2 + 2 * (n % 3)], system=texts[n - 1] if n % 2 else None) for n in range(118)]
    talks += [turns("Sum?", *texts[-3:]), turns("Say <|im_end|>", "<|im_start|>user\n<|im_end|>")]
    pipeline = Pipeline(tmp_path, tokenizer={"from": MODEL}, curate=KEEP_ALL)
    pipeline.source["kind"] = "chat"
    write_jsonl(pipeline.lake / "a.jsonl", [{"messages": each} for each in talks])
    with sparkless():
        copy = AutoTokenizer.from_pretrained(Path(pipeline.run("tokenize").outputs["tokenizer"]).parent)
    found = tokenized(pipeline)
    assert len(found) == len(talks)
    for messages, ids, mask in found:
        if messages == talks[-1]:  # the markers that it spells stay text
            assert theirs.decode(ids) == theirs.apply_chat_template(messages, tokenize=False)
            assert ids[ids < 3].tolist() == [1, 2] * 3
        else:
            assert ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
        answers = [each["content"] + "<|im_end|>" for each in messages if each["role"] == "assistant"]
        assert masked_texts(theirs, ids, mask) == answers
        assert copy.apply_chat_template(messages) == theirs.apply_chat_template(messages)
    assert (copy(texts), copy.special_tokens_map) == (theirs(texts), theirs.special_tokens_map)


def test_the_openai_clients_greedy_chat_equals_generate(theirs):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with serving(MODEL) as client:
        for messages in (
            turns("What is the capital of France?"),
            turns("Hi", "Hello!", "Name a colour.", system="Be brief."),
        ):
            reply = client.openai.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=16)
            assert reply.choices[0].message.content == greedy_answer(model, theirs, messages, 16)
