"""Searching a home for a text, with none of lakemill's code."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer


def files_holding(home, text):
    """Every file is read as bytes; Parquet and gzip are decoded too, and token files with every tokenizer."""
    files = [path for path in Path(home).rglob("*") if path.is_file()]
    models = {path.read_text() for path in files if path.name == "tokenizer.json"}
    tokenizers = [Tokenizer.from_str(model) for model in models]

    def readings(path):
        raw = path.read_bytes()
        yield raw.decode(errors="replace")
        if raw.startswith(b"PAR1"):
            yield repr(pq.read_table(pa.BufferReader(raw)).to_pylist())
        elif path.suffix == ".gz":
            yield gzip.decompress(raw).decode()
        elif path.suffix == ".bin":
            yield from (each.decode(np.frombuffer(raw, np.uint16).tolist()) for each in tokenizers)

    return sorted(str(path.relative_to(home)) for path in files if any(text in each for each in readings(path)))
