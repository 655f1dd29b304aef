"""Locations on a POSIX file system."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from lakemill.storage.location import FileInfo, Location


@dataclass(frozen=True)
class LocalLocation(Location):
    def exists(self) -> bool:
        return os.path.exists(self.uri)

    def open(self) -> BinaryIO:
        return open(self.uri, "rb")

    def read_bytes(self) -> bytes:
        return Path(self.uri).read_bytes()

    def write_bytes(self, data: bytes) -> None:
        path = Path(self.uri)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(data)
            _sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _sync(path.parent)

    def swap(self, expected: bytes | None, data: bytes) -> bool:
        path = Path(self.uri)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_name(".lock"), "a") as lock:
            # Unlocked by hand: a process forked meanwhile would otherwise keep the lock alive.
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if (path.read_bytes() if path.exists() else None) != expected:
                    return False
                self.write_bytes(data)
                return True
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)

    def children(self) -> list[Self]:
        try:
            return [self / name for name in sorted(os.listdir(self.uri)) if not name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self) -> Iterator[FileInfo]:
        return _walk(self.uri, frozenset())

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.isdir(self.uri) and not os.path.islink(self.uri):
                shutil.rmtree(self.uri)
            else:
                os.unlink(self.uri)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        folder = Path(self.uri)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        for path in [*folder.rglob("*"), folder]:
            with suppress(FileNotFoundError):  # another writer's draft
                if path.is_file() or path.is_dir():  # a device cannot be flushed
                    _sync(path)

    def fetch(self) -> Path:
        os.stat(self.uri)
        return Path(self.uri)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _walk(path: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[FileInfo]:
    """Follows links, but not one that leads back to a folder above it."""
    try:
        stat = os.stat(path)
        names = sorted(os.listdir(path)) if os.path.isdir(path) else None
    except (FileNotFoundError, NotADirectoryError):
        return
    if names is None:
        if os.path.isfile(path):
            yield FileInfo(path, stat.st_size, stat.st_mtime, f"{stat.st_size}-{stat.st_mtime_ns}")
    elif (folder := (stat.st_dev, stat.st_ino)) not in ancestors:
        for name in names:
            yield from _walk(os.path.join(path, name), ancestors | {folder})
