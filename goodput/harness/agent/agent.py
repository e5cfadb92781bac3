"""An agent's part in the job, from one leader's term to the next, and how one is put together on a real machine."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from goodput.checkpoint.snapshot.memory_tier import MemoryTier
from goodput.checkpoint.storage.directory import open_checkpoints
from goodput.config.job import Job
from goodput.dashboards.targets import run_name
from goodput.errors import GoodputError, NameTakenError, UsageError
from goodput.harness.agent.node_service import BeforeStart, NodeService, Replicas, Reporter
from goodput.harness.agent.ray.workers import RayWorkers
from goodput.harness.agent.snapshots import SnapshotFiles, SnapshotStore
from goodput.harness.agent.workers.launchers import Guests
from goodput.harness.agent.workers.local import LocalWorkers, NodeSetup
from goodput.harness.control.context import JobKey, RunContext
from goodput.harness.control.election import JobEndedError, LeaderElection, Term
from goodput.harness.control.network import Interface, peer_interface
from goodput.harness.control.transport import LeaderClient
from goodput.harness.leader.term import Exporters, LeaderTerm, Predecessor
from goodput.harness.protocol.commands import LeaderResigned, NameTaken, Shutdown
from goodput.harness.protocol.reports import Interrupted, Report
from goodput.store.disk_server import DiskServer
from goodput.store.epochs import Epoch
from goodput.store.run_dir import RunDir
from goodput.utils.aio import now
from goodput.utils.console import say


class Agent:
    """Connects one node to each leader in turn. Its store, transport, processes and clock all come from outside."""

    def __init__(self, run: RunContext, node: NodeService, exporters: Callable[[], Exporters]) -> None:
        self.signal: int | None = None
        """One that asked the job to stop, which every later leader must hear of too."""
        self.error: GoodputError | None = None
        self._run = run
        self._node = node
        self._exporters = exporters
        self._first_epoch = 0

    @property
    def has_joined(self) -> bool:
        return self._first_epoch > 0

    @property
    def attempts(self) -> int:
        """One more than the number of the last that this node has worked in."""
        return self._node.attempts

    async def run(self, election: LeaderElection) -> Shutdown:
        """Take part in a job of several agents, until it ends."""
        predecessor: Predecessor | None = None
        while True:
            try:
                term = await election.next_term()
            except JobEndedError as ended:
                return Shutdown(ended.status, keep_snapshots=ended.status == "failed")
            if term.leads:
                shutdown, predecessor = await self._lead(term, predecessor)
                election.abstain()
            else:
                shutdown, predecessor = await self._follow(term, election)
            if shutdown:
                return shutdown
            self._node.on_leader_lost()
            if self._run.job.leaves_on(self.signal):
                election.abstain()

    async def run_alone(self, epoch: Epoch, predecessor: Predecessor | None = None) -> Shutdown | None:
        """Lead a job that has no other agents. None if another agent has taken the run over."""
        return (await self._lead(Term(epoch, True, None), predecessor))[0]

    def interrupt(self, number: int) -> None:
        """Ask the job to stop."""
        self.signal = number
        self._node.interrupted(number)

    async def _lead(self, term: Term, predecessor: Predecessor | None) -> tuple[Shutdown | None, Predecessor]:
        leader = LeaderTerm(self._run, term, self._node.handle, predecessor, self._exporters())
        self._join(term, leader.agents.from_own_agent)
        shutdown = await leader.run()
        self.error = leader.error if shutdown else None
        # If the others were dead rather than out of reach, this agent will succeed itself.
        heard_at = min((agent.heard_at for agent in leader.agents.connected()), default=now())
        return shutdown, Predecessor(self._run.node, heard_at, leader.clock_offset, self._first_epoch)

    async def _follow(self, term: Term, election: LeaderElection) -> tuple[Shutdown | None, Predecessor]:
        assert term.endpoint is not None
        run = self._run
        leader = term.epoch.lease.node
        if term.job_key is not None and term.job_key != run.job_key.value:
            await self._node.stop_replicas()  # whose workers have the old one
            run.job_key.value = term.job_key
        if run.disk_server:
            run.disk_server.job_has_formed()
        client = LeaderClient(term.endpoint, run.key(term.epoch.number), run.node, self._node.handle)
        say(f"{run.node} joined the run in {run.run_dir.path}, which {leader} leads")
        self._join(term, client.send)
        ending = await client.follow(run.job.beat, run.job.max_missed_heartbeats, self._node.is_stepping)
        if isinstance(ending, NameTaken):
            raise NameTakenError(f"an agent named {run.node} is already in this run; give each its own --node-name")
        if ending is None:
            say(f"{run.node} has lost its leader {leader}", logging.DEBUG)
            election.leader_fell_silent(client.last_beat, client.heard_at)
            if client.has_witnesses and not self._node.has_workers:
                election.leave_to_witnesses()
        elif isinstance(ending, Shutdown) and ending.status == "failed":
            report = "" if run.run_dir.is_on_leaders_disk else f", or run: goodput report {run.run_dir.path}"
            say(f"the job has failed; see the output of {leader}{report}", logging.ERROR)
        predecessor = Predecessor(
            leader, client.heard_at, client.clock_offset, self._first_epoch, isinstance(ending, LeaderResigned)
        )
        return ending if isinstance(ending, Shutdown) else None, predecessor

    def _join(self, term: Term, send: Callable[[Report], None]) -> None:
        self._first_epoch = self._first_epoch or term.epoch.number
        self._node.register(send)
        if self.signal:
            send(Interrupted(self.signal))


class OpenedRun(NamedTuple):
    """A run whose files this node has opened."""

    run: RunContext
    interface: Interface
    setup: NodeSetup
    files: SnapshotFiles


def open_run(
    job: Job,
    node: str,
    run_dir: RunDir,
    run_id: str,
    interface: Interface,
    began: float,
    key: JobKey,
    disk: DiskServer | None = None,
) -> OpenedRun:
    """Blocks. Raises NameTakenError if another live agent on this machine has the node's name."""
    checkpoints = open_checkpoints(job.settings.checkpoint_dir or run_dir.checkpoints)
    name = run_name(job.whole_run(run_dir))
    clock_offset = time.time() - time.monotonic()
    run = RunContext(job, node, run_dir, run_id, name, key, checkpoints, began, clock_offset, disk)
    for_peers = peer_interface(job.settings.peer_interface, interface) if job.clustered else None
    tier = MemoryTier.open(job.settings.snapshot_dir, run_dir, run_id, node, checkpoints)
    try:
        setup = NodeSetup(run, tier)
    except UsageError:
        tier.remove_if_empty()
        raise
    return OpenedRun(run, interface, setup, SnapshotFiles(tier, setup.budget, lambda: key.value, for_peers))


def make_agent(
    opened: OpenedRun,
    reporter: Reporter,
    replicas: Replicas | None = None,
    before_start: BeforeStart | None = None,
    guests: Guests | None = None,
) -> tuple[Agent, NodeService, LocalWorkers]:
    run, interface, setup, files = opened
    snapshots = SnapshotStore(files, run.job.slots, run.run_dir.locate)
    workers = (RayWorkers if run.job.settings.ray else LocalWorkers)(run, setup, interface, snapshots, reporter, guests)
    node = NodeService(run.job, reporter, workers, snapshots, replicas, before_start)
    return Agent(run, node, lambda: Exporters(run, interface.advertised)), node, workers
