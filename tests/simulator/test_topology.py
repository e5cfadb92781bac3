"""Clusters with domains and bad links: particular faults, and random ones."""

import asyncio
from collections import Counter
from unittest import mock

import pytest

from goodput.harness.leader import node_pool, replication
from goodput.harness.leader.link_check import LinkChecker
from goodput.harness.leader.monitors.stragglers import Persisting, StragglerMonitor
from goodput.ledger import events
from goodput.monitors.stragglers import Straggler
from goodput.scheduler import pool
from goodput.store.status import read_cluster_status
from tests.simulator import workers
from tests.simulator.faults import TOPOLOGY_FAULTS, Injection, scenario_with_domains
from tests.simulator.loop import Violation
from tests.simulator.test_scenarios import incidents, nodes_of_attempts, recorded, run, said, sources
from tests.simulator.test_seeds import SEEDS
from tests.simulator.world import Machine

FLAGS = "--snapshot-every=1 --checkpoint-every=600"


def domains_of_attempts(world):
    return ["".join(world.machines[name].domain for name in nodes) for nodes in nodes_of_attempts(world)]


def in_order(world):
    """The machines come in the order of their names. So n0 leads, and the last are the spares."""
    for number, machine in enumerate(world.machines.values()):
        machine.start_agent = lambda: None
        world.after(1.1 + 0.4 * number, delattr, machine, "start_agent")
        world.after(1.2 + 0.4 * number, Machine.start_agent, machine)


def cut_link(seconds):
    """Between n1 and n2, just after a step, so that no rank gets ahead of another."""
    return Injection("cut_link", ["n1"], 10, seconds, after="ReplicateSnapshot")


def test_the_invariants_hold():
    counts = Counter()
    for seed in range(SEEDS // 10):
        counts += scenario_with_domains(seed).run().counts
    assert {*TOPOLOGY_FAULTS, "copied_before_outage", "ProbeLink"} - counts.keys() == set()


@pytest.mark.parametrize(
    ("module", "name", "blind", "invariant"),
    [
        (replication, "assign_backups", lambda a, s, _, limits: pool.assign_backups(a, s, {}, limits), "a copy is"),
        (node_pool, "assign_group_ranks", lambda p, a, size, *_: pool.assign_group_ranks(p, a, size), "a whole block"),
    ],
)
def test_the_seeds_find_a_leader_that_is_blind_to_domains(module, name, blind, invariant):
    def run_seeds():
        for seed in range(100):
            scenario_with_domains(seed).run()

    with mock.patch.object(module, name, blind), pytest.raises(Violation, match=invariant):
        run_seeds()


@pytest.mark.parametrize(("struck", "nodes"), [("n1", ["n1", "n3"]), ("n0", ["n0", "n2"])], ids=["other", "leader's"])
def test_a_domain_that_loses_power_is_one_incident_and_the_job_resumes_from_memory(struck, nodes):
    outage = Injection("domain_power_off", [struck], at=10, seconds=100)
    world = run(in_order, outage, machines=6, nnodes="4", domains="ababcc", flags=FLAGS)
    (incident,) = recorded(world, events.Incident)
    assert (incident.nodes, incident.domains) == (nodes, [world.machines[struck].domain])
    assert domains_of_attempts(world)[0] in ("aabb", "bbaa")
    assert sources(world) == ["none", "memory"]
    shown = {node.name: node.domain for node in read_cluster_status(world.run_dir).nodes}
    assert shown == {name: machine.domain for name, machine in world.machines.items()}


@pytest.mark.parametrize("seed", range(4))
def test_a_spare_that_goes_down_with_its_domain_is_part_of_the_incident_and_is_not_called(seed):
    outage = Injection("domain_power_off", ["n1"], at=10, seconds=100)
    world = run(in_order, outage, seed=seed, machines=4, domains="abbc", flags=FLAGS)
    assert incidents(world) == [("node_lost", ["n1", "n2"], "replace_node")]
    assert nodes_of_attempts(world) == [["n0", "n1"], ["n0", "n3"]]


def test_gpus_of_one_domain_that_fail_together_are_one_incident():
    fault = Injection("gpu_fault", ["n1", "n2"], at=10)
    world = run(in_order, fault, machines=5, nnodes="3", domains="abbcc", flags=FLAGS)
    assert [(each.nodes, each.domains) for each in recorded(world, events.Incident)] == [(["n1", "n2"], ["b"])]


def test_a_job_inside_one_domain_keeps_its_copies_on_a_spare_outside():
    outage = Injection("domain_power_off", ["n0"], at=10, seconds=8)
    world = run(in_order, outage, machines=4, nnodes="3", domains="aaab", flags=FLAGS)
    assert sources(world) == ["none", "memory"]


def test_copies_for_which_there_is_no_room_outside_stay_inside_with_a_warning():
    loss = Injection("power_off", ["n1"], at=10, seconds=100)
    world = run(in_order, loss, machines=4, nnodes="3", domains="aaab", flags=FLAGS, room_for_slots=6)
    assert said(world, "the nodes outside domain a have no room") == 1
    assert sources(world) == ["none", "memory"]


@pytest.mark.parametrize("domains", ["abcb", "abbc"])
def test_a_spare_of_the_lost_nodes_domain_is_preferred(domains):
    world = run(in_order, Injection("power_off", ["n1"], 10, 100), machines=4, domains=domains, flags=FLAGS)
    assert domains_of_attempts(world) == ["ab", "ab"]
    assert recorded(world, events.Incident)[0].domains == []


@pytest.mark.parametrize(
    ("spares", "after", "action"),
    [("b", "aabb", "replace_node"), ("cc", "aacc", "replace_node"), ("ac", "aa", "resize")],
)
def test_a_spare_that_would_split_a_block_is_not_used(spares, after, action):
    job = {"machines": 4 + len(spares), "nnodes": "2:4", "flags": f"{FLAGS} --node-multiple=2"}
    world = run(in_order, Injection("power_off", ["n3"], 10, 100), domains=f"aabb{spares}", **job)
    assert ["".join(sorted(each)) for each in domains_of_attempts(world)] == ["aabb", after]
    assert incidents(world) == [("node_lost", ["n3"], action)]
    assert bool(said(world, "the spares would split a block")) == (action == "resize")


def test_ranks_that_the_user_gave_are_kept_whatever_the_domains():
    def with_seats(world):
        for seat, machine in enumerate(world.machines.values()):
            machine.seat = seat

    world = run(with_seats, machines=4, nnodes="4", domains="abab", flags=FLAGS)
    assert nodes_of_attempts(world) == [["n0", "n1", "n2", "n3"]]


def test_after_a_hang_with_no_culprit_the_links_are_checked_and_an_end_goes_to_a_spare():
    world = run(in_order, cut_link(200), machines=4, nnodes="3", flags="--snapshot-every=1 --hang-timeout=5")
    (incident,) = recorded(world, events.Incident)
    assert (incident.cause, incident.action) == ("link_dead", "replace_node")
    assert incident.nodes in (["n1"], ["n2"])
    assert "is dead: no message arrives" in incident.evidence[0]
    assert set(nodes_of_attempts(world)[1]) == {"n0", "n1", "n2", "n3"} - set(incident.nodes)


def test_a_snapshot_whose_copy_could_not_cross_the_link_is_restored_through_storage():
    job = {"machines": 4, "nnodes": "3", "flags": "--snapshot-every=1 --hang-timeout=5"}
    with mock.patch.object(LinkChecker, "_suspicion", lambda _, name: (name == "n1",)):
        world = run(in_order, cut_link(200), **job)
    assert incidents(world) == [("hang", ["n1"], "replace_node")]
    assert (sources(world), said(world, "0 steps lost")) == (["none", "storage"], 1)


def test_a_link_that_has_come_back_costs_no_spare():
    def heal_at_check(world):
        world.on("OpenProber", world.network.cut_links.clear)

    cut = cut_link(200)
    world = run(in_order, cut, heal_at_check, machines=4, nnodes="3", flags="--snapshot-every=1 --hang-timeout=5")
    assert incidents(world) == [("hang", [], "restart")]
    assert "6 of 6 pairs of nodes passed the check of the links" in recorded(world, events.Incident)[0].evidence


def test_with_check_never_no_link_is_probed():
    cut = cut_link(12)
    world = run(in_order, cut, machines=4, nnodes="3", flags="--snapshot-every=1 --hang-timeout=5 --check=never")
    assert (incidents(world)[0], world.counts["OpenProber"]) == (("hang", [], "restart"), 0)


def with_straggler(is_slow):
    """Steps take twice as long while `is_slow(rank)`. The ranks have no recorders here, so rank 1 is named for them."""
    collective = workers.Rank._collective

    async def late_to_collective(rank, number):
        await asyncio.sleep(workers.STEP_SECONDS * is_slow(rank))
        await collective(rank, number)

    def persisting(monitor):
        return Persisting(Straggler(1, 0.5, 30.0), 30.0) if monitor.step_seconds > 1.5 * workers.STEP_SECONDS else None

    def fault(world):
        world.patches.enter_context(mock.patch.object(workers.Rank, "_collective", late_to_collective))
        world.patches.enter_context(mock.patch.object(StragglerMonitor, "persisting", property(persisting)))

    return fault


@pytest.mark.parametrize(
    ("is_slow", "mode", "seconds", "causes"),
    [
        (lambda rank: rank.machine.name == "n1", "auto", ["n1", "n2"], ["straggler"]),
        (lambda rank: rank.rank == 1, "auto", ["n1", "n2", "n1"], ["straggler", "swap_undone"]),
        (lambda rank: rank.machine.name == "n1", "warn", ["n1"], []),
    ],
    ids=["the node", "the rank's work", "only a warning"],
)
def test_a_swap_is_kept_only_if_the_job_is_faster_for_it(is_slow, mode, seconds, causes):
    flags = f"--snapshot-every=8 --stragglers={mode}"
    world = run(in_order, with_straggler(is_slow), steps=180, flags=flags)
    assert nodes_of_attempts(world) == [["n0", name] for name in seconds]
    assert [(each.cause, each.planned) for each in recorded(world, events.Incident)] == [(c, True) for c in causes]
    assert sum(each.steps for each in recorded(world, events.Worked)) == 180
