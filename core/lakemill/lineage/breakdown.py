"""Tokens by a metadata value: which licences, sites or years went into a model."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from lakemill.errors import UsageError
from lakemill.indexed.sidecars import Sidecars
from lakemill.lineage.replay import Replay
from lakemill.registry.model_records import ModelRecord
from lakemill.storage.artifacts import Record, Shard
from lakemill.storage.home import Home

FEW_VALUES = 50  # a field with more is broken down only on request
Missing = Literal["not kept", "erased"]
MISSING = get_args(Missing)
NOT_KEPT, ERASED = 0, 1  # the codes of the documents that have no value


@dataclass(frozen=True)
class FieldValues:
    """One metadata field's value for each document of some shards."""

    values: list[str]  # by code: MISSING, and then each value as JSON
    codes: dict[str, np.ndarray]  # by shard prefix, in the order of the shard's documents

    def totals(self, codes: np.ndarray, amounts: np.ndarray | None = None) -> Counter[str]:
        """Add up an amount of each document by its value, or count the documents."""
        sums = np.bincount(codes, amounts)
        return Counter({self.values[code]: int(sums[code]) for code in np.flatnonzero(sums)})


# Given a home, a snapshot of `curated`, shards, fields and the most values that a field may have, finds the values.
ValueFinder = Callable[[Home, int | None, Sequence[Shard], Sequence[str], int | None], dict[str, FieldValues]]


class Value(Record):
    value: Any
    missing: Missing | None = None  # why there is no value

    @classmethod
    def parsed(cls, text: str) -> "Value":
        """Read one of `FieldValues.values`."""
        return cls.model_validate({"value": None, "missing": text} if text in MISSING else {"value": json.loads(text)})

    @property
    def label(self) -> str:
        if self.missing:
            return f"({self.missing})"
        is_plain = isinstance(self.value, str) and self.value and self.value.isprintable()
        return self.value if is_plain else json.dumps(self.value)


class ValueUse(Value):
    documents: int  # in the train split
    tokens: int  # that training could draw on
    consumed_tokens: int
    inherited_tokens: int  # that its ancestors consumed
    inherited_from: list[int]  # the ancestors that consumed any, nearest first


def kept_fields(home: Home) -> list[str]:
    return list(dict.fromkeys(field for source in home.config.sources for field in source.metadata))


def break_down(
    home: Home, record: ModelRecord, ancestors: Sequence[tuple[int, ModelRecord]], by: Sequence[str], find: ValueFinder
) -> dict[str, list[ValueUse]]:
    """Break a model's tokens down by the fields in `by`, or else by each kept field that has few values."""
    fields, most, sidecars = list(by) or kept_fields(home), None if by else FEW_VALUES, Sidecars(home)
    own = _counted(home, record, fields, most, find, sidecars)
    earlier, child = {}, record
    for number, ancestor in ancestors:
        earlier[number] = _counted(home, ancestor, list(own), most, find, sidecars, child.trained.parent_step)
        child = ancestor
        own = {field: own[field] for field in earlier[number]}
    found = {field: _uses(own[field], {n: theirs[field] for n, theirs in earlier.items()}) for field in own}
    for field in by:
        if field not in kept_fields(home) and all(use.missing for use in found[field]):
            raise UsageError(
                f'No document of this version has "{field}" in its metadata (the sources keep: '
                f"{', '.join(kept_fields(home)) or 'nothing'}). Add it to a source's metadata, and run `lakemill run`."
            )
    return found


@dataclass(frozen=True)
class _Counts:
    documents: Counter[str]
    tokens: Counter[str]
    consumed: Counter[str]


def _counted(
    home: Home,
    record: ModelRecord,
    fields: list[str],
    most: int | None,
    find: ValueFinder,
    sidecars: Sidecars,
    until: int | None = None,
) -> dict[str, _Counts]:
    shards = [shard for shard in record.tokenized.shards if shard.split == "train"]
    found = find(home, record.curated.snapshot_id, shards, fields, most) if fields else {}
    result = {field: _Counts(Counter(), Counter(), Counter()) for field in found}
    for prefix, numbers, lengths, consumed in Replay(home, record, sidecars, until).consumption() if found else ():
        for field, values in found.items():
            # The documents of an `indexed` source have no metadata.
            codes = values.codes[prefix][numbers] if prefix in values.codes else np.full(len(numbers), NOT_KEPT)
            result[field].documents.update(values.totals(codes))
            result[field].tokens.update(values.totals(codes, lengths))
            result[field].consumed.update(values.totals(codes, consumed))
    return result


def _uses(own: _Counts, ancestors: dict[int, _Counts]) -> list[ValueUse]:
    inherited: dict[str, dict[int, int]] = defaultdict(dict)
    for number, theirs in ancestors.items():
        for value, tokens in theirs.consumed.items():
            inherited[value][number] = tokens
    uses = [
        ValueUse(
            **dict(Value.parsed(value)),
            documents=own.documents[value],
            tokens=own.tokens[value],
            consumed_tokens=own.consumed[value],
            inherited_tokens=sum(inherited[value].values()),
            inherited_from=list(inherited[value]),
        )
        for value in sorted(own.documents.keys() | inherited.keys())
    ]
    return sorted(uses, key=lambda use: (-use.consumed_tokens - use.inherited_tokens, -use.tokens))
