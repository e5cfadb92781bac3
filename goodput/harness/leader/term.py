"""Run the `Leader` for one epoch, with all that surrounds it: the lease, the connections and the ledger."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from goodput.errors import GoodputError
from goodput.harness.control.agents import AgentConnections
from goodput.harness.control.context import RunContext
from goodput.harness.control.election import LeaseKeeper, Term
from goodput.harness.control.retries import status_after
from goodput.harness.leader.checkpoint_manager import CheckpointManager
from goodput.harness.leader.context import LeaderContext, StopControl
from goodput.harness.leader.exporters import Exporters
from goodput.harness.leader.incidents import IncidentReporter
from goodput.harness.leader.leader import Leader, Takeover
from goodput.harness.leader.ledger import Ledger, read_ledger
from goodput.harness.protocol.commands import CommandEnvelope, HeartbeatAck, LeaderResigned, Shutdown
from goodput.ledger.events import Ended
from goodput.store import requests
from goodput.store.epochs import Epochs, LeaseState
from goodput.store.status import ClusterStatus, read_cluster_status, write_cluster_status
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.console import say, warn
from goodput.utils.log import ignoring

__all__ = ["Exporters", "LeaderTerm", "Predecessor"]

_BRIEF_TIMEOUT = 3.0


@dataclass(frozen=True)
class Predecessor:
    """The leader of the last term that this agent took part in."""

    name: str
    heard_at: float
    clock_offset: float | None
    """Turns our clock into that leader's ledger time."""
    first_epoch: int = 0
    """The first that this agent took part in. A ledger that ends before it knows nothing of this launch."""
    has_handed_over: bool = False


class LeaderTerm:
    """One agent's time as leader.

    It renews its lease and answers heartbeats from its first moment, so that however long the ledger takes to read,
    the other agents have no reason to elect another.
    """

    def __init__(
        self,
        run: RunContext,
        term: Term,
        own_agent: Callable[[CommandEnvelope], None],
        predecessor: Predecessor | None,
        exporters: Exporters,
    ) -> None:
        known_offset = predecessor.clock_offset if predecessor else None
        self.clock_offset = run.clock_offset if known_offset is None else known_offset
        self.agents = AgentConnections(run.job, run.node, own_agent, self._heartbeat_ack)
        self._run = run
        self._epoch = term.epoch.number
        self._predecessor = predecessor
        self._exporters = exporters
        self._lease = LeaseKeeper(Epochs(run.run_dir), term.epoch, run.job.beat)
        self._stop = StopControl(self.agents.changes)
        self._leader: Leader | None = None
        self._ledger: Ledger | None = None
        if term.endpoint:
            self.agents.serve(term.endpoint, run.key(self._epoch))

    @property
    def error(self) -> GoodputError | None:
        return self._stop.error

    async def run(self) -> Shutdown | None:
        """Lead until the job ends. None if another agent has taken over, or this one should let another."""
        leading = asyncio.create_task(self._lead())
        beating = create_task(self._beat())
        replaced = create_task(self._lease.replaced.wait())
        try:
            await asyncio.wait([leading, beating, replaced], return_when=asyncio.FIRST_COMPLETED)
            if leading.done() and (shutdown := leading.result()) and await self._is_still_leader():
                await self._shut_down(shutdown)
                return shutdown
            if self._leader and self._leader.hands_over and not self._lease.replaced.is_set():
                await self._end_term("resigned", LeaderResigned())
                return None
            if self._run.job.clustered:
                fate = "has been replaced" if self._lease.replaced.is_set() else "is cut off, and resigns"
                warn(f"{self._run.node} {fate} as leader")
            self.agents.close()
            leading.cancel()
            await self._lease.release("resigned")
            return None
        finally:
            for task in (leading, beating, replaced):
                task.cancel()
            self.agents.close()
            self._lease.abandon()
            self._exporters.close()
            if self._ledger:
                self._ledger.abandon()

    async def _lead(self) -> Shutdown | None:
        try:
            state, position, unsaved = await read_ledger(self._run.run_dir)
            predecessor = self._predecessor
            if predecessor and state.epoch < predecessor.first_epoch:
                predecessor = None
            if predecessor and state.status != "running":  # it had ended the job, but not said so in its lease
                return Shutdown(state.status, keep_snapshots=state.status == "failed")
            ledger = self._ledger = Ledger(self._run.run_dir, self._epoch, self.clock_offset, state, position, unsaved)
            await self._launch(ledger, is_takeover=predecessor is not None)
        except OSError as error:
            if (self._predecessor or status_after(error, self._run.job) == "stopped") and self._run.job.clustered:
                warn(f"{self._run.node} cannot read the ledger ({error.strerror})")
                return None
            return self._fail(GoodputError(f"cannot read the ledger in {self._run.run_dir.path} ({error.strerror})"))
        except GoodputError as error:
            return self._fail(error)
        takeover = None
        if predecessor:
            nodes = await self._live_nodes()
            takeover = Takeover(predecessor.name, predecessor.heard_at, nodes, predecessor.has_handed_over)
        with contextlib.closing(self._make_leader(ledger)) as leader:
            self._leader = leader
            try:
                if not takeover:
                    with ignoring(OSError):  # they are then taken up a little later
                        await leader.rollbacks.at_launch()
            except GoodputError as error:
                ledger.record(Ended(time=ledger.time(), status="failed"))
                return self._fail(error)
            duties = [create_task(self._tick(leader)), create_task(self._sync_run_store(leader))]
            try:
                return await leader.run(takeover)
            finally:
                for task in duties:
                    task.cancel()

    async def _launch(self, ledger: Ledger, *, is_takeover: bool) -> None:
        run = self._run
        job = self._run.job
        self._exporters.follow(ledger)
        roles = job.role.roles if job.role and job.replica is None else []
        began = now() if self._predecessor else run.began
        notes = await ledger.launch(began, run.node, job.arguments, job.settings, takeover=is_takeover, roles=roles)
        if job.replica is None:
            create_task(to_daemon_thread(run.run_dir.reserve_space))
            await self._exporters.serve(self._epoch)
            metrics = f"; metrics at {self._exporters.metrics_url}" if self._exporters.metrics_url else ""
            say(f"{'taking over' if is_takeover else 'run directory'} {run.run_dir.path}{metrics}")
            for note in notes:
                say(note)

    def _make_leader(self, ledger: Ledger) -> Leader:
        run = self._run
        job = self._run.job
        incidents = IncidentReporter(ledger, self.agents, job, run.run_dir)
        manager = CheckpointManager(run, ledger, self._lease.confirm, incidents.warn)
        context = LeaderContext(
            job, run.run_dir, self.agents, ledger, incidents, self._stop, run.disk_server, run.job_key.value
        )
        return Leader(context, manager)

    def _fail(self, error: GoodputError) -> Shutdown:
        say(str(error), logging.ERROR)
        self._stop.fail(error)
        return Shutdown(status_after(error, self._run.job), keep_snapshots=True)

    async def _live_nodes(self) -> list[str]:
        with ignoring(OSError):
            status = await to_daemon_thread(lambda: read_cluster_status(self._run.run_dir), _BRIEF_TIMEOUT)
            return [node.name for node in status.nodes if node.state in ("active", "spare")]
        return []

    async def _is_still_leader(self) -> bool:
        with ignoring(GoodputError):
            await self._lease.confirm()
        return not self._lease.replaced.is_set()

    async def _shut_down(self, shutdown: Shutdown) -> None:
        """Record the end, dismiss the other agents, and ask Slurm for a new allocation if the run needs one."""
        if self._run.disk_server:
            self._run.disk_server.job_has_formed()
        await self._end_term(shutdown.status, shutdown)
        # Side by side, since the run directory may be frozen and the allocation about to end.
        requeue = [self._leader.requeue_if_due()] if self._leader and shutdown.status != "succeeded" else []
        await asyncio.gather(self._tidy_run_dir(), *requeue)

    async def _end_term(self, state: LeaseState, command: Shutdown | LeaderResigned) -> None:
        if self._ledger:
            await self._ledger.close()
        await self._lease.release(state)
        others = [name for name in self.agents.handles if name != self._run.node]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BRIEF_TIMEOUT):  # whoever misses this reads it in the lease
                await self.agents.request(dict.fromkeys(others, command), _BRIEF_TIMEOUT)

    async def _tidy_run_dir(self) -> None:
        with ignoring(OSError):
            await to_daemon_thread(self._run.run_dir.release_space, _BRIEF_TIMEOUT)
        await self._exporters.finish()

    def _heartbeat_ack(self) -> HeartbeatAck:
        return HeartbeatAck(
            self._lease.beat, now() + self.clock_offset, bool(self._leader and self._leader.has_several_at_work)
        )

    async def _beat(self) -> None:
        """Returns if this agent, rather than all the others, seems to be the one that is cut off."""
        while True:
            await asyncio.sleep(self._run.job.beat)
            if self.agents.seems_cut_off():
                return
            self.agents.count_beat()

    async def _tick(self, leader: Leader) -> None:
        while True:
            await asyncio.sleep(self._run.job.beat)
            leader.tick()

    async def _sync_run_store(self, leader: Leader) -> None:
        """Publish the nodes' states, and take the requests of `goodput drain`, `stop`, `update` and the like."""
        run_dir = self._run.run_dir
        job = self._run.job
        published: ClusterStatus | None = None
        while True:
            with ignoring(OSError):
                if (status := leader.cluster_status(self._exporters.metrics_url)) != published:
                    await to_daemon_thread(functools.partial(write_cluster_status, run_dir, status))
                    published = status
            with ignoring(OSError):
                for request in await to_daemon_thread(lambda: requests.take_requests(run_dir)):
                    if isinstance(request, requests.Drain):
                        leader.planned_stops.drain(request.node)
                    elif isinstance(request, requests.Rollback):
                        problem = await leader.rollbacks.serve(request)
                        if problem and not request.is_awaited:  # it came as the job was starting
                            warn(problem)
                    elif isinstance(request, requests.Profile):
                        create_task(self._profile(leader, request))
                    else:
                        leader.steering.take(request)
            await asyncio.sleep(job.beat if job.clustered else 1.0)

    async def _profile(self, leader: Leader, request: requests.Profile) -> None:
        try:
            outcome = requests.Answer(await leader.profile(request.steps, request.ranks))
        except GoodputError as error:
            outcome = requests.Answer(error=str(error))
        await to_daemon_thread(lambda: requests.answer(self._run.run_dir, request, outcome))
