"""A version whose reading cannot be replayed counts as a reader, and hides nothing about the others."""

from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from lakemill import LakemillError
from lakemill.lineage.ancestry import trace_model
from lakemill.lineage.erasures import Erasure
from lakemill.lineage.model_texts import erase_model_texts
from lakemill.lineage.versions import Versions
from support.lineage import add_model, doc_id, open_registry, record_path


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """Version 2 continues from 1. Versions 3 and 4 stand alone."""
    registry = open_registry(tmp_path_factory.mktemp("home"), "p")
    for documents, parent in (("ab", None), ("cd", 1), ("bx", None), ("ef", None)):
        add_model(registry, documents, parent, champion=False)
    return registry


def file_of(registry, name):
    return record_path(registry, 1) if name == "record" else Path(registry.home.stages.uri) / "made-up" / "1" / name


@contextmanager
def damaged(file, share):
    whole = file.read_bytes()
    file.unlink() if share is None else file.write_bytes(whole[: int(len(whole) * share)])
    try:
        yield
    finally:
        file.write_bytes(whole)


def test_whole_records_leave_nothing_unchecked(registry):
    for name, expected in (("a", [1, 2]), ("b", [1, 2, 3]), ("c", [2]), ("z", [])):
        readers = Versions(registry).readers({doc_id(name)})
        assert (readers.numbers, readers.unchecked) == (expected, [])


@pytest.mark.parametrize("share", [None, 0, 0.5])
@pytest.mark.parametrize("name", ["record", "plan.json", "shard.ids", "shard.idx", "selection.npy"])
def test_a_damaged_version_and_its_heir_count_as_readers_and_the_file_is_named(registry, name, share):
    with damaged(file := file_of(registry, name), share):
        for with_steps in (True, False):
            readers = Versions(registry).readers({doc_id("b")}, with_steps=with_steps)
            assert readers.numbers == [1, 2, 3]
            assert [each.version for each in readers.unchecked] == [1, 2]
            assert all(str(file) in each.reason for each in readers.unchecked)
        assert 3 in [each.version for each in Versions(registry).datasets({doc_id("b")})]
        assert trace_model(registry, "2").ancestors == [1]


def test_an_erasure_takes_the_samples_from_what_is_left_of_a_record(registry):
    erasure = Erasure(id="e", started=datetime.now(UTC), by="", selector="doc", rows=[], keys=[], affected_models=[1])
    with damaged(file := record_path(registry, 1), 0.99):
        assert "recites a" in file.read_text()
        erase_model_texts(registry, erasure, {"p-2", "p-3", "p-4"})
        assert "recites" not in file.read_text()


def test_a_version_that_was_registered_by_hand_cannot_be_checked(registry):
    other = open_registry(registry.home.root.uri, "by-hand")
    other.add("/models/mine", None, {}, "")
    assert "not registered by lakemill" in Versions(other).readers({doc_id("a")}).unchecked[0].reason
    assert Versions(other).readers(set()).numbers == []  # as when only rejected rows are erased


def test_a_lost_registry_does_not_answer_that_no_model_read_it(registry):
    with damaged(registry.connection.database, None), pytest.raises(LakemillError, match=r"mlflow\.db is missing"):
        Versions(registry)
