"""The small tables that users bring: rows that `inspect` has read, a list of mappings, or a plain file.

This package may be installed without ingestion's readers, so a path is taken only as JSON Lines or CSV in UTF-8.
"""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from lakemill.errors import UsageError
from lakemill.providers.serving import NamedRow

ExampleSource: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | NamedRow]


@dataclass(frozen=True)
class Example:
    """One line of a user's table. `where` names it in errors."""

    where: str
    fields: Mapping[str, Any]

    def value(self, key: str) -> Any:
        if self.fields.get(key) is None:
            found = ", ".join(str(name) for name, value in self.fields.items() if value is not None) or "nothing"
            raise UsageError(f'{self.where} has no "{key}" (found: {found}). Give every row that field.')
        return self.fields[key]

    def text(self, key: str) -> str:
        value = self.value(key)
        if not isinstance(value, str) or not value.strip():
            raise UsageError(f'{self.where}: "{key}" is {value!r}. Make it some text.')
        return value


def read_examples(source: ExampleSource) -> list[Example]:
    if isinstance(source, str | os.PathLike):
        found = _from_file(Path(source))
    else:
        found = (row if isinstance(row, NamedRow) else (f"Row {number}", row) for number, row in enumerate(source, 1))
    examples = []
    for where, fields in found:
        if not isinstance(fields, Mapping):
            raise UsageError(f"{where} is not an object with named fields. Give one object for each row.")
        examples.append(Example(where, fields))
    return examples


def _from_file(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a JSON Lines or CSV file.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8, uncompressed.") from None
    if path.suffix.lower() == ".csv":
        reader = csv.DictReader(io.StringIO(text), strict=True)
        try:
            for fields in reader:
                if None in fields:
                    raise csv.Error("more values than columns")
                yield f"{path} line {reader.line_num}", fields
        except csv.Error as error:
            raise UsageError(f"{path} line {reader.line_num}: {error}. Quote text that holds a comma.") from None
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"{path} line {number}", json.loads(line)
            except ValueError:
                raise UsageError(f"{path} line {number} is not JSON. Give one object a line, or a .csv file.") from None
