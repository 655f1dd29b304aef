"""Computing each document's facts from the annotators' columns: its verdict, its cuts, and what identifies its text.

They are all that the rest of curation knows of the text and its metadata.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill.config.curation import Curate
from lakemill_etl.curation import cuts as cutting
from lakemill_etl.curation.annotators import steps
from lakemill_etl.curation.annotators.annotations import Annotations, cache_name
from lakemill_etl.curation.annotators.annotator import Annotator, Failures

if TYPE_CHECKING:
    from lakemill_etl.curation.annotators.overlap import Overlap


@dataclass(frozen=True)
class Examiner:
    """Computes the facts of texts under one source's settings, given the annotators that need more than settings."""

    settings: Curate
    custom: tuple[Annotator, ...] = ()
    overlap: "Overlap | None" = None
    evaluation_id: str = ""  # a hash of the evaluation text that `overlap` was made from
    blocklist: Annotator | None = None
    quality: Annotator | None = None
    is_chat: bool = False

    @cached_property
    def annotators(self) -> list[Annotator]:
        """List the steps that see the text as ingested, in the order of their verdicts. The first gives its size."""
        settings = self.settings
        filters = {
            "default": steps.DefaultFilter(),
            "gopher": steps.GopherFilter(settings.gopher),
            "fineweb": steps.FinewebFilter(settings.fineweb),
        }
        evaluation = f"{self.evaluation_id} {settings.decontaminate_words}"
        found = (
            steps.Size(),
            steps.IsConversation() if self.is_chat else None,
            {"near": steps.Signature(), "exact": steps.Composed()}.get(settings.dedup),
            steps.Redacted() if settings.redact_pii else None,
            self.blocklist,
            filters.get(settings.filters),
            steps.Contamination(self.overlap, evaluation) if self.overlap else None,
            steps.Language(settings.languages) if settings.languages else None,
            *self.custom,
            self.quality,
        )
        return [each for each in found if each]

    @property
    def of_all_rows(self) -> list[Annotator]:
        return [each for each in self.annotators if not each.on_demand]

    @cached_property
    def _of_cut_rows(self) -> list[Annotator]:
        return [steps.Remainder(), *(each for each in self.annotators if each.follows_cuts)]

    @property
    def _in_order(self) -> list[Annotator]:
        """List all steps. The quality filter comes last, so that it ranks only what could be kept."""
        return sorted([*self.annotators, self._of_cut_rows[0]], key=lambda step: step is self.quality)

    def cache_names(self) -> Iterator[str]:
        yield from map(cache_name, self.annotators)
        yield from (cache_name(each, after_cuts=True) for each in self._of_cut_rows)

    def usual_cache_names(self) -> set[str]:
        """Name the cache files without which a scan most likely reads the text."""
        cuts = self.settings.boilerplate or self.settings.filters == "fineweb"
        return {*map(cache_name, self.annotators), *[cache_name(steps.Size(), after_cuts=True)] * bool(cuts)}

    def examine(self, texts: pa.ChunkedArray | pa.Array, metadata: pa.ChunkedArray | None = None) -> pa.Table:
        """Compute the facts of some texts, without a cache."""
        rows = pa.table(
            {"text": texts, "metadata": pa.nulls(len(texts), pa.string()) if metadata is None else metadata}
        )
        return self.facts(Annotations(lambda columns: iter([rows.select(columns)]), len(rows), None, self.is_chat))

    def facts(self, annotations: Annotations, boilerplate: pa.ChunkedArray | None = None) -> pa.Table:
        """Give each row its `verdict` (the first rule that drops it) and `cuts`, and the columns that steps carry."""
        whole = dict(zip(self.of_all_rows, annotations.of_all(self.of_all_rows), strict=True))
        own_cuts = [each["cuts"] for each in whole.values() if "cuts" in each.column_names]
        cuts = cutting.united(annotations.count, own_cuts + ([] if boilerplate is None else [boilerplate]))
        keys, after_cuts = cutting.keys_of(cuts), {}
        if keys.any():
            after_cuts = dict(zip(self._of_cut_rows, annotations.of_some(self._of_cut_rows, keys, cuts), strict=True))

        verdicts, carried, sizes = (
            _Verdicts(annotations.count),
            dict[str, pa.ChunkedArray](),
            whole[self.annotators[0]]["size"],
        )
        for step in self._in_order:
            if step.on_demand and (asked := verdicts.open & (sizes.to_numpy() > 0)).any():
                [whole[step]] = annotations.of_some([step], asked.astype(np.uint64))
            for columns in (found[step] for found in (whole, after_cuts) if step in found):
                verdicts.add(step.failures(columns))
                for name in step.carried:
                    before = carried.get(name)
                    carried[name] = columns[name] if before is None else pc.if_else(keys != 0, columns[name], before)
        return _as_facts(carried, verdicts.reasons(), cuts, pc.subtract(sizes, carried["size"]))


class _Verdicts:
    """The first reason to drop each row."""

    def __init__(self, count: int) -> None:
        self._names: list[str | None] = [None]
        self._numbers = np.zeros(count, np.int32)

    @property
    def open(self) -> np.ndarray:
        return self._numbers == 0

    def add(self, failures: Failures) -> None:
        for reason, failed in failures.items():
            self._numbers[self.open & failed] = len(self._names)
            self._names.append(reason)

    def reasons(self) -> pa.Array:
        return pa.array(self._names, pa.string()).take(self._numbers)


def _as_facts(
    carried: dict[str, pa.ChunkedArray], verdicts: pa.Array, cuts: pa.Array | pa.ChunkedArray, removed: pa.ChunkedArray
) -> pa.Table:
    """Make the same columns whatever steps a source has, since its rows meet those of the others."""
    absent = pa.nulls(len(verdicts), pa.string())
    cut_id = carried.get("cut_id", absent)
    facts = {
        "size": carried["size"],
        "verdict": verdicts,
        "quality": carried.get("quality", pa.nulls(len(verdicts), pa.float64())),
        "lacks_url": carried.get("lacks_url", pa.repeat(False, len(verdicts))),
        "cuts": cuts.cast(cutting.CUTS),
        "removed_bytes": pc.if_else(cut_id.is_valid(), removed, None),
        "text_id": pc.coalesce(carried.get("redacted_id", absent), cut_id),
    }
    if "bands" in carried:
        facts["bands"] = carried["bands"]
    if "composed_id" in carried:
        facts["same_as"] = pc.coalesce(carried["composed_id"], cut_id)
    return pa.table(facts)
