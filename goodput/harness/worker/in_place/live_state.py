"""What a process that has been training holds beyond its attached state, and must put right to go back a few steps."""

import copy
import dataclasses
import gc
import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from goodput import torch_private
from goodput.checkpoint.format.codec import refill
from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.handler import unmarked
from goodput.harness.worker.loop_shapes import keeps_a_batch

_DEPTH = 6  # of wrappers around a loader's iterator, such as enumerate and a generator
_COUNTERS = (type(iter(range(0))), itertools.count, enumerate, itertools.islice)


class CannotRejoinError(Exception):
    """This process cannot be brought to the restored step."""


class LiveState:
    """The attached objects of a process that goes on after a fault."""

    def __init__(self, state: AttachedState) -> None:
        self.state = state
        self._objects = [unmarked(value) for value in state.attached.values()]
        self._loaders = state.loaders
        self._as_restored = state.hyperparameters.read()
        self._overridden_at: int | None = None
        """The step after whose restore the script set hyperparameters itself."""
        self._wrappers: list[nn.Module] = []
        self._uses_cuda_graphs = False
        self._pipelines: dict[Any, dict[str, Any]] | None = None
        """The attributes of each schedule and stage before its first step."""

    def loop_begins(self, step: int) -> None:
        if self._as_restored and self.state.hyperparameters.read() != self._as_restored:
            self._overridden_at = step
        self._as_restored = {}
        if self._pipelines is None:
            self._pipelines = {part: _copy_attributes(vars(part)) for part in _pipeline_parts()}

    def find_wrappers_and_graphs(self) -> None:
        """Call after a step. A script may attach the module inside DDP, and keep the wrapper to itself."""
        attached = [each for each in self._objects if isinstance(each, nn.Module)]
        found = {id(module): module for top in attached for module in top.modules()}
        for each in gc.get_objects():
            if issubclass(type(each), DistributedDataParallel) and hasattr(each, "reducer"):
                found.setdefault(id(each), each)
            self._uses_cuda_graphs |= type(each) is torch.cuda.CUDAGraph
        self._wrappers = list(found.values())

    def problem(self, loop: FrameType, steps: object) -> str | None:
        """Why a restore would not bring this loop back, if that can be seen. `steps` is the run's own iterator."""
        if any(part not in (self._pipelines or ()) for part in _pipeline_parts()):
            return "a pipeline schedule is made inside the loop"
        if any(map(torch_private.is_fsdp1, self._wrappers)):
            return "FSDP1 cannot leave a step half done; fully_shard can"
        for entry in self._loaders:
            if entry.tracked.reads_ahead and not keeps_a_batch(self.state.attached):
                return f"the loop holds a batch of {entry.name} from one step to the next, and not in an attached dict"
        for name, value in _iterators(loop).items():
            if not _wraps(value, self._known(steps)):
                return f"the loop has an iterator, {name}, that draws on nothing attached, and so cannot go back"
        return None

    def counts_for_itself(self, loop: FrameType, steps: object) -> bool:
        """Whether the loop has an iterator with a count of its own, as a generator of epochs has.

        In a standby that has rehearsed, that count would stay where it was while the job trains on.
        """
        return any(_counts(each, self._known(steps)) for each in _iterators(loop).values())

    def _known(self, steps: object) -> set[int]:
        return {id(each) for each in (*self._objects, steps, *(entry.tracked for entry in self._loaders))}

    def discard_step(self) -> None:
        """Forget all that an unfinished step has left."""
        self.state.gradients.forget_step()
        torch_private.forget_cached_save_plans()
        # A replacement has yet to learn its neighbours' shapes, so every stage must tell them again.
        for part, attributes in (self._pipelines or {}).items():
            refill(vars(part), _copy_attributes(attributes))
        for module in self._wrappers:
            torch_private.reset_iteration(module)
        for each in self._objects:
            if isinstance(each, nn.Module | torch.optim.Optimizer):
                each.zero_grad(set_to_none=not self._uses_cuda_graphs)  # a graph goes on writing to the same ones
            elif isinstance(each, torch.amp.GradScaler):
                torch_private.reset_scaler(each)

    def bucket_layouts(self) -> Mapping[str, str]:
        """For each group that DDP uses, a digest that must be equal on all its ranks."""
        layouts = defaultdict(list)
        for ddp in (module for module in self._wrappers if isinstance(module, DistributedDataParallel)):
            ranks = dist.get_process_group_ranks(ddp.process_group)
            layouts[f"{ddp.process_group.group_name} {ranks[0]}"].append(torch_private.bucket_layout(ddp))
        return {group: xxhash.xxh3_64_hexdigest(repr(sorted(each)).encode()) for group, each in layouts.items()}

    def restore(self, load: Callable[[], int]) -> int:
        """Call `load`, and have the iterators that the script holds go on from where that puts their loaders."""
        held = [entry.tracked.iterator is not None for entry in self._loaders]
        step = load()
        if self._overridden_at is not None and step <= self._overridden_at:
            raise CannotRejoinError(
                f"step {step} is from before the script set its hyperparameters, after goodput.attach"
            )
        for entry, is_held in zip(self._loaders, held, strict=True):
            if is_held and not entry.tracked.pending:
                raise CannotRejoinError(f"{entry.name} is being iterated, and was not at step {step}")
            entry.tracked.pass_over_ahead()
        self.state.generators.rewind()
        return step


def _pipeline_parts() -> list[Any]:
    kinds = torch_private.pipeline_types()
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)] if kinds else []


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """With copies of the tables that a step fills."""
    return {
        name: copy.copy(value) if isinstance(value, dict | list | set) or dataclasses.is_dataclass(value) else value
        for name, value in attributes.items()
    }


def _iterators(loop: FrameType) -> dict[str, Iterator[Any]]:
    variables: dict[str, Any] = {name: loop.f_globals.get(name) for name in loop.f_code.co_names} | dict(loop.f_locals)
    found = {name: value for name, value in variables.items() if issubclass(type(value), Iterator)}
    return {name: value for name, value in found.items() if not isinstance(value, io.IOBase)}


def _counts(iterator: Any, known: set[int], depth: int = _DEPTH) -> bool:
    frame = iterator.gi_frame if type(iterator) is GeneratorType else None
    module = frame.f_globals.get("__name__", "") if frame else type(iterator).__module__
    if id(iterator) in known or module.startswith("goodput.") or not depth:
        return False
    variables = frame.f_locals if frame else getattr(iterator, "__dict__", {})
    if type(iterator) in _COUNTERS or any(type(value) is int and name != "_" for name, value in variables.items()):
        return True
    held = [*gc.get_referents(iterator), *variables.values()]
    held += [item for each in held if type(each) is tuple for item in each]  # as `zip` and `map` keep theirs
    return any(_counts(each, known, depth - 1) for each in held if issubclass(type(each), Iterator))


def _wraps(iterator: Any, known: set[int]) -> bool:
    level = [iterator]
    for _ in range(_DEPTH):
        if any(id(each) in known for each in level):
            return True
        # Functions and modules lead to every global.
        level = gc.get_referents(*(each for each in level[:10_000] if not _leads_everywhere(each)))
    return False


def _leads_everywhere(value: object) -> bool:
    return issubclass(type(value), FunctionType | ModuleType | type) or (
        type(value) is dict and "__builtins__" in value
    )
