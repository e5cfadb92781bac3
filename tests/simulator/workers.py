"""Scripted ranks, which step together, take snapshots and obey their agent as real ones do."""

import asyncio
import errno
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from goodput.checkpoint.snapshot.records import SnapshotId, SnapshotShard
from goodput.checkpoint.storage.directory import step_in_name
from goodput.errors import EXIT_STOPPED, CorruptCheckpointError
from goodput.harness.protocol import commands, reports, worker
from goodput.harness.protocol.standbys import ReadyStandbys, StandbyProblem
from goodput.harness.protocol.status_page import Verdict
from goodput.harness.protocol.steps import StepRecord
from goodput.monitors.hangs.rank_status import RankStatus
from goodput.monitors.loss_spikes import Spike
from goodput.monitors.signatures import Finding
from goodput.utils.aio import create_task, now
from tests.simulator.storage import os_error

STEP_SECONDS = 0.7
KILLED = Finding("killed", "ambiguous", "retry", "crash", "killed by SIGKILL")
NOT_SAVED = Finding("exception", "root", "stop", "crash", "the final checkpoint could not be written")
LOST_A_PEER = Finding("connection_closed", "symptom", "retry", "crash", "connection closed by peer")


class State(NamedTuple):
    """What one rank's shard holds."""

    snapshot: SnapshotId
    rank: int
    poisoned_at: int | None


@dataclass(eq=False)
class Gang:
    """The ranks of one attempt, on all nodes."""

    world_size: int
    ranks: dict = field(default_factory=dict)
    is_broken: bool = False
    poison_at: int | None = None


class Files:
    """Stands in for `SnapshotFiles`. A machine's memory maps each slot's name to a `State`."""

    def __init__(self, process, checkpoints):
        self._process, self._machine, self._world = process, process.machine, process.world
        self._checkpoints, self._cancelled = checkpoints, 0
        self.address = self._machine.name, process.number
        self.found_at_start = [
            SnapshotShard(state.snapshot, state.rank, int(name.rpartition("-")[2]), name)
            for name, state in self._machine.memory.items()
        ]

    def folder(self, rank, slot):
        return f"rank-{rank}-slot-{slot}"

    def discard(self, shard):
        self._machine.memory.pop(shard.folder, None)

    def remove_slots(self, is_unneeded):
        for name in list(self._machine.memory):
            if is_unneeded(*map(int, name.split("-")[1::2])):
                del self._machine.memory[name]

    def publish(self, snapshot, places):
        self._process.published = snapshot, places

    def verify(self, shards):
        self._process.loop.block(0.001)
        if self._world.now < self._machine.unreadable_until:
            raise os_error(errno.EIO)
        self._states(shards)

    def verify_checkpoint(self, folder, share, on_bytes, tensors):
        return self._checkpoints.verify(folder, share)

    def write(self, staging, shards, on_bytes):
        self._process.loop.block(self._world.random.uniform(0, 0.3))
        self._checkpoints.stage(staging, self._states(shards))

    def write_trial(self, staging, number):
        self._checkpoints.stage_trial(staging, number)

    async def copy(self, address, originals, copies):
        world, cancelled, source = self._world, self._cancelled, self._world.machines[address[0]]
        world.invariants.copying(self._machine)
        for copy in copies:
            self.discard(copy)
        await asyncio.sleep(world.random.uniform(0, world.scenario.copy_seconds))
        deadline = now() + 10
        while not source.answers(self._machine) and cancelled == self._cancelled and now() < deadline:
            await asyncio.sleep(0.3)
        if source.firewalled_until > world.now:
            world.invariants.copy_refused(self._machine)
            raise os_error(errno.ECONNREFUSED)
        if cancelled != self._cancelled or not source.answers(self._machine) or source.process.number != address[1]:
            raise os_error(errno.ECONNRESET)
        states = [source.memory.get(shard.folder) for shard in originals]
        if any(state is None or state.snapshot != copy.version for state, copy in zip(states, copies, strict=True)):
            raise os_error(errno.ESTALE)
        for state, copy in zip(states, copies, strict=True):
            self._machine.memory[copy.folder] = state
        world.invariants.copied(self._machine, states)

    def cancel_copies(self, address):
        self._cancelled += 1

    def _states(self, shards):
        if any(shard.folder not in self._machine.memory for shard in shards):
            raise CorruptCheckpointError("a shard is missing")
        return {shard.rank: self._machine.memory[shard.folder] for shard in shards}


@dataclass(eq=False)
class StandbySet:
    start: commands.StartWorkers
    ready: set = field(default_factory=set)
    unrehearsed: set = field(default_factory=set)


class Standbys:
    """Stands in for `NodeStandbys`. A machine has the memory for those of two nodes."""

    def __init__(self, process, reporter):
        self._world, self._reporter = process.world, reporter
        self._sets, self._told = {}, []

    async def make(self, start):
        key = start.standbys
        if key not in self._sets and len(self._sets) == 2:
            return StandbyProblem("there is no room", may_pass=True)
        made = self._sets.setdefault(key, StandbySet(start))
        if missing := set(key.ranks) - made.ready:
            await asyncio.sleep(self._world.random.uniform(0.5, 2))
        made.ready |= missing
        made.unrehearsed |= missing if key.set_up else set()
        return self._outcome(key, made)

    async def rehearse(self, key):
        if made := self._sets.get(key):
            awake, made.unrehearsed = made.unrehearsed, set()
            made.ready -= awake
            self.tell()
            await asyncio.sleep(self._world.random.uniform(0.5, 2))
            made.ready |= awake
        return self._outcome(key, made)

    def call(self, command, ranks):
        self.drop(self._sets.keys() - {command.standbys})
        if (made := self._sets.get(command.standbys)) is None:
            return []
        called = sorted(made.ready.intersection(ranks))
        if called:
            self._world.invariants.standbys_called(made.start, command, called)
        made.ready -= set(ranks)
        made.unrehearsed -= set(ranks)
        self.drop([] if made.ready else [command.standbys])
        return called

    def drop(self, keys=None):
        self._sets = {key: made for key, made in self._sets.items() if keys is not None and key not in keys}
        self.tell()

    def tell(self, *, again=False):
        sets = self._sets.items()
        ready = [ReadyStandbys(key, sorted(made.ready), bool(made.unrehearsed)) for key, made in sets if made.ready]
        if ready != ([] if again else self._told):
            self._reporter.send(reports.StandbysChanged(ready))
        self._told = ready

    def _outcome(self, key, made):
        self.tell()
        return None if made and self._sets.get(key) is made else StandbyProblem("", may_pass=True)


class Workers:
    """Stands in for `LocalWorkers`."""

    gpu_count = 1

    def __init__(self, process, snapshots, reporter):
        self.process, self.snapshots, self.ranks = process, snapshots, []
        self.every, self.stopping, self.stop_at = 1, False, None
        self._world, self._reporter, self._gpu_has_failed = process.world, reporter, False
        self._parked = self._command = None
        self.standbys = Standbys(process, reporter)

    async def start(self, command, report):
        assert not self.ranks
        key = command.epoch, command.attempt
        gang = self._world.gangs.setdefault(key, Gang(command.world_size))
        self.every, self.stopping, self.stop_at = command.snapshot_every, False, None
        ranks = range(command.first_rank, command.first_rank + self._world.scenario.workers)
        kept = self._parked.ranks if self._parked and self._parked.set_up == command.set_up else ()
        self._world.invariants.set_up(command, [rank for rank in ranks if rank in kept])
        self._parked, self._command = None, command
        if called := self.standbys.call(command, [rank for rank in ranks if rank not in kept]):
            report(reports.WorkerEventReport(command.attempt, called[0], worker.StandbyCalled()))
        elif command.standbys and command.standbys.store:
            gone = worker.NotRecoverable("one has just ended", ends_attempt=True)
            report(reports.WorkerEventReport(command.attempt, command.first_rank, gone))
            return True
        await self.snapshots.free_memory(ranks)
        self.ranks = [Rank(self, gang, rank, command, report) for rank in ranks]
        return True

    async def stop(self, snapshot_step, keep_within):
        if self.ranks:
            sound = [rank.rank for rank in self.ranks if rank.is_recoverable and not rank.is_hung]
            self._parked = commands.Survivors(self._command.set_up, self._command.world_size, sound) if sound else None
            self.kill()
            await asyncio.sleep(self._world.random.uniform(0, 0.5))
            self.ranks = []
        if keep_within is None:
            self._parked = None
        return self._parked

    def kill(self):
        for rank in self.ranks:
            rank.task.cancel()
            rank.gang.is_broken |= not rank.has_exited
            rank.has_exited = True

    async def handle(self, command):
        match command:
            case commands.OpenStore():
                self._world.counts["stores"] += 1
                return self.process.machine.name, self._world.counts["stores"]
            case commands.MakeStandbys(start):
                return await self.standbys.make(start)
            case commands.RehearseStandbys(key):
                return await self.standbys.rehearse(key)
            case commands.DropStandbys(keys):
                self.standbys.drop(keys)
            case commands.SetSnapshotInterval(every):
                self.every = every
            case commands.PauseAtStep():
                self.stopping = True
                return max((rank.step for rank in self.ranks), default=0)
            case commands.StopAt(step):
                self.stop_at = step
            case commands.ResumeWorkers(ranks, verdict):
                for rank in self.ranks:
                    if rank.rank in ranks:
                        rank.verdict = verdict
            case commands.SendSignal(number):
                for rank in self.ranks:
                    if rank.step < 0:  # it has not attached, and so has no handler
                        rank.exit(-number, KILLED)
            case commands.CollectDiagnostics():
                return commands.Diagnostics([rank.status() for rank in self.ranks if not rank.has_exited], {})
            case commands.RunCheck():
                await asyncio.sleep(self._world.random.uniform(0.2, 2))
                return ["its GPU computes wrongly"] if self._gpu_has_failed else []
        return None

    def fail_gpu(self):
        self._gpu_has_failed = True
        self.repeat_faults()

    def repeat_faults(self):
        self.standbys.tell(again=True)
        if self._gpu_has_failed:
            self._reporter.send(reports.GpuFailed("ecc", [rank.rank for rank in self.ranks], ["Xid 48"]))

    def update_slots(self):
        """The ranks look in the store."""

    def stop_waiting_for_preload(self):
        """There is no fork server to wait for."""


class Rank:
    def __init__(self, workers, gang, rank, command, report):
        self.gang, self.rank, self.machine = gang, rank, workers.process.machine
        self.step = self.arrived_at = -1
        self.verdict = None
        self.has_exited = self.is_hung = self._waits_for_agent = False
        self._workers, self._world, self._command, self._report = workers, workers.process.world, command, report
        self._poisoned_at, self._moved_at = None, 0.0
        self.is_recoverable = False
        gang.ranks[rank] = self
        self.task = create_task(self._train())

    def exit(self, code, finding=None):
        if not self.has_exited:
            self.has_exited, attempt = True, self._command.attempt
            self.task.cancel()
            self.is_recoverable &= finding is LOST_A_PEER  # it parks, and otherwise its process is gone
            if finding:
                self.gang.is_broken = True
                step = None if self.step < 0 else self.step
                self._report(reports.WorkerFailed(attempt, self.rank, now(), step, finding, "failed", finding.line))
            if not (self.is_recoverable and self._world.job.restarts_in_place):
                self._report(reports.WorkerExited(attempt, self.rank, code))

    def report_spike(self):
        for stage in ("suspected", "confirmed"):
            self._send(worker.LossSpike(Spike(stage, self.step - 1, 9.0, 1.0), can_skip=True))

    def status(self):
        state = "stopped" if self.is_hung else "sleeping"
        return RankStatus(
            rank=self.rank,
            step=self.step if self.step >= 0 else None,
            imports_goodput=True,
            moved_at=self._moved_at,
            state=state,
            waits_for_agent=self._waits_for_agent,
        )

    async def _train(self):
        workers, total = self._workers, self._world.scenario.steps
        await asyncio.sleep(self._world.random.uniform(0.05, 0.4))
        await self._collective(0)
        await self._restore()
        first, has_diverged = self.step, False
        while self.step < total:
            began = now()
            await asyncio.sleep(STEP_SECONDS)
            await self._collective(self.step + 1)
            if self._poisoned_at is not None and not has_diverged:
                has_diverged = True
                self._world.invariants.diverged(self._command.attempt, self.step)
                self._send(worker.NonFiniteLoss(self.step))
            self.step, self._moved_at, self.is_recoverable = self.step + 1, now(), True
            if self.step == self.gang.poison_at and self._poisoned_at is None:
                self._poisoned_at = self.step
            if self.rank == self._command.first_rank:
                if self.step == first + 1 and self._command.swaps_groups:
                    self._send(worker.Recoverable())
                self._report(
                    reports.Progress(self._command.attempt, [StepRecord(self.step - first, 1, now(), now() - began)])
                )
            await self._at_boundary()
            if workers.stopping:
                await self._wait(lambda: workers.stop_at is not None)
                if self.step >= workers.stop_at:
                    await self._take_last_snapshot(final=False)
                    return self.exit(EXIT_STOPPED)
            if self.step % workers.every == 0 and self.step < total:
                if (plan := self._world.scenario.buffers) and not self._free_slots():
                    self._send(worker.NoFreeSlot(last=False, buffers=plan))
                    await asyncio.sleep(0.2 * (plan.slots == 1))
                if self._free_slots():
                    self._take_snapshot(final=False, last=False)
        self._world.note("finishing")
        await self._take_last_snapshot(final=True)
        if self.verdict == Verdict.NOT_SAVED:
            return self.exit(1, NOT_SAVED)
        self._world.invariants.loop_returns(self._command, total)
        return self.exit(0)

    async def _at_boundary(self):
        """For the ranks of a job that is steered."""

    async def _restore(self):
        source, world = self._command.source, self._world
        if isinstance(source, worker.FromMemory):
            directory = world.machines[source.directory[0]]
            snapshot, places = directory.process.published
            holders = [directory, *(world.machines[place.node] for place in places.values())]
            reachable = snapshot == source.version and all(holder.answers(self.machine) for holder in holders)
            states = [world.machines[place.node].memory.get(place.folder) for _, place in sorted(places.items())]
            step, tier = source.version.step, "memory"
        elif source:
            step, tier = step_in_name(Path(source.folder)), "storage"
            found = world.checkpoints.committed.get(step)
            reachable, states = True, list(found.shards.values()) if found else [None]
        else:
            step, tier, reachable, states = 0, "none", True, []
        if not reachable or None in states:
            self.exit(1, LOST_A_PEER)
            await asyncio.sleep(0)
        world.invariants.restored(self.gang, self._command.epoch, step, states)
        self.step, self._poisoned_at = step, states[0].poisoned_at if states else None
        self._send(worker.Restored(step, tier, now()))

    async def _collective(self, number):
        while self.is_hung:
            await asyncio.sleep(60)
        self.arrived_at, gang, world = number, self.gang, self._world
        for pause in itertools.chain((0.002, 0.05), itertools.repeat(0.3)):
            if len(gang.ranks) == gang.world_size and all(
                other.arrived_at >= number and world.network.blocked_until(self.machine, other.machine) <= world.now
                for other in gang.ranks.values()
            ):
                return
            if gang.is_broken:
                self.exit(1, LOST_A_PEER)
            await asyncio.sleep(pause)

    async def _take_last_snapshot(self, *, final):
        if not self._free_slots():
            self._send(worker.NoFreeSlot(buffers=self._world.scenario.buffers))
        await self._wait(self._free_slots)
        self._take_snapshot(final=final, last=True)
        await self._wait(lambda: self.verdict is not None)

    def _take_snapshot(self, *, final, last):
        command, slot = self._command, self._free_slots()[0]
        snapshot = SnapshotId(self.step, final, command.attempt, command.world_size, command.epoch)
        shard = SnapshotShard(snapshot, self.rank, slot, f"rank-{self.rank}-slot-{slot}")
        self.machine.memory[shard.folder] = state = State(snapshot, self.rank, self._poisoned_at)
        self._workers.snapshots.add(shard)
        self._world.invariants.taken(self.machine, state)
        self._send(worker.SnapshotTaken(shard, 0.001, STEP_SECONDS, last, buffers=self._world.scenario.buffers))

    def _free_slots(self):
        busy = {shard.slot for shard in self._workers.snapshots.shards if shard.rank == self.rank}
        return [slot for slot in range((self._world.scenario.buffers or self._world.job).slots) if slot not in busy]

    async def _wait(self, condition):
        self._waits_for_agent = True
        while not condition():
            await asyncio.sleep(0.2)
        self._waits_for_agent = False

    def _send(self, event):
        self._report(reports.WorkerEventReport(self._command.attempt, self.rank, event))
