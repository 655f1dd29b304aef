"""What lakemill stores and where: locations on a disk or in S3, `home`, leases, content ids and stored records."""

import os
from typing import TYPE_CHECKING

from lakemill import extras
from lakemill.storage.local import LocalLocation
from lakemill.storage.location import FileInfo, Location

if TYPE_CHECKING:
    from lakemill.config.operations import S3

__all__ = ["FileInfo", "Location", "locate"]


def locate(uri: str | os.PathLike[str], s3: "S3 | None" = None) -> Location:
    uri = os.fspath(uri)
    if not uri.startswith("s3://"):
        return LocalLocation(os.path.abspath(uri.removeprefix("file://")))
    extras.require("s3")
    from lakemill.storage.s3 import S3Location

    return S3Location(uri.rstrip("/"), s3.endpoint_url if s3 else None, s3.region if s3 else None)
