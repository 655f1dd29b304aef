"""`models score` and `models compare`: the gate's measures, for any models, with no effect on the registry."""

from collections.abc import Sequence
from dataclasses import replace

from lakemill.storage.home import Home
from lakemill.storage.suites import Suites
from lakemill.storage.verdicts import Judgement, ModelScores
from lakemill_serving.evaluation import contenders
from lakemill_serving.evaluation.held_out import HeldOut
from lakemill_serving.evaluation.measuring import Material, measure
from lakemill_serving.release import gate
from lakemill_serving.release.page import comparison_page


def score(home: Home, suites: Suites, held_out_files: Sequence[str], ref: str) -> ModelScores:
    contender = contenders.of_ref(home, ref)
    material = replace(Material.of(home, HeldOut.sample(home, held_out_files), suites), prompts=[])
    return measure(home, contender, material).summary(material.held_out)


def compare(home: Home, suites: Suites, held_out_files: Sequence[str], a: str, b: str) -> tuple[Judgement, str]:
    champion, challenger = contenders.of_ref(home, a), contenders.of_ref(home, b)
    base = contenders.of_base(home, challenger.record) if suites.identity() else None
    comparison = gate.compare(home, suites, held_out_files, challenger, champion, base)
    return comparison.judgement, comparison_page(home, suites, comparison, decides=False)
