"""The `evaluate` stage: the export's bits per byte on held-out documents, and a few samples."""

import math
from typing import Any

from lakemill.artifacts import Curated, Evaluated, Sample, Trained
from lakemill.errors import LakemillError
from lakemill.stage import Outcome, StageContext

VERSION = 1


def identity(context: StageContext) -> dict[str, Any]:
    return {
        "model": context.upstream["train"].content_id,
        "held_out": context.upstream["curate"].read(Curated).held_out_id,
        "evaluate": context.config.evaluate.plain(),
    }


def run(context: StageContext) -> Outcome:
    from lakemill_serving.held_out import held_out_documents
    from lakemill_serving.lakemill_generation import generate
    from lakemill_serving.loading import best_device, load_folder
    from lakemill_serving.scoring import score, source_masks

    settings = context.config.evaluate
    export = context.home.locate(context.upstream["train"].read(Trained).export)
    loaded = load_folder(export.fetch(), "the new model", device=best_device())
    documents = held_out_documents(context)
    scores = score(loaded, documents, context.config.train.seq_len)
    if not math.isfinite(scores.bits_per_byte()):
        raise LakemillError("The model gives no finite score on held-out text: training diverged. Lower train.lr.")

    samples = [
        Sample(prompt=prompt, text=generate(loaded.model, loaded.tokenizer, prompt, 40, seed=seed))
        for seed, prompt in enumerate(settings.prompts)
    ]
    head_scores = {}
    if settings.head_scores:
        from lakemill_serving.interpret.detection import head_scores as score_heads

        head_scores = score_heads(loaded.model.cpu(), loaded.tokenizer)
    result = Evaluated(
        bits_per_byte=scores.bits_per_byte(),
        by_source={name: scores.bits_per_byte(mask) for name, mask in source_masks(documents).items()},
        loss=scores.loss,
        documents=len(documents),
        bytes=int(scores.bytes.sum()),
        samples=samples,
        head_scores=head_scores,
    )
    summary = f"{result.bits_per_byte:.3f} bits per byte on {result.documents:,} held-out documents"
    return Outcome.of(result, internal=("samples", "head_scores"), summary=summary)
