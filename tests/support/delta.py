"""Delta tables for tests: `deltalake` writes them, but for what only Spark can, which is put into the log here."""

import json
import struct
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def append(table, rows, **options):
    write_deltalake(table, pa.Table.from_pylist(rows), mode="append", **options)


def live_rows(table, **options):
    """What deltalake's own engine reads."""
    return pa.table(DeltaTable(table, **options).scan()).to_pylist()


def actions(table, kind):
    commits = sorted(Path(table, "_delta_log").glob("*.json"))
    lines = (json.loads(line) for commit in commits for line in commit.read_text().splitlines())
    return [line[kind] for line in lines if kind in line]


def commit(table, *lines):
    file = Path(table, "_delta_log", f"{DeltaTable(table).version() + 1:020}.json")
    file.write_text("\n".join(map(json.dumps, lines)))


def delete_by_vector(table, add, indexes):
    """Give a file an inline deletion vector: a portable 64-bit Roaring bitmap of one array container, in Z85."""
    bitmap = struct.pack(f"<IIHHI{len(indexes)}H", 12346, 1, 0, len(indexes) - 1, 16, *indexes)
    data = struct.pack("<IQI", 1681511377, 1, 0) + bitmap
    words = (int.from_bytes(data[at : at + 4].ljust(4, b"\0")) for at in range(0, len(data), 4))
    inline = "".join(_Z85[word // 85**power % 85] for word in words for power in (4, 3, 2, 1, 0))
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(data), "cardinality": len(indexes)}
    removal = {key: add[key] for key in ("path", "deletionVector") if add.get(key)} | {"dataChange": True}
    commit(table, {"remove": removal}, {"add": add | {"deletionVector": vector}})


def edit_schema(table, edit):
    """Commit the schema as `edit` leaves its list of fields."""
    metadata = actions(table, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    edit(schema["fields"])
    commit(table, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
