"""The `.bin`/`.idx` files, against megatron-core and against bytes packed by hand."""

import os
import pickle
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakemill.errors import LakemillError, UsageError
from lakemill.indexed import IndexedDataset, IndexedDatasetWriter

DOCUMENTS = [[1, 2, 3], [4], [], [100, 0, 7, 7]]
BOTH_READERS = pytest.mark.parametrize("mmap", [True, False])


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets import indexed_dataset
    return indexed_dataset


def write(prefix, documents=DOCUMENTS, dtype=np.uint16):
    with IndexedDatasetWriter(prefix, dtype) as writer:
        for document in documents:
            writer.add(document)
    return prefix


def fairseq_index(code, lengths, offsets):
    count = len(lengths)
    return b"MMIDIDX\0\0" + struct.pack(f"<QBQ{count}i{count}q", 1, code, count, *lengths, *offsets)


def contents(dataset):
    return [dataset[number].tolist() for number in range(len(dataset))]


@BOTH_READERS
@given(documents=st.lists(st.lists(st.integers(0, 65535), max_size=9), max_size=9))
def test_documents_read_back_as_they_were_written(tmp_path_factory, mmap, documents):
    prefix = tmp_path_factory.mktemp("shard") / "with.dot and space"
    with IndexedDatasetWriter(prefix, np.uint16) as writer:
        writer.add_many([token for document in documents for token in document], list(map(len, documents)))
    dataset = IndexedDataset(prefix, mmap=mmap)
    assert [document.tolist() for document in dataset] == documents
    assert (dataset.lengths.tolist(), dataset.dtype) == (list(map(len, documents)), np.uint16)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_megatron_reads_our_files(tmp_path, megatron, dtype):
    theirs = megatron.IndexedDataset(str(write(tmp_path / "ours", dtype=dtype)))
    assert contents(theirs) == DOCUMENTS
    assert (theirs[0].dtype, theirs.document_indices.tolist()) == (dtype, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("modes", [False, True])
def test_we_read_megatrons_files_and_join_their_sentences_into_documents(tmp_path, megatron, modes):
    builder = megatron.IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", np.int32, multimodal=modes)
    builder.add_document([1, 2, 3, 4, 5], [2, 3], [0, 0])
    builder.add_document([70_000], [1], [0])
    builder.finalize(f"{tmp_path}/theirs.idx")
    ours = IndexedDataset(tmp_path / "theirs")
    assert contents(ours) == [[1, 2], [3, 4, 5], [70_000]]
    assert [ours.read(*span).tolist() for span in zip(*ours.documents, strict=True)] == [[1, 2, 3, 4, 5], [70_000]]


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (9, "<u4"), (10, "<u8"), (7, "<f8")])
def test_we_read_fairseqs_dialect_with_its_own_dtype_codes(tmp_path, code, dtype):
    np.array([5, 6, 7], dtype).tofile(tmp_path / "f.bin")
    (tmp_path / "f.idx").write_bytes(fairseq_index(code, [2, 1], [0, 2 * np.dtype(dtype).itemsize]))
    dataset = IndexedDataset(tmp_path / "f")
    assert (contents(dataset), dataset.dtype) == ([[5, 6], [7]], dtype)


@BOTH_READERS
def test_the_last_document_reads_back_from_beyond_four_billion_tokens(tmp_path, mmap):
    from lakemill.indexed.format import serialize

    lengths = np.array([2**31 - 1, 2**31 - 1, 5, 3], np.int32)
    (tmp_path / "big.idx").write_bytes(serialize(np.dtype(np.uint16), lengths))
    with open(tmp_path / "big.bin", "wb") as sparse:
        sparse.seek(2 * (2**32 + 3))
        sparse.write(np.array([7, 8, 9], np.uint16).tobytes())
    dataset = IndexedDataset(tmp_path / "big", mmap=mmap)
    assert dataset[-1].tolist() == [7, 8, 9]
    assert dataset.documents[0][-1] == 2**32 + 3
    (tmp_path / "big.bin").unlink()


@BOTH_READERS
@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_a_shard_cut_at_any_byte_or_padded_or_missing_is_refused_by_name(tmp_path, suffix, mmap):
    prefix = write(tmp_path / "part-7", [[1, 2, 3], [4], [5, 6]])
    file = Path(f"{prefix}.{suffix}")
    whole = file.read_bytes()
    for damaged in [*(whole[:size] for size in range(len(whole))), whole + b"\0\0", None]:
        file.unlink() if damaged is None else file.write_bytes(damaged)
        with pytest.raises(LakemillError, match=r"shard .*part-7"):
            IndexedDataset(prefix, mmap=mmap)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (b"TNTIDX\0\0" + bytes(40), 'older "lazy" or "cached" format'),
        (fairseq_index(99, [2], [0]), "unknown dtype code 99"),
        (fairseq_index(8, [-1, 3], [0, -2]), "negative length"),
        (fairseq_index(8, [2, 2], [0, 0]), "overlap"),
        (b"MMIDIDX\0\0" + struct.pack("<QBQ", 2, 8, 0), "format version 2"),
        (b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, 2**60), "does not fit"),
    ],
)
def test_an_impossible_index_is_refused_with_its_cause(tmp_path, index, cause):
    (tmp_path / "s.idx").write_bytes(index)
    (tmp_path / "s.bin").write_bytes(bytes(4))
    with pytest.raises(LakemillError, match=cause):
        IndexedDataset(tmp_path / "s")


def test_the_reader_without_mmap_notices_a_file_cut_after_opening(tmp_path):
    dataset = IndexedDataset(write(tmp_path / "s"), mmap=False)
    os.truncate(tmp_path / "s.bin", 10)
    with pytest.raises(LakemillError, match="cut short"):
        dataset[3]


@pytest.mark.parametrize(
    ("tokens", "lengths", "cause"),
    [
        ([70_000], [1], "70000 does not fit"),
        ([-1], [1], "-1 does not fit"),
        ([1.5], [1], "integers"),
        ([1], [2], "add up"),
    ],
)
def test_the_writer_refuses_bad_tokens_and_keeps_the_earlier_shard(tmp_path, tokens, lengths, cause):
    prefix = write(tmp_path / "s")
    with pytest.raises(UsageError, match=cause), IndexedDatasetWriter(prefix, np.uint16) as writer:
        writer.add([9])
        writer.add_many(tokens, lengths)
    assert contents(IndexedDataset(prefix)) == DOCUMENTS
    assert sorted(os.listdir(tmp_path)) == ["s.bin", "s.idx"]


@BOTH_READERS
def test_a_dataset_can_be_sent_to_a_loaders_worker(tmp_path, mmap):
    assert contents(pickle.loads(pickle.dumps(IndexedDataset(write(tmp_path / "s"), mmap=mmap)))) == DOCUMENTS
