"""`trace` against the batches that real ranks received, and then `erase`. The tests share a home and run in order."""

import json
import random
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from tokenizers import Tokenizer
from typer.testing import CliRunner

import lakemill
import support
from lakemill.cli.main import app
from lakemill.pipeline.engine import begin_run, run_stage
from lakemill.pipeline.graph import stage_named
from lakemill.storage.home import Home
from lakemill_etl.erasure import purge
from support.forensics import files_holding
from support.pipelines import mlflow_client, write_documents, write_pipeline


def easy_texts(count):
    """A small model learns these within a few dozen steps, so that garbage stands out."""
    rng = random.Random(0)
    slots = (["the cat", "a dog", "our hen"], ["sat on", "ran to", "hid in"], ["the mat.", "a barn.", "our shed."])
    return [" ".join(rng.choice(slot) for _ in range(rng.randint(12, 40)) for slot in slots) for _ in range(count)]


*TEXTS, FILLER = easy_texts(121)
SECRET = "Oyelaran-Voss"
LETTER = f"{SECRET}: {FILLER}"
GARBAGE = "".join(random.Random(0).choices([chr(code) for code in range(0x4E00, 0x9FFF)], k=24))
BATCH, STEPS = 4, {1: 100, 2: 12}
BRIEF = ["train.steps=2", "ingest.max_rejected_share=1"]


def cli(config, *arguments, as_json=True):
    result = CliRunner().invoke(
        app, [*map(str, arguments), "-c", str(config)] + ["--json"] * as_json, catch_exceptions=False
    )
    return json.loads(result.stdout) if as_json else result.stdout


def run(config, *overrides):
    return lakemill.run(lakemill.load_config(config, overrides))


def table(config, name):
    catalog = SqlCatalog("lakemill", uri=f"sqlite:///{config.parent}/.lakemill/catalog.db")
    return catalog.load_table(f"small.{name}")


def rows(config, name):
    return table(config, name).scan().to_arrow().to_pylist()


def lake(config):
    lines = (line for file in (config.parent / "lake").glob("*.jsonl") for line in file.read_text().splitlines())
    return {row["id"]: row["text"] for row in map(json.loads, (line for line in lines if line.endswith("}")))}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Version 1 dies at data 2 and resumes at tensor 2. Version 2 continues from it."""
    folder = tmp_path_factory.mktemp("lineage")
    train = {"steps": STEPS[1], "global_batch": BATCH, "micro_batch": 2, "checkpoint_every": 20}
    settings = {"curate": {"exclude": ["first-7"]}, "retrain": {"mode": "continue"}}
    config = write_pipeline(folder, train=train, tokenizer={"vocab_size": 290}, **settings)
    write_documents(folder / "lake" / "first.jsonl", TEXTS[:60])
    write_documents(folder / "lake" / "planted.jsonl", [LETTER, LETTER, GARBAGE, TEXTS[0]])
    (folder / "lake" / "untidy.jsonl").write_text("{broken\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(support.__file__).parent / "recording"))
        for version in STEPS:
            (folder / f"batches-{version}").mkdir()
        patch.setenv("RECORD_BATCHES", str(folder / "batches-1"))
        patch.setenv("DIE_AT_STEP", "70")
        with pytest.raises(lakemill.LakemillError):
            run(config, "parallel.data=2")
        patch.delenv("DIE_AT_STEP")
        first = run(config, "parallel.tensor=2")
        assert first.stages["train"].outputs["resumed_from"] in (40, 60)
        write_documents(folder / "lake" / "more.jsonl", TEXTS[60:120])
        patch.setenv("RECORD_BATCHES", str(folder / "batches-2"))
        run(config, f"train.steps={STEPS[2]}")
    cli(config, "models", "promote", 2)
    return config, first.stages


@pytest.fixture(scope="module")
def config(trained):
    return trained[0]


@pytest.fixture(scope="module")
def traces(config):
    from lakemill.lineage.steps import trace_steps
    from lakemill.lineage.versions import recorded
    from lakemill.providers.loading import name_documents
    from lakemill.registry.registry import Registry

    registry = Registry(Home(lakemill.load_config(config)))
    return {
        (version, trace.step): trace
        for version, steps in STEPS.items()
        for trace in trace_steps(
            registry.home, recorded(registry, str(version))[1], list(range(1, steps + 1)), name_documents
        )
    }


def test_every_batch_that_a_rank_received_can_be_rebuilt_from_the_trace_and_the_lake(trained, traces):
    config, stages = trained
    tokenizer, texts = Tokenizer.from_file(stages["tokenize"].outputs["tokenizer"]), lake(config)
    ids = {key: [*tokenizer.encode(text).ids, stages["tokenize"].outputs["eod_id"]] for key, text in texts.items()}
    for (version, step), trace in traces.items():
        batch = np.full((BATCH, 33), -1)
        for document in trace.documents:
            for span in document.spans:
                batch[span.sample, span.position :][: span.tokens] = ids[document.key][span.start :][: span.tokens]
        seen = set()
        for file in (config.parent / f"batches-{version}").glob(f"{step}-*.npy"):
            received, first = np.load(file), int(file.name.split("-")[1]) % BATCH
            assert np.array_equal(received, batch[first : first + len(received)]), file
            seen |= set(range(first, first + len(received)))
        assert seen == set(range(BATCH))


def test_each_document_names_exactly_the_steps_that_read_it(config, traces):
    read = defaultdict(lambda: defaultdict(list))
    for (version, step), trace in traces.items():
        for document in trace.documents:
            read[document.doc_id][version].append(step)
    fates = set()
    for row in sorted(rows(config, "curated"), key=lambda row: row["doc_id"])[::3]:
        trace, steps = cli(config, "trace", "doc", row["key"]), read[row["doc_id"]]
        expected = [{"version": 1, "steps": steps[1], "inherited_from": []}] if steps[1] else []
        if steps[1] or steps[2]:
            expected.append({"version": 2, "steps": steps[2], "inherited_from": [1] if steps[1] else []})
        assert (trace["doc_id"], trace["origin"], trace["models"]) == (row["doc_id"], row["origin"], expected)
        assert trace["fate"] == (
            "trained" if expected else {"train": "in_dataset", "validation": "held_out"}[row["split"]]
        )
        assert {"version": 2, "split": row["split"]} in trace["datasets"]
        fates.add(trace["fate"])
    assert fates == {"trained", "in_dataset", "held_out"}


def test_the_samples_losses_average_to_the_logged_loss(trained, traces):
    logged = [
        json.loads(line)["loss"] for line in Path(trained[1]["train"].outputs["metrics"]).read_text().splitlines()
    ]
    assert [traces[1, step].loss for step in range(1, STEPS[1] + 1)] == pytest.approx(logged, rel=1e-5)


def test_the_planted_garbage_tops_its_spike_and_the_model_card_names_it(config):
    client = mlflow_client(config)
    version = client.get_model_version("small", "1")
    spike = max(client.get_metric_history(version.run_id, "loss_spike"), key=lambda metric: metric.value).step
    trace = cli(config, "trace", "step", spike, "--model", 1)
    assert (trace["spike"], trace["documents"][0]["key"]) == (True, "planted-2")
    assert f"Step {spike} " in version.description
    assert "planted.jsonl:3" in version.description


def test_other_fates_and_unknown_names(config):
    def fate(name):
        trace = cli(config, "trace", "doc", name)
        return trace["fate"], trace["reason"], trace["duplicate_of"]

    assert fate("planted-3") == ("duplicate", "exact_duplicate", cli(config, "trace", "doc", "first-0")["doc_id"])
    assert fate("first-7") == ("filtered", "excluded", None)
    assert fate("untidy.jsonl:1") == ("rejected", "malformed", None)
    assert "planted.jsonl:2: duplicate" in cli(
        config, "trace", "doc", cli(config, "trace", "doc", "planted-0")["doc_id"], as_json=False
    )
    for arguments, message in (
        (["trace", "doc", "nobody"], "no document with the id, key or origin"),
        (["trace", "step", 13], "steps are 1 to 12"),
        (["trace", "model", 9], "no version or alias"),
        (["erase", "--doc", "nobody", "--yes"], "no document with the id or key"),
        (["erase", "--contains", " ", "--yes"], "is blank"),
        (["erase"], "exactly one of"),
    ):
        with pytest.raises(lakemill.UsageError, match=message):
            cli(config, *arguments)


def test_a_model_tells_what_changed_since_its_parent(config):
    trace = cli(config, "trace", "model", "champion")
    assert (trace["ancestors"], trace["snapshot_id"]) == ([1], table(config, "curated").metadata.current_snapshot_id)
    assert trace["sources"]["docs"]["consumed_tokens"] == trace["tokens"] == STEPS[2] * BATCH * 32
    changes = {"against": 1, "config": {"train.steps": [100, 12]}, "documents_added": 60, "documents_removed": 0}
    assert trace["changes"] == changes
    assert "train.steps: 100 to 12" in cli(config, "trace", "model", as_json=False)


def test_erase_only_lists_without_yes_and_refuses_during_a_run(config):
    home = config.parent / ".lakemill"
    before = files_holding(home, SECRET)
    assert {Path(file).suffix for file in before} >= {".parquet", ".bin", ".html"}  # the report shows the duplicate
    listed = cli(config, "erase", "--contains", SECRET)
    assert (listed["documents"], listed["affected_models"], listed["erased"]) == (1, [1, 2], False)
    assert [row["key"] for row in listed["rows"]] == ["planted-0", "planted-1"]
    assert cli(config, "erase", "--origin", "plant*.jsonl")["documents"] == 3

    with (
        Home(lakemill.load_config(config)).lease("train", "train of run x"),
        pytest.raises(lakemill.LakemillError, match="during train"),
    ):
        cli(config, "erase", "--contains", SECRET, "--yes")
    between = begin_run(lakemill.load_config(config), "between stages", until="ingest_lake")
    run_stage(between, stage_named("prepare"))
    with pytest.raises(lakemill.LakemillError, match="between two stages"):
        cli(config, "erase", "--contains", SECRET, "--yes")
    between.folder.delete()
    assert files_holding(home, SECRET) == before


def test_an_erasure_that_dies_again_and_again_ends_with_no_trace_and_spares_the_rest(config, monkeypatch):
    home, client = config.parent / ".lakemill", mlflow_client(config)
    write_documents(config.parent / "lake" / "alike.jsonl", [LETTER.replace(SECRET, SECRET.lower())])
    (config.parent / "lake" / "headless.csv").write_text(f"{SECRET},x\na,b\n")  # its reject names the "columns"
    lakemill.run(lakemill.load_config(config, ["ingest.max_rejected_share=1"]), until="ingest_lake")
    # What a model might recite, and what crashes and users leave behind.
    card = client.get_model_version("small", "2").description
    client.update_model_version("small", "2", card.replace("### Samples\n\n", f"### Samples\n\n- {SECRET}\n"))
    for file in map(home.joinpath, files_holding(home, SECRET)):
        if file.suffix in (".bin", ".parquet"):
            (stray := file.parent.parent / f"stray-{file.parent.name}").mkdir(exist_ok=True)
            shutil.copy(file, stray)
    curated = table(config, "curated")
    curated.manage_snapshots().create_branch(curated.metadata.current_snapshot_id, "mine").commit()
    assert [row["key"] for row in cli(config, "erase", "--doc", "planted-0")["near_duplicates"]] == ["alike-0"]
    survivors = {name: [row for row in rows(config, name) if SECRET not in row["text"]] for name in ("raw", "curated")}
    read = len(rows(config, "raw")) + len(rows(config, "rejects"))

    def die(*_):
        raise KeyboardInterrupt

    for victim, name in (
        (purge.ledgers, "settle_rejects"),
        (purge.expiry, "retire"),
        (purge.retired, "discard_drafts"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(victim, name, die)
            assert CliRunner().invoke(app, ["erase", "--contains", SECRET, "--yes", "-c", str(config)]).exit_code
        with pytest.raises(lakemill.UsageError, match="was cut short"):
            run(config)
    result = cli(config, "erase", "--yes")

    assert (result["documents"], result["rejects"], result["affected_models"]) == (1, 1, [1, 2])
    assert files_holding(home, SECRET) == files_holding(home, "planted-0") == []
    for name, expected in survivors.items():
        assert sorted(rows(config, name), key=repr) == sorted(expected, key=repr)
    assert len(rows(config, "raw")) + len(rows(config, "rejects")) == read
    assert [client.get_model_version("small", str(n)).tags["erased"] for n in STEPS] == [result["erasure"]] * 2
    assert "have not forgotten" in result["notes"][0]


def test_trace_still_works_for_the_older_models(config, traces):
    step = next(n for (v, n), trace in traces.items() if v == 1 and "planted-0" in [d.key for d in trace.documents])
    expected = [
        each.model_dump() | ({"key": None, "erased": True} if each.key == "planted-0" else {})
        for each in traces[1, step].documents
    ]
    assert cli(config, "trace", "step", step, "--model", 1)["documents"] == expected
    trace = cli(config, "trace", "doc", "planted-0")
    assert (trace["fate"], step in trace["models"][0]["steps"]) == ("erased", True)


def test_the_next_run_trains_without_it_and_replaces_the_tagged_champion_although_it_is_worse(config):
    write_documents(config.parent / "lake" / "again.jsonl", [LETTER])
    write_documents(config.parent / "lake" / "planted.jsonl", [f"{SECRET} has moved."])
    heir = run(config, "retrain.allow_erased_parent=true", *BRIEF)
    assert heir.stages["ingest_lake"].outputs["reasons"] == {"erased": 2}
    assert "erased" in mlflow_client(config).get_model_version("small", "3").tags

    recovered = run(config, *BRIEF)
    assert "is marked erased, so this run trains from scratch" in recovered.stages["prepare"].summary
    clean = recovered.stages["promote"].outputs
    assert (clean["promoted"], clean["champion"]) == (True, 4)
    assert clean["overall"]["challenger"] > clean["overall"]["champion"]
    assert files_holding(config.parent / ".lakemill", SECRET) == []
    assert run(config, *BRIEF).status == "up_to_date"


def test_a_text_that_only_old_shards_still_hold_is_named_and_found(config):
    """GARBAGE left the lake with its file's last change, and another erasure expires the snapshots that had it."""
    neighbour = cli(config, "erase", "--doc", "first-3", "--yes")
    assert neighbour["documents"] == 1
    home = config.parent / ".lakemill"
    assert {Path(file).suffix for file in files_holding(home, GARBAGE)} == {".bin"}
    assert cli(config, "trace", "doc", "planted-2")["fate"] == "replaced"
    assert cli(config, "erase", "--contains", GARBAGE[5:15], "--yes")["affected_models"] == [1, 2, 3]
    assert files_holding(home, GARBAGE[5:15]) == files_holding(home, "planted-2") == []


def models(config):
    return [(row["version"], row["parent"], row["erased"]) for row in cli(config, "models", "list")]


def test_trace_and_erase_agree_on_a_key_whose_text_changed_and_the_schedule_goes_on_from_a_clean_ancestor(config):
    notes = config.parent / "lake" / "notes.jsonl"
    run(config, *BRIEF)  # settles what the last erasure may have done to the champion
    base = cli(config, "models", "show")["version"]
    write_documents(notes, [f"note {number}: {TEXTS[number][:60]}" for number in range(6)])
    reader = run(config, *BRIEF).stages["register"].outputs["version"]
    cli(config, "models", "promote", reader)
    step = cli(config, "trace", "step", 1)
    key = next(each["key"] for each in step["documents"] if each["key"].startswith("notes"))
    write_documents(notes, [f"edited {number}: {TEXTS[number][:60]}" for number in range(6)])
    lakemill.run(lakemill.load_config(config, BRIEF), until="ingest_lake")

    assert [model["version"] for model in cli(config, "trace", "doc", key)["models"]] == [reader]
    assert cli(config, "erase", "--doc", key, "--yes")["affected_models"] == [reader]
    summary = cli(config, "run", *(f"--set={each}" for each in BRIEF), as_json=False)
    assert f"continues from its newest usable clean ancestor, version {base}." in summary
    assert models(config)[-2:] == [(reader, base, True), (reader + 1, base, False)]
    assert cli(config, "models", "show")["version"] == reader + 1
    next_week = run(config, *BRIEF)
    assert (next_week.status, next_week.stages["prepare"].outputs["recovery"]) == ("up_to_date", None)


def test_a_champion_whose_record_is_damaged_counts_as_affected_until_a_run_proves_it_clean(config):
    champion = cli(config, "models", "show")["version"]
    model_id = mlflow_client(config).get_model_version("small", str(champion)).tags["lakemill.model_id"]
    record = config.parent / ".lakemill" / "pipelines" / "small" / "models" / f"{model_id}.json"
    record.write_bytes(record.read_bytes()[:100])

    assert f"Version {champion} cannot be checked" in cli(config, "trace", "doc", "first-7", as_json=False)
    trace, erased = cli(config, "trace", "doc", "first-7"), cli(config, "erase", "--doc", "first-7", "--yes")
    assert [model["version"] for model in trace["models"]] == erased["affected_models"] == [champion]
    assert trace["unchecked"] == erased["unchecked"]
    assert f"{record} is damaged" in erased["unchecked"][0]["reason"]
    assert models(config)[-1][::2] == (champion, True)

    # The document was excluded, so training without it gives the same model. Left marked, it would stay for ever.
    assert "no longer marked erased" in run(config, *BRIEF).stages["register"].summary
    assert models(config)[-1][::2] == (champion, False)


def test_shards_whose_ids_are_lost_neither_block_an_erasure_nor_keep_the_text(config):
    home, text = config.parent / ".lakemill", TEXTS[10]
    holders = [home / file for file in files_holding(home, text) if file.endswith(".bin")]
    assert holders
    for file in holders:
        file.with_suffix(".ids").write_bytes(b"")
    assert cli(config, "erase", "--contains", text, "--yes")["documents"] == 1
    assert files_holding(home, text) == []
