"""What a table's folder tells without a catalog."""

import re

from lakemill.storage import Location
from lakemill.storage.home import Home


def table_folder(home: Home, name: str) -> Location:
    return home.warehouse / home.config.name / name


def metadata_version(name: str) -> int | None:
    """Read a metadata file's number from its name: 0 for the table's creation, and one more for each commit."""
    found = re.fullmatch(r"(\d+)-[^/]*\.metadata\.json", name.rpartition("/")[2])
    return int(found[1]) if found else None


def has_commits(folder: Location) -> bool:
    """Whether more than a table's creation, which may have been cut short, has left metadata here."""
    return any(metadata_version(file.name) for file in (folder / "metadata").children())
