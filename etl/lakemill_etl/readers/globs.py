"""Matching paths against the globs of a source's `path`, `include` and `exclude`."""

import re
from collections.abc import Iterable
from functools import cache

from wcmatch import fnmatch

_GLOB_TOKEN = re.compile(r"\*\*/?|\[(?P<negated>!?)(?P<members>[^\]!][^\]]*)\]|.", re.S)
# Each wildcard as an extended shell pattern, in which `*` crosses slashes. wcmatch's own `glob` would choose other
# files than users' configs do: for `**.jsonl`, `[^a]`, `[z-a]`, a backslash, and S3 keys that hold `//`.
_WILDCARDS = {"**/": "?(*/)", "**": "*", "*": "*([!/])", "?": "[!/]"}


def matches_any(globs: Iterable[str], path: str) -> bool:
    """Whether one of the globs names a path, or a folder above it. A glob without a slash applies at any depth."""
    return any(matcher(glob if "/" in glob.rstrip("/") else f"**/{glob}").match(path) for glob in globs)


@cache
def matcher(glob: str) -> fnmatch.WcMatcher[str]:
    """Match the paths that a glob names, and all that is in the folders that it names."""
    pattern = _GLOB_TOKEN.sub(_as_shell_pattern, glob.rstrip("/"))
    return fnmatch.compile([pattern, f"{pattern}/*"], flags=fnmatch.EXTMATCH | fnmatch.DOTMATCH | fnmatch.FORCEUNIX)


def _as_shell_pattern(token: re.Match[str]) -> str:
    if not token["members"]:
        return _WILDCARDS.get(token[0]) or fnmatch.escape(token[0])
    ranges = (sorted((first, last or first)) for first, last in re.findall(r"(.)(?:-(.))?", token["members"]))
    members = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges)
    return f"[!/{members}]" if token["negated"] else f"[{members}]"
