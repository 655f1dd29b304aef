"""Phrases that several messages share."""


def some_files(names: list[str], count: int | None = None) -> str:
    """Word a count of files with the first few names, as in `5 files (a, b, c, ...)`."""
    count = len(names) if count is None else count
    return f"{count:,} file{'s' * (count != 1)} ({', '.join(names[:3] + ['...'] * (count > len(names[:3])))})"
