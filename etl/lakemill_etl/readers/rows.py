"""What a reader is given and what it yields."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from lakemill.config.sources import Ingest, Source
from lakemill.storage.hashing import digest
from lakemill_etl.readers.comparing import Number as Number
from lakemill_etl.readers.conversations import ChatFields

if TYPE_CHECKING:
    from lakemill_etl.readers.conditions import Condition

MEGABYTE = 1_000_000
WHOLE_FILE = 0  # the position of a row that is its whole file; lines and rows count from 1
# The reasons which show that the text field exists.
FOUND_BUT_UNUSABLE = ("null_text", "empty_text", "not_a_string", "unknown_role", "no_answer", "unsupported")
# The first release hashed these options even at their defaults, and ledgers hold those hashes.
_ALWAYS_HASHED = ("text_field", "id_field", "format", "encoding", "delimiter")
_ALWAYS_HASHED_LIMITS = ("max_document_bytes", "max_nesting", "max_expansion")


@dataclass(frozen=True)
class ReadOptions:
    text_field: str | tuple[str, ...] = "text"
    id_field: str | None = None
    format: str = "auto"
    encoding: str = "auto"
    delimiter: str = "auto"
    max_document_bytes: int = int(Ingest().max_document_megabytes * MEGABYTE)
    max_nesting: int = Ingest().max_nesting
    max_expansion: int = Ingest().max_expansion
    metadata: tuple[str, ...] = ()
    where: str | None = None
    include: tuple[str, ...] = ()
    quote: str = "auto"
    escape: str = "auto"
    max_parse_seconds: float = Ingest().max_parse_seconds
    kind: str = "text"
    folder_columns: tuple[tuple[str, Any], ...] = ()  # what all of one file's rows share, such as partition values

    @classmethod
    def of(cls, source: Source, limits: Ingest) -> Self:
        """Raises UsageError if the source's `where` is not a condition."""
        fields = (source.text_field,) if isinstance(source.text_field, str) else tuple(source.text_field)
        options = cls(
            fields[0] if len(fields) == 1 else fields,
            source.id_field,
            source.format,
            source.encoding,
            source.delimiter,
            int(limits.max_document_megabytes * MEGABYTE),
            limits.max_nesting,
            limits.max_expansion,
            tuple(source.metadata),
            source.where,
            tuple(source.include),
            source.quote,
            source.escape,
            limits.max_parse_seconds,
            source.kind,
        )
        options.condition  # noqa: B018
        return options

    @property
    def content_id(self) -> str:
        """A hash that changes when files must be read again. A newer option counts only when not at its default."""
        defaults, always = asdict(type(self)()), _ALWAYS_HASHED + _ALWAYS_HASHED_LIMITS
        options = asdict(self) | {"folder_columns": ()}
        return digest({key: value for key, value in options.items() if key in always or value != defaults[key]})

    @cached_property
    def text_fields(self) -> tuple[str, ...]:
        """The fields that a document is made of. A conversation has only some of them."""
        if self.kind == "chat":
            return self.shape.fields
        return (self.text_field,) if isinstance(self.text_field, str) else self.text_field

    @cached_property
    def shape(self) -> ChatFields:
        return ChatFields.named(self.text_field)

    @property
    def condition(self) -> "Condition | None":
        if self.where is None:
            return None
        from lakemill_etl.readers import conditions  # sqlglot is slow to import

        return conditions.condition(self.where)

    @cached_property
    def where_columns(self) -> tuple[str, ...]:
        return self.condition.columns if self.condition else ()

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Every field that is read, apart from the key's."""
        return tuple(dict.fromkeys(self.text_fields + self.metadata + self.where_columns))

    @cached_property
    def is_plain(self) -> bool:
        """Whether a row needs only one text field and its own key, so that a reader may take a short cut."""
        has_folder_key = any(name == self.id_field for name, _ in self.folder_columns)
        is_one_text = self.kind == "text" and isinstance(self.text_field, str)
        return is_one_text and not (self.metadata or self.where or has_folder_key)

    @property
    def max_row_bytes(self) -> int:
        """The size limit of a whole row, which has other fields, escapes or markup beside its document."""
        return max(4 * self.max_document_bytes, MEGABYTE)


@dataclass(frozen=True)
class ByteRange:
    """A range of a file's bytes. A reader takes the lines, or the Parquet row groups, that begin in it."""

    start: int
    stop: int
    lines_before: int = 0  # how many lines begin before `start`


class Lacking(NamedTuple):
    """The columns that the settings name and a row does not have. A column that every row lacks is a mistake."""

    columns: tuple[str, ...]
    found: tuple[str, ...]


class ParsedDocument(NamedTuple):
    position: int
    doc_id: str
    key: str | None
    utf8: bytes
    metadata: str | None = None  # a JSON object
    member: str | None = None  # the file inside an archive that the row is from
    lacking: Lacking | None = None


class Reject(NamedTuple):
    position: int
    reason: str
    detail: str
    member: str | None = None


class NotMatching(NamedTuple):
    """A row that `where` leaves out."""

    position: int
    member: str | None = None
    lacking: Lacking | None = None


ParsedRow = ParsedDocument | Reject | NotMatching


class BadFile(Exception):
    """The file is rejected as a whole, along with any rows already read from it."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.row = Reject(WHOLE_FILE, reason, detail)


def doc_id(utf8: bytes) -> str:
    return hashlib.sha256(utf8).hexdigest()[:32]


def origin(name: str, position: int, member: str | None = None) -> str:
    name = name if member is None else f"{name}/{member}"
    return f"{name}:{position}" if position else name


def key_of(row: ParsedDocument, name: str) -> str | None:
    """Return a document's key, which for a whole-file document is the file's name."""
    return origin(name, WHOLE_FILE, row.member) if row.position == WHOLE_FILE else row.key


def display(path: str) -> str:
    """Spell a path in valid Unicode, whatever bytes its name has."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def document(position: int, text: Any, key: str | None, options: ReadOptions) -> ParsedRow:
    """Make a document of the value of a row's text field, or a reject that says why it cannot be one."""
    if type(text) is bytes:
        try:
            text = text.decode()
        except UnicodeDecodeError:
            return Reject(position, "undecodable", "the text is not valid UTF-8")
    elif type(text) is not str:
        if text is None:
            return Reject(position, "null_text", "the text is null")
        name = type(text).__name__
        kind = {"Number": "number", "dict": "object"}.get(name, name)
        return Reject(position, "not_a_string", f"the text is of type {kind}")
    if not text or text.isspace():
        return Reject(position, "empty_text", "the text is empty or blank")
    try:
        utf8 = text.encode()
    except UnicodeEncodeError:
        return Reject(position, "undecodable", "the text holds half of a surrogate pair")
    if len(utf8) > options.max_document_bytes:
        return too_large(position, options)
    return ParsedDocument(position, doc_id(utf8), key, utf8)


def too_large(position: int, options: ReadOptions) -> Reject:
    limit = f"{options.max_document_bytes / MEGABYTE:g} MB"
    remedy = ", or set format: lines to read each line as a document" if position == WHOLE_FILE else ""
    return Reject(position, "too_large", f"over the limit of {limit}; raise ingest.max_document_megabytes{remedy}")


def too_deep(position: int, options: ReadOptions) -> Reject:
    return Reject(position, "too_deep", f"nested over {options.max_nesting} levels deep; raise ingest.max_nesting")


def undecodable(position: int, options: ReadOptions) -> Reject:
    expected = "UTF-8" if options.encoding == "auto" else options.encoding
    return Reject(position, "undecodable", f"not valid {expected}; if the file has another encoding, set encoding")
