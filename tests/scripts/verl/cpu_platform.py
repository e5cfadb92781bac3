"""A platform with which unchanged verl trains on CPUs. It is loaded through VERL_USE_EXTERNAL_MODULES."""

import contextlib
import importlib
import os
import sys
import types

import torch
from verl.plugin.platform import platform_manager

sys.modules["trl"] = None  # verl 0.9 cannot build its model beside a newer TRL

_ACTIONS = "set_device synchronize empty_cache manual_seed manual_seed_all reset_peak_memory_stats"
_SIZES = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
_DEVICE = types.SimpleNamespace(
    **dict.fromkeys(_ACTIONS.split(), lambda *_, **__: None),
    **dict.fromkeys(_SIZES.split(), lambda *_, **__: 0),
    is_available=lambda: True,
    current_device=lambda: "cpu",
    device_count=lambda: 1,
    mem_get_info=lambda *_: (1, 1),
    get_device_name=lambda *_: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


class _Index(str):
    """verl uses a GPU's index as a device, and also writes it after "cpu:"."""

    def __format__(self, _):
        return "0"


@platform_manager.PlatformRegistry.register("cpu")
class Cpu(platform_manager.PlatformCUDA):
    device_name = "cpu"
    device_module = _DEVICE
    set_device = synchronize = empty_cache = manual_seed = manual_seed_all = set_allocator_settings = _DEVICE.set_device

    def current_device(self):
        return _Index("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, message):
        return contextlib.nullcontext()


platform_manager.set_platform(Cpu())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # which chooses the ordinary FSDP engine

_init = torch.distributed.init_process_group  # verl asks for "cpu:gloo,cpu:gloo", which torch refuses
torch.distributed.init_process_group = lambda backend=None, **options: _init("gloo", **options)

torch.Tensor.pin_memory = lambda tensor: tensor
importlib.import_module("torch.distributed.fsdp._init_utils")._check_module_states_for_sync_module_states = len

importlib.import_module("verl.workers.rollout.base")._ROLLOUT_REGISTRY["cpu", "async"] = "cpu_engine.Sender"
importlib.import_module("verl.workers.rollout.replica").RolloutReplicaRegistry.register(
    "cpu", lambda: importlib.import_module("cpu_engine").Replica
)
