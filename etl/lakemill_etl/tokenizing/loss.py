"""Measuring how much text a tokenizer loses: what does not come back when its tokens are decoded."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping

from tokenizers import Tokenizer, decoders, pre_tokenizers

from lakemill.chat.transcript import spoken
from lakemill.errors import UsageError
from lakemill.storage.artifacts import Record
from lakemill_etl.curation.dataset import CuratedSlice

_SAMPLED_CHARACTERS, _OF_ONE_DOCUMENT = 500_000, 5000  # of each source
_WORTH_A_WARNING = 0.001
_TOLERATED_BYTES = 20  # a share of so little says nothing of the tokenizer


class LostText(Record):
    """What is lost of one source's sample."""

    share: float
    bytes: int


def measure(model: bytes, groups: list[CuratedSlice]) -> dict[str, LostText]:
    """Measure each source's loss, on a sample. A change of Unicode form is no loss."""
    tokenizer = Tokenizer.from_buffer(model)
    tokenizer.encode_special_tokens = True
    losses = {}
    for source in dict.fromkeys(group.source for group in groups):
        texts = [] if _keeps_every_byte(tokenizer) else list(_sample([g for g in groups if g.source == source]))
        lost = whole = 0
        for text, encoding in zip(texts, tokenizer.encode_batch_fast(texts, add_special_tokens=False), strict=True):
            given, back = (
                Counter(unicodedata.normalize("NFKC", each)) for each in (text, tokenizer.decode(encoding.ids))
            )
            lost, whole = lost + _bytes(given - back), whole + _bytes(given)
        losses[source] = LostText(share=round(lost / max(whole, 1), 4), bytes=lost)
    return losses


def check(losses: Mapping[str, LostText], limit: float) -> list[str]:
    """Raise if a source loses more than the limit, and otherwise word the losses that are worth knowing."""
    lost = "as unknown tokens, or as white space and capitals that it does not keep"
    for source, each in losses.items():
        if each.share > limit and each.bytes > _TOLERATED_BYTES:
            raise UsageError(
                f'The tokenizer loses {each.share:.0%} of the text of source "{source}", {lost}. Use a byte-level one, '
                "such as lakemill fits without tokenizer.from and model.from, or raise tokenizer.max_lost_share."
            )
    return [
        f'The tokenizer loses {each.share:.1%} of the text of source "{source}", {lost}.'
        for source, each in losses.items()
        if each.share >= _WORTH_A_WARNING
    ]


def _keeps_every_byte(tokenizer: Tokenizer) -> bool:
    return (
        tokenizer.normalizer is None
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)
        and isinstance(tokenizer.decoder, decoders.ByteLevel)
        and all(tokenizer.token_to_id(byte) is not None for byte in pre_tokenizers.ByteLevel.alphabet())
    )


def _sample(splits: list[CuratedSlice]) -> Iterator[str]:
    """Draw from each split in proportion. Ids are hashes, so taking the lowest ones is a fair draw."""
    total = sum(split.text_bytes for split in splits)
    for split in splits:
        left = _SAMPLED_CHARACTERS * split.text_bytes / total
        for text in (text for rows in split.read() for text in rows["text"]):
            yield (start := (spoken(text.as_py()) if split.is_chat else text.as_py())[:_OF_ONE_DOCUMENT])
            if (left := left - len(start)) <= 0:
                break


def _bytes(characters: Counter[str]) -> int:
    return sum(len(character.encode()) * count for character, count in characters.items())
