"""Loading the class that an entry of the graph names."""

from typing import Any

from lakemill.pipeline.graph import StageSpec
from lakemill.pipeline.stage import CachedStage, Stage
from lakemill.providers.loading import instance_of


def load_stage(spec: StageSpec) -> Stage[Any]:
    """Load a stage to ask its hooks. Running it also takes its extra: see `extras.require_for`."""
    stage = instance_of(spec.code)
    if not isinstance(stage, Stage) or isinstance(stage, CachedStage) != spec.cached:
        wanted = "a CachedStage" if spec.cached else "a Stage that is no CachedStage"
        raise TypeError(f"The graph's entry for {spec.name} has cached={spec.cached}, so {spec.code} must be {wanted}.")
    return stage
