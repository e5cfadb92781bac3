"""This node's GPUs, as the job sees them: those that it may use, joined to its ranks.

A restart waits for killed workers to let go of their GPUs. The driver can take half a minute to free a process with
much pinned memory, even after the process has gone. A worker that started meanwhile would run out of memory.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping

import psutil
from msgspec.structs import replace

from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.protocol.reports import GpuFailed, GpuWarned, Report, WorkerEventReport
from goodput.harness.protocol.worker import Warned
from goodput.monitors.gpu.faults import GpuFault, throttling
from goodput.monitors.gpu.readings import GpuReading, gpu_of_rank, visible_gpus
from goodput.monitors.gpu.watch import GpuWatch
from goodput.monitors.signatures import Signatures
from goodput.utils.aio import now
from goodput.utils.log import ignoring

_RELEASE_TIMEOUT = 40.0  # since any GPU last freed memory
_POLL = 0.05
_NOISE = 256 << 20  # less than any CUDA context

MemoryUsed = Mapping[str, int]
"""Bytes, by the UUID of the GPU."""


def still_held(idle: MemoryUsed, at_kill: MemoryUsed, current: MemoryUsed) -> set[str]:
    """The GPUs that are neither back to where they were before the workers, nor have freed any memory since the kill.

    A process's memory is freed all at once, and the rest may be another program's.
    """
    return {
        uuid
        for uuid, used in at_kill.items()
        if current.get(uuid, 0) > max(idle.get(uuid, used) + _NOISE, used - _NOISE)
    }


async def wait_for_release(idle: MemoryUsed, before: MemoryUsed, read: Callable[[], MemoryUsed | None]) -> set[str]:
    """Returns the GPUs that are still held when the waiting is given up.

    `before` is the last reading before the kill, which may be from before the workers took their memory. `read` gives
    None until there is one from after it.
    """
    at_kill = dict(before)
    held = set(before)
    deadline = now() + _RELEASE_TIMEOUT
    while now() < deadline:
        if (current := read()) is not None:
            at_kill = {uuid: max(used, current.get(uuid, 0)) for uuid, used in at_kill.items()}
            if not (left := still_held(idle, at_kill, current)):
                return left
            if left < held:
                held = left
                deadline = now() + _RELEASE_TIMEOUT
        await asyncio.sleep(_POLL)
    return held


class NodeGpus:
    """Reports the faults of the GPUs that the job may use, with the ranks that they belong to."""

    def __init__(
        self,
        node: str,
        environment: Mapping[str, str],
        signatures: Signatures,
        workers: Callable[[], list[WorkerHandle]],
        report: Callable[[Report], None],
    ) -> None:
        self._node = node
        self._workers = workers
        self._report = report
        self._mask = environment.get("CUDA_VISIBLE_DEVICES")
        self._pci_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        self._loop = asyncio.get_running_loop()
        self._watch = GpuWatch(
            lambda fault: self._soon(lambda: self._failed(fault)),
            on_problem=lambda text: self._soon(lambda: self._warn(text)),
            signatures=signatures,
        )
        self._watch.start()
        self.count = 0
        self._idle_memory: dict[str, int] = {}
        self._memory_at_kill: dict[str, int] = {}
        self._killed_at = 0.0

    def readings(self) -> list[GpuReading]:
        """Any thread may ask."""
        ranks = {uuid: rank for rank, uuid in reversed(self._gpu_of_rank().items())}
        ours = (each for each in self._watch.readings() if self._is_ours(each.uuid))
        return [replace(each, rank=ranks.get(each.uuid)) for each in ours]

    def has_found_more(self) -> bool:
        before = self.count
        self.count = sum(self._is_ours(device.uuid) for device in self._watch.devices())
        self._idle_memory = self._memory_used() | self._idle_memory  # the first reading may come after a start
        return self.count != before

    def by_rank(self) -> dict[int, GpuReading]:
        readings = {each.uuid: each for each in self._watch.readings()}
        return {rank: readings[uuid] for rank, uuid in self._gpu_of_rank().items() if uuid in readings}

    def workers_are_ending(self) -> None:
        ours = self._gpu_of_rank().values()
        self._memory_at_kill = {uuid: used for uuid, used in self._memory_used().items() if uuid in ours}
        self._killed_at = time.monotonic()
        self._watch.refresh()

    async def wait_until_free(
        self, unkillable: list[int], kept: Collection[str | None] = (), standbys: MemoryUsed | None = None
    ) -> None:
        """Call before workers start. A GPU that a process keeps although it was killed is a fault of the node.

        The workers on the `kept` GPUs go on, and `standbys` stays in use.
        """

        def read() -> dict[str, int] | None:
            self._watch.refresh()
            return self._memory_used() if self._watch.has_read_since(self._killed_at) else None

        at_kill = {uuid: used for uuid, used in self._memory_at_kill.items() if uuid not in kept}
        self._memory_at_kill = {}
        idle = {uuid: used + (standbys or {}).get(uuid, 0) for uuid, used in self._idle_memory.items()}
        held = await wait_for_release(idle, at_kill, read) if at_kill else set()
        if held and (alive := [pid for pid in unkillable if psutil.pid_exists(pid)]):
            evidence = f"processes {alive} do not die of SIGKILL, and keep the memory of {', '.join(sorted(held))}"
            self._report(GpuFailed("unkillable_process", [], [evidence]))
        self._idle_memory |= {uuid: used for uuid, used in self._memory_used().items() if uuid not in kept}

    def throttling(self, rank: int) -> str | None:
        uuid = self._gpu_of_rank().get(rank)
        return next((throttling(each) for each in self._watch.readings() if each.uuid == uuid), None)

    def repeat_faults(self) -> None:
        """For a leader that has not heard of them."""
        for fault in self._watch.faults():
            self._failed(fault)

    def close(self) -> None:
        self._watch.close()

    def _memory_used(self) -> dict[str, int]:
        return {each.uuid: each.memory_used for each in self._watch.readings() if each.memory_used is not None}

    def _failed(self, fault: GpuFault) -> None:
        if not self._is_ours(fault.uuid):
            return
        if fault.remedy == "replace_node":
            ranks = [rank for rank, uuid in self._gpu_of_rank().items() if uuid == fault.uuid]
            self._report(GpuFailed(fault.cause, ranks, list(fault.evidence)))
        else:
            self._warn(fault.evidence[0])
            if fault.cause.startswith("gpu_"):  # the others are the program's doing
                self._report(GpuWarned())

    def _is_ours(self, uuid: str) -> bool:
        """On a shared machine, the others are other jobs'."""
        if self._mask is None or uuid in self._gpu_of_rank().values():
            return True
        return uuid in visible_gpus(self._mask, self._watch.devices(), pci_order=self._pci_order)

    def _gpu_of_rank(self) -> dict[int, str | None]:
        """Map each rank to the UUID that its worker has reported.

        Before that report, or for a MIG slice, local rank i is taken to use visible device i.
        """
        devices = self._watch.devices()
        known = {device.uuid for device in devices}
        return {
            worker.rank: worker.gpu
            if worker.gpu in known
            else gpu_of_rank(self._mask, local_rank, devices, pci_order=self._pci_order)
            for local_rank, worker in enumerate(self._workers())
        }

    def _warn(self, text: str) -> None:
        self._report(WorkerEventReport(-1, -1, Warned(f"on {self._node}, {text}")))

    def _soon(self, call: Callable[[], None]) -> None:
        with ignoring(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call)
