"""Arrow's own threads must never hold a Python file.

Such a thread takes the GIL to let go of what it has read. If the interpreter has begun to exit by then, the process
aborts with "terminate called without an active exception", after all its work is done. That takes a rare delay, so the
test looks for the cause.
"""

import builtins
import inspect
import io

import pyarrow as pa
import pyarrow.parquet as pq

import lakemill
from support.pipelines import paragraphs, write_pipeline


def test_parquet_files_are_never_read_in_the_background(tmp_path, monkeypatch):
    config = write_pipeline(tmp_path, 100, curate={"decontaminate": ["quiz.parquet"]}, train={"steps": 1})
    pq.write_table(pa.table({"question": paragraphs()[:2]}), tmp_path / "quiz.parquet")
    reads, real_open = set(), open

    class Watched(io.BufferedReader):
        def read(self, *size):
            in_background = inspect.currentframe().f_back is None  # no Python code is waiting for this read
            reads.add((self.name.rpartition("/")[2], in_background))
            return super().read(*size)

    def watching(file, mode="r", *more, **options):
        watched = mode == "rb" and str(file).endswith(".parquet")
        return Watched(io.FileIO(str(file))) if watched else real_open(file, mode, *more, **options)

    monkeypatch.setattr(builtins, "open", watching)
    lakemill.run(config, until="evaluate")
    assert {name for name, _ in reads} >= {"quiz.parquet", "docs-train.parquet", "docs-validation.parquet"}
    assert [name for name, in_background in reads if in_background] == []
