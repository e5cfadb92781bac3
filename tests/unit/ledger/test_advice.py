import pytest

from goodput.ledger import events as e
from tests.support.ledgers import crash, fold, launched, started, steps


def run(*failures, lost=0, source="memory", wait=0, start=0, warm=True, **window):
    """100 steps of a second, and as many again after each failure."""
    events = [launched(0, gpu_hour_price=3600), started(0), e.Resumed(time=0, step=0, source="none")]
    events += steps(0, 100, **window)
    now = 100
    for number, failure in enumerate(failures, 1):
        now += failure.get("undetected", 0)
        events += [crash(now, **failure), e.Waiting(time=now), started(now + wait, number, warm=warm)]
        now += wait + start
        events += [e.Resumed(time=now, step=number * (100 - lost), source=source), *steps(now, 100, **window)]
        now += 100
    return fold(*events).summary()


def gains(summary):
    return {advice.topic: advice.seconds for advice in summary.advice}


def test_a_run_that_wastes_nothing_gets_no_advice():
    assert run().advice == []


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        (run({}, lost=40, source="script"), {"attach": 40}),
        (run({}, lost=40, source="storage"), {"checkpoints": 20}),
        (run({"kind": "hang", "undetected": 60}), {"hangs": 30}),
        (
            run({"kind": "node_lost", "cause": "no_heartbeat", "undetected": 4}, wait=50),
            {"spares": 50, "heartbeats": 2},
        ),
        (run({}, start=20, warm=False), {"cold_restarts": 20}),
        (run(*[{"kind": "gpu_fault", "nodes": ["n7"]}] * 3, start=5), {"bad_node": 10}),
        (run(checkpoint=11), {"snapshots": 10}),
        (run(data=5, straggler=9), {"straggler": 9, "data": 5}),
    ],
)
def test_each_loss_has_its_remedy_and_the_largest_gain_comes_first(summary, expected):
    assert (gains(summary), list(gains(summary))) == (pytest.approx(expected), list(expected))


def test_the_promised_goodput_is_that_of_the_run_without_the_loss():
    (advice,) = run({"kind": "hang", "undetected": 60}).advice
    better = run({"kind": "hang", "undetected": 30})
    assert (advice.runtime, advice.money) == pytest.approx((better.goodput.runtime, 30))


def test_the_snapshot_interval_moves_to_where_stalls_equal_lost_work():
    summary = run({}, lost=64, checkpoint=0.5)
    (advice,) = summary.advice
    stall, lost = 1, summary.seconds["lost_work"]
    best = min(stall / (factor / 1000) + lost * factor / 1000 for factor in range(1, 2000))
    assert advice.seconds == pytest.approx(stall + lost - best, rel=1e-3)
    assert "by 0.13 " in advice.change
