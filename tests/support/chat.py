"""Conversations, and a tiny pretrained model whose tokenizer adds `<s>` and has a template and two stop tokens."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lakemill.indexed import IndexedDataset
from lakemill.storage.artifacts import Tokenized

BEGIN, END, TURN_END, PAD = range(4)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}<|turn_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_THINGS = ["mill", "lake", "river", "wheel", "grain", "flour", "bridge", "barn", "cart", "sack", "stone", "roof"]
_COLOURS = ["red", "green", "blue", "white"]


def turns(*contents, system=None):
    """User and assistant in turn."""
    said = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *said] if system else said


def conversation(number):
    """One to three questions, whose answers a tiny model can learn."""
    draw, contents = random.Random(number), []
    for thing in draw.sample(_THINGS, 1 + number % 3):
        contents += [f"Is the {thing} of farm {number} old?", f"The {thing} is {_COLOURS[_THINGS.index(thing) % 4]}."]
    return turns(*contents)


def chat_rows(count, start=0):
    return [{"id": f"c{n}", "messages": conversation(n)} for n in range(start, start + count)]


def instruct_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<s>", "</s>", "<|turn_end|>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f"{m['role']}:\n{m['content']}" for n in range(50) for m in conversation(n)], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)


def save_instruct_model(folder, template=TEMPLATE, seed=0, noise=0.0):
    tokenizer = instruct_tokenizer(template)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": BEGIN, "eos_token_id": END}
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**shape, **tokens, max_position_embeddings=256, tie_word_embeddings=True))
    for parameter in model.requires_grad_(False).parameters():
        parameter += noise * torch.randn_like(parameter)
    model.generation_config = GenerationConfig(bos_token_id=BEGIN, eos_token_id=[END, TURN_END], pad_token_id=PAD)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def greedy_answer(model, tokenizer, messages, max_tokens):
    """What `transformers` answers."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def stored(shards):
    """The ids and the mask of each conversation in some shards, by doc_id."""
    found = {}
    for shard in (shard for shard in shards if shard.mask_id):
        dataset, doc_ids = IndexedDataset(shard.prefix), Path(f"{shard.prefix}.ids").read_bytes()
        masks = np.split(np.fromfile(f"{shard.prefix}.mask", bool), dataset.lengths.cumsum())
        found |= {doc_ids[16 * n : 16 * n + 16].hex(): (ids, masks[n]) for n, ids in enumerate(dataset)}
    return found


def tokenized(pipeline):
    """Each curated conversation's messages, ids and mask."""
    found = stored(pipeline.outcomes["tokenize"].read(Tokenized).shards)
    return [(row["messages"], *found[row["doc_id"]]) for row in pipeline.rows("curated") if "messages" in row]


def masked_texts(tokenizer, ids, mask):
    """The text of each run of tokens that the loss counts."""
    runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(mask)) + 1)
    return [tokenizer.decode(ids[run].tolist()) for run in runs if mask[run[0]]]


def read_json(folder, name):
    return json.loads(Path(folder, name).read_text())
