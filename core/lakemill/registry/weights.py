"""Checking a Hugging Face folder that training exported, wherever it lies."""

from collections.abc import Mapping

from lakemill.storage import Location
from lakemill.storage.hashing import stream_digest
from lakemill.storage.problems import Depth, Flaw, Survey
from lakemill.storage.records import read_hint

_SMALL_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_INDEX = "model.safetensors.index.json"


def weights_flaws(survey: Survey, folder: Location, digests: Mapping[str, str]) -> dict[str, Flaw]:
    """Check a model's files, by name. `digests` is empty for a model of the first release."""
    names = set(digests)
    if not names:
        index = read_hint(folder / _INDEX, dict[str, dict[str, object]])
        is_split = any(file.name.startswith("model-0") for file in folder.children())
        names = {*_SMALL_FILES, _INDEX if is_split else "model.safetensors"}
        names |= {str(name) for name in (index or {}).get("weight_map", {}).values()}
    flaws = {name: flaw for name in sorted(names) if (flaw := survey.flaw((folder / name).uri))}
    for name in digests.keys() - flaws.keys() if survey.depth == Depth.DEEP else ():
        if (folder / name).exists() and stream_digest(folder / name) != digests[name]:
            flaws[name] = "changed"
    return flaws
