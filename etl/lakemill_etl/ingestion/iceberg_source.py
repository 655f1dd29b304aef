"""Someone else's Iceberg table as a source. Each of its data files is an input, as a file in a lake is."""

from collections.abc import Generator
from functools import partial

from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io import FileIO
from pyiceberg.table import FileScanTask, Table
from pyiceberg.table.metadata import TableMetadata

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill_etl.ingestion.tasks import FilePiece
from lakemill_etl.readers.arrow_rows import columns_to_read, from_batches
from lakemill_etl.readers.rows import ParsedRow, ReadOptions
from lakemill_etl.tables.catalog import catalog_errors, connect, describe


def load_table(home: Home, source: Source) -> Table:
    assert source.iceberg
    settings = source.iceberg.catalog or home.config.catalog
    catalog = connect(home, settings, source.iceberg.catalog_name)
    with catalog_errors(home, settings):
        try:
            table = catalog.load_table(source.iceberg.table)
        except (NoSuchTableError, NoSuchNamespaceError):
            raise UsageError(
                f"There is no table {source.iceberg.table} in {describe(home, settings)}. "
                f"Check table, catalog and catalog_name under sources[{home.config.sources.index(source)}].iceberg."
            ) from None
    if not table.location().startswith(("/", "file:", "s3:", "s3a:", "s3n:")):
        raise UsageError(f"{source.iceberg.table} is stored at {table.location()}. Only local disks and S3 are read.")
    return table


def table_pieces(home: Home, source: Source, snapshot_id: int | None) -> dict[str, tuple[str, FilePiece]]:
    """Map the name of each data file in a snapshot to its version, and to the piece that reads its rows."""
    table, options = load_table(home, source), ReadOptions.of(source, home.config.ingest)
    try:
        tasks = table.scan(snapshot_id=snapshot_id).plan_files() if snapshot_id else []
    except (ValueError, NotImplementedError) as error:
        raise UsageError(
            f"Cannot read {'.'.join(table.name())}: {error}. If it has equality deletes, compact it; then run again."
        ) from None
    metadata = table.metadata.model_copy(update={"snapshots": [], "snapshot_log": [], "metadata_log": []})
    columns = [(name, table.schema().find_field(name).field_id) for name in _columns(table.metadata, options)]
    pieces = {}
    for task in tasks:
        name = task.file.file_path.removeprefix(f"{table.location()}/")
        version = digest([columns, sorted(file.file_path for file in task.delete_files)])
        rows = partial(_rows, metadata, table.io, task, options)
        pieces[name] = version, FilePiece(name, task.file.file_size_in_bytes, rows)
    return dict(sorted(pieces.items()))


def _columns(metadata: TableMetadata, options: ReadOptions) -> list[str]:
    return sorted({path[0] for path in columns_to_read(metadata.schema().as_arrow(), options)})


def _rows(
    metadata: TableMetadata, io: FileIO, task: FileScanTask, options: ReadOptions
) -> Generator[ParsedRow, None, None]:
    from pyiceberg.io.pyarrow import ArrowScan  # it applies delete files, and follows renamed columns

    columns = _columns(metadata, options) or [metadata.schema().fields[0].name]  # without one, it gives no rows
    scan = ArrowScan(metadata, io, metadata.schema().select(*columns), AlwaysTrue())
    yield from from_batches(scan.to_record_batches([task]), metadata.schema().as_arrow(), options)
