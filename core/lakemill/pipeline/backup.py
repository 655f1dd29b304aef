"""`lakemill backup`: a copy of `home` as it was at one moment."""

import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import product
from pathlib import Path

from lakemill.errors import UsageError
from lakemill.pipeline.graph import STAGES
from lakemill.pipeline.turns import no_variant_at
from lakemill.pipeline.verifying import find_problems
from lakemill.storage.artifacts import Record
from lakemill.storage.home import UNFINISHED_BACKUP, Home
from lakemill.storage.leases import POLL_SECONDS, Lease, LeaseTaken, confirm_held
from lakemill.storage.problems import Depth
from lakemill.storage.wholeness import is_whole_database, open_database

log = logging.getLogger(__name__)

_NOT_COPIED = ("cache", "leases")  # of each pipeline
_OF_DATABASES = (".db-journal", ".db-wal", ".db-shm")


class BackedUp(Record):
    destination: str
    files: int
    bytes: int
    notes: list[str]


def back_up(home: Home, destination: str) -> BackedUp:
    """Copy everything while work goes on, and then, with every writer waiting, what has changed meanwhile."""
    source, target = Path(home.root.uri), _checked_destination(home, destination)
    (target / UNFINISHED_BACKUP).touch()
    _mirror(source, target, with_databases=False)
    with _no_writer(home):
        sizes = _mirror(source, target, with_databases=True)
        confirm_held()
    os.sync()
    (target / UNFINISHED_BACKUP).unlink()
    return BackedUp(destination=str(target), files=len(sizes), bytes=sum(sizes), notes=list(_notes(home)))


def _checked_destination(home: Home, destination: str) -> Path:
    if not home.root.is_local or destination.startswith("s3://"):
        raise UsageError("backup copies a local home to a local folder. For S3, see Backups in docs/recovery.md.")
    if home.read_marker() is None:
        raise UsageError(f"There is nothing to back up in {home.root} yet. Check the config's home.")
    if reason := home.why_not_writable():
        raise UsageError(reason)
    target = Path(destination).expanduser().resolve()
    if target.is_relative_to(home.place):
        raise UsageError(f"{target} is inside home. Choose a folder elsewhere, best on another disk.")
    try:
        target.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(f"{target} is not a folder. Choose a new or an empty one.") from None
    if {file.name for file in target.iterdir()} - {"lost+found"} and not (target / UNFINISHED_BACKUP).exists():
        raise UsageError(f"{target} is not empty, and a backup overwrites nothing. Choose a new or an empty folder.")
    return target


def _mirror(source: Path, target: Path, *, with_databases: bool) -> list[int]:
    """Make `target` hold what `source` does, and return the files' sizes."""
    sizes = {}
    for name in _files(source):
        file, copy = source / name, target / name
        with suppress(FileNotFoundError):  # replaced by a writer; the last pass has none
            stat = file.stat()
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file.suffix == ".db":
                if with_databases:
                    _copy_database(file, copy)
            elif not copy.exists() or (copy.stat().st_size, copy.stat().st_mtime_ns) != (
                stat.st_size,
                stat.st_mtime_ns,
            ):
                shutil.copy2(file, copy)
                os.utime(copy, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as before the copying, in case it changed
            sizes[name] = stat.st_size
    for name in set(_files(target)) - sizes.keys() - {Path(UNFINISHED_BACKUP)}:
        (target / name).unlink()
    return list(sizes.values())


def _files(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        within = Path(folder).relative_to(root)
        left_out = _NOT_COPIED if within.parent == Path("pipelines") else ("lost+found",)
        folders[:] = [name for name in folders if name not in left_out]
        files = (name for name in names if not name.endswith(_OF_DATABASES) and os.path.isfile(f"{folder}/{name}"))
        yield from (within / name for name in files)


def _copy_database(file: Path, copy: Path) -> None:
    """Copy through SQLite, since MLflow's and Airflow's servers write without a lease."""
    copy.unlink(missing_ok=True)
    if not is_whole_database(file, every_page=False):
        shutil.copy2(file, copy)
        return
    with open_database(file) as original, closing(sqlite3.connect(copy)) as duplicate:
        original.backup(duplicate)
    shutil.copymode(file, copy)


@contextmanager
def _no_writer(home: Home) -> Iterator[None]:
    """Hold the leases of every pipeline in the home. While a stage is at work, wait without holding any."""
    folders = [home.root / "pipelines" / name / "leases" for name in home.pipeline_names()]
    announced = False
    while True:
        with ExitStack() as leases:
            try:
                for folder, stage in product(folders, STAGES):
                    leases.enter_context(Lease(folder / f"{stage.name}.json", "a backup", wait=False, settle=None))
                    leases.enter_context(no_variant_at(folder, stage.name, "a backup"))
            except LeaseTaken as taken:
                if not announced:
                    log.info("Waiting for %s to end.", taken.other)
                    announced = True
            else:
                for file in (folder / f"{name}.json" for folder in folders for name in ("champion", "tables")):
                    leases.enter_context(Lease(file, "a backup", settle=None))
                yield
                return
        time.sleep(8 * POLL_SECONDS)


def _notes(home: Home) -> Iterator[str]:
    yield "The backup holds text that you erase later. Delete or replace it after an erasure."
    if home.config.mlflow.tracking_uri:
        yield "The registry at mlflow.tracking_uri is not in it. Back that up too."
    if problems := find_problems(home, Depth.QUICK):
        yield f"The home has a problem, and so has the backup: {problems[0].what} See `lakemill verify`."
