"""Comparing a source's listing with its ledger, to find what must be read."""

from dataclasses import dataclass, field, replace

from lakemill import extras
from lakemill.config.sources import Source
from lakemill.storage.home import Home
from lakemill_etl.ingestion.delta_compaction import partition_of, stand_ins, with_stand_ins
from lakemill_etl.ingestion.delta_tables import DeltaSnapshot
from lakemill_etl.ingestion.iceberg_source import table_pieces
from lakemill_etl.ingestion.ledger import Compacted, Ledger, Versions
from lakemill_etl.ingestion.listing import Listing, decoded, format_in, is_excluded
from lakemill_etl.ingestion.pieces import LakeFile, cut, cut_table_file
from lakemill_etl.ingestion.tasks import FilePiece
from lakemill_etl.readers.folder_columns import with_folder_columns
from lakemill_etl.readers.formats import ARCHIVES, format_of
from lakemill_etl.readers.rows import ReadOptions, display


@dataclass
class Changes:
    versions: Versions = field(default_factory=dict)  # of every input that the source has now
    pieces: list[FilePiece] = field(default_factory=list)  # of those that are new or changed
    table_of: dict[str, DeltaSnapshot] = field(default_factory=dict)  # for each live file of a Delta table
    tables: dict[str, int] = field(default_factory=dict)  # this and the next are for the ledger
    compacted: dict[str, Compacted] = field(default_factory=dict)


def settings_mark(options: ReadOptions) -> str:
    """Return what the version of every input ends with, while it has been read with these options."""
    return options.content_id[:12]


def find_changes(home: Home, source: Source, listing: Listing, before: Ledger) -> Changes:
    options = ReadOptions.of(source, home.config.ingest)
    mark, read = settings_mark(options), {name: item.version for name, item in before.inputs.items()}
    if source.iceberg:
        found = table_pieces(home, source, listing.snapshot_id)
        versions = {name: f"{version} {mark}" for name, (version, _) in found.items()}
        return Changes(versions, [piece for name, (_, piece) in found.items() if read.get(name) != versions[name]])
    changes = _in_tables(home, source, listing, before, options) if listing.tables else Changes()
    root, files, lacks_documents = home.locate(listing.root), [], bool(extras.missing("documents"))
    for encoded, (size, version) in listing.files.items():
        name = display(path := decoded(encoded))
        is_partly_read = lacks_documents and format_in(source, path) in ARCHIVES  # so again once that is installed
        changes.versions[name] = f"{version}{' -documents' * is_partly_read} {mark}"
        if read.get(name) != changes.versions[name]:
            files.append(LakeFile(name, root / path, size, _for_file(source, options, root.uri, path)))
    changes.pieces += cut(home.config.spark, files)
    return changes


def _in_tables(home: Home, source: Source, listing: Listing, before: Ledger, options: ReadOptions) -> Changes:
    changes, live, uris, rearranged = Changes(), {}, {}, set()
    read = {name: item.version for name, item in before.inputs.items() if not is_excluded(source, name)}
    mark, is_intact = settings_mark(options), all(read.values())  # `repair` takes the version of what it has lost
    for encoded, version in listing.tables.items():
        if version is None:
            continue
        table = DeltaSnapshot(home.locate(decoded(encoded)), version)
        prefix, folder = listing.prefix_of(table.folder.uri), display(table.folder.uri)
        earlier, changes.tables[folder] = before.tables.get(folder), version
        is_rearranged = is_intact and earlier not in (None, version) and table.has_same_rows_as(earlier or 0)
        for uri, file_version in table.versions(options).items():
            if (path := _path(listing.root, table.folder.uri, prefix, uri)) and listing.names(source, path):
                name = display(path)
                live[name], uris[name], changes.table_of[name] = f"{file_version} {mark}", uri, table
                rearranged |= {partition_of(file_version)} if is_rearranged else set()
    changes.compacted = stand_ins(before.compacted, read, live, rearranged)
    changes.versions = with_stand_ins(live, changes.compacted)
    for name, input_version in changes.versions.items():
        if read.get(name) != input_version:
            changes.pieces += cut_table_file(name, changes.table_of[name].file(uris[name]), options)
    return changes


def _path(root: str, table: str, prefix: str, uri: str) -> str | None:
    """Return the path of a table's file below the source's root, or None if the root is another part of the table."""
    inside = max(root, table, key=len).rstrip("/") + "/"
    if uri.startswith(inside):
        return prefix + uri.removeprefix(inside)
    # A shallow clone's files lie in the table that it was made from.
    return None if len(root) > len(table) else prefix + uri.removeprefix("s3://").lstrip("/")


def _for_file(source: Source, options: ReadOptions, root: str, path: str) -> ReadOptions:
    """Add what a file's path says: the columns of folders such as `year=2024`, and whether `include` names it."""
    if source.include and format_in(source, path) != format_of(path.rpartition("/")[2], source.format):
        options = replace(options, format="text")
    return with_folder_columns(options, f"{root}/{path}")
