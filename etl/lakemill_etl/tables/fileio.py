"""PyIceberg's file access, through lakemill's storage: one set of S3 credentials, and durable writes."""

import io
from typing import Any

from pyiceberg.io import FileIO, InputFile, OutputFile

from lakemill.config.operations import S3
from lakemill.storage import Location, fencing, locate
from lakemill.storage.records import DamagedFile
from lakemill.storage.wholeness import is_whole_avro

WAREHOUSE = "lakemill.warehouse"


def to_iceberg(uri: str) -> str:
    return f"file://{uri}" if uri.startswith("/") else uri


def from_iceberg(uri: str) -> str:
    scheme, colon, rest = uri.partition(":")
    if colon and scheme == "file":
        return "/" + rest.lstrip("/")
    return f"s3:{rest}" if colon and scheme in ("s3a", "s3n") else uri


class StorageFileIO(FileIO):
    def _file(self, uri: str) -> "_File":
        s3 = S3(endpoint_url=self.properties.get("s3.endpoint"), region=self.properties.get("s3.region"))
        return _File(uri, locate(from_iceberg(uri), s3))

    def new_input(self, location: str) -> InputFile:
        file = self._file(location)
        is_ours = file.place.uri.startswith(f"{self.properties.get(WAREHOUSE)}/")
        return _OwnManifest(location, file.place) if is_ours and location.endswith(".avro") else file

    def new_output(self, location: str) -> OutputFile:
        return self._file(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        file = self._file(location if isinstance(location, str) else location.location).place
        # The tables of a copied home still refer to the original's files.
        if file.uri.startswith(f"{self.properties[WAREHOUSE]}/"):
            with fencing.unfenced():  # PyIceberg deletes only what its own commit has left unused for good
                file.delete()


class _File(InputFile, OutputFile):
    def __init__(self, uri: str, place: Location) -> None:
        super().__init__(uri)
        self.place = place

    def __len__(self) -> int:
        for info in self.place.walk():
            return info.size
        raise FileNotFoundError(2, "No such file", self.place.uri)

    def exists(self) -> bool:
        return self.place.exists()

    def open(self, seekable: bool = True) -> Any:
        return self.place.open()

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> Any:
        return _Draft(self.place)


class _OwnManifest(_File):
    """A manifest or a list of them. PyIceberg would read one that was cut short as having fewer entries."""

    def open(self, seekable: bool = True) -> Any:
        data = self.place.read_bytes()
        if not is_whole_avro(data):
            raise DamagedFile.at(self.place)
        return io.BytesIO(data)


class _Draft(io.BytesIO):
    """Buffers a metadata file, and writes it whole on closing."""

    def __init__(self, place: Location) -> None:
        super().__init__()
        self._place = place

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._place.write_bytes(data)
