"""The loss of every training sample: FIRST-LAST.npy files of float32, [steps, global_batch], in nats a token."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lakemill.storage import Location
from lakemill.storage.problems import copy_file
from lakemill.storage.records import DamagedFile

_NAME = re.compile(r"(\d+)-(\d+)\.npy")


@dataclass(frozen=True)
class SampleLosses:
    folder: Location

    def add(self, last_step: int, rows: Sequence[np.ndarray]) -> None:
        np.save(buffer := io.BytesIO(), np.array(rows, "<f4"))
        (self.folder / f"{last_step - len(rows) + 1:09d}-{last_step:09d}.npy").write_bytes(buffer.getvalue())

    def forget_after(self, step: int) -> None:
        for _, last, file in self._segments():
            if last > step:
                file.delete()

    def copy_to(self, folder: Location, *, until: int) -> None:
        """Replace the losses in `folder` with these, up to the step of a checkpoint, where a file always ends."""
        SampleLosses(folder).forget_after(0)
        for _, last, file in self._segments():
            if last <= until:
                copy_file(file, folder / file.name)

    def of(self, step: int) -> np.ndarray | None:
        for first, last, file in self._segments():
            if first <= step <= last:
                try:
                    return np.load(io.BytesIO(file.read_bytes()))[step - first]
                except (ValueError, EOFError):
                    raise DamagedFile.at(file) from None
        return None

    def _segments(self) -> Iterator[tuple[int, int, Location]]:
        for file in self.folder.children():
            if match := _NAME.fullmatch(file.name):
                yield int(match[1]), int(match[2]), file
