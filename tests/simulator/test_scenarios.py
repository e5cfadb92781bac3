"""Particular faults, and what exactly the job does about each. The invariants are checked as well."""

import itertools
from unittest import mock

import msgspec
import pytest

from goodput.checkpoint.snapshot.buffers import BufferPlan
from goodput.errors import CorruptCheckpointError
from goodput.ledger import events
from goodput.monitors.hangs.rank_status import RankStatus
from goodput.store.requests import Rollback
from tests.simulator.faults import ONE_SLOT, Injection
from tests.simulator.storage import Checkpoints
from tests.simulator.world import Scenario


def run(*faults, **job):
    return Scenario(faults=list(faults), **job).run()


def recorded(world, kind):
    return [event for event in world.run_dir.events() if isinstance(event, kind)]


def incidents(world):
    return [(each.kind, each.nodes, each.action) for each in recorded(world, events.Incident)]


def nodes_of_attempts(world):
    return [each.nodes for each in recorded(world, events.AttemptStarted)]


def sources(world):
    return [each.source for each in recorded(world, events.Resumed)]


def said(world, text):
    return sum(text in line for line in world.log)


@pytest.fixture(scope="module")
def names():
    """With seed 0 and three machines: the leader, the other active node, and the spare."""
    world = run()
    leader, (active,) = recorded(world, events.Launched)[0].node, nodes_of_attempts(world)
    assert active[0] == leader
    return leader, active[1], *(world.machines.keys() - set(active))


def test_with_no_fault_there_is_one_leader_one_attempt_and_no_incident():
    world = run()
    assert (len(world.events), len(nodes_of_attempts(world)), incidents(world)) == (1, 1, [])


def test_a_spare_takes_a_lost_nodes_place_and_restores_from_a_peer(names):
    leader, other, spare = names
    world = run(Injection("power_off", [other], at=8, seconds=60))
    assert incidents(world) == [("node_lost", [other], "replace_node")]
    assert (nodes_of_attempts(world)[1], sources(world)) == ([leader, spare], ["none", "memory"])


def test_a_new_leader_names_the_ranks_that_were_lost_with_the_old_one():
    world = run(Injection("power_off", ["leader"], at=8, seconds=60), workers=2)
    assert [each.ranks for each in recorded(world, events.Incident)] == [[0, 1]]


def test_a_spare_that_has_died_is_never_promoted(names):
    leader, other, spare = names
    world = run(Injection("power_off", [spare], at=3, seconds=99), Injection("power_off", [other], at=9, seconds=15))
    assert nodes_of_attempts(world) == [[leader, other]] * 2
    assert incidents(world) == [("node_lost", [other], "replace_node")]
    assert said(world, "the job waits for a node")


def test_crashes_move_no_group_rank_and_spend_no_spare(names):
    leader, other, _ = names
    crashes = [Injection("crash", [(leader, other)[n % 2]], at=3 + 2 * n) for n in range(19)]
    assert nodes_of_attempts(run(*crashes, steps=60)) == [[leader, other]] * 20


def test_a_node_that_is_blamed_three_times_changes_places_with_the_spare(names):
    leader, other, spare = names
    world = run(*(Injection("crash", [other], at=at) for at in (4, 8, 13)), steps=40)
    assert nodes_of_attempts(world)[-1] == [leader, spare]


def test_a_partition_that_heals_and_a_frozen_leader_that_wakes_leave_one_job(names):
    leader, other, spare = names
    world = run(
        Injection("partition", [other], at=4, seconds=7), Injection("pause", [leader], at=16, seconds=12), steps=40
    )
    assert [each[:2] for each in incidents(world)] == [("node_lost", [other]), ("node_lost", [leader])]
    assert sources(world) == ["none", "memory", "memory"]
    assert set(nodes_of_attempts(world)[-1]) == {other, spare}
    assert len(world.events) == 2


def test_a_new_leader_waits_for_the_spare_that_holds_the_only_copy():
    (leader,) = nodes_of_attempts(run(nnodes="1"))[0]
    holder, other = sorted({"n0", "n1", "n2"} - {leader})
    loss, late = Injection("power_off", [leader], at=8, seconds=99), Injection("pause", [holder], at=8.1, seconds=2)
    world = run(loss, late, nnodes="1", flags="--snapshot-every=1 --checkpoint-every=600")
    assert recorded(world, events.Launched)[-1].node == other
    assert sources(world) == ["none", "memory"]


def test_a_leader_that_is_cut_off_resigns(names):
    world = run(Injection("partition", [names[0]], at=6, seconds=30))
    assert said(world, "is cut off, and resigns")
    assert incidents(world) == [("node_lost", [names[0]], "replace_node")]


def test_when_a_node_and_the_holder_of_its_copy_are_lost_the_job_resumes_from_storage():
    world = run(Injection("power_off", ["n0", "n1", "n2"], at=9))
    assert sources(world) == ["none", "storage"]


def test_two_neighbours_that_were_only_cut_off_come_back_with_the_newest_snapshot():
    leader, *others = nodes_of_attempts(run(machines=4, nnodes="4"))[0]
    flags = "--snapshot-every=1 --checkpoint-every=600"
    world = run(Injection("partition", others[:2], at=8, seconds=7), machines=4, nnodes="4", flags=flags)
    assert recorded(world, events.Launched)[-1].node == leader
    assert sources(world) == ["none", "memory"]


@pytest.mark.parametrize("slots", [1, 2])
def test_without_room_for_copies_a_crash_resumes_from_memory_and_a_lost_node_from_storage(names, slots):
    faults = Injection("crash", [names[1]], at=7.3), Injection("power_off", [names[1]], at=14, seconds=99)
    world = run(*faults, buffers=BufferPlan(slots, 0, "memory", 1 << 30, slots << 30), steps=30)
    assert sources(world) == ["none", "memory", "storage"]
    assert said(world, "No other node keeps a copy, so a lost node costs all steps since the last checkpoint") == 1


def test_with_two_slots_and_two_copies_a_lost_node_still_resumes_from_memory(names):
    world = run(Injection("power_off", [names[1]], at=8, seconds=99), buffers=BufferPlan(2, 2, "memory", 1, 4))
    assert sources(world) == ["none", "memory"]


def test_a_node_is_told_only_where_its_own_shards_are():
    world = run(Injection("crash", ["leader"], at=7), machines=4, nnodes="4", workers=2)
    told = {rank: list(each._command.source.places) for rank, each in world.gangs[1, 1].ranks.items()}
    assert told == {rank: [rank - rank % 2, rank - rank % 2 + 1] for rank in range(8)}


IN_PLACE = "--snapshot-every=1 --checkpoint-every=5 --restart=in-place"


def restarts(world):
    return [each.restart for each in recorded(world, events.AttemptStarted)][1:]


@pytest.mark.parametrize(("fault", "node"), [("crash", 1), ("hang", 1), ("power_off", 1), ("power_off", 0)])
def test_in_place_the_other_nodes_worker_is_kept_even_if_the_leader_is_lost(names, fault, node):
    world = run(Injection(fault, [names[node]], at=8, seconds=99), flags=IN_PLACE)
    assert (restarts(world), world.counts["kept"], sources(world)[1]) == (["in_place"], 1, "memory")


def test_in_place_a_spare_rehearses_before_a_drain_stops_anything(names):
    world = run(Injection("drain", [names[1]], at=6), flags=IN_PLACE)
    assert (restarts(world), world.counts["called"], world.counts["kept"]) == (["in_place"], 1, 1)
    assert world.run_dir.read_accounting().steps_lost == 0


def test_in_place_a_resize_is_a_warm_restart_with_the_reason(names):
    world = run(Injection("power_off", ["n1"], at=8, seconds=99), flags=IN_PLACE, machines=2, nnodes="1:2")
    assert restarts(world) == ["warm"]
    assert said(world, "restarting warm, and not in place: the job has another size") == 1


def test_a_drain_loses_no_step(names):
    leader, other, spare = names
    world = run(Injection("drain", [other], at=6))
    assert nodes_of_attempts(world) == [[leader, other], [leader, spare]]
    assert world.run_dir.read_accounting().steps_lost == 0


def test_a_rollback_goes_back_past_a_poisoned_checkpoint():
    world = run(Injection("nan", ["leader"], at=4), flags="--snapshot-every=1 --checkpoint-every=0")
    (invalidated,) = recorded(world, events.Invalidated)
    assert recorded(world, events.Resumed)[1].step == invalidated.step - 1


def test_a_firewalled_snapshot_port_is_a_warning_and_a_metric(names):
    world = run(Injection("firewall", [names[1]], at=2, seconds=60))
    assert said(world, f"cannot keep a copy of the snapshots of {names[1]} ([Errno 111] Connection refused)") == 1
    assert world.run_dir.read_accounting().replication_failures >= 1
    assert incidents(world) == []


@pytest.mark.parametrize("fault", ["frozen_run_dir", "failing_run_dir", "slow_run_dir", "full_run_dir"])
def test_a_sick_run_directory_disturbs_neither_training_nor_a_restart(fault, names):
    world = run(Injection(fault, list(names), at=3, seconds=12), Injection("crash", [names[1]], at=7), steps=30)
    assert [each[0] for each in incidents(world)] == ["crash"]
    assert len(world.events) == 1
    assert recorded(world, events.Resumed)[1].time - recorded(world, events.Incident)[0].time < 2


def test_a_leader_is_elected_and_the_end_recorded_although_the_run_directory_is_full(names):
    world = run(
        Injection("full_run_dir", ["leader"], at=3, seconds=99), Injection("power_off", [names[0]], at=6, seconds=99)
    )
    assert (len(world.events), world.run_dir.read_state().status) == (2, "succeeded")


def test_a_new_leader_that_is_slow_to_read_the_ledger_is_not_deposed():
    def freeze_its_reads(world):
        store = world.run_dir.store.__class__
        world.patches.enter_context(mock.patch.object(store, "read", slow(store.read)))

    def slow(read):
        def slow_read(self, key, *args):
            if key.startswith("ledger/") and self._loop:
                self._loop.block(10)
            return read(self, key, *args)

        return slow_read

    world = run(freeze_its_reads, Injection("power_off", ["leader"], at=6, seconds=99), machines=8, nnodes="7")
    assert sorted(world.events) == [1, 2]


def test_a_new_leader_goes_on_from_memory_while_checkpoint_storage_is_frozen(names):
    world = run(
        Injection("frozen_checkpoints", list(names), at=7, seconds=30),
        Injection("power_off", [names[0]], at=8, seconds=99),
    )
    assert sources(world) == ["none", "memory"]
    assert recorded(world, events.Resumed)[1].time - recorded(world, events.Launched)[0].time < 25


def test_copies_keep_up_while_a_checkpoint_is_slow_to_write(names):
    slow = Injection("frozen_checkpoints", list(names), at=4, seconds=40)
    world = run(slow, Injection("power_off", [names[1]], at=35, seconds=99), steps=200)
    (incident,), resumed = recorded(world, events.Incident), recorded(world, events.Resumed)[1]
    assert (resumed.source, recorded(world, events.ReplicationFailed)) == ("memory", [])
    assert incident.step - resumed.step <= 2


def test_a_checkpoint_that_one_node_cannot_read_is_verified_by_the_other(monkeypatch):
    def verify(self, folder, share, original=Checkpoints.verify):
        if self._mount is self._world.machines["n1"].checkpoint_mount:
            raise CorruptCheckpointError("manifest.json is missing")  # as on a node that lacks the mount
        return original(self, folder, share)

    monkeypatch.setattr(Checkpoints, "verify", verify)
    world = run(Injection("power_off", ["n0", "n1"], at=9), machines=2)
    assert (sources(world), said(world, "damaged")) == (["none", "storage"], 0)


def test_a_stop_ends_although_checkpoint_storage_hangs():
    hang = Injection("frozen_checkpoints", ["n0"], at=3, seconds=700)
    world = run(hang, Injection("stop", ["n0"], at=6), machines=1, nnodes="1", flags="--checkpoint-every=600")
    first_end = recorded(world, events.Ended)[0]
    assert first_end.status == "failed"
    assert first_end.time - recorded(world, events.Launched)[0].time < 700
    assert sources(world)[1] == "memory"


def test_the_final_checkpoint_is_written_from_a_peers_copy_if_one_mount_is_broken(names):
    world = run(Injection("frozen_checkpoints", [names[1]], at=3, seconds=2000), flags="--checkpoint-every=600")
    assert (world.counts["failed"], len(nodes_of_attempts(world))) == (0, 1)


LEAVE = "--snapshot-every=100 --on-sigterm=leave"


@pytest.mark.parametrize("who", [0, 1])
def test_a_node_that_leaves_gives_its_place_to_the_spare_and_no_step_is_done_twice(names, who):
    world = run(Injection("stop", [names[who]], at=6), flags=LEAVE)
    assert incidents(world) == [("drain", [names[who]], "replace_node")]
    assert (nodes_of_attempts(world)[1][who], sources(world)) == (names[2], ["none", "memory"])
    assert (len(world.events), said(world, "; 0 steps lost"), said(world, "exits: stopped")) == (2 - who, 1, 1)


@pytest.mark.parametrize("apart", [0, 0.05, 0.3, 1])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_job_whose_nodes_all_leave_saves_and_stops(names, order, apart):
    world = run(*(Injection("stop", [names[who]], at=6 + n * apart) for n, who in enumerate(order)), flags=LEAVE)
    assert {kind for kind, _, _ in incidents(world)} <= {"drain", "preemption"}
    assert world.run_dir.read_accounting().summary().seconds["lost_work"] == 0


@pytest.mark.parametrize("slow", [1, 2])
def test_a_new_leader_waits_for_the_others_before_it_decides_that_it_cannot_spare_the_one_that_leaves(names, slow):
    pause = Injection("pause", [names[slow]], at=6, seconds=2, after="elected")
    world = run(Injection("stop", [names[0]], at=6), pause, flags=LEAVE)
    assert incidents(world) == [("drain", [names[0]], "replace_node")]


@pytest.mark.parametrize("machines", [1, 3])
def test_a_read_error_costs_no_snapshot(machines):
    every = [f"n{number}" for number in range(machines)]
    world = run(
        Injection("unreadable_memory", every, at=10, seconds=4),
        machines=machines,
        nnodes=str(min(machines, 2)),
        flags="--snapshot-every=1 --checkpoint-every=600",
    )
    assert sources(world) == ["none", "memory"] and not said(world, "damaged")


def test_a_stop_writes_the_newest_snapshot_although_the_step_never_ends(names):
    faults = Injection("hang", ["leader"], at=8), Injection("stop", ["leader"], at=9)
    with mock.patch("tests.simulator.workers.Rank.status", lambda rank: RankStatus(rank=rank.rank, moved_at=1e-9)):
        world = run(*faults, flags="--snapshot-every=1 --checkpoint-every=600")
    stopped, written = recorded(world, events.Incident)[0], recorded(world, events.Checkpointed)[0]
    assert stopped.cause == "sigterm" and written.step >= stopped.step and written.time < stopped.time + 2


def test_a_new_leader_knows_whom_the_last_one_blamed():
    job = {"machines": 4, "steps": 60}
    leader, other = nodes_of_attempts(run(**job))[0]
    crashes = [Injection("crash", [other], at=at) for at in (5, 9, 25)]
    world = run(*crashes, Injection("power_off", [leader], at=13, seconds=99), **job)
    assert [each for each in incidents(world) if each[0] == "crash"][-1] == ("crash", [other], "replace_node")


def silence(name, at, seconds):
    """The node's agent cannot be heard, or hear, while its workers reach the others."""

    def fault(world):
        machine = world.machines[name]
        world.after(at, lambda: setattr(machine, "late_until", world.sick_for(seconds)))

    return fault


@pytest.mark.parametrize("who", [0, 1])
def test_an_agent_that_is_late_while_the_job_steps_is_not_lost(names, who):
    world = run(silence(names[who], at=6, seconds=12), steps=40)
    assert (len(world.events), len(nodes_of_attempts(world)), incidents(world)) == (1, 1, [])


def test_an_agent_that_stays_silent_is_lost_in_the_end(names):
    world = run(silence(names[1], at=6, seconds=100), steps=140)
    assert incidents(world) == [("node_lost", [names[1]], "replace_node")]


def test_a_second_launch_is_refused_with_what_differs():
    world = run(Injection("second_launch", ["leader"], at=5))
    assert said(world, "is in use by another live job") == said(world, "(french is new)") == 1


def test_a_rollback_with_one_slot_goes_to_the_snapshot_that_it_chose():
    def ask(world):
        request = Rollback(world.index.newest().step, [], "0" * 32)
        world.run_dir.store.write(f"requests/rollback-{request.name}", msgspec.json.encode(request))

    # Between two snapshots, the leader takes the request before the next.
    flags = "--snapshot-every=8 --checkpoint-every=600"
    world = run(lambda world: world.after(9, ask, world), buffers=ONE_SLOT, flags=flags)
    assert [(each.source, each.step) for each in recorded(world, events.Resumed)] == [("none", 0), ("memory", 8)]
