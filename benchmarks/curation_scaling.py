"""Ten times the corpus, and then 1% more documents. Every run is a cold start, from ingestion to token shards."""

from _curating import add_copy, measure, workplace, write_config

if __name__ == "__main__":
    with workplace(__doc__) as (scratch, corpus):
        lake = scratch / "lake"
        add_copy(lake, corpus.texts[:100], 1, files=1)
        measure("compiling", write_config(scratch / "compiling", lake, filters="gopher"))
        fixed, _, _ = measure("100 documents", write_config(scratch / "tiny", lake, filters="gopher"))
        add_copy(lake, corpus.texts, 1)
        small = measure("the corpus", write_config(scratch / "small", lake, filters="gopher"))
        for stride in range(2, 11):
            add_copy(lake, corpus.texts, stride)
        large = measure("ten times", config := write_config(scratch / "large", lake, filters="gopher"))
        add_copy(lake, corpus.texts[::10], 11, files=1)
        increment = measure("1% more", config)
        print(f"time: {large[0] / small[0]:.1f} times (target 10)")
        print(f"memory: the driver {large[1] / small[1]:.2f} times (target 1.5), the JVM {large[2] / small[2]:.2f}")
        print(f"the increment: {increment[0] / large[0]:.1%} of the rebuild (target 25%); ", end="")
        print(f"{(increment[0] - fixed) / (large[0] - fixed):.1%} beyond what 100 documents take")
