"""Reading web archives with FastWARC: the pages in a WARC file, and the texts in a WET file."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

from fastwarc import ArchiveIterator, WarcRecord, WarcRecordType
from w3lib.encoding import http_content_type_encoding

from lakemill_etl.readers.compression import BUFFER_BYTES, decompressed, incomplete, parsing
from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.html_rows import from_page, page_of
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.rows import ParsedDocument, ParsedRow, Reject, too_large, undecodable
from lakemill_etl.readers.text_rows import with_line_feeds

_CONTENT = (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.conversion)
_PAGE_TYPES = ("text/html", "application/xhtml+xml")
_TEXT_TYPES = ("text/plain", "text/markdown")


class _Onward:
    """A stream as FastWARC needs it: it tells its position even if compressed, and keeps errors until the end."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._position, self._tail = stream, 0, b"\n"
        self._error: Exception | None = None

    def __enter__(self) -> Any:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._error:
            raise self._error
        if kind is None and not self._tail.endswith(b"\n"):
            raise incomplete("web archive")

    def read(self, size: int = -1) -> bytes:
        try:
            data = b"" if self._error else self._stream.read(size)
        except Exception as error:
            self._error, data = error, b""
        self._position, self._tail = self._position + len(data), data[-1:] or self._tail
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        ahead = offset - (0 if whence else self._position)
        while ahead > 0 and (data := self.read(min(ahead, BUFFER_BYTES))):
            ahead -= len(data)
        return self._position

    def tell(self) -> int:
        return self._position


def read(file: InputFile) -> Iterator[ParsedRow]:
    skipped: Counter[str] = Counter()
    with decompressed(file.stored, file.options) as stream, parsing("web archive"), _Onward(stream) as onward:
        records = ArchiveIterator(onward, parse_http=False, stream_detect=False, buffer_size=BUFFER_BYTES)
        for position, record in enumerate(records, 1):
            if record.record_type not in _CONTENT:
                continue
            row = _row(position, record, file)
            if isinstance(row, str):
                skipped[row] += 1
            else:
                yield row
    file.remarks.skipped += [f"{count:,} record{'s' * (count > 1)} {why}" for why, count in skipped.items()]


def _row(position: int, record: WarcRecord, file: InputFile) -> ParsedRow | str:
    """Make a row of a record, or say why it is skipped."""
    options, size = file.options, record.content_length
    block = record.reader.read(min(size, options.max_row_bytes))
    if len(block) < min(size, options.max_row_bytes):
        raise incomplete("web archive")
    record.consume()  # of a huge record, the headers are enough to tell a reject from a skipped video
    record.set_bytes_content(block)
    try:
        record.parse_http(auto_decode="all")
        http = record.http_headers if record.is_http else None
        if http and http.status_code != 200:
            return "whose HTTP status is not 200"
        label = (http or record.headers).get("Content-Type") or record.headers.get("WARC-Identified-Payload-Type") or ""
        media = label.partition(";")[0].strip().lower() or _PAGE_TYPES[0]
        if media not in _PAGE_TYPES + _TEXT_TYPES:
            return "of neither HTML nor plain text"
        body = record.reader.read(options.max_row_bytes + 1)
    except OSError as error:
        return Reject(position, "damaged", f"the HTTP response is damaged ({str(error)[:200]})")
    if max(size, len(body)) > options.max_row_bytes:
        return too_large(position, options)
    if (text := page_of(body, http_content_type_encoding(label), file)) is None:
        return undecodable(position, options)
    url = (record.headers.get("WARC-Target-URI") or "").strip("<>") or None
    columns = {"url": url, "date": record.headers.get("WARC-Date"), "record_id": record.record_id}
    text = text.removeprefix("\ufeff")
    if media in _PAGE_TYPES:
        row = from_page(position, text, columns, options)
    else:
        row = from_text(position, with_line_feeds(text), columns, options)
    return row._replace(key=row.key or url) if isinstance(row, ParsedDocument) else row
