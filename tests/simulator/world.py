"""A simulated cluster: its machines, the real agent on each, and an operator who starts agents again."""

import asyncio
import contextlib
import functools
import itertools
import logging
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

from goodput.checkpoint.snapshot.buffers import BufferPlan
from goodput.config import command_line
from goodput.errors import GoodputError
from goodput.harness.agent.agent import Agent
from goodput.harness.agent.node_service import NodeService, Reporter
from goodput.harness.agent.snapshots import SnapshotStore
from goodput.harness.control.context import JobKey, RunContext
from goodput.harness.control.election import LeaderElection
from goodput.harness.leader.attempt import Attempt
from goodput.harness.leader.replication import SnapshotReplicator
from goodput.harness.protocol.commands import DrainNode, LinkCommand, StartWorkers
from goodput.store.run_dir import RunDir
from goodput.utils import console
from goodput.utils.log import logger
from tests.simulator.invariants import Invariants
from tests.simulator.loop import Scheduler, Violation
from tests.simulator.network import Network, Prober, Transport
from tests.simulator.storage import CheckpointDisk, Checkpoints, Disk, Mount, Store
from tests.simulator.workers import Files, Workers

RUN_DIR = Path("/simulated/run")
_UNIX_TIME = 1.8e9


@dataclass
class Scenario:
    """A job, and what happens to it."""

    seed: int = 0
    machines: int = 3
    nnodes: str = "2"
    workers: int = 1
    steps: int = 24
    flags: str = "--snapshot-every=1 --checkpoint-every=5"
    copy_seconds: float = 0.1
    faults: list = field(default_factory=list)
    """Each is called with the world, before time begins."""
    time_to_finish: float = 300.0
    """After the last fault has healed."""
    buffers: BufferPlan | None = None
    """If the ranks have fewer slots than they should."""
    is_impatient: bool = False
    """The leader gives up on storage within seconds, so that this happens within a scenario."""
    domains: str = ""
    """A letter for each machine's."""
    room_for_slots: int = 1000
    """On each machine."""

    def run(self, *, echo=False):
        """Run the job to its end, and return the world. Raises Violation if an invariant does not hold."""
        world = World(self, echo)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"seed {self.seed}, at {world.now:.3f} s; its last lines:\n" + "".join(world.log[-25:]))
            raise
        return world


@functools.cache
def _job(nnodes, workers, flags, *arguments):
    conf = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=3,join_timeout=40,last_call_timeout=2"
    conf += ",is_host=no" * bool(arguments)  # or a second launch might come first
    fixed = f"--rdzv-backend=c10d --rdzv-endpoint=n0:1 --run-dir={RUN_DIR} --max-restarts=99 --keep=2 --profile=never"
    fixed += " --hang-ceiling=20 --startup-timeout=20 --code=disk"
    return command_line.parse(
        [*f"--nnodes={nnodes} --nproc-per-node={workers} {fixed} {conf} {flags}".split(), __file__, *arguments]
    )


class World:
    def __init__(self, scenario, echo):
        self.scenario, self.random, self.log = scenario, random.Random(scenario.seed), []
        self.job = _job(scenario.nnodes, scenario.workers, scenario.flags)
        self.scheduler, self.network = Scheduler(), Network(self)
        self.disk, self.checkpoints = Disk(), CheckpointDisk(self)
        self.run_dir = RunDir(RUN_DIR, Store(self))
        self.machines = {f"n{number}": Machine(self, f"n{number}") for number in range(scenario.machines)}
        for machine, domain in zip(self.machines.values(), scenario.domains, strict=False):
            machine.domain = domain
        self.invariants = Invariants(self)
        self.gangs, self.counts, self.pids = {}, Counter(), itertools.count(1)
        self.events = defaultdict(list)
        """What each epoch's leader has recorded, whether or not it reached the store."""
        self.elected_at = {}
        self.index = None
        """The snapshots that the leader of the newest attempt knows of."""
        self.patches = contextlib.ExitStack()
        self.healed_at = 0.0
        self.has_succeeded = False
        self._outside, self._echo = self.scheduler.new_loop(), echo
        self._triggers = defaultdict(list)

    @property
    def now(self):
        return self.scheduler.now

    def after(self, seconds, action, *args):
        self._outside.call_later(seconds, action, *args)

    def on(self, what, action):
        """Do something the next time that this happens."""
        self._triggers[what].append(action)

    def note(self, what):
        self.counts[what] += 1
        for action in self._triggers.pop(what, ()):
            action()

    def say(self, text):
        self.log.append(f"{self.now:8.3f} {asyncio.get_running_loop().name:3} {text.rstrip()}\n")
        if self._echo:
            print(self.log[-1], end="")

    def sick_for(self, seconds):
        """Note a fault that lasts this long, and return when it ends."""
        self.healed_at = max(self.healed_at, self.now + seconds)
        return self.now + seconds

    def start_afresh(self):
        """What a user does when every saved state is corrupt."""
        self.say("FAULT the operator adds --fresh")
        self.job = _job(self.scenario.nnodes, self.scenario.workers, f"{self.scenario.flags} --fresh")
        self.invariants.starting_afresh()
        for machine in list(self.machines.values())[: self.scenario.machines]:
            machine.kill_agent(self.random.uniform(5, 6))

    def launch_another_job(self):
        """On the same run directory, with another argument."""
        name = f"x{len(self.machines)}"
        machine = self.machines[name] = Machine(self, name)
        machine.other_job = _job(self.scenario.nnodes, self.scenario.workers, self.scenario.flags, "french")
        machine.start_agent()

    def run(self):
        for fault in self.scenario.faults:
            fault(self)
        for machine in self.machines.values():
            self.after(self.random.uniform(0, 1), machine.start_agent)
        if self.scenario.is_impatient:
            self.patches.enter_context(mock.patch("goodput.harness.leader.checkpoint_manager.STALL_TIMEOUT", 6.0))
            self.patches.enter_context(mock.patch("goodput.harness.leader.checkpoint_coordinator.RETRY_DELAYS", [1.0]))
        with self.patches, self.checkpoints.mounted(), self._observed(), contextlib.closing(self.scheduler):
            while not self.scheduler.run(lambda: self.has_succeeded, deadline := self._deadline()):
                if self._deadline() <= deadline:
                    raise Violation(
                        f"the job finishes: it has not, {self.scenario.time_to_finish} s after the last fault"
                    )
        self.invariants.finished()

    def _deadline(self):
        return self.healed_at + self.scenario.time_to_finish

    @contextlib.contextmanager
    def _observed(self):
        start, handler = Attempt.start, logging.Handler()

        def check_and_start(attempt, source, *args, **options):
            self.invariants.choosing(attempt, source)
            self.index = attempt._checkpoints.index
            return start(attempt, source, *args, **options)

        def plan_and_check(replicator, snapshot, plan=SnapshotReplicator._plan):
            self.invariants.placing_copies(copies := plan(replicator, snapshot), replicator._pool)
            return copies

        self.patches.enter_context(mock.patch.object(SnapshotReplicator, "_plan", plan_and_check))
        handler.emit = lambda record: hasattr(record, "said") or self.say(record.getMessage())
        console.redirect(lambda text: self.say(text.removeprefix("\r\x1b[K").removeprefix("goodput: ")))
        logger.setLevel(logging.DEBUG if self._echo else logging.WARNING)
        try:
            with mock.patch.object(Attempt, "start", check_and_start), mock.patch.object(logger, "handlers", [handler]):
                yield
        finally:
            console.redirect()
            logger.setLevel(logging.NOTSET)


class Machine:
    def __init__(self, world, name):
        self.world, self.name, self.memory, self.process = world, name, {}, None
        self.run_mount, self.checkpoint_mount = Mount(world), Mount(world)
        self.cut_off_until = self.firewalled_until = self.unreadable_until = self.late_until = 0.0
        self.domain = self.seat = None
        self.other_job = None
        """That of a second launch, on a machine of its own."""
        self.clock_offset = world.random.uniform(1, 1e5)

    @property
    def is_up(self):
        return self.process is not None and not self.process.loop.is_killed

    def answers(self, other):
        is_running = self.is_up and self.process.loop.deferred is None
        return is_running and self.world.network.blocked_until(self, other) <= self.world.now

    def start_agent(self):
        if not self.is_up:
            self.process = Process(self)

    def kill_agent(self, restart_after):
        if self.is_up:
            self.process.loop.is_killed = True
            self.process.workers.kill()
            self.world.after(restart_after, self.start_agent)

    def lose_memory(self):
        self.memory.clear()
        self.world.invariants.memory_lost(self)


class Process:
    """One run of `goodput run`."""

    def __init__(self, machine):
        self.machine, self.world = machine, (world := machine.world)
        self.number, self.began, self.is_drained = next(world.pids), world.now, False
        self.published = None, {}
        self.loop = loop = world.scheduler.new_loop(machine.name, machine.clock_offset)
        checkpoints = Checkpoints(world, machine.checkpoint_mount, loop)
        run_dir, offset = RunDir(RUN_DIR, Store(world, machine.run_mount, loop)), _UNIX_TIME - machine.clock_offset
        job = machine.other_job or world.job
        job = replace(job, settings=replace(job.settings, domain=machine.domain), preferred_group_rank=machine.seat)
        self._run = RunContext(job, machine.name, run_dir, "id", "run", JobKey(b""), checkpoints, loop.time(), offset)
        reporter, snapshots = Reporter(), SnapshotStore(_Files(self, checkpoints), world.job.slots)
        self.workers = Workers(self, snapshots, reporter)
        self.node = _ObservedNode(self, job, reporter, self.workers, snapshots)
        self.agent = Agent(self._run, self.node, lambda: _Exporters(world))
        loop.create_task(self._main()).add_done_callback(lambda task: task.cancelled() or task.result())

    async def _main(self):
        world, machine = self.world, self.machine
        try:
            shutdown = await self.agent.run(LeaderElection(self._run, Transport(world.network, self)))
        except GoodputError as error:
            console.say(str(error))
            status = "failed"
        else:
            status = shutdown.status
            if not shutdown.keep_snapshots:
                machine.lose_memory()
        world.say(f"exits: {status}")
        if machine.other_job:
            self.loop.is_killed = True
            return
        world.counts[status] += 1
        world.has_succeeded |= status == "succeeded"
        machine.kill_agent(restart_after=world.random.uniform(1, 4))
        world.invariants.agent_ended(self, status)


class _Files(Files):
    def has_room_for(self, slots):
        return slots <= self._world.scenario.room_for_slots


class _ObservedNode(NodeService):
    def __init__(self, process, *args):
        super().__init__(*args)
        self._process = process

    def handle(self, envelope):
        world = self._process.world
        if isinstance(envelope.command, DrainNode) and not self._process.is_drained:
            self._process.is_drained = True
            world.after(world.sick_for(15) - world.now, self._repair)
        if isinstance(envelope.command, StartWorkers):
            world.invariants.starting(self._process)
        world.note(type(envelope.command).__name__)
        super().handle(envelope)

    async def _carry_out(self, command, send):
        if isinstance(command, LinkCommand):
            return await Prober(self._process.machine).handle(command)
        return await super()._carry_out(command, send)

    def _repair(self):
        if (machine := self._process.machine).process is self._process:
            machine.kill_agent(restart_after=machine.world.sick_for(1) - machine.world.now)


class _Exporters:
    metrics_url = None

    def __init__(self, world):
        self._world = world

    def follow(self, ledger):
        self._world.elected_at[ledger.epoch] = self._world.now
        ledger.listeners.append(self._world.events[ledger.epoch].append)
        ledger.listeners.append(functools.partial(self._world.invariants.recorded, ledger.epoch))

    async def serve(self, epoch):
        """There is no endpoint."""

    async def finish(self):
        """There is no post-mortem."""

    def close(self):
        """There is nothing to close."""
