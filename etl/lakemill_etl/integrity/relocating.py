"""Pointing the tables of a moved or copied home to their new place. Every snapshot keeps its id."""

from typing import Any

from pyiceberg.avro.file import AvroFile, AvroOutputFile
from pyiceberg.typedef import Record

from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill.storage.relocation import Relocation
from lakemill.storage.wholeness import is_whole, is_whole_database
from lakemill_etl.integrity.registration import catalog_file, newest_metadata, refuse_anothers, register, root_of
from lakemill_etl.tables.fileio import StorageFileIO, from_iceberg, to_iceberg
from lakemill_etl.tables.folders import table_folder
from lakemill_etl.tables.schemas import SCHEMAS
from lakemill_etl.tables.store import Tables

_MANIFEST_PATH, _MANIFEST_LENGTH = 0, 1  # their places in a row of a manifest list


def former_roots(home: Home) -> set[str]:
    """Say how the tables spell the home that they were made in."""
    found = (newest_metadata(table_folder(home, name)) for name in SCHEMAS)
    return {root_of(each[1].properties) for each in found if each}


def relocate(home: Home, relocation: Relocation) -> None:
    file = catalog_file(home)
    # A catalog that is damaged is left to the checks that follow.
    tables = None if file and file.exists() and not is_whole_database(file, every_page=True) else Tables(home)
    if tables and not file:
        for name in SCHEMAS:
            refuse_anothers(tables, name, relocation.roots)
    for name in SCHEMAS:
        folder = table_folder(home, name)
        files = [(folder.at(info.uri), info.size) for info in folder.walk()]
        avro = [each for each, size in files if each.name.endswith(".avro") and is_whole(each, size)]
        for each in sorted(avro, key=lambda each: each.name.startswith("snap-")):  # a list holds its manifests' sizes
            _rewrite_avro(home, each, relocation)
        for each, _ in files:
            if each.name.endswith((".json", ".json.gz")):
                relocation.rewrite(each)
        if tables and (newest := newest_metadata(folder)):
            register(tables, name, newest[0])


def _rewrite_avro(home: Home, file: Location, relocation: Relocation) -> None:
    s3 = home.config.s3
    io = StorageFileIO(
        {key: value for key, value in {"s3.endpoint": s3.endpoint_url, "s3.region": s3.region}.items() if value}
    )

    def moved(value: Any) -> Any:
        if isinstance(value, Record):
            return Record(*(moved(value[index]) for index in range(len(value))))
        return to_iceberg(relocation.path(from_iceberg(value))) if isinstance(value, str) and "/" in value else value

    with AvroFile[Record](io.new_input(file.uri)) as reader:
        schema, header, rows = reader.schema, dict(reader.header.meta), [moved(row) for row in reader]
    is_list = file.name.startswith("snap-")
    for row in rows if is_list else ():
        for info in home.locate(from_iceberg(row[_MANIFEST_PATH])).walk():
            row[_MANIFEST_LENGTH] = info.size
    schema_name = "manifest_file" if is_list else "manifest_entry"
    with AvroOutputFile[Record](io.new_output(file.uri), schema, schema_name, metadata=header) as writer:
        writer.write_block(rows)
