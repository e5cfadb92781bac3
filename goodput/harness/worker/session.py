"""One rank's attached state through its attempts: restore it, and make what times and saves its steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import torch

from goodput.checkpoint.load.context import OnResize, malformed_as_damage
from goodput.checkpoint.load.dcp import DcpReader
from goodput.checkpoint.load.reader import CheckpointReader, open_checkpoint
from goodput.checkpoint.state.attached import STAGES, AttachedState, FlatStateDict
from goodput.checkpoint.state.handler import unmarked
from goodput.checkpoint.state.modules import ModuleHandler
from goodput.checkpoint.state.sharding import World
from goodput.checkpoint.storage.directory import open_checkpoints
from goodput.errors import StateError
from goodput.harness.protocol.worker import (
    FETCHED,
    FromMemory,
    FromStorage,
    NewHyperparameters,
    Restored,
    Source,
    StateDiffers,
    Warned,
)
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.guest import Guest
from goodput.harness.worker.hooks import StepHook
from goodput.harness.worker.hooks.checksums import StateChecksumLog
from goodput.harness.worker.hooks.fingerprints import StepFingerprints
from goodput.harness.worker.hooks.flops import FlopsEstimator, Workload
from goodput.harness.worker.hooks.joining import DdpJoinTracker
from goodput.harness.worker.hooks.loss import LossGuard, MetricBuffer, SkippedSteps
from goodput.harness.worker.hooks.profiler import Profiler
from goodput.harness.worker.hooks.timing import DeviceTimer, StepTimer, mark_cuda_stream
from goodput.harness.worker.in_place.live_state import CannotRejoinError, LiveState
from goodput.harness.worker.shard_locations import NodeCache, open_snapshot
from goodput.harness.worker.snapshots import SnapshotHook
from goodput.monitors.loss_spikes import SpikeDetector
from goodput.store.location import locate
from goodput.store.run_dir import RunDir

if TYPE_CHECKING:  # it leans on more of torch's internals than a job with warm restarts should
    from goodput.harness.worker.in_place.recovery import Recovery


class Instruments(NamedTuple):
    """What times, measures and saves the steps of one attempt."""

    timer: StepTimer
    metrics: MetricBuffer
    hooks: Sequence[StepHook]
    """All of them, these included, in the order in which they run after a step."""
    snapshots: SnapshotHook | None = None
    skipped: SkippedSteps | None = None


class InPlace(NamedTuple):
    """What a run needs to go on in place."""

    recovery: "Recovery"
    restore: Callable[[], int]
    """Loads the current attempt's source, and returns its step."""
    resume: Callable[[int], tuple[int, Instruments]]
    """Tells the leader that training goes on from this step. Returns the attempt, and its instruments."""


class Loaded(NamedTuple):
    """What a restore has brought."""

    step: int
    is_past: bool = False
    """The run is at a later trainer of the script, and this is the state with which this one ended."""
    differs: str | None = None


class AttachedRank:
    """Loads the state of each attempt that this process takes part in, and makes that attempt's instruments."""

    def __init__(
        self,
        agent: AgentClient,
        state: AttachedState,
        workload: Workload,
        on_resize: OnResize | None,
        *,
        overlap: bool | None,
        previous: "AttachedRank | None" = None,
    ) -> None:
        """`previous` is that of the script's last trainer, whose slots and totals it takes over."""
        self._agent = agent
        self._state = state
        self._workload = workload
        self._on_resize = on_resize
        self._overlap = overlap
        self._snapshots: SnapshotHook | None = previous._snapshots if previous else None
        self._profiler: Profiler | None = previous._profiler if previous else None
        self._timer: StepTimer | None = previous._timer if previous else None
        self._load_began = 0.0
        self._has_slots: bool = previous._has_slots if previous else False

    def load(self, capture: FlatStateDict, *, alone: bool) -> Loaded:
        """`alone` is for a restart in place, which repeats no warning."""
        agent = self._agent
        state = self._state
        source = self._agent.spec.source
        assert source is not None
        weights_only = isinstance(source, FromStorage) and source.weights_only
        with contextlib.ExitStack() as opened:
            reader = opened.enter_context(_open(source, agent, state, capture))
            ends = [] if weights_only else _stage_ends(reader, state.world)
            if is_past := len(ends) > len(state.stages):
                end = ends[len(state.stages)]
                if end == max(state.stages, default=0):  # it took no step
                    return Loaded(end, is_past=True)
                source = _checkpoint_of_stage(agent, source, end)
                reader = opened.enter_context(_open(source, agent, state, capture))
            name = source.folder if isinstance(source, FromStorage) else f"the snapshot of step {reader.step}"
            new_wins = agent.spec.new_hyperparameters
            found = state.restore(
                reader, name, self._on_resize, weights_only=weights_only, alone=alone, new_wins=new_wins
            )
        if not (alone or is_past):
            for note in found.notes:
                agent.send(Warned(note))
            if found.changes:
                agent.send(NewHyperparameters(reader.step, list(found.changes)))
            if found.differs:
                agent.send(StateDiffers(found.differs, reader.step))
        return Loaded(0 if weights_only else reader.step, is_past, found.differs)

    def report_restore(self, step: int, began: float) -> None:
        agent = self._agent
        now = monotonic()
        source = agent.spec.source
        done = agent.page.totals()[0]
        if isinstance(source, FromStorage):
            agent.send(Restored(step, "none" if source.weights_only else "storage", now, now - began, done=done))
        else:
            agent.send(Restored(step, "memory", now, now - began, done=done))

    def start_instruments(self, step: int, store_prefix: str, capture: FlatStateDict | None = None) -> Instruments:
        """`capture` is the state as it is now, if the caller has it."""
        agent = self._agent
        state = self._state
        objects = self._state.attached.values()
        mark = functools.partial(mark_cuda_stream, next(iter(state.cuda_devices), None))
        timer = self._timer or StepTimer(agent.page, DeviceTimer(mark) if torch.cuda.is_initialized() else None)
        self._timer = timer
        guard = LossGuard(state, agent.send)
        spikes = SpikeDetector(agent.spec.first_loss) if agent.spec.watches_loss else None
        skipped = SkippedSteps(agent.spec.skipped, agent.send, spikes)
        metrics = MetricBuffer(timer)
        metrics.on_loss(guard.observe)
        metrics.on_loss(skipped.observe_loss)
        hooks: list[StepHook] = [metrics, skipped]
        # A guest's steps are never done again within a launch, and an actor's get new rollouts.
        if not (isinstance(agent, Guest) or agent.spec.ray):
            hooks.append(StepFingerprints(agent.page, state, metrics, step))
        modules = [entry.module for entry in state.entries if isinstance(entry, ModuleHandler)]
        hooks += [timer, FlopsEstimator(agent, timer, modules, self._workload)]
        if self._profiler:  # a restart in place may have cut a profile short
            self._profiler.close()
        self._profiler = Profiler(agent, timer)
        hooks.append(self._profiler)
        if agent.spec.drill:
            hooks.append(StateChecksumLog(agent, timer, state))
        joining = DdpJoinTracker(map(unmarked, objects), f"{store_prefix}/join")
        previous = self._snapshots
        self._snapshots = snapshots = SnapshotHook(
            state, agent, timer, metrics, guard, joining, overlap=self._overlap, previous=previous
        )
        if not (self._has_slots or agent.spec.is_standby):  # whose rank's slots the live worker has
            self._has_slots = True
            snapshots.prepare(capture or state.capture(loaders=False))
        timer.begin(step)
        return Instruments(timer, metrics, [*hooks, snapshots], snapshots, skipped)

    def in_place(self, recovery: "Recovery") -> InPlace:
        def restore() -> int:
            self._load_began = monotonic()
            loaded = self.load(self._state.capture(loaders=False), alone=True)
            if loaded.differs:
                raise CannotRejoinError(
                    f"{loaded.differs} does not come back as it was stored, in an object that has been used"
                )
            return loaded.step

        def resume(step: int) -> tuple[int, Instruments]:
            self.report_restore(step, self._load_began)
            self._timer = None
            return (attempt := self._agent.spec.attempt), self.start_instruments(step, f"goodput/{attempt}")

        recovery.attached(
            LiveState(self._state), lambda: self._snapshots.finish_snapshot() if self._snapshots else None
        )
        return InPlace(recovery, restore, resume)

    def close(self) -> None:
        if self._snapshots:
            self._snapshots.close()


def _stage_ends(reader: CheckpointReader, world: World) -> list[int]:
    with malformed_as_damage(msgspec.ValidationError):
        values = reader.values(world.rank if reader.world_size == world.size else 0)
        return msgspec.convert(values.get(STAGES, []), list[int])


def _checkpoint_of_stage(agent: AgentClient, source: Source, step: int) -> FromStorage:
    """It is among the run's own, or beside a checkpoint of another run's that this one began with."""
    run_dir = RunDir(locate(agent.spec.run_dir))
    folders = [run_dir.locate(agent.spec.checkpoints)]
    if origin := source.folder if isinstance(source, FromStorage) else None:
        folders.append(run_dir.locate(origin).parent)
    for checkpoints in map(open_checkpoints, folders):
        if step in checkpoints.steps():
            return FromStorage(str(checkpoints.folder(step)))
    raise StateError(f"an earlier trainer of the script ended at step {step}, and {folders[0]} lacks that checkpoint")


@contextlib.contextmanager
def _open(
    source: Source, agent: AgentClient, state: AttachedState, capture: FlatStateDict
) -> Iterator[CheckpointReader]:
    if isinstance(source, FromStorage):
        folder = RunDir(locate(agent.spec.run_dir)).locate(source.folder)
        yield DcpReader(Path(source.folder), state.entries) if source.is_dcp else open_checkpoint(folder)
    else:
        spec = agent.spec
        cache = _node_cache(agent, state, capture, source) if source.directory else None
        with open_snapshot(source, spec.node, spec.secret, cache) as reader:
            yield reader


def _node_cache(
    agent: AgentClient, state: AttachedState, capture: FlatStateDict, source: FromMemory
) -> NodeCache | None:
    """If another rank of this node needs the same shards. They must fit in the cap beside the node's slots."""
    spec = agent.spec
    local_rank = agent.spec.local_rank
    workers = agent.spec.local_world_size
    neighbour = state.world.rank - local_rank + (local_rank + 1) % workers
    if workers == 1 or not (budget := spec.buffers.budget):
        return None
    if not state.is_replicated_with(neighbour, capture):
        return None
    shards = source.version.world_size
    slots = workers * (spec.buffers.slots + spec.buffers.copies)
    largest = min((budget.limit - budget.used()) // shards, budget.limit // (shards + slots))
    return NodeCache(agent.folder.with_name(f"{FETCHED}-{spec.attempt}"), largest)
