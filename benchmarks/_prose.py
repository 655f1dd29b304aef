"""Made-up documents of English words for the ingestion benchmarks. They compress about as well as real prose."""

import json
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

WORDS = np.array(" ".join(topics.values()).split(), dtype=object)


def json_rows(count: int, words: int, seed: int) -> Iterator[bytes]:
    random = np.random.default_rng(seed)
    for number in range(count):
        text = " ".join(WORDS[random.integers(len(WORDS), size=words)])
        yield json.dumps({"id": f"{seed}-{number}", "text": text}).encode()
