"""Scoring a model on raw text, in bits: over bytes, a measure that does not depend on the tokenizer."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from lakemill.progress import progress
from lakemill_serving.evaluation.scores import PASSAGE_CHARACTERS, DocumentScore, passages
from lakemill_serving.loading import LoadedModel

_LOGITS_PER_BATCH = 1 << 23
_LOGITS_PER_GPU_BATCH = 1 << 28


def score_texts(loaded: LoadedModel, texts: Sequence[str], window: int) -> list[DocumentScore]:
    """Score texts, each read after an end-of-document token and in windows that do not overlap."""
    encoded = loaded.tokenizer(
        list(texts), add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
    )
    sequences = [torch.tensor([loaded.tokenizer.eos_token_id, *ids]) for ids in encoded["input_ids"]]
    scores = []
    all_nats = _token_nats(loaded, sequences, min(window, loaded.context))
    for text, offsets, nats in zip(texts, encoded["offset_mapping"], all_nats, strict=True):
        count = len(passages(text))
        passage = (np.array([start for start, _ in offsets], dtype=np.int64) // PASSAGE_CHARACTERS).clip(max=count - 1)
        bits, tokens = np.bincount(passage, nats, count) / math.log(2), np.bincount(passage, minlength=count)
        scores.append(DocumentScore(bits=bits.tolist(), tokens=tokens.tolist()))
    return scores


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
