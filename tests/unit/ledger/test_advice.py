import msgspec
import pytest

from goodput.ledger import events as e
from tests.support.ledgers import crash, fold, launched, node, started, steps


def run(*failures, lost=0, source="memory", wait=0, start=0, warm=True, warm_up=0, also=(), **window):
    """100 steps of a second, and as many again after each failure."""
    events = [launched(0, gpu_hour_price=3600), started(0), e.Resumed(time=0, step=0, source="none")]
    events += [*steps(0, 100, **window), *also]
    now = 100
    for number, failure in enumerate(failures, 1):
        now += failure.get("undetected", 0)
        events += [crash(now, **failure), e.Waiting(time=now), started(now + wait, number, warm=warm)]
        now += wait + start
        events.append(e.Resumed(time=now, step=number * (100 - lost), source=source))
        now += warm_up
        events += [e.Worked(time=now + 1, steps=1, seconds=1 + warm_up), steps(now, 100, **window)[1]]
        now += 100
    return fold(*events).summary()


def hang(undetected, cause="idle"):
    return {"kind": "hang", "cause": cause, "undetected": undetected}


def gains(summary):
    return {advice.topic: advice.seconds for advice in summary.advice}


def test_a_run_that_wastes_nothing_gets_no_advice():
    assert run().advice == []


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        (run({}, lost=40, source="script"), {"attach": 40}),
        (run({}, lost=40, source="storage"), {"checkpoints": 20}),
        (run(hang(60)), {"hangs": 30}),
        (
            run({"kind": "node_lost", "cause": "no_heartbeat", "undetected": 4}, wait=50),
            {"spares": 50, "heartbeats": 2},
        ),
        (run({}, start=20, warm=False), {"cold_restarts": 20}),
        (run(*[{"kind": "gpu_fault", "nodes": ["n7"]}] * 3, start=5), {"bad_node": 10}),
        (run({}, start=40), {"slow_restarts": 40}),
        (run({"action": "replace_node"}, warm_up=45), {"warm_up": 45}),
        (run({"action": "requeue", "planned": True}, wait=70), {"queue": 70}),
        (run(checkpoint=11), {"snapshots": 10}),
        (run(data=5, straggler=9), {"straggler": 9, "data": 5}),
    ],
)
def test_each_loss_has_its_remedy_and_the_largest_gain_comes_first(summary, expected):
    assert (gains(summary), list(gains(summary))) == (pytest.approx(expected), list(expected))


def test_a_slow_restart_gets_the_remedy_for_its_largest_part():
    first = [launched(0), started(0), e.Resumed(time=0, step=0, source="none"), *steps(0, 100), crash(100)]
    second = [started(100, 1, warm=True), e.Resumed(time=140, step=100, source="memory"), *steps(140, 100)]
    parts = {"imports": 1.0, "set_up": 9.0, "compilation": 30.0}
    summary = fold(*first, *second, e.StartProfiled(time=240, seconds=parts)).summary()
    assert (summary.incidents[0].restart, summary.incidents[0].start_seconds) == ("warm", parts)
    assert gains(summary) == {"slow_restarts": 30, "standbys": 10}
    assert summary.advice[0].change.startswith("Compile one block")


@pytest.mark.parametrize(("standby", "expected"), [(False, 40), (True, None)])
def test_standbys_are_advised_unless_the_run_has_used_them(standby, expected):
    first = [launched(0), started(0), e.Resumed(time=0, step=0, source="none"), *steps(0, 100), crash(100)]
    again = msgspec.structs.replace(started(100, 1), in_place=True, standby=standby)
    second = [again, e.Resumed(time=140, step=100, source="memory"), *steps(140, 100)]
    summary = fold(*first, *second, e.StartProfiled(time=240, seconds={"set_up": 10.0, "compilation": 30.0})).summary()
    assert gains(summary).get("standbys") == expected


def test_the_promised_goodput_is_that_of_the_run_without_the_loss():
    (advice,) = run(hang(60)).advice
    better = run(hang(30))
    assert (advice.runtime, advice.money) == pytest.approx((better.goodput.runtime, 30))


def test_the_snapshot_interval_moves_to_where_stalls_equal_lost_work():
    summary = run({}, lost=64, checkpoint=0.5)
    (advice,) = summary.advice
    stall, lost = 1, summary.seconds["lost_work"]
    best = min(stall / (factor / 1000) + lost * factor / 1000 for factor in range(1, 2000))
    assert advice.seconds == pytest.approx(stall + lost - best, rel=1e-3)
    assert "by 0.13 " in advice.change


@pytest.mark.parametrize("cause", ["absent_rank", "idle", "all_idle", "stuck_collective", "device_stuck"])
def test_an_idle_hang_gets_the_timeout_that_the_history_allows(cause):
    (advice,) = run(hang(300, cause)).advice
    assert (advice.change, advice.seconds) == ("Set `--hang-timeout 30s`", 270)


@pytest.mark.parametrize(
    ("waits", "changes"),
    [
        ([e.Worked(time=100, steps=1, seconds=12.1)], ["Set `--hang-timeout 61s`"]),
        ([e.Worked(time=100, steps=0, seconds=20, phases={"eval": 20})], ["Set `--hang-timeout 100s`"]),
        ([e.Stalled(time=100, seconds=30), e.Stalled(time=100, seconds=44, over=True)], ["Set `--hang-timeout 220s`"]),
        ([e.Stalled(time=100, seconds=44)], ["Set `--hang-timeout 30s`"]),
        ([e.Stalled(time=100, seconds=130, over=True)], []),
        ([launched(100, takeover=True, roles=["trainer"])], ["Set `--hang-timeout 90s`"]),
    ],
)
def test_the_timeout_is_five_times_the_longest_wait_that_the_job_survived(waits, changes):
    assert [each.change for each in run(hang(300), also=waits).advice] == changes


def test_a_long_first_step_does_not_raise_the_timeout():
    assert [each.change for each in run(hang(300), warm_up=100).advice] == ["Set `--hang-timeout 30s`"]


@pytest.mark.parametrize(
    "summary",
    [
        *(run(hang(300, cause)) for cause in ("stopped_process", "phase_timeout", "no_progress", "cuda_oom")),
        run(hang(300, "collective_mismatch") | {"kind": "desync"}),
        run(hang(31)),  # the timeout is 30 s already
        run({"action": "replace_node"}, warm_up=3),  # too short for a compilation
        run({}, warm_up=45),  # the node has its own cache
        run({"action": "replace_node"}, warm_up=45, source="script"),  # this may be the script's set-up
        run({"action": "stop"}, start=20, warm=False),  # a new launch cannot be warm
        run({"cause": e.LEADER_KILLED}, start=20, warm=False),
        run({"kind": "preemption", "cause": "sigint", "action": "stop", "planned": True}, wait=500),
    ],
)
def test_advice_that_would_not_have_helped_is_not_given(summary):
    assert summary.advice == []


def test_a_hang_before_an_attempts_first_step_is_not_the_hang_timeouts_to_shorten():
    summary = run(also=[crash(100), started(100, 1), crash(1900, step=100, **hang(1800, "absent_rank"))])
    assert "hangs" not in gains(summary)


@pytest.mark.parametrize(("states", "advised"), [([], False), (["spare"], True), (["spare", "active"], False)])
def test_a_drain_is_advised_only_if_a_spare_was_left(states, advised):
    slow = crash(100, kind="straggler", cause="slow_rank", action="none", excess=9)
    (advice,) = run(also=[*(node(100, "n2", state) for state in states), slow]).advice
    assert ("goodput drain" in advice.change) == advised
