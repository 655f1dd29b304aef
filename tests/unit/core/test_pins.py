"""What a run stores of its pins, and what reading them back gives."""

import json
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from lakemill.config import Config
from lakemill.pipeline.engine import begin_run
from lakemill.pipeline.pins import read_pin, shared_folder, unused_shared_files, write_pins
from lakemill.storage.records import DamagedFile

ANY_MAPPING = TypeAdapter(dict[str, dict])


def listing(count, **more):
    return {"docs": {"root": "/lake", "files": {f"{n}.txt": [n, "v"] for n in range(count)}, "none": None, **more}}


@pytest.fixture
def pinned(tmp_path):
    config = Config(name="p", home=str(tmp_path), sources=[{"name": "docs", "path": "/lake"}])

    def pinned(run_id, pin):
        run = begin_run(config, run_id)
        write_pins(run, {"stage": pin})
        return run

    return pinned


def test_runs_share_a_large_value_even_if_the_rest_of_their_pins_differs(pinned):
    pins = [listing(500, at=1), listing(500, at=2), listing(501)]
    runs = [pinned(str(number), pin) for number, pin in enumerate(pins)]
    assert [read_pin(run, "stage", ANY_MAPPING) for run in runs] == pins
    assert len(shared_folder(runs[0].home).children()) == 2
    assert [len(unused_shared_files(runs[0].home, runs[:count])) for count in range(4)] == [0, 0, 1, 2]


def test_a_large_pin_as_the_first_release_stored_it_is_read(pinned):
    run = pinned("r", None)
    (run.folder / "pins" / "stage.json").write_bytes(json.dumps(listing(500)).encode())
    assert read_pin(run, "stage", ANY_MAPPING) == listing(500)


def test_a_run_that_begins_again_keeps_no_earlier_pin(pinned):
    pinned("r", listing(500))
    assert read_pin(pinned("r", listing(1)), "stage", ANY_MAPPING) == listing(1)
    assert read_pin(pinned("r", None), "stage", TypeAdapter(str | None)) is None


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:20])])
@pytest.mark.parametrize(("count", "pattern"), [(1, "stage.json"), (500, "stage.shared.json"), (500, "*.json.gz")])
def test_a_damaged_or_missing_pin_is_named_and_a_new_run_is_whole(pinned, tmp_path, harm, count, pattern):
    run = pinned("r", listing(count))
    [file] = tmp_path.rglob(pattern)
    harm(file)
    with pytest.raises(DamagedFile, match=str(file).partition(".")[0]):
        read_pin(run, "stage", ANY_MAPPING)
    assert read_pin(pinned("next", listing(count)), "stage", ANY_MAPPING) == listing(count)
