"""Who may work on a stage at the same time.

Runs take turns at a stage, by its lease. Variants train and score side by side and beside production, each under a
lease of its own. They take it through a door, which `gc`, `erase`, `repair` and `backup` hold shut.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lakemill.pipeline.graph import StageSpec, stage_named
from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill.storage.leases import Lease, LeaseTaken, live_holder
from lakemill.storage.variants import Variant


def lease_name(stage: StageSpec, variant: Variant | None) -> str:
    return f"{stage.name}.variant-{variant.name}" if variant and stage.role == "model" else stage.name


@contextmanager
def turn(home: Home, stage: StageSpec, variant: Variant | None, purpose: str) -> Iterator[Lease]:
    """Wait until a run may perform a stage, and hold its lease."""
    name = lease_name(stage, variant)
    with home.lease(name, purpose) as lease:
        if name != stage.name:
            with Lease(_door(home.leases, stage.name), purpose):
                pass
        yield lease


def work_lease(home: Home, stage: StageSpec, work_id: str, purpose: str) -> Lease:
    """Make the lease on one work folder, which a variant and another run may both have come to."""
    return home.lease(f"{stage.name}.work-{work_id}", purpose)


@contextmanager
def no_variant_at(leases: Location, stage: str, purpose: str) -> Iterator[None]:
    """Keep variants from a stage for the length of the block, or raise LeaseTaken if one is at work on it."""
    with ExitStack() as door:
        if stage_named(stage).role == "model":
            door.enter_context(Lease(_door(leases, stage), purpose, wait=False))
            for file in leases.children():
                if file.name.startswith(f"{stage}.variant-") and (holder := live_holder(file)):
                    raise LeaseTaken.by(holder, purpose)
        yield


@contextmanager
def nobody_at(home: Home, stage: str, purpose: str) -> Iterator[None]:
    """Keep every run from a stage for the length of the block, or raise LeaseTaken if one is at work on it."""
    with home.lease(stage, purpose, wait=False), no_variant_at(home.leases, stage, purpose):
        yield


def _door(leases: Location, stage: str) -> Location:
    return leases / f"{stage}.door.json"
