"""Listing a source's files, without opening any."""

import re
from functools import cache
from urllib.parse import quote, unquote

from lakemill.artifacts import Record
from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.home import Home
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import display

_GLOB = re.compile(r"[*?\[]")
# Hidden files, and what Hadoop, Delta, Office, Windows and macOS leave beside data.
_MARKER = re.compile(
    r"(^|/)(\.|~\$|(_temporary|_delta_log|_spark_metadata|__MACOSX)/|_(started|committed)_)"
    r"|(^|/)(_SUCCESS|_metadata|_common_metadata|Thumbs\.db|desktop\.ini)$|(\.crc|_\$folder\$)$"
)


class Listing(Record):
    root: str = ""
    files: dict[str, tuple[int, str]] = {}  # the percent-encoded path below the root, then its size and version
    skipped: list[str] = []
    snapshot_id: int | None = None  # of an Iceberg source, which is listed when it is read


def list_files(home: Home, source: Source) -> Listing:
    root, pattern = _split_glob(home, source.path or "")
    wanted = _matcher(pattern) if pattern else None
    own = tuple(f"{home.root / folder}/" for folder in ("pipelines", "warehouse"))
    if not root.startswith(f"{home.root}/") and root != home.root.uri:
        own = (f"{home.root}/",)
    base, files, skipped = root, {}, []
    try:
        for info in home.locate(root).walk():
            if info.uri == root:
                base = root.rpartition("/")[0]
            path = info.uri[len(base.rstrip("/")) + 1 :]
            if info.uri != root and (info.uri.startswith(own) or _MARKER.search(path)):
                continue
            if (wanted and not wanted.fullmatch(path)) or is_excluded(source, path):
                continue
            if format_of(path.rpartition("/")[2], source.format):
                files[quote(path, errors="surrogateescape")] = (info.size, info.version)
            else:
                skipped.append(display(path))
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it.") from None
    return Listing(root=base, files=files, skipped=skipped)


def is_excluded(source: Source, path: str) -> bool:
    """A glob without a slash applies at any depth."""
    return any(_matcher(glob if "/" in glob.rstrip("/") else f"**/{glob}").fullmatch(path) for glob in source.exclude)


def why_empty(home: Home, source: Source, listing: Listing) -> str:
    key = f"sources[{home.config.sources.index(source)}]"
    if listing.skipped:
        return (
            f"{source.path} has no file of a known format (found: {', '.join(listing.skipped[:5])}). "
            f"If they are text, set {key}.format."
        )
    if home.locate(source.path or "").exists():
        return f"{source.path} holds no files to read. Add some, or correct {key}.path."
    problem = "matches no files" if _split_glob(home, source.path or "")[1] else "does not exist"
    return f"{source.path} {problem}. Correct {key}.path."


def decoded(encoded_path: str) -> str:
    return unquote(encoded_path, errors="surrogateescape")


def _split_glob(home: Home, path: str) -> tuple[str, str]:
    """The folder to walk and the pattern below it. A name that exists is no pattern, whatever it holds."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _GLOB.search(part) and not home.locate("/".join(parts[: index + 1])).exists():
            return "/".join(parts[:index]) or "/", "/".join(parts[index:])
    return path, ""


@cache
def _matcher(glob: str) -> re.Pattern[str]:
    """Matches the paths that a glob names, and all that is in the folders that it names."""

    def translate(token: re.Match[str]) -> str:
        if inside := token[1]:
            negated = inside.startswith("!")
            ranges = re.findall(r"(.)(?:-(.))?", inside[negated:])
            members = "".join(f"{re.escape(min(a, b or a))}-{re.escape(max(a, b or a))}" for a, b in ranges)
            return f"[{'^/' * negated}{members}]"
        return {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}.get(token[0]) or re.escape(token[0])

    return re.compile(
        re.sub(r"\*\*/?|\[(!?[^\]!][^\]]*)\]|.", translate, glob.rstrip("/"), flags=re.S) + "(?:/.*)?", re.S
    )
