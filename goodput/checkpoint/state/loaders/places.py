"""A loader's place in its data: the script's epoch, what is stored, and how a resume gets back there."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from torch.utils.data import DataLoader, IterableDataset

from goodput import torch_private
from goodput.checkpoint.state.loaders.randomness import States

_SAMPLER_DEPTH = 4  # of samplers around samplers

Seek = Literal["index", "state", "read"]
"""How to get to a place: by passing over indices, by torchdata's own state, or by reading the batches before it."""

_STREAM_DEPTH = 32  # of the steps in a stream of `datasets`


def set_epoch(loader: DataLoader[Any], epoch: int) -> None:
    """Of all its parts that take one."""
    for part in _parts(loader):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


class SamplerEpoch:
    """Keeps a loader's epoch right under a script whose own count begins again after a restart."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._counting = [part for part in _parts(loader) if _epoch_of(part) is not None]
        self._asked: int | None = None
        self._behind = 0

    @property
    def value(self) -> int | None:
        return _epoch_of(self._counting[0]) if self._counting else None

    def resume(self, epoch: int | None) -> None:
        if not (self._behind and self._asked is not None and self.value == self._asked + self._behind):
            self._asked = self.value  # else that is ours, from an earlier restore in place
        if epoch is not None and self._asked is not None:
            self._behind = epoch - self._asked
            self.set(epoch)

    def begin_pass(self) -> None:
        if self._behind and self._asked is not None and self.value == self._asked + 1:
            self._asked += 1
            self.set(self._asked + self._behind)
        else:  # the script knows the epoch from its restored state
            self._behind = 0

    def set(self, epoch: int | None) -> None:
        was = self.value
        for part in self._counting:
            if epoch is not None and _epoch_of(part) == was != epoch:
                getattr(part, "set_epoch", functools.partial(setattr, part, "epoch"))(epoch)


def _parts(loader: DataLoader[Any]) -> list[Any]:
    level: list[Any] = [loader]
    found: dict[int, Any] = {}
    for _ in range(_SAMPLER_DEPTH):
        inner = (getattr(each, "__dict__", {}).get(name) for each in level for name in ("sampler", "batch_sampler"))
        level = [each for each in inner if each is not None]
        found |= {id(each): each for each in level}
    return [*found.values(), loader.dataset]


def _epoch_of(part: object) -> int | None:
    return epoch if type(epoch := getattr(part, "epoch", None)) is int else None


class Start(msgspec.Struct, frozen=True):
    """How a pass began."""

    epoch: int | None = None
    opened: States = {}
    """The generators at `iter(loader)`."""
    first: States = {}
    """Those that had changed by its first batch."""
    reuses_workers: bool = False
    workers: dict[str, States] = {}
    seek: Seek = "index"


class Point(msgspec.Struct, frozen=True):
    """A moment between two batches of a pass."""

    done: int = 0
    base: int = 0
    """The batches that are passed over. The rest are read again, so that each worker gets its own."""
    generators: dict[str, States] = {}
    """At `base`: those of each worker, or of a stream in the training process."""


class Place(msgspec.Struct, frozen=True):
    """All that a resume needs."""

    passes: int = 0
    """Those that have run to their end."""
    batch_size: int = 1
    """Over all ranks."""
    epoch: int | None = None
    held: States = {}
    seeding: str | None = None
    """The generator from which persistent workers got their seeds, as it was then."""
    workers: dict[str, States] = {}
    start: Start | None = None
    """None between two passes."""
    point: Point = Point()
    fetched_ahead: list[States] = []
    """The generators before each batch after `point` that had been fetched, and not yet trained on."""
    passes_over_ahead: bool = False
    """The script has kept those batches, and will not ask for them again."""
    own: Any = None
    """The `state_dict` of a StatefulDataLoader."""

    def as_dict(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return fields | dict(msgspec.to_builtins({name: fields[name] for name in ("start", "point")}))

    def for_batch_size(self, batch_size: int) -> "Place":
        """At the same sample, or just before it."""
        if batch_size == self.batch_size or self.start is None or self.start.seek == "state":
            return self
        done = self.point.done * self.batch_size // batch_size
        point = Point(done, done if self.start.seek == "index" else 0)
        return msgspec.structs.replace(self, batch_size=batch_size, point=point, fetched_ahead=[])

    def for_any_rank(self) -> "Place":
        """Without one rank's generators, which would give every rank the same samples."""
        start = self.start and Start(self.start.epoch, seek=self.start.seek)
        return Place(
            self.passes, self.batch_size, self.epoch, start=start, point=Point(self.point.done, self.point.base)
        )


def way_to_seek(loader: DataLoader[Any], own_state: Callable[[], Any]) -> Seek:
    """`own_state` gives that of a StatefulDataLoader's iterator."""
    is_stateful = torch_private.is_stateful_loader(loader)
    if not isinstance(loader.dataset, IterableDataset):
        parts = loader.dataset, loader.sampler, loader.batch_sampler
        return "state" if is_stateful and any(map(_keeps_its_own_place, parts)) else "index"
    has_state = is_stateful and torch_private.has_stream_state(own_state())
    return "state" if has_state and not _has_shuffle_buffer(loader.dataset) else "read"


def _keeps_its_own_place(part: object) -> bool:
    """torchdata's samplers have a state too, but it only counts indices."""
    return hasattr(part, "state_dict") and not type(part).__module__.startswith("torchdata.")


def _has_shuffle_buffer(dataset: object) -> bool:
    """The state of a stream of `datasets` leaves out what its buffer holds."""
    if (module := sys.modules.get("datasets.iterable_dataset")) is None:
        return False
    level = [dataset]
    kinds = (module.IterableDataset, module._BaseExamplesIterable)
    for _ in range(_STREAM_DEPTH):
        members = [member for each in level for member in getattr(each, "__dict__", {}).values()]
        members += [item for each in members if type(each) is list and len(each) < _STREAM_DEPTH for item in each]
        level = [each for each in members if isinstance(each, kinds)]
        if any("BufferShuffled" in type(each).__name__ for each in level):
            return True
    return False
