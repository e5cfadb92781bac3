"""The dict that a script attaches, as a whole."""

import functools
import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from goodput import torch_private
from goodput.checkpoint.format.codec import Encoder
from goodput.checkpoint.format.links import LINKS, Originals
from goodput.checkpoint.format.manifest import LAYOUT
from goodput.checkpoint.load.context import LoadContext, OnResize, malformed_as_damage
from goodput.checkpoint.load.reader import CheckpointReader
from goodput.checkpoint.load.resharding import ReshardingReader
from goodput.checkpoint.state import read_back, sharding
from goodput.checkpoint.state.deepspeed import EngineHandler, is_engine
from goodput.checkpoint.state.first_step import DdpState, shape_inference
from goodput.checkpoint.state.generators import GeneratorHandler, ProcessGenerators
from goodput.checkpoint.state.gradients import Gradients, LateGradients
from goodput.checkpoint.state.handler import Scope, ScopedValue, StateHandler, unmarked
from goodput.checkpoint.state.hyperparameters import HYPERPARAMETERS, Hyperparameters, listed
from goodput.checkpoint.state.loaders import accelerate
from goodput.checkpoint.state.loaders.accelerate import PreparedLoader, is_prepared_loader
from goodput.checkpoint.state.loaders.handler import LoaderHandler
from goodput.checkpoint.state.modules import ModuleHandler
from goodput.checkpoint.state.objects import (
    DataHandler,
    DictHandler,
    Shards,
    ShardsHandler,
    StatefulHandler,
    TensorHandler,
)
from goodput.checkpoint.state.optimizers import (
    Attributes,
    OptimizerHandler,
    has_usual_state_dict,
    inner_optimizers,
    is_custom,
)
from goodput.checkpoint.state.parameters import LooseParameters, ParameterIndex
from goodput.checkpoint.state.sharding import ShardingSpec, World, box_of, is_shard
from goodput.errors import StateError
from goodput.utils.gc import gc_disabled

KINDS = "goodput:kinds"
STAGES = "goodput:stages"
_APART = "goodput:apart"


class FlatStateDict(NamedTuple):
    """The state at one moment. The tensors are the live ones, not copies."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]
    counts: list[tuple[StateHandler, int]]
    """How many of the tensors, in order, came from each entry."""

    def items(self) -> Iterator[tuple[StateHandler, str, Tensor]]:
        pairs = iter(self.tensors.items())
        for entry, count in self.counts:
            for _ in range(count):
                yield entry, *next(pairs)


class Restoration(NamedTuple):
    """What a restore has found."""

    notes: list[str]
    """What the user should know."""
    differs: str | None = None
    """The key of a value that did not come back as it was stored."""
    changes: Sequence[str] = ()
    """The hyperparameters whose new values are now in force."""


class AttachedState:
    """The dict given to `attach`, with a handler for each value. Captures and restores all of it."""

    @gc_disabled()
    def __init__(self, attached: Mapping[str, Any], world: World, *, allow_pickle: bool = False) -> None:
        _check_names(attached)
        self.world = world
        self.generators = ProcessGenerators(world)
        self.shape_inference = shape_inference()
        self.attached = attached
        self._allow_pickle = allow_pickle
        self._objects = {name: unmarked(value) for name, value in attached.items()}
        self._store_prefix = ""
        self._layout: str | None = None
        self._apart = False
        self.entries: list[StateHandler] = []
        self._optimizers: dict[str, Optimizer] = {}
        self._parameters = ParameterIndex(self.entries, self._optimizers)
        self.gradients = Gradients(world, self._parameters.trainable)
        self._unnamed: list[StateHandler] = [LooseParameters(world, self._parameters.loose), self.gradients]
        # Optimizers come last, because they take their parameters' names from the others.
        for name, value in sorted(self._objects.items(), key=lambda item: isinstance(item[1], Optimizer)):
            self._add(name, value, marked.scope if isinstance(marked := attached[name], ScopedValue) else None)
        modules = [each for each in self._objects.values() if isinstance(each, nn.Module)]
        self.ddp = DdpState(world, modules, self._parameters.trainable())
        self._unnamed += [self.ddp, LateGradients(world, self._parameters.trainable, self._encode_data)]
        self.loaders = [entry for entry in self.entries if isinstance(entry, LoaderHandler)]
        self.stages: list[int] = []
        """The steps at which the script's earlier trainers ended."""
        self._kinds = {entry.name: entry.kind for entry in self.entries}
        self._in_order = sorted([*self.entries, *self._unnamed], key=_restore_order)
        self.hyperparameters = Hyperparameters(self._objects)
        capture, encoder = self._collect(self._in_order, loaders=False)
        self.generators.devices = list({tensor.device: None for tensor in capture.tensors.values() if tensor.is_cuda})
        self._originals = Originals(encoder.visited)
        self._parameters.originals = self._originals.objects

    def follow_stages(self, ends: list[int]) -> None:
        self.stages = ends

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def capture(self, *, loaders: bool = True) -> FlatStateDict:
        """Without `loaders`, leaves out data loaders, which start their workers when asked for their state."""
        for entry in self.entries:
            live = self._objects.get(entry.name)
            if not isinstance(entry, DataHandler) and unmarked(self.attached.get(entry.name, live)) is not live:
                raise StateError(
                    f"{entry.name} was replaced in the dict given to goodput.attach, which a resume would not repeat; "
                    "change it in place, or attach an object whose load_state_dict() makes the new one"
                )
        capture, encoder = self._collect([*self._in_order, self.generators], loaders=loaders)
        capture.values[LINKS] = self._originals.links(encoder.visited, capture.tensors, capture.values)
        capture.values[HYPERPARAMETERS] = self.hyperparameters.in_force
        if self.stages:
            capture.values[STAGES] = self.stages
        if self._layout:
            capture.values[LAYOUT] = self._layout
        if self._apart:
            capture.values[_APART] = True
        return capture

    def step_done(self) -> None:
        for entry in self._in_order:
            entry.step_done()
        self.shape_inference.step_done()

    def is_accumulating(self) -> bool:
        """Whether a framework holds a part of an update where no snapshot can reach it."""
        return accelerate.is_accumulating() or any(entry.is_accumulating() for entry in self.entries)

    @property
    def is_per_rank(self) -> bool:
        return self._apart

    def save_per_rank(self) -> None:
        """The ranks' weights differ, as when their optimizers have taken different steps."""
        self._apart = True
        for entry in self._in_order:
            entry.scope = "per_rank"

    def unsaved(self) -> list[str]:
        """Warnings about what the script has added since `attach`."""
        added = [f"{name!r} was added to the attached dict" for name in self.attached.keys() - self._objects.keys()]
        added += [
            f"a scheduler for {name} was made"
            for name, optimizer in self._optimizers.items()
            if name in self._objects
            and f"{name}.param_groups[0]['initial_lr']" not in self.hyperparameters.given
            and any("initial_lr" in group for group in getattr(optimizer, "param_groups", [])[:1])
        ]
        return [f"{what} after goodput.attach, and is not saved; make it before, and attach it" for what in added]

    @gc_disabled()
    def settle_shared_keys(self, capture: FlatStateDict, store_prefix: str) -> None:
        """Agree with the other ranks on who stores a key that several groups of ranks have."""
        self._store_prefix = store_prefix
        if self.world.size > 1:
            boxes = {key: box for key, each in capture.tensors.items() if (box := box_of(each)) and not box.replicas}
            holders = sharding.holders(boxes, self.world, f"{store_prefix}/boxes")
            for entry in self._in_order:
                entry.settle(set(), holders)
            claims = {entry: _claims(entry) for entry in self.entries if isinstance(entry, OptimizerHandler)}
            made = {claim: count for each in claims.values() for claim, count in each.items()}
            mismatched_claims = sharding.mismatched_claims(made, self.world, f"{store_prefix}/optimizers")
            for optimizer, its_claims in claims.items():
                if not mismatched_claims.isdisjoint(its_claims):
                    optimizer.keep_ranks_apart()
            shardings = {key: entry.sharding(key, tensor) for entry, key, tensor in capture.items()}
            for entry in self._in_order:
                shardings |= entry.future_shardings()
            duplicate_keys = sharding.duplicate_keys(
                {key: s.group for key, s in shardings.items() if s}, self.world, store_prefix
            )
            for entry in self._in_order:
                entry.settle(duplicate_keys, holders)
            self._layout = self._digest_layout(capture, shardings)

    @property
    def cuda_devices(self) -> list[torch.device]:
        """The GPUs that had the state at `attach`."""
        return self.generators.devices

    def is_replicated_with(self, rank: int, capture: FlatStateDict) -> bool:
        """Whether that rank holds nearly all that this one does."""
        common = total = 0
        for entry, key, tensor in capture.items():
            total += (size := sharding.local(tensor).nbytes)
            if (held := entry.sharding(key, tensor)) and (at := bisect_left(held.replicas, rank)) < len(held.replicas):
                common += size * (held.replicas[at] == rank)
        return common > 0.9 * total

    @gc_disabled()
    def restore(
        self,
        reader: CheckpointReader,
        source: str,
        on_resize: OnResize | None = None,
        *,
        weights_only: bool = False,
        alone: bool = False,
        new_wins: bool = True,
    ) -> Restoration:
        """Load the stored state into the attached objects. `new_wins` is about hyperparameters that have changed.

        All ranks call this together, unless `alone`. That is for a restart in place, whose objects have trained on.
        """
        stored = ReshardingReader(reader, self.world, self._layout)
        context = LoadContext(stored, on_resize, allow_pickle=self._allow_pickle)
        context.weights_only = weights_only
        entries = [entry for entry in self._in_order if isinstance(entry, ModuleHandler) or not weights_only]
        done: list[StateHandler] = []
        tensors = functools.lru_cache(1)(lambda count: self._collect(done[:count], loaders=False)[0].tensors)
        context.follow_links(self._originals.objects, self._objects, lambda: tensors(len(done)))
        if weights_only and not entries:
            raise StateError("--init-from needs an attached module, and under DeepSpeed a ZeRO stage below 3")
        with torch.no_grad():
            for entry in entries if alone else ():
                entry.undo_changes()
            self._match_modules(context, alone=alone)
            for entry in entries:
                if stored.has_value(entry.name):
                    entry.restore(context)
                    done.append(entry)
                elif isinstance(entry, ModuleHandler) and not (
                    weights_only and any(stored.has_value(e.name) for e in entries)
                ):
                    names = sorted(key for key in stored.value_keys() if key.isidentifier())
                    context.mismatches.append(f"{entry.name}: attached, but only {names} are stored")
                elif entry in self.entries and not getattr(self._objects.get(entry.name), "is_optional", False):
                    context.notes.append(f"{source} has nothing for {entry.name!r}, which stays as the script made it")
        context.raise_problems(source)
        if weights_only:
            if loose := self._parameters.loose():
                context.notes.append(
                    f"--init-from leaves optimizer parameters that are in no attached module, such as {min(loose)}; "
                    "if they are copies of the weights, copy those again after goodput.attach"
                )
            return Restoration(context.notes)
        is_comparable = not stored.resized and stored.has_value(KINDS)
        differs = read_back.first_difference(done, stored, allow_pickle=self._allow_pickle) if is_comparable else None
        self.generators.restore(context)
        self.shape_inference.restored(reader.step, self.cuda_devices)
        if stored.get(_APART):
            self.save_per_rank()
        with malformed_as_damage():
            changes = self.hyperparameters.changes(stored.get(HYPERPARAMETERS))
        described = self.hyperparameters.describe(changes)
        if new_wins:
            self.hyperparameters.apply(changes)
        elif changes:
            self.hyperparameters.keep_stored(changes)
            context.notes.append(f"the script has changed {listed(described)}, but --hyperparameters is stored")
        if not stored.has_value(self._unnamed[0].name) and (loose := self._parameters.loose()):
            context.notes.append(
                f"{source} has no values for optimizer parameters that are in no attached module, such as {min(loose)}"
            )
        return Restoration(context.notes, differs, described if new_wins else [])

    def _collect(self, entries: list[StateHandler], *, loaders: bool) -> tuple[FlatStateDict, Encoder]:
        named = {id(value): name for name, value in self._objects.items() if not isinstance(value, dict)}
        encoder = Encoder({}, named, allow_pickle=self._allow_pickle)
        capture = FlatStateDict(encoder.tensors, {KINDS: self._kinds}, [])
        for entry in entries:
            if loaders or not isinstance(entry, LoaderHandler):
                before = len(encoder.tensors)
                entry.collect(encoder, capture.values)
                capture.counts.append((entry, len(encoder.tensors) - before))
        return capture, encoder

    def _encode_data(self) -> Encoder:
        return self._collect([entry for entry in self.entries if isinstance(entry, DataHandler)], loaders=False)[1]

    def _digest_layout(self, capture: FlatStateDict, shardings: Mapping[str, ShardingSpec | None]) -> str:
        """It is the same in two processes if a restore gives each the same elements of the same tensors."""
        kinds = [(name, type(value).__qualname__) for name, value in self._objects.items()]
        scopes = [(entry.name, entry.scope) for entry in self.entries]
        shards = [(sharding.local(t).shape, sharding.place_of(t)) for t in capture.tensors.values() if is_shard(t)]
        keys = [(key, held is None) for key, held in shardings.items()]
        return hashlib.sha256(repr((kinds, scopes, keys, shards)).encode()).hexdigest()[:16]

    def _match_modules(self, context: LoadContext, *, alone: bool) -> None:
        """Report stored weights that no rank has attached. One that this rank lacks may be another stage's."""
        stored = context.stored
        modules = [entry for entry in self.entries if isinstance(entry, ModuleHandler)]
        held = {key for entry in modules for key in entry.prepare_restore(context)}
        stored.expect(held)
        if alone:
            return
        attached = tuple(f"{entry.name}." for entry in modules)
        with malformed_as_damage():
            saved = {f"{name}." for kinds in stored.versions(KINDS) for name, kind in kinds.items() if kind == "module"}
        prefixes = (*attached, *saved)
        keys = {key for key in stored.keys_to_check() if key.startswith(prefixes) and "._extra_state" not in key}
        context.mismatches += [
            f"{key}: stored with shape {list(found.shape)}, but not attached"
            for key in sorted(sharding.unclaimed(keys, held, self.world, f"{self._store_prefix}/unclaimed"))
            if key.startswith(attached) and (found := stored.find(key))
        ]

    def _add(self, name: str, value: Any, scope: Scope | None) -> None:
        if is_engine(value):
            self.entries.append(engine := EngineHandler(name, self.world, value))
            if engine.stage < 3:
                self.entries.append(ModuleHandler(name, self.world, scope, value.module, is_replicated=True))
            return
        if any(is_engine(each) and value is each.optimizer for each in self._objects.values()):
            return
        self.entries.append(self._entry(name, value, scope))
        if isinstance(value, Optimizer):
            self._optimizers[name] = value
            if is_custom(value):
                self._unnamed.append(Attributes(name, self.world, scope, value))
            for attribute, inner in inner_optimizers(value):
                if not any(inner is known for known in (*self._objects.values(), *self._optimizers.values())):
                    self._add(f"{name}/{attribute}", inner, scope)

    def _entry(self, name: str, value: Any, scope: Scope | None) -> StateHandler:
        common = name, self.world, scope
        if isinstance(value, Shards):
            return ShardsHandler(*common, value)
        if isinstance(value, nn.Module):
            return ModuleHandler(*common, value)
        if isinstance(value, Optimizer) and has_usual_state_dict(value):
            return OptimizerHandler(*common, value, self._parameters.owners)
        if isinstance(value, Tensor):
            return TensorHandler(*common, self.attached)
        if isinstance(value, torch.Generator):
            return GeneratorHandler(*common, value)
        if is_prepared_loader(value):
            return StatefulHandler(*common, PreparedLoader(value, self.world.size))
        if torch_private.is_stateful_loader(value):
            return LoaderHandler(*common, value)
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return StatefulHandler(*common, value)
        if isinstance(value, DataLoader):
            return LoaderHandler(*common, value)
        if isinstance(value, dict):
            return DictHandler(*common, self.attached)
        raise StateError(f"cannot attach {name}, a {type(value).__name__}: {_remedy(name, value)}")


def _restore_order(entry: StateHandler) -> int:
    """Values may refer to the tensors of entries that are saved and restored before them."""
    order = (
        ModuleHandler,
        ShardsHandler,
        StatefulHandler,
        TensorHandler,
        LooseParameters,
        OptimizerHandler,
        Gradients,
        StateHandler,
    )
    return next(index for index, kind in enumerate(order) if isinstance(entry, kind))


def _claims(entry: OptimizerHandler) -> dict[str, int]:
    """For each group of replicas, a digest of the parameters that this rank steps, and the size of the group."""
    names = defaultdict(list)
    for name, held in entry.future_shardings().items():
        if held and len(held.replicas) > 1:
            names[held.replicas].append(name)
    return {
        hashlib.sha256(repr((ranks, sorted(each))).encode()).hexdigest(): len(ranks) for ranks, each in names.items()
    }


def _remedy(name: str, value: Any) -> str:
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
