"""`train.phases` in a data plan, and what a change of phase must not set off."""

import json

import numpy as np
import pytest
from pydantic import ValidationError

from lakemill.config.training import Train
from lakemill.errors import UsageError
from lakemill.indexed.plan import Part
from lakemill_training.data.mixture import mix, unphased
from lakemill_training.engine.bad_steps import BadSteps
from lakemill_training.engine.sample_losses import LossRecorder
from lakemill_training.optim.schedule import last_steady_step
from lakemill_training.stages import preflight
from support import training_stage

PHASES = [{"share": 0.7, "weights": {"web": 1}}, {"share": 0.3, "weights": {"web": 1, "best": 3}}]
SOURCES = dict.fromkeys(("web", "best"))


def parts(**tokens):
    return {name: [Part(prefix=name, content_id=name, tokens=count)] for name, count in tokens.items()}


def plan(phases, old=None, **train):
    settings = Train(**{"steps": 100, "seq_len": 10, "global_batch": 4, "phases": phases} | train)
    return mix(parts(web=9000, best=1000), old or {}, SOURCES, 0.5, settings, [])


def draws(plan):
    return dict(zip((stream.name for stream in plan.streams), plan.draws(), strict=True))


def test_each_phase_has_its_share_of_the_steps_and_its_own_weights():
    assert draws(plan(PHASES)) == {"web": 310, "best": 90}
    assert draws(plan([{"share": 0.5}, {"share": 0.5, "weights": {"best": 1, "web": 0}}])) == {"web": 180, "best": 220}
    assert draws(plan(PHASES, parts(best=500))) == {"web": 295, "best": 45, "best (replay)": 60}


def test_one_phase_is_the_plan_of_a_run_without_phases():
    assert plan([{"share": 1}]) == plan([])
    assert plan(PHASES).content_id != plan([PHASES[0] | {"share": 1}]).content_id


@pytest.mark.parametrize("steps", [2, 5, 15, 25, 35, 101, 1005])
def test_a_last_phase_as_long_as_the_decay_begins_with_it(steps):
    [second] = plan(PHASES, steps=steps).later_phases
    assert second.first_step == last_steady_step(Train(steps=steps, decay="wsd", decay_share=0.3)) + 1


def test_impossible_phases_are_refused_and_an_unread_source_is_named(tmp_path):
    with pytest.raises(ValidationError, match=r"add up to 0\.7"):
        Train(phases=PHASES[:1])
    with pytest.raises(ValidationError, match=r'names "web", which is no source\. Use: docs'):
        training_stage.configure(tmp_path, train={"phases": PHASES})
    with pytest.raises(UsageError, match="2 phases, and the run 1 step"):
        plan(PHASES, steps=1)
    with pytest.raises(UsageError, match=r'"best" of train.phases\[1\] has a weight, but only 1,000'):
        plan(PHASES, seq_len=2000)
    with pytest.raises(UsageError, match="attention within documents"):
        preflight.check(training_stage.configure(tmp_path, train={"cuda_graphs": True, "mask_documents": True}))
    assert ['"best"' in text for text in unphased(Train(phases=[PHASES[0] | {"share": 1}]), list(SOURCES))] == [True]


@pytest.mark.parametrize("taken", [20, 22])
def test_a_new_mixture_is_neither_a_spike_nor_a_bad_step(taken):
    history = [json.dumps({"step": n, "loss": 1 + 4 * (n > 20), "grad_norm": 1}) for n in range(1, taken + 1)]
    for starts, alarmed in (([], True), ([21], False)):
        assert bool(LossRecorder(None, history, starts).add(5.0, np.zeros(1))) == alarmed
        assert (BadSteps(Train(skip_grad_ratio=3), history, None, starts).norm_limit == 3) == alarmed
