"""The taught quality filters, and the thresholds that `keep_share` came to."""

from collections.abc import Iterator
from functools import partial

from lakemill.storage import Location
from lakemill.storage.home import Home
from lakemill.storage.problems import Problem, Repairs
from lakemill.storage.records import DamagedFile, read_record
from lakemill_etl.curation.quality.stored import TaughtFilter, Threshold, stored_files


def problems(home: Home) -> Iterator[Problem]:
    for file in stored_files(home):
        try:
            read_record(file, Threshold) if file.name.endswith(".json") else TaughtFilter.read(file)
        except DamagedFile:
            outlook = "sets it aside, and the next curation makes it again"
            yield Problem(f"{file}, of a quality filter, is damaged.", outlook, partial(_mend, file))


def _mend(file: Location, repairs: Repairs) -> None:
    repairs.note_lost(f"{file}. If it depended on the lake, the next curation may judge old documents differently.")
    repairs.set_aside(file)
