"""The `evaluate` stage: the export's scores on held-out documents, reference text and tasks, and a few samples."""

from typing import Any

from lakemill.errors import UsageError
from lakemill.pipeline.cache import write_manifest
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage import CachedStage, Erasing, StageContext
from lakemill.storage.artifacts import Curated, Evaluated, Trained
from lakemill.storage.outcome import Outcome

_NOT_HASHED = {"reference", "tasks", "gpus"}  # the first two enter by their content


class EvaluateModel(CachedStage[None]):
    artifact = Evaluated
    version = 1
    needs_suites = True

    def identity(self, context: StageContext[None]) -> dict[str, Any]:
        return {
            "model": context.content_id(Trained),
            "held_out": context.result(Curated).held_out_id,
            "evaluate": context.config.evaluate.hashed(exclude=_NOT_HASHED),
            **context.suites().identity(),
        }

    def run(self, context: StageContext[None]) -> Outcome:
        from lakemill_serving.evaluation import contenders
        from lakemill_serving.evaluation.held_out import HeldOut
        from lakemill_serving.evaluation.measuring import Material, measure
        from lakemill_serving.references import ModelFolder

        home, suites = context.home, context.suites()
        held_out = HeldOut.sample(home, held_out_files(context))
        if not held_out.documents:
            raise UsageError(
                "No document is held out, so the model cannot be scored. Raise curate.validation_fraction."
            )
        export = ModelFolder(context.result(Trained).export, context.config.s3)
        erased = bool(context.parent and context.parent.erasures)
        model = contenders.of_folder(home, export, "the new model", context.content_id(Trained), erased)
        measured = measure(home, model, Material.of(home, held_out, suites), afresh=context.forced)
        scores, text = measured.summary(held_out), measured.held_out
        assert text and scores.bits_per_byte is not None
        head_scores = {}
        if context.config.evaluate.head_scores:
            from lakemill_serving.interpret.detection import head_scores as score_heads

            loaded = model.load(device="cpu", precision="fp32")
            head_scores = score_heads(loaded.model, loaded.tokenizer)
        result = Evaluated(
            bits_per_byte=scores.bits_per_byte,
            by_source=scores.by_source,
            loss=text.loss,
            documents=len(held_out.documents),
            bytes=int(text.bytes.sum()),
            reference=scores.reference,
            tasks=scores.tasks,
            suites=suites.identity(),
            samples=measured.samples,
            head_scores=head_scores,
        )
        figures = [f"{result.bits_per_byte:.3f} bits per byte on {result.documents:,} held-out documents"]
        figures += [f"{scores.reference:.3f} on the reference text"] if scores.reference is not None else []
        figures += [f"{task.name} {task.metric} {scores.tasks[task.name][task.metric]:.3f}" for task in suites.tasks]
        return Outcome.of(result, summary="; ".join(figures))

    def erase(self, stored: StoredResults, erasing: Erasing) -> None:
        """Drop the samples of every model that may recite an erased document."""
        for file, manifest in stored.manifests():
            if manifest.identity["model"] not in erasing.clean_models:
                write_manifest(file, manifest.model_copy(update={"outcome": _without_samples(manifest.outcome)}))
        for run, record in stored.records():
            model_id = run.records()[Trained.stage].outcome.content_id
            if model_id not in erasing.clean_models and record.outcome.read(Evaluated).samples:
                run.save(stored.stage, record.model_copy(update={"outcome": _without_samples(record.outcome)}))


def held_out_files(context: StageContext[None]) -> list[str]:
    return [*context.result(Curated).held_out_files, *context.result(Trained).held_out_files]


def _without_samples(outcome: Outcome) -> Outcome:
    return outcome.holding(outcome.read(Evaluated).model_copy(update={"samples": []}))
