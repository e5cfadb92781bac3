"""This node's workers for one attempt: start them, pass on what they say and do, and give them back."""

import asyncio
import dataclasses
import math
import os
import shutil
import signal
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import msgspec
from torch.distributed.elastic.utils import macros

from goodput.checkpoint.snapshot.buffers import SnapshotBufferConfig
from goodput.config.job import Job
from goodput.errors import EXIT_STOPPED
from goodput.harness.agent.compiler_caches import CompilerCaches
from goodput.harness.agent.node_service import Send
from goodput.harness.agent.output import Environments, WorkerLogFiles, relays
from goodput.harness.agent.pinned_code import NodeCode, command_with, program_with
from goodput.harness.agent.snapshots import SnapshotStore
from goodput.harness.agent.workers.failure_causes import ExitEvidence, find_cause
from goodput.harness.agent.workers.handle import WorkerAssignment, WorkerHandle
from goodput.harness.agent.workers.http_health import HttpHealthCheck
from goodput.harness.agent.workers.launchers import WorkerLauncher
from goodput.harness.agent.workers.pool import WorkerPool
from goodput.harness.control.context import RunContext
from goodput.harness.process.fork_server.manager import ForkServerManager
from goodput.harness.process.processes import Processes, spawn_request
from goodput.harness.protocol.commands import StartWorkers
from goodput.harness.protocol.reports import Progress, WorkerEventReport, WorkerExited
from goodput.harness.protocol.steps import StepAggregator
from goodput.harness.protocol.worker import (
    DRILL_VARIABLE,
    FETCHED,
    SPEC_VARIABLE,
    Logged,
    NextAttemptIO,
    Parked,
    PreloadStale,
    Raised,
    Recoverable,
    Restored,
    RoleContext,
    RunsSources,
    Signalled,
    SnapshotTaken,
    StartProfile,
    UsedCompiled,
    WorkerEvent,
    WorkerSpec,
)
from goodput.ledger.log_names import rank_log
from goodput.monitors.fingerprints import Fingerprints
from goodput.monitors.kernel_log import KernelLog
from goodput.monitors.signatures import Signatures
from goodput.store.leader_disk import own_ticket
from goodput.store.outbox import outbox
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.log import ignoring, logger
from goodput.utils.threads import run_in_daemon_thread

_TIME_TO_SNAPSHOT = 2.0  # beyond what a snapshot takes
_MOST_TIME_TO_SNAPSHOT = 60.0
_TIME_TO_READ = 0.5
_OF_AN_ATTEMPT = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")
_STDERR_WINDOW = 30.0  # a process that has lived on for this many seconds did not die of what it printed


@dataclass(frozen=True)
class NodeResources:
    """What every attempt on this node has in common."""

    run: RunContext
    environment: dict[str, str]
    signatures: Signatures
    kernel_log: KernelLog
    snapshots: SnapshotStore
    control_folder: Path
    processes: Processes | None
    launcher: WorkerLauncher
    pool: WorkerPool
    fork_servers: ForkServerManager | None
    role_context: RoleContext | None
    compiler_caches: CompilerCaches
    code: NodeCode


def worker_spec(
    node: NodeResources, job: Job, start: StartWorkers, rank: int, buffers: SnapshotBufferConfig
) -> WorkerSpec:
    """As for a node's only worker, in a new process."""
    return WorkerSpec(
        program=job.program,
        log=None,
        node=node.run.node,
        agent_pid=os.getpid(),
        run_dir=str(node.run.run_dir.path),
        set_up_record=str(node.run.run_dir.set_up(rank)),
        attempt=start.attempt,
        epoch=start.epoch,
        secret=node.run.job_key.value,
        ticket=own_ticket(),
        source=start.source,
        had_steps=start.had_steps,
        finished_attempts=start.finished_attempts,
        counter_offset=start.counter_offset,
        script_saved=start.script_saved,
        own_wins_after=start.own_wins_after,
        buffers=buffers,
        fixed_interval=job.settings.snapshot_every is not None,
        checkpoint_steps=job.settings.checkpoint_steps,
        code=node.code.file(start.code),
        flops_per_step=job.settings.flops_per_step,
        peak_flops=job.settings.peak_flops,
        measured_peak=start.measured_peak,
        compare_replicas=job.settings.compare_replicas,
        watches_loss=job.settings.loss_spike != "ignore" and job.replica is None,
        first_loss=start.first_loss,
        skipped=start.skipped,
        auto_attach=job.settings.auto_attach,
        new_hyperparameters=job.settings.hyperparameters == "new",
        checkpoints=str(node.run.checkpoints.path),
        history=f"{node.run.run_id}-{start.origin}",
        rollbacks=start.rollbacks,
        role_context=node.role_context,
        drill=node.environment.get(DRILL_VARIABLE) if job.replica is None else None,
        set_up=start.set_up if start.swaps_groups else None,
        is_standby=start.is_standby,
    )


def new_worker_spec(
    node: NodeResources, job: Job, start: StartWorkers, local_rank: int, buffers: SnapshotBufferConfig
) -> WorkerSpec:
    """For one of the node's workers, in a new process."""
    if program := program_with(job.program, start.code):
        arguments = macros.substitute([os.fsdecode(word) for word in program.args], str(local_rank))
        program = msgspec.structs.replace(program, args=[os.fsencode(word) for word in arguments])
    return msgspec.structs.replace(
        worker_spec(node, job, start, start.first_rank + local_rank, buffers),
        program=program,
        local_rank=local_rank,
        local_world_size=job.config.nproc_per_node,
        expected_environment=node.fork_servers.expected_environment(local_rank) if node.fork_servers else None,
    )


class WorkerGroup:
    """The worker processes of one attempt on this node."""

    def __init__(
        self,
        node: NodeResources,
        job: Job,
        start: StartWorkers,
        environments: Environments,
        logs: WorkerLogFiles,
        buffers: SnapshotBufferConfig,
        report: Send,
    ) -> None:
        self.start = start
        self.stale_variable: str | None = None
        """One that the script now sets differently from how the fork server had it."""
        self._node = node
        self._job = job
        self._environments = environments
        self._logs = logs.files
        self._tee = logs.tee
        self._report = report
        self._halting = False
        self._is_recoverable = False
        self._sources: list[RunsSources] = []
        self._sent: set[int] = set()  # signals of our own, which a worker cannot tell from a scheduler's
        self._health: asyncio.Task[None] | None = None
        self._flushing: Future[None] | None = None
        self._pool = node.pool
        self._changes = node.pool.changes
        self._aggregator = StepAggregator(len(environments))
        self._filled = {(shard.rank, shard.slot) for shard in node.snapshots.shards}
        """The slots that are busy because the store holds a shard there, and not because a worker is filling one."""
        self.workers = [self._prepare(local_rank, buffers) for local_rank in environments]
        """Until `halt`."""
        self._relays = [relay for worker in self.workers for relay in (worker.stdout, worker.stderr)]

    async def launch(self) -> bool:
        """Whether the start was warm."""
        node = self._node
        for worker in self.workers:
            if worker.spec.handover:
                worker.unpark()
                self._exited(worker)  # it may have died since it was chosen
        if all(worker.spec.handover for worker in self.workers):
            return True
        is_warm = await node.launcher.launch(self.workers, list(self._environments.values()), cold=self.start.cold)
        if node.role_context and self._job.role and self._job.role.health and not self._halting:
            run = dataclasses.replace(node.run, job=self._job)
            check = HttpHealthCheck(
                run, node.role_context, self.workers[0], self.start.attempt, self._report, self._run_on_ready
            )
            self._health = create_task(check.run())
        return is_warm

    def tick(self, now: float) -> None:
        for local_rank, worker in enumerate(self.workers):
            worker.read_events()  # first, so that the leader knows which step the rows start from
            self._aggregator.add(local_rank, worker.page.read_rows())
            if pid := worker.trainer_pid:
                worker.cpu_wait.sample(pid)
            if self._node.fork_servers:
                self._node.fork_servers.learn(local_rank, worker.read_imports())
        if not self._is_recoverable and all(each.page.fields.recoverable for each in self.workers):
            self._is_recoverable = True
            event = Recoverable(any(each.page.fields.counts_for_itself for each in self.workers))
            self._report(WorkerEventReport(self.start.attempt, self.start.first_rank, event))
        rows = self._aggregator.drain(now)
        # After the rows, so that a step's fingerprint reaches the leader no later than the step.
        records = b"".join(worker.page.read_fingerprints(unfinished=now == math.inf) for worker in self.workers)
        if rows or records:
            fingerprints = Fingerprints(self.start.attempt, self._node.run.node, self.start.world_size, records)
            self._report(Progress(self.start.attempt, rows, fingerprints if records else None))

    def free_released_slots(self) -> None:
        released = self._filled.difference((shard.rank, shard.slot) for shard in self._node.snapshots.shards)
        self._filled -= released
        for rank, slot in released:
            if 0 <= (local_rank := rank - self.start.first_rank) < len(self.workers):
                self.workers[local_rank].page.fields.busy[slot] = False

    def signal(self, number: int) -> None:
        self._sent.add(number)
        for worker in self.workers:
            self._node.launcher.signal(worker, number)

    async def halt(self, snapshot_step: int | None, keep_within: float | None) -> None:
        """End the attempt. With `keep_within`, the workers that park in that time are kept."""
        if snapshot_step is not None:
            longest = max(worker.snapshot_duration for worker in self.workers)
            timeout = min(_TIME_TO_SNAPSHOT + 2 * longest, _MOST_TIME_TO_SNAPSHOT)
            await self._pool.until(lambda w: w.has_failed or w.snapshot_step >= snapshot_step, timeout)
        self._halting = True
        self._sent.add(signal.SIGTERM)
        self._changes.notify()
        if self._health:
            self._health.cancel()
        if keep_within is not None:
            await self._pool.park(keep_within)
        await self._pool.end([] if keep_within is None else self._pool.parked, lambda: self.tick(math.inf))
        self.workers = []
        self._remove_fetched()
        self._flushing = run_in_daemon_thread(self._flush)

    def flush_output(self) -> None:
        """Blocks until the workers' last output is written, or its destination stalls."""
        with ignoring(TimeoutError):
            (self._flushing or run_in_daemon_thread(self._flush)).result(timeout=30.0)

    def _remove_fetched(self) -> None:
        if (folder := self._node.control_folder / f"{FETCHED}-{self.start.attempt}").exists():
            run_in_daemon_thread(lambda: shutil.rmtree(folder, ignore_errors=True))

    def _flush(self) -> None:
        self._tee.stop(self._relays)

    def _prepare(self, local_rank: int, buffers: SnapshotBufferConfig) -> WorkerHandle:
        node = self._node
        start = self.start
        rank = start.first_rank + local_rank
        log = node.run.run_dir.local / rank_log(start.attempt, rank)
        outbox.send(node.run.run_dir, log.parent)
        outbox.send(node.run.run_dir, node.run.run_dir.set_up(rank))
        redirect = self._logs.stderrs[local_rank]
        environment = self._environments[local_rank]
        stdout, stderr = relays(self._logs.stdouts[local_rank], redirect, log)
        handover = NextAttemptIO(
            {name: environment[name] for name in _OF_AN_ATTEMPT}, (stdout.workers_end, stderr.workers_end)
        )
        spec = msgspec.structs.replace(
            new_worker_spec(node, self._job, start, local_rank, buffers),
            log=None if redirect else str(log),
            handover=handover if self._pool.has(rank) else None,
        )
        command = command_with(self._job.command, self._job.program, start.code)
        duty = WorkerAssignment(spec, command, stdout, stderr, self._on_worker_event, self._exited)
        worker = self._pool.lend(rank, node.control_folder / f"attempt-{start.attempt}-rank-{rank}", duty)
        for slot in range(buffers.slots):
            worker.page.fields.busy[slot] = (rank, slot) in self._filled
        worker.page.fields.snapshot_every = start.snapshot_every
        worker.page.fields.saves_per_rank = start.saves_per_rank
        environment[SPEC_VARIABLE] = str(worker.folder)
        return worker

    async def _run_on_ready(self) -> int:
        """Returns its exit code. It writes to the log of rank 0, and is ended with the workers."""
        assert self._job.role is not None and self._node.processes is not None
        exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        stdout, stderr = relays("", "", self._node.run.run_dir.local / rank_log(self.start.attempt, 0))
        fds = [stdout.workers_end, stderr.workers_end]
        request = spawn_request(self._job.role.on_ready, self._environments[0], [1, 2])
        try:
            await self._node.processes.spawn(request, fds, exited.set_result)
        finally:
            for fd in fds:
                os.close(fd)
        return await asyncio.shield(exited)

    def _on_worker_event(self, worker: WorkerHandle, event: WorkerEvent) -> None:
        match event:
            case Raised():
                is_shown = self._job.has_guests or worker.spec.local_rank in self._logs.tee_stderrs
                self._failed(worker, event, shown=is_shown)
            case Logged(level, text):
                logger.log(level, "rank %d: %s", worker.rank, text)
            case Signalled(number) if number in self._sent:
                pass
            case Parked():
                pass
            case RunsSources() if event in self._sources:  # the node's ranks need not each tell the leader
                pass
            case UsedCompiled():
                self._node.compiler_caches.note_use(event)
            case _:
                if isinstance(event, SnapshotTaken):
                    self._node.snapshots.add(event.shard)
                    self._filled.add((event.shard.rank, event.shard.slot))
                    if event.buffers and not event.buffers.copies:
                        self._node.snapshots.free_copy_slots()
                elif isinstance(event, Restored) and all(each.is_attached for each in self.workers):
                    self._remove_fetched()
                elif isinstance(event, PreloadStale):
                    self.stale_variable = event.variable
                elif isinstance(event, StartProfile):
                    self._node.compiler_caches.share(self.start.group_rank, self.start.group_world_size)
                elif isinstance(event, RunsSources):
                    self._sources.append(event)
                self._report(WorkerEventReport(self.start.attempt, worker.rank, event))
        self._changes.notify()

    def _exited(self, worker: WorkerHandle) -> None:
        if not self._halting and worker.code is not None:
            worker.read_events()
            create_task(self._report_exit(worker, worker.code, now()))
        self._changes.notify()

    async def _report_exit(self, worker: WorkerHandle, code: int, at: float) -> None:
        recorded = None
        if code != 0 and not (code == EXIT_STOPPED and worker.page.fields.stopping):
            if code > 0 and not worker.has_failed:
                error_file = Path(self._logs.error_files[worker.rank - self.start.first_rank])
                with ignoring(TimeoutError):
                    recorded = await to_daemon_thread(lambda: _recorded_error(error_file, at), _TIME_TO_READ)
            self._failed(worker, recorded, shown=True)
        self._report(WorkerExited(self.start.attempt, worker.rank, code))

    def _failed(self, worker: WorkerHandle, raised: Raised | None, *, shown: bool) -> None:
        if worker.has_failed or self._halting:
            return
        at = raised.at if raised else now()
        kernel_log = self._node.kernel_log.since(worker.moved_at - 1)
        evidence = ExitEvidence(
            worker.pid or 0, raised, worker.code, worker.recent_stderr(at - _STDERR_WINDOW), kernel_log
        )
        cause = find_cause(evidence, self._node.signatures)
        worker.failed(is_exiting=raised is not None and cause.finding.causality != "symptom")
        self._report(cause.report(self.start.attempt, worker.rank, at, worker.step, raised, shown=shown))


def _recorded_error(path: Path, at: float) -> Raised | None:
    """What `@record` wrote, for a Python program that was started by some other program."""
    with ignoring(OSError, KeyError, TypeError, ValueError, msgspec.DecodeError):
        error = msgspec.json.decode(path.read_bytes())["message"]
        summary = str(error["message"]).partition("\n")[0][:300]
        return Raised(at, summary.partition(":")[0], summary, "", str(error["extraInfo"]["py_callstack"]), False)
    return None
