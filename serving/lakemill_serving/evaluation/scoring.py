"""Scoring a model on raw text, in bits per byte: a measure that does not depend on the tokenizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from lakemill.progress import progress
from lakemill_serving.evaluation.held_out import HeldOutDocument
from lakemill_serving.loading import LoadedModel

PASSAGE_CHARACTERS = 512
_LOGITS_PER_BATCH = 1 << 23
_LOGITS_PER_GPU_BATCH = 1 << 29


@dataclass(frozen=True)
class Scores:
    """A model's bits for each passage of the text. Passages are cut by characters, so two models' scores pair up."""

    bits: np.ndarray
    bytes: np.ndarray
    document: np.ndarray  # the index of the passage's document
    tokens: int

    def bits_per_byte(self, documents: np.ndarray | None = None) -> float:
        """Divide the bits by the bytes, over all documents or over those that a mask selects."""
        chosen = slice(None) if documents is None else documents[self.document]
        return float(self.bits[chosen].sum() / self.bytes[chosen].sum())

    @property
    def loss(self) -> float:
        return float(self.bits.sum() * math.log(2) / self.tokens)


def score(loaded: LoadedModel, documents: Sequence[HeldOutDocument], window: int | None = None) -> Scores:
    """Score documents, each read after an end-of-document token and in windows that do not overlap."""
    limit = loaded.model.config.max_position_embeddings
    encoded = loaded.tokenizer(
        [document.text for document in documents],
        add_special_tokens=False,
        split_special_tokens=True,
        return_offsets_mapping=True,
    )
    sequences = [torch.tensor([loaded.tokenizer.eos_token_id, *ids]) for ids in encoded["input_ids"]]
    nats = _token_nats(loaded, sequences, min(window or limit, limit))

    bits, sizes, owners = [], [], []
    for index, (document, offsets) in enumerate(zip(documents, encoded["offset_mapping"], strict=True)):
        starts = range(0, len(document.text), PASSAGE_CHARACTERS)
        passage = np.array([start for start, _ in offsets], dtype=np.int64) // PASSAGE_CHARACTERS
        bits.append(np.bincount(passage.clip(max=len(starts) - 1), nats[index], len(starts)) / math.log(2))
        sizes += [len(document.text[start : start + PASSAGE_CHARACTERS].encode()) for start in starts]
        owners += [index] * len(starts)
    return Scores(np.concatenate(bits), np.array(sizes), np.array(owners), tokens=sum(map(len, nats)))


def source_masks(documents: Sequence[HeldOutDocument]) -> dict[str, np.ndarray]:
    sources = np.array([document.source for document in documents])
    return {str(name): sources == name for name in np.unique(sources)}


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
