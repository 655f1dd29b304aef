"""Listing a source's files and tables. No data file is opened."""

import re
from collections.abc import Iterable
from functools import cache
from urllib.parse import quote, unquote

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.storage import FileInfo
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill.wording import some_files
from lakemill_etl.ingestion import table_folders
from lakemill_etl.ingestion.dataset_cards import describing_files
from lakemill_etl.ingestion.delta_tables import DeltaSnapshot
from lakemill_etl.ingestion.table_folders import TableFormat, folders_above
from lakemill_etl.readers.formats import format_of, is_marker, missing_extra
from lakemill_etl.readers.globs import matcher, matches_any
from lakemill_etl.readers.rows import display

_GLOB = re.compile(r"[*?\[]")
_OF_A_DELTA_TABLE = re.compile(r"\.(parquet|bin)$|(^|/)(_[^/=]*|metadata)/")
_COLUMNAR = (".parquet", ".orc", ".avro")


class Listing(Record):
    """A source's files as `prepare` found them."""

    root: str = ""
    pattern: str = ""  # the glob below the root
    files: dict[str, tuple[int, str]] = {}  # the percent-encoded path below the root, then its size and version
    skipped: list[str] = []
    needing: dict[str, list[str]] = {}  # the files that wait for an extra to be installed, by that extra
    tables: dict[str, int | None] = {}  # each Delta table's percent-encoded URI and version; None if none is wanted
    snapshot_id: int | None = None  # of an Iceberg source, which is listed when it is read

    @property
    def is_empty(self) -> bool:
        return not self.files and not self.snapshot_id and all(version is None for version in self.tables.values())

    @property
    def not_read(self) -> list[str]:
        return self.skipped + [name for names in self.needing.values() for name in names]

    def prefix_of(self, table: str) -> str:
        """Return what the names of a table's files begin with: nothing if the root is the table, or is in it."""
        return f"{table}/".removeprefix(self.root.rstrip("/") + "/") if len(table) > len(self.root) else ""

    def names(self, source: Source, path: str) -> bool:
        """Whether the source's glob names a path below the root, and its `exclude` does not."""
        return (not self.pattern or matcher(self.pattern).match(path)) and not is_excluded(source, path)


def list_files(home: Home, source: Source) -> Listing:
    root, pattern = _split_glob(home, source.path or "")
    found, place = _walk(home, root), Listing(root=root, pattern=pattern)
    if is_one_file := not pattern and any(info.uri == root for info in found):
        folder, _, name = root.rpartition("/")
        place = Listing(root=folder, pattern=re.sub(r"[*?\[]", r"[\g<0>]", name) if len(found) == 1 else "")
    below = len(place.root.rstrip("/")) + 1
    chosen = {
        path: info
        for info in found
        if (not is_marker(path := info.uri[below:]) or is_one_file) and place.names(source, path)
    }
    tables = table_folders.table_folders(info.uri for info in found)
    if root not in tables and ("=" in root or not chosen or any(path.endswith(_COLUMNAR) for path in chosen)):
        tables |= table_folders.tables_above(home.locate(root))
    versions, unwanted = {}, set()
    for table, paths in _by_table(tables, chosen).items():
        if tables[table] == TableFormat.delta:
            versions[encoded(table)] = _version(home, source, place, table, paths)
            for path in paths:
                del chosen[path]
            unwanted |= {path for path in paths if not _OF_A_DELTA_TABLE.search(path[len(place.prefix_of(table)) :])}
        elif tables[table] == TableFormat.sink and paths:
            committed = table_folders.committed_files(home.locate(table))
            unwanted |= {path for path in paths if path.rpartition("/")[2] not in committed}
        elif paths:
            raise table_folders.refusal(table, tables[table], _key(home, source))
    if not is_one_file:
        cards = describing_files(home.locate(root), chosen)
        unwanted |= {path for path in cards if not matches_any(source.include, path)}
    return _sorted_out(source, place.model_copy(update={"tables": versions}), chosen, unwanted)


def format_in(source: Source, path: str) -> str | None:
    """Return the format in which a source reads the file at this path below its folder, or None if it skips it."""
    name = path.rpartition("/")[2]
    return format_of(name, source.format) or (format_of(name, "text") if matches_any(source.include, path) else None)


def is_excluded(source: Source, path: str) -> bool:
    return matches_any(source.exclude, path)


def why_empty(home: Home, source: Source, listing: Listing) -> str:
    key = _key(home, source)
    if listing.needing:
        return f"{source.path} holds nothing else that can be read. {needed_extras(source, listing)[0]}"
    if listing.skipped:
        return (
            f"{source.path} has no file of a known format (found: {', '.join(listing.skipped[:5])}). "
            f"If they are text, set {key}.format or {key}.include."
        )
    if home.locate(source.path or "").exists():
        return f"{source.path} holds no files to read. Add some, or correct {key}.path."
    problem = "matches no files" if _split_glob(home, source.path or "")[1] else "does not exist"
    return f"{source.path} {problem}. Correct {key}.path."


def needed_extras(source: Source, listing: Listing) -> list[str]:
    return [
        f'Source "{source.name}" skips {some_files(names)} until the "{extra}" extra is installed. '
        f'In the lakemill checkout, run: pip install ".[{extra}]"'
        for extra, names in listing.needing.items()
    ]


def encoded(path: str) -> str:
    return quote(path, errors="surrogateescape")


def decoded(encoded_path: str) -> str:
    return unquote(encoded_path, errors="surrogateescape")


def _walk(home: Home, root: str) -> list[FileInfo]:
    """List what is at or below `root`, but for the home's own files."""
    own = tuple(f"{home.root / folder}/" for folder in ("pipelines", "warehouse"))
    if not root.startswith(f"{home.root}/") and root != home.root.uri:
        own = (f"{home.root}/",)
    try:
        return [info for info in home.locate(root).walk() if info.uri == root or not info.uri.startswith(own)]
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it.") from None


def _by_table(tables: Iterable[str], files: dict[str, FileInfo]) -> dict[str, list[str]]:
    """Give each table the paths of the files that lie in it, and in no table further down."""
    held: dict[str, list[str]] = {table: [] for table in tables}
    for path, info in files.items() if held else ():
        if table := next((folder for folder in folders_above(info.uri) if folder in held), None):
            held[table].append(path)
    return held


def _version(home: Home, source: Source, place: Listing, table: str, paths: list[str]) -> int | None:
    """Pin a Delta table, unless the source wants none of it. One with no files of its own may be empty, or a clone."""
    any_file = place.prefix_of(table) + "part-0.parquet"
    wanted = len(table) >= len(place.root) and not is_marker(any_file) and place.names(source, any_file)
    return DeltaSnapshot(home.locate(table)).version if wanted or any(p.endswith(".parquet") for p in paths) else None


def _sorted_out(source: Source, place: Listing, chosen: dict[str, FileInfo], unwanted: set[str]) -> Listing:
    files, skipped = {}, [display(path) for path in sorted(unwanted)]
    needing: dict[str, list[str]] = {}
    lacks = cache(missing_extra)
    for path, info in chosen.items():
        if path in unwanted:
            continue
        if (kind := format_in(source, path)) is None:
            skipped.append(display(path))
        elif extra := lacks(kind):
            needing.setdefault(extra, []).append(display(path))
        else:
            files[encoded(path)] = (info.size, info.version)
    return place.model_copy(update={"files": files, "skipped": skipped, "needing": needing})


def _key(home: Home, source: Source) -> str:
    sources = home.config.sources  # reference text and examples are listed too, as sources that are not among them
    other = "curate.quality" if source.name == "examples" else "evaluate.reference"
    return f"sources[{sources.index(source)}]" if source in sources else other


def _split_glob(home: Home, path: str) -> tuple[str, str]:
    """Split a path into the folder to walk and the glob below it. A name that exists is never a glob."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _GLOB.search(part) and not home.locate("/".join(parts[: index + 1])).exists():
            return "/".join(parts[:index]) or "/", "/".join(parts[index:])
    return path, ""
