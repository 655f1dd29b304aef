"""GPT-2 tokenizing to .bin/.idx, warm, against datatrove on the same cores. The target is 20 times its speed."""

from _curating import datatrove_speed, workplace, write_config, write_jsonl
from _prose import json_rows

import lakemill

SAMPLE_MEGABYTES = 25

if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        # Other text starts Spark and loads the tokenizer, so that no word of the corpus is cached beforehand.
        write_jsonl(scratch / "other" / "a.jsonl", [row.decode() for row in json_rows(9000, 600, 99)])
        for name, lake in (("warm-up", scratch / "other"), ("measured", corpus.folder)):
            result = lakemill.run(write_config(scratch / name, lake, filters="none", dedup="none"), until="tokenize")
        ours = corpus.megabytes / result.stages["tokenize"].seconds
        theirs, _ = datatrove_speed("tokenize", corpus, scratch, SAMPLE_MEGABYTES)
        print(f"lakemill {ours:.1f} MB/s, datatrove {theirs:.2f} MB/s: {ours / theirs:.1f} times (target 20)")
