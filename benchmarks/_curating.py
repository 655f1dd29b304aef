"""What the curation benchmarks share: a corpus, a pipeline, and the peers in environments of their own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from _prose import json_rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

GPT2 = "openai-community/gpt2"
TOOLS = Path(__file__).resolve().parents[1] / ".tools"
PEER_PACKAGES = ["datatrove==0.10.1", "spacy", "xxhash<4", "tokenizers<1", "orjson", "regex", "nltk"]
PEER_PACKAGES += ["trafilatura", "lxml_html_clean", "warcio", "faust-cchardet", "python-magic"]  # for WARC files
OTHER_PACKAGES = ["daft==0.7.26", "fasttext==0.9.3", "numpy", "scipy"]
FILES = 8  # for each copy of the corpus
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


def write_config(folder: Path, lake: Path, **curate: object) -> Path:
    settings = {"name": "bench", "sources": [{"name": "docs", "path": str(lake)}], "tokenizer": {"from": gpt2()}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lakemill.yaml").write_text(json.dumps(settings | {"curate": curate}))
    return folder / "lakemill.yaml"


def cold_run(config: Path, until: str = "tokenize") -> list[str]:
    """The command for a run in a new process, with a new JVM."""
    return [sys.executable, "-m", "lakemill", "run", "--until", until, "--json", "--config", str(config)]


def add_copy(
    lake: Path, texts: list[str], stride: int, files: int = FILES, frame: Callable = lambda _, text: text
) -> None:
    """The same words in another order, so that one copy is no near-duplicate of the next."""
    split = (text.split(" ") for text in texts)
    texts = [" ".join(" ".join(words[start::stride]) for start in range(stride)) for words in split]
    texts = [frame(number, text) for number, text in enumerate(texts)]
    for number in range(files):
        write_jsonl(lake / f"{stride:02}-{number}.jsonl", texts[number::files])


def measure(title: str, config: Path) -> tuple[float, float, float]:
    """Seconds, and the peak resident memory of the Python driver and of the JVM, which here is the executor too."""
    start, driver, jvm = time.perf_counter(), 0, 0
    with open(config.with_suffix(".json"), "w+") as output, open(config.with_suffix(".log"), "w+") as log:
        child, java = psutil.Popen(cold_run(config), stdout=output, stderr=log), []
        while child.poll() is None:
            with suppress(psutil.Error):
                java = java or [each for each in child.children() if each.name() == "java"]
                driver, jvm = max(driver, child.memory_info().rss), max([jvm, *(j.memory_info().rss for j in java)])
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                child.wait(0.1)
    seconds = time.perf_counter() - start
    if child.returncode:
        sys.exit(config.with_suffix(".log").read_text())
    stages = json.loads(config.with_suffix(".json").read_text())["stages"]
    split = ", ".join(f"{name} {stages[name]['seconds']:.1f}" for name in ("ingest_lake", "curate", "tokenize"))
    print(f"{title}: {seconds:.1f} s ({split}), {stages['curate']['outputs']['kept']:,} kept; ", end="")
    print(f"driver {driver / 1e6:.0f} MB, JVM {jvm / 1e6:.0f} MB", flush=True)
    return seconds, driver, jvm


def gpt2() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(GPT2, "tokenizer.json")


def json_of(command: list, **environment: str):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout)


def datatrove(*arguments: object):
    return _in_environment(TOOLS / "datatrove", PEER_PACKAGES, "_datatrove_peer.py", arguments)


def peer(*arguments: object):
    """Call a function of fastText's or Daft's side."""
    return _in_environment(TOOLS / "curation-peers", OTHER_PACKAGES, "_curation_peers.py", arguments)


def _in_environment(folder: Path, packages: list[str], script: str, arguments: tuple):
    ready = folder / ".ready"
    if not ready.exists() or ready.read_text().split() != packages:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *packages], check=True)
        ready.write_text(" ".join(packages))
    return json_of([folder / "bin" / "python", Path(__file__).with_name(script), *map(str, arguments)])


def datatrove_speed(mode: str, corpus: Corpus, scratch: Path, megabytes: float) -> tuple[float, float]:
    """MB/s on a sample, and the share kept. Its start-up, timed on a few documents, is not held against it."""
    samples = [corpus.sample(scratch / f"{mode}-{size}", size) for size in (0.05, megabytes)]
    small, large = (datatrove(mode, sample.folder, f"{sample.folder}-out", gpt2()) for sample in samples)
    speed = (samples[1].megabytes - samples[0].megabytes) / (large["seconds"] - small["seconds"])
    print(f"  datatrove, {mode}: {samples[1].megabytes:.1f} MB in {large['seconds']:.1f} s, ", end="")
    print(f"of which {small['seconds']:.1f} s is start-up", flush=True)
    return speed, large["kept"] / len(samples[1].texts)
