"""The verdict on an update."""

import math
import random

import pytest

from goodput.harness.leader.updates import Blame, blame
from goodput.monitors.fingerprints import PARTS, Fingerprint
from goodput.monitors.trials import Measurements, judge
from goodput.policy import AttemptProgress, Fault

STEPS = range(100, 150)


def measured(loss=lambda step: 2.0, seconds=lambda step: 1.0, inputs=1, memory=None, steps=STEPS):
    found = Measurements(steps, world_size=2)
    found.memory = memory
    for step in steps:
        losses = () if loss is None else (value := loss(step), value)
        found.add_fingerprints(Fingerprint(step, rank, losses, (*[1] * (len(PARTS) - 1), inputs)) for rank in (0, 1))
        found.add_time(step, seconds(step))
    return found


@pytest.mark.parametrize(
    ("new", "verdict", "summary"),
    [
        ({"seconds": lambda _: 1 / 1.06}, "identical", "identical for 50 steps, 6% faster"),
        ({"seconds": lambda step: 60 if step == 100 else 1}, "identical", "identical for 50 steps, as fast"),
        ({"seconds": lambda _: 1.08, "memory": 150}, "identical", "8% slower, 50% more memory"),
        ({"seconds": lambda _: 1.2}, "slower", "identical for 50 steps, 20% slower"),
        ({"loss": lambda step: 2 + 1e-15 * (step > 120)}, "different", "differs from step 121, in its loss"),
        ({"inputs": 2}, "different", "differs from step 100, in its inputs"),
        ({"inputs": 0}, "identical", "identical for 50 steps"),
        ({"loss": lambda _: 1.0}, "different", "the loss is 1, against 2, over the last 25 steps"),
        ({"loss": lambda _: 2.2, "seconds": lambda _: 2}, "worse", "the loss is 2.2, against 2"),
        ({"loss": lambda step: 2 + 100.0 ** (step - 147)}, "worse", "differs from step"),
        ({"loss": lambda step: math.nan if step == 149 else 2}, "worse", "the loss is nan"),
        ({"loss": lambda _: 1e300}, "worse", "1e+300"),
        ({"loss": None}, "untried", "no loss was recorded to compare"),
    ],
)
def test_verdicts(new, verdict, summary):
    comparison = judge(measured(memory=100), measured(**new))
    assert comparison.verdict == verdict and summary in comparison.summary


def test_noise_in_the_loss_and_the_times_seldom_turns_back_a_sound_update_and_does_not_hide_a_bad_one():
    draw = random.Random(0)

    def noisy(level=2.0, pace=1.0):
        return measured(lambda _: draw.gauss(level, 0.2), lambda _: pace * draw.lognormvariate(0, 0.1))

    assert sum(not judge(noisy(), noisy()).is_kept for _ in range(200)) <= 2
    assert {judge(noisy(), noisy(level=2.5)).verdict for _ in range(50)} == {"worse"}
    assert {judge(noisy(), noisy(pace=1.4)).verdict for _ in range(50)} == {"slower"}


def test_only_steps_that_every_rank_has_reported_are_called_identical():
    new = measured(steps=range(100, 140))
    new.steps = STEPS
    new.add_fingerprints([Fingerprint(140, 0, (9.0,), (1,) * len(PARTS))])
    comparison = judge(measured(), new)
    assert comparison.summary.startswith("identical for 40 steps") and comparison.losses[40] == (140, 2.0, None)


@pytest.mark.parametrize(
    ("fault", "step", "first", "second"),
    [
        ({"kind": "node_lost"}, 3, Blame.NODE, Blame.NODE),
        ({"remedy": "replace_node"}, 3, Blame.NODE, Blame.NODE),
        ({"kind": "hang"}, 3, Blame.CODE, Blame.CODE),
        ({"raised": True}, 3, Blame.CODE, Blame.CODE),
        ({"raised": True}, None, Blame.FORK, Blame.CODE),
        ({"raised": True, "remedy": "stop"}, None, Blame.CODE, Blame.CODE),
        ({"raised": True, "is_transient": True}, 3, Blame.CHANCE, Blame.CODE),
        ({"cause": "killed"}, 3, Blame.CHANCE, Blame.CODE),
    ],
)
def test_what_a_fault_in_a_trial_is_put_down_to(fault, step, first, second):
    found = Fault(**{"kind": "crash", "cause": "exception", "headline": "", "ranks": [0]} | fault)
    progress = AttemptProgress(step, 1.0, warm=True)
    assert [blame(found, progress, has_failed_before=again) for again in (False, True)] == [first, second]
