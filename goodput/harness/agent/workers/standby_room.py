"""Whether a node has the memory for standbys, without taking any that the live job may need. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from goodput.monitors.gpu.readings import GpuReading
from goodput.utils.values import format_size

GPU_OVERHEAD = 2 << 30
"""What a standby has of a GPU beside its tensors: a context, and under warm restarts NCCL's buffers."""
_GPU_RESERVE = 1 << 30
_LEAST_RESERVE = 1 << 30
_RESERVED_SHARE = 0.1  # of what the workers use


class Memory(NamedTuple):
    """A node's, at one moment."""

    free: int
    workers: Sequence[int]
    """The private bytes of each live worker."""
    gpus: Sequence[GpuReading]
    """Those that the standbys would use."""


def gpu_room(gpu: GpuReading) -> int | None:
    """For the tensors of one more standby."""
    return None if (free := _free(gpu)) is None else free - GPU_OVERHEAD - _GPU_RESERVE


def shortage(memory: Memory) -> str | None:
    """Why the standbys that there are must go, if so."""
    return _lack(memory, 0, 0)


def no_room_to_set_up(memory: Memory, count: int, size: int) -> str | None:
    """For `count` more, of which each is expected to take `size` bytes of the host's memory."""
    return _lack(memory, count * size, GPU_OVERHEAD + 1)


def no_room_to_rehearse(memory: Memory) -> str | None:
    """A step takes as much of a GPU in a standby as in the worker beside it."""
    for gpu in memory.gpus if memory.workers else ():
        if (free := _free(gpu)) is not None and free - _GPU_RESERVE < (gpu.memory_used or 0):
            return f"GPU {gpu.index} has {format_size(free)} free, which is too little for a second process's step"
    return shortage(memory)


def _lack(memory: Memory, on_host: int, on_each_gpu: int) -> str | None:
    needed = on_host + max(_LEAST_RESERVE, int(_RESERVED_SHARE * sum(memory.workers)))
    if memory.free < needed:
        return f"{format_size(max(memory.free, 0))} of memory is free, and {format_size(needed)} is needed"
    needed = on_each_gpu + _GPU_RESERVE
    for gpu in memory.gpus:
        if (free := _free(gpu)) is not None and free < needed:
            return f"GPU {gpu.index} has {format_size(free)} free, and {format_size(needed)} is needed"
    return None


def _free(gpu: GpuReading) -> int | None:
    return None if gpu.memory_total is None or gpu.memory_used is None else gpu.memory_total - gpu.memory_used
