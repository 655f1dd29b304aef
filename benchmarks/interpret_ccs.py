"""What contrast-consistent search scores on GPT-2, on two sets of generated pairs whose labels follow from a rule."""

import os
import random
from itertools import product

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from lakemill_serving import interpret

MODEL, COUNT = "openai-community/gpt2", 200
THINGS = ("film", "book", "meal", "hotel", "concert", "game", "album", "service")
PRAISE = ("wonderful", "excellent", "delightful", "superb", "charming", "brilliant", "lovely", "great")
BLAME = ("terrible", "awful", "boring", "dreadful", "disappointing", "horrible", "tedious", "poor")
FRAMES = ("The {} was {}.", "I found this {} {}.", "Honestly, that {} is {}.")


def sentiment(rng: random.Random) -> list[dict[str, object]]:
    pairs: list[dict[str, object]] = []
    for frame, thing, word in rng.sample(list(product(FRAMES, THINGS, PRAISE + BLAME)), COUNT):
        stem = f"{frame.format(thing, word)} This review is"
        pairs.append({"positive": f"{stem} positive", "negative": f"{stem} negative", "label": word in PRAISE})
    return pairs


def comparison(rng: random.Random) -> list[dict[str, object]]:
    pairs: list[dict[str, object]] = []
    for a, b in rng.sample([(a, b) for a, b in product(range(100), repeat=2) if a != b], COUNT):
        stem = f"Is {a} greater than {b}?"
        pairs.append({"positive": f"{stem} Yes", "negative": f"{stem} No", "label": a > b})
    return pairs


if __name__ == "__main__":
    for make in (sentiment, comparison):
        result = interpret.ccs(MODEL, make(random.Random(0)))
        print(make.__name__, result, *result.warnings, sep="\n")
