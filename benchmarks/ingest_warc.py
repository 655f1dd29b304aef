"""WARC files to committed rows, from a cold start: the target is 3 times datatrove's reader and default extractor."""

import argparse
import gzip
import html
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from _curating import CORES, datatrove, json_of
from _prose import json_rows

FILES = 8
SAMPLE_SHARE = 8  # datatrove reads one part in this many


def made_up_archive(pages: int) -> bytes:
    """Pages of about 40 KB, with a script, menus and a footer around an article. Each record is a gzip member."""
    texts = (html.escape(json.loads(row)["text"]) for row in json_rows(pages * 30, 70, 0))
    return b"".join(gzip.compress(record(number, page(texts)), 6) for number in range(pages))


def page(texts: Iterator[str]) -> bytes:
    def links() -> str:
        words = next(texts).split()
        items = (f'<li class="menu-item"><a href="/topics/{n}">{word}</a></li>' for n, word in enumerate(words))
        return f"<ul>{''.join(items)}</ul>"

    script = "".join(f"settings.push({json.dumps(next(texts))});" for _ in range(10))
    article = "".join(f'<div class="block"><p>{next(texts)}</p></div>' for _ in range(14))
    return (
        f'<!doctype html><html><head><meta charset="utf-8"><script>{script}</script></head><body>'
        f"<nav>{links()}{links()}{links()}</nav><main><article>{article}</article></main>"
        f"<aside>{links()}</aside><footer>{links()}{links()}</footer></body></html>"
    ).encode()


def record(number: int, body: bytes) -> bytes:
    block = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + body
    head = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <urn:page:{number}>\r\nWARC-Date: 2024-05-18T01:58:10Z\r\n"
        f"WARC-Target-URI: https://example.com/{number}\r\nWARC-Identified-Payload-Type: text/html\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def write_lake(folder: Path, archive: bytes, files: int, copies: int) -> int:
    """Write files that each repeat the archive, and return how many times it is there in all."""
    folder.mkdir()
    for number in range(files):
        (folder / f"{number}.warc.gz").write_bytes(archive * copies)
    return files * copies


def main(scratch: Path, archive: bytes, megabytes: float) -> None:
    each = len(gzip.decompress(archive)) / 1e6
    copies = max(round(megabytes / FILES / each), 1)
    size = each * write_lake(scratch / "lake", archive, FILES, copies)
    source = {"name": "web", "path": "lake", "metadata": ["url", "date"]}
    (scratch / "lakemill.yaml").write_text(json.dumps({"name": "bench", "sources": [source]}))
    start = time.perf_counter()
    command = [
        sys.executable,
        "-m",
        "lakemill",
        "run",
        "--until=ingest_lake",
        "--json",
        "-c",
        scratch / "lakemill.yaml",
    ]
    outputs = json_of(command)["stages"]["ingest_lake"]["outputs"]
    ours = size / (seconds := time.perf_counter() - start)
    print(f"lakemill: {size:.0f} MB in {seconds:.1f} s, {ours:.1f} MB/s, {outputs['accepted']:,} documents")

    write_lake(scratch / "none", b"", CORES, 1)
    size = each * write_lake(scratch / "sample", archive, CORES, max(FILES * copies // SAMPLE_SHARE // CORES, 1))
    idle, busy = (datatrove("warc", scratch / name, scratch / f"{name}-out", "") for name in ("none", "sample"))
    theirs = size / (busy["seconds"] - idle["seconds"])  # its start-up is not held against it
    print(
        f"datatrove: {size:.0f} MB in {busy['seconds']:.1f} s, of which {idle['seconds']:.1f} s is start-up, ", end=""
    )
    print(f"{theirs:.1f} MB/s\nlakemill is {ours / theirs:.1f} times as fast on {CORES} cores (target 3)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warc", type=Path, help="a .warc.gz file to repeat (default: made-up pages)")
    parser.add_argument("--megabytes", type=float, default=1000, help="the lake's size, decompressed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(
            Path(scratch), arguments.warc.read_bytes() if arguments.warc else made_up_archive(200), arguments.megabytes
        )
