"""Which standbys the leader has made, and when it calls them."""

import pytest

from goodput.ledger import events
from tests.simulator.faults import Injection
from tests.simulator.test_scenarios import names, nodes_of_attempts, recorded, run, said  # noqa: F401

FLAGS = "--snapshot-every=1 --checkpoint-every=5 --standby"
IN_PLACE = f"{FLAGS} --restart=in-place"


def restarts(world):
    return [(each.restart, each.standby) for each in recorded(world, events.AttemptStarted)][1:]


def most_standbys(world):
    most = {}
    for each in recorded(world, events.NodeChanged):
        most[each.node] = max(each.standbys, most.get(each.node, 0))
    return most


@pytest.mark.parametrize(("flags", "restart", "called"), [(FLAGS, "warm", 4), (IN_PLACE, "in_place", 2)])
def test_each_crash_finds_new_standbys(names, flags, restart, called):  # noqa: F811
    world = run(Injection("crash", [names[1]], at=10), Injection("crash", [names[0]], at=20), flags=flags, steps=40)
    assert (restarts(world), world.counts["called"]) == ([(restart, True)] * 2, called)
    assert [each.standby for each in world.run_dir.read_accounting().incidents] == [True, True]


def test_a_crash_that_comes_before_they_are_ready_does_not_wait_for_them(names):  # noqa: F811
    world = run(Injection("crash", [names[1]], at=0, after="MakeStandbys"), flags=FLAGS)
    assert restarts(world) == [("warm", False)]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_spare_has_standbys_for_either_node_even_if_the_leader_is_lost(names, lost):  # noqa: F811
    world = run(Injection("power_off", [names[lost]], at=16, seconds=99), flags=IN_PLACE, steps=40)
    assert restarts(world) == [("in_place", True)]
    assert most_standbys(world)[names[2]] == 2
    assert bool(world.counts["RouseStandbys"]) == (lost == 1)


def test_the_spare_that_covers_the_lost_node_is_the_one_that_is_called():
    job = {"flags": IN_PLACE, "nnodes": "3", "machines": 5, "steps": 50}
    (active,) = nodes_of_attempts(run(**job))
    called = set()
    for node in active:
        world = run(Injection("power_off", [node], at=20, seconds=99), **job)
        assert restarts(world) == [("in_place", True)]
        called |= set(nodes_of_attempts(world)[1]) - set(active)
    assert len(called) == 2


def test_warm_standbys_are_of_no_use_without_one_of_their_nodes_and_are_made_again(names):  # noqa: F811
    faults = Injection("power_off", [names[1]], at=10, seconds=99), Injection("crash", [names[0]], at=28)
    assert restarts(run(*faults, flags=FLAGS, steps=50)) == [("warm", False), ("warm", True)]


def test_standbys_for_another_size_are_not_called():
    world = run(Injection("power_off", ["n1"], at=12, seconds=99), flags=IN_PLACE, machines=2, nnodes="1:2", steps=30)
    assert (restarts(world), world.counts["called"]) == ([("warm", False)], 0)


def test_a_drain_to_a_spare_that_is_ready_needs_no_further_set_up(names):  # noqa: F811
    world = run(Injection("drain", [names[1]], at=16), flags=IN_PLACE, steps=40)
    assert (restarts(world), said(world, "sets up the ranks")) == ([("in_place", True)], 0)
