"""A tour of the product that collects what must not change between releases. `tests/pin_release.py` stores it."""

import json
import re
from collections import defaultdict

import httpx
import yaml

from lakemill import IndexedDatasetWriter
from support.pipelines import write_documents
from support.processes import free_port, is_listening, wait_for
from support.release.code import CHECKOUT
from support.release.prose import text, texts

# The default 200 steps would take minutes.
DEFAULTS = {"name": "defaults", "sources": [{"name": "docs", "path": "lake"}], "train": {"steps": 2}}
CHANGED = {
    "name": "changed",
    "sources": [{"name": "docs", "path": "lake", "id_field": "id", "weight": 2}, {"name": "more", "path": "more"}],
    "curate": {
        "filters": "gopher",
        "gopher": {"min_words": 20, "max_top_2gram": None},
        "languages": ["en"],
        "custom_filters": ["rules.py:has_no_drum"],
        "dedup": "exact",
        "redact_pii": True,
        "decontaminate": ["quiz.jsonl"],
        "decontaminate_words": 20,
        "exclude": ["first-7"],
        "max_dropped_share": 0.9,
        "validation_fraction": 0.1,
    },
    "tokenizer": {"vocab_size": 400, "sample_megabytes": 0.02, "edition": 2},
    "model": {"layers": 1, "hidden": 32, "heads": 2, "kv_heads": 1, "ffn_hidden": 48, "rope_base": 500}
    | {"tie_embeddings": False},
    "train": {"steps": 3, "seq_len": 32, "global_batch": 4, "lr": 0.01, "warmup_steps": 1, "decay": "linear"}
    | {"min_lr_ratio": 0.2, "betas": [0.8, 0.9], "weight_decay": 0, "grad_clip": None, "seed": 7, "dropout": 0.1}
    | {"precision": "fp32", "micro_batch": 2, "checkpoint_every": 2, "reader": "cached", "recompute": True},
    "evaluate": {"max_megabytes_per_source": 0.005, "prompts": ["Mary"], "head_scores": True},
}
GIVEN = {
    "name": "given",
    "sources": [{"name": "docs", "path": "more"}, {"name": "old", "indexed": "old"}],
    "curate": {"filters": "none", "dedup": "none", "validation_fraction": 0.1},
    "tokenizer": {"from": "./exported"},
    "model": {"family": "gpt2", "layers": 1, "hidden": 32, "heads": 2},
    "train": {"steps": 2, "seq_len": 32},
    "evaluate": {"prompts": []},
}
DEPLOYED = {
    "name": "deployed",
    "home": "s3://example-lakemill/home",
    "sources": [{"name": "docs", "path": "s3://example-lake/docs"}],
    "catalog": {"type": "glue"},
    "mlflow": {"tracking_uri": "https://mlflow.example.com"},
    "cluster": {"image": "registry.example.com/lakemill:1"},
}
_PROMPT, _ANSWERS = "Mary sold the old wheel", ("--answer= Mary", "--against= John")
# `inspect ioi` refuses so small a model. Its fields are pinned from its declared result.
_INSPECTIONS = {
    "attention": [_PROMPT],
    "attribution": [_PROMPT, *_ANSWERS],
    "patch": ["--clean=Mary found Mary", "--corrupted=Mary found John", *_ANSWERS],
    "heads": [],
    "ccs": ["pairs.jsonl"],
    "swap-graph": ["1.1", "--prompts=prompts.jsonl"],
}
_COMPLETION = {"prompt": "Mary", "max_tokens": 2, "temperature": 0, "logprobs": 0}
_REQUESTS = {
    "POST /v1/completions": _COMPLETION,
    "POST /v1/completions?invalid": _COMPLETION | {"max_tokens": -1},
    "PUT /weights": None,
    **dict.fromkeys(f"GET /{path}" for path in ("v1/models", "v1/models/champion", "health", "ready", "metrics")),
    **dict.fromkeys(f"GET /{path}" for path in ("", "page.css", "page.js")),
}


def pin_file(version):
    return CHECKOUT / "tests" / "e2e" / "releases" / f"{version}.json"


def collect(code, folder):
    """Facts by name, in the sections fingerprints, json, http, commands, config and python."""
    _write_inputs(folder)
    with code.start("declarations.py", folder / "lakemill.yaml") as declarations, code.shell(folder) as shell:
        tour = _Tour(shell, folder)
        tour.run_pipelines()
        tour.use_models()
        http = dict(_http_facts(shell))
        tour.remove_data()
        declared = json.load(declarations.stdout)
    code.assert_no_other_code_ran()
    return {"fingerprints": tour.fingerprints, "json": tour.fields, "http": http} | declared


def _write_inputs(folder):
    write_documents(folder / "lake" / "first.jsonl", [*texts(0, 200), text(0), "Too short."])
    (folder / "lake" / "broken.jsonl").write_text("{broken\n")
    write_documents(folder / "more" / "second.jsonl", texts(300, 360))
    write_documents(folder / "quiz.jsonl", texts(10, 14))
    (folder / "rules.py").write_text(
        "def has_no_drum(texts):\n    return ['drum' not in text for text in texts.to_pylist()]\n"
    )
    with IndexedDatasetWriter(folder / "old", "uint16") as writer:
        writer.add_many([number * 7 % 256 for number in range(2000)], [40] * 50)
    for name, config in {"lakemill": DEFAULTS, "changed": CHANGED, "given": GIVEN, "deployed": DEPLOYED}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    rows = {
        "pairs": [{"positive": f"{n} yes", "negative": f"{n} no", "label": n % 2} for n in range(20)],
        "prompts": [{"prompt": f"{_PROMPT} {n}", "parity": str(n % 2)} for n in range(8)],
    }
    for name, content in rows.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, content)))


class _Tour:
    def __init__(self, shell, folder):
        self._shell, self._folder = shell, folder
        self.fingerprints, self.fields = {}, {}

    def ask(self, command, *arguments, case="", status=0):
        """Run a command, and note the fields that it prints."""
        value = self._shell(*command.split(), *arguments, status=status)
        self.fields |= _field_facts(f"{command}{f' ({case})' * bool(case)}", value)
        return value

    def run(self, case, pipeline, *arguments):
        """Run a pipeline, and note the fingerprints that are new in its home."""
        stages = self._folder / ".lakemill" / "pipelines" / pipeline / "stages"
        before = set(stages.glob("*/*/"))
        result = self.ask("run", *arguments, case=case)
        for folder in set(stages.glob("*/*/")) - before:
            self.fingerprints[f"{case}: {folder.parent.name}"] = folder.name
        return result

    def run_pipelines(self):
        first = self.run("defaults", "defaults")
        write_documents(self._folder / "lake" / "later.jsonl", texts(200, 260))
        self.run("too little data", "defaults", "--set=retrain.min_new_documents=1000")
        self.run("continued", "defaults", "--set=retrain={mode: continue, replay: 0.5}")
        self.ask("models export", "1", "exported")
        self.run("changed settings", "changed", "--config=changed.yaml", "--until=evaluate")
        self.run("given tokenizer and shards", "given", "--config=given.yaml", "--until=evaluate")
        self.ask("run", "--set=train.stepz=1", case="refused", status=2)
        self.ask("status")
        self.ask("status", first["run_id"], case="one run")
        self.ask("init", "new", "--lake=lake")
        self.ask("doctor")
        self.ask("plan", "--config=given.yaml", "--gpus=1", "--gpu-memory=1")
        self.ask("infra render", "definitions", "--config=deployed.yaml")
        self.ask("data preview", "lake/first.jsonl")
        self.ask("data preview", "lake/broken.jsonl", case="rejected")
        self.ask("data report")
        for table in ("raw", "rejects", "curated", "dropped"):
            self.ask(f"data dump {table}")

    def use_models(self):
        self.ask("models promote", "2", "--reason=To compare.")
        self.ask("trace model", "2")
        step = self.ask("trace step", "1", "--model=1")
        self.ask("trace doc", step["documents"][0]["doc_id"])
        self.ask("trace doc", "first-200", case="a copy")
        self.ask("models rollback")
        self.ask("models history")
        self.ask("models list")
        self.ask("generate", "Mary", "--max-tokens=2")
        for name, arguments in _INSPECTIONS.items():
            self.ask(f"inspect {name}", *arguments)

    def remove_data(self):
        self.ask("erase", "--origin=first.jsonl", case="preview")
        self.ask("erase", "--origin=later.jsonl", "--yes")
        self.ask("gc", "--dry-run")
        self.ask("stage", "prepare", "--run-id=by hand")


def _http_facts(shell):
    port = free_port()
    shell.begin("serve", "--port", port)
    wait_for(lambda: is_listening(port) or not shell.is_busy(), "the server")
    assert shell.is_busy(), shell.log()
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
        wait_for(lambda: client.get("/ready").is_success, "the champion")
        for request, body in _REQUESTS.items():
            response = client.request(*request.split(), json=body)
            kind = response.headers["content-type"].partition(";")[0]
            yield request, f"{response.status_code} {kind}"
            if kind == "application/json":
                yield from _field_facts(request, response.json()).items()
        for name, kind in re.findall(r"# TYPE (lakemill\S+) (\w+)", client.get("/metrics").text):
            yield f"GET /metrics: {name}", kind
    shell.terminate()
    shell.finish()


def _field_facts(name, value):
    """The JSON types that each field has, over all the items of the lists that it lies in."""
    kinds = defaultdict(set)

    def visit(path, value):
        kinds[path].add(_JSON_TYPES[type(value)])
        if isinstance(value, dict):
            for key, item in value.items():
                visit(f"{path}.{key}", item)
        elif isinstance(value, list):
            for item in value:
                visit(f"{path}[]", item)

    visit("$", value)
    return {f"{name}: {path}": " or ".join(sorted(found)) for path, found in kinds.items()}


_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_JSON_TYPES[type(None)] = "null"
