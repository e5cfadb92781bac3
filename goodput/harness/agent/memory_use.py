"""How much memory a node's ranks use, for comparing two versions of their code."""

from collections.abc import Mapping, Sequence

import psutil

from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.monitors.gpu.readings import GpuReading
from goodput.utils.aio import to_daemon_thread
from goodput.utils.log import ignoring


async def most_memory(workers: Sequence[WorkerHandle], gpus: Mapping[int, GpuReading]) -> int | None:
    """In bytes, of the rank that uses most. On the host, what is shared is left out, and so are the snapshots."""
    if on_gpus := [each.memory_used for each in gpus.values() if each.memory_used]:
        return max(on_gpus)
    pids = [pid for worker in workers if (pid := worker.trainer_pid)]
    return await to_daemon_thread(lambda: max(map(_private_bytes, pids), default=0) or None)


def _private_bytes(pid: int) -> int:
    with ignoring(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - memory.shared)
    return 0
