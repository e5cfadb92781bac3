"""The dict that a script attaches, as a whole."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from goodput import torch_private
from goodput.checkpoint import spread
from goodput.checkpoint.codec import Encoder
from goodput.checkpoint.entries.base import Entry, Marked
from goodput.checkpoint.entries.generators import GeneratorEntry, ProcessGenerators
from goodput.checkpoint.entries.modules import ModuleEntry
from goodput.checkpoint.entries.objects import DictEntry, LoaderEntry, StatefulEntry, TensorEntry
from goodput.checkpoint.entries.optimizers import OptimizerEntry, Owned
from goodput.checkpoint.restoring import OnResize, Restoring, malformed_as_damage
from goodput.checkpoint.shelves import Shelf
from goodput.checkpoint.spread import World
from goodput.checkpoint.stored import Stored
from goodput.collector import collector_paused
from goodput.errors import StateError

KINDS = "goodput:kinds"


class Capture(NamedTuple):
    """The state at one moment. The tensors are the live ones, not copies."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]
    counts: list[tuple[Entry, int]]
    """How many of the tensors, in order, came from each entry."""

    def items(self) -> Iterator[tuple[Entry, str, Tensor]]:
        pairs = iter(self.tensors.items())
        for entry, count in self.counts:
            for _ in range(count):
                yield entry, *next(pairs)


class State:
    def __init__(self, attached: Mapping[str, Any], world: World, *, allow_pickle: bool = False) -> None:
        _check_names(attached)
        self.world = world
        self.generators = ProcessGenerators(world)
        self._allow_pickle = allow_pickle
        self._exchange = ""
        self.entries: list[Entry] = []
        # Optimizers come last, because they take their parameters' names from the others.
        marked = [(name, v if isinstance(v, Marked) else (v, None)) for name, v in attached.items()]
        for name, (value, scope) in sorted(marked, key=lambda item: isinstance(item[1][0], Optimizer)):
            self.entries.append(self._entry(name, value, scope))
        self._kinds = {entry.name: entry.kind for entry in self.entries}

    @property
    def optimizers(self) -> list[Optimizer]:
        return [entry.optimizer for entry in self.entries if isinstance(entry, OptimizerEntry)]

    def capture(self, *, loaders: bool = True) -> Capture:
        """Without `loaders`, leaves out data loaders, which start their workers when asked for their state."""
        encoder = Encoder({}, allow_pickle=self._allow_pickle)
        capture = Capture(encoder.tensors, {KINDS: self._kinds}, [])
        for entry in (*self.entries, self.generators):
            if loaders or not isinstance(entry, LoaderEntry):
                before = len(encoder.tensors)
                entry.collect(encoder, capture.values)
                capture.counts.append((entry, len(encoder.tensors) - before))
        return capture

    def settle_shared_keys(self, capture: Capture, exchange: str) -> None:
        """Agree with the other ranks on who stores a key that several groups of ranks have."""
        self._exchange = exchange
        if self.world.size > 1:
            spreads = {key: entry.spread(key, tensor) for entry, key, tensor in capture.items()}
            for entry in self.entries:
                spreads |= entry.future_spreads()
            outranked = spread.outranked({key: s.group for key, s in spreads.items() if s}, self.world, exchange)
            for entry in self.entries:
                entry.outranked = outranked

    @collector_paused()
    def restore(self, shelf: Shelf, source: str, on_resize: OnResize | None = None) -> list[str]:
        """Load the shelf into the attached objects. Returns the names that it has nothing for."""
        restoring = Restoring(Stored(shelf, self.world), on_resize, allow_pickle=self._allow_pickle)
        absent = []
        with torch.no_grad():
            self._match_modules(restoring)
            for entry in self.entries:
                if restoring.stored.has_value(entry.name):
                    entry.restore(restoring)
                elif isinstance(entry, ModuleEntry):
                    names = sorted(key for key in restoring.stored.value_keys() if key.isidentifier())
                    restoring.mismatches.append(f"{entry.name}: attached, but only {names} are stored")
                else:
                    absent.append(entry.name)
        restoring.raise_problems(source)
        self.generators.restore(restoring)
        return absent

    def _match_modules(self, restoring: Restoring) -> None:
        """Report stored weights that no rank has attached. One that this rank lacks may be another stage's."""
        stored, modules = restoring.stored, [entry for entry in self.entries if isinstance(entry, ModuleEntry)]
        held = {key for entry in modules for key in entry.make_room(restoring)}
        stored.expect(held)
        attached = tuple(f"{entry.name}." for entry in modules)
        values = map(stored.shelf.values, range(stored.shelf.world_size) if stored.resized else [self.world.rank])
        with malformed_as_damage():
            saved = {f"{name}." for each in values for name, kind in each.get(KINDS, {}).items() if kind == "module"}
        prefixes = (*attached, *saved)
        keys = {key for key in stored.keys_to_answer_for() if key.startswith(prefixes) and "._extra_state" not in key}
        restoring.mismatches += [
            f"{key}: stored with shape {list(located[0][1].shape)}, but not attached"
            for key in sorted(spread.unclaimed(keys, held, self.world, f"{self._exchange}/unclaimed"))
            if key.startswith(attached) and (located := stored.find(key))
        ]

    def _entry(self, name: str, value: Any, scope: Any) -> Entry:
        common = name, self.world, scope
        if isinstance(value, nn.Module):
            return ModuleEntry(*common, value)
        if isinstance(value, Optimizer):
            return OptimizerEntry(*common, value, self._parameters)
        if isinstance(value, Tensor):
            return TensorEntry(*common, value)
        if isinstance(value, torch.Generator):
            return GeneratorEntry(*common, value)
        if torch_private.is_stateful_loader(value):
            return LoaderEntry(*common, value)
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return StatefulEntry(*common, value)
        if isinstance(value, dict):
            return DictEntry(*common, value)
        raise StateError(f"cannot attach {name}, a {type(value).__name__}: {_remedy(name, value)}")

    def _parameters(self) -> dict[int, Owned]:
        owned: dict[int, Owned] = {}
        for entry in reversed(self.entries):  # so that the first name for a shared parameter wins
            if isinstance(entry, ModuleEntry):
                owned |= {id(p): Owned(entry, key, p) for key, p in entry.named_parameters().items()}
            elif isinstance(entry, TensorEntry):
                owned[id(entry.value)] = Owned(entry, entry.name, entry.value)
        return owned


def _remedy(name: str, value: Any) -> str:
    if isinstance(value, DataLoader):
        return "it cannot say where it is in the data. Use torchdata's StatefulDataLoader, a drop-in for it"
    if isinstance(value, list | tuple) and any(hasattr(item, "state_dict") for item in value):
        return f"attach each item under its own name, such as {name}0 and {name}1"
    if value is None or isinstance(value, int | float | str | list | tuple | set):
        return f"it cannot be restored in place. Keep it in a dict, as in progress = {{{name!r}: ...}}, and attach that"
    return "give it state_dict() and load_state_dict(), or keep its plain values in a dict and attach that"


def _check_names(attached: Mapping[str, Any]) -> None:
    if not isinstance(attached, Mapping):
        raise StateError('attach takes a dict of names, such as {"model": model, "optimizer": optimizer}')
    for name in attached:
        if not isinstance(name, str) or not name or not name.isprintable() or set(name) & set(".:"):
            raise StateError(f"cannot attach under the name {name!r}: use text without '.' or ':'")
        if name in (ProcessGenerators.NAME, "__metadata__"):
            raise StateError(f"the name {name!r} is reserved; attach that value under another")
