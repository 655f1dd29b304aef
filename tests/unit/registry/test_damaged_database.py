"""A damaged mlflow.db is named, with its remedy, and is never taken for an empty registry."""

import pytest

from lakemill.storage.records import DamagedFile
from support.lineage import open_registry

PAGE = 4096
DAMAGE = {
    "emptied": lambda data: b"",
    "cut in its header": lambda data: data[:50],
    "cut in half": lambda data: data[: len(data) // 2 // PAGE * PAGE],
    "cut in its last page": lambda data: data[:-100],
    "overwritten": lambda data: b"not SQLite " * 1000,
    "zeroed after its first page": lambda data: data[:PAGE].ljust(len(data), b"\0"),
    "zeroed where the version is": lambda data: b"".join(
        bytes(PAGE) if b"/models/mine" in data[start : start + PAGE] else data[start : start + PAGE]
        for start in range(0, len(data), PAGE)
    ),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    registry = open_registry(tmp_path_factory.mktemp("home"), "p")
    registry.add("/models/mine", None, {}, "")
    registry.connection.check_database(deep=True)
    return registry.connection.database.read_bytes()


@pytest.mark.parametrize("damage", DAMAGE)
def test_it_is_named_and_left_as_it_is(whole, tmp_path, damage):
    registry, data = open_registry(tmp_path / "a home 100%", "p"), DAMAGE[damage](whole)
    file = registry.connection.database
    file.parent.mkdir()
    file.write_bytes(data)
    for use in (registry.versions, lambda: registry.connection.check_database(deep=True)):
        with pytest.raises(DamagedFile) as caught:
            use()
        assert str(caught.value) == f"{file} is damaged. Run `lakemill repair`."
    assert file.read_bytes() == data
