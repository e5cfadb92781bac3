"""Give up the memory of a standby's state while it sleeps.

A storage is resized to nothing, so that every tensor, view and compiled graph that refers to it stays as it is.
"""

import ctypes
import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from goodput import torch_private
from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.handler import StateHandler
from goodput.checkpoint.state.modules import ModuleHandler
from goodput.checkpoint.state.objects import ShardsHandler, TensorHandler
from goodput.checkpoint.state.optimizers import OptimizerHandler
from goodput.checkpoint.state.sharding import local
from goodput.utils.log import ignoring

_SMALLEST = 256  # bytes. Below are counters and hyperparameters, which a restore compares before it sets them


class CannotSleepError(Exception):
    """The tensors must keep their addresses."""


class _Memory(NamedTuple):
    storage: UntypedStorage
    size: int
    is_refilled: bool
    """By the restore, or by the next step. What any other holds waits on the host."""


def covers(spans: Iterable[tuple[int, int]], size: int) -> bool:
    """Whether these starts and lengths leave no gap up to `size`."""
    end = 0
    for start, length in sorted(spans):
        if start > end:
            return False
        end = max(end, start + length)
    return end >= size


class SleepingTensors:
    """The attached tensors, and DDP's buckets."""

    def __init__(self, state: AttachedState) -> None:
        tensors = [(local(each), _refills(entry)) for entry, _, each in state.capture(loaders=False).items()]
        for each in gc.get_objects():
            if type(each) is torch.cuda.CUDAGraph:
                raise CannotSleepError("the script has a CUDA graph, so its tensors cannot be freed while it sleeps")
            if issubclass(type(each), DistributedDataParallel) and hasattr(each, "reducer"):
                tensors += [(bucket, True) for bucket in torch_private.bucket_buffers(each)]
        storages: dict[int, UntypedStorage] = {}
        spans = defaultdict(list)
        for tensor, is_refilled in tensors:
            if _can_be_freed(tensor):
                storage = tensor.untyped_storage()
                storages[storage.data_ptr()] = storage
                if is_refilled and _is_dense(tensor):
                    spans[storage.data_ptr()].append((int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes))
        found = (_Memory(each, each.nbytes(), covers(spans[at], each.nbytes())) for at, each in storages.items())
        self._memory = [each for each in found if each.is_refilled or each.storage.device.type != "cpu"]
        self._on_host: dict[int, UntypedStorage] = {}

    def release(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        for index, (storage, _, is_refilled) in enumerate(self._memory):
            if not is_refilled:
                self._on_host[index] = storage.cpu()
            storage.resize_(0)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        with ignoring(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)

    def allocate(self) -> None:
        for index, (storage, size, is_refilled) in enumerate(self._memory):
            storage.resize_(size)
            if is_refilled:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            else:
                storage.copy_(self._on_host.pop(index))


def _refills(entry: StateHandler) -> bool:
    """A `load_state_dict` of the user's may pass over a tensor that never changes."""
    is_known = isinstance(entry, ModuleHandler | OptimizerHandler | ShardsHandler | TensorHandler)
    return is_known and (isinstance(entry, ModuleHandler) or not entry.runs_users_code)


def _can_be_freed(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    storage = tensor.untyped_storage()
    is_others_too = tensor.is_cpu and (storage.is_shared() or (torch.cuda.is_initialized() and tensor.is_pinned()))
    return storage.nbytes() >= _SMALLEST and storage.resizable() and not is_others_too


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
