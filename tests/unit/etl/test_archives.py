"""The files in a zip or tar archive read as they would in a folder, within the limits on expansion."""

import gzip
import io
import random
import tarfile
import zipfile
from functools import partial

import pytest

from lakemill_etl.readers import inputs
from support.files import fates, pdf, previewed, saved, tarred, zipped

FILES = {
    "./docs/a b.md": "Prose",
    "rows.jsonl.gz": gzip.compress(b'{"id": "k", "text": "Row"}\noops\n'),
    "src/main.py": "print(1)\n",
    "paper.pdf": pdf("Page"),
    "inner.zip": zipped({"deep.txt": "Deep"}),
    "../../outside.txt": "Outside",
    "logo.png": b"\x89PNG",
    "__MACOSX/._a.md": b"\0\5",
    ".git/HEAD.txt": "ref",
}
PACKED = {
    "a.zip": zipped(FILES),
    "a.tar": tarred(FILES),
    **{
        f"a.{suffix}": tarred(FILES, f"w:{codec}") for suffix, codec in (("tar.gz", "gz"), ("tgz", "gz"), ("txz", "xz"))
    },
}


@pytest.fixture
def read(tmp_path):
    return partial(previewed, tmp_path)


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("held_in_memory", [16, 1 << 20])
def test_each_file_is_read_by_its_format_and_named_by_its_path(read, caplog, monkeypatch, name, held_in_memory):
    monkeypatch.setattr(inputs, "_IN_MEMORY_BYTES", held_in_memory)
    rows = read(name, PACKED[name], include=("*.py",))
    assert fates(rows) == ["Prose", "Row", "malformed", "print(1)\n", "Page", "Deep", "Outside"]
    assert [row["origin"].removeprefix(f"{name}/") for row in rows] == [
        *("docs/a b.md", "rows.jsonl.gz:1", "rows.jsonl.gz:2", "src/main.py"),
        *("paper.pdf", "inner.zip/deep.txt", "outside.txt"),
    ]
    assert [row["key"] for row in rows[:2]] == [f"{name}/docs/a b.md", "k"]
    assert f"{name}: logo.png." in caplog.text


def test_a_sources_format_applies_to_the_files_inside(read):
    assert fates(read("a.zip", zipped({"a.log": "one\ntwo", "b.pdf": pdf("Page")}), format="lines")) == ["one", "two"]


def test_a_link_is_skipped_and_not_followed(read, caplog, tmp_path):
    (tmp_path / "private.txt").write_text("Private")
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.txt")

    def write(output):
        with tarfile.open(fileobj=output, mode="w") as archive:
            archive.addfile(link)

    assert read("a.tar", saved(write)) == [] and "link.txt" in caplog.text


def test_a_damaged_or_encrypted_entry_spares_the_others(read):
    content = bytearray(zipped({"a.txt": "Locked", "b.txt": "Broken", "c.txt": "Whole"}, zipfile.ZIP_STORED))
    content[content.index(b"PK\1\2") + 8] |= 1
    rows = read("a.zip", bytes(content).replace(b"Broken", b"Bruken"))
    assert fates(rows) == ["encrypted", "damaged", "Whole"] and rows[1]["origin"] == "a.zip/b.txt"


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
def test_an_archive_cut_anywhere_gives_no_documents_until_it_is_whole(read, name):
    files = {f"{number}.txt": random.Random(number).randbytes(256).hex() for number in range(3)}
    content = {"a.zip": zipped(files), "a.tar": tarred(files)[: 3 * 1024 + 1], "a.tgz": tarred(files, "w:gz")}[name]
    for size in range(128, len(content), 128):
        assert fates(read(name, content[:size])) == ["incomplete"], size


def test_a_damaged_tar_header_is_not_taken_for_the_end(read):
    assert fates(read("a.tar", tarred({"a.txt": "One", "b.txt": "Two"}).replace(b"b.txt", b"c.txt"))) == ["damaged"]


def test_expansion_is_counted_over_all_files_and_all_levels(read):
    part = gzip.compress(bytes(30_000_000))
    for content in zipped({"a.txt.gz": part}), zipped({"in.zip": zipped({"a.txt.gz": part})}):
        assert fates(read("a.zip", zipped({"one.zip": content}))) == ["undecodable"]
        assert fates(read("a.zip", zipped({f"{n}.zip": content for n in range(4)}))) == ["expands_too_much"]


def test_archives_nest_three_deep_at_most(read):
    content = zipped({"a.txt": "Text"})
    for expected in ("Text", "Text", "Text", "too_deep"):
        assert fates(read("a.zip", content)) == [expected]
        content = zipped({"a.zip": content})


def test_no_damage_to_an_archive_raises(read):
    for seed in range(60):
        name = ("a.zip", "a.tar", "a.tgz")[seed % 3]
        content, chance = io.BytesIO(PACKED[name]), random.Random(seed)
        content.seek(chance.randrange(min(len(PACKED[name]), 8000)))
        content.write(chance.randbytes(4))
        assert all(fates(read(name, content.getvalue())))
