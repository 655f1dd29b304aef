"""The bytes of an `.idx` file: little-endian and unpadded.

    both      "MMIDIDX\\0\\0", u64 version, u8 dtype code, u64 N
    Megatron  u64 D, i32 lengths[N], i64 byte offsets[N], i64 document index[D], optionally i8 modes[N]
    fairseq   i32 lengths[N], i64 byte offsets[N]

Only the file's length tells the two dialects apart.
"""

import struct
from dataclasses import dataclass

import numpy as np

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
MASK = ".mask"  # ends the name of the file beside a shard of conversations: see `Shard`
HEADER = struct.Struct("<9sQBQ")

_COMMON = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 8: "<u2"}
MEGATRON_DTYPES = {code: np.dtype(name) for code, name in (_COMMON | {7: "<f4"}).items()}
FAIRSEQ_DTYPES = {code: np.dtype(name) for code, name in (_COMMON | {7: "<f8", 9: "<u4", 10: "<u8"}).items()}


@dataclass(frozen=True)
class Index:
    """The arrays of an `.idx` file, which locate each sequence in the `.bin`."""

    dtype: np.dtype
    lengths: np.ndarray  # [N], in tokens
    offsets: np.ndarray  # [N], in bytes
    document_index: np.ndarray | None  # [documents + 1]: each document's first sequence; fairseq has none


def parse(raw: np.ndarray) -> Index:
    """View the bytes of an `.idx` file as arrays. A ValueError says what is wrong with them."""
    if raw[:6].tobytes() == b"TNTIDX":
        raise ValueError('is in the older "lazy" or "cached" format, and only the "mmap" one can be read')
    if len(raw) < HEADER.size or raw[: len(MAGIC)].tobytes() != MAGIC:
        raise ValueError("does not start with a Megatron or fairseq header")
    _, version, code, count = HEADER.unpack_from(raw.data)
    if version != VERSION:
        raise ValueError(f"has format version {version}, and only version {VERSION} is known")

    start, dtypes, document_index = HEADER.size, FAIRSEQ_DTYPES, None
    if len(raw) != start + 12 * count:
        entries = int.from_bytes(raw[start : start + 8].tobytes(), "little")
        start, dtypes = start + 8, MEGATRON_DTYPES
        if len(raw) - (start + 12 * count + 8 * entries) not in (0, count):
            raise ValueError(f"has {len(raw):,} bytes, which does not fit its {count:,} sequences")
        document_index = np.frombuffer(raw.data, "<i8", entries, start + 12 * count)
    if code not in dtypes:
        raise ValueError(f"has the unknown dtype code {code}")
    lengths = np.frombuffer(raw.data, "<i4", count, start)
    offsets = np.frombuffer(raw.data, "<i8", count, start + 4 * count)
    return Index(dtypes[code], lengths, offsets, document_index)


def serialize(dtype: np.dtype, lengths: np.ndarray) -> bytes:
    """A Megatron `.idx` for documents of one sequence each, stored back to back."""
    code = next(code for code, known in MEGATRON_DTYPES.items() if known == dtype)
    lengths = lengths.astype("<i8")
    offsets = (np.cumsum(lengths) - lengths) * dtype.itemsize
    arrays = (lengths.astype("<i4"), offsets, np.arange(len(lengths) + 1, dtype="<i8"))
    header = HEADER.pack(MAGIC, VERSION, code, len(lengths)) + struct.pack("<Q", len(lengths) + 1)
    return header + b"".join(array.tobytes() for array in arrays)


def index_bytes(documents: int) -> int:
    """The size of what `serialize` gives for this many documents."""
    return HEADER.size + 8 + 12 * documents + 8 * (documents + 1)
