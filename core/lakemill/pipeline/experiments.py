"""`lakemill experiment`: a variant for each combination of some settings, all on the same data, and their ranking."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lakemill.config import Config
from lakemill.errors import Interrupted, LakemillError
from lakemill.pipeline.engine import begin_run
from lakemill.pipeline.grid import Combination, combinations
from lakemill.pipeline.runner import run_stages
from lakemill.pipeline.runs import Run, new_run_id
from lakemill.pipeline.suites import pinned_suites
from lakemill.pipeline.variants import as_variant, production_config
from lakemill.providers.loading import load_serving, load_training
from lakemill.providers.serving import Entrant
from lakemill.registry.experiment_run import ExperimentRun
from lakemill.registry.model_records import read_variant_record
from lakemill.registry.registry import CHAMPION, Registry
from lakemill.storage import Location
from lakemill.storage.artifacts import Curated, Record
from lakemill.storage.home import Home
from lakemill.storage.records import read_hint
from lakemill.storage.variants import Membership
from lakemill.storage.verdicts import Ranking

log = logging.getLogger(__name__)


class Failure(Record):
    name: str
    set: dict[str, Any]
    error: str


class ExperimentResult(Ranking):
    name: str
    failed: list[Failure]
    adopt: list[str]  # the overrides that make a production run train the best variant
    page: str
    mlflow_run_id: str


def experiment(
    name: str, file: Path, overrides: Sequence[str], vary: Sequence[str], seeds: int = 1
) -> ExperimentResult:
    production = production_config(file, overrides)
    grid = combinations(name, file, overrides, vary, seeds, production)
    home, training = Home.open(production), load_training()
    for combination in grid:
        with combination.blamed():
            training.check_layout(Home(combination.trials[0].config))

    with home.lease(f"experiment-{name}", f"the experiment {name}", wait=False):
        shared = _unfinished(home, name) or _begin(home, name)
        entrants, failed = _run_all(grid, production, shared)
        tracked = ExperimentRun(Registry(home).connection, shared.mlflow_run_id)
        if not entrants:
            tracked.end("FAILED")
            _state_file(home, name).delete()
            raise LakemillError(f"Every variant failed. The first, {failed[0].name}: {failed[0].error}")
        suites = pinned_suites(Run.open(home, shared.data_run))
        ranking, html = load_serving().rank(home, suites, name, entrants, [each.name for each in failed])
        page, best = home.reports / f"experiment-{name}.html", ranking.variants[0]
        page.write_bytes(html.encode())
        tracked.log_ranking(best.name, best.bits_per_byte, ranking.model_dump(mode="json"), html)
        tracked.end("FINISHED")
        _state_file(home, name).delete()
    adopt = next(each.overrides for each in grid if each.name == best.name)
    about = {"failed": failed, "adopt": adopt, "page": page.uri, "mlflow_run_id": shared.mlflow_run_id}
    return ExperimentResult.model_validate(ranking.model_dump() | about | {"name": name})


def _state_file(home: Home, name: str) -> Location:
    """It is there from when the experiment has its data until it has its ranking."""
    return home.pipeline / "experiments" / f"{name}.json"


def _unfinished(home: Home, name: str) -> Membership | None:
    shared = read_hint(_state_file(home, name), Membership)
    if shared is None:
        return None
    if shared.data_run not in {run.spec.run_id for run in Run.newest_first(home)}:
        log.warning("The data that %s began with has been erased or freed, so it begins again.", name)
        return None
    log.info("Going on with %s, on the data that it began with.", name)
    return shared


def _begin(home: Home, name: str) -> Membership:
    """Settle the documents and the champion, so that neither changes between two variants."""
    config, variant = as_variant(name, home.config, home.config)
    data = begin_run(config, new_run_id(), Curated.stage, variant=variant)
    if error := run_stages(data)[1]:
        raise error
    registry = Registry(home)
    champion = registry.by_alias(CHAMPION)
    shared = Membership(
        name=name,
        data_run=data.spec.run_id,
        champion=champion.number if champion else None,
        mlflow_run_id=ExperimentRun.of(registry.connection, name, data.spec.run_id).id,
    )
    _state_file(home, name).write_bytes(shared.model_dump_json().encode())
    return shared


def _run_all(grid: list[Combination], production: Config, shared: Membership) -> tuple[list[Entrant], list[Failure]]:
    """Run every trial. One that has finished before is all cached, and one that was cut short resumes."""
    home, entrants, failed = Home(production), [], []
    ingested = Run.open(home, shared.data_run).ingest_records()
    for position, combination in enumerate(grid, 1):
        models = []
        for trial in combination.trials:
            log.info("\n%s (%d of %d): %s", trial.name, position, len(grid), " ".join(trial.overrides))
            config, variant = as_variant(trial.name, trial.config, production)
            variant = variant.model_copy(update={"experiment": shared})
            _, error = run_stages(begin_run(config, new_run_id(), variant=variant, given=list(ingested)), ingested)
            if isinstance(error, Interrupted):
                raise error
            if error:
                log.warning("%s failed, and the others go on. %s", trial.name, error)
                failed.append(Failure(name=trial.name, set=combination.values, error=str(error)))
            elif record := read_variant_record(home, trial.name):
                models.append(record)
        if len(models) == len(combination.trials):  # the mean of only the seeds that survived would flatter it
            entrants.append(Entrant(combination.name, combination.values, models))
    return entrants, failed
