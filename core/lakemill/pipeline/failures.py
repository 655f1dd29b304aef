"""Turning any exception into an error that a user can act on."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import suppress

from lakemill import secrets
from lakemill.errors import Interrupted, LakemillError
from lakemill.storage import Location

# As SQLite, Arrow, the JVM and safetensors pass it on: in words, and not as an OSError.
_FULL_DISK = ("No space left on device", "database or disk is full", "Disk quota exceeded")


def explain(error: BaseException, report: Location | None = None) -> LakemillError:
    """Put an exception in words, without secrets. The traceback of one that nobody foresaw is saved in `report`."""
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Stopped on request. Run again to continue.")
    if isinstance(error, LakemillError) and not any(words in str(error) for words in _FULL_DISK):
        return type(error)(secrets.scrub(str(error)))
    for cause in _causes(error):
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(w in str(cause) for w in _FULL_DISK):
            where = f" (writing {name})" if (name := getattr(cause, "filename", None)) else ""
            return LakemillError(
                f"The disk is full{where}. Free some space (`lakemill gc` may help) and run again: "
                "finished work is kept."
            )
    if isinstance(error, PermissionError):
        return LakemillError(f"Permission denied: {error.filename}. Give this user access to it and run again.")
    details = secrets.scrub("".join(traceback.format_exception(error)))
    if report is not None:
        with suppress(OSError, LakemillError):
            report.write_bytes(details.encode(errors="replace"))
            headline = secrets.scrub(str(error)).strip().partition("\n")[0][:500]
            return LakemillError(f"Unexpected {type(error).__name__}: {headline}\nThe traceback is in {report}.")
    return LakemillError(f"Unexpected error. This may be a bug in lakemill.\n{details}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
