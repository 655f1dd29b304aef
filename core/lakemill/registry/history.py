"""Moving the `champion` alias, and the history of who moved it, when and why.

MLflow's aliases have no compare-and-swap and no history, so both live under `home`. A move is written down as pending
before the alias changes. Whoever reads next settles it by looking at the alias, so a crash in between loses nothing.
"""

import getpass
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Literal

from lakemill.errors import LakemillError, UsageError
from lakemill.registry.registry import CHALLENGER, CHAMPION, Registry
from lakemill.storage import Location
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.storage.leases import Lease
from lakemill.storage.records import read_record

log = logging.getLogger(__name__)

ACTOR_VARIABLE = "LAKEMILL_ACTOR"


class ChampionChange(Record):
    action: Literal["promote", "rollback"]
    version: int  # the champion after this event
    previous: int | None
    who: str
    when: datetime
    why: str
    erased: bool = False  # the version was marked erased at the time


class History(Record):
    """The content of `history.json`."""

    events: list[ChampionChange] = []
    pending: ChampionChange | None = None


def history_file(home: Home) -> Location:
    return home.pipeline / "history.json"


class ChampionHistory:
    """Every change of champion so far. Inside `locked`, it can make the next."""

    def __init__(self, registry: Registry, lease: Lease | None = None) -> None:
        self._registry, self._lease = registry, lease
        self._file = history_file(registry.home)
        self._bytes = self._file.read_bytes() if self._file.exists() else None  # first: a later change must conflict
        stored = History() if self._bytes is None else read_record(self._file, History)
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
    def locked(cls, registry: Registry) -> Iterator["ChampionHistory"]:
        with registry.home.lease("champion", f"a change of champion by {actor()}") as lease:
            yield cls(registry, lease)

    def succession(self) -> list[int]:
        """List the champions, oldest first, without those that were rolled back."""
        line: list[int] = []
        for event in self.events:
            if event.action == "rollback":
                line = [version for version in line if version != event.previous]
            if line[-1:] != [event.version]:
                line.append(event.version)
        return line

    def rolled_back(self) -> set[int]:
        """Return the versions that were rolled back, and that nobody has promoted since."""
        versions: set[int] = set()
        for event in self.events:
            versions.discard(event.version)
            if event.action == "rollback" and event.previous is not None:
                versions.add(event.previous)
        return versions

    def rollback_target(self) -> int | None:
        existing = {version.number for version in self._registry.versions()} - {self.champion}
        return next((version for version in reversed(self.succession()) if version in existing), None)

    def promote(self, version: int, why: str, *, allow_erased: bool = False) -> ChampionChange:
        return self._move(_event("promote", version, self.champion, why), allow_erased)

    def rollback(self, why: str, *, allow_erased: bool = False) -> ChampionChange:
        target = self.rollback_target()
        if target is None:
            state = (
                f"No version was champion before version {self.champion}" if self.champion else "There is no champion"
            )
            raise UsageError(f"{state}, so there is nothing to roll back to. See: lakemill models history")
        return self._move(_event("rollback", target, self.champion, why), allow_erased)

    def _move(self, event: ChampionChange, allow_erased: bool) -> ChampionChange:
        assert self._lease is not None, "moves go through ChampionHistory.locked"
        warning = self._registry.resolve(str(event.version)).erased_warning
        if warning and not allow_erased:
            raise UsageError(
                f"{warning} Promote a version that `lakemill models list` shows without the mark, or add "
                "--allow-erased to make this one the champion all the same."
            )
        event = event.model_copy(update={"erased": warning is not None})
        self._lease.confirm()
        self._store(pending=event)
        self._set_champion(event.version)
        self.events.append(event)
        self.champion = event.version
        try:
            self._store(pending=None)
            self._tidy(event)
        except LakemillError as error:  # an error would invite a second rollback
            log.warning("Version %d is the champion, but its tags may not say so. %s", event.version, error)
        return event

    def _set_champion(self, version: int) -> None:
        try:
            self._registry.set_alias(CHAMPION, version)
        except LakemillError as error:
            with suppress(LakemillError):  # perhaps only the reply was lost
                if (champion := self._registry.by_alias(CHAMPION)) and champion.number == version:
                    return
            advice = (
                f"Version {version} may have become the champion all the same: see `lakemill models history` first."
            )
            raise type(error)(f"{error} {advice}") from error

    def _tidy(self, event: ChampionChange) -> None:
        """Bring the challenger's alias and the versions' tags in line with a move."""
        challenger = self._registry.by_alias(CHALLENGER)
        if challenger and challenger.number == event.version:
            self._registry.set_alias(CHALLENGER, None)
        note = f"{event.when:%Y-%m-%d %H:%M} UTC by {event.who}: {event.why}"[:1000]
        if event.action == "promote":
            self._registry.annotate(event.version, {"promoted": note})
            self._registry.remove_tag(event.version, "rolled_back")
        elif event.previous is not None:
            self._registry.annotate(event.previous, {"rolled_back": note})
        day = f"{event.when:%Y-%m-%d}"
        self._registry.set_standing(event.version, f"Champion since {day}")
        if event.previous is not None:
            fate = "Rolled back on" if event.action == "rollback" else "Champion until"
            self._registry.set_standing(event.previous, f"{fate} {day}")

    def _store(self, pending: ChampionChange | None) -> None:
        """Write the history, unless someone else has since it was read, as when this process stalled past its lease."""
        data = History(events=self.events, pending=pending).model_dump_json(indent=1).encode()
        if not self._file.swap(self._bytes, data):
            raise LakemillError("Someone else has changed the champion meanwhile. See: lakemill models history")
        self._bytes = data


def _event(
    action: Literal["promote", "rollback"], version: int, previous: int | None, why: str, who: str | None = None
) -> ChampionChange:
    when = datetime.now(UTC).replace(microsecond=0)
    return ChampionChange(action=action, version=version, previous=previous, who=who or actor(), when=when, why=why)


def actor() -> str:
    try:
        return os.environ.get(ACTOR_VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
