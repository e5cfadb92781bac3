"""The `Run` that a script holds: it counts the steps, and runs the hooks at each boundary."""

import contextlib
import operator
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from goodput.harness.protocol.status_page import Interrupted, StatusPage
from goodput.harness.protocol.worker import (
    WorkerSpec,
)
from goodput.harness.worker import exit_status
from goodput.harness.worker.hooks import Step
from goodput.harness.worker.hooks.timing import StepTimer
from goodput.harness.worker.loop_exit import LoopExit, Steps
from goodput.harness.worker.loop_shapes import AttachedLoaders
from goodput.harness.worker.session import InPlace, Instruments
from goodput.utils.log import ignoring
from goodput.utils.values import parse_duration

if TYPE_CHECKING:
    from goodput.harness.worker.in_place.recovery import Recovery

T = TypeVar("T")

_NOTHING = nullcontext()
_REHEARSED_STEPS = 2  # DDP settles its buckets in the second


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
