"""This node's standbys: make them, keep them asleep, and hand them to the pool when an attempt calls for them."""

import functools
import itertools
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import psutil
from msgspec.structs import replace

from goodput.checkpoint.snapshot.buffers import SnapshotBufferConfig
from goodput.harness.agent.gpus import NodeGpus
from goodput.harness.agent.node_service import Send
from goodput.harness.agent.output import Environments, relays
from goodput.harness.agent.pinned_code import command_with
from goodput.harness.agent.workers import standby_room
from goodput.harness.agent.workers.environment import shares_store
from goodput.harness.agent.workers.group import NodeResources, new_worker_spec
from goodput.harness.agent.workers.handle import WorkerAssignment, WorkerHandle
from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.commands import StartWorkers
from goodput.harness.protocol.reports import StandbysChanged, WorkerEventReport
from goodput.harness.protocol.standbys import ReadyStandbys, StandbyKey, StandbyProblem
from goodput.harness.protocol.worker import SPEC_VARIABLE, Source, WorkerEvent
from goodput.ledger.log_names import rank_log
from goodput.store.outbox import outbox
from goodput.utils.console import format_ranks
from goodput.utils.log import ignoring, logger
from goodput.utils.memory import free_memory

_NOT_NEEDED = StandbyProblem("", may_pass=True)


@dataclass(eq=False)
class _StandbySet:
    """The standbys of one key."""

    key: StandbyKey
    may_rehearse: bool
    workers: dict[int, WorkerHandle] = field(default_factory=dict)
    """By rank."""
    problem: StandbyProblem | None = None
    """The first since the leader last asked for something."""

    @property
    def unrehearsed(self) -> list[WorkerHandle]:
        asleep = (each for each in self.workers.values() if each.is_parked)
        return [each for each in asleep if self.may_rehearse and each.spec.source is None]


class NodeStandbys:
    """Follows each from its start until it is called or dropped. The pool owns the processes."""

    def __init__(
        self, node: NodeResources, gpus: NodeGpus, live: Callable[[], list[WorkerHandle]], report: Send
    ) -> None:
        self._node = node
        self._pool = node.pool
        self._gpus = gpus
        self._live = live
        self._report = report
        self._sets: dict[StandbyKey, _StandbySet] = {}
        self._numbers = itertools.count()
        self._reported: list[ReadyStandbys] = []
        self._largest = 0
        """The most private memory that a standby has been seen to have, for a node that has no worker to go by."""

    async def make(
        self, start: StartWorkers, environments: Environments, buffers: SnapshotBufferConfig, may_rehearse: bool
    ) -> StandbyProblem | None:
        """Start those that the key lacks, and wait until they sleep in `attach`."""
        assert start.standbys is not None
        made = self._sets.setdefault(start.standbys, _StandbySet(start.standbys, may_rehearse))
        made.problem = None
        if self._node.fork_servers:
            await self._node.fork_servers.caught_up()
        await self._pool.until_dropped()
        async with self._pool.starting():
            if self._sets.get(made.key) is not made:
                return _NOT_NEEDED
            missing = [rank for rank in made.key.ranks if rank not in made.workers]
            memory = self._memory()
            size = max(memory.workers, default=self._largest)
            if missing and (lack := standby_room.no_room_to_set_up(memory, len(missing), size)):
                self._drop(made, list(made.workers.values()) if made.key.store else [])
                return StandbyProblem(f"there is no room: {lack}", may_pass=True)
            new = [self._prepare(made, start, rank, environments, buffers) for rank in missing]
            await self._node.launcher.launch(new, list(environments.values()), cold=False)
        return await self._until_asleep(made)

    async def rehearse(self, key: StandbyKey, source: Source) -> StandbyProblem | None:
        """Have those that wait in `attach` load this snapshot and run throwaway steps, and wait until they sleep."""
        if (made := self._sets.get(key)) is None:
            return _NOT_NEEDED
        if lack := standby_room.no_room_to_rehearse(self._memory()):
            return StandbyProblem(lack, may_pass=True, are_kept=True)
        made.problem = None
        for worker in made.unrehearsed:
            worker.rehearse_on(source)
            self._node.launcher.signal(worker, signal.SIGCONT)
        self._tell_leader()
        return await self._until_asleep(made)

    def rouse(self, keys: Collection[StandbyKey]) -> None:
        """Have these take their memory back, since they may soon be called. All others sleep."""
        for made in self._sets.values():
            for worker in made.workers.values():
                worker.page.fields.roused = worker.is_parked and made.key in keys
                if worker.page.fields.roused:
                    self._node.launcher.signal(worker, signal.SIGCONT)

    def drop(self, keys: Collection[StandbyKey] | None = None) -> None:
        """By default, all."""
        for made in [each for each in self._sets.values() if keys is None or each.key in keys]:
            self._drop(made, list(made.workers.values()))

    def call(self, key: StandbyKey | None) -> list[int]:
        """Give the pool those of this key that are ready, for the ranks that it lacks. Returns those ranks.

        The others of this key stay, and those of any other key are stale.
        """
        self.drop(self._sets.keys() - {key})
        if key is None or (made := self._sets.get(key)) is None:
            return []
        needed = [worker for rank, worker in made.workers.items() if not self._pool.has(rank)]
        ready = [worker for worker in needed if worker.is_parked]
        if key.store and len(ready) < key.workers:
            ready = []
        for worker in ready:
            del made.workers[worker.rank]
            self._pool.call(worker)
        self._drop(made, [worker for worker in needed if worker not in ready])
        return [worker.rank for worker in ready]

    def gpu_overhead(self) -> dict[str, int]:
        """By GPU: about what its standbys hold while they sleep."""
        gpus = [each.gpu for each in self._pool.standbys if each.gpu]
        return {gpu: gpus.count(gpu) * standby_room.GPU_OVERHEAD for gpu in gpus}

    def tick(self) -> None:
        """In a shortage the newest go first, which on a spare are the least likely to be needed."""
        if not (made := next((each for each in reversed(self._sets.values()) if each.workers), None)):
            return
        awake = [each for each in made.workers.values() if not each.is_parked]
        self._largest = max([self._largest, *map(_private_bytes, awake)])
        if lack := standby_room.shortage(self._memory()):
            text = f"the standbys for {format_ranks(made.workers)} on {self._node.run.node} were dropped: {lack}"
            self._report(WorkerEventReport(-1, -1, protocol.Warned(text)))
            made.problem = StandbyProblem(f"there is no room: {lack}", may_pass=True)
            self._drop(made, list(made.workers.values()))

    def repeat_report(self) -> None:
        """For a new leader."""
        self._reported = []
        self._tell_leader()

    def _prepare(
        self,
        made: _StandbySet,
        start: StartWorkers,
        rank: int,
        environments: Environments,
        buffers: SnapshotBufferConfig,
    ) -> WorkerHandle:
        node = self._node
        job = node.run.job
        local_rank = rank - start.first_rank
        log = (node.run.run_dir.local / rank_log(start.attempt, rank)).with_suffix(".rehearsal")
        outbox.send(node.run.run_dir, log.parent)
        spec = new_worker_spec(node, job, start, local_rank, buffers)
        gpu = self._gpus.by_rank().get(rank) if any(each.gpu for each in self._live()) else None
        if gpu and (room := standby_room.gpu_room(gpu)):
            spec = replace(spec, gpu_room=(gpu.uuid, room))
        on_event = functools.partial(self._on_event, made)
        on_exit = functools.partial(self._on_exit, made)
        command = command_with(job.command, job.program, start.code)
        duty = WorkerAssignment(spec, command, *relays("/dev/null", "/dev/null", log), on_event, on_exit)
        folder = node.control_folder / f"standby-{next(self._numbers)}-rank-{rank}"
        worker = made.workers[rank] = self._pool.add_standby(rank, folder, duty)
        environments[local_rank] |= {SPEC_VARIABLE: str(folder), "TORCHELASTIC_ERROR_FILE": ""}
        return worker

    async def _until_asleep(self, made: _StandbySet) -> StandbyProblem | None:
        def are_asleep() -> bool:
            return all(each.is_parked for each in made.workers.values())

        await self._pool.changes.until(lambda: made.problem or are_asleep())
        self._tell_leader()
        return made.problem

    def _on_event(self, made: _StandbySet, worker: WorkerHandle, event: WorkerEvent) -> None:
        match event:
            case protocol.Parked() if made.workers.get(worker.rank) is worker:
                self._freeze(made, worker)
                self._tell_leader()
            case protocol.Logged(level, text):
                logger.log(level, "the standby for rank %d: %s", worker.rank, text)
            case protocol.Raised():
                lacks_room = event.name.endswith("MemoryError")
                self._failed(made, worker, StandbyProblem(f"rank {worker.rank} raised {event.summary}", lacks_room))
            case protocol.NotRecoverable():
                self._failed(made, worker, StandbyProblem(event.reason, is_replay=event.is_replay))
            case protocol.PreloadStale(variable):
                self._failed(made, worker, StandbyProblem(f"the script now sets {variable} differently"))
        self._pool.changes.notify()

    def _freeze(self, made: _StandbySet, worker: WorkerHandle) -> None:
        """The threads of gloo and NCCL, and a loader's workers, would go on polling."""
        node = self._node
        hosts_store = made.key.store and worker.rank == 0 and not shares_store(node.environment, node.run.job.config)
        if worker.is_parked and not (worker.page.fields.roused or hosts_store):
            node.launcher.signal(worker, signal.SIGSTOP)

    def _on_exit(self, made: _StandbySet, worker: WorkerHandle) -> None:
        worker.read_events()
        was_killed = worker.code in (-signal.SIGKILL, -signal.SIGTERM)
        how = "was killed" if was_killed else f"ended with code {worker.code} before it was ready"
        self._failed(made, worker, StandbyProblem(f"rank {worker.rank} {how}", may_pass=was_killed))
        self._pool.changes.notify()

    def _failed(self, made: _StandbySet, worker: WorkerHandle, problem: StandbyProblem) -> None:
        if made.workers.get(worker.rank) is worker:
            logger.debug("the standby for rank %d is gone: %s", worker.rank, problem.reason)
            made.problem = made.problem or problem
            self._drop(made, list(made.workers.values()) if made.key.store else [worker])

    def _drop(self, made: _StandbySet, workers: list[WorkerHandle]) -> None:
        for worker in workers:
            del made.workers[worker.rank]
        if workers:
            self._pool.drop(workers)
        if workers or not made.workers:
            made.problem = made.problem or _NOT_NEEDED
        if not made.workers and self._sets.get(made.key) is made:
            del self._sets[made.key]
        self._tell_leader()
        self._pool.changes.notify()

    def _tell_leader(self) -> None:
        ready = [
            ReadyStandbys(key, ranks, bool(made.unrehearsed))
            for key, made in self._sets.items()
            if (ranks := sorted(rank for rank, each in made.workers.items() if each.is_parked))
        ]
        if ready != self._reported:
            self._reported = ready
            self._report(StandbysChanged(ready))

    def _memory(self) -> standby_room.Memory:
        live = [each for each in self._live() if each.alive]
        used = {each.gpu for each in (*live, *self._pool.standbys)}
        gpus = [each for each in self._gpus.readings() if each.uuid in used]
        return standby_room.Memory(free_memory(), [_private_bytes(each) for each in live], gpus)


def _private_bytes(worker: WorkerHandle) -> int:
    with ignoring(psutil.Error):
        if worker.pid is not None:
            memory = psutil.Process(worker.pid).memory_info()
            return int(memory.rss - memory.shared)
    return 0
