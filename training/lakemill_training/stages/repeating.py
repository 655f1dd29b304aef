"""Setting a run up to train a registered model again: what shaped it beside its config and its shards."""

from contextlib import suppress
from dataclasses import replace

from lakemill.errors import UsageError
from lakemill.pipeline.stage import StageContext
from lakemill.registry.model_records import ModelRecord
from lakemill.storage.home import Home
from lakemill_training.data.planning import PLAN
from lakemill_training.stages.courses import Course
from lakemill_training.stages.pinned import Pinned


def as_recorded(context: StageContext[Pinned], record: ModelRecord) -> StageContext[Pinned]:
    pinned, home, then = context.pinned, context.home, record.fixed_inputs
    if pinned.origin and pinned.origin.revision:  # the Hub keeps every commit
        origin = pinned.origin.model_copy(update={"revision": then["model.from"]})
        pinned = pinned.model_copy(update={"origin": origin, "origin_id": origin.revision})
    now = pinned.identity()
    changed = [f'source "{name}"' for name, its in then.get("indexed", {}).items() if pinned.indexed.get(name) != its]
    changed += ["model.from"] * (now.get("model.from") != then.get("model.from") and context.parent is None)
    if changed:
        raise UsageError(
            f"Version {record.version} cannot be reproduced: the files of {' and '.join(changed)} have changed since. "
            "Put them back as they were."
        )
    if not record.trained.data_plan:
        return replace(context, pinned=pinned)
    with suppress(FileNotFoundError):  # a continued run takes its sample order from a plan that it finds
        (context.work / PLAN).write_bytes(home.locate(record.trained.data_plan).read_bytes())
    # A run that was lengthened kept the warm-up of the shorter one.
    if course := Course.read(home.locate(record.trained.data_plan.rpartition("/")[0])):
        train = home.config.train.model_copy(update={"warmup_steps": course.warmup_steps, "from_step": None})
        home = Home(home.config.model_copy(update={"train": train}))
    return replace(context, pinned=pinned, home=home)
