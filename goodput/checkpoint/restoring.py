"""One restore in progress: the contract's rules for per-rank state, and everything that did not fit."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from goodput.checkpoint.codec import Decoder
from goodput.checkpoint.shelves import TORCH_DTYPES, Located
from goodput.checkpoint.spread import is_dtensor, local, offsets_of, shape_of
from goodput.checkpoint.stored import Stored, box
from goodput.errors import DamagedError, StateError

OnResize = Callable[[str, list[Any]], Any]
"""Given a key and what each rank of the old job held there (None if nothing), returns this rank's value."""

_PROBLEMS_SHOWN = 12
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


@contextlib.contextmanager
def malformed_as_damage(*also: type[Exception]) -> Iterator[None]:
    """For code that takes stored JSON apart: checksums show that a file is unchanged, not that it is sensible."""
    try:
        yield
    except _MALFORMED + also as error:
        raise DamagedError(f"a stored value is malformed ({error!r:.200})") from error


class Restoring:
    def __init__(self, stored: Stored, on_resize: OnResize | None = None, *, allow_pickle: bool = False) -> None:
        self.stored = stored
        self.mismatches: list[str] = []
        self._unmapped: list[str] = []
        self._on_resize = on_resize
        self._allow_pickle = allow_pickle
        self._decoder = Decoder(self._fetch, allow_pickle=allow_pickle)

    @property
    def failed(self) -> bool:
        return bool(self.mismatches or self._unmapped)

    def decode(self, encoded: Any, like: Any = None) -> Any:
        with malformed_as_damage():
            return self._decoder.decode(encoded, like)

    def value(self, key: str, like: Any = None, *, any_copy: bool = False) -> Any:
        """The value at `key` for this rank. `any_copy` accepts the lowest rank's even if others differ."""
        if not any_copy and self.stored.value_differs(key):
            if self._on_resize:
                ranks = [self._as_rank(rank) for rank in range(self.stored.shelf.world_size)]
                return self._on_resize(key, [r.value(key) if key in r.stored.value_keys() else None for r in ranks])
            self._unmapped.append(key)
        return self.decode(self.stored.value(key), like)

    def tensor(self, key: str, located: Located, into: Tensor, *, any_copy: bool = False) -> None:
        """Fill `into` from its stored chunks, whose shape the caller has checked."""
        if not any_copy and self.stored.tensor_differs(key):
            if self._on_resize:
                ranks = map(self.stored.as_rank, range(self.stored.shelf.world_size))
                copies = [r.load(r.find(key) or []) if key in r.tensor_keys() else None for r in ranks]
                self.assign(key, into, self._on_resize(key, copies))
            else:
                self._unmapped.append(key)
        elif not (self.stored.read(located, into) or self.stored.read_global_twin(key, into)):
            self.mismatches.append(f"{key}: stored per rank under another sharding")

    def assign(self, key: str, into: Tensor, value: Any) -> None:
        """Fill `into` with what `on_resize` returned. For a DTensor that may be the whole, or this rank's shard."""
        if not isinstance(value, Tensor) or value.shape not in (into.shape, local(into).shape):
            given = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            self.mismatches.append(f"{key}: on_resize returned {given}, attached with shape {list(into.shape)}")
        elif is_dtensor(value) or not is_dtensor(into):
            into.copy_(value)
        elif value.shape == local(into).shape:
            local(into).copy_(value)
        else:
            local(into).copy_(box(value, offsets_of(into), tuple(local(into).shape)))

    def raise_problems(self, source: str) -> None:
        if self.mismatches:
            raise StateError(f"the attached state does not match {source}:{_listed(self.mismatches)}")
        if self._unmapped:
            raise StateError(
                f"{source} was saved by {self.stored.shelf.world_size} ranks, and this job has "
                f"{self.stored.world.size}. Pass attach(on_resize=callback) to map what differed between "
                f"them:{_listed(self._unmapped)}"
            )

    def _as_rank(self, rank: int) -> "Restoring":
        return Restoring(self.stored.as_rank(rank), allow_pickle=self._allow_pickle)

    def _fetch(self, mark: dict[str, Any], like: Any) -> Tensor:
        key = mark["v"]
        if not (located := self.stored.find(key)):
            raise DamagedError(f"the stored values refer to a tensor {key} that is not stored")
        if isinstance(like, Tensor) and fits(located, like):
            self.tensor(key, located, like, any_copy=True)
            return like
        if is_dtensor(like):
            self.mismatches.append(mismatch(key, located, like))
            return like
        device = mark.get("device", "cpu")
        available = torch.accelerator.current_accelerator(check_available=True) if device != "cpu" else None
        return self.stored.load(located, device if available and available.type == device else "cpu")


def fits(located: Located, tensor: Tensor) -> bool:
    chunk = located[0][1]
    shape = tensor.shape if local(tensor) is tensor else shape_of(tensor)
    return chunk.shape == shape and TORCH_DTYPES[chunk.dtype] is tensor.dtype


def mismatch(key: str, located: Located, tensor: Tensor) -> str:
    chunk = located[0][1]
    if chunk.shape != shape_of(tensor):
        return f"{key}: stored with shape {list(chunk.shape)}, attached with {list(shape_of(tensor))}"
    return f"{key}: stored as {TORCH_DTYPES[chunk.dtype]}, attached as {tensor.dtype}"


def _listed(problems: list[str]) -> str:
    more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more"] if len(problems) > _PROBLEMS_SHOWN else []
    return "".join(f"\n  {line}" for line in problems[:_PROBLEMS_SHOWN] + more)
