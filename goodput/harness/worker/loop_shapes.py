"""What the script's loop does with its loaders and its exceptions, as far as its source and its frames show."""

import ast
import contextlib
import functools
import gc
import itertools
import linecache
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor

from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.handler import unmarked
from goodput.checkpoint.state.loaders.accelerate import PreparedLoader, is_prepared_loader
from goodput.checkpoint.state.loaders.places import set_epoch
from goodput.checkpoint.state.objects import StatefulHandler
from goodput.errors import StateError
from goodput.harness.worker.hooks import Step, StepHook
from goodput.utils.log import ignoring

_OURS = tuple(str(Path(__file__).parents[2] / name) for name in ("harness", "attachment.py", "run.py"))
_CATCH_ALL = ("BaseException", "Exception", "RuntimeError")
_ADVICE = "Take the batches from run.batches(loader), in a loop over run.steps"


def scripts_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost, without goodput's own."""
    return (each for each, _ in traceback.walk_stack(frame) if not each.f_code.co_filename.startswith(_OURS))


def refuse_cycle(name: str, iterator: object) -> None:
    """Call in the first step after the loader was opened. The search is made only if the script names `cycle`."""
    if any(type(each) is itertools.cycle for each in gc.get_referrers(iterator)):
        raise StateError(
            f"itertools.cycle keeps what the first pass over {name} gives, which after a resume is only its end. "
            + _ADVICE
        )


def names_cycle() -> bool:
    """Whether the code that is opening a loader may be giving it to `itertools.cycle`."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any("cycle" in frame.f_code.co_names for frame, _ in frames)


def refuse_fixed_count(attached_at: Mapping[Any, int]) -> None:
    """Call in `step_done`. `attached_at` has the line at which each code object stood when the script attached."""
    outermost = None
    for frame in scripts_frames(sys._getframe()):
        loops = [each for each in _around(frame) if isinstance(each, ast.For | ast.While)]
        if loops := [each for each in loops if each.lineno > attached_at.get(frame.f_code, 0)]:
            outermost = frame, loops[0]
        if frame.f_code in attached_at:
            break
    else:
        return
    if outermost and (count := _fixed_count(*outermost)) > 1:
        frame, loop = outermost
        raise StateError(
            f"the loop at {frame.f_code.co_filename}:{loop.lineno} would run all {count} times again after a resume. "
            f"{_ADVICE}; or count the epochs in an attached dict"
        )


def is_handled(error: BaseException, frame: FrameType) -> bool:
    """Whether an `except` around this frame names the error's own class, and does not raise."""
    names = {kind.__name__ for kind in type(error).__mro__}.difference(_CATCH_ALL)
    for each in scripts_frames(frame):
        for statement in (node for node in _around(each) if isinstance(node, ast.Try)):
            if each.f_lineno <= (statement.body[-1].end_lineno or 0) and any(
                _catches(handler, names) for handler in statement.handlers
            ):
                return True
    return False


def keeps_a_batch(attached: Mapping[str, Any]) -> bool:
    return any(_is_batch(item) for each in _dicts(attached) for item in each.values())


def keeps_the_epoch(attached: Mapping[str, Any]) -> bool:
    return any("epoch" in str(key).lower() for each in (attached, *_dicts(attached)) for key in each)


def _dicts(attached: Mapping[str, Any]) -> list[dict[Any, Any]]:
    return [value for value in map(unmarked, attached.values()) if isinstance(value, dict)]


def _is_batch(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Tensor) and part.dim() > 0 for part in parts)


def _catches(handler: ast.ExceptHandler, names: set[str]) -> bool:
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type] if handler.type else []
    is_named = any(ast.unparse(each).rpartition(".")[2] in names for each in caught)
    return is_named and not any(isinstance(node, ast.Raise) for node in ast.walk(handler))


def _fixed_count(frame: FrameType, loop: ast.For | ast.While) -> int:
    """Of a `for` over `range(N)` that nothing cuts short. 0 for any other loop."""
    if any(isinstance(node, ast.Break | ast.Continue | ast.Return | ast.If) for node in _own_statements(loop)):
        return 0
    match loop:
        case ast.For(
            iter=ast.Call(func=ast.Name("range"), args=[ast.Constant() | ast.Name() | ast.Attribute() as count])
        ):
            if not any(word in ast.unparse(count).lower() for word in ("left", "remain")):
                with ignoring(Exception):
                    return int(eval(ast.unparse(count), frame.f_globals, frame.f_locals))
    return 0


def _own_statements(loop: ast.For | ast.While) -> Iterator[ast.AST]:
    """All that might depend on where the run is: jumps anywhere in it, and conditions around its inner loops."""
    for node in ast.walk(loop):
        if not isinstance(node, ast.If) or any(isinstance(inner, ast.For | ast.While) for inner in ast.walk(node)):
            yield node


def _around(frame: FrameType) -> list[ast.stmt]:
    """The statements of the frame's own function that its line is in, outermost first."""
    found: list[ast.stmt] = []
    for node in ast.walk(_parse(frame.f_code.co_filename)):
        if isinstance(node, ast.stmt) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            found = [] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else [*found, node]
    return found


@functools.lru_cache(16)
def _parse(path: str) -> ast.AST:
    with ignoring(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(path)))
    return ast.Module([], [])


class EndlessBatches:
    """One pass after another. It is no generator, so that an exception which passes through does not end it."""

    def __init__(self, loader: Any, before_pass: Callable[[], None]) -> None:
        self._loader = loader
        self._before_pass = before_pass
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "EndlessBatches":
        return self

    def __next__(self) -> Any:
        for _ in range(3):  # the pass that has ended, one that a resume leaves empty, and the next
            if self._batches is None:
                self._before_pass()
                self._batches = iter(self._loader)
            with contextlib.suppress(StopIteration):
                return next(self._batches)
            self._batches = None
        raise ValueError("the loader given to run.batches has no batch to give")


class AttachedLoaders(StepHook):
    """Made in `attach`, once the state has been restored."""

    def __init__(self, state: AttachedState, *, is_saved: bool = True) -> None:
        self._has_read_step = False
        self._state = state
        self._attached_at = {frame.f_code: frame.f_lineno for frame in scripts_frames(sys._getframe())}
        self._may_cycle: list[tuple[str, weakref.ref[Any]]] = []
        self._has_begun = False
        self._has_stepped = False
        self._is_saved = is_saved
        values = (entry.value for entry in state.entries if isinstance(entry, StatefulHandler))
        self._prepared = [each.tracked for each in values if isinstance(each, PreparedLoader)]
        for entry in state.loaders:
            entry.tracked.expects_next_epoch = self._expects_next_epoch
            if is_saved:
                entry.tracked.on_open = functools.partial(self._opened, entry.name)
            if is_saved and not entry.tracked.restores:
                entry.watch_older_iterators()

    def step_was_read(self) -> None:
        """The script has asked which step comes next, and so may have worked out the epoch."""
        self._has_read_step = True

    def show_progress(self, heartbeat: Callable[[], None]) -> None:
        for tracked in (*self._prepared, *(entry.tracked for entry in self._state.loaders)):
            tracked.on_read = heartbeat

    def batches(self, loader: Any) -> Iterator[Any]:
        for tracked in (entry.tracked for entry in self._state.loaders if entry.value is loader):
            tracked.expects_next_epoch = lambda: False  # whatever the script has worked out from `run.step`
            return EndlessBatches(loader, lambda: set_epoch(loader, tracked.passes))  # noqa: B023
        if is_prepared_loader(loader) and any(each is loader for each in map(unmarked, self._state.attached.values())):
            return EndlessBatches(loader, lambda: None)  # it counts its own epochs
        raise StateError("run.batches takes a DataLoader that is in the dict given to goodput.attach")

    def first_step(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            for entry in self._state.loaders:
                entry.tracked.first_step()

    def after_step(self, step: Step) -> None:
        while self._may_cycle:
            name, iterator = self._may_cycle.pop()
            if (live := iterator()) is not None:
                refuse_cycle(name, live)
        if (
            step.is_scripts_loop
            and self._is_saved
            and not self._has_stepped
            and (self._state.loaders or self._prepared)
        ):
            refuse_fixed_count(self._attached_at)
        self._has_stepped = True

    def _opened(self, name: str, iterator: Iterator[Any]) -> None:
        if not self._has_stepped and names_cycle():
            self._may_cycle.append((name, weakref.ref(iterator)))

    def _expects_next_epoch(self) -> bool:
        """A loop that counts its epochs in attached state needs the empty rest of a pass, to count that one."""
        return self._has_read_step and not self._has_stepped and not keeps_the_epoch(self._state.attached)
