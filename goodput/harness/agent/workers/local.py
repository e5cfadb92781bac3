"""This node's real workers, with the fork servers that start them and the GPUs that they use."""

import asyncio
import contextlib
import functools
import os
import shutil
import socket

from msgspec.structs import replace
from torch.distributed import TCPStore

from goodput.checkpoint.snapshot.buffers import COPY_SLOTS, SnapshotBufferConfig
from goodput.checkpoint.snapshot.memory_tier import MemoryTier
from goodput.config import role_jobs
from goodput.errors import UsageError
from goodput.harness.agent.checks import CheckRunner
from goodput.harness.agent.compiler_caches import CompilerCaches
from goodput.harness.agent.diagnostics import collect_diagnostics
from goodput.harness.agent.gpus import NodeGpus
from goodput.harness.agent.memory_use import most_memory
from goodput.harness.agent.node_service import Reporter, Send
from goodput.harness.agent.on_checkpoint import CheckpointCommand
from goodput.harness.agent.output import LogFolder, prune_logs
from goodput.harness.agent.pinned_code import NodeCode
from goodput.harness.agent.snapshots import SnapshotStore
from goodput.harness.agent.workers.environment import shares_store, worker_environment
from goodput.harness.agent.workers.group import NodeResources, WorkerGroup
from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.agent.workers.launchers import ChildLauncher, Guests, WorkerLauncher
from goodput.harness.agent.workers.pool import WorkerPool
from goodput.harness.agent.workers.standbys import NodeStandbys
from goodput.harness.control.context import RunContext
from goodput.harness.control.network import Interface
from goodput.harness.process.fork_server.manager import ForkServerManager, ForkServers, PreloadCache
from goodput.harness.process.fork_server.plan import PER_WORKER
from goodput.harness.process.processes import Processes
from goodput.harness.protocol import commands
from goodput.harness.protocol.imports import PreloadPlan
from goodput.harness.protocol.reports import GpusDetected, WorkerEventReport
from goodput.harness.protocol.standbys import StandbyProblem
from goodput.harness.protocol.worker import NotRecoverable, RoleContext, SetUp, StandbyCalled, Warned
from goodput.monitors.kernel_log import KernelLog
from goodput.monitors.signatures import Signatures
from goodput.store.outbox import outbox, pull, pull_code
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.log import ignoring
from goodput.utils.threads import run_in_daemon_thread

_TICK = 0.25
_TIME_TO_FETCH = 30.0


class NodeSetup:
    """What `LocalWorkers` needs from files. Making one blocks, and raises if the user's settings are wrong."""

    def __init__(self, run: RunContext, tier: MemoryTier) -> None:
        job = run.job
        settings = run.job.settings
        self.tier = tier
        self.environment = dict(os.environ) | job.environment
        self.signatures = Signatures.load(settings.signatures)
        self.kernel_log = KernelLog()
        self.log_folder = LogFolder(job, run.run_dir)
        self.budget = tier.budget(settings.snapshot_memory)
        self.plan_cache: PreloadCache | None = None
        if job.program and settings.restart != "cold":
            folder = settings.imports_dir or job.whole_run(run.run_dir).imports
            workers = job.config.nproc_per_node
            whole = job.whole_run(run.run_dir)
            outbox.send_code(whole, whole.imports)
            with ignoring(OSError):
                pull_code(whole, whole.imports)
            self.plan_cache = PreloadCache(folder, job.program, job.config.role, workers, self.environment)
        self.earlier_plan = self.plan_cache.read() if self.plan_cache else None
        shutil.rmtree(tier.path / "workers", ignore_errors=True)  # a killed agent's control folders


class LocalWorkers:
    """The `Workers` of a real node. It makes a `WorkerGroup` for each attempt."""

    def __init__(
        self,
        run: RunContext,
        setup: NodeSetup,
        interface: Interface,
        snapshots: SnapshotStore,
        reporter: Reporter,
        guests: Guests | None,
    ) -> None:
        job = run.job
        settings = run.job.settings
        self._job = job
        self._setup = setup
        self._interface = interface
        self._snapshots = snapshots
        self._reporter = reporter
        self._group: WorkerGroup | None = None
        self._ended: WorkerGroup | None = None
        self._store: TCPStore | None = None
        self._standbys_store: TCPStore | None = None
        """Where the standbys for a warm restart meet. It becomes their attempt's."""
        self._unused_store: TCPStore | None = None
        """For those of a restart in place, which replay their set-up, but whose torch connects to a store."""
        self._fork_servers: ForkServerManager | None = None
        self._launcher: WorkerLauncher
        processes = None
        if guests:
            self._launcher = guests
        else:
            processes = Processes()
            self._fork_servers = self._make_fork_servers(processes)
            self._launcher = ChildLauncher(job, run.node, processes, self._fork_servers)
        self._pool = WorkerPool(run.node, self._launcher, job.args.shutdown_timeout)
        role_context = None
        if role := job.role:
            whole = str(job.whole_run(run.run_dir).path)
            role_context = RoleContext(
                role.role, role.roles, role.replica, whole, interface.advertised, snapshots.address
            )
        self._resources = NodeResources(
            run=run,
            environment=setup.environment,
            signatures=setup.signatures,
            kernel_log=setup.kernel_log,
            snapshots=snapshots,
            control_folder=setup.tier.path / "workers",
            processes=processes,
            launcher=self._launcher,
            pool=self._pool,
            fork_servers=self._fork_servers,
            role_context=role_context,
            compiler_caches=CompilerCaches(run.run_dir, setup.environment),
            code=NodeCode(run, setup.environment, setup.tier.path / "workers", self._warn),
        )
        self._on_checkpoint = CheckpointCommand(run, setup.environment)
        # A fault in any role's GPU is the node's, and so the job's own agent watches them all.
        watched = os.environ if job.replica is None else setup.environment
        self.gpus = NodeGpus(run.node, watched, setup.signatures, lambda: self._workers, reporter.send)
        self._checks = CheckRunner(settings, run.checkpoints.path, setup.tier.path.parent, interface, setup.environment)
        self._standbys = NodeStandbys(self._resources, self.gpus, lambda: self._workers, reporter.send)
        self._ticking = create_task(self._tick())

    @property
    def gpu_count(self) -> int:
        return self.gpus.count

    async def start(self, command: commands.StartWorkers, report: Send) -> bool:
        self._checks.cancel()
        self._on_checkpoint.give_way()
        job = self._job
        setup = self._setup
        workers = self._job.config.nproc_per_node
        if not job.has_guests:
            await self._resources.compiler_caches.before_first_start()
        if self._fork_servers and command.restart_count == 0:
            await self._fork_servers.first_pass()
        if job.role and job.role.on_ready:
            with contextlib.closing(self._interface.listen()) as free:
                job = role_jobs.for_one_start(job, command.urls, free.getsockname()[1])
        elif job.role:
            job = role_jobs.for_one_start(job, command.urls, None)
        inherited = setup.environment | job.environment
        environments = {i: worker_environment(inherited, job.config, command, i) for i in range(workers)}
        ranks = range(command.first_rank, command.first_rank + workers)
        logs, _ = await asyncio.gather(
            setup.log_folder.prepare(environments, command.first_rank), self._snapshots.free_memory(ranks)
        )
        await self._pool.keep_only(lambda each: each.rank in ranks and each.spec.set_up == command.set_up)
        kept = [each.gpu for each in self._pool.parked]
        asleep = self._standbys.gpu_overhead()
        if called := self._standbys.call(command.standbys):
            report(WorkerEventReport(command.attempt, called[0], StandbyCalled()))
        if command.standbys and command.standbys.store:
            if not called:
                gone = NotRecoverable(f"one on {self._resources.run.node} has just ended", ends_attempt=True)
                report(WorkerEventReport(command.attempt, command.first_rank, gone))
                run_in_daemon_thread(lambda: logs.tee.stop([]))
                return True
            self._store, self._standbys_store = self._standbys_store, None
        if not all(map(self._pool.has, ranks)):
            await self._fetch_set_up(command, ranks)
        if self.gpus.count:
            await self._pool.until_dropped()
        if not job.has_guests:  # which hold their GPUs already
            await self.gpus.wait_until_free(self._pool.unkillable, kept, asleep)
        self._remake_if_swept()
        await self._resources.code.prepare(command.code)
        run_in_daemon_thread(lambda: prune_logs(self._resources.run.run_dir, command.attempt, command.group_rank))
        self._group = WorkerGroup(self._resources, job, command, environments, logs, self._buffers(workers), report)
        return await self._group.launch()

    async def stop(self, snapshot_step: int | None, keep_within: float | None) -> commands.Survivors | None:
        if group := self._group:
            self.gpus.workers_are_ending()
            await group.halt(snapshot_step, keep_within)
            self._group = None
            self._ended = group
            if group.stale_variable and self._fork_servers:
                self._fork_servers.forget(group.stale_variable)
        if keep_within is None:
            await self._pool.keep_only(lambda _: False)
        ended = self._ended
        parked = sorted(worker.rank for worker in self._pool.parked)
        return commands.Survivors(ended.start.set_up, ended.start.world_size, parked) if ended and parked else None

    async def handle(self, command: commands.WorkerCommand) -> object:
        pages = {worker.rank: worker.page.fields for worker in self._workers}
        match command:
            case commands.OpenStore(for_standbys):
                return await to_daemon_thread(self._open_standbys_store if for_standbys else self._open_store)
            case commands.MakeStandbys(start, may_rehearse):
                return await self._make_standbys(start, may_rehearse)
            case commands.RehearseStandbys(key, source):
                return await self._standbys.rehearse(key, source)
            case commands.RouseStandbys(keys):
                self._standbys.rouse(keys)
            case commands.DropStandbys(keys):
                self._standbys.drop(keys)
            case commands.SetSnapshotInterval(every):
                for page in pages.values():
                    page.snapshot_every = every
            case commands.PauseAtStep():
                for page in pages.values():
                    page.stopping = True
                await asyncio.sleep(0.001)  # lets each CPU's writes, ours and theirs, reach the other
                return max((page.step for page in pages.values()), default=0)
            case commands.StopAt(step):
                for page in pages.values():
                    page.stop_at = step
            case commands.HoldAt(step):
                for page in pages.values():
                    page.hold_at = step or 0
            case commands.FetchCode(code):
                await self._resources.code.prepare(code)
            case commands.MeasureMemory():
                return await most_memory(self._workers, self.gpus.by_rank())
            case commands.RunOnCheckpoint():
                return await self._on_checkpoint.run(command)
            case commands.CancelOnCheckpoint():
                self._on_checkpoint.cancel()
            case commands.SavePerRank():
                for page in pages.values():
                    page.saves_per_rank = True
            case commands.ResumeWorkers(ranks, verdict):
                for rank in pages.keys() & ranks:
                    pages[rank].verdict = verdict
                    pages[rank].final_snapshot_acks += 1
            case commands.SendSignal(number) if self._group:
                self._group.signal(number)
            case commands.CollectDiagnostics() if self._group:
                setup = self._setup
                gpus = self.gpus.by_rank()
                return await collect_diagnostics(self._workers, command, setup.signatures, setup.kernel_log, gpus)
            case commands.AwaitLeftovers(timeout):
                return await self._launcher.leftovers(self._workers, timeout)
            case commands.Profile(ranks, steps, folder, on_gpus):
                run_dir = self._resources.run.run_dir
                outbox.send(run_dir, run_dir.local / folder)
                for worker in self._workers:
                    if worker.rank in ranks:
                        worker.profile(steps, run_dir.local / folder, on_gpus=on_gpus)
            case commands.ExplainSlowness(rank):
                return self.gpus.throttling(rank)
            case commands.RunCheck():
                return await self._checks.failures()
            case commands.OpenProber() | commands.ProbeLink() | commands.CloseProber():
                return await self._checks.links.handle(command)
            case commands.GetPreloadPlan() if self._fork_servers:
                return self._fork_servers.plan
            case commands.WarmUp(plan) if self._fork_servers:
                self._resources.compiler_caches.follow()
                self._fork_servers.adopt(plan)
                return await self._fork_servers.caught_up()
        return None

    def update_slots(self) -> None:
        if self._group:
            self._group.free_released_slots()

    def repeat_faults(self) -> None:
        self.gpus.repeat_faults()
        self._standbys.repeat_report()

    def stop_waiting_for_preload(self) -> None:
        if self._fork_servers:
            self._fork_servers.stop_waiting()

    async def close(self, *, keep_snapshots: bool) -> None:
        """End every process, and pass on the last of their output."""
        self._ticking.cancel()
        self._resources.compiler_caches.stop()
        self._checks.cancel()
        self._standbys.drop()
        await self._pool.until_dropped()
        if not self._group:  # a parked worker that had raised gets to run its exit handlers
            await self._pool.keep_only(lambda _: False)
        await self._on_checkpoint.close()
        await self._launcher.close()
        with ignoring(TimeoutError):
            await to_daemon_thread(lambda: self._clean_up(keep_snapshots), timeout=120.0)

    @property
    def _workers(self) -> list[WorkerHandle]:
        return group.workers if (group := self._group) else []

    def _buffers(self, workers: int) -> SnapshotBufferConfig:
        tier = self._setup.tier
        budget = self._setup.budget
        copies = COPY_SLOTS * self._job.clustered
        return SnapshotBufferConfig(
            str(tier.path), str(tier.overflow), budget.limit // workers, self._job.slots, copies, budget
        )

    async def _make_standbys(self, start: commands.StartWorkers, may_rehearse: bool) -> StandbyProblem | None:
        config = self._job.config
        workers = config.nproc_per_node
        await self._resources.code.prepare(start.code)
        if start.swaps_groups and shares_store(self._setup.environment, config):
            self._unused_store = self._unused_store or await to_daemon_thread(lambda: self._interface.host_store(0))
            start = replace(start, master=(self._interface.advertised, self._unused_store.port))
            await self._fetch_set_up(start, range(start.first_rank, start.first_rank + workers))
        elif start.swaps_groups:
            return StandbyProblem("the job's process groups are not on the launcher's store")
        environments = {i: worker_environment(self._setup.environment, config, start, i) for i in range(workers)}
        return await self._standbys.make(start, environments, self._buffers(workers), may_rehearse)

    async def _fetch_set_up(self, command: commands.StartWorkers, ranks: range) -> None:
        """A rehearsal needs the records of these ranks, which another node may have made."""
        run_dir = self._resources.run.run_dir
        before = (group := self._group or self._ended) and group.start
        is_own = before and (before.set_up, before.first_rank) == (command.set_up, command.first_rank)
        if (command.is_in_place or command.is_standby) and not is_own:
            with ignoring(OSError):
                for rank in ranks:
                    await to_daemon_thread(functools.partial(pull, run_dir, run_dir.set_up(rank)), _TIME_TO_FETCH)

    def _clean_up(self, keep_snapshots: bool) -> None:
        self.gpus.close()
        self._setup.kernel_log.close()
        if keep_snapshots:
            self._setup.tier.remove_if_empty()
        else:
            self._setup.tier.remove()
        if group := self._group or self._ended:
            group.flush_output()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self.gpus.has_found_more():
                self._reporter.send(GpusDetected(self.gpus.count))
            self._setup.kernel_log.poll()
            self._follow_workers()
            self._standbys.tick()
            self._remake_if_swept()

    def _follow_workers(self) -> None:
        if self._group:
            self._group.tick(now())

    def _remake_if_swept(self) -> None:
        with ignoring(OSError, UsageError):
            if self._setup.tier.recreate_if_deleted():
                for worker in self._workers:
                    worker.folder.mkdir(parents=True, exist_ok=True)
                self._warn(
                    f"{self._setup.tier.path} on {self._resources.run.node} was deleted, and is being made again; "
                    "if that happened at a logout, set RemoveIPC=no in logind.conf"
                )

    def _open_store(self) -> commands.Address:
        """A fresh one for each attempt, so that no worker reads the addresses of the attempt before."""
        job = self._job
        interface = self._interface
        host = interface.advertised
        port = 0
        if job.has_guests:  # which have a store already
            return host, port
        if job.endpoint and job.config.rdzv_backend == "static" and not job.clustered:
            (host, port), interface = job.endpoint, Interface.of(job.endpoint[0])
        self._store = None  # closed first, since the next may need its port
        try:
            if shares_store(self._setup.environment, job.config):
                self._store = interface.host_store(port)
                return host, self._store.port
            with contextlib.closing(interface.listen()) as free:
                return host, free.getsockname()[1]
        except OSError as error:
            raise UsageError(f"cannot listen on {host}:{port} ({error.strerror}); choose another port") from error

    def _open_standbys_store(self) -> commands.Address:
        interface = self._interface
        self._standbys_store = None
        if shares_store(self._setup.environment, self._job.config):
            self._standbys_store = interface.host_store(0)
            return interface.advertised, self._standbys_store.port
        with contextlib.closing(interface.listen()) as free:
            return interface.advertised, free.getsockname()[1]

    def _warn(self, text: str) -> None:
        self._reporter.send(WorkerEventReport(-1, -1, Warned(text)))

    @property
    def _is_first_node(self) -> bool:
        return self._group is not None and self._group.start.group_rank == 0

    def _example_environment(self) -> dict[str, str]:
        example = commands.StartWorkers(
            attempt=0,
            restart_count=0,
            group_rank=0,
            group_world_size=1,
            first_rank=0,
            world_size=self._job.config.nproc_per_node,
            master=(socket.gethostname(), 0),
            set_up=SetUp(0, b""),
            swaps_groups=self._job.restarts_in_place,
        )
        return worker_environment(self._setup.environment, self._job.config, example, 0)

    def _make_fork_servers(self, processes: Processes) -> ForkServerManager | None:
        job = self._job
        cache = self._setup.plan_cache
        workers = self._job.config.nproc_per_node
        if cache is None or job.program is None:
            return None
        # The server has every variable that a worker has, so that a module which reads one is seen to.
        environment = dict.fromkeys(PER_WORKER, "") | self._example_environment()
        varying = ["CUDA_VISIBLE_DEVICES"] if job.config.virtual_local_rank else []
        varying += role_jobs.variables_of_a_start(job)

        def keep(plan: PreloadPlan) -> None:
            if self._is_first_node:
                run_in_daemon_thread(lambda: cache.write(plan))

        servers = ForkServers(processes, job.program, environment)
        manager = ForkServerManager(
            servers, job.program, workers, varying, job.settings.startup_timeout, self._warn, keep
        )
        if self._setup.earlier_plan:
            manager.adopt(self._setup.earlier_plan)
        return manager
