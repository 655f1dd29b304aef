"""A Delta table in MinIO."""

from deltalake import DeltaTable

from lakemill.config.operations import S3
from lakemill.storage import locate
from support import stores
from support.delta import actions, append, delete_by_vector, live_rows
from support.etl import Pipeline, documents
from support.processes import lakemill
from support.sparkless import sparkless


def test_a_table_inside_a_lake_on_s3_gives_its_live_rows_and_the_summary_names_the_rest(tmp_path):
    table = tmp_path / "written"
    rows = [row | {"site": f"a b/{number % 2}"} for number, row in enumerate(documents(10))]
    append(table, rows, partition_by=["site"], configuration={"delta.enableDeletionVectors": "true"})
    DeltaTable(table).delete("id = 'd0'")
    delete_by_vector(table, actions(table, "add")[-1], [1])
    with stores.minio(tmp_path) as endpoint:
        lake = locate(stores.new_bucket(endpoint), S3(endpoint_url=endpoint)) / "our lake"
        for file in filter(lambda each: each.is_file(), table.rglob("*")):
            (lake / "posts" / str(file.relative_to(table))).write_bytes(file.read_bytes())
        (lake / "logo.png").write_bytes(b"")
        (lake / "note.txt").write_bytes(b"A note")
        source = {"name": "docs", "path": lake.uri, "metadata": ["site"]}
        pipeline = Pipeline(tmp_path, sources=[source], s3={"endpoint_url": endpoint})
        with sparkless():
            pipeline.ingest()
        (lake / "note.txt").delete()
        summary = lakemill("run", "--until", "ingest_lake", "-c", pipeline.save()).stdout
    found = {(row["key"], row["metadata"]["site"]) for row in pipeline.rows("raw")}
    assert found == {(row["id"], row["site"]) for row in live_rows(table)} | {("note.txt", None)} and len(found) == 9
    assert "1 file (logo.png)" in summary and "1 file (note.txt), with 1 row still in training" in summary
