"""Reading a shard's `.ids` file."""

import pytest

from lakemill.config import Config
from lakemill.errors import LakemillError
from lakemill.indexed.doc_ids import read_doc_ids
from lakemill.indexed.sidecars import Sidecars
from lakemill.storage import locate
from lakemill.storage.home import Home

IDS = ["ab" * 8 + "00" * 8, "ab" * 16, "00" * 16, "00" * 15 + "01"]


def test_ids_with_zero_bytes_or_equal_halves_stay_apart(tmp_path):
    (tmp_path / "shard.ids").write_bytes(bytes.fromhex("".join(IDS)))
    sidecars = Sidecars(Home(Config(name="p", sources=[{"name": "docs", "path": "/lake"}])))
    for number, doc_id in enumerate(IDS):
        assert sidecars.doc_id(f"{tmp_path}/shard", number) == doc_id
        assert sidecars.find(f"{tmp_path}/shard", {doc_id}).tolist() == [number]
    assert sidecars.find(f"{tmp_path}/shard", set()).tolist() == []


@pytest.mark.parametrize(("size", "documents", "problem"), [(None, None, "missing"), (20, None, "cut"), (32, 3, "cut")])
def test_a_damaged_file_is_named_with_a_remedy(tmp_path, size, documents, problem):
    if size:
        (tmp_path / "shard.ids").write_bytes(bytes(size))
    with pytest.raises(LakemillError, match=rf"shard\.ids is {problem}.*lakemill repair"):
        read_doc_ids(locate(tmp_path / "shard.ids"), documents)
