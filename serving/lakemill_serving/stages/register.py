"""The `register` stage: complete the MLflow run, and add one version for the trained model."""

import json
import logging
from importlib.metadata import version as installed_version
from typing import Any

from lakemill import secrets
from lakemill.errors import LakemillError
from lakemill.pipeline.stage import Stage, StageContext
from lakemill.registry.model_records import (
    ModelRecord,
    note_versions,
    whole_model_record,
    write_model_record,
    write_variant_record,
)
from lakemill.registry.registry import ERASED_TAG, Registry, Version
from lakemill.registry.training_run import Provenance, TrainingRun
from lakemill.storage.artifacts import Curated, Evaluated, InUse, Registered, Tokenized, Trained, TrainingResult
from lakemill.storage.home import DATA_REPORT
from lakemill.storage.outcome import Outcome
from lakemill_serving.release.model_card import model_card
from lakemill_serving.release.packaging import log_model

log = logging.getLogger(__name__)


class Register(Stage[None]):
    artifact = Registered
    needs_champion = True

    def in_use(self, outcome: Outcome) -> InUse:
        return InUse()  # a variant's outcome is no `Registered`

    def run(self, context: StageContext[None]) -> Outcome:
        registry, record = Registry(context.home), _record(context)
        if context.variant:
            return _keep_variant(registry, context, record, context.variant.name)
        known = registry.only_version(record.model_id)
        stored = whole_model_record(context.home, record.model_id)
        if known is None or stored is None:
            write_model_record(context.home, record)
        elif (evaluated := _with_later_scores(stored.evaluated, record.evaluated)) != stored.evaluated:
            _complete_run(registry, context, record)
            write_model_record(context.home, stored.model_copy(update={"evaluated": evaluated}))
        version = known or _add_version(registry, context, record)
        note_versions(registry)
        summary = f"{registry.name} version {version.number}"
        if version.erased and not (context.parent and context.parent.erasures):
            # An erasure could not check it, but a run on what that erasure left has its fingerprint: it is clean.
            context.confirm_lease()
            registry.clear_erased(version)
            summary += ", no longer marked erased: training without the erased documents gives this very model"

        if version.mlflow_run_id:
            _name_run(registry, version.mlflow_run_id, record.run_id, version.number)
        result = Registered(
            model=registry.name,
            version=version.number,
            tracking_uri=secrets.scrub(registry.connection.uri),
            mlflow_run_id=version.mlflow_run_id,
            mlflow_url=registry.connection.run_url(version.mlflow_run_id),
        )
        return Outcome.of(result, reused=known is not None, summary=summary)


def _keep_variant(registry: Registry, context: StageContext[None], record: ModelRecord, name: str) -> Outcome:
    """Record a variant for lineage and in MLflow, without a version and without the text that it wrote."""
    evaluated = record.evaluated.model_copy(update={"samples": []})
    write_variant_record(context.home, name, record.model_copy(update={"evaluated": evaluated}))
    run_id, reason = _complete_run(registry, context, record).id, f"{name} is a variant, and gets no version"
    outputs = {"reason": reason, "mlflow_run_id": run_id, "mlflow_url": registry.connection.run_url(run_id)}
    return Outcome(outputs=outputs, idle=True, summary=reason)


def _name_run(registry: Registry, mlflow_run_id: str, run_id: str, version: int) -> None:
    """Put the version in the run's name, which charts show as their legend. A name that a user gave stays."""
    with registry.connection.client() as client:
        run = client.get_run(mlflow_run_id)
        if run.info.run_name == (first := run.data.tags.get("lakemill.run_id", run_id)[:200]):
            client.update_run(mlflow_run_id, name=f"v{version} {first}")


def _record(context: StageContext[None]) -> ModelRecord:
    parent = context.parent
    return ModelRecord(
        model_id=context.content_id(Trained),
        run_id=context.run_id,
        lakemill_version=installed_version("lakemill"),
        recipe=context.config.recipe(),
        fixed_inputs=context.result(TrainingResult).fixed_inputs,
        parent_version=parent.version if parent else None,
        parent_model_id=parent.model_id if parent else None,
        curated=context.result(Curated),
        tokenized=context.result(Tokenized),
        trained=context.result(Trained),
        evaluated=context.result(Evaluated),
        config=secrets.hide(context.config.plain()),
    )


def _with_later_scores(stored: Evaluated, now: Evaluated) -> Evaluated:
    """Add the scores that were asked for after the version was registered."""
    later: dict[str, Any] = {"head_scores": stored.head_scores or now.head_scores}
    if now.suites and now.suites != stored.suites:
        later |= {"reference": now.reference, "tasks": now.tasks, "suites": now.suites}
    return stored.model_copy(update=later)


def _complete_run(registry: Registry, context: StageContext[None], record: ModelRecord) -> TrainingRun:
    """Send the model's MLflow run whatever training could not, and the evaluation."""
    trained = record.trained
    data = record.curated, record.tokenized
    provenance = Provenance(record.model_id, record.run_id, record.parent_version, *data, context.variant)
    tracked = TrainingRun(registry.connection, provenance)
    with context.home.locate(trained.metrics).open() as lines:
        tracked.log_metrics((row.pop("step"), row) for row in map(json.loads, lines))
    tracked.log_metrics([(trained.steps, record.scores())])
    tracked.log_checkpoints(trained.checkpoints, only=True)
    tracked.set_status("FINISHED")
    return tracked


def _log_data_report(registry: Registry, context: StageContext[None], mlflow_run_id: str) -> None:
    try:
        page = context.data_report()
    except LakemillError as error:
        log.warning("The version is registered without its data report. %s", error)
        return
    with registry.connection.client() as client:
        client.log_text(mlflow_run_id, page, DATA_REPORT)


def _add_version(registry: Registry, context: StageContext[None], record: ModelRecord) -> Version:
    tracked = _complete_run(registry, context, record)
    card = model_card(context.home, record, context.name_documents)
    log_model(registry.connection, tracked.id, context.home.locate(record.trained.export).fetch())
    with registry.connection.client() as client:
        client.log_text(tracked.id, card, "model_card.md")
        client.log_dict(tracked.id, {"samples": [s.model_dump() for s in record.evaluated.samples]}, "samples.json")
    _log_data_report(registry, context, tracked.id)
    inherited = {ERASED_TAG: context.parent.erasures} if context.parent and context.parent.erasures else {}
    context.confirm_lease()
    # One call makes the version with the tag that a retry looks for, so there is never a second.
    return registry.add(f"{tracked.artifact_uri}/model", tracked.id, record.tags() | inherited, card)
