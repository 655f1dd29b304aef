"""A tiny pretrained model that can be adapted by degrees, and a registry whose versions go before the real gate."""

import copy
import hashlib
import json
import math
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lakemill.pipeline.stage import StageContext
from lakemill.pipeline.suites import read_suites
from lakemill.registry.model_records import write_model_record
from lakemill.registry.registry import WEIGHTS
from lakemill.storage.artifacts import Registered, Shard, Tokenized
from lakemill.storage.outcome import Outcome
from lakemill_serving.evaluation.held_out import Document
from lakemill_serving.evaluation.scoring import score_documents
from lakemill_serving.stages.promote import Promote
from support.lineage import blank_record, open_registry
from support.pipelines import paragraphs, write_documents
from support.serving import encode, save, tokenizer

CONTEXT = 32


def general(start, stop):
    """Ordinary English, which the base model knows."""
    return paragraphs()[start:stop]


def shouted(start, stop):
    """The team's own text. It is in capitals, which the base model has hardly seen."""
    return [text.upper() for text in paragraphs()[start:stop]]


def _train(model, texts, steps, rate):
    ids, optimizer = torch.tensor(encode(" ".join(texts))), torch.optim.AdamW(model.parameters(), rate)
    for _ in range(steps):
        batch = ids[torch.randint(len(ids) - CONTEXT, (16, 1)) + torch.arange(CONTEXT)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@cache
def _ends():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": CONTEXT}
    base = _train(LlamaForCausalLM(LlamaConfig(**shape, **tokens)), general(500, 700), 120, 1e-2)
    return base, _train(copy.deepcopy(base), shouted(500, 700), 80, 1e-2)


def adapted(share):
    """The base model, moved this share of the way to one that was trained on the team's text alone."""
    base, far = _ends()
    model = copy.deepcopy(base).requires_grad_(False)
    for weight, goal in zip(model.parameters(), far.parameters(), strict=True):
        weight.lerp_(goal.detach(), share)
    return model


def bits_per_byte(model, texts):
    """The documented measure, by `transformers` alone, one window at a time."""
    nats = 0.0
    for text in texts:
        ids = [0, *encode(text)]
        for start in range(0, len(ids) - 1, CONTEXT):
            window = torch.tensor([ids[start : start + CONTEXT + 1]])
            nats += model(window, labels=window).loss.item() * (window.numel() - 1)
    return nats / math.log(2) / len("".join(texts).encode())


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def questions(count=40):
    """Which is the true continuation: the ordinary one, or the same in capitals? Adapting unlearns the answer."""
    texts = general(400, 400 + count)
    return [
        {"query": text[:60].strip(), "choices": [text[60:80].strip().upper(), text[60:80].strip().lower()], "gold": 1}
        for text in texts
    ]


def doc_id(text):
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def write_held_out(file, by_source):
    rows = [{"doc_id": doc_id(t), "source": name, "text": t} for name, texts in by_source.items() for t in texts]
    pq.write_table(pa.Table.from_pylist(rows), file)
    return str(file)


class Weeks:
    """A pipeline without its data stages. Each week a model is registered, and the `promote` stage judges it."""

    def __init__(self, home, folder, *, pretrained=True, held_out=None, **sections):
        self.folder, self.held_out = Path(folder), held_out or shouted(0, 24)
        write_documents(self.folder / "general" / "general.jsonl", general(300, 324))
        sections = {"train": {"seq_len": CONTEXT}} | sections
        if pretrained:
            sections["model"] = {"from": save(adapted(0), self.folder / "base")}
        self.registry = open_registry(home, f"p{doc_id(str(folder))[:8]}", **sections)
        self.home = self.registry.home

    def register(self, model, seen=None):
        """Add a version whose dataset held the `seen` texts: by default, all that are held out."""
        number = len(self.registry.versions()) + 1
        folder, seen = self.folder / str(number), self.held_out if seen is None else seen
        export = save(model, folder / WEIGHTS)
        (folder / "shard.ids").write_bytes(bytes.fromhex("".join(map(doc_id, seen))))
        sizes = {"documents": len(seen), "tokens": 1, "content_id": ""}
        shard = Shard(prefix=str(folder / "shard"), source="docs", split="validation", **sizes)
        data = Tokenized(tokenizer="", eod_id=0, vocab_size=len(tokenizer()), shards=[shard])
        names = {"model_id": f"{self.registry.name}-{number}", "recipe": self.home.config.recipe()}
        record = blank_record(data, export=export).model_copy(update=names)
        write_model_record(self.home, record)
        self.registry.add(str(folder), None, record.tags(), "")
        return number, record

    def judge(self, number, record):
        files = [write_held_out(self.folder / "held-out.parquet", {"docs": self.held_out})]
        version = Registered(model="", version=number, tracking_uri="", mlflow_run_id=None, mlflow_url=None)
        results = (version, record.curated.model_copy(update={"held_out_files": files}), record.trained)
        upstream, suites = {each.stage: Outcome.of(each) for each in results}, read_suites(self.home)
        scratch = self.home.cache
        context = StageContext(self.home, "run", scratch, scratch, None, upstream=upstream, suites=lambda: suites)
        return Promote().run(context).outputs

    def week(self, model, seen=None):
        return self.judge(*self.register(model, seen))


def failed(outputs):
    return [check["name"] for check in outputs["checks"] if not check["passed"]]


def check(outputs, name):
    [found] = [each for each in outputs["checks"] if each["name"] == name]
    return found


def score_texts(loaded, texts, window):
    return score_documents(loaded, [Document("", "", text) for text in texts], window)
