"""A data loader that Accelerate has prepared. Its own `state_dict` is not exact, since it reads ahead.

One that dispatches from the first rank resumes by reading up to its place.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from goodput import torch_private
from goodput.checkpoint.state.generators import (
    generators_as_json,
    set_generators_from_json,
    set_shufflers,
    shuffler_states,
)
from goodput.checkpoint.state.loaders.tracking import TrackedLoader
from goodput.errors import StateError
from goodput.utils.versions import require_names


def is_prepared_loader(value: object) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and issubclass(type(value), module.DataLoaderAdapter)


def is_accumulating() -> bool:
    """Whether `Accelerator.accumulate` is between two updates. Its count of batches is out of reach."""
    module = sys.modules.get("accelerate.state")
    return module is not None and module.GradientState._shared_state.get("sync_gradients") is False


class PreparedLoader:
    """Counts the batches that the script has had, which shows how far ahead the loader inside is.

    Where one rank reads for all, a resume begins the epoch again and reads up to the place.
    """

    def __init__(self, loader: Any, ranks: int) -> None:
        require_names(loader, "base_dataloader iteration gradient_state.dataloader_references", "accelerate", "1.x")
        if any(each is loader for each in loader.gradient_state.dataloader_references):
            raise StateError("a loader is already being iterated; call goodput.attach before iter(loader)")
        torch_private.forget_iterator(loader.base_dataloader)
        self._loader = loader
        self._ranks = ranks
        self._is_sharded = not hasattr(loader, "split_batches") and not loader.skip_batches
        self.tracked = TrackedLoader(loader.base_dataloader, ranks, reads_ahead=int(self._is_sharded))
        self._place: dict[str, Any] | None = None
        """Of the loader inside, from a restore until it is iterated."""
        self._start: dict[str, Any] | None = None
        """Of the epoch that is under way."""
        self._done = 0
        self._is_restored = False
        kind = type(loader)
        iterate = getattr(kind, "uncounted", kind.__iter__)
        members = {"__iter__": lambda _: self._batches(lambda: iterate(loader)), "uncounted": iterate}
        # Python looks for `__iter__` in the class, and Accelerate has made `__class__` a property.
        vars(object)["__class__"].__set__(loader, type(kind.__name__, (kind,), members))

    def state_dict(self) -> dict[str, Any]:
        start = self._start or self._beginning(with_generators=False)
        place = self._place
        if self._start and self._is_sharded and not self._is_restored:
            place = self.tracked.place(max(self.tracked.fetched - self._done, 0)).as_dict()
        in_epoch = self._start is not None
        return {"ranks": self._ranks, "start": start, "done": self._done, "in_epoch": in_epoch, "place": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ranks"] != self._ranks:
            raise StateError(
                f"a loader prepared by Accelerate resumes only on the {state['ranks']} ranks that saved it"
            )
        self._start = state["start"] if state["in_epoch"] else None
        self._done = state["done"]
        self._is_restored = True
        self._loader.iteration = state["start"]["epoch"]
        set_shufflers([self._loader], state["start"]["shufflers"])
        self._place = state.get("place")
        if place := self._place or state["start"].get("place"):
            self.tracked.resume(place)

    def _beginning(self, *, with_generators: bool) -> dict[str, Any]:
        return {
            "epoch": self._loader.iteration,
            "shufflers": shuffler_states([self._loader]),
            "generators": generators_as_json() if with_generators and not self._is_sharded else "",
            "place": None if with_generators and self._is_sharded else self.tracked.between_passes().as_dict(),
        }

    def _batches(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        try:
            while True:
                for batch in self._open(iterate):
                    self._done += 1
                    yield batch
                    if self._is_restored:  # in place, while the script holds this iterator
                        break
                else:
                    return
        finally:
            if not self._is_restored:
                self._start = None
                self._done = 0

    def _open(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        resumes = self._is_restored and self._start
        self._is_restored = False
        if not resumes:
            self._start = self._beginning(with_generators=True)
            self._done = 0
            return iterate()
        if place := self._place:
            self._place = None
            if place["start"] is None:  # it had read to the end, and the script had the last batch
                self._loader.iteration += 1
            return iterate() if place["start"] else iter(())
        now = generators_as_json()
        batches = iterate()
        set_generators_from_json(resumes["generators"])
        for _ in itertools.islice(batches, self._done):
            self.tracked.on_read()
        set_generators_from_json(now)
        return batches
