"""Telling a Hugging Face dataset's data from the files that describe it, which are no text to train on."""

import re
from collections.abc import Collection
from contextlib import suppress

from lakemill.storage import Location

_CARD = "README.md"
_INFO_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_DESCRIPTIONS = (_CARD, "state.json", *_INFO_FILES)
_DATA_FILE = re.compile(r"\.(parquet|arrow|jsonl?|[ct]sv)(\.\w+)?$")
# Keys that only a dataset card has in the YAML between its first two lines of dashes.
_CARD_HEADER = re.compile(
    rb"(\xef\xbb\xbf)?---\r?\n((?!---).*\n)*?(dataset_info|configs|task_categories|size_categories|pretty_name):"
)
_HEADER_BYTES = 1 << 16


def describing_files(root: Location, paths: Collection[str]) -> set[str]:
    """Pick out the cards and info files among the paths below `root`. Only a README above data files is opened."""
    candidates = [path for path in paths if path.rpartition("/")[2] in _DESCRIPTIONS]
    if not candidates:
        return set()
    datasets = {_folder(path) for path in candidates if path.endswith(_INFO_FILES)}
    folders = {_folder(path) for path in paths if _DATA_FILE.search(path) and not path.endswith(_INFO_FILES)}
    with_data = {folder[: end.end()] for folder in folders for end in re.finditer("^|/", folder)}
    undecided = with_data - datasets
    cards = (path for path in candidates if path.endswith(_CARD) and _folder(path) in undecided)
    datasets |= {_folder(path) for path in cards if _is_card(root / path)}
    return {path for path in candidates if _folder(path) in datasets and _folder(path) in with_data}


def _folder(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _is_card(readme: Location) -> bool:
    with suppress(OSError), readme.open() as stream:
        return bool(_CARD_HEADER.match(stream.read(_HEADER_BYTES)))
    return False
