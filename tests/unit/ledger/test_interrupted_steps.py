"""The time of a step whose trainers fail while the rest of a Ray job goes on."""

import pytest

from goodput.ledger import events as e
from tests.support.ledgers import TEN_STEPS, crash, fold, launched, started

# The step begins at 20, and a trainer dies 3 s into it.
FAILURE = (*TEN_STEPS, e.Snapshotted(time=20, step=10), e.StepInterrupted(time=23), crash(23))
ALONE = (*FAILURE, started(24, 1, in_place=True), e.StepKept(time=30), e.Resumed(time=32, step=10, source="memory"))


def spent(*events):
    """Beyond the first ten steps."""
    before = fold(*TEN_STEPS).seconds()
    return {name: each - before[name] for name, each in fold(*events).seconds().items() if each != before[name]}


def test_generation_that_goes_on_is_productive_and_the_fault_costs_only_the_wait():
    events = (*ALONE, e.Worked(time=33, steps=1, seconds=1))
    assert spent(*events) == {"productive": 11, "restart": 2}
    assert fold(*events).incidents[0].downtime_seconds == 2


@pytest.mark.parametrize("before", [FAILURE, ALONE])
@pytest.mark.parametrize("end", [started(40, 2), e.Ended(time=40, status="failed"), launched(40, 2)])
def test_the_step_is_lost_if_the_job_does_not_go_on_with_it(before, end):
    found = spent(*before, end)
    assert "productive" not in found
    assert found["lost_work"] == (3 if before is FAILURE else 10)
    assert sum(found.values()) == 20


def test_no_settled_figure_falls():
    events = (*ALONE, crash(35), started(36, 2))
    settled = [fold(*events[:count]).settled_seconds() for count in range(1, len(events) + 1)]
    assert all([each[name] for each in settled] == sorted(each[name] for each in settled) for name in settled[0])
