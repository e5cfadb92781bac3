"""Modules, under the names that they would have without DDP, torch.compile or activation checkpointing."""

import functools
import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from goodput import torch_private
from goodput.checkpoint.codec import Encoder
from goodput.checkpoint.entries.base import Entry, Scope
from goodput.checkpoint.restoring import Restoring, fits, mismatch
from goodput.checkpoint.shelves import TORCH_DTYPES, Located
from goodput.checkpoint.spread import Spread, World, is_dtensor
from goodput.errors import StateError


class ModuleEntry(Entry):
    kind = "module"

    def __init__(self, name: str, world: World, scope: Scope | None, module: nn.Module) -> None:
        super().__init__(name, world, scope)
        self._modules = list(module.modules())
        self._synchronised: dict[int, Spread] = {}
        for ddp in self._modules:
            if isinstance(ddp, DistributedDataParallel):
                ranks = tuple(sorted(dist.get_process_group_ranks(ddp.process_group)))
                parameters = torch_private.synchronised_parameters(ddp)
                self._synchronised |= dict.fromkeys(map(id, parameters), Spread(ranks, ranks))
            elif type(ddp).__name__ == "FullyShardedDataParallel":
                raise StateError(f"{name} uses FullyShardedDataParallel; use fully_shard (FSDP2) instead")
        while inner := _wrapped(module):
            module = getattr(module, inner)
        self.module = module
        self._has_wrappers = any(map(_wrapped, module.modules()))
        self._keys: dict[str, str] = {}
        self._targets: dict[str, Any] = {}

        tensors = {key: value for key, value in self._state().items() if isinstance(value, Tensor)}
        if any(nn.parameter.is_lazy(tensor) for tensor in tensors.values()):
            raise StateError(f"{name} has lazy parameters; run one forward pass before goodput.attach")
        self._is_global = bool(self._synchronised) or any(map(is_dtensor, tensors.values()))
        # If a later script attaches a module that looks the same, whatever else is stored grew during the run.
        outline = sorted(f"{key}{tuple(tensor.shape)}{tensor.dtype}" for key, tensor in tensors.items())
        self._about: dict[str, Any] = {
            "attached": hashlib.sha256("".join(outline).encode()).hexdigest()[:16],
            "buffers": [key for key, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)],
        }
        if describe := getattr(getattr(module, "config", None), "to_json_string", None):
            self._about |= {"config": describe(), "class": type(module).__name__}  # for a Hugging Face export

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """By the key that each is stored under."""
        return {self._key(raw): p for raw, p in self.module.named_parameters(prefix=self.name)}

    def collect(self, encoder: Encoder, values: dict[str, Any]) -> None:
        state = self._state()
        for key in [key for key, value in state.items() if not isinstance(value, Tensor)]:
            values[key] = encoder.encode(state.pop(key), key)  # from get_extra_state
        encoder.tensors.update(state)
        values[self.name] = self._about

    def plain_spread(self, key: str, tensor: Tensor) -> Spread | None:
        if self.world.size == 1:
            return self.world.everyone
        if isinstance(tensor, nn.Parameter):
            return self._synchronised.get(id(tensor))
        # Buffers drift apart between DDP's broadcasts, so each rank keeps its own. Rank 0's stands for the
        # job, which lets other readers load the whole module.
        return Spread((0,), (0,)) if self._is_global and self.world.rank == 0 else None

    def changes_only_in_step(self, key: str, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter)

    def make_room(self, restoring: Restoring) -> set[str]:
        """Call before `restore`. Returns the keys that it will look for."""
        about = restoring.stored.get(self.name)
        self._targets = self._raw_state()
        as_attached = isinstance(about, dict) and about.get("attached") == self._about["attached"]
        if as_attached and self._regrow(restoring, self._targets):
            self._targets = self._raw_state()
        return set(self._unwrapped(self._targets))

    def restore(self, restoring: Restoring) -> None:
        stored, prefix = restoring.stored, f"{self.name}."
        raw_state, self._targets = self._targets, {}
        values = stored.value_keys()
        for raw, value in raw_state.items():
            key = self._key(raw)
            if not isinstance(value, Tensor):
                if key in values:
                    raw_state[raw] = restoring.value(key, any_copy=self.scope == "replicated")
            elif not (located := stored.find(key)):
                restoring.mismatches.append(f"{key}: attached with shape {list(value.shape)}, but not stored")
            elif not fits(located, value):
                restoring.mismatches.append(mismatch(key, located, value))
            else:
                any_copy = self.scope == "replicated" or not isinstance(value, nn.Parameter)
                restoring.tensor(key, located, value, any_copy=any_copy)
        if not restoring.failed and not all(map(torch_private.module_loads_plainly, self.module.modules())):
            state = self.module.state_dict()  # for its metadata
            state.update({raw.removeprefix(prefix): value for raw, value in raw_state.items()})
            self.module.load_state_dict(state)

    def _regrow(self, restoring: Restoring, raw_state: dict[str, Any]) -> bool:
        """Give the module the buffers and shapes that it had come to have when saved. False if it had them."""
        stored, prefix, grown = restoring.stored, f"{self.name}.", False
        state = self._unwrapped(raw_state)
        for key in stored.expected_keys() | state.keys():
            live, located = state.get(key), stored.find(key)
            if not key.startswith(prefix) or not located or (live is not None and fits(located, live)):
                continue
            if live is None:
                self._add_buffer(key.removeprefix(prefix), located)
            elif not is_dtensor(live):
                live.data = _empty(located, live.device)
            grown = True
        return grown

    def _add_buffer(self, path: str, located: Located) -> None:
        *parents, leaf = path.split(".")
        owner = functools.reduce(lambda module, part: getattr(module, part, None), parents, self.module)  # type: ignore[arg-type, return-value]
        if isinstance(owner, nn.Module) and getattr(owner, leaf, None) is None:
            device = next((p.device for p in self.module.parameters()), torch.device("cpu"))
            if hasattr(owner, leaf):
                delattr(owner, leaf)
            owner.register_buffer(leaf, _empty(located, device))

    def _state(self) -> dict[str, Any]:
        return self._unwrapped(self._raw_state())

    def _raw_state(self) -> dict[str, Any]:
        prefix = f"{self.name}."
        if type(self.module).state_dict is not nn.Module.state_dict:  # an override may take no arguments
            return {prefix + key: value for key, value in self.module.state_dict().items()}
        # keep_vars saves a detach for each tensor, which is most of what state_dict costs.
        return self.module.state_dict(destination={}, prefix=prefix, keep_vars=True)

    def _unwrapped(self, state: dict[str, Any]) -> dict[str, Any]:
        return {self._key(raw): value for raw, value in state.items()} if self._has_wrappers else state

    def _key(self, raw: str) -> str:
        if not self._has_wrappers:
            return raw
        if raw not in self._keys:
            kept, owner = [self.name], self.module
            for part in raw.removeprefix(f"{self.name}.").split("."):
                if part != _wrapped(owner) and part not in torch_private.WRAPPER_ATTRIBUTES:
                    kept.append(part)
                owner = getattr(owner, part, owner)
            self._keys[raw] = ".".join(kept)
        return self._keys[raw]


def _wrapped(module: object) -> str | None:
    """If this is only a wrapper, the attribute that holds what it wraps."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return "module"
    children = module.named_children() if isinstance(module, nn.Module) else ()
    return next((name for name, _ in children if name in torch_private.WRAPPER_ATTRIBUTES), None)


def _empty(located: Located, device: torch.device) -> Tensor:
    return torch.empty(located[0][1].shape, dtype=TORCH_DTYPES[located[0][1].dtype], device=device)
