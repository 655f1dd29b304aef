"""Packed conversations: how full the sequences are, and real tokens a second against `transformers` with padding.

Both train the same architecture on the same conversations, with the loss on the answers,
in fp32 with fused AdamW and clipping. The peer gets as many conversations in a step as ours has on average, and pads
each micro-batch only to its longest. It runs twice: in random order, and with like lengths batched together.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from lakemill.chat.transcript import as_transcript
from lakemill.config.training import Model, Parallel, Train
from lakemill.indexed import IndexedDatasetWriter
from lakemill.indexed.packing import padding_of
from lakemill.indexed.plan import Part, Stream
from lakemill.indexed.samples import Samples
from lakemill.storage import locate
from lakemill_etl.readers.conversations import ChatFields
from lakemill_etl.tokenizing.conversations import encode_conversations
from lakemill_etl.tokenizing.pretrained import take
from lakemill_training.data.conversations import usable
from lakemill_training.engine.batch import Batch
from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.architecture import design
from lakemill_training.models.huggingface.config import to_config
from lakemill_training.models.huggingface.origin import Origin
from lakemill_training.models.initialization import RandomWeights
from lakemill_training.parallel.mesh import Mesh

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FULL, FASTER = 0.95, 1.5


def conversations(folder, files):
    """Self-Instruct's rows, or else Python's documentation as questions and answers: each one's ids and mask."""
    if folder:
        tasks = [json.loads(line) for file in sorted(folder.glob("*.jsonl")) for line in file.open()]
        rows = [{"instruction": task["instruction"], **each} for task in tasks for each in task["instances"]]
    else:
        from pydoc_data.topics import topics

        parts = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]
        rows = [
            {"prompt": asked, "response": answer} for asked, answer in zip(parts[:854:2], parts[1::2], strict=False)
        ]
    encoded = encode_conversations(files, [as_transcript(ChatFields().messages_of(row)) for row in rows], 0)
    return list(zip(*(np.split(each, encoded.offsets[1:-1]) for each in (encoded.ids, encoded.mask)), strict=True))


def ours(model, train, chats, scratch):
    """Return a function that takes a step, and gives its real tokens."""
    with IndexedDatasetWriter(f"{scratch}/chat") as writer:
        for ids, _ in chats:
            writer.add(ids)
    np.concatenate([mask for _, mask in chats]).tofile(f"{scratch}/chat.mask")
    part = Part(prefix=f"{scratch}/chat", content_id="", tokens=sum(len(ids) for ids, _ in chats), mask_id="given")
    samples = Samples([Stream(name="chat", source="chat", weight=1, parts=[part])], train.seq_len, 0, locate)
    trainer = Trainer(model, train, Parallel(), Mesh(torch.device("cpu")), torch.float32, masked=True)
    trainer.optimizer.load(RandomWeights(model, 0))
    return lambda step: trainer.step(step, Batch.of_rows(samples.rows(trainer.samples(step)), "conversations")).tokens


def peer(model, train, batches):
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_config(model)), attn_implementation="sdpa")
    optimizer = torch.optim.AdamW(network.train().parameters(), train.lr, train.betas, fused=True)

    def step(number):
        parts = batches[(number - 1) % len(batches)]
        counted = sum(int(mask.sum()) for part in parts for _, mask in part)
        for part in parts:
            ids = pad_sequence([torch.from_numpy(ids) for ids, _ in part], True)
            labels = pad_sequence([torch.from_numpy(np.where(mask, ids, -100)) for ids, mask in part], True, -100)
            # Padding follows the text, so no attention mask is needed, and the peer keeps its fastest kernel.
            network(ids, labels=labels, num_items_in_batch=counted, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), train.grad_clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return sum(len(ids) for part in parts for ids, _ in part)

    return step


def race(name, model, train, chats, steps):
    rows = -(-sum(len(ids) for ids, _ in chats) // train.seq_len)
    size, accumulated = round(len(chats) / rows * train.micro_batch), train.global_batch // train.micro_batch
    random = np.random.default_rng(0)

    def batches(order):
        parts = [[chats[n] for n in order[first : first + size]] for first in range(0, len(chats) - size + 1, size)]
        parts = [parts[n] for n in random.permutation(len(parts))]
        return [parts[first : first + accumulated] for first in range(0, len(parts) - accumulated + 1, accumulated)]

    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "lakemill": ours(model, train, chats, scratch),
            "padded": peer(model, train, batches(random.permutation(len(chats)))),
            "sorted by length": peer(model, train, batches(np.argsort([len(ids) for ids, _ in chats]))),
        }
        totals = {key: np.zeros(2) for key in contenders}
        for number in range((steps or rows // train.global_batch) + 1):  # in turn, so that all meet the same noise
            for key, step in contenders.items():
                began = time.perf_counter()
                tokens = step(max(number, 1))
                totals[key] += np.array([tokens, time.perf_counter() - began]) * (number > 0)
    rates = {key: tokens / seconds for key, (tokens, seconds) in totals.items()}
    peers = ", ".join(f"{key} {rate:,.0f} ({rates['lakemill'] / rate:.2f}x)" for key, rate in list(rates.items())[1:])
    print(f"{name}: lakemill {rates['lakemill']:,.0f} real tokens/s; {size} conversations a batch, {peers}", flush=True)
    return rates["lakemill"] / rates["padded"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with Self-Instruct's seed and user-oriented tasks")
    every = conversations(parser.parse_args().data, take(INSTRUCT, "model.from"))
    lengths, fills = np.array([len(ids) for ids, _ in every]), []
    for seq_len in (256, 512, 1024, 2048):
        fitting = lengths[usable(lengths, seq_len)]
        fills.append(fitting.sum() / (fitting.sum() + padding_of(fitting, seq_len)))
        print(f"seq_len {seq_len}: {len(fitting)} of {len(lengths)} conversations fit, {fills[-1]:.1%} full")

    chats, instruct = [each for each in every if len(each[0]) <= 512], Origin.resolve(INSTRUCT).architecture(locate)
    small = design(Model(hidden=256), vocab=4096, seq_len=512, eod_id=0)
    ratios = [
        race(
            "4 x 256",
            small,
            Train(seq_len=512, global_batch=4, micro_batch=2, lr=1e-4),
            [(i % 4096, m) for i, m in chats],
            0,
        ),
        race("SmolLM2-135M", instruct, Train(seq_len=512, global_batch=2, micro_batch=2, lr=1e-4), chats, 6),
    ]
    sys.exit(int(min(fills) < FULL or min(ratios) < FASTER))


if __name__ == "__main__":
    main()
