"""What holds for every stage of the graph, whichever package it is in."""

import subprocess
import sys
from dataclasses import replace

import pytest

from lakemill.pipeline.graph import STAGES, stage_named
from lakemill.pipeline.stage_loading import load_stage
from lakemill.storage.artifacts import Artifact


@pytest.mark.parametrize("spec", STAGES, ids=lambda spec: spec.name)
def test_each_entry_names_a_stage_whose_result_bears_its_name(spec):
    artifact = load_stage(spec).artifact
    assert artifact is Artifact or artifact.stage == spec.name
    assert set(artifact.internal) <= artifact.model_fields.keys()
    assert set(spec.after) <= {earlier.name for earlier in STAGES[: STAGES.index(spec)]}
    assert bool(spec.after) != spec.begins_run


def test_an_entry_that_misdescribes_its_stage_is_refused():
    with pytest.raises(TypeError, match="must be a CachedStage"):
        load_stage(replace(stage_named("register"), cached=True))


def test_the_stages_load_for_gc_and_erase_without_the_training_and_serving_extras():
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "safetensors", "ml_dtypes", "mlflow", "fastapi", "sklearn"]))
from lakemill.pipeline.graph import STAGES
from lakemill.pipeline.stage_loading import load_stage
print(len([load_stage(spec) for spec in STAGES]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{len(STAGES)}\n", done.stderr


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("ingest_stream", {"feed": {"0": 12, "1": 0}}),
        ("curate", {"decontaminate": "0a1b", "custom_filters": ["2c3d"]}),
        ("fit_tokenizer", "4e5f"),
        ("train", {"origin": {"place": "gpt2", "revision": "607a"}, "origin_id": "607a", "indexed": {"old": "8b9c"}}),
    ],
)
def test_pins_keep_the_stored_form_of_the_first_release(name, stored):
    pin_format = load_stage(stage_named(name)).pin_format
    assert pin_format.dump_python(pin_format.validate_python(stored), mode="json") == stored
