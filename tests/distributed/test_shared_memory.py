"""Tensor groups that talk through shared memory, against one dense process."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lakemill_training.parallel import shared_memory
from lakemill_training.parallel.collectives import all_reduce_
from lakemill_training.parallel.mesh import Mesh
from support import dense, layouts
from support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not shared_memory.FOLDER.is_dir(), reason="ranks use gloo where there is no /dev/shm")

MODEL, SETTINGS = dense.tiny("gpt2", layers=2), layouts.settings(micro_batch=4, steps=2)
LAYOUTS = ["tensor=4", "tensor=4 sequence", "tensor=2 sequence data=2 zero=1"]


def sum_of_ranks():
    """Whether the group got shared memory, and a sum that is right either way."""
    group = Mesh.build(layouts.layout("tensor=4"), layouts.CPU).through_shared_memory().tensor
    return group.memory is not None, all_reduce_(torch.tensor([group.rank]), group).item()


def no_room(*_):
    raise OSError(28, "No space left on device")


def exercise(folder):
    shared_memory.FOLDER, shared_memory.SLOT_BYTES = Path(folder), 4096  # most messages take several rounds
    found = {text: layouts.train(MODEL, SETTINGS, layouts.layout(text), shared=True) for text in LAYOUTS}
    if dist.get_rank() == 3:
        shared_memory.FOLDER /= "elsewhere"
    found["two machines"] = sum_of_ranks()
    shared_memory.FOLDER, os.posix_fallocate = Path(folder), no_room
    return found | {"no room": sum_of_ranks()}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shm")
    found = on_ranks(4, exercise, str(folder))
    assert not list(folder.iterdir())
    return found


@pytest.mark.parametrize("text", LAYOUTS)
def test_a_run_through_shared_memory_equals_one_dense_process(ranks, text):
    layouts.assert_same_run(MODEL, [rank[text] for rank in ranks], dense.train(MODEL, SETTINGS), 1e-10)


@pytest.mark.parametrize("case", ["two machines", "no room"])
def test_all_ranks_fall_back_to_gloo_together(ranks, case):
    assert [rank[case] for rank in ranks] == [(False, 6)] * 4
