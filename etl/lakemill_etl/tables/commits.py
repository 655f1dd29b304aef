"""Commits that a stalled writer cannot make, and that land once if the catalog's reply is lost.

Every commit is made under the writers' lease, and requires the table's fence to be where it was before the writer last
confirmed its leases. Whoever takes that lease from a holder that did not release it first raises each table's fence.

The fence is the table's last assigned partition id. Every catalog can require it, it only grows, and a table without
snapshots has one. Raising it adds a partition spec that no file uses, and leaves the snapshots as they are.
"""

import logging
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.update import (
    AddPartitionSpecUpdate,
    AssertLastAssignedPartitionId,
    RemovePartitionSpecsUpdate,
    SetPropertiesUpdate,
    TableRequirement,
    TableUpdate,
)
from pyiceberg.transforms import VoidTransform

from lakemill.errors import LakemillError
from lakemill.storage import leases
from lakemill.storage.leases import Lease
from lakemill_etl.tables.catalog import CONFLICTS, waiting_for

log = logging.getLogger(__name__)

_COMMIT_ID = "lakemill.commit-id"  # a table property: tells a writer that got no reply whether its commit landed
_ATTEMPTS = 3


class FencedCatalog:
    """A catalog as the pipeline's tables see it, so that every commit, tag and expiry comes through `commit_table`."""

    def __init__(self, catalog: Catalog, description: str, lease: Callable[[], AbstractContextManager[Lease]]) -> None:
        self._catalog, self._description, self._lease = catalog, description, lease

    def __getattr__(self, name: str) -> Any:
        return getattr(self._catalog, name)

    def load_table(self, identifier: tuple[str, ...]) -> Table:
        with waiting_for(self._description):
            return self._catalog.load_table(identifier)

    def commit_table(
        self, table: Table, requirements: tuple[TableRequirement, ...], updates: tuple[TableUpdate, ...]
    ) -> CommitTableResponse:
        """Raise CommitFailedException only if the commit can never land, since PyIceberg then deletes its manifests."""
        commit_id, base = uuid.uuid4().hex, table
        updates = (*updates, SetPropertiesUpdate(updates={_COMMIT_ID: commit_id}))
        with self._lease() as lease:
            for _ in range(_ATTEMPTS):
                leases.confirm_held()
                lease.unsettled = True
                try:
                    response = self._send(base, requirements, updates)
                except Exception as error:
                    failure = error
                else:
                    lease.unsettled = False
                    return response
                base = self._settle(base, commit_id, requirements, failure)
                lease.unsettled = False
                if base.properties.get(_COMMIT_ID) == commit_id:
                    log.info("The reply to a commit to %s was lost, but the commit landed.", ".".join(table.name()))
                    return CommitTableResponse(metadata=base.metadata, metadata_location=base.metadata_location)
                leases.confirm_held()  # or else a successor's commit may have replaced our id
                if not _meets(base, requirements):
                    raise CommitFailedException(f"{'.'.join(table.name())} has changed since it was loaded")
        raise self._unless_conflict(failure)

    def raise_fence(self, table: Table) -> Table:
        """Make every commit conflict that was prepared before `table` was loaded. Returns the table as it then is."""
        fence = table.metadata.last_partition_id
        for _ in range(_ATTEMPTS):
            leases.confirm_held()
            failure: Exception = CommitFailedException("it did not assign a new partition id")
            try:
                self._send(table, (), self._next_partition_id(table))
            except Exception as error:
                failure = error
            table = self.load_table(table.name())
            if table.metadata.last_partition_id != fence:
                return table
            if not isinstance(failure, CONFLICTS):
                break
        raise self._unless_conflict(failure)

    def _next_partition_id(self, table: Table) -> tuple[TableUpdate, ...]:
        field_id, spec_id = (table.metadata.last_partition_id or 0) + 1, max(table.specs()) + 1
        source = table.schema().find_field("source").field_id
        field = PartitionField(source, field_id, VoidTransform(), f"lakemill_fence_{field_id}")
        add = AddPartitionSpecUpdate(spec=PartitionSpec(field, spec_id=spec_id))
        if isinstance(self._catalog, MetastoreCatalog):  # older REST servers cannot remove a spec
            return add, RemovePartitionSpecsUpdate(spec_ids=[spec_id])
        return (add,)

    def _send(
        self, base: Table, requirements: tuple[TableRequirement, ...], updates: tuple[TableUpdate, ...]
    ) -> CommitTableResponse:
        fence = AssertLastAssignedPartitionId(last_assigned_partition_id=base.metadata.last_partition_id)
        with waiting_for(self._description):
            return self._catalog.commit_table(base, (*requirements, fence), updates)

    def _settle(
        self, base: Table, commit_id: str, requirements: tuple[TableRequirement, ...], error: Exception
    ) -> Table:
        """Load the table once a failed commit has either landed or never can: its request may still be on its way.

        A conflict proves nothing, since a client that repeats a request loses the race to its own first attempt.
        """
        table = self.load_table(base.name())
        if table.properties.get(_COMMIT_ID) == commit_id:
            return table
        if table.metadata.last_partition_id != base.metadata.last_partition_id:
            return table
        if isinstance(error, CommitFailedException) and not _meets(table, requirements):
            return table
        return self.raise_fence(table)

    def _unless_conflict(self, error: Exception) -> Exception:
        if not isinstance(error, CONFLICTS):
            return error
        return LakemillError(f"A commit to {self._description} failed {_ATTEMPTS} times ({error}). Run it again.")


def _meets(table: Table, requirements: tuple[TableRequirement, ...]) -> bool:
    try:
        for requirement in requirements:
            requirement.validate(table.metadata)
    except CommitFailedException:
        return False
    return True
