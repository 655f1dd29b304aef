"""The formats that can be read, and telling a file's format from its name."""

import re
from dataclasses import dataclass
from functools import lru_cache

from lakemill import extras


@dataclass(frozen=True)
class Format:
    reader: str  # a module of this package, and its function from an `InputFile` to rows
    suffixes: str
    isolated: bool = False  # its parser may hang or crash, so it runs in a process of its own
    extra: str | None = None  # the extra that installs its parser


FORMATS = {
    "jsonl": Format("json_rows:read", "jsonl ndjson jsonlines jl"),
    "json": Format("json_rows:read", "json"),
    "csv": Format("csv_rows:read", "csv"),
    "tsv": Format("csv_rows:read", "tsv tab"),
    "parquet": Format("columnar_rows:read_parquet", "parquet parq pq"),
    "text": Format("text_rows:read_whole", "txt text md markdown mdx rst adoc"),
    "lines": Format("text_rows:read_lines", ""),
    "html": Format("html_rows:read", "html htm xhtml"),
    "warc": Format("warc_rows:read", "warc", isolated=True),
    "wet": Format("warc_rows:read", "wet", isolated=True),
    "avro": Format("avro_rows:read", "avro", isolated=True),
    "orc": Format("columnar_rows:read_orc", "orc", isolated=True),
    "ipynb": Format("notebook_rows:read", "ipynb"),
    "pdf": Format("pdf_rows:read", "pdf", isolated=True, extra="documents"),
    "docx": Format("word_rows:read", "docx", isolated=True, extra="documents"),
    "pptx": Format("slide_rows:read", "pptx", isolated=True, extra="documents"),
    "excel": Format("excel_rows:read", "xlsx xlsm xlsb xls ods", isolated=True, extra="documents"),
    "zip": Format("archives:read", "zip"),
    "tar": Format("archives:read", "tar tgz tbz2 txz"),
}
ARCHIVES = ("zip", "tar")

_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_NEVER_TEXT = re.compile(
    "png|jpe?g|gif|webp|bmp|tiff?|ico|heic|pdf|mp[34]|wav|mov|avi|7z|rar|docx?|xlsx?|pptx?|woff2?|ttf|pyc"
)
# Hidden files, and what Hadoop, Delta, Office, Windows and macOS leave beside data.
_MARKER = re.compile(
    r"(^|/)(\.|~\$|(_temporary|_delta_log|_spark_metadata|__MACOSX)/|_(started|committed)_)"
    r"|(^|/)(_SUCCESS|_metadata|_common_metadata|Thumbs\.db|desktop\.ini)$|(\.crc|_\$folder\$)$"
)


def format_of(name: str, configured: str = "auto") -> str | None:
    """Return the format that a file is read in, or None if it is skipped. In an archive, `configured` is its files'."""
    _, dot, suffix = _COMPRESSION.sub("", name.lower()).rpartition(".")
    named = _format_with(suffix) if dot else None
    if configured in ("auto", named) or named in ARCHIVES:
        return named
    return None if dot and _NEVER_TEXT.fullmatch(suffix) else configured


@lru_cache(maxsize=1024)
def _format_with(suffix: str) -> str | None:
    return next((name for name, each in FORMATS.items() if suffix in each.suffixes.split()), None)


def missing_extra(kind: str) -> str | None:
    """Name the extra that a format needs, if it is not installed."""
    extra = FORMATS[kind].extra
    return extra if extra and extras.missing(extra) else None


def is_marker(path: str) -> bool:
    """Whether a path is of a file that is no data, and is ignored without a word."""
    return bool(_MARKER.search(path))
