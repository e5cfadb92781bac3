"""The `Workers` of a node in a Ray job. An attempt is one run of the driver, or of its trainers."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from goodput.config.program import Program
from goodput.errors import GoodputError
from goodput.harness.agent.diagnostics import collect_diagnostics
from goodput.harness.agent.node_service import Reporter, Send
from goodput.harness.agent.output import prune_logs, relays
from goodput.harness.agent.ray.daemons import RayDaemons, make_ray_folder, ray_environment, remove_ray_folder
from goodput.harness.agent.ray.launcher import ActorLauncher
from goodput.harness.agent.ray.process import RayProcess
from goodput.harness.agent.snapshots import SnapshotStore
from goodput.harness.agent.workers.failure_causes import ExitEvidence
from goodput.harness.agent.workers.group import worker_spec
from goodput.harness.agent.workers.handle import WorkerAssignment, WorkerHandle
from goodput.harness.agent.workers.launchers import Guests
from goodput.harness.agent.workers.local import LocalWorkers, NodeSetup
from goodput.harness.control.context import RunContext
from goodput.harness.control.network import Interface
from goodput.harness.protocol import commands, reports, worker
from goodput.harness.protocol.actors import RAY_FAILED, STUB_VARIABLE, CallSeconds, Death, Fate
from goodput.harness.protocol.commands import Address, StartWorkers
from goodput.harness.protocol.reports import ActorReport, WorkerEventReport, WorkerFailed
from goodput.harness.protocol.worker import SPEC_VARIABLE, RayContext, WorkerSpec
from goodput.ledger.log_names import rank_log
from goodput.monitors.hangs.actors import DRIVER, TASKS, Actor, ActorStatus
from goodput.monitors.signatures import Finding
from goodput.store.outbox import outbox
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.connections import is_loopback
from goodput.utils.log import ignoring, logger
from goodput.utils.threads import run_in_daemon_thread

_TIME_CALLS_EVERY = 2.0
_TIME_TO_DIE = 30.0
_STDERR_WINDOW = 30.0
_THE_DRIVER = Actor(DRIVER, group=DRIVER)
_RAY = Actor("Ray")


class RayWorkers(LocalWorkers):
    """Runs Ray on this node, starts the driver on the first, and follows every process of the job.

    The node's ranks are the actors that train. They are known only once they have said so.
    """

    def __init__(
        self,
        run: RunContext,
        setup: NodeSetup,
        interface: Interface,
        snapshots: SnapshotStore,
        reporter: Reporter,
        guests: Guests | None,
    ) -> None:
        self._run = run
        self._link = setup.tier.path / "ray"
        self._folder = make_ray_folder(self._link)
        self._processes: dict[WorkerHandle, RayProcess] = {}
        self._driver: RayProcess | None = None
        self._attempt: StartWorkers | None = None
        """The newest. Its `set_up` names the run of the driver."""
        self._report: Send | None = None
        """None between attempts."""
        self._held: list[ActorReport] = []
        """The failures since the last attempt of those that were kept."""
        self._has_driver = False
        """Whether the job's driver runs, here or on another node."""
        self._seated: dict[int, RayProcess] = {}
        """This attempt's trainers, the dead ones included."""
        self._filled: set[tuple[int, int]] = set()
        self._daemons: RayDaemons | None = None
        self._cluster = ""
        self._is_cluster_used = False
        self._numbers = itertools.count()
        self._seconds = CallSeconds()
        self._timed_at = 0.0
        super().__init__(run, setup, interface, snapshots, reporter, guests)
        timeout = run.job.settings.startup_timeout
        self._actors = ActorLauncher(self._example_environment(), self._new_worker, timeout, self._warn)
        if self._fork_servers:
            self._fork_servers.vary(["RAY_ADDRESS"])

    async def start(self, command: StartWorkers, report: Send) -> bool:
        self._checks.cancel()
        self._on_checkpoint.give_way()
        await self._resources.code.prepare(command.code)
        if not command.is_in_place:
            await self._end_job()
            if not (self._daemons and self._daemons.is_running and self._daemons.head == command.master):
                create_task(self._join(await self._replace_daemons(command.master)))
            await self._snapshots.free_memory(())
            await self.gpus.wait_until_free(self._pool.unkillable)
        run_in_daemon_thread(lambda: prune_logs(self._run.run_dir, command.attempt, command.group_rank))
        self._attempt = command
        self._report = report
        self._has_driver = True
        self._seated = {}
        self._filled = {(shard.rank, shard.slot) for shard in self._snapshots.shards}
        self._actors.is_cold = command.cold or self._job.settings.restart == "cold"
        while self._held:
            report(replace(self._held.pop(0), attempt=command.attempt))
        for process in list(self._processes.values()):
            self._seat_if_due(process)
        self._pool.changes.notify()
        is_warm = command.group_rank == 0 and await self._run_driver(command)
        self._is_cluster_used = True
        return is_warm

    async def stop(self, snapshot_step: int | None, keep_within: float | None) -> commands.Survivors | None:
        """With `keep_within`, only the trainers end, unless the job cannot go on without them."""
        self._follow_workers(is_last=True)
        self._report = None
        if keep_within is not None and self._has_driver and self._attempt and await self._end_trainers():
            return commands.Survivors(self._attempt.set_up, 0, [])
        await self._end_job()
        return None

    async def handle(self, command: commands.WorkerCommand) -> object:
        match command:
            case commands.StartRayHead(cluster):
                return await self._lead(cluster)
            case commands.LeaveRay():
                await self._end_job()
                await self._end_daemons()
            case commands.InspectActors(stacks):
                return await self._inspect(stacks=stacks)
            case commands.SetSnapshotInterval() if self._seated:  # they take one at every step
                return None
            case commands.SendSignal(number) if self._driver:
                self._launcher.signal(self._driver.handle, number)
            case commands.AwaitLeftovers(timeout):
                return await self._launcher.leftovers([self._driver.handle] if self._driver else [], timeout)
            case commands.GetPreloadPlan() if self._fork_servers:
                return replace(self._fork_servers.plan, actors=self._actors.fork_servers.plan)
            case commands.WarmUp(plan) if plan.actors:
                self._actors.fork_servers.adopt(plan.actors)
                await self._actors.fork_servers.caught_up()
        return await super().handle(command)

    def update_slots(self) -> None:
        released = self._filled.difference((shard.rank, shard.slot) for shard in self._snapshots.shards)
        self._filled -= released
        for each, (rank, slot) in itertools.product(self._workers, released):
            if each.rank == rank:
                each.page.fields.busy[slot] = False

    async def close(self, *, keep_snapshots: bool) -> None:
        self._report = None
        await self._end_job()
        await self._end_daemons()
        await self._actors.close()
        await to_daemon_thread(lambda: remove_ray_folder(self._link))
        await super().close(keep_snapshots=keep_snapshots)

    @property
    def _workers(self) -> list[WorkerHandle]:
        stepping = [each for each in self._processes if each.step is not None]
        return [each for each in stepping if each.is_attached] or stepping

    @property
    def _is_first_node(self) -> bool:
        return self._driver is not None

    @property
    def _is_on_loopback(self) -> bool:
        return not self._job.clustered or is_loopback(self._interface.advertised)

    def _example_environment(self) -> dict[str, str]:
        key = self._run.job_key.value
        return ray_environment(self._setup.environment, key, self._folder, on_loopback=self._is_on_loopback)

    # The cluster.

    async def _lead(self, cluster: str) -> Address:
        if not (self._daemons and self._daemons.is_running and self._cluster == cluster):
            await self._end_job()
            own_ip = await self._own_ip()
            with contextlib.closing(self._interface.listen()) as free:
                port = free.getsockname()[1]
            daemons = await self._replace_daemons((own_ip, port))
            await self._start_daemons(daemons, ["--head", f"--port={port}"])
            self._cluster = cluster
        assert self._daemons is not None
        return self._daemons.head

    async def _join(self, daemons: RayDaemons) -> None:
        """If that fails, the head may have been lost. The daemons' end is reported, and the leader decides."""
        with ignoring(GoodputError, OSError):
            await self._start_daemons(daemons, [f"--address={_joined(daemons.head)}"])

    async def _start_daemons(self, daemons: RayDaemons, flags: list[str]) -> None:
        flags += [f"--node-name={self._run.node}", *(self._job.settings.ray_start or ())]
        environment = self._example_environment() | {STUB_VARIABLE: self._actors.address}
        await daemons.start(self._actors.processes, await self._own_ip(), flags, environment)

    async def _replace_daemons(self, head: Address) -> RayDaemons:
        await self._end_daemons()
        self._daemons = RayDaemons(head, self._folder, self._ray_failed)
        self._is_cluster_used = False
        return self._daemons

    async def _end_daemons(self) -> None:
        if daemons := self._daemons:
            self._daemons = None
            self._cluster = ""
            daemons.forget()
            await self._actors.sweep([])

    async def _own_ip(self) -> str:
        if self._is_on_loopback:
            return "127.0.0.1"
        found = await to_daemon_thread(lambda: socket.getaddrinfo(self._interface.advertised, None))
        return str(min(found)[4][0])  # IPv4 first

    def _ray_failed(self, why: str) -> None:
        finding = Finding(RAY_FAILED, "root", "retry", "crash", why)
        self._tell(_RAY, WorkerFailed(0, 0, now(), None, finding, f"has failed ({why})", RAY_FAILED))

    # The processes.

    async def _run_driver(self, command: StartWorkers) -> bool:
        """Returns whether it is warm. One that is kept goes on in the same log, under this attempt's name too."""
        run_dir = self._run.run_dir
        log = run_dir.local / rank_log(command.attempt, 0)
        outbox.send(run_dir, log.parent)
        if command.is_in_place:
            first_log = run_dir.local / rank_log(command.set_up.attempt, 0)
            run_in_daemon_thread(lambda: _link(first_log, log))
            return True
        if self._fork_servers and command.restart_count == 0:
            await self._fork_servers.first_pass()
        expected = self._fork_servers.expected_environment(0) if self._fork_servers else None
        spec = replace(self._spec(self._job.program, is_driver=True), expected_environment=expected)
        duty = WorkerAssignment(spec, self._job.command, *relays("", "", log), self._on_event, self._on_exit)
        handle = self._pool.lend(0, self._resources.control_folder / f"attempt-{command.attempt}-driver", duty)
        self._driver = self._processes[handle] = RayProcess(handle, _THE_DRIVER)
        self._show_slots(handle, every=command.snapshot_every)
        ours = {"RAY_ADDRESS": _joined(command.master), SPEC_VARIABLE: str(handle.folder)}
        return await self._launcher.launch([handle], [self._example_environment() | ours], cold=command.cold)

    async def _new_worker(self, program: Program) -> WorkerHandle:
        await self._pool.changes.until(lambda: self._has_driver)
        folder = self._resources.control_folder / f"ray-worker-{next(self._numbers)}"
        spec = replace(self._spec(program), expected_environment=self._actors.fork_servers.expected_environment(0))
        streams = relays("", "", self._folder / "workers.log")  # Ray soon sends them to the driver
        handle = WorkerHandle(0, folder, WorkerAssignment(spec, [], *streams, self._on_event, self._on_exit))
        self._processes[handle] = RayProcess(handle, Actor(TASKS, group=folder.name))
        return handle

    def _spec(self, program: Program | None, *, is_driver: bool = False) -> WorkerSpec:
        start = self._attempt
        assert start is not None
        spec = worker_spec(self._resources, self._job, start, 0, self._buffers(max(self.gpu_count, 1)))
        context = RayContext(is_driver, start.group_world_size, is_first=not self._is_cluster_used)
        return replace(spec, program=program, ray=context)

    def _seat_if_due(self, process: RayProcess) -> None:
        """Ray restarts a trainer at once. It must not meet the ranks of the attempt in which it has died."""
        actor = process.actor
        rank = actor.rank or 0
        if not (actor.is_trainer and process.handle.is_parked and self._attempt and self._report):
            return
        if not actor.is_restarted or (self._attempt.is_in_place and rank not in self._seated):
            self._seated[rank] = process
            process.handle.rank = rank
            self._show_slots(process.handle, every=1)
            process.handle.seat(rank, replace(self._spec(process.handle.spec.program), fixed_interval=True))

    def _show_slots(self, handle: WorkerHandle, *, every: int) -> None:
        assert self._attempt is not None
        for slot in range(self._job.slots):
            handle.page.fields.busy[slot] = (handle.rank, slot) in self._filled
        handle.page.fields.snapshot_every = every
        handle.page.fields.saves_per_rank = self._attempt.saves_per_rank

    async def _end_trainers(self) -> bool:
        """Whether the rest of the job can go on. A trainer shows when it has begun what cannot be done again."""
        trainers = list(self._seated.values())
        self._seated = {}
        for process in trainers:
            process.is_dismissed = True
            if process.handle.pid:
                self._actors.processes.signal(process.handle.pid, signal.SIGKILL)
        are_gone = await self._pool.changes.until(lambda: not any(each.handle.alive for each in trainers), _TIME_TO_DIE)
        return are_gone and not self._held and all(each.handle.page.fields.recoverable for each in trainers)

    async def _end_job(self) -> None:
        if not self._has_driver:
            return
        self._has_driver = False
        self._held = []
        self.gpus.workers_are_ending()
        for process in self._processes.values():
            process.is_dismissed = True
        if (driver := self._driver) and not driver.handle.is_exiting:
            self._launcher.kill(driver.handle)
        spared = [self._daemons.pid] if self._daemons and self._daemons.pid else []
        _, stuck = await asyncio.gather(self._pool.end([]), self._actors.sweep(spared))
        self._pool.unkillable += stuck
        if driver:
            self._driver = None
            del self._processes[driver.handle]
            await to_daemon_thread(driver.handle.stderr.flush)
            await to_daemon_thread(driver.handle.stdout.flush)

    # What they say and do.

    def _follow_workers(self, *, is_last: bool = False) -> None:
        processes = [each for each in self._processes.values() if each.handle.pid]
        is_suspended = sum(each.look() for each in processes) == len(processes) > 1
        for process in processes:
            self._read(process)
            if is_suspended:
                process.excuse()
            elif process.is_stopped and process.handle.pid:  # from here on it is a death, which Ray may mend
                os.kill(process.handle.pid, signal.SIGKILL)
        if self._report and self._attempt and (is_last or now() > self._timed_at + _TIME_CALLS_EVERY):
            self._timed_at = now()
            actors = Counter(each.actor.name for each in processes)
            if seconds := self._seconds.take():
                self._report(reports.CallsTimed(self._attempt.attempt, seconds, dict(actors)))

    def _read(self, process: RayProcess) -> None:
        handle = process.handle
        handle.read_events()
        if (rows := handle.page.read_rows()) and not process.actor.rank:
            self._tell(process.actor, reports.Progress(0, rows))
        self._seconds.add({process.actor.name: process.new_seconds()})
        if process is not self._driver:
            self._actors.learn(handle)
        elif self._fork_servers:
            self._fork_servers.learn(0, handle.read_imports())

    def _on_event(self, handle: WorkerHandle, event: worker.WorkerEvent) -> None:
        process = self._processes[handle]
        match event:
            case worker.ActorStarts(actor):
                process.actor = actor
                handle.rank = actor.rank or 0
                self._seat_if_due(process)
            case worker.Raised():
                return self._failed(process, event)
            case worker.Logged(level, text):
                return logger.log(level, "%s: %s", process.actor.name, text)
            case worker.PreloadStale(variable) if process is not self._driver:  # it goes on cold
                handle.has_failed = False
                return self._actors.fork_servers.vary([variable])
            case worker.PreloadStale(variable) if self._fork_servers:
                self._fork_servers.forget(variable)
            case worker.SnapshotTaken(shard):
                self._snapshots.add(shard)
                self._filled.add((shard.rank, shard.slot))
        return self._tell(process.actor, WorkerEventReport(0, handle.rank, event))

    def _on_exit(self, handle: WorkerHandle) -> None:
        process = self._processes[handle]
        self._read(process)
        self._pool.changes.notify()
        if process is not self._driver:
            create_task(self._worker_ended(process))
        elif not process.is_dismissed:
            if handle.code:
                self._failed(process, None)
            self._tell(process.actor, reports.WorkerExited(0, 0, handle.code or 0))

    async def _worker_ended(self, process: RayProcess) -> None:
        """Ray does a task again by itself, so only an actor's end can be a fault."""
        handle = process.handle
        del self._processes[handle]
        tell = None if process.is_dismissed or not process.actor.id else self._failure(process, None)
        death = Death(process.actor.id, handle.pid or 0)
        handle.close()
        if tell and self._daemons and (fate := await self._daemons.fate(death)) is not Fate.INTENDED:
            tell(fate)

    def _failed(self, process: RayProcess, raised: worker.Raised | None) -> None:
        if not process.is_dismissed and (tell := self._failure(process, raised)):
            tell(None)

    def _failure(self, process: RayProcess, raised: worker.Raised | None) -> Callable[[Fate | None], None] | None:
        """Gathers the evidence now. The result reports it, if the same driver still runs."""
        handle = process.handle
        if handle.has_failed or self._attempt is None:
            return None
        at = raised.at if raised else now()
        stderr = handle.recent_stderr(at - _STDERR_WINDOW)
        if self._daemons and handle.pid and handle.code != -signal.SIGKILL:
            stderr += self._daemons.stderr_of(handle.pid)
        kernel_log = self._setup.kernel_log.since(at - _STDERR_WINDOW)
        cause = process.cause(
            ExitEvidence(handle.pid or 0, raised, handle.code, stderr, kernel_log), self._setup.signatures
        )
        handle.failed(is_exiting=raised is not None and cause.finding.causality != "symptom")
        failure = cause.report(0, handle.rank, at, None, raised, shown=process is self._driver)
        call = process.call
        attempt = self._attempt

        def tell(fate: Fate | None) -> None:
            is_over = process.actor.is_trainer and (process.is_dismissed or self._attempt is not attempt)
            if self._attempt and self._attempt.set_up == attempt.set_up and not is_over:
                self._tell(process.actor, failure, call, fate)

        return tell

    def _tell(
        self,
        actor: Actor,
        report: reports.Progress | WorkerEventReport | WorkerFailed | reports.WorkerExited,
        call: str | None = None,
        fate: Fate | None = None,
    ) -> None:
        if self._attempt is None:
            return
        told = ActorReport(self._attempt.attempt, actor, replace(report, attempt=self._attempt.attempt), call, fate)
        if self._report:
            self._report(told)
        elif self._has_driver and isinstance(report, WorkerFailed | reports.WorkerExited) and not actor.is_trainer:
            self._held.append(told)

    async def _inspect(self, *, stacks: bool) -> list[ActorStatus]:
        groups = defaultdict(list)
        for process in self._processes.values():
            if process.handle.alive:
                groups[process.actor.group].append(process)
        request = commands.CollectDiagnostics(dumps=stacks, stacks=stacks, traffic=True)
        setup = self._setup
        asked_at = now()  # the ages of the calls are compared, and one group's stacks may take seconds longer

        async def of_group(members: list[RayProcess]) -> list[ActorStatus]:
            handles = [each.handle for each in members]
            gpus = self.gpus.by_rank() if handles[0] in self._workers else {}
            seen = await collect_diagnostics(handles, request, setup.signatures, setup.kernel_log, gpus)
            by_rank = {status.rank: status for status in seen.statuses}
            return [
                ActorStatus(
                    each.actor, self._run.node, each.handle.pid, status, each.calls.open_calls(asked_at), seen.groups
                )
                for each in members
                if each.handle.pid and (status := by_rank.get(each.handle.rank))
            ]

        return [status for found in await asyncio.gather(*map(of_group, groups.values())) for status in found]


def _link(file: Path, link: Path) -> None:
    with ignoring(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(file)


def _joined(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
