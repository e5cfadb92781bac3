"""Keep a worker through a fault: park it, and have it join the next attempt."""

import functools
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from goodput import torch_private
from goodput.errors import GoodputError
from goodput.harness.protocol.status_page import Interrupted, Interruption, WorkerState
from goodput.harness.protocol.worker import NotRecoverable, Parked, Warned
from goodput.harness.worker import loop_shapes, raised, standby
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.hooks import Step, StepHook
from goodput.harness.worker.in_place.groups import ProcessGroups
from goodput.harness.worker.in_place.live_state import CannotRejoinError, LiveState
from goodput.harness.worker.in_place.set_up import Recorder, Replayer
from goodput.harness.worker.startup.own_checkpoints import could_be_work
from goodput.utils.log import logger
from goodput.utils.threads import run_in_daemon_thread

# For each audit event, the argument that names what it destroys or makes.
_CHANGES = {"open": 0, "os.rename": 1, "os.remove": 0, "os.symlink": 1, "shutil.rmtree": 0}

_FAST_POLL = 0.01
_SLOW_POLL = 0.05
_WAKE_SIGNAL = signal.SIGRTMIN + 5
_WATCHDOG = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# An exception at any line of these could leave them broken.
_UNINTERRUPTIBLE = (
    "<frozen importlib",
    "torch/_dynamo/convert_frame",
    "torch/_inductor/compile_fx",
    "harness/worker/snapshots.py",
)


class VoidSaves:
    """Ends the process before such a step changes a file, so that the job restarts warm.

    To leave out only the write would not do: the script would go on to delete its older checkpoints.
    """

    def __init__(self, client: AgentClient, is_void: Callable[[], bool], refuse: Callable[[str], None]) -> None:
        self._client = client
        self._is_void = is_void
        self._refuse = refuse
        self._scratch = re.compile(re.escape(tempfile.gettempdir()) + r"/(tmp\w{8}[^/]*$|pymp-|torch)")
        self._temporary: tuple[str, ...] = ()
        """The temporary folders that such steps have made, as a compiler does."""
        self.watch = functools.cache(lambda: sys.addaudithook(self._on_audit))
        """An audit hook slows the process a little for good, so it is added only once it is needed."""
        client.before_save(self._saving)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_in_a_tree = event == "os.remove" and arguments[1] != -1  # its name is relative to another folder
        if event in _CHANGES and (event != "open" or arguments[2] & os.O_TRUNC) and not is_in_a_tree:
            self._saving(arguments[_CHANGES[event]])
        elif event == "tempfile.mkdtemp" and self._is_void():
            self._temporary += (f"{Path(os.fsdecode(arguments[0])).absolute()}/",)

    def _saving(self, file: object) -> None:
        if not (self._is_void() and isinstance(file, str | bytes | os.PathLike)):
            return
        path = str(Path(os.fsdecode(file)).absolute())
        is_the_scripts = os.getpid() == self._client.pid and threading.current_thread() is threading.main_thread()
        is_scratch = self._scratch.match(path) or f"{path}/".startswith(self._temporary)
        if is_the_scripts and could_be_work(path, self._client.spec.run_dir) and not is_scratch:
            self._refuse(f"the script would write {path} in a step that does not count; check run.rehearsing first")


class Recovery(StepHook):
    """One worker's part in restarts in place. It is also the context manager of `run.recoverable()`."""

    def __init__(self, client: AgentClient) -> None:
        spec = client.spec
        assert spec.set_up is not None
        self._is_newcomer = spec.is_rehearsal
        """It has yet to join its first attempt."""
        self._client = client
        self._fields = client.page.fields
        self._record = Path(spec.set_up_record)
        self._key = spec.set_up.key
        set_up = Replayer(self._record, self._key, self.give_up) if spec.is_rehearsal else Recorder()
        self.groups = ProcessGroups(set_up, self._cannot_recover)
        self._live: LiveState | None = None
        self._steps: Callable[[], object] | None = None
        self._finish_snapshot: Callable[[], None] = lambda: None
        self._problem: str | None = None
        """Why this process cannot go on in place."""
        self._cut_short = ""
        self._is_inside = False
        self._loop: FrameType | None = None
        self._is_checked = False
        self._has_said_unused = False
        self._saves = VoidSaves(client, self._is_in_void_step, self._refuse)
        client.when_interrupted(self._interrupt)
        torch_private.before_symmetric_memory(self._leave_for_plain_groups)

    @property
    def is_rehearsing(self) -> bool:
        return bool(self._fields.state == WorkerState.REHEARSING)

    @property
    def must_rejoin(self) -> bool:
        """Whether the step was given up, so that the loop must call `rejoin` before the next."""
        return bool(self._fields.state == WorkerState.LEAVING)

    @property
    def is_void(self) -> bool:
        """Whether the attached state is not the job's: made up in a rehearsal, or left by a step that was cut short."""
        return bool(self._fields.state != WorkerState.TRAINING)

    def attached(self, live: LiveState, finish_snapshot: Callable[[], None]) -> None:
        self._live = live
        self._finish_snapshot = finish_snapshot
        if threading.current_thread() is threading.main_thread():
            signal.signal(_WAKE_SIGNAL, self._wake)

    def add_obstacle(self, obstacle: Callable[[], str | None]) -> None:
        self._client.obstacles.append(obstacle)

    def loop_begins(self, steps: Callable[[], object]) -> None:
        """The set-up is over. `steps` gives the iterator that the script loops over."""
        self._steps = steps
        if self._live:
            self._live.loop_begins(self._fields.step)
        if self.is_rehearsing:
            self._saves.watch()
        self._fields.recoverable = self._can_recover
        set_up = self.groups.end_set_up()
        if isinstance(set_up, Recorder):
            if set_up.problem:
                self._cannot_recover(set_up.problem)
            run_in_daemon_thread(lambda: set_up.save(self._record, self._key))

    def loop_ends(self) -> None:
        self._fields.recoverable = False
        self._steps = None
        if self.is_void:
            self.give_up("the script left its loop " + ("in a rehearsal" if self._is_newcomer else "after a fault"))

    def after_step(self, step: Step) -> None:
        if self._is_inside and self._loop:  # a framework's whole loop is in the block
            if not self._is_checked:
                self._check(self._loop)
            if self._fields.drill_raises:
                raise RuntimeError("the drill's exception")
        if not (step.is_skipped or self._is_checked or self._is_inside or self._has_said_unused):
            self._has_said_unused = True
            self._client.send(Warned("--restart in-place has no effect: the steps are not inside run.recoverable()"))

    def __enter__(self) -> None:
        self._is_inside = True
        self._loop = sys._getframe(1)

    def __exit__(self, _kind: object, error: BaseException | None, _frames: TracebackType | None) -> bool:
        self._is_inside = False
        self._loop = None
        if error is None and self._fields.drill_raises:
            error = RuntimeError("the drill's exception")
        if error is None:
            if not self._is_checked:
                self._check(sys._getframe(1))
            return False
        if not isinstance(error, Exception | Interrupted) or isinstance(error, GoodputError):
            return False
        if self._client.spec.is_standby and isinstance(error, torch.OutOfMemoryError | MemoryError):
            return False
        if self._is_newcomer:  # made-up answers need not make sense to the script
            logger.debug("the rehearsal ends early", exc_info=error)
            self._cut_short = f", after a rehearsal that ended in {type(error).__name__}"
            self._fields.state = WorkerState.LEAVING
        elif self._fields.recoverable and not self._is_scripts_own(error, sys._getframe(1)):
            self.park(error)
            self._saves.watch()
        return self.must_rejoin

    def rehearsed(self) -> None:
        assert self._live is not None
        if not self._is_checked:
            self._live.find_wrappers_and_graphs()
        self._fields.state = WorkerState.LEAVING
        self._fields.recoverable = True
        if self._client.spec.is_standby:
            self._live.discard_step()
            standby.sleep(self._client, self._live.state)

    def park(self, error: BaseException) -> None:
        """Leave the attempt, and wait for the next. Raises `error` if this process is not to be in that."""
        fields = self._fields
        if not (isinstance(error, Interrupted) or fields.interruption):
            raised.report(self._client, error)
            raised.log(error, self._client.spec.log)
        self.groups.abort()
        self._finish_snapshot()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # which raises if the context is broken
        traceback.clear_frames(error.__traceback__)
        self.groups.release()  # first, so that a worker which is stuck in it is replaced
        fields.state = WorkerState.PARKED
        self._client.send(Parked())
        longest_sleep = _SLOW_POLL if self._is_newcomer else _FAST_POLL
        self._wait(lambda: fields.state != WorkerState.PARKED or fields.dismissed, longest_sleep)
        if fields.dismissed:
            self._go_on_training()
            raise error
        self._client.enter_next_attempt()

    def rejoin(self, restore: Callable[[], int]) -> int:
        """Connect to the other ranks and restore, for as many attempts as that takes. Returns the step."""
        assert self._live is not None
        while True:
            self._fields.state = WorkerState.REJOINING
            try:
                self._require_no_obstacle()
                self._live.discard_step()
                self._connect(self._live)
                step = self._live.restore(restore)
            except (CannotRejoinError, GoodputError) as error:
                self.give_up(str(error))
            except (Exception, Interrupted) as error:
                self.park(error)
            else:
                self._go_on_training()
                return step

    def give_up(self, reason: str) -> NoReturn:
        """Have the whole job restart warm. The script must not be able to catch this."""
        is_replay = self._is_newcomer and not self._fields.is_called  # a standby may only have been made too long ago
        self._client.send(NotRecoverable(reason, ends_attempt=True, is_replay=is_replay))
        os._exit(1)

    @property
    def _can_recover(self) -> bool:
        return self._is_checked and not (self._problem or self._is_newcomer)

    def _go_on_training(self) -> None:
        self._is_newcomer = False
        self._fields.state = WorkerState.TRAINING

    def _cannot_recover(self, problem: str) -> None:
        if self._is_newcomer:
            self.give_up(problem)
        self._fields.recoverable = False
        if self._problem is None:
            self._problem = problem
            self._client.send(NotRecoverable(problem))

    def _leave_for_plain_groups(self) -> None:
        """torch's C++ would crash for want of the group's store, and no abort ends a wait in such memory."""
        if dist.is_initialized() and self.groups.are_swappable:
            reason = "the script uses symmetric memory, which needs torch's own process groups"
            self._client.send(NotRecoverable(reason, ends_attempt=True, needs_plain_groups=True))
            os._exit(1)

    def _require_no_obstacle(self) -> None:
        for obstacle in self._client.obstacles:
            if reason := obstacle():
                self._refuse(reason)

    def _refuse(self, reason: str) -> NoReturn:
        """As `give_up`, for a reason that need not hold the next time."""
        self._client.send(NotRecoverable(reason, ends_attempt=True))
        os._exit(1)

    def _is_in_void_step(self) -> bool:
        return (self.is_rehearsing or self.must_rejoin) and self._steps is not None

    def _is_scripts_own(self, error: BaseException, loop: FrameType) -> bool:
        """Not in the first step after a restart in place, when a generator that the fault has ended raises."""
        is_first_step = self._client.spec.handover is not None and not self._fields.stepped_at
        return not (self._fields.interruption or is_first_step) and loop_shapes.is_handled(error, loop)

    def _check(self, loop: FrameType) -> None:
        assert self._live is not None
        self._live.find_wrappers_and_graphs()
        problem: str | None
        if self._steps is None:
            problem = "run.recoverable() is used outside a loop over run.steps()"
        elif threading.current_thread() is not threading.main_thread():
            problem = "the loop is not on the main thread"
        elif not self.groups.are_swappable:
            problem = "its default process group is not gloo's or NCCL's on the launcher's own store"
        else:
            problem = self._live.problem(loop, self._steps())
            self._fields.counts_for_itself = self._live.counts_for_itself(loop, self._steps())
        if problem:
            self._cannot_recover(problem)
        elif self.groups.uses_nccl and (mode := os.environ.get(_WATCHDOG, "3")) != "0":
            self._client.send(Warned(f"with {_WATCHDOG}={mode}, NCCL may end workers that could go on in place"))
        self._is_checked = True
        self._fields.recoverable = self._can_recover

    def _connect(self, live: LiveState) -> None:
        if store := self.groups.open_store():
            for module, layout in live.bucket_layouts().items():
                if store.compare_set(f"buckets/{module}", "", layout).decode() != layout:
                    raise CannotRejoinError(
                        f"DDP has not put its gradients in the same buckets on all ranks{self._cut_short}"
                    )
            # A replacement may take longer than the groups' timeout, and a wait in torch could not be interrupted.
            if store.add("rejoining", 1) == int(os.environ["WORLD_SIZE"]):
                store.set("all rejoin", "")
            self._wait(lambda: store.check(["all rejoin"]) or self._fields.interruption, _SLOW_POLL)
        if not self._fields.interruption:
            self.groups.connect()
        if self._fields.interruption:
            raise Interrupted

    def _wait(self, condition: Callable[[], object], longest_sleep: float) -> None:
        began = time.monotonic()
        while not condition():
            self._fields.waiting_for_agent = True
            time.sleep(min(0.001 + (time.monotonic() - began) / 100, longest_sleep))
        self._fields.waiting_for_agent = False

    def _interrupt(self) -> None:
        self.groups.abort()
        if self._fields.interruption == Interruption.AT_ONCE and callable(signal.getsignal(_WAKE_SIGNAL)):
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)

    def _wake(self, _number: int, frame: FrameType | None) -> None:
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        is_safe = __file__ not in files and not any(part in file for file in files for part in _UNINTERRUPTIBLE)
        if self._is_inside and self._fields.interruption and is_safe:
            self._is_inside = False  # once, so that the script's `finally` blocks can run
            raise Interrupted
