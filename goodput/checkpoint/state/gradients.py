"""Gradients that a loop carries from one step to the next."""

import functools
import weakref
from collections.abc import Callable, Container, Mapping
from itertools import chain
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from goodput import torch_private
from goodput.checkpoint.format.codec import TORCH_DTYPES, Encoder
from goodput.checkpoint.load.context import LoadContext, fits, malformed_as_damage
from goodput.checkpoint.state.handler import StateHandler
from goodput.checkpoint.state.optimizers import leaves
from goodput.checkpoint.state.sharding import World, is_dtensor, local


class _Saved(msgspec.Struct, omit_defaults=True):
    needed: bool
    """False if the next step may have been about to clear it."""
    sparse: bool = False
    partial: list[int] = []
    """The dimensions of its mesh over which it has yet to be summed."""


class _Unread(Tensor):
    """The class of a gradient until anything is done with it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_as_read(cls, func, args, kwargs)


@functools.cache
def _unread_class(usual: type[Tensor]) -> type[Tensor] | None:
    """The class that stands in for a gradient's usual one; None if a read of it cannot be seen."""
    if usual is Tensor:
        return torch_private.allow_foreach(_Unread)
    if usual.__name__ != "DTensor":
        return None

    class UnreadDTensor(usual):  # type: ignore[valid-type,misc]
        """Autograd reaches a DTensor through the dispatcher, and FSDP2 and `to_local` through an attribute."""

        __slots__ = ()

        @classmethod
        def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return _call_as_read(cls, func, args, kwargs)

        def __getattribute__(self, name: str) -> Any:
            if not name.startswith("__"):
                _reveal(self)()
            return object.__getattribute__(self, name)

    return torch_private.allow_foreach(UnreadDTensor)


def _call_as_read(unread: type[Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    for each in leaves((args, kwargs)):
        if type(each) is unread:
            _reveal(each)()
    return func(*args, **(kwargs or {}))


def _reveal(gradient: Tensor) -> Callable[[], None]:
    """Give a watched gradient its usual class again. Returns what to call if it is being read."""
    gradient.__class__ = type(gradient).__bases__[0]
    on_read: Callable[[], None] = gradient.__dict__.pop("on_read")
    return on_read


class _Watch:
    """Sees what the next step does with a gradient that an optimizer has used."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self._parameter = parameter
        self._gradient = weakref.ref(gradient)
        self._has_changed = torch_private.watch_changes(gradient)
        self._unread = _unread_class(type(gradient))
        self._was_read = self._unread is None
        if self._unread:
            gradient.__dict__["on_read"] = self._note_read
            gradient.__class__ = self._unread

    def end(self) -> bool:
        """Whether it has been dropped without a use."""
        gradient = self._gradient()
        if gradient is not None and type(gradient) is self._unread:
            _reveal(gradient)
        is_dropped = gradient is None or gradient is not self._parameter.grad
        return is_dropped and not (self._was_read or self._has_changed())

    def _note_read(self) -> None:
        self._was_read = True


class Gradients(StateHandler):
    """Saves the gradients that a loop carries from one step to the next.

    Many loops clear the gradients as a step begins, and saving those would only add to every snapshot.

    So a gradient is left out if an optimizer has used it in this step, and an earlier one was dropped unread.
    """

    def __init__(self, world: World, find: Callable[[], Mapping[str, Tensor]]) -> None:
        super().__init__("goodput:gradients", world, "per_rank")
        self._find = find
        self._cleared: dict[str, bool] = {}
        self._watched: dict[str, _Watch] = {}
        self._boundaries = 0
        self._stepping = _note_steps()
        self._stepped: list[Optimizer] = []

    @property
    def undecided(self) -> bool:
        """Whether the next step will show if some gradients need saving."""
        return bool(self._watched)

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped since the last boundary."""
        return bool(self._stepping)

    @property
    def stepped(self) -> list[Optimizer]:
        """Those that stepped before the last boundary, attached or not."""
        return self._stepped

    def forget_step(self) -> None:
        """The step has been given up, and shows nothing about the loop."""
        self._stepping.clear()
        self._end_watches()

    def step_done(self) -> None:
        self._stepped = list(self._stepping)
        self._stepping.clear()
        self._cleared |= self._end_watches()
        self._boundaries += 1
        if self._boundaries == 1:
            self._needed()

    def collect(self, encoder: Encoder, values: dict[str, Any]) -> None:
        _collect(self.name, self._needed(), self._watched, encoder, values)

    def restore(self, context: LoadContext) -> None:
        _restore(self.name, self._find(), context)

    def _needed(self) -> dict[str, Tensor]:
        """Those that were used, and have not been seen before, are watched until the next boundary."""
        needed = {}
        self._end_watches()
        used = set(map(id, chain.from_iterable(group["params"] for o in self._stepped for group in o.param_groups)))
        for name, parameter in self._find().items():
            cleared = self._cleared.get(name) if id(parameter) in used else False
            if not cleared and (gradient := parameter.grad) is not None:
                needed[name] = gradient
                if cleared is None:
                    needed[name] = gradient.detach()  # a snapshot's own reading must not count
                    self._watched[name] = _Watch(parameter, gradient)
        return needed

    def _end_watches(self) -> dict[str, bool]:
        dropped = {name: watch.end() for name, watch in self._watched.items()}
        self._watched = {}
        return dropped


class LateGradients(StateHandler):
    """Saves the gradients of tensors that were put in a dict after `attach`, which a restore makes anew."""

    def __init__(self, world: World, known: Callable[[], Mapping[str, Tensor]], encode: Callable[[], Encoder]) -> None:
        """`known` gives the tensors that `Gradients` has, and `encode` goes through the attached dicts."""
        super().__init__("goodput:late_gradients", world, "per_rank")
        self._known = known
        self._encode = encode

    def collect(self, encoder: Encoder, values: dict[str, Any]) -> None:
        if gradients := {key: each.grad for key, each in self._leaves(encoder).items() if each.grad is not None}:
            _collect(self.name, gradients, (), encoder, values)

    def restore(self, context: LoadContext) -> None:
        _restore(self.name, self._leaves(self._encode()), context)

    def _leaves(self, encoder: Encoder) -> dict[str, Tensor]:
        tensors = {each.key: each.value for each in encoder.visited if isinstance(each.value, Tensor)}
        leaves = {key: each for key, each in tensors.items() if each.requires_grad and each.is_leaf}
        known = set(map(id, self._known().values())) if leaves else ()
        return {key: each for key, each in leaves.items() if id(each) not in known}


def _collect(
    prefix: str, gradients: Mapping[str, Tensor], undecided: Container[str], encoder: Encoder, values: dict[str, Any]
) -> None:
    values[prefix] = listed = {}
    for name, gradient in gradients.items():
        placements = gradient.placements if is_dtensor(gradient) else ()
        partial = [dim for dim, placement in enumerate(placements) if placement.is_partial()]
        listed[name] = msgspec.to_builtins(_Saved(name not in undecided, gradient.is_sparse, partial))
        key = f"{prefix}.{name}"
        if gradient.is_sparse:
            encoder.tensors[f"{key}.indices"], gradient = torch_private.sparse_parts(gradient)  # noqa: PLW2901
        encoder.tensors[key] = gradient


def _restore(prefix: str, parameters: Mapping[str, Tensor], context: LoadContext) -> None:
    saved: dict[str, _Saved] = {}
    with malformed_as_damage():
        for version in context.stored.versions(prefix):
            saved |= msgspec.convert(version, dict[str, _Saved])
    lost = False
    for name, parameter in parameters.items():
        if name in saved and (gradient := _read(context, f"{prefix}.{name}", saved[name], parameter)) is not None:
            parameter.grad = gradient
        else:
            lost |= name in saved and saved[name].needed
            if parameter.grad is not None:  # from the script's set-up
                parameter.grad.zero_()
    if lost:
        context.notes.append("gradients that were accumulating are dropped, since the ranks divide the work anew")


@functools.cache
def _note_steps() -> weakref.WeakSet[Optimizer]:
    """A set that each optimizer joins when it steps."""
    stepped = weakref.WeakSet[Optimizer]()

    def note(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            stepped.add(optimizer)

    register_optimizer_step_post_hook(note)
    return stepped


def _read(context: LoadContext, key: str, saved: _Saved, parameter: Tensor) -> Tensor | None:
    """None if it belongs to another number of ranks, or another sharding."""
    stored = context.stored
    found = context.stored.require(key)
    if (stored.resized and is_dtensor(parameter)) or stored.tensor_differs(key):
        return None
    if saved.sparse:
        indices = stored.load(context.stored.require(f"{key}.indices"))
        entries = stored.load(found)
        return torch.sparse_coo_tensor(
            indices, entries, parameter.shape, device=parameter.device, check_invariants=True
        )
    gradient = parameter.grad  # which a CUDA graph or DDP's bucket may refer to
    if gradient is None:
        gradient = torch.empty_like(parameter, dtype=TORCH_DTYPES[found.dtype])
    if saved.partial and is_dtensor(parameter):
        from torch.distributed.tensor import DTensor, Partial

        placements = [Partial() if dim in saved.partial else each for dim, each in enumerate(parameter.placements)]
        mesh = parameter.device_mesh
        shape = parameter.shape
        stride = parameter.stride()
        gradient = DTensor.from_local(local(gradient), mesh, placements, shape=shape, stride=stride)
    return gradient if fits(found, gradient) and stored.read(found, gradient) else None
