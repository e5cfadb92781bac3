import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from goodput import policy
from goodput.analysis.planner import inputs
from goodput.analysis.planner.plan import best_interval
from goodput.analysis.planner.simulation import SimEvent, Strategy, histories, simulate
from goodput.cli.main import main
from goodput.utils.values import flag_of
from tests.unit.fleet.ledgers import DAY, HOUR, Story, ask, refusal
from tests.unit.fleet.test_fleet import RECORDED

OURS, REQUEUE = Strategy(True, 10, 600, spares=1), Strategy(False, 10, 100)


def plan(capsys, flags):
    return ask(capsys, "plan", *flags.split())


def settled(**values):
    return inputs.settle(inputs.parse({name: str(value) for name, value in values.items()}), {}, None)[0]


def closed_form(nodes, rate, restart, interval, stall):
    """Meta's, from arXiv 2410.21680."""
    return (1 - nodes * rate / 1000 / DAY * (restart + interval / 2)) / (1 + stall / interval)


@pytest.mark.parametrize(
    ("nodes", "rate", "restart", "interval", "stall"),
    [
        (64, 6.5, 300, 3600, 300),
        (512, 6.5, 1200, 3600, 60),
        (1024, 6.5, 300, 1800, 10),
        (2048, 2.34, 1200, 900, 30),
        (2048, 6.5, 300, 600, 10),
    ],
)
def test_both_agree_with_the_closed_form_within_a_point(capsys, nodes, rate, restart, interval, stall):
    flags = f"--nodes {nodes} --failure-rate {rate} --duration 90d --detection-time 0 --queue-time 0"
    flags += f" --launch-time {restart} --failover-time {restart} --checkpoint-stall {stall} --snapshot-stall {stall}"
    found = plan(capsys, f"{flags} --checkpoint-every {interval} --snapshot-every {interval // 10} --spares 16")
    expected = approx(closed_form(nodes, rate, restart, interval, stall), abs=0.01)
    assert found["checkpoint_and_requeue"]["goodput"] == expected
    assert found["with_goodput"]["goodput"] == expected


def test_where_failures_overlap_it_follows_the_exact_formula_and_the_closed_form_does_not():
    given = settled(nodes=8192, detection_time=0, queue_time=0, launch_time=900, checkpoint_stall=60)
    outcomes = [simulate(given, Strategy(False, 180, 1800), history) for history in histories(given, None)]
    found = sum(outcome.seconds["productive"] for outcome in outcomes) / len(outcomes) / given.duration
    between = 1000 * DAY / (8192 * 6.5)
    assert found == approx(1800 / (between * math.exp(900 / between) * math.expm1(1860 / between)), abs=0.01)
    assert closed_form(8192, 6.5, 900, 1800, 60) < 0


def test_the_best_interval_is_youngs_where_failures_are_rare():
    assert best_interval(1, 1e6) == approx(math.sqrt(2e6), rel=0.001)
    assert best_interval(0, 1e6) == approx(0, abs=1e-3)


def test_no_other_interval_or_number_of_spares_does_better(capsys):
    flags = "--nodes 2048 --snapshot-stall 2"
    found = plan(capsys, flags)
    ours, requeue = found["with_goodput"], found["checkpoint_and_requeue"]
    for factor in (0.5, 2):
        given = settled(nodes=2048, snapshot_stall=2)
        for best, other in (
            (ours, Strategy(True, round(ours["snapshot_every_steps"] * factor), 600, ours["spares"])),
            (requeue, Strategy(False, round(requeue["checkpoint_every_seconds"] * factor / 10), 600)),
        ):
            kept = [simulate(given, other, history).seconds["productive"] for history in histories(given, None)]
            assert sum(kept) / len(kept) / given.duration < best["goodput"]
    fewest, *_, most = found["by_spares"]
    assert fewest["spares"] == 0 < found["best_spares"] == ours["spares"] < most["spares"]
    assert ours["goodput_per_paid_node"] == approx(ours["goodput"] * 2048 / (2048 + ours["spares"]))
    assert ours["goodput_per_paid_node"] == max(each["goodput_per_paid_node"] for each in found["by_spares"])
    assert most["goodput"] > ours["goodput"]


def test_a_spare_pays_only_where_a_requeue_is_dear(capsys):
    assert plan(capsys, "--nodes 8")["best_spares"] == 0
    assert plan(capsys, "--nodes 64 --queue-time 6h")["best_spares"] > 0
    assert plan(capsys, "--nodes 64 --queue-time 6h --cluster-nodes 64")["best_spares"] == 0


def replay(strategy, *happenings, **values):
    """Four nodes, 0 to 3, that train from 600 s on and save every 100 s, at no cost."""
    given = settled(**{"nodes": 4, "duration": 10_000, "snapshot_stall": 0, "checkpoint_stall": 0} | values)
    outcome = simulate(given, strategy, [SimEvent(*each) for each in happenings])
    losses = {name: round(value) for name, value in outcome.seconds.items() if value and name != "productive"}
    return dict(outcome.actions), losses


def test_each_recovery_costs_what_it_should():
    alike = {"lost_work": 50, "detection": 30}
    assert replay(OURS, (1050, "crash")) == ({"restart": 1}, alike | {"restart": 600 + 120})
    assert replay(OURS, (1050, "gpu_fault", 2)) == ({"replace_node": 1}, alike | {"restart": 600 + 180})
    assert replay(REQUEUE, (1050, "crash")) == ({"requeue": 1}, alike | {"restart": 1200, "waiting": 300})
    assert replay(OURS, (1050, "planned")) == ({"planned": 1}, {"checkpoint": 30, "restart": 1200, "waiting": 300})


def test_standbys_shorten_their_share_of_restarts_and_failovers():
    standbys = {"standby_percent": 50, "standby_time": 2}
    assert replay(OURS, (1050, "crash"), **standbys)[1]["restart"] == 600 + 61
    assert replay(OURS, (1050, "gpu_fault", 2), **standbys)[1]["restart"] == 600 + 91


def test_restarts_in_place_cost_their_own_time():
    assert replay(OURS, (1050, "crash"), in_place_percent=50, in_place_time=2)[1]["restart"] == 600 + 61


def test_a_spare_that_has_failed_is_not_called():
    actions, losses = replay(OURS, (700, "node_lost", 4), (1000, "gpu_fault", 0))
    assert (actions, losses["checkpoint"], losses["waiting"]) == ({"requeue": 1}, 30, 300)


def test_without_a_spare_a_lost_node_is_waited_for_but_not_for_ever():
    alone = OURS._replace(spares=0)
    assert replay(alone, (1000, "node_lost", 0), (1130, "repair", 0))[1]["waiting"] == 100
    assert replay(alone, (1000, "node_lost", 0))[1]["waiting"] == 600 + 300
    assert replay(alone, (1000, "node_lost", 0), (1040, "repair", 0), rejoin="no")[1]["waiting"] == 60 + 300


def test_a_cluster_with_no_node_to_give_waits_for_the_repair():
    assert replay(REQUEUE, (1000, "gpu_fault", 0), (5030, "repair", 0), cluster_nodes=4)[1]["waiting"] == 4000


def test_a_job_shrinks_and_grows_again():
    actions, losses = replay(OURS._replace(spares=0), (1000, "gpu_fault", 0), (5210, "repair", 0), min_nodes=2)
    assert (actions, losses["waiting"], losses["restart"]) == ({"resize": 1}, 4000 / 4, 600 + 2 * 180)


def test_two_nodes_lost_together_go_back_to_the_checkpoint():
    actions, losses = replay(OURS._replace(spares=2), (1550, "node_lost", 0), (1551, "node_lost", 1))
    assert (actions, losses["lost_work"], losses["restart"]) == ({"replace_node": 1}, 950 - 600, 600 + 180 + 30)


def test_the_products_policy_decides(monkeypatch):
    loop = [(1000 + 60 * k, "crash") for k in range(4)]
    assert replay(OURS, *loop)[0] == {"restart": 3, "stop": 1}
    monkeypatch.setattr(policy, "MAX_RESTARTS_WITHOUT_PROGRESS", 10)
    assert replay(OURS, *loop)[0] == {"restart": 4}


@settings(max_examples=150)
@given(
    st.fixed_dictionaries(
        {"nodes": st.integers(3, 12), "min_nodes": st.integers(1, 3), "cluster_nodes": st.integers(12, 16)}
        | {
            "rejoin": st.sampled_from(["yes", "no"]),
            "seed": st.integers(0, 99),
            "planned_rate": st.sampled_from([0, 9]),
        }
        | dict.fromkeys(["failure_rate", "crash_rate"], st.sampled_from([0, 100, 5000]))
        | dict.fromkeys(["repair_time", "queue_time", "launch_time", "checkpoint_time"], st.sampled_from([0, 90, 9000]))
    ),
    st.builds(Strategy, st.booleans(), st.integers(1, 500), st.sampled_from([10, 5000]), st.integers(0, 4)),
)
def test_every_second_is_booked_once(values, strategy):
    given = settled(duration="5d", **values)
    seconds = simulate(given, strategy, next(histories(given, None))).seconds
    assert sum(seconds.values()) == approx(5 * DAY)
    assert min(seconds.values()) > -1e-6


def test_the_seed_decides_the_result(capsys):
    first, again, other = (plan(capsys, f"--nodes 16 --seed {seed}")["with_goodput"] for seed in (1, 1, 2))
    assert first == again != other


def test_it_says_that_it_is_a_simulation_and_where_each_input_came_from(tmp_path, capsys):
    story = Story(tmp_path, "abcd", "e").train(DAY).crash("a", "exception").train(DAY).lose("b").train(6 * HOUR)
    story.repair("b").train(DAY).fail("preemption", "time_limit", [], "requeue", 0, planned=True).end("stopped")
    story.now += 900
    run = story.launch("abcd").train(18 * HOUR).end().write()

    found = ask(capsys, "plan", "--from", run, "--restart-time", "1m")
    assert found["simulation"] is True
    by_source = {"given": {}, "measured": {}, "default": {}}
    for name, each in found["inputs"].items():
        by_source[each["source"]][name] = each["value"]
    assert by_source["given"] == {"restart_time": 60}
    assert by_source["measured"] == approx(
        {"nodes": 4, "failure_rate": 1000 / 16, "crash_rate": 1000 / 16, "planned_rate": 1 / 4}
        | {"repair_time": 6 * HOUR, "step_time": 10, "detection_time": 5, "failover_time": 40, "queue_time": 900}
        | {"launch_time": 110.5, "snapshot_stall": 0.5},
        rel=0.01,
    )
    assert by_source["default"]["checkpoint_time"] == 30  # the run wrote none

    assert main(["plan", "--from", str(run), "--restart-time", "1m"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("A simulation, not a measurement")
    for name, each in found["inputs"].items():
        assert any(line.split()[:1] == [flag_of(name)] and each["source"] in line for line in lines)


def test_a_short_run_gives_its_costs_and_not_its_rates(capsys):
    sources = {name: each["source"] for name, each in ask(capsys, "plan", "--from", RECORDED)["inputs"].items()}
    assert {sources[name] for name in ("restart_time", "failover_time", "checkpoint_time")} == {"measured"}
    assert {sources[name] for name in ("failure_rate", "crash_rate", "repair_time")} == {"default"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--nodes 64"),
        ("--nodes 0", "--nodes is '0'"),
        ("--nodes 99999999", "200,000"),
        ("--nodes 4 --failure-rate nan", "--failure-rate is 'nan'"),
        ("--nodes 4 --failure-rate 1e99", "at most 100,000"),
        ("--nodes 4 --duration 0", "--duration is '0'"),
        ("--nodes 4 --step-time soon", "such as 90"),
        ("--nodes 4 --min-nodes 5", "more than the job's"),
        ("--nodes 4 --spares 2 --cluster-nodes 5", "would hold 6"),
        ("--nodes 4 --rejoin maybe", "yes or no"),
        ("--from absent", "no run could be read"),
    ],
)
def test_bad_input_is_named(capsys, flags, cause):
    assert cause in refusal(capsys, "plan", *flags.split())
