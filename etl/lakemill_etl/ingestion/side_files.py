"""Reading users' files that enter no table, such as reference text and questions."""

from collections.abc import Iterator
from typing import Any

from lakemill.config.sources import Source
from lakemill.providers.etl import PreviewedDocument, PreviewedReject
from lakemill.storage import Location
from lakemill.storage.home import Home


def read_documents(home: Home, source: Source) -> Iterator[PreviewedDocument | PreviewedReject]:
    raise NotImplementedError


def read_records(file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
    import json

    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        yield number, json.loads(line)
