"""Phrases that several messages share."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_files(names: list[str], count: int | None = None) -> str:
    """Word a count of files with the first few names, as in `5 files (a, b, c, ...)`."""
    count = len(names) if count is None else count
    return f"{counted(count, 'file')} ({', '.join(names[:3] + ['...'] * (count > len(names[:3])))})"
