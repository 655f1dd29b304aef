"""The first stage: check everything that can be checked, and pin what the run will use."""

import logging

from lakemill import extras, retraining
from lakemill.artifacts import Champion
from lakemill.graph import stages_until
from lakemill.home import Home
from lakemill.runs import Run
from lakemill.stage import Outcome, StageContext
from lakemill.tracking.connection import RegistryUnreachable
from lakemill.tracking.registry import Registry

log = logging.getLogger(__name__)


def run(context: StageContext) -> Outcome:
    home = context.home
    current = Run.open(home, context.run_id)
    modules = {stage.name: extras.load(stage.module) for stage in stages_until(current.spec.until)}
    for name, module in modules.items():
        if hasattr(module, "pin"):
            current.pin_file(name).write_json(module.pin(home))

    # The champion decides the tokenizer of a continued model, so the stages from there on depend on it.
    champion = _pin_champion(home, context) if "fit_tokenizer" in modules else None
    continues = retraining.continues_from(champion, home.config)
    summary = f"{'continuing from' if continues else 'the champion is'} version {champion.version}" if champion else ""
    return Outcome(
        outputs={"champion": champion.version if champion else None},
        details={"champion": champion.model_dump(mode="json") if champion else None, "continues": continues},
        summary=summary,
    )


def _pin_champion(home: Home, context: StageContext) -> Champion | None:
    if not home.root.is_local and not home.config.mlflow.tracking_uri:
        log.warning(
            "home is in S3, but the registry is a SQLite file under %s, which other machines cannot see. "
            "Set mlflow.tracking_uri to a shared server.",
            home.local_state,
        )
    try:
        return retraining.find_champion(Registry(home), context.attempt)
    except RegistryUnreachable as error:
        if home.config.retrain.mode == "continue":
            raise RegistryUnreachable(f"{error} retrain.mode is continue, so the run needs the champion.") from error
        log.warning("%s Training goes ahead; its metrics are kept, and `register` sends them.", error)
        return None
