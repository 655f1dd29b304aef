"""The first stage: do the upkeep that is due, check everything that can be checked, and pin the inputs."""

import logging
from typing import Any

from lakemill import extras
from lakemill.lineage.erasures import write_missing_spares
from lakemill.pipeline.graph import UPKEEP_HEADING, stage_named
from lakemill.pipeline.pins import write_pins
from lakemill.pipeline.runs import Run
from lakemill.pipeline.stage import CachedStage, Stage, StageContext
from lakemill.pipeline.stage_loading import load_stage
from lakemill.pipeline.suites import SUITES_PIN, has_suites, read_suites
from lakemill.pipeline.upkeep import keep_up
from lakemill.pipeline.variants import PRODUCTION_PIN
from lakemill.pipeline.verifying import check_before_work
from lakemill.registry import retraining, starts
from lakemill.registry.connection import RegistryUnreachable
from lakemill.registry.registry import Registry
from lakemill.storage.artifacts import Prepared
from lakemill.storage.home import Home
from lakemill.storage.outcome import Outcome

log = logging.getLogger(__name__)


class Prepare(Stage[None]):
    artifact = Prepared

    def run(self, context: StageContext[None]) -> Outcome:
        home = context.home
        current = Run.open(home, context.run_id)
        for spec in current.planned:
            extras.require_for(spec.code)
        problems = check_before_work(home, "the run")
        write_missing_spares(home)
        # Before the pins, so that it also happens while a source is broken.
        upkeep = "" if context.variant else keep_up(home)
        stages = {spec.name: load_stage(spec) for spec in current.planned if spec.name not in current.spec.given}
        warnings = _pin(current, stages)

        needed = any(stage.needs_champion for stage in stages.values())
        prepared = _pin_champion(home, context) if needed else Prepared()
        if prepared.no_branch:
            log.warning("%s", prepared.no_branch)
            warnings.append(prepared.no_branch)
        champion, relation = prepared.champion, "continuing from" if prepared.continues else "the champion is"
        start = prepared.recovery or (f"{relation} version {champion.version}" if champion else "")
        if context.variant:
            parent = f", continuing from version {prepared.parent.version}" if prepared.parent else ""
            start = f"variant {context.variant.name}{parent}"
        unsound = "the home needs repair: see `lakemill verify`" if problems else ""
        return Outcome(
            outputs={
                "champion": champion.version if champion else None,
                "recovery": prepared.recovery,
                "warnings": warnings,
            },
            details=prepared.model_dump(mode="json"),
            summary="; ".join(filter(None, [start, unsound, upkeep and UPKEEP_HEADING + upkeep])),
        )


def _pin(run: Run, stages: dict[str, Stage[Any]]) -> list[str]:
    """Store what each stage pins, and the suites if one needs them. Returns the warnings, once they are logged."""
    pins, warnings = {}, []
    for name, stage in stages.items():
        pinned = stage.pin(home := run.home_for(stage_named(name)))
        pins[name] = stage.pin_format.dump_python(pinned, mode="json")
        warnings += stage.warnings(home, pinned)
        if run.spec.variant and isinstance(stage, CachedStage) and stage.chooses_held_out:
            pins[name + PRODUCTION_PIN] = stage.pin_format.dump_python(stage.pin(run.production), mode="json")
    if has_suites(run.home) and any(stage.needs_suites for stage in stages.values()):
        suites = read_suites(run.home)
        pins[SUITES_PIN] = suites.model_dump(mode="json")
        warnings += suites.warnings
    write_pins(run, pins)
    for warning in warnings:
        log.warning("%s", warning)
    return warnings


def _pin_champion(home: Home, context: StageContext[None]) -> Prepared:
    if not home.root.is_local and not home.config.mlflow.tracking_uri:
        log.warning(
            "home is in S3, but the registry is a SQLite file under %s, which other machines cannot see. "
            "Set mlflow.tracking_uri to a shared server.",
            home.local_state,
        )
    try:
        if context.variant:
            return starts.of_variant(Registry(home), context.variant, context.attempt)
        return retraining.choose_start(Registry(home), context.attempt)
    except RegistryUnreachable as error:
        if home.config.retrain.mode == "continue":
            raise RegistryUnreachable(f"{error} retrain.mode is continue, so the run needs the champion.") from error
        log.warning("%s Training goes ahead; its metrics are kept, and `register` sends them.", error)
        return Prepared()
