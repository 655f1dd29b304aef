"""FP8 weight sync against bf16: the payload's size, and the bits per byte of the model that the server builds from it.

The text is the start of Python's language reference, from `pydoc_data`. The seconds are single runs.
"""

import json
import time
from pydoc_data.topics import topics

import torch

from lakemill.weight_sync import codec
from lakemill_serving.evaluation.held_out import HeldOutDocument
from lakemill_serving.evaluation.scoring import score
from lakemill_serving.loading import LoadedModel, load_model
from lakemill_serving.server.preview import build_preview

MODEL = "openai-community/gpt2"
DOCUMENTS, CHARACTERS = 24, 1200


def main():
    texts = [text for _, text in sorted(topics.items()) if len(text) > 2 * CHARACTERS][:DOCUMENTS]
    documents = [
        HeldOutDocument(str(n), "reference", " ".join(text.split())[:CHARACTERS]) for n, text in enumerate(texts)
    ]
    original = load_model(MODEL)
    tokenizer = json.loads(original.tokenizer.backend_tokenizer.to_str())
    description = codec.PayloadMetadata(step=1, config=original.model.config.to_dict(), tokenizer=tokenizer)
    # The trainer gathers in bf16 under either precision.
    tensors = [
        (name, each.detach().to(torch.bfloat16).float().numpy()) for name, each in original.model.named_parameters()
    ]

    exact = score(original, documents).bits_per_byte()
    print(f"fp32  {exact:.4f} bits per byte on {sum(len(each.text.encode()) for each in documents):,} bytes")
    sizes, scores = {}, {}
    for precision in ("bf16", "fp8"):
        began = time.perf_counter()
        payload = codec.encode(tensors, description, precision)
        digest = codec.digest(payload)
        encoded = time.perf_counter()
        model = build_preview(payload, digest, "cpu").model
        loaded = time.perf_counter()
        model.set_attn_implementation("sdpa")  # scoring pads its batches, where the server packs them
        sizes[precision] = len(payload)
        scores[precision] = score(LoadedModel(model, original.tokenizer, precision), documents).bits_per_byte()
        print(
            f"{precision:5} {scores[precision]:.4f} bits per byte ({scores[precision] / exact - 1:+.2%} on fp32), "
            f"{len(payload) / 1e6:.1f} MB, {encoded - began:.1f} s to encode, {loaded - encoded:.1f} s to load"
        )
    change = scores["fp8"] / scores["bf16"] - 1
    print(f"fp8 against bf16: {sizes['fp8'] / sizes['bf16']:.1%} of the size, bits per byte {change:+.2%}")


if __name__ == "__main__":
    main()
