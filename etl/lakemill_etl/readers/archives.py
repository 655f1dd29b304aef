"""Reading the files inside zip and tar archives. Nothing is unpacked under its own name."""

import io
import posixpath
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, BinaryIO, Self, cast

from lakemill_etl.readers.compression import BUFFER_BYTES, check_expansion, decompressed, incomplete, parsing
from lakemill_etl.readers.dispatch import rows_of
from lakemill_etl.readers.formats import ARCHIVES, format_of, is_marker, missing_extra
from lakemill_etl.readers.globs import matches_any
from lakemill_etl.readers.inputs import Copy, InputFile
from lakemill_etl.readers.office import encrypted
from lakemill_etl.readers.rows import WHOLE_FILE, BadFile, ParsedRow, ReadOptions, Reject, display

_MOST_LEVELS = 3  # of archives inside archives
_OUTSIDE = re.compile(r"^(/|\.\./)+")

Member = tuple[str, Callable[[], IO[bytes]] | None]  # a path, and how to open it unless it is a link


class _Allowance:
    """Counts the bytes that come out of an archive and of all the archives in it, against the limit on expansion."""

    def __init__(self, stored_bytes: int, options: ReadOptions) -> None:
        self._stored_bytes, self._options, self._used = stored_bytes, options, 0

    def use(self, size: int) -> None:
        self._used += size
        check_expansion(self._stored_bytes, self._used, self._options)


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], allowance: _Allowance) -> None:
        self._stream, self._allowance = stream, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), BUFFER_BYTES))
        self._allowance.use(len(data))
        buffer[: len(data)] = data
        return len(data)


def read(file: InputFile) -> Iterator[ParsedRow]:
    with file.stored.open() as stored:
        allowance = _Allowance(stored.seek(0, io.SEEK_END), file.options)
    yield from _archive_rows(file, allowance, 1)


def _archive_rows(archive: InputFile, allowance: _Allowance, level: int) -> Iterator[ParsedRow]:
    options = archive.options
    for stored_path, opener in _zip_members(archive) if archive.kind == "zip" else _tar_members(archive):
        path = display(_OUTSIDE.sub("", posixpath.normpath(stored_path.replace("\\", "/"))))
        if is_marker(path):
            continue
        kind = format_of(posixpath.basename(path), options.format)
        kind = kind or ("text" if matches_any(options.include, path) else None)
        if kind is None or opener is None:
            archive.remarks.skipped.append(path)
        elif extra := missing_extra(kind):
            archive.remarks.skipped.append(f'{path}, which needs the "{extra}" extra')
        else:
            try:
                member = InputFile(_unpacked(path, opener, options, allowance), kind, options)
                for row in _member_rows(member, allowance, level):
                    yield row._replace(member=path if row.member is None else f"{path}/{row.member}")
                archive.remarks.add(member.remarks, f"{path}/")
            except BadFile as bad:
                if bad.row.reason == "expands_too_much":
                    raise
                yield bad.row._replace(member=path)


def _member_rows(member: InputFile, allowance: _Allowance, level: int) -> Iterator[ParsedRow]:
    if member.kind not in ARCHIVES:
        return rows_of(member)
    if level < _MOST_LEVELS:
        return _archive_rows(member, allowance, level + 1)
    return iter([Reject(WHOLE_FILE, "too_deep", f"it lies inside {level} other archives; unpack the outer ones")])


def _unpacked(path: str, opener: Callable[[], IO[bytes]], options: ReadOptions, allowance: _Allowance) -> Copy:
    """Copy a member out, and decompress it, so that its checksum is checked before it gives any row."""

    def copied(stream: IO[bytes]) -> Copy:
        return Copy(posixpath.basename(path), cast(BinaryIO, io.BufferedReader(_Counted(stream, allowance))))

    with parsing("archive's entry"), opener() as stream:
        stored = copied(stream)
    with decompressed(stored, options) as content:
        return stored if content.seekable() else copied(content)


def _zip_members(file: InputFile) -> Iterator[Member]:
    def open_member(entry: zipfile.ZipInfo) -> IO[bytes]:
        if entry.flag_bits & 1:
            raise encrypted()
        return archive.open(entry)

    with file.seekable() as stream, parsing("archive"):
        if stream.read(2) in (b"PK", b"") and not zipfile.is_zipfile(stream):
            raise incomplete("archive")
        archive = zipfile.ZipFile(stream)
        for entry in archive.infolist():
            if not entry.filename.endswith(("/", "\\")):
                yield entry.filename, None if stat.S_ISLNK(entry.external_attr >> 16) else partial(open_member, entry)


class _StrictEntry(tarfile.TarInfo):
    """`tarfile` takes a cut or damaged header for the archive's end, which would lose the later files silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            if str(error) in ("empty header", "truncated header"):
                raise incomplete("archive") from None
            raise tarfile.ReadError(error) from None


def _tar_members(file: InputFile) -> Iterator[Member]:
    with decompressed(file.stored, file.options) as stream, parsing("archive"):
        try:
            with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictEntry) as archive:
                for entry in archive:
                    if not entry.isdir():
                        yield entry.name, partial(cast(Any, archive.extractfile), entry) if entry.isfile() else None
        except tarfile.ReadError as error:
            raise incomplete("archive") if "unexpected end" in str(error) else error from None
        while stream.read(BUFFER_BYTES):  # the compression's checksum comes last
            pass
