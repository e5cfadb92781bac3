"""A job that is updated, saved and stopped: alone, and among all the other faults."""

import os
from collections import Counter

import msgspec
import pytest

from goodput.ledger import events
from goodput.store import requests
from tests.simulator.faults import FAULTS, ONE_SLOT, Injection
from tests.simulator.steering import TRIAL, VERDICTS, Order, answers, scenario_from, steerable
from tests.simulator.world import Scenario

SEEDS = int(os.environ.get("SEEDS", "300")) // 5


def run(*faults, flags="", steps=40, **job):
    flags = f"--snapshot-every=1 --checkpoint-every=5 --code=pinned {flags}"
    return Scenario(faults=[steerable, *faults], flags=flags, steps=steps, **job).run()


def recorded(world, kind):
    return [event for event in world.run_dir.events() if isinstance(event, kind)]


def verdicts(world):
    return [each.comparison.verdict for each in recorded(world, events.UpdateEnded)]


def test_the_invariants_hold():
    counts = Counter()
    for seed in range(SEEDS):
        counts += scenario_from(seed).run().counts
    assert {*FAULTS, *VERDICTS.values(), "untried", "abandoned", "commands", "StopScheduled"} - counts.keys() == set()


@pytest.mark.parametrize("restart", ["warm", "in-place"])
@pytest.mark.parametrize("behaviour", VERDICTS)
def test_each_update_gets_its_verdict_and_loses_no_step(behaviour, restart):
    world = run(Order(behaviour, at=6), flags=f"--restart={restart}")
    assert verdicts(world) == [VERDICTS[behaviour]]
    assert answers(world)[f"{behaviour}1"].is_kept == (behaviour in ("same", "different"))
    accounting = world.run_dir.read_accounting()
    assert [(each.kind, each.planned, each.steps_lost) for each in accounting.incidents] == [("update", True, 0)]
    assert (accounting.steps_lost, accounting.steps_done, world.run_dir.read_state().restarts) == (0, 40, 0)
    assert len(accounting.incidents[0].update.losses) == TRIAL


@pytest.mark.parametrize("moment", ["UpdateBegan", "HoldAt", "OnTrial"])
@pytest.mark.parametrize(
    ("behaviour", "fault", "node"),
    [
        ("same", "crash", "n2"),
        ("same", "power_off", "leader"),
        ("diverging", "power_off", "leader"),
        ("slow", "drain", "n2"),
    ],
)
def test_an_update_outlasts_a_fault_or_its_leader(behaviour, fault, node, moment):
    world = run(Order(behaviour, at=6), Injection(fault, [node], 0, 60, moment, delay=2))
    assert verdicts(world) == [VERDICTS[behaviour]]
    assert answers(world)[f"{behaviour}1"].is_kept == (behaviour == "same")


def test_with_no_trial_it_only_switches_and_still_goes_back_from_code_that_cannot_start():
    world = run(Order("broken_at_import", 6, steps=0), Order("different", 14, steps=0))
    assert verdicts(world) == ["failed", "untried"]
    assert world.run_dir.read_accounting().steps_lost == 0
    assert not recorded(world, events.Repeated)


def test_updates_that_cannot_be_done_say_why():
    def forge(world):
        terms = world.run_dir.seal(b"another's key", msgspec.msgpack.encode(requests.UpdateTerms("forged", 0, None)))
        requests.send_order(world.run_dir, requests.Update("forged", 1, terms))

    said = answers(run(forge, Order("same", 6, steps=100), Order("same", 8)))
    assert said["forged"].error == "only the run's owner can ask for an update"
    assert said["same1"].text.endswith("given up: the job has finished")
    assert said["same2"].error.endswith("another update is under way")
    assert "memory for three snapshots" in answers(run(Order("same", 6), buffers=ONE_SLOT))["same1"].text


@pytest.mark.parametrize("faults", [[], [Injection("power_off", ["leader"], at=9, seconds=60)]])
def test_a_stop_comes_at_its_step_under_any_leader_and_a_launch_by_hand_goes_on(faults):
    world = run(Order("stop", 5, steps=20), *faults, flags="--checkpoint-every=600")
    assert [each.step for each in recorded(world, events.Checkpointed)][-2:] == [20, 40]
    assert [each.status for each in recorded(world, events.Ended)] == ["stopped", "succeeded"]


def test_checkpoints_by_steps_each_get_the_command_and_a_saved_one_stays():
    world = run(Order("save", 6), flags="--checkpoint-every=8steps --on-checkpoint=true --keep=1")
    saved = int(answers(world)["save1"].folder.rpartition("-")[2])
    steps = sorted({saved, 8, 16, 24, 32, 40})
    assert sorted({each.step for each in recorded(world, events.Checkpointed)}) == steps
    commands = recorded(world, events.CommandEnded)
    assert sorted({each.step for each in commands if each.exit_code == 0}) == steps
    assert {each.node for each in commands}.isdisjoint(recorded(world, events.AttemptStarted)[0].nodes)
    assert sorted(world.checkpoints.committed) == [saved, 40]
