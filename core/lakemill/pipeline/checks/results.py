"""The files of cached results. Each stage knows its own."""

from collections.abc import Iterator

from lakemill.pipeline.graph import STAGES
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.stage_loading import load_stage
from lakemill.storage.problems import Problem, Survey


def problems(survey: Survey) -> Iterator[Problem]:
    survey.files_in(survey.home.stages)
    for spec in STAGES:
        yield from load_stage(spec).problems(StoredResults(survey.home, spec.name), survey)
