"""Near-duplicate removal on ten times the corpus, from JSON Lines to the survivors in Parquet, beside Daft."""

import time

from _curating import add_copy, cold_run, json_of, peer, workplace, write_config, write_jsonl

if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        lake = scratch / "lake"
        write_jsonl(lake / "near.jsonl", [f"{text} Copied." for text in corpus.texts[::2]])
        json_of(cold_run(write_config(scratch / "compiling", lake, filters="none"), "curate"))
        for stride in range(1, 11):
            add_copy(lake, corpus.texts, stride)
        megabytes = sum(file.stat().st_size for file in lake.iterdir()) / 1e6
        start = time.perf_counter()
        stages = json_of(cold_run(write_config(scratch / "ours", lake, filters="none"), "curate"))["stages"]
        seconds, curated = time.perf_counter() - start, stages["curate"]["outputs"]
        print(f"lakemill, {megabytes:,.0f} MB: {seconds:.1f} s, keeps {curated['kept']:,} of {curated['input']:,}")
        theirs = peer("deduplicate", lake, scratch / "theirs")
        print(f"Daft: {theirs['seconds']:.1f} s, keeps {theirs['kept']:,}")
        print(f"lakemill is {theirs['seconds'] / seconds:.2f} times as fast (target 1)")
