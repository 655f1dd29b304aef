"""The quality filter beside fastText: cross-validated accuracy on the same folds, and scoring on one core."""

import json
import time

import numpy as np
import pyarrow as pa
from _curating import peer, workplace
from _labelled import labelled_rows

from lakemill.storage import locate
from lakemill_etl.curation.annotators.annotations import Annotations
from lakemill_etl.curation.quality.fitting import teach
from lakemill_etl.curation.quality.scoring import TaughtScorer
from lakemill_etl.readers.rows import doc_id

FOLDS = 5


def scorer(rows, scratch, *, lake=None):
    """Teach a filter. Given a `lake`, it is taught the good rows against that."""

    def by_id(some):
        return {doc_id(row["text"].encode()): row["text"] for row in some}

    bad = lake or [row for row in rows if not row["label"]]
    taught = teach(by_id(row for row in rows if row["label"]), by_id(bad), against_lake=bool(lake))
    taught.write(file := locate(str(scratch / f"{taught.content_id}.parquet")))
    return TaughtScorer(file=file, filter_id=taught.content_id)


def scores(annotator, texts):
    rows = pa.table({"text": pa.array(texts, pa.large_string())})
    return Annotations(lambda _: iter([rows]), len(rows)).of_all([annotator])[0]["quality"].to_numpy()


def right(annotator, rows):
    return np.sum((scores(annotator, [row["text"] for row in rows]) >= 0.5) == [row["label"] for row in rows])


if __name__ == "__main__":
    rows = [row | {"fold": number % FOLDS} for number, row in enumerate(labelled_rows())]
    with workplace(__doc__) as (scratch, corpus):
        (labelled := scratch / "labelled.json").write_text(json.dumps(rows))
        folds = [([r for r in rows if r["fold"] != n], [r for r in rows if r["fold"] == n]) for n in range(FOLDS)]
        ours = sum(right(scorer(seen, scratch), unseen) for seen, unseen in folds) / len(rows)
        setting, theirs = max(peer("accuracies", labelled).items(), key=lambda item: item[1])
        print(f"accuracy: {ours:.1%}; fastText at its best ({setting}): {theirs:.1%} (target: 93%, and within a point)")
        halves = (rows[::2], rows[1::2]), (rows[1::2], rows[::2])
        alone = sum(right(scorer(seen, scratch, lake=lake), lake) for seen, lake in halves) / len(rows)
        print(f"from one half's good examples alone, with the other half as the lake: {alone:.1%}")

        annotator = scorer(rows, scratch)
        for name, texts in (("the labelled text", [row["text"] for row in rows] * 40), ("the corpus", corpus.texts)):
            megabytes = sum(len(text.encode()) for text in texts) / 1e6
            (scratch / "texts.json").write_text(json.dumps(texts))
            start = time.process_time()
            scores(annotator, texts)
            speed = megabytes / (time.process_time() - start)
            words, pairs = (
                megabytes / each for each in peer("scoring_seconds", labelled, scratch / "texts.json").values()
            )
            print(
                f"{name}: {speed:.0f} MB a CPU second; fastText {pairs:.1f} with word pairs, {words:.1f} without: "
                f"{speed / pairs:.1f} and {speed / words:.1f} times (target 3)"
            )
