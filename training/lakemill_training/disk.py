"""Writing large files, with a plain error when the disk refuses."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lakemill.errors import LakemillError
from lakemill.storage import Location


def save_tensors(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Write a safetensors file, with the permissions and the errors of any other file."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(arrays, path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = int(match[1]) if (match := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(code, os.strerror(code) if match else str(error)) from error
    path.chmod(mode)  # safetensors makes its files private, and a server may run as another user


@contextmanager
def writing_to(place: Location, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "The disk is full: free some space" if full else "Make sure that it can be written"
        raise LakemillError(
            f"Cannot write {what} {place}: {error.strerror}. {remedy}, then run again. Earlier checkpoints are intact."
        ) from None
