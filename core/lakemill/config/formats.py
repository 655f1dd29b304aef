"""The names of the file formats that a setting may ask for."""

from typing import Literal

Format = Literal[
    "auto", "jsonl", "json", "csv", "tsv", "parquet", "text", "lines", "html",
    "warc", "wet", "pdf", "docx", "pptx", "ipynb", "excel", "avro", "orc",
]  # fmt: skip
