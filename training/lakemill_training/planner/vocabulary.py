"""The number of ids that a new model would have, before any tokenizer is fitted or pinned."""

import logging
from pathlib import Path

from lakemill import hub
from lakemill.config.curation import Tokenizer

log = logging.getLogger(__name__)


def vocabulary_size(settings: Tokenizer) -> int:
    if not settings.from_:
        return settings.vocab_size
    import tokenizers

    place = Path(settings.from_)
    try:
        if place.is_absolute():
            file: Path | None = place / "tokenizer.json" if place.is_dir() else place
        else:
            file = hub.fetch(settings.from_, "tokenizer.json", cache_first=True)
        if file is None:
            raise FileNotFoundError("it has no tokenizer.json")
        return tokenizers.Tokenizer.from_file(str(file)).get_vocab_size()
    except Exception as error:  # tokenizers raises no narrower kind
        log.warning(
            "Cannot read the tokenizer %s (%s), so this plan takes tokenizer.vocab_size, %s, for its size.",
            settings.from_,
            str(error).partition("\n")[0],
            f"{settings.vocab_size:,}",
        )
        return settings.vocab_size
