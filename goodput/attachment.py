"""`goodput.attach` restores a script's state, and hands it the `Run` that keeps it safe."""

import atexit
import contextlib
import functools
import inspect
import itertools
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from goodput.checkpoint.format.save_plan import SavePlan
from goodput.checkpoint.load.context import OnResize
from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.handler import ScopedValue
from goodput.checkpoint.state.sharding import Box, World, put_in_box
from goodput.config import settings
from goodput.harness.protocol.status_page import StatusPage
from goodput.harness.protocol.worker import (
    FromStorage,
    NextStage,
    Restored,
    Signalled,
    Warned,
)
from goodput.harness.worker import guest, in_place, standby
from goodput.harness.worker.agent_client import AgentClient, agent_client
from goodput.harness.worker.hooks.flops import Workload
from goodput.harness.worker.hooks.loss import MetricBuffer
from goodput.harness.worker.hooks.timing import StepTimer
from goodput.harness.worker.loop_shapes import AttachedLoaders
from goodput.harness.worker.session import AttachedRank, Instruments
from goodput.run import FrameworkRun, Run
from goodput.utils.console import say
from goodput.utils.values import RawValue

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
) -> Run:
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
