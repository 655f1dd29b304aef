"""The `evaluate` stage: the export's bits per byte on held-out documents, and a few samples."""

import math
from typing import Any

from lakemill.errors import LakemillError
from lakemill.pipeline.cache import write_manifest
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage import CachedStage, Erasing, StageContext
from lakemill.storage.artifacts import Curated, Evaluated, GeneratedText, Trained
from lakemill.storage.outcome import Outcome


class EvaluateModel(CachedStage[None]):
    artifact = Evaluated
    version = 1

    def identity(self, context: StageContext[None]) -> dict[str, Any]:
        return {
            "model": context.content_id(Trained),
            "held_out": context.result(Curated).held_out_id,
            "evaluate": context.config.evaluate.hashed(),
        }

    def run(self, context: StageContext[None]) -> Outcome:
        from lakemill_serving.evaluation.held_out import held_out_documents
        from lakemill_serving.evaluation.scoring import score, source_masks
        from lakemill_serving.lakemill_generation import generate
        from lakemill_serving.loading import best_device, load_folder

        settings = context.config.evaluate
        export = context.home.locate(context.result(Trained).export)
        loaded = load_folder(export.fetch(), "the new model", device=best_device())
        documents = held_out_documents(context)
        scores = score(loaded, documents, context.config.train.seq_len)
        if not math.isfinite(scores.bits_per_byte()):
            raise LakemillError("The model gives no finite score on held-out text: training diverged. Lower train.lr.")

        samples = [
            GeneratedText(prompt=prompt, text=generate(loaded.model, loaded.tokenizer, prompt, 40, seed=seed))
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
        return Outcome.of(result, summary=summary)

    def erase(self, stored: StoredResults, erasing: Erasing) -> None:
        """Drop the samples of every model that may recite an erased document."""
        for file, manifest in stored.manifests():
            if manifest.identity["model"] not in erasing.clean_models:
                write_manifest(file, manifest.model_copy(update={"outcome": _without_samples(manifest.outcome)}))
        for run, record in stored.records():
            model_id = run.records()[Trained.stage].outcome.content_id
            if model_id not in erasing.clean_models and record.outcome.read(Evaluated).samples:
                run.save(stored.stage, record.model_copy(update={"outcome": _without_samples(record.outcome)}))


def _without_samples(outcome: Outcome) -> Outcome:
    return outcome.holding(outcome.read(Evaluated).model_copy(update={"samples": []}))
