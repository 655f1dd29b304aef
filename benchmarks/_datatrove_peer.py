"""datatrove's side of the benchmarks. It runs in datatrove's own environment, and prints one JSON value."""

import json
import os
import re
import struct
import sys
import time
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WordTokenizer

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# Its own splitter counts punctuation as words, so at the usual 0.8 it would drop nearly all technical text.
ALPHABETIC_SHARE = {"shipped": 0.3, "whitespace": 0.8}


class Whitespace(WordTokenizer):
    def word_tokenize(self, text):
        return text.split()

    def sent_tokenize(self, text):
        raise NotImplementedError

    def span_tokenize(self, text):
        """Sentences as lakemill finds them. datatrove reads only where each ends."""
        return [(0, found.end() - 1) for found in re.finditer(os.environ["SENTENCE_BREAK"], text)] + [(0, len(text))]


def filters(mode):
    words = Whitespace() if mode == "whitespace" else "eng"
    quality = GopherQualityFilter(max_non_alpha_words_ratio=ALPHABETIC_SHARE[mode], language=words)
    return [quality, GopherRepetitionFilter(language=words)], words


def stages(mode, lake, out, tokenizer):
    """Each as its steps and its number of tasks."""
    if mode == "warc":
        return [([WarcReader(lake), Trafilatura(), JsonlWriter(f"{out}/text", compression=None)], CORES)]
    tokenize = MegatronDocumentTokenizer(f"{out}/tokens", tokenizer_name_or_path=tokenizer)
    if mode == "tokenize":
        return [([JsonlReader(lake), tokenize], CORES)]
    gopher, words = filters(mode)
    keep = JsonlWriter(f"{out}/filtered", compression=None)
    return [
        ([JsonlReader(lake), *gopher, keep, dedup.MinhashDedupSignature(f"{out}/signatures", language=words)], CORES),
        ([dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], dedup.MinhashConfig().num_buckets),
        ([dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
        ([JsonlReader(f"{out}/filtered"), dedup.MinhashDedupFilter(f"{out}/remove"), tokenize], CORES),
    ]


def timed(mode, lake, out, tokenizer):
    start = time.perf_counter()
    for number, (steps, tasks) in enumerate(stages(mode, lake, out, tokenizer)):
        LocalPipelineExecutor(steps, tasks, min(tasks, CORES), f"{out}/logs/{number}").run()
    seconds = time.perf_counter() - start
    kept = sum(struct.unpack_from("<Q", index.read_bytes(), 18)[0] for index in Path(out, "tokens").glob("*.idx"))
    return {"seconds": seconds, "kept": kept}


def verdicts(lake):
    gopher, _ = filters("whitespace")
    return {row.text: all(rule.filter(row) is True for rule in gopher) for row in JsonlReader(lake).run()}


def fineweb(lake, mode):
    """Give each text what FineWeb's two filters leave of it, or None if they drop it."""
    words = Whitespace() if mode == "whitespace" else "eng"
    rules = C4QualityFilter(filter_no_terminal_punct=False, language=words), FineWebQualityFilter(language=words)
    rows = [(row.text, row) for row in JsonlReader(lake).run()]
    return {text: row.text if all(rule.filter(row) is True for rule in rules) else None for text, row in rows}


if __name__ == "__main__":
    judge = {"verdicts": verdicts, "fineweb": fineweb}.get(sys.argv[1])
    print(json.dumps(judge(*sys.argv[2:]) if judge else timed(*sys.argv[1:])))
