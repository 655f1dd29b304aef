"""fastText's and Daft's side of the benchmarks. It runs in their own environment, and prints one JSON value."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["DO_NOT_TRACK"] = "true"

BANDS, ROWS = 16, 10
GRID = [(epoch, lr, ngrams) for epoch in (25, 50) for lr in (0.5, 1.0) for ngrams in (1, 2)]


def _fasttext(rows, epoch, lr, ngrams):
    import fasttext

    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f"__label__{row['label']} {' '.join(row['text'].split())}\n" for row in rows)
        file.flush()
        options = {"epoch": epoch, "lr": lr, "wordNgrams": ngrams, "bucket": 200_000}
        return fasttext.train_supervised(
            file.name, **options, thread=12, verbose=0
        )  # under 10, it leaves weights unset


def _predicted(model, texts):
    return model.predict([text.replace("\n", " ") for text in texts])[0]


def accuracies(file):
    """Cross-validated accuracy at each setting of the grid. Each row names its `fold`."""
    rows, found = json.loads(Path(file).read_text()), {}
    for setting in GRID:
        right = 0
        for fold in {row["fold"] for row in rows}:
            model = _fasttext([row for row in rows if row["fold"] != fold], *setting)
            unseen = [row for row in rows if row["fold"] == fold]
            labels = _predicted(model, [row["text"] for row in unseen])
            right += sum(label[0] == f"__label__{row['label']}" for label, row in zip(labels, unseen, strict=True))
        found["epoch {}, lr {}, wordNgrams {}".format(*setting)] = right / len(rows)
    return found


def scoring_seconds(file, texts_file):
    """CPU seconds to score the texts, with single words and with pairs too."""
    rows, texts, found = json.loads(Path(file).read_text()), json.loads(Path(texts_file).read_text()), {}
    for ngrams in (1, 2):
        model, start = _fasttext(rows, 25, 0.5, ngrams), time.process_time()
        _predicted(model, texts)
        found[ngrams] = time.process_time() - start
    return found


def deduplicate(lake, out):
    """MinHash over word 5-grams with lakemill's bands, connected components, and the survivors as Parquet."""
    import daft
    import numpy as np
    from daft import col
    from daft import functions as F
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    start = time.perf_counter()
    rows = daft.read_json(f"{lake}/*.jsonl").with_column("node", F.hash(col("text")))
    words = F.normalize(col("text"), remove_punct=True, lowercase=True, nfd_unicode=True, white_space=True)
    signed = rows.select(
        "node", F.minhash(words, num_hashes=BANDS * ROWS, ngram_size=5, hash_function="xxhash").alias("s")
    )
    bands = signed.select("node", F.chunk(col("s"), ROWS).alias("band")).explode("band")
    shared = bands.select("node", F.hash(col("band")).alias("key")).groupby("key").agg(F.list_agg(col("node")))
    groups = shared.where(F.length(col("node")) > 1).to_arrow()["node"].combine_chunks()
    nodes, members = np.unique(groups.flatten().to_numpy(), return_inverse=True)
    firsts = np.repeat(members[groups.offsets.to_numpy()[:-1]], np.diff(groups.offsets.to_numpy()))
    _, labels = connected_components(coo_matrix((np.ones(len(members)), (firsts, members)), (len(nodes),) * 2))
    losers = daft.from_pydict({"node": np.delete(nodes, np.unique(labels, return_index=True)[1])})
    rows.join(losers, on="node", how="anti").write_parquet(out, compression="zstd")
    return {"seconds": time.perf_counter() - start, "kept": daft.read_parquet(out).count_rows()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
