"""The replicas that this node hosts. Each is a run of one node, under `RUN_DIR/roles/`, which this agent leads.

So a replica has all that a job has (warm restarts, hang detection, snapshots, a ledger) and shares no fate with it.
"""

import asyncio
import contextlib
import contextvars
import functools
import logging
from typing import Any

from goodput.config import role_jobs
from goodput.config.roles import PlacedReplica
from goodput.errors import GoodputError
from goodput.harness.agent.agent import OpenedRun, make_agent, open_run
from goodput.harness.agent.node_service import Reporter
from goodput.harness.control.context import RunContext
from goodput.harness.control.network import Interface
from goodput.harness.leader.term import Predecessor
from goodput.harness.protocol.commands import AssignReplicas, StartWorkers
from goodput.harness.protocol.reports import ReplicaFailed, Report, ServerStarts, StopReplica
from goodput.ledger.events import Status
from goodput.store.epochs import Epoch, Epochs
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.console import message_prefix, say


class RoleReplicaManager:
    """Starts and stops the replicas that the job's leader assigns to this node."""

    def __init__(self, run: RunContext, interface: Interface, reporter: Reporter) -> None:
        self.placement_index: int | None = None
        self._failed: list[ReplicaFailed] = []
        self._waiting: dict[ServerStarts, asyncio.Future[None]] = {}
        self._run = run
        self._interface = interface
        self._reporter = reporter
        self._job_context = contextvars.copy_context()
        self._running: list[asyncio.Task[None]] = []
        self._lock = asyncio.Lock()
        self._ending: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        """Resolved when the running replicas are to end."""

    async def assign(self, command: AssignReplicas) -> None:
        async with self._lock:
            self._ending.set_result(command.status)
            try:
                await asyncio.gather(*self._running)
            finally:
                self._ending = asyncio.get_running_loop().create_future()
            self.placement_index = command.placement_index
            self._failed = []
            roles = self._run.job.roles
            index = command.placement_index
            placed = roles.placement[index] if roles and index is not None else []
            self._running = [create_task(self._host(each, command.lost, self._ending)) for each in placed]

    def standing_reports(self) -> list[Report]:
        return [*self._failed, *self._waiting]

    def start_server(self, role: str, replica: int) -> None:
        for report, may_start in self._waiting.items():
            if (report.role, report.replica) == (role, replica) and not may_start.done():
                may_start.set_result(None)

    async def close(self) -> None:
        """End the replicas at once, and keep their snapshots."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _host(self, placed: PlacedReplica, lost: list[str], ending: asyncio.Future[Status]) -> None:
        message_prefix.set(f"{placed.role.name} {placed.replica}: ")
        try:
            status = await self._lead(placed, lost, ending)
        except (GoodputError, OSError) as error:
            say(str(error), logging.ERROR)
            status = "failed"
        if status == "failed" and not ending.done():
            self._failed.append(ReplicaFailed(placed.role.name, placed.replica))
            self._tell_job(self._failed[-1])

    async def _lead(self, placed: PlacedReplica, lost: list[str], ending: asyncio.Future[Status]) -> Status:
        began = now()
        opened, epoch, lost_host = await to_daemon_thread(lambda: self._open(placed, lost, began))
        predecessor = Predecessor(lost_host, began - self._run.job.heartbeat_timeout, None) if lost_host else None
        reporter = Reporter()
        keep_snapshots = True
        spec = opened.run.job.role
        wait = functools.partial(self._wait_for_trainer, placed, ending, has_moved=lost_host is not None)
        agent, node, workers = make_agent(opened, reporter, None, wait if spec and spec.restarts_trainer else None)
        # A callback runs no sooner than the agent's first wait, by which time it has registered with itself.
        ending.add_done_callback(lambda status: reporter.send(StopReplica(status.result())))
        try:
            shutdown = await agent.run_alone(epoch, predecessor)
            await node.stop_workers()
            keep_snapshots = shutdown is not None and shutdown.keep_snapshots
        finally:
            await workers.close(keep_snapshots=keep_snapshots)
        return shutdown.status if shutdown else "stopped"  # another node has been given the replica

    async def _wait_for_trainer(
        self, placed: PlacedReplica, ending: asyncio.Future[Status], start: StartWorkers, *, has_moved: bool
    ) -> None:
        """A trainer that went on would sample from the server's first weights, and take them for its own."""
        report = ServerStarts(placed.role.name, placed.replica, has_moved or start.restart_count > 0)
        may_start = self._waiting[report] = asyncio.get_running_loop().create_future()
        self._tell_job(report)
        try:
            awaited: list[asyncio.Future[Any]] = [may_start, ending]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiting.pop(report, None)

    def _tell_job(self, report: Report) -> None:
        """A leader on this node acts at once, and what it says must not bear the replica's name."""
        self._job_context.run(self._reporter.send, report)

    def _open(self, placed: PlacedReplica, lost: list[str], began: float) -> tuple[OpenedRun, Epoch, str | None]:
        """Blocks. The last is the node that was hosting this replica when it was lost, in this launch of the job."""
        run = self._run
        with contextlib.closing(self._interface.listen()) as free:
            job = role_jobs.replica(run.job, placed, run.run_dir, free.getsockname()[1])
        run_dir = run.run_dir.replica(placed.role.name, placed.replica)
        opened = open_run(job, run.node, run_dir, run_dir.create(), self._interface, began, run.job_key)
        state = run_dir.read_state()
        lost_host = next((node for node in state.active_nodes if node in lost and state.status == "running"), None)
        # The job's leader has given it to this node, whatever a frozen one may still believe.
        return opened, Epochs(run_dir).take_alone(run.node, even_if_live=True), lost_host
