"""Modules, under the names that they would have without DDP, torch.compile or activation checkpointing.

A snapshot does not call `state_dict()`, which costs microseconds for each submodule, and activation checkpointing's
hook goes through every key once for each block. The tree is walked once; after that, its tables are read in bulk and
checked for changes.
"""

import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from goodput import torch_private
from goodput.checkpoint.format.codec import TORCH_DTYPES, Encoder
from goodput.checkpoint.load.context import LoadContext, fits, malformed_as_damage
from goodput.checkpoint.load.resharding import StoredTensor, require_whole
from goodput.checkpoint.state.fsdp1 import FlatWeights
from goodput.checkpoint.state.handler import Scope, StateHandler
from goodput.checkpoint.state.sharding import ShardingSpec, World, box_of, is_shard
from goodput.errors import StateError
from goodput.utils.log import ignoring

_mode_of = attrgetter("training")


class Stages(nn.ModuleList):
    """The parts of one model that a rank of a pipeline holds. They are stored as if they were that model."""

    def __init__(self, parts: Iterable[nn.Module], weights: Callable[[], "Weights"] | None = None) -> None:
        """`weights` is for a framework whose modules hold plain tensors that are shards, under local names."""
        super().__init__(parts)
        self.weights = weights


class Weights(NamedTuple):
    """This rank's boxes of a model's tensors, by their names in the whole model."""

    tensors: Mapping[str, Tensor]
    left_out: Collection[str] = ()
    """Those that are out of date just now, and that the framework makes again from its optimizer's copies."""


def describe_adapter(module: Any) -> dict[str, Any] | None:
    """The active adapter's configuration, and for each of its weights the module's own key. None for other modules."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(module, peft.PeftModel):
        return None
    with ignoring(Exception):  # training must not depend on it; the export then says what is missing
        name = module.active_adapter
        state = module.state_dict()
        embeddings = getattr(module, "get_input_embeddings", lambda: None)()
        is_trained = embeddings is not None and any(each.requires_grad for each in embeddings.parameters())
        keys = {id(tensor): key for key, tensor in state.items()}
        weights = peft.get_peft_model_state_dict(module, state, name, save_embedding_layers=is_trained)
        config = module.peft_config[name].to_dict() | {"inference_mode": True}
        return {
            "config": json.dumps(config, indent=2, default=sorted),
            "keys": {theirs: keys[id(tensor)] for theirs, tensor in weights.items()},
        }
    return None


def wrapped(module: object) -> str | None:
    """If this is only a wrapper, the attribute that holds what it wraps."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return "module"
    return torch_private.wrapped_attribute(module) if isinstance(module, nn.Module) else None


def _without_wrappers(name: str, path: str) -> str:
    return ".".join(part for part in (name, *path.split(".")) if part not in torch_private.WRAPPER_ATTRIBUTES)


def _is_transparent(module: object, child: str) -> bool:
    """Whether the child's name is left out of stored keys."""
    return child == wrapped(module) or (isinstance(module, Stages) and module.weights is None)


def _buffer_keys(module: nn.Module, state: dict[str, Tensor]) -> list[str]:
    """A `state_dict` of the module's own may detach or rename its parameters, which must not pass for buffers."""

    def identity(tensor: Tensor) -> int:
        return tensor.data_ptr() if torch_private.has_plain_memory(tensor) else id(tensor)

    buffers = set(map(identity, module.buffers()))
    return [key for key, tensor in state.items() if identity(tensor) in buffers]


class ModuleWalk:
    """A cached traversal of a module's parameters and buffers."""

    def __init__(self, name: str, root: nn.Module) -> None:
        self._name = name
        self._root = root
        self._known: dict[str, str] = {}
        self.extra_keys: list[str] = []
        """Those of the latest `state` whose values are not tensors, as from `get_extra_state`."""
        self._plan()

    def state(self) -> dict[str, Any]:
        """The live tensors, and any extra state."""
        for hook, module, prefix in self._hooks:  # FSDP2 swaps gathered parameters for shards in these
            hook(module, prefix, True)
        names, members = self._read()
        if self._outline(names, members) != self._planned:
            self._plan()
            _, members = self._read()
        state = dict(zip(self._keys, compress(members, self._is_saved), strict=True))
        custom = {self.key(raw): v for at, prefix in self._custom for raw, v in self._own_state(at, prefix).items()}
        self.extra_keys = [key for key, value in custom.items() if not isinstance(value, Tensor)]
        state.update(custom)
        return state

    def key(self, raw: str) -> str:
        """The stored name for a key of `state_dict(prefix=f"{name}.")`."""
        if raw not in self._known:
            kept = [self._name]
            owner = self._root
            for part in raw.removeprefix(f"{self._name}.").split("."):
                if not _is_transparent(owner, part) and part not in torch_private.WRAPPER_ATTRIBUTES:
                    kept.append(part)
                owner = getattr(owner, part, owner)
            self._known[raw] = ".".join(kept)
        return self._known[raw]

    def _plan(self) -> None:
        self._plain: list[nn.Module] = []
        self._custom: list[tuple[nn.Module, str]] = []  # these, and all below them, are asked for their state
        self._hooks: list[tuple[Callable[..., object], nn.Module, str]] = []
        self._keys: list[str] = []
        self._is_saved: list[bool] = []
        self._visit(self._root, f"{self._name}.", f"{self._name}.")
        self.saves_plainly = not self._custom
        self.loads_plainly = self.saves_plainly and all(map(torch_private.module_loads_plainly, self._plain))
        names, members = self._read()
        self._is_module = [isinstance(member, nn.Module) for member in members]
        self._planned = self._outline(names, members)

    def _visit(self, module: nn.Module, raw: str, prefix: str) -> None:
        if not torch_private.module_saves_plainly(module):
            self._custom.append((module, raw))
            return
        self._plain.append(module)
        self._hooks += [(hook, module, raw) for hook in torch_private.state_dict_pre_hooks(module)]
        parameters, buffers, children = torch_private.module_tables(module)
        for name, tensor in chain(parameters.items(), buffers.items()):
            self._is_saved.append(tensor is not None and torch_private.is_persistent(module, name))
            if self._is_saved[-1]:
                self._keys.append(prefix + name)
        self._is_saved += [False] * len(children)
        for name, child in children.items():
            if child is not None:
                self._visit(child, f"{raw}{name}.", prefix if _is_transparent(module, name) else f"{prefix}{name}.")

    def _read(self) -> tuple[list[str], list[Any]]:
        tables = list(filter(None, chain.from_iterable(map(torch_private.module_tables, self._plain))))
        return list(chain.from_iterable(tables)), list(chain.from_iterable(map(methodcaller("values"), tables)))

    def _outline(self, names: list[str], members: list[Any]) -> tuple[list[Any], ...]:
        """All that the plan rests on. It holds no tensor, so a buffer may be replaced at every step."""
        return names, list(map(type, members)), list(compress(members, self._is_module))

    def _own_state(self, module: nn.Module, prefix: str) -> dict[str, Any]:
        if module is self._root and type(module).state_dict is not nn.Module.state_dict:  # it may take no arguments
            return {prefix + key: value for key, value in module.state_dict().items()}
        state: dict[str, Any] = {}
        module.state_dict(destination=state, prefix=prefix, keep_vars=True)
        return state


class ModuleHandler(StateHandler):
    """Saves and restores an `nn.Module`."""

    kind = "module"

    def __init__(
        self, name: str, world: World, scope: Scope | None, module: nn.Module, *, is_replicated: bool = False
    ) -> None:
        """`is_replicated` says that something other than DDP keeps the parameters the same on all ranks."""
        super().__init__(name, world, scope)
        self._synchronised = dict.fromkeys(map(id, module.parameters() if is_replicated else ()), world.everyone)
        for ddp in module.modules():
            if isinstance(ddp, DistributedDataParallel):
                ranks = tuple(sorted(dist.get_process_group_ranks(ddp.process_group)))
                parameters = torch_private.synchronised_parameters(ddp)
                self._synchronised |= dict.fromkeys(map(id, parameters), ShardingSpec(ranks, ranks))
        self._flat = None
        if any(map(torch_private.is_flattened, module.parameters())):
            self._flat = FlatWeights(name, module, functools.partial(_without_wrappers, name))
        while inner := wrapped(module):
            module = getattr(module, inner)
        self.module = module
        self._walk = ModuleWalk(name, module)
        self._weights = module.weights if isinstance(module, Stages) else None
        self._left_out: Collection[str] = ()
        self._targets: dict[str, Any] = {}

        tensors = {key: value for key, value in self._state().items() if isinstance(value, Tensor)}
        if any(nn.parameter.is_lazy(tensor) for tensor in tensors.values()):
            raise StateError(f"{name} has lazy parameters; run one forward pass before goodput.attach")
        self._is_global = bool(self._synchronised) or any(map(is_shard, tensors.values()))
        # If a later script attaches a module that looks the same, whatever else is stored grew during the run.
        outline = sorted(f"{key}{tuple(tensor.shape)}{tensor.dtype}" for key, tensor in tensors.items())
        self._metadata: dict[str, Any] = {
            "attached": hashlib.sha256("".join(outline).encode()).hexdigest()[:16],
            "buffers": _buffer_keys(module, tensors),
        }
        self.parameters = self._parameters_of(tensors)
        """As of the latest `collect` or `restore`."""
        self._identities: list[int] = []
        self._submodules = {self._walk.key(raw): each for raw, each in module.named_modules(prefix=name)}
        self._modes = list(map(_mode_of, self._submodules.values()))
        self._sharded = list(filter(torch_private.is_fsdp, self._submodules.values()))
        self._trained = {key: parameter.requires_grad for key, parameter in self.parameters.items()}
        if self._flat:
            self._metadata["shapes"] = self._flat.shapes
        if describe := getattr(getattr(module, "config", None), "to_json_string", None):
            self._metadata |= {"config": describe(), "class": type(module).__name__}  # for a Hugging Face export
        if not self._flat and (adapter := describe_adapter(module)):
            self._metadata["adapter"] = adapter

    def stored_keys(self) -> list[str]:
        return list(self._state())

    def _state(self) -> dict[str, Any]:
        if self._flat:
            return self._flat.tensors()
        state = self._walk.state()
        if self._weights is None:
            return state
        tensors, self._left_out = self._weights()
        extra = {key: value for key, value in state.items() if key.endswith("._extra_state")}
        return extra | {f"{self.name}.{key}": each for key, each in tensors.items() if key not in self._left_out}

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """By the key that each is stored under."""
        return {self._walk.key(raw): p for raw, p in self.module.named_parameters(prefix=self.name)}

    def collect(self, encoder: Encoder, values: dict[str, Any]) -> None:
        state = self._state()
        for key in self._walk.extra_keys:
            values[key] = encoder.encode(state.pop(key), key)
        encoder.tensors.update(state)
        values[self.name] = self._metadata | {"is_partial": True} if self._left_out else self._metadata
        if (identities := list(map(id, state.values()))) != self._identities:
            self._identities, self.parameters = identities, self._parameters_of(state)
        if (trained := {key: each.requires_grad for key, each in self.parameters.items()}) != self._trained:
            values[f"{self.name}:trained"] = {key: on for key, on in trained.items() if on != self._trained.get(key)}
        if (modes := list(map(_mode_of, self._submodules.values()))) != self._modes:
            switched = zip(self._submodules, modes, self._modes, strict=True)
            values[f"{self.name}:modes"] = {key: now for key, now, was in switched if now != was}

    def is_accumulating(self) -> bool:
        if self._flat:
            return self._flat.is_accumulating()
        return any(map(torch_private.has_unreduced_gradients, self._sharded))

    @property
    def runs_users_code(self) -> bool:
        return not (self._flat or self._walk.loads_plainly)

    def plain_sharding(self, key: str, tensor: Tensor) -> ShardingSpec | None:
        if self.world.size == 1:
            return self.world.everyone
        if isinstance(tensor, nn.Parameter):
            # DDP never reduces the gradient of one that was frozen when it was wrapped.
            was_unfrozen = tensor.requires_grad and not self._trained.get(key, True)
            return None if was_unfrozen else self._synchronised.get(id(tensor))
        # Buffers drift apart between DDP's broadcasts, so each rank keeps its own. Rank 0's stands for the
        # job, which lets other readers load the whole module.
        return ShardingSpec((0,), (0,)) if self._is_global and self.world.rank == 0 else None

    def changes_only_in_step(self, key: str, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or (self._flat is not None and key in self._flat.shapes)

    def undo_changes(self) -> None:
        for submodule, mode in zip(self._submodules.values(), self._modes, strict=True):
            if submodule.training != mode:
                submodule.training = mode
        for key in self.parameters.keys() & self._trained.keys():
            if self.parameters[key].requires_grad != self._trained[key]:
                self.parameters[key].requires_grad_(self._trained[key])

    def prepare_restore(self, context: LoadContext) -> set[str]:
        """Call before `restore`. Returns the keys that it will look for."""
        about = context.stored.get(self.name)
        self._targets = self._state()
        as_attached = isinstance(about, dict) and about.get("attached") == self._metadata["attached"]
        if as_attached and not (self._weights or self._flat) and self._match_stored_shapes(context, self._targets):
            self._targets = self._state()
        return {*self._targets, *(f"{self.name}.{key}" for key in self._left_out)}

    def restore(self, context: LoadContext) -> None:
        stored = context.stored
        state = self._targets
        self._targets = {}
        values = stored.value_keys()
        extra = {key: state.pop(key) for key in self._walk.extra_keys}
        for key in extra.keys() & values:
            extra[key] = context.value(key, any_copy=self.scope == "replicated")
        for buffer in (value for value in state.values() if type(value) is Tensor):
            if not buffer.is_contiguous() and 0 in buffer.stride():  # made by `expand`, and so it cannot be written to
                buffer.data = buffer.contiguous()
        context.fill(state, lambda each: self.scope == "replicated" or not isinstance(each, nn.Parameter))
        self.parameters = self._parameters_of(state)
        for key, on in self._changed_parameters(context).items():
            if key in self.parameters and not context.weights_only:
                self.parameters[key].requires_grad_(on)
        if not context.failed and self.runs_users_code:
            state |= extra
            own = self.module.state_dict()  # for its names and its metadata
            own.update({raw: state.get(self._walk.key(f"{self.name}.{raw}"), value) for raw, value in own.items()})
            # The keys are its own, and bitsandbytes saves some that it does not load.
            may_be_lenient = "strict" in inspect.signature(self.module.load_state_dict).parameters
            self.module.load_state_dict(own, **{"strict": False} if may_be_lenient else {})
        if not context.weights_only:
            self._set_modes(context)

    def _set_modes(self, context: LoadContext) -> None:
        """Only what the run has switched, so that a mode which the script sets at its start still counts."""
        with malformed_as_damage():
            for key, mode in context.stored.value_from_same_rank(self.name, f"{self.name}:modes", {}).items():
                if key in self._submodules:
                    self._submodules[key].training = bool(mode)

    def _parameters_of(self, state: dict[str, Any]) -> dict[str, nn.Parameter]:
        if self._weights or self._flat or not self._walk.saves_plainly:  # its `state_dict` may detach them
            return self.named_parameters()
        return {key: each for key, each in state.items() if isinstance(each, nn.Parameter)}

    def _changed_parameters(self, context: LoadContext) -> dict[str, bool]:
        """Whether each requires a gradient, of those that were made, frozen or unfrozen during the run."""
        with malformed_as_damage():
            return {
                key: bool(on)
                for key, on in context.stored.value_from_same_rank(self.name, f"{self.name}:trained", {}).items()
            }

    def _match_stored_shapes(self, context: LoadContext, state: dict[str, Any]) -> bool:
        """Give the module the tensors and shapes that it had come to have when saved. False if it had them."""
        stored = context.stored
        prefix = f"{self.name}."
        grown = False
        for key in stored.expected_keys() - state.keys():
            if key.startswith(prefix) and (found := stored.find(key)):
                grown |= self._add(key.removeprefix(prefix), found, self._changed_parameters(context).get(key))
        for key, live in state.items():
            if type(live) in (Tensor, nn.Parameter) and (found := stored.find(key)) and not fits(found, live):
                if box_of(live):  # its stored shape is that of the whole
                    continue
                live.data = _empty(found, live.device)
                grown = True
        return grown

    def _add(self, path: str, found: StoredTensor, requires_grad: bool | None) -> bool:
        """Add a parameter or, if `requires_grad` is None, a buffer."""
        *parents, leaf = path.split(".")
        owner = functools.reduce(lambda module, part: getattr(module, part, None), parents, self.module)  # type: ignore[arg-type, return-value]
        if not isinstance(owner, nn.Module) or getattr(owner, leaf, None) is not None:
            return False
        device = next((p.device for p in self.module.parameters()), torch.device("cpu"))
        if hasattr(owner, leaf):
            delattr(owner, leaf)
        if requires_grad is not None:
            owner.register_parameter(leaf, nn.Parameter(_empty(found, device), requires_grad=requires_grad))
        else:
            owner.register_buffer(leaf, _empty(found, device))
        return True


def _empty(found: StoredTensor, device: torch.device) -> Tensor:
    require_whole(found)  # before a stored shape decides how much is allocated
    return torch.empty(found.shape, dtype=TORCH_DTYPES[found.dtype], device=device)
