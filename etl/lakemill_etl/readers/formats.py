"""Telling a file's format from its name."""

import re

_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_SUFFIXES = {
    "jsonl": "jsonl ndjson jsonlines jl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet parq pq",
    "text": "txt text md markdown mdx rst adoc",
    "html": "html htm xhtml",
}
_FORMATS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_NEVER_TEXT = re.compile(
    "png|jpe?g|gif|webp|bmp|tiff?|ico|heic|pdf|mp[34]|wav|mov|avi|zip|tar|tgz|7z|rar|docx?|xlsx?|pptx?|woff2?|ttf|pyc"
)


def format_of(name: str, configured: str = "auto") -> str | None:
    """Return the format that a file is read in, or None if it is skipped."""
    _, dot, suffix = _COMPRESSION.sub("", name.lower()).rpartition(".")
    if configured == "auto":
        return _FORMATS.get(suffix) if dot else None
    return None if dot and _NEVER_TEXT.fullmatch(suffix) else configured
