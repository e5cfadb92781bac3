"""`goodput.attach` restores a script's state, and hands it the `Run` that keeps it safe."""

import atexit
import contextlib
import functools
import inspect
import itertools
import operator
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from goodput.checkpoint.format.save_plan import SavePlan
from goodput.checkpoint.load.context import OnResize
from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.handler import ScopedValue
from goodput.checkpoint.state.sharding import Box, World, put_in_box
from goodput.config import settings
from goodput.harness.protocol.status_page import Interrupted, StatusPage
from goodput.harness.protocol.worker import (
    FromStorage,
    NextStage,
    Restored,
    Signalled,
    Warned,
    WorkerSpec,
)
from goodput.harness.worker import exit_status, guest, in_place, standby
from goodput.harness.worker.agent_client import AgentClient, agent_client
from goodput.harness.worker.hooks import Step
from goodput.harness.worker.hooks.flops import Workload
from goodput.harness.worker.hooks.loss import MetricBuffer
from goodput.harness.worker.hooks.timing import StepTimer
from goodput.harness.worker.loop_exit import LoopExit, Steps
from goodput.harness.worker.loop_shapes import AttachedLoaders
from goodput.harness.worker.session import AttachedRank, InPlace, Instruments
from goodput.utils.console import say
from goodput.utils.log import ignoring
from goodput.utils.values import RawValue, parse_duration

if TYPE_CHECKING:
    from goodput.harness.worker.in_place.recovery import Recovery

__all__ = ["Run", "attach", "per_rank", "replicated", "sharded"]

T = TypeVar("T")

_NOTHING = nullcontext()
_REHEARSED_STEPS = 2  # DDP settles its buckets in the second
_WORKLOAD = ("flops_per_step", "flops_per_token", "tokens_per_step", "sequence_length", "peak_flops")


def replicated(value: Any) -> ScopedValue:
    """Declare that an attached value is the same on every rank, so that it is stored once."""
    return ScopedValue(value, "replicated")


def per_rank(value: Any) -> ScopedValue:
    """Declare that an attached value differs between ranks, although it looks replicated or sharded."""
    return ScopedValue(value, "per_rank")


def sharded(
    tensor: Tensor, global_shape: Sequence[int], offsets: Sequence[int], *, replicas: Iterable[int] | None = None
) -> Tensor:
    """Declare that a plain tensor is a box of a larger one, so that it can be resharded and exported. Returns it.

    It may be a parameter, whose optimizer state then follows it. All ranks must attach their boxes under the same key.

    Args:
        offsets: Where this box begins in each dimension.
        replicas: The ranks that hold this same box. By default the ranks find that out in `attach`.
    """
    shape = torch.Size(global_shape)
    starts = tuple(map(operator.index, offsets))
    spans = zip(starts, tensor.shape, shape, strict=False)
    if not len(shape) == len(starts) == tensor.dim() or any(at < 0 or at + size > whole for at, size, whole in spans):
        raise ValueError(f"a tensor of shape {list(tensor.shape)} at {list(starts)} does not lie in {list(shape)}")
    return put_in_box(tensor, Box(shape, starts, tensor.shape, None if replicas is None else tuple(sorted(replicas))))


def attach(
    state: Mapping[str, Any],
    *,
    run_dir: str | os.PathLike[str] | None = None,
    on_resize: OnResize | None = None,
    overlap: bool | None = None,
    allow_pickle: bool = False,
    flops_per_step: float | Literal["count"] | None = None,
    flops_per_token: float | None = None,
    tokens_per_step: float | None = None,
    sequence_length: int | None = None,
    peak_flops: float | None = None,
) -> "Run":
    """Restore the newest state into these objects, if the run has any, and keep saving them. Call on all ranks.

        run = goodput.attach({"model": model, "optimizer": optimizer, "data": loader})

    Args:
        state: Everything that is carried from step to step, by name: anything with `state_dict()` and
            `load_state_dict()`, a tensor, a `torch.Generator`, or a dict of plain values and tensors.
        run_dir: Where to save under plain `python` or `torchrun`. Under `goodput run`, its flag decides.
        on_resize: At another world size, `on_resize(key, old)` gives this rank's value for state that
            differed between ranks; `old[r]` is what rank r held.
        overlap: Whether parameters and optimizer state are copied behind the next forward and backward pass. By
            default they are on a GPU, while they are seen to change only in `optimizer.step()`. On a CPU, True
            promises that.
        allow_pickle: Store values that are not plain data as pickles, and load them. Loading can run code.
        flops_per_step: For MFU: of the whole job, without recomputation. "count" counts those of one real step.
        flops_per_token: The same for one token. With neither, it comes from the attached model's shape.
        tokens_per_step: Of the whole job, unless `run.record(tokens=)` gives each rank's share.
        sequence_length: For attention's part in the model's shape. By default, the model's declared context.
        peak_flops: Of this rank's device, in place of the one that is looked up.

    Raises:
        StateError: A value cannot be saved, or does not match what is stored.
    """
    workload = Workload(flops_per_step, flops_per_token, tokens_per_step, sequence_length, peak_flops)
    return _attach(state, workload, None, run_dir, on_resize, overlap=overlap, allow_pickle=allow_pickle).run


class Run:
    """One rank's view of the run. Made by `goodput.attach`."""

    def __init__(
        self,
        page: StatusPage,
        instruments: Instruments,
        loaders: AttachedLoaders,
        *,
        on_steps: Callable[[], None] | None = None,
        follows_another: bool = False,
        in_place: InPlace | None = None,
        spec: WorkerSpec | None = None,
        restored: bool = False,
    ) -> None:
        """Given `on_steps`, heartbeats count as steps until the script takes a real one, and then it is called."""
        role_context = spec.role_context if spec else None
        self.role = role_context.role if role_context else "default"
        self.replica = (role_context.replica or 0) if role_context else 0
        """Which of its role's replicas this worker belongs to."""
        self.attempt = spec.attempt if spec else 0
        """Which start of the workers this is, counted from 0 over the whole run."""
        self.restored = restored
        """Whether state was loaded."""
        self._fields = page.fields
        self._loaders = loaders
        self._step: int = page.fields.step
        self._first_step = self._step
        self._earliest = 0
        """The step at which the script's earlier loops have ended, and before which it cannot go back in place."""
        self._finished_at = self._step if follows_another else None
        self._left_at: int | None = None
        """The steps that were done when the script left its loop by `break`."""
        self._yielded = -1
        self._may_be_exiting = False
        self._training = not follows_another
        self._on_steps = on_steps
        self._in_place = in_place
        self._recovery = in_place.recovery if in_place else None
        self._finishes_after_join = False
        exit_status.on_clean_exit(self._script_exits)
        self._use(instruments)

    @property
    def rehearsing(self) -> bool:
        """True while a replacement sets up and runs throwaway steps, and after a step that a fault has cut short."""
        return self._recovery is not None and self._recovery.is_void

    @property
    def has_finished(self) -> bool:
        return self._finished_at == self._step

    @property
    def step(self) -> int:
        """The next step to do, which is also how many are complete."""
        self._loaders.step_was_read()
        return self._step

    @property
    def skip(self) -> bool:
        """True in a step whose batch is to be read and not trained on, after `goodput rollback --skip` or a spike."""
        return self._skipped is not None and self._skipped.ask(self._step)

    def steps(self, total: int) -> Iterator[int]:
        """Yield the steps from where the job left off up to `total`, then write the final checkpoint.

        A step is complete when the loop asks for the next, so an exception saves no half-done one. After `break`, the
        state of that moment becomes the final checkpoint once the script has ended well.

        Raises:
            GoodputError: The final checkpoint could not be written.
        """
        loop = self._loop(operator.index(total), lambda: itself())  # noqa: PLW0108
        itself: Callable[[], object] = weakref.ref(loop)  # a cycle would put off the end of a loop that is left
        return Steps(loop, self._left_loop)

    def batches(self, loader: Any) -> Iterator[Any]:
        """The batches of an attached `DataLoader`, without end. It counts the epochs, and calls `set_epoch`."""
        return self._loaders.batches(loader)

    def recoverable(self) -> AbstractContextManager[None]:
        """With `--restart in-place`, a fault inside this block does not end the process: `steps` goes on from the
        restored step. The block must change nothing but attached state, or check `rehearsing` first.

        Under the other restart modes, and without the launcher, it does nothing.
        """
        return self._recovery or _NOTHING

    def restore_generators(self) -> None:
        """Undo what set-up has drawn since `attach`. `steps` does this; other loops call it before their first step."""
        if self._step == self._first_step:
            for hook in self._hooks:
                hook.before_first_step()

    def step_done(self) -> None:
        """Complete a step, in a loop that owns its iteration. The attached state must be consistent here."""
        self._count_steps()
        if self._recovery and self._recovery.is_rehearsing:
            self._step += 1
        elif not self.rehearsing:
            self._complete(is_last=False)

    def finish(self) -> None:
        """End training, and return when the final checkpoint is durable. Every rank must call it."""
        if self._recovery and self.rehearsing:
            self._recovery.give_up(f"the script finishes at step {self._step}")
        if self._is_joining:  # the others may need this rank for their steps
            self._finishes_after_join = True
            return
        if self._left_at is not None:
            self._step = self._left_at
            self._timer.catch_up(self._step)
        self._left_at = None
        self._may_be_exiting = False
        if self._snapshots and self._finished_at != self._step and not self._on_steps:
            self._snapshots.take_final_snapshot(self._step, final=True)
        self._timer.leave_loop()
        self._finished_at = self._step
        self._training = False
        self._first_step = -1  # what the script draws before a further loop must not be undone

    def phase(self, name: str, timeout: float | str | None = None, wait: bool = False) -> AbstractContextManager[None]:
        """Name the time in a `with` block.

        Args:
            timeout: Seconds, or a duration such as "10m", that the block may take before it counts as hung.
            wait: The block waits for input, and is booked as `data`. The phase "data" always is.
        """
        seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
        if seconds is not None and not seconds > 0:
            raise ValueError(f"the timeout of the phase {name!r} must be above zero, not {timeout!r}")
        if self.rehearsing:
            self._timer.heartbeat()
            return _NOTHING
        if seconds and self._snapshots:
            self._snapshots.check_group_timeout(name, seconds)
        return _Phase(self._timer, str(name), wait or name == "data", seconds or 0.0)

    def record(self, **values: Any) -> None:
        """Note numbers or 0-d tensors for this step, without waiting for the device.

        `loss` and `tokens` (this rank's share) go to the ledger, and so do RL's `rollouts`, `rollouts_used`,
        `rollouts_discarded`, `reward`, `staleness` and `logprob_gap`. The first step's `sequence_length` stands in for
        `attach`'s. Other names are accepted, and not kept.
        """
        for name, value in values.items():
            if value is not None and not self.rehearsing:
                self._metrics.add(name, self._step, value)

    def heartbeat(self) -> None:
        """Show that the worker is making progress although it completes no step."""
        if self._on_steps:
            self._metrics.collect()
            self._timer.step_done()
        else:
            self._timer.heartbeat()

    def _use(self, instruments: Instruments) -> None:
        self._timer = instruments.timer
        self._metrics = instruments.metrics
        self._snapshots = instruments.snapshots
        self._skipped = instruments.skipped
        self._hooks = [*filter(None, [self._recovery]), self._loaders, *instruments.hooks]
        self._loaders.show_progress(self._timer.heartbeat)
        if snapshots := self._snapshots:
            snapshots.joining.follow(lambda: self._step, self._after_join)

    def _loop(self, total: int, itself: Callable[[], object]) -> Generator[int, None, None]:
        self._count_steps()
        if self._step > total:  # an earlier stage of the script, which the restored job is past
            self._earliest = max(self._earliest, total)
            return
        self._loaders.first_step()
        self.restore_generators()
        if self._step < total:
            self._on_loop_resumed()
        self._timer.begin(self._step)
        try:
            if self._recovery:
                yield from self._steps_in_place(total, self._recovery, itself)
            else:
                yield from self._plain_steps(total)
        except GeneratorExit:
            self._timer.leave_loop()
            self._training = False
            if self._snapshots:
                self._snapshots.abandon()
            raise

    def _left_loop(self, how: LoopExit) -> None:
        if not self._snapshots or self.rehearsing or self._is_joining or self._fields.interruption:
            return
        if how is not LoopExit.EXCEPTION:
            self._hold_snapshot(how)
        else:
            self._may_be_exiting = True

    def _script_exits(self) -> None:
        """The script has called `sys.exit(0)`, which inside the loop is as good as `break`."""
        if self._may_be_exiting:
            self._hold_snapshot(LoopExit.BREAK)

    def _hold_snapshot(self, how: LoopExit) -> None:
        assert self._snapshots is not None
        has_done = self._step == self._yielded and self._snapshots.has_done_its_step(how)
        self._left_at = self._step + has_done
        self._training = False
        self._snapshots.hold_snapshot(self._left_at)

    def _plain_steps(self, total: int) -> Iterator[int]:
        while self._step < total:
            step = self._yielded = self._step
            yield step
            if self._recovery and self._recovery.must_rejoin:
                return
            if self._step == step:  # unless the loop has called step_done itself
                self._complete(is_last=step + 1 == total)
        self.finish()

    def _steps_in_place(self, total: int, recovery: "Recovery", itself: Callable[[], object]) -> Iterator[int]:
        recovery.loop_begins(itself)
        try:
            if recovery.is_rehearsing:
                for self._step in range(self._step, min(self._step + _REHEARSED_STEPS, total)):  # noqa: B020
                    if not recovery.must_rejoin:
                        yield self._step
                        self._timer.heartbeat()
                recovery.rehearsed()
            while True:
                if recovery.must_rejoin:
                    self._rejoin(total)
                try:
                    yield from self._plain_steps(total)
                except Interrupted as error:
                    recovery.park(error)
                if not recovery.must_rejoin:
                    return
        finally:
            self._earliest = self._step
            recovery.loop_ends()

    def _rejoin(self, total: int) -> None:
        assert self._in_place is not None
        recovery, restore, resume = self._in_place
        step = recovery.rejoin(restore)
        if not self._earliest <= step <= total:
            recovery.give_up(f"step {step} belongs to another loop than the one that the script is in")
        self._step = step
        self._finished_at = None
        self.restored = True
        self._first_step = -1  # the generators are where they should be
        self.attempt, instruments = resume(step)
        self._use(instruments)

    def _count_steps(self) -> None:
        if on_steps := self._on_steps:
            self._on_steps = None
            self._timer.begin(self._step)
            on_steps()

    @property
    def _is_joining(self) -> bool:
        return self._snapshots is not None and self._snapshots.joining.inside

    def _after_join(self, highest: int | None) -> None:
        if self._snapshots and highest is not None:
            self._snapshots.save_per_rank()
            if highest > self._step:
                self._timer.step_done(highest - self._step)
                self._step = highest
        if self._finishes_after_join:
            self._finishes_after_join = False
            self.finish()

    def _on_loop_resumed(self) -> None:
        if not self._training and self._snapshots:
            self._snapshots.on_loop_resumed()
        self._training = True
        self._left_at = None
        self._may_be_exiting = False

    def _complete(self, *, is_last: bool) -> None:
        if self._fields.interruption:  # aborted collectives may have given it wrong numbers
            raise Interrupted
        is_skipped = self._skipped is not None and self._skipped.has(self._step)
        step = Step(self._step, is_last, is_skipped, is_scripts_loop=self._yielded < 0)
        self._step += 1
        self._on_loop_resumed()
        for hook in self._hooks:
            hook.after_step(step)


class _Phase:
    __slots__ = ("_arguments", "_timer")

    def __init__(self, timer: StepTimer, name: str, wait: bool, timeout: float) -> None:
        self._timer = timer
        self._arguments = (name, wait, timeout)

    def __enter__(self) -> None:
        self._timer.enter(*self._arguments)

    def __exit__(self, *exception: object) -> None:
        self._timer.exit()


class FrameworkRun(Run):
    """For an adapter, whose framework owns the loop and can enter it again at a restored step."""

    def drive(self, train: Callable[[], T]) -> T:
        """Call `train`, and again after each restart in place. It calls `reached` between its steps."""
        steps = self._loop(sys.maxsize, lambda: steps)
        with contextlib.closing(steps):
            for _ in steps:
                with self.recoverable(), ignoring(_RehearsedStep):
                    result = train()
                    self.finish()
                    return result
        raise AssertionError

    def reached(self, step: int) -> None:
        """The framework has done this many steps, with all that follows a step, such as its own checkpoint."""
        while self._step < step and not self.rehearsing:
            self.step_done()

    def end_rehearsed_step(self) -> None:
        """Call after the update, so that a rehearsal does not go on to log, evaluate or save."""
        if self.rehearsing:
            raise _RehearsedStep

    def restart_warm_while(self, is_saving: Callable[[], object]) -> None:
        """A checkpoint that the framework writes in the background cannot be finished with a replacement."""
        if self._recovery:
            self._recovery.add_obstacle(lambda: "the framework is writing a checkpoint" if is_saving() else None)

    def unrecorded(self) -> AbstractContextManager[None]:
        """For collectives before the loop that a replacement will not make, such as those of a first checkpoint."""
        return self._recovery.groups.unrecorded() if self._recovery else _NOTHING


class _RehearsedStep(BaseException):
    pass


class OwnState(NamedTuple):
    """What a framework would start from by itself."""

    step: int
    """Of its newest checkpoint. 0 if it has none."""
    load: Callable[[], int]
    """Does whatever the framework does to start, and returns the step that it is then at."""


class Stage(NamedTuple):
    """One of a script's trainers."""

    run: Run
    is_past: bool = False
    """The run is at a later one. This one has the state that it ended with, and must not train."""
    earlier_ends: Sequence[int] = ()
    agent: AgentClient | None = None
    rank: AttachedRank | None = None

    def holds_to_stop(self, attempt: int | None) -> bool:
        """Whether the trainer stays stopped, if a callback ended it in that attempt.

        A launch after one that finished goes on, since a callback may have stopped it only for lack of time.
        """
        finished = self.agent.spec.finished_attempts if self.agent else 0
        return self.is_past or (attempt is not None and attempt >= finished)


# Only the latest of each, so that earlier trainers' models can be freed.
_stages: list[Stage] = []
_ranks: list[AttachedRank] = []
_calls = itertools.count()
_unsaved_runs = itertools.count()
_closing = contextlib.ExitStack()  # what the latest call has opened


def attach_trainer(state: Mapping[str, Any], **options: Any) -> Stage:
    """As `attach`, for a framework whose scripts may train several times. The steps of all count as the run's."""
    given = inspect.signature(attach).bind(state, **options)
    given.apply_defaults()
    chosen = given.arguments
    workload = Workload(*(chosen[name] for name in _WORKLOAD))
    previous = _stages[-1] if can_attach_another() and _stages[-1].agent else None
    flags = {name: chosen[name] for name in ("overlap", "allow_pickle")}
    _stages[:] = [_attach(state, workload, previous, chosen["run_dir"], chosen["on_resize"], **flags)]
    return _stages[-1]


def attach_framework(
    state: Mapping[str, Any],
    own: OwnState,
    flops_per_token: Callable[[], float] | None = None,
    on_resize: OnResize | None = None,
    *,
    overlap: bool | None = None,
) -> FrameworkRun:
    """As `attach`, but resumes the framework's own checkpoint if that is the newer. FLOPs are read after a step."""
    workload = Workload(own_count=flops_per_token)
    run = _attach(state, workload, None, None, on_resize, overlap=overlap, allow_pickle=False, own=own).run
    assert isinstance(run, FrameworkRun)
    return run


def has_state_to_restore() -> bool:
    """Whether the next trainer that attaches is known to be restored. Without the launcher that shows only then."""
    client = agent_client()
    if client is None or (_stages and not _stages[-1].is_past):
        return False
    source = client.spec.source
    return client.spec.will_restore and not (isinstance(source, FromStorage) and source.weights_only)


def can_attach_another() -> bool:
    """Whether a trainer was attached, and has ended."""
    return bool(_stages) and (_stages[-1].is_past or _stages[-1].run.has_finished)


def _attach(
    state: Mapping[str, Any],
    workload: Workload,
    previous: Stage | None,
    run_dir: str | os.PathLike[str] | None,
    on_resize: OnResize | None,
    *,
    overlap: bool | None,
    allow_pickle: bool,
    own: OwnState | None = None,
) -> Stage:
    began = monotonic()
    world = World.current()
    attached = AttachedState(state, world, allow_pickle=allow_pickle)
    capture = attached.capture(loaders=False)
    # torchrun keeps its store across restarts, so the count is part of every key.
    store_prefix = f"goodput/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_calls)}"
    agent = previous.agent if previous else _connect(attached, run_dir, store_prefix)
    kind = FrameworkRun if own else Run
    if agent is None:
        SavePlan(capture, world)  # state that could never be saved is refused here too
        if world.rank == 0 and next(_unsaved_runs) == 0:
            say("nothing is saved: start with `goodput run`, pass attach(run_dir=...), or set GOODPUT_RUN_DIR")
        return Stage(_unsaved_run(attached, own.load() if own else 0, kind=kind))

    recovery = in_place.recovery_of(agent)
    is_rehearsal = bool(recovery and recovery.is_rehearsing)
    if recovery and recovery.groups.set_up and not previous:
        store_prefix = "goodput/set-up"  # a replacement must ask what its rank first asked
        recovery.groups.set_up.attaching(capture.tensors.values())
    attached.settle_shared_keys(capture, f"{store_prefix}/keys")
    if has_slept := agent.spec.is_standby and not previous:
        standby.sleep_in_attach(agent, attached)
        began = monotonic()
    attached.follow_stages([*previous.earlier_ends, previous.run.step] if previous else [])
    rank = AttachedRank(agent, attached, workload, on_resize, overlap=overlap, previous=previous and previous.rank)
    step = 0
    is_restored = False
    on_steps = None
    follows_another = previous is not None and not previous.is_past
    if follows_another:
        step = attached.stages[-1]
    elif own and agent.spec.prefers_own_checkpoint(own.step):
        with recovery.groups.unrecorded() if recovery else contextlib.nullcontext():
            step = own.load()
        is_restored = step > 0
        capture = attached.capture(loaders=False)
        if is_restored:
            agent.send(Restored(step, "storage", monotonic(), monotonic() - began, is_frameworks=True))
        else:
            _start_from_step_0(agent)
    elif source := agent.spec.source:
        step, is_past, _ = rank.load(capture, alone=is_rehearsal)
        if is_past and has_slept and step == 0:
            standby.refuse(agent, "the script's first trainer took no step, so no restore refills its tensors")
        if is_past:
            run = _unsaved_run(attached, step, restored=step > max(attached.stages, default=0))
            return Stage(run, True, attached.stages, agent)
        is_restored = not (isinstance(source, FromStorage) and source.weights_only)
        if not is_rehearsal:
            with recovery.groups.unrecorded() if recovery else contextlib.nullcontext():
                attached.ddp.regroup()
            rank.report_restore(step, began)
    elif agent.spec.is_replica:  # until it turns out to have steps, its heartbeats stand for them
        agent.send(Restored(None, "script", monotonic()))
        on_steps = functools.partial(_start_from_step_0, agent)
    else:
        _start_from_step_0(agent)
    for end in attached.stages:
        agent.send(NextStage(end))
    instruments = rank.start_instruments(step, store_prefix, None if is_restored else capture)
    _ranks[:] = [rank]
    run = kind(
        agent.page,
        instruments,
        AttachedLoaders(attached),
        on_steps=on_steps,
        follows_another=follows_another,
        in_place=rank.in_place(recovery) if recovery else None,
        spec=agent.spec,
        restored=is_restored,
    )
    return Stage(run, False, attached.stages, agent, rank)


def _connect(state: AttachedState, run_dir: str | os.PathLike[str] | None, store_prefix: str) -> AgentClient | None:
    """None if nothing is to be saved."""
    if agent := agent_client(to_attach=True):
        _take_over(agent, next(iter(state.cuda_devices), None))
    else:
        given = {} if run_dir is None else {"run_dir": RawValue(os.fspath(run_dir), "run_dir")}
        chosen = settings.resolve(given, settings.from_environment(os.environ))
        if chosen.run_dir is None:
            return None
        _closing.close()  # a notebook, or a test, that attaches again
        agent = guest.join(chosen, state.world, store_prefix)
        _closing.callback(agent.close)
    _closing.callback(_let_go)
    atexit.register(_closing.close)
    return agent


def _let_go() -> None:
    _stages.clear()
    while _ranks:
        _ranks.pop().close()


def _unsaved_run(state: AttachedState, step: int, *, restored: bool = False, kind: type[Run] = Run) -> Run:
    page = StatusPage.create(None)
    timer = StepTimer(page)
    timer.begin(step)
    metrics = MetricBuffer(timer)
    loaders = AttachedLoaders(state, is_saved=False)
    return kind(page, Instruments(timer, metrics, [metrics, timer]), loaders, restored=restored)


def _start_from_step_0(agent: AgentClient) -> None:
    if agent.spec.had_steps:
        agent.send(Warned("this run has done steps, but saved none of them; starting again from step 0"))
    agent.send(Restored(0, "none", monotonic(), done=agent.page.totals()[0]))


def _take_over(agent: AgentClient, device: torch.device | None) -> None:
    """From here on the `Run` counts the steps, and a signal to this worker is a request to stop the job."""
    agent.attach(device)
    if agent.spec.is_replica or threading.current_thread() is not threading.main_thread():
        return
    # Slurm signals every process of a job, and a worker that died of it would lose its newest steps.
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}

    def ask_to_stop(number: int, frame: FrameType | None) -> None:
        agent.send(Signalled(number))
        if callable(theirs := before[signal.Signals(number)]):
            theirs(number, frame)

    def restore_in_child() -> None:  # or Process.terminate would no longer end a forked child
        for number, handler in before.items():
            if signal.getsignal(number) is ask_to_stop:
                signal.signal(number, handler or signal.SIG_DFL)

    for number in before:
        signal.signal(number, ask_to_stop)
    os.register_at_fork(after_in_child=restore_in_child)
