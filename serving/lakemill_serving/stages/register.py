"""The `register` stage: complete the MLflow run, and add one version for the trained model."""

import json
import logging
from importlib.metadata import version as installed_version

from lakemill import extras, secrets
from lakemill.artifacts import Curated, Evaluated, Tokenized, Trained
from lakemill.erasures import ERASED
from lakemill.errors import LakemillError
from lakemill.home import DATA_REPORT
from lakemill.model_records import ModelRecord, read_model_record, write_model_record
from lakemill.stage import Outcome, StageContext
from lakemill.tracking.registry import Registry, Version
from lakemill.tracking.training_run import MODEL_ID_TAG, TrainingRun
from lakemill_serving.model_card import model_card
from lakemill_serving.packaging import log_model

log = logging.getLogger(__name__)


def run(context: StageContext) -> Outcome:
    registry, record = Registry(context.home), _record(context)
    known = registry.by_model_id(record.model_id)
    stored = read_model_record(context.home, record.model_id)
    if known is None or stored is None:
        write_model_record(context.home, record)
    elif record.evaluated.head_scores and not stored.evaluated.head_scores:
        # Asked for after the version was registered.
        _complete_run(registry, context, record)
        write_model_record(context.home, stored.model_copy(update={"evaluated": record.evaluated}))
    version = known or _add_version(registry, context, record)

    ui = registry.connection.ui_url
    url = ui and f"{ui}/#/experiments/{registry.connection.experiment_id()}/runs/{version.mlflow_run_id}"
    outputs = {
        "model": registry.name,
        "version": version.number,
        "tracking_uri": secrets.scrub(registry.connection.uri),
        "mlflow_run_id": version.mlflow_run_id,
        "mlflow_url": url,
    }
    return Outcome(outputs=outputs, reused=known is not None, summary=f"{registry.name} version {version.number}")


def _record(context: StageContext) -> ModelRecord:
    upstream, parent = context.upstream, context.parent
    return ModelRecord(
        model_id=upstream["train"].content_id,
        run_id=context.run_id,
        lakemill_version=installed_version("lakemill"),
        recipe=context.config.recipe(),
        fixed_inputs=upstream["train"].details["fixed_inputs"],
        parent_version=parent.version if parent else None,
        parent_model_id=parent.model_id if parent else None,
        curated=upstream["curate"].read(Curated),
        tokenized=upstream["tokenize"].read(Tokenized),
        trained=upstream["train"].read(Trained),
        evaluated=upstream["evaluate"].read(Evaluated),
    )


def _complete_run(registry: Registry, context: StageContext, record: ModelRecord) -> TrainingRun:
    """Send whatever training could not, and the evaluation."""
    trained, evaluated = record.trained, record.evaluated
    tracked = TrainingRun(registry.connection, context, record.model_id)
    with context.home.locate(trained.metrics).open() as lines:
        tracked.log_metrics((row.pop("step"), row) for row in map(json.loads, lines))
    by_source = {f"bits_per_byte/{source}": value for source, value in evaluated.by_source.items()}
    scores = {"bits_per_byte": evaluated.bits_per_byte, "held_out_loss": evaluated.loss}
    tracked.log_metrics([(trained.steps, scores | by_source | evaluated.head_scores)])
    tracked.log_checkpoints(trained.checkpoints, only=True)
    tracked.set_status("FINISHED")
    return tracked


def _log_data_report(registry: Registry, context: StageContext, mlflow_run_id: str) -> None:
    try:
        page = extras.load("lakemill_etl.report").render(context.home, context.upstream)
    except LakemillError as error:
        log.warning("The version is registered without its data report. %s", error)
        return
    with registry.connection.client() as client:
        client.log_text(mlflow_run_id, page, DATA_REPORT)


def _add_version(registry: Registry, context: StageContext, record: ModelRecord) -> Version:
    tracked = _complete_run(registry, context, record)
    card = model_card(context.home, record)
    log_model(registry.connection, tracked.id, context.home.locate(record.trained.export).fetch())
    with registry.connection.client() as client:
        client.log_text(tracked.id, card, "model_card.md")
        client.log_dict(tracked.id, {"samples": [s.model_dump() for s in record.evaluated.samples]}, "samples.json")
    _log_data_report(registry, context, tracked.id)
    curated = record.curated
    tags = {
        MODEL_ID_TAG: record.model_id,
        "bits_per_byte": repr(record.evaluated.bits_per_byte),
        "iceberg.table": curated.table,
        "iceberg.snapshot_id": curated.snapshot_id,
        "iceberg.raw_snapshot_id": curated.raw_snapshot_id,
        "parent_version": record.parent_version,
        ERASED: (context.parent and context.parent.erasures) or None,
        **{f"kafka.offsets.{source}": json.dumps(offsets)[:5000] for source, offsets in curated.kafka_offsets.items()},
    }
    context.confirm_lease()
    # One call makes the version with the tag that a retry looks for, so there is never a second.
    given = {key: str(value) for key, value in tags.items() if value is not None}
    return registry.add(f"{tracked.artifact_uri}/model", tracked.id, given, card)
