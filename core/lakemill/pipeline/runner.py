"""The local runner: the whole graph in this process, one stage after another."""

import os
from collections.abc import Mapping, Sequence

from lakemill.config import Config
from lakemill.errors import LakemillError
from lakemill.pipeline.config_file import load_config
from lakemill.pipeline.engine import begin_run, run_stage
from lakemill.pipeline.runs import Run, RunResult, StageRecord, new_run_id


def run(
    config: Config | str | os.PathLike[str] = "lakemill.yaml", *, until: str | None = None, force: Sequence[str] = ()
) -> RunResult:
    """Run a pipeline here. Raises LakemillError if a stage fails; running again continues from finished work."""
    config = config if isinstance(config, Config) else load_config(config)
    result, error = run_stages(begin_run(config, new_run_id(), until, [force] if isinstance(force, str) else force))
    if error:
        raise error
    return result


def run_stages(current: Run, given: Mapping[str, StageRecord] | None = None) -> tuple[RunResult, LakemillError | None]:
    """Run the planned stages, but for the `given` ones, until one fails. Returns its error beside the result."""
    records = {}
    for stage in current.planned:
        if given and stage.name in given:
            records[stage.name] = given[stage.name]
            current.save(stage.name, given[stage.name])
            continue
        try:
            records[stage.name] = run_stage(current, stage)
        except LakemillError as error:
            stored = current.records().get(stage.name)
            records[stage.name] = StageRecord(
                status="failed", seconds=stored.seconds if stored else 0, error=str(error)
            )
            return current.result(records), error
    return current.result(records), None
