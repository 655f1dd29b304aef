"""What a continued run may hold out of an `indexed` source, given what its ancestors trained on.

Such a source keeps no history of its split. But a document is held out when its hash falls below the fraction, so
each ancestor's fraction tells which documents it cannot have trained on.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lakemill.registry.model_records import read_model_record, record_file
from lakemill.storage.artifacts import Champion
from lakemill.storage.home import Home
from lakemill.storage.records import DamagedFile
from lakemill_training.data.external import draws_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HoldOutLimits:
    """Which documents are safe to hold out, by their draws: their hashes as numbers from 0 to 1."""

    fraction: float  # all below this
    highest_draw: float  # if there is none, the lowest of all, as long as it is at most this


@dataclass(frozen=True)
class _Ancestor:
    fraction: float
    indexed: dict[str, str]  # each indexed source's content id
    held_out_files: Sequence[str]


def hold_out_limits(home: Home, parent: Champion | None, source: str, content_id: str) -> HoldOutLimits:
    asked = home.config.curate.validation_fraction
    # Any indexed source counts, since this one's documents may have gone by another name.
    ancestors = [each for each in _ancestors(home, parent) if each.indexed] if parent else []
    fraction = min([asked, *(each.fraction for each in ancestors)])
    if fraction < asked:
        log.warning(
            'Source "%s" holds out %g of its documents, not %g: an earlier model of this line trained on the rest. '
            "Set retrain.mode to scratch for one run to raise the share.",
            *(source, fraction, asked),
        )
    changed = (each for each in ancestors if each.indexed.get(source, content_id) != content_id)
    return HoldOutLimits(fraction, min((_highest_held(home, each, source) for each in changed), default=1.0))


def _ancestors(home: Home, parent: Champion) -> Iterator[_Ancestor]:
    record = read_model_record(home, parent.model_id)
    files = record.trained.held_out_files if record else []
    yield _Ancestor(_fraction(parent.recipe), parent.fixed_inputs.get("indexed", {}), files)
    while record and (model_id := record.parent_model_id):
        if (record := read_model_record(home, model_id)) is None:
            raise DamagedFile.at(record_file(home, model_id) or model_id, "missing")
        yield _Ancestor(_fraction(record.recipe), record.fixed_inputs.get("indexed", {}), record.trained.held_out_files)


def _fraction(recipe: dict[str, dict[str, float]]) -> float:
    return recipe.get("curate", {}).get("validation_fraction", 0.0)


def _highest_held(home: Home, ancestor: _Ancestor, source: str) -> float:
    """Return the highest draw that an ancestor held out of a source, below which it trained on none. -1: unknown."""
    import pyarrow.parquet as pq

    for uri in ancestor.held_out_files:
        if uri.endswith(f"/{source}.parquet"):
            try:
                with home.locate(uri).open() as file:
                    ids = pq.ParquetFile(file).read(["doc_id"], use_threads=False)["doc_id"].to_pylist()
            except (OSError, ValueError):
                break
            return float(np.max(draws_of(bytes.fromhex("".join(ids))), initial=-1))
    return -1.0
