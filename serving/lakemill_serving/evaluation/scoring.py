"""Scoring a model on raw text and on answers, in bits: over bytes, a measure that does not depend on the tokenizer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from lakemill.chat.encoding import ChatEncoder, template_with_headings
from lakemill.chat.template import FIXED_DATE, ChatTemplate, TemplateRefusal, named_tokens, template_in
from lakemill.chat.transcript import messages_in
from lakemill.progress import progress
from lakemill_serving.evaluation.held_out import Document
from lakemill_serving.evaluation.scores import PASSAGE_CHARACTERS, DocumentScore, passages
from lakemill_serving.lakemill_generation import opening_ids
from lakemill_serving.loading import LoadedModel

_LOGITS_PER_BATCH = 1 << 23
_LOGITS_PER_GPU_BATCH = 1 << 28


@dataclass(frozen=True)
class _Reading:
    """A document's tokens, and which of them are scored."""

    ids: torch.Tensor
    scored: np.ndarray | slice  # among all but the first
    offsets: np.ndarray  # where each of those begins in the scored text


def score_documents(loaded: LoadedModel, documents: Sequence[Document], window: int) -> list[DocumentScore]:
    """Score texts, and the answers of conversations. Each is read in windows that do not overlap."""
    texts = _of_texts(loaded, [each.text for each in documents if not each.transcript])
    conversations = _of_conversations(loaded, (each.transcript for each in documents if each.transcript))
    readings = [next(conversations if each.transcript else texts) for each in documents]
    all_nats, scores = _token_nats(loaded, [each.ids for each in readings], min(window, loaded.context)), []
    for document, reading, nats in zip(documents, readings, all_nats, strict=True):
        count = len(passages(document.text))
        passage = (reading.offsets // PASSAGE_CHARACTERS).clip(max=count - 1)
        bits = np.bincount(passage, nats[reading.scored], count) / math.log(2)
        scores.append(DocumentScore(bits=bits.tolist(), tokens=np.bincount(passage, minlength=count).tolist()))
    return scores


def _of_texts(loaded: LoadedModel, texts: list[str]) -> Iterator[_Reading]:
    """Begin each text as the tokenizer does, or else after an end-of-document token."""
    encoded = loaded.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
    opening = opening_ids(loaded.tokenizer) or [loaded.tokenizer.eos_token_id]
    for ids, spans in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        offsets = np.array([start for start, _ in spans], np.int64)
        yield _Reading(torch.tensor([*opening, *ids]), slice(len(opening) - 1, None), offsets)


def _of_conversations(loaded: LoadedModel, transcripts: Iterable[str]) -> Iterator[_Reading]:
    """Use the model's own template. Where it has none, or that refuses, it reads the turns under plain headings."""
    tokenizer, config = loaded.tokenizer.backend_tokenizer, loaded.tokenizer_config

    @cache
    def encoder(source: str) -> ChatEncoder:
        return ChatEncoder(tokenizer.to_str(), ChatTemplate(source, named_tokens(config), lambda: FIXED_DATE))

    plain = template_with_headings(tokenizer)
    for messages in map(messages_in, transcripts):
        try:
            encoded = encoder(template_in(config) or plain).encode(messages)
        except TemplateRefusal:
            encoded = encoder(plain).encode(messages)
        yield _Reading(torch.from_numpy(encoded.ids), encoded.mask[1:], encoded.offsets)


@torch.inference_mode()
def _token_nats(loaded: LoadedModel, sequences: list[torch.Tensor], window: int) -> list[np.ndarray]:
    model = loaded.model
    nats = [np.zeros(len(sequence) - 1) for sequence in sequences]
    spans = [
        (min(window, len(values) - start), index, start)
        for index, values in enumerate(nats)
        for start in range(0, len(values), window)
    ]
    logits_per_batch = _LOGITS_PER_BATCH if model.device.type == "cpu" else _LOGITS_PER_GPU_BATCH
    done = 0
    with progress(f"scoring {loaded.name}", sum(map(len, nats))) as report:
        for batch in _batches(sorted(spans, reverse=True), logits_per_batch // model.config.vocab_size):
            # Padding follows the text, where causal attention cannot see it.
            pieces = [sequences[index][start : start + length + 1] for length, index, start in batch]
            ids = pad_sequence(pieces, batch_first=True).to(model.device)
            logits = model(ids[:, :-1], use_cache=False).logits
            losses = cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
            for row, (length, index, start) in zip(losses.view(len(batch), -1).cpu().numpy(), batch, strict=True):
                nats[index][start : start + length] = row[:length]
                done += length
            report(done)
    return nats


def _batches(longest_first: list[tuple[int, int, int]], tokens: int) -> Iterator[list[tuple[int, int, int]]]:
    position = 0
    while position < len(longest_first):
        count = max(tokens // longest_first[position][0], 1)
        yield longest_first[position : position + count]
        position += count
