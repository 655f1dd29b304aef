"""Variants beside production. The tests share a home, and run in order."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from lakemill import LakemillError, UsageError
from lakemill.pipeline.graph import stage_named
from lakemill.pipeline.turns import turn
from lakemill.registry.model_records import read_variant_record
from lakemill.storage.variants import Variant
from lakemill_etl.report.dumping import dump
from lakemill_etl.tables.store import Tables
from support.pipelines import mlflow_client, paragraphs, statuses, write_documents
from support.processes import LAKEMILL, kill_tree
from support.sparkless import sparkless
from support.trials import call, checksum, home_of, outputs, sets, two_sources, weights

VARIANTS = {
    "rate": ["train.lr=0.003"],
    "mixture": ["sources[0].weight=1", "sources[1].weight=4"],
    "curation": ["curate.filters=gopher", "curate.max_dropped_share=1", "curate.validation_fraction=0.01"],
}


@pytest.fixture(scope="module", autouse=True)
def _without_spark():
    with sparkless():
        yield


def what_production_has(config, run):
    home, shards = home_of(config), outputs(run, "tokenize")["shards"]
    tables = {name: sorted(json.dumps(row, default=str) for row in dump(home, name)) for name in ("curated", "dropped")}
    tables["raw"] = sorted(row["doc_id"] for row in dump(home, "raw"))
    return tables, [checksum(f"{each['prefix']}.bin") for each in shards], weights(outputs(run, "train")["export"])


def shared_state(config):
    """All that the next production run would read, and that no fingerprint covers."""
    home = home_of(config)
    tables = [Tables(home).load(name) for name in ("raw", "rejects", "curated", "dropped")]
    root = Path(home.pipeline.uri)
    files = [
        *root.glob("stages/*/latest.json"),
        *root.glob("ingested/*"),
        *root.glob("models/*"),
        root / "history.json",
    ]
    state = {file: file.exists() and checksum(file) for file in [*files, root / "cache" / "shards.json"]}
    kept = [(table.metadata.current_snapshot_id, table.properties.get("lakemill.splits")) for table in tables]
    return state, kept, call(config, "models", "list")


@pytest.fixture(scope="module")
def world(tmp_path_factory, _without_spark):
    """The first variant finds an empty home. Production then runs in a process of its own, beside the others."""
    config = two_sources(tmp_path_factory.mktemp("beside"))
    runs = {"curation": call(config, "run", "--variant=curation", *sets(*VARIANTS["curation"]))}
    production = subprocess.Popen([LAKEMILL, "run", "--json", "-c", config], stdout=subprocess.PIPE)
    try:
        runs |= {name: call(config, "run", "--variant", name, *sets(*VARIANTS[name])) for name in ("rate", "mixture")}
        runs["production"] = json.loads(production.communicate(timeout=600)[0])
    finally:
        kill_tree(production)
    return SimpleNamespace(config=config, **runs)


def test_production_ends_as_in_an_undisturbed_home(world, tmp_path):
    alone = two_sources(tmp_path)
    assert world.production["status"] == "succeeded"
    assert what_production_has(world.config, world.production) == what_production_has(alone, call(alone, "run"))
    assert [(each["version"], each["aliases"]) for each in call(world.config, "models", "list")] == [(1, ["champion"])]
    assert call(world.config, "run")["status"] == "up_to_date"
    assert call(world.config, "verify", "--deep")["ok"]


def test_all_are_scored_on_productions_held_out_documents_and_none_trained_on_one(world):
    runs = [getattr(world, name) for name in (*VARIANTS, "production")]
    assert outputs(world.curation, "curate")["kept"] < outputs(world.production, "curate")["kept"] - 25
    assert len({weights(outputs(run, "train")["export"]) for run in runs}) == 4
    held_out = [row for row in dump(home_of(world.config), "curated") if row["split"] == "validation"]
    for run in runs:
        scored = outputs(run, "evaluate")
        assert (scored["documents"], scored["bytes"]) == (len(held_out), sum(len(r["text"].encode()) for r in held_out))
        shards = (each for each in outputs(run, "tokenize")["shards"] if each["split"] == "train")
        trained = b"".join(Path(f"{each['prefix']}.ids").read_bytes() for each in shards)
        assert not any(bytes.fromhex(row["doc_id"]) in trained for row in held_out)


def test_new_files_and_forced_stages_change_nothing_that_production_reads(world):
    write_documents(world.config.parent / "lake" / "new.jsonl", paragraphs()[300:305])
    before, cached = shared_state(world.config), set((world.config.parent / ".lakemill").rglob("examined/*"))
    forced = ["--force=curate", "--force=fit_tokenizer", "--force=tokenize", "--until=tokenize"]
    run = call(world.config, "run", "--variant=again", *forced, *sets("curate.dedup=near", "tokenizer.vocab_size=300"))
    assert "yet to ingest" in outputs(run, "ingest_lake")["warnings"][0]
    assert shared_state(world.config) == before
    assert cached and all(file.exists() for file in cached)


def test_a_model_that_a_variant_trained_does_not_cut_productions_wait_short(world):
    waiting = sets("retrain.min_new_documents=100")
    assert call(world.config, "run", *waiting)["status"] == "up_to_date"
    assert statuses(call(world.config, "run", "--variant=same", "--until=train", *waiting))["train"] == "ran"
    assert statuses(call(world.config, "run", *waiting))["train"] == "skipped"


def test_a_variant_continues_from_the_parent_it_is_given_and_has_a_lineage(world):
    run = call(world.config, "run", "--variant=child", "--parent=1", "--set=train.steps=1", "--set=train.lr=1e-9")
    scores = [outputs(each, "evaluate")["bits_per_byte"] for each in (run, world.production)]
    assert scores[0] == pytest.approx(scores[1], rel=0.02)
    trace = call(world.config, "trace", "model", "child")
    assert (trace["variant"], trace["ancestors"], trace["changes"]["documents_added"]) == ("child", [1], 5)
    assert call(world.config, "models", "score", "child")["bits_per_byte"] == pytest.approx(scores[0])
    assert mlflow_client(world.config).get_run(outputs(run, "register")["mlflow_run_id"]).info.run_name == "child"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--variant=x", "--set=sources[0].text_field=body"], r"cannot change sources\[0\].text_field"),
        (["--variant=x", "--set=ingest.max_nesting=9"], "section ingest"),
        (["--variant=../x"], "letters, digits"),
        (["--variant=3"], "already stands for a model"),
        (["--parent=1"], "Only a variant"),
    ],
)
def test_what_a_variant_cannot_be_is_refused(world, options, message):
    with pytest.raises(UsageError, match=message):
        call(world.config, "run", *options)


def test_a_variant_in_training_holds_up_gc_and_erase_and_no_other_run(world):
    home, train = home_of(world.config), stage_named("train")
    with turn(home, train, Variant(name="busy", production={}), "train of a variant"):
        with home.lease("train", "production", wait=False), turn(home, train, Variant(name="b", production={}), "b"):
            pass
        assert "train" in call(world.config, "gc")["busy_stages"]
        with pytest.raises(LakemillError, match="during train of a variant"):
            call(world.config, "erase", "--doc=first-0", "--yes")


def test_an_erasure_deletes_the_variants_that_read_a_document_and_keeps_the_others(world):
    step = call(world.config, "trace", "step", 1, "--model=mixture")["documents"]
    junk = next(each["key"] for each in step if each["source"] == "more" and int(each["key"][2:]) >= 60)
    readers = call(world.config, "trace", "doc", junk)["variants"]
    assert "mixture" in readers and "curation" not in readers
    assert call(world.config, "erase", "--doc", junk, "--yes")["affected_variants"] == readers
    assert not Path(outputs(world.mixture, "train")["export"]).exists()
    assert read_variant_record(home_of(world.config), "mixture") is None
    assert Path(outputs(world.curation, "train")["export"], "model.safetensors").exists()
    assert Path(outputs(world.production, "train")["export"], "model.safetensors").exists()
    assert call(world.config, "verify")["ok"]


def test_gc_keeps_a_variant_for_its_days(world):
    export = Path(outputs(world.curation, "train")["export"])
    call(world.config, "gc", "--set=keep.runs=1")
    assert export.exists() and call(world.config, "trace", "model", "curation")["steps"] == 20
    call(world.config, "gc", "--set=keep.variant_days=0")
    assert not export.exists() and read_variant_record(home_of(world.config), "curation") is None
    assert Path(outputs(world.production, "train")["export"], "model.safetensors").exists()
    assert call(world.config, "verify")["ok"]
