"""Encoding conversations for a shard, and checking beforehand that a tokenizer's template can teach them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lakemill.chat.encoding import ChatEncoder
from lakemill.chat.template import TemplateRefusal
from lakemill.chat.transcript import messages_in
from lakemill.errors import UsageError
from lakemill_etl.tokenizing.folder import TokenizerFiles

_REMEDY = (
    "Set tokenizer.chat_template to plain, which puts a heading above each turn and the end token after each answer, "
    "or to a file with a Jinja template."
)


@dataclass(frozen=True)
class EncodedConversations:
    ids: np.ndarray
    mask: np.ndarray  # a byte for each id
    offsets: np.ndarray  # where each conversation begins: [conversations + 1]


def encode_conversations(files: TokenizerFiles, transcripts: list[str], end: int) -> EncodedConversations:
    """A conversation that the template refuses becomes the end token alone, which no training reads."""
    ids, masks = [], []
    for transcript in transcripts:
        try:
            encoded = _encoder(files).encode(messages_in(transcript))
            ids.append(encoded.ids)
            masks.append(encoded.mask)
        except TemplateRefusal:
            ids.append(np.array([end]))
            masks.append(np.zeros(1, bool))
    return EncodedConversations(np.concatenate(ids), np.concatenate(masks), np.cumsum([0, *map(len, ids)]))


def why_refused(files: TokenizerFiles, transcript: str) -> str | None:
    try:
        _encoder(files).encode(messages_in(transcript))
    except TemplateRefusal as refusal:
        return str(refusal)
    return None


def turn_end(files: TokenizerFiles) -> int | None:
    """Find the token that ends an answer, if the tokenizer has a template that works."""
    try:
        return encoder.turn_end() if (encoder := files.chat_encoder()) else None
    except TemplateRefusal:
        return None


def check_template(files: TokenizerFiles, name: str, source: str) -> None:
    """Refuse a pretrained tokenizer that cannot teach the conversations of a source."""
    try:
        if (encoder := files.chat_encoder()) is None:
            raise UsageError(f'Source "{source}" holds conversations, but {name} has no chat template. {_REMEDY}')
        if encoder.turn_end() is None:
            raise TemplateRefusal("it puts no special token after an answer, so a model could not learn to stop")
    except TemplateRefusal as refusal:
        raise UsageError(f"The chat template of {name} cannot be used: {refusal}. {_REMEDY}") from None


def template_warnings(files: TokenizerFiles, name: str) -> Iterator[str]:
    if not _encoder(files).opens_answers():
        yield (
            f"The chat template of {name} ignores add_generation_prompt, so a prompt stops short of where answers "
            "begin in training, and the model may answer badly. Set tokenizer.chat_template to a corrected file."
        )


@lru_cache(maxsize=1)
def _encoder(files: TokenizerFiles) -> ChatEncoder:
    encoder = files.chat_encoder()
    assert encoder  # `check_template` has seen to it
    return encoder
