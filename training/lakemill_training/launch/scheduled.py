"""What the remote launcher needs of a cluster's scheduler."""

from dataclasses import dataclass
from typing import Literal, Protocol

from lakemill.config import Config
from lakemill.storage import Location
from lakemill.storage.hashing import digest

MAIN_VARIABLE = "LAKEMILL_MAIN_NODE"  # the host name or address of node 0


@dataclass(frozen=True)
class Node:
    """One machine of a cluster job, as its scheduler reports it."""

    index: int
    state: Literal["waiting", "running", "succeeded", "failed"]
    reason: str = ""  # why it waits or has failed, in the scheduler's words
    output_tail: str = ""  # the end of its output, if the scheduler keeps that beside its status


class ScheduledJob(Protocol):
    """The job for one piece of training work. A call that fails raises LakemillError."""

    name: str

    def find(self) -> Literal["absent", "usable", "stale"]:
        """Look for an earlier attempt's job. It is stale if it is ending or has ended, or has other settings."""

    def submit(self, command: list[str]) -> None:
        """Run the command once on each node."""

    def nodes(self) -> list[Node]: ...

    def read(self) -> list[tuple[int, str]]:
        """The lines that the nodes have printed since the last call, each with its node's index."""

    def remove(self) -> None:
        """Have the nodes sent SIGTERM, and the job removed once they have ended. It does not wait."""


def work_id(work: Location) -> str:
    """Name a piece of training work by its folder, which holds its fingerprint and also tells two homes apart."""
    return digest(work.uri)[:12]


def settings_id(config: Config) -> str:
    """Hash the settings that running nodes cannot take on without being started again."""
    placement = config.kubernetes.hashed(exclude={"context"})
    return digest([config.train.hashed(), config.parallel.hashed(), config.cluster.hashed(), placement])[:8]
