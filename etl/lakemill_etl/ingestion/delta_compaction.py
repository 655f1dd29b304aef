"""Leaving a Delta table's rows as they are when compaction has only moved them into other files.

Reading the new files would give the rows a new age and order, which decide among near-duplicates, and so could change
the dataset. Instead the rows of the old files stand in for them, until one of the new files changes.
"""

from collections import defaultdict
from collections.abc import Collection

from lakemill_etl.ingestion.ledger import Compacted, Versions


def stand_ins(
    before: dict[str, Compacted], read: Versions, live: Versions, rearranged: Collection[str]
) -> dict[str, Compacted]:
    """Return, by partition, the inputs that have been `read` and hold just the rows of some `live` files.

    `rearranged` names the partitions of the tables that no commit has changed the rows of, since `before` was made.
    """
    groups = {name: group for name, group in before.items() if group.inputs.items() <= read.items()}
    if rearranged:
        known = _swapped(read, [(group.inputs, group.files) for group in groups.values()])
        gone, new = _by_partition(known.items() - live.items()), _by_partition(live.items() - known.items())
        for name in gone.keys() & new.keys() & set(rearranged):
            group = groups.get(name, Compacted())
            groups[name] = Compacted(
                inputs=group.inputs | dict(gone[name].items() - group.files.items()),
                files=dict(group.files.items() - gone[name].items()) | new[name],
            )
    return {name: group for name, group in groups.items() if group.files.items() <= live.items()}


def with_stand_ins(live: Versions, groups: dict[str, Compacted]) -> Versions:
    """Return the inputs that the ledger is to have."""
    return _swapped(live, [(group.files, group.inputs) for group in groups.values()])


def partition_of(version: str) -> str:
    """Return the name of a table's partition, which is the first word in the version of each of its files."""
    return version.partition(" ")[0]


def _swapped(versions: Versions, swaps: list[tuple[Versions, Versions]]) -> Versions:
    going = {name for old, _ in swaps for name in old}
    staying = {name: version for name, version in versions.items() if name not in going}
    return staying | {name: version for _, new in swaps for name, version in new.items()}


def _by_partition(files: set[tuple[str, str]]) -> dict[str, Versions]:
    grouped: dict[str, Versions] = defaultdict(dict)
    for name, version in sorted(files):
        grouped[partition_of(version)][name] = version
    return grouped
