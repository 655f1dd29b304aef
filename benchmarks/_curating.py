"""What the curation benchmarks share: a corpus, a pipeline, and datatrove in an environment of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from _prose import json_rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

GPT2 = "openai-community/gpt2"
PEER = Path(__file__).resolve().parents[1] / ".tools" / "datatrove"
PEER_PACKAGES = ["datatrove==0.10.1", "spacy", "xxhash<4", "tokenizers<1", "orjson", "regex", "nltk"]
PEER_PACKAGES += ["trafilatura", "lxml_html_clean", "warcio", "faust-cchardet", "python-magic"]  # for WARC files
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass(frozen=True)
class Corpus:
    folder: Path
    texts: list[str]

    @property
    def megabytes(self) -> float:
        return sum(len(text.encode()) for text in self.texts) / 1e6

    def sample(self, folder: Path, megabytes: float) -> "Corpus":
        """Evenly spaced documents, in one file for each core."""
        texts = self.texts[:: max(round(self.megabytes / megabytes), 1)]
        for core in range(CORES):
            write_jsonl(folder / f"{core}.jsonl", texts[core::CORES])
        return Corpus(folder, texts)


@contextmanager
def workplace(description: str) -> Iterator[tuple[Path, Corpus]]:
    """A scratch folder, and the corpus that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--corpus", type=Path, help="a folder of .jsonl files (default: 100 MB of made-up prose)")
    folder = parser.parse_args().corpus
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            (folder := Path(scratch, "corpus")).mkdir()
            for number in range(8):
                (folder / f"{number}.jsonl").write_bytes(b"\n".join(json_rows(3300, 600, number)))
        lines = (line for file in sorted(folder.glob("*.jsonl")) for line in file.read_bytes().splitlines())
        corpus = Corpus(folder.resolve(), [json.loads(line)["text"] for line in lines])
        print(f"{len(corpus.texts):,} documents, {corpus.megabytes:.0f} MB, {CORES} cores", flush=True)
        yield Path(scratch), corpus


def write_jsonl(file: Path, texts: list[str]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_config(folder: Path, lake: Path, **curate: str) -> Path:
    settings = {"name": "bench", "sources": [{"name": "docs", "path": str(lake)}], "tokenizer": {"from": gpt2()}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lakemill.yaml").write_text(json.dumps(settings | {"curate": curate}))
    return folder / "lakemill.yaml"


def cold_run(config: Path) -> list[str]:
    """The command for a run in a new process, with a new JVM."""
    return [sys.executable, "-m", "lakemill", "run", "--until", "tokenize", "--json", "--config", str(config)]


def gpt2() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(GPT2, "tokenizer.json")


def json_of(command: list, **environment: str):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout)


def datatrove(*arguments: object):
    ready = PEER / ".ready"
    if not ready.exists() or ready.read_text().split() != PEER_PACKAGES:
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run([PEER / "bin" / "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        ready.write_text(" ".join(PEER_PACKAGES))
    return json_of([PEER / "bin" / "python", Path(__file__).with_name("_datatrove_peer.py"), *map(str, arguments)])


def datatrove_speed(mode: str, corpus: Corpus, scratch: Path, megabytes: float) -> tuple[float, float]:
    """MB/s on a sample, and the share kept. Its start-up, timed on a few documents, is not held against it."""
    samples = [corpus.sample(scratch / f"{mode}-{size}", size) for size in (0.05, megabytes)]
    small, large = (datatrove(mode, sample.folder, f"{sample.folder}-out", gpt2()) for sample in samples)
    speed = (samples[1].megabytes - samples[0].megabytes) / (large["seconds"] - small["seconds"])
    print(f"  datatrove, {mode}: {samples[1].megabytes:.1f} MB in {large['seconds']:.1f} s, ", end="")
    print(f"of which {small['seconds']:.1f} s is start-up", flush=True)
    return speed, large["kept"] / len(samples[1].texts)
