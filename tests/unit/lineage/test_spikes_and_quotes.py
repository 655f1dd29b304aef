import json

import numpy as np

from lakemill.lineage.erasures import REMOVED
from lakemill.lineage.losses import SampleLosses
from lakemill.storage import locate
from lakemill_etl.erasure.quotes import Quotes
from lakemill_training.engine.sample_losses import SPIKE, LossRecorder


def flagged(losses, history=()):
    recorder = LossRecorder(None, [json.dumps({"loss": loss}) for loss in history])
    return [step for step, loss in enumerate(losses, len(history) + 1) if SPIKE in recorder.add(loss, np.zeros(1))]


def test_a_noisy_falling_curve_has_only_its_planted_spike_whether_or_not_the_run_resumed():
    losses = 3 + 5 * np.exp(-np.arange(1000) / 80) + np.random.default_rng(0).normal(0, 0.08, 1000)
    assert flagged(losses) == []
    losses[499] += 0.8
    assert flagged(losses) == flagged(losses[498:], history=losses[:498]) == [500]


def test_a_run_that_falls_back_to_an_earlier_checkpoint_replaces_the_later_losses(tmp_path):
    folder = locate(str(tmp_path))
    first = LossRecorder(folder, [])
    for step in range(1, 7):
        first.add(1.0, np.full(2, step))
        if step % 2 == 0:
            first.save(step)
    second = LossRecorder(folder, ['{"loss": 1}'] * 2)
    for step in (3, 4, 5):
        second.add(1.0, np.full(2, -step))
    second.save(5)
    stored = [SampleLosses(folder).of(step) for step in range(1, 7)]
    assert [None if row is None else row[0] for row in stored] == [1, 2, -3, -4, -5, None]


def test_a_quotation_is_found_however_a_log_spelt_it():
    text = "Zoë's account:\nnumber 4417 1234, held at the branch in Köln since 1998."
    lines = ["started", f"  such as {text[:60]!r}", json.dumps({"event": text}), " ".join(text.upper().split()), "Zoë"]
    assert Quotes([text]).removed_from("\n".join(lines)).split("\n") == ["started", REMOVED, REMOVED, REMOVED, "Zoë"]


def test_a_quote_is_found_in_a_log_entry_that_was_broken_into_lines():
    log = json.dumps({"event": "Error: the filter failed on: Mary Major\nlives at 12 Mill Lane"}) + "\nanother entry"
    assert Quotes(["Mary Major lives at 12 Mill Lane"]).removed_from(log).split("\n")[1:] == ["another entry"]
    assert "Mary" not in Quotes(["Mary Major lives at 12 Mill Lane"]).removed_from(log)
