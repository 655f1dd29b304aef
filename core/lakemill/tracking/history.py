"""Moving the `champion` alias, and the history of who moved it, when and why.

MLflow's aliases have no compare-and-swap and no history, so both live under `home`. A move is written down as pending
before the alias changes. Whoever reads next settles it by looking at the alias, so a crash in between loses nothing.
"""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from lakemill.artifacts import Record
from lakemill.errors import UsageError
from lakemill.leases import Lease
from lakemill.tracking.registry import CHALLENGER, CHAMPION, Registry

ACTOR_VARIABLE = "LAKEMILL_ACTOR"


class Event(Record):
    action: Literal["promote", "rollback"]
    version: int  # the champion after this event
    previous: int | None
    who: str
    when: datetime
    why: str


class _Stored(Record):
    events: list[Event] = []
    pending: Event | None = None


class History:
    def __init__(self, registry: Registry, lease: Lease | None = None) -> None:
        self._registry, self._lease = registry, lease
        self._file = registry.home.pipeline / "history.json"
        stored = _Stored.model_validate_json(self._file.read_bytes()) if self._file.exists() else _Stored()
        champion = registry.by_alias(CHAMPION)
        self.champion = champion.number if champion else None
        self.events = list(stored.events)
        if stored.pending and stored.pending.version == self.champion:
            self.events.append(stored.pending)
        last = self.events[-1].version if self.events else None
        if self.champion is not None and self.champion != last:
            self.events.append(_event("promote", self.champion, last, "The alias was moved in MLflow.", who="unknown"))

    @classmethod
    @contextmanager
    def locked(cls, registry: Registry) -> Iterator["History"]:
        with registry.home.lease("champion", f"a change of champion by {actor()}") as lease:
            yield cls(registry, lease)

    def succession(self) -> list[int]:
        """The champions, oldest first, without those that were rolled back."""
        line: list[int] = []
        for event in self.events:
            if event.action == "rollback":
                line = [version for version in line if version != event.previous]
            if line[-1:] != [event.version]:
                line.append(event.version)
        return line

    def rolled_back(self) -> set[int]:
        """The versions that were rolled back, and that nobody has promoted since."""
        versions: set[int] = set()
        for event in self.events:
            versions.discard(event.version)
            if event.action == "rollback" and event.previous is not None:
                versions.add(event.previous)
        return versions

    def rollback_target(self) -> int | None:
        existing = {version.number for version in self._registry.versions()} - {self.champion}
        return next((version for version in reversed(self.succession()) if version in existing), None)

    def promote(self, version: int, why: str) -> Event:
        return self._move(_event("promote", version, self.champion, why))

    def rollback(self, why: str) -> Event:
        target = self.rollback_target()
        if target is None:
            state = (
                f"No version was champion before version {self.champion}" if self.champion else "There is no champion"
            )
            raise UsageError(f"{state}, so there is nothing to roll back to. See: lakemill models history")
        return self._move(_event("rollback", target, self.champion, why))

    def _move(self, event: Event) -> Event:
        assert self._lease is not None, "moves go through History.locked"
        self._lease.confirm()
        self._store(pending=event)
        self._registry.set_alias(CHAMPION, event.version)
        self.events.append(event)
        self.champion = event.version
        self._store(pending=None)

        challenger = self._registry.by_alias(CHALLENGER)
        if challenger and challenger.number == event.version:
            self._registry.set_alias(CHALLENGER, None)
        note = f"{event.when:%Y-%m-%d %H:%M} UTC by {event.who}: {event.why}"[:1000]
        if event.action == "promote":
            self._registry.annotate(event.version, {"promoted": note})
        elif event.previous is not None:
            self._registry.annotate(event.previous, {"rolled_back": note})
        return event

    def _store(self, pending: Event | None) -> None:
        self._file.write_bytes(_Stored(events=self.events, pending=pending).model_dump_json(indent=1).encode())


def _event(
    action: Literal["promote", "rollback"], version: int, previous: int | None, why: str, who: str | None = None
) -> Event:
    when = datetime.now(UTC).replace(microsecond=0)
    return Event(action=action, version=version, previous=previous, who=who or actor(), when=when, why=why)


def actor() -> str:
    try:
        return os.environ.get(ACTOR_VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
