"""Listing a source's files, without opening any."""

import re
from functools import cache
from urllib.parse import quote, unquote

from wcmatch import fnmatch

from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home
from lakemill_etl.readers.formats import format_of
from lakemill_etl.readers.rows import display

_GLOB = re.compile(r"[*?\[]")
_GLOB_TOKEN = re.compile(r"\*\*/?|\[(?P<negated>!?)(?P<members>[^\]!][^\]]*)\]|.", re.S)
# Each wildcard as an extended shell pattern, in which `*` crosses slashes. wcmatch's own `glob` would choose other
# files than users' configs do: for `**.jsonl`, `[^a]`, `[z-a]`, a backslash, and S3 keys that hold `//`.
_WILDCARDS = {"**/": "?(*/)", "**": "*", "*": "*([!/])", "?": "[!/]"}
# Hidden files, and what Hadoop, Delta, Office, Windows and macOS leave beside data.
_MARKER = re.compile(
    r"(^|/)(\.|~\$|(_temporary|_delta_log|_spark_metadata|__MACOSX)/|_(started|committed)_)"
    r"|(^|/)(_SUCCESS|_metadata|_common_metadata|Thumbs\.db|desktop\.ini)$|(\.crc|_\$folder\$)$"
)


class Listing(Record):
    """A source's files as `prepare` found them."""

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
            if (wanted and not wanted.match(path)) or is_excluded(source, path):
                continue
            if format_of(path.rpartition("/")[2], source.format):
                files[quote(path, errors="surrogateescape")] = (info.size, info.version)
            else:
                skipped.append(display(path))
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it.") from None
    return Listing(root=base, files=files, skipped=skipped)


def is_excluded(source: Source, path: str) -> bool:
    """Whether one of the source's `exclude` globs names a path. A glob without a slash applies at any depth."""
    return any(_matcher(glob if "/" in glob.rstrip("/") else f"**/{glob}").match(path) for glob in source.exclude)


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
    """Split a path into the folder to walk and the glob below it. A name that exists is never a glob."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _GLOB.search(part) and not home.locate("/".join(parts[: index + 1])).exists():
            return "/".join(parts[:index]) or "/", "/".join(parts[index:])
    return path, ""


@cache
def _matcher(glob: str) -> fnmatch.WcMatcher[str]:
    """Match the paths that a glob names, and all that is in the folders that it names."""
    pattern = _GLOB_TOKEN.sub(_as_shell_pattern, glob.rstrip("/"))
    return fnmatch.compile([pattern, f"{pattern}/*"], flags=fnmatch.EXTMATCH | fnmatch.DOTMATCH | fnmatch.FORCEUNIX)


def _as_shell_pattern(token: re.Match[str]) -> str:
    if not token["members"]:
        return _WILDCARDS.get(token[0]) or fnmatch.escape(token[0])
    ranges = (sorted((first, last or first)) for first, last in re.findall(r"(.)(?:-(.))?", token["members"]))
    members = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges)
    return f"[!/{members}]" if token["negated"] else f"[{members}]"
