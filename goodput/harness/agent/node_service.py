"""Carry out the leader's commands on this node."""

import asyncio
import functools
import logging
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

from goodput.config.job import Job
from goodput.errors import GoodputError
from goodput.harness.agent.domain import has_given_rank
from goodput.harness.agent.snapshots import SnapshotStore
from goodput.harness.control.pulse import Pulse
from goodput.harness.protocol import commands, reports, worker
from goodput.harness.protocol.commands import TIME_TO_PARK
from goodput.harness.protocol.reports import Failure, Reply, Report
from goodput.monitors.fingerprints import RecentFingerprints
from goodput.scheduler.slurm import environment as slurm_env
from goodput.utils.aio import create_task, now
from goodput.utils.console import say, show
from goodput.utils.log import TRACE, logger

Send = Callable[[Report], None]
BeforeStart = Callable[[commands.StartWorkers], Awaitable[None]]

_FINGERPRINTS_FOR_A_NEW_LEADER = 32 << 10  # bytes, which every node sends it
_ROUTINE = (
    commands.CollectDiagnostics,
    commands.KeepFingerprints,
    commands.ReleaseSnapshots,
    commands.ReplicateSnapshot,
    commands.SetSnapshotInterval,
    reports.Progress,
    worker.SnapshotTaken,
)


class Reporter:
    """Sends reports to whoever leads now. While nobody does, they are dropped."""

    def __init__(self) -> None:
        self._send: Send = lambda _: None

    def connect(self, send: Send) -> None:
        self._send = send

    def send(self, report: Report) -> None:
        self.to_this_leader()(report)

    def to_this_leader(self) -> Send:
        """For reports that would mislead a later leader, such as replies."""
        send = self._send

        def log_and_send(report: Report) -> None:
            if not isinstance(report, Reply) or report.failure:
                _log("reporting", report)
            send(report)

        return log_and_send


class Workers(Protocol):
    """This node's worker processes, and its GPUs."""

    @property
    def gpu_count(self) -> int: ...

    async def start(self, command: commands.StartWorkers, report: Send) -> bool:
        """Returns whether they are warm."""

    async def stop(self, snapshot_step: int | None, keep_within: float | None) -> commands.Survivors | None:
        """Returns when they have gone or, with `keep_within`, parked. There may be none."""

    async def handle(self, command: commands.WorkerCommand) -> object: ...

    def update_slots(self) -> None:
        """Tell the workers which slots the snapshot store has released."""

    def repeat_faults(self) -> None:
        """Report the GPUs' faults and the standbys again, for a new leader."""

    def stop_waiting_for_preload(self) -> None:
        """The job is to stop, so a start should not wait for the fork server."""


class Replicas(Protocol):
    """The replicas of other roles that this node hosts."""

    placement_index: int | None

    def standing_reports(self) -> list[Report]:
        """What a new leader must hear again."""

    async def assign(self, command: commands.AssignReplicas) -> None: ...

    def start_server(self, role: str, replica: int) -> None: ...


class NodeService:
    """Takes each command to the part of the agent that it is for, and answers requests."""

    def __init__(
        self,
        job: Job,
        reporter: Reporter,
        workers: Workers,
        snapshots: SnapshotStore,
        replicas: Replicas | None = None,
        before_start: BeforeStart | None = None,
    ) -> None:
        self._before_start = before_start
        self._job = job
        self._reporter = reporter
        self._workers = workers
        self._snapshots = snapshots
        self._replicas = replicas
        self._instance = uuid.uuid4().hex
        self._attempts = 0
        self._diverged: tuple[int, int] | None = None
        self._is_drained = False
        self._fingerprints = RecentFingerprints(_FINGERPRINTS_FOR_A_NEW_LEADER)
        self._pulse: Pulse | None = None
        """While this node has workers."""
        self._shares_console = slurm_env.current_step(os.environ) is not None
        self._lock = asyncio.Lock()  # starts and stops happen one at a time, in the order given

    @property
    def is_drained(self) -> bool:
        return self._is_drained

    @property
    def attempts(self) -> int:
        return self._attempts

    @property
    def has_workers(self) -> bool:
        return self._pulse is not None

    def is_stepping(self) -> bool:
        return self._pulse is not None and self._pulse.is_beating(now())

    def register(self, send: Send) -> None:
        self._reporter.connect(send)
        self._reporter.send(
            reports.Register(
                instance=self._instance,
                workers=self._job.config.nproc_per_node,
                preferred_group_rank=self._job.preferred_group_rank,
                has_given_rank=has_given_rank(self._job),
                domain=self._job.settings.domain,
                address=self._snapshots.address,
                snapshots=self._snapshots.shards,
                attempts=self._attempts,
                diverged=self._diverged,
                drained=self._is_drained,
                gpus=self._workers.gpu_count,
                placement_index=self._replicas.placement_index if self._replicas else None,
                fingerprints=self._fingerprints.since(),
            )
        )
        self._workers.repeat_faults()
        for report in self._replicas.standing_reports() if self._replicas else ():
            self._reporter.send(report)

    def handle(self, envelope: commands.CommandEnvelope) -> None:
        _log("received", envelope.command)
        create_task(self._answer(envelope, self._reporter.to_this_leader()))

    def interrupted(self, number: int) -> None:
        self._workers.stop_waiting_for_preload()
        self._reporter.send(reports.Interrupted(number))

    def on_leader_lost(self) -> None:
        """End all that a lost leader began. Workers can be slow to die, so the next leader is sought meanwhile."""
        self._reporter.connect(lambda _: None)
        self._snapshots.cancel_replication()
        create_task(self.stop_workers(keep_within=TIME_TO_PARK if self._job.restarts_in_place else None))

    async def stop_replicas(self) -> None:
        if self._replicas:
            await self._replicas.assign(commands.AssignReplicas(None))

    async def stop_workers(
        self, snapshot_step: int | None = None, keep_within: float | None = None
    ) -> commands.Survivors | None:
        async with self._lock:
            self._pulse = None
            return await self._workers.stop(snapshot_step, keep_within)

    async def _answer(self, envelope: commands.CommandEnvelope, send: Send) -> None:
        request_id = envelope.request_id or 0
        try:
            reply = Reply(request_id, msgspec.to_builtins(await self._carry_out(envelope.command, send)))
        except (OSError, GoodputError) as error:
            logger.debug("%s has failed: %s", type(envelope.command).__name__, error)
            reply = Reply(request_id, failure=Failure.of(error))
        if envelope.request_id is not None:
            send(reply)

    async def _carry_out(self, command: commands.Command, send: Send) -> object:
        if isinstance(command, commands.WorkerCommand):
            return await self._workers.handle(command)
        if isinstance(command, commands.SnapshotCommand):
            return await self._snapshots.handle(command)
        match command:
            case commands.StartWorkers():
                self._attempts = max(self._attempts, command.attempt + 1)
                if self._before_start:
                    await self._before_start(command)
                async with self._lock:
                    self._diverged = None
                    self._pulse = Pulse()
                    return await self._workers.start(command, functools.partial(self._report_from_workers, send))
            case commands.StopWorkers(snapshot_step, keep_within):
                return await self.stop_workers(snapshot_step, keep_within)
            case commands.ReleaseSnapshots(snapshots):
                self._snapshots.release(lambda shard: shard.version in snapshots)
                self._workers.update_slots()
            case commands.KeepSnapshots(snapshots):
                async with self._lock:  # workers that are being stopped may yet finish one more
                    self._snapshots.release(lambda shard: shard.version not in snapshots)
            case commands.Announce(message, is_culprit, traceback):
                # srun merges the nodes' output, where the leader has said it already.
                level = logging.DEBUG if self._shares_console else logging.WARNING if is_culprit else logging.INFO
                if traceback:
                    show(traceback, level)
                say(message, level)
            case commands.KeepFingerprints(fingerprints):
                self._fingerprints.add(fingerprints)
            case commands.DrainNode():
                self._is_drained = True
            case commands.AssignReplicas() if self._replicas:
                await self._replicas.assign(command)
            case commands.StartServer(role, replica) if self._replicas:
                self._replicas.start_server(role, replica)
        return None

    def _report_from_workers(self, send: Send, report: Report) -> None:
        if isinstance(report, reports.WorkerEventReport) and isinstance(report.event, worker.NonFiniteLoss):
            self._diverged = self._diverged or (report.attempt, report.event.step)
        elif isinstance(report, reports.Progress) and self._pulse:
            self._pulse.observe(report.rows, now())
        elif isinstance(report, reports.WorkerFailed) and self._pulse:
            self._pulse.stop()
        if isinstance(report, reports.Progress) and report.fingerprints:
            self._fingerprints.add(report.fingerprints)
        send(report)


def _log(verb: str, message: commands.Command | Report) -> None:
    subject = message.event if isinstance(message, reports.WorkerEventReport) else message
    logger.log(TRACE if isinstance(subject, _ROUTINE) else logging.DEBUG, "%s %.500r", verb, message)
