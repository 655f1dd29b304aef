"""A 1% change to a Delta table: the target is that the next run reads at most the files that changed."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from _prose import json_rows
from deltalake import DeltaTable, write_deltalake

import lakemill

FILES = 100
ROWS_A_FILE = int(sys.argv[1]) if sys.argv[1:] else 1000
WORDS = 300


def main(folder: Path) -> None:
    table, rows = folder / "table", FILES * ROWS_A_FILE
    texts = [json.loads(row)["text"] for row in json_rows(rows, WORDS, 0)]
    days = [number // ROWS_A_FILE for number in range(rows)]
    write_deltalake(table, pa.table({"id": range(rows), "text": texts, "day": days}), partition_by=["day"])
    (folder / "lakemill.yaml").write_text(json.dumps({"name": "bench", "sources": [{"name": "a", "path": "table"}]}))
    config, known = lakemill.load_config(folder / "lakemill.yaml"), set()

    def run(title: str) -> None:
        nonlocal known
        live, start = set(DeltaTable(table).file_uris()), time.perf_counter()
        outputs = lakemill.run(config, until="ingest_lake").stages["ingest_lake"].outputs
        seconds = time.perf_counter() - start
        print(f"| {title} | {len(live - known)} | {outputs['files']} | {outputs['read']:,} | {seconds:.1f} |")
        assert outputs["files"] <= len(live - known), "it read more files than changed"
        known = live

    print("| Since the last run | Files that changed | Files read | Rows read | Seconds |\n|---|---|---|---|---|")
    run("The whole table is new")
    DeltaTable(table).update({"text": "text || ' Edited.'"}, predicate="day = 7")
    run("1% of the rows updated, in one file")
    DeltaTable(table).delete("day >= 90 AND id % 10 = 0")
    run("1% deleted, from ten files")
    more = {"id": range(rows, rows + ROWS_A_FILE), "text": [f"New. {text}" for text in texts[:ROWS_A_FILE]]}
    write_deltalake(table, pa.table(more | {"day": [0] * ROWS_A_FILE}), mode="append")
    run("1% appended")
    DeltaTable(table).optimize.compact()
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    run("Compaction and vacuum")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(os.path.realpath(scratch)))
