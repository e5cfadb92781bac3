"""A node's worker processes, which may outlast the attempt that started them."""

import asyncio
import functools
import signal
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import psutil

from goodput.harness.agent.usage import leftovers
from goodput.harness.agent.workers.handle import WorkerAssignment, WorkerHandle
from goodput.harness.agent.workers.launchers import WorkerLauncher
from goodput.harness.protocol.status_page import Interruption
from goodput.utils.aio import Condition, create_task, now, to_daemon_thread
from goodput.utils.console import warn
from goodput.utils.log import ignoring

_POLL = 0.05
_TIME_TO_EXIT = 2.0  # for `atexit` and SIGTERM handlers, unless --shutdown-timeout is given


class WorkerPool:
    """Owns the processes, by rank. An attempt borrows them: a parked one if the rank has that, and else a new one.

    A standby belongs to no attempt until it is called. From then on it is its rank's parked worker.
    """

    def __init__(self, node: str, launcher: WorkerLauncher, shutdown_timeout: float | None) -> None:
        self.changes = Condition()
        """Whoever hears from a worker notifies it."""
        self.unkillable: list[int] = []
        """What the last `end` has left stuck in the kernel."""
        self.standbys: list[WorkerHandle] = []
        self._dropping: set[asyncio.Task[None]] = set()
        self._node = node
        self._launcher = launcher
        self._grace = shutdown_timeout or _TIME_TO_EXIT
        self._workers: dict[int, WorkerHandle] = {}
        self._ending = asyncio.Lock()

    @property
    def parked(self) -> list[WorkerHandle]:
        return [worker for worker in self._workers.values() if worker.is_parked]

    def has(self, rank: int) -> bool:
        return rank in self._workers

    def lend(self, rank: int, folder: Path, duty: WorkerAssignment) -> WorkerHandle:
        """`folder` is for a new one, whose process the borrower starts."""
        if worker := self._workers.get(rank):
            worker.reassign(duty)
        else:
            worker = self._workers[rank] = WorkerHandle(rank, folder, duty)
        return worker

    def starting(self) -> AbstractAsyncContextManager[Any]:
        """While standbys are started. A sweep would kill one whose pid is not yet known."""
        return self._ending

    def add_standby(self, rank: int, folder: Path, duty: WorkerAssignment) -> WorkerHandle:
        self.standbys.append(WorkerHandle(rank, folder, duty))
        return self.standbys[-1]

    def call(self, standby: WorkerHandle) -> None:
        self.standbys.remove(standby)
        self._workers[standby.rank] = standby
        standby.page.fields.is_called = True
        self._launcher.signal(standby, signal.SIGCONT)

    def drop(self, standbys: Collection[WorkerHandle]) -> None:
        """Kill them now, and what they have started in the background."""
        for standby in standbys:
            self._launcher.signal(standby, signal.SIGCONT)  # so that the cleaners of its shared memory can run
            self._launcher.kill(standby)
            self.standbys.remove(standby)
        self._dropping.add(task := create_task(self._clear_away(list(standbys))))
        task.add_done_callback(self._dropping.discard)

    async def until_dropped(self) -> None:
        if self._dropping:
            await asyncio.wait(self._dropping)

    async def _clear_away(self, standbys: list[WorkerHandle]) -> None:
        async with self._ending:  # one may have been dropped while it was being started
            for standby in standbys:
                self._launcher.kill(standby)
        await self.changes.until(lambda: not any(each.alive for each in standbys), _TIME_TO_EXIT)
        for processes in (await to_daemon_thread(functools.partial(leftovers, standbys))).values():
            for process in processes:
                with ignoring(psutil.Error):
                    process.kill()
        for standby in standbys:
            standby.close()

    async def until(self, is_settled: Callable[[WorkerHandle], bool], timeout: float) -> bool:
        """Wait until each worker has exited or is settled."""
        workers = self._workers.values()
        return await self.changes.until(lambda: all(is_settled(each) for each in workers if each.alive), timeout)

    async def park(self, timeout: float) -> None:
        """Returns when each has parked, or cannot. Most do as soon as their collectives fail.

        One that sleeps is woken with an exception. One that computes gets half the time to reach a collective first.
        """
        began = now()
        for worker in filter(_may_yet_park, self._workers.values()):
            worker.interrupt(Interruption.AT_NEXT_COLLECTIVE)
        while not await self.until(lambda worker: not _may_yet_park(worker), _POLL) and now() < began + timeout:
            for worker in filter(_may_yet_park, self._workers.values()):
                if worker.os_status == psutil.STATUS_SLEEPING or now() > began + timeout / 2:
                    worker.interrupt(Interruption.AT_ONCE)

    async def keep_only(self, is_wanted: Callable[[WorkerHandle], bool]) -> None:
        """End all but the parked workers that are wanted. More of those may die meanwhile."""
        while len(kept := list(filter(is_wanted, self.parked))) < len(self._workers):
            await self.end(but=kept)

    async def end(self, but: Collection[WorkerHandle], last_look: Callable[[], None] = lambda: None) -> None:
        """Also ends all that they have started. `last_look` may still read their pages and pipes."""
        async with self._ending:  # the agent may be closed in the middle of a stop
            ending = [worker for worker in self._workers.values() if worker not in but]
            leaving = [worker for worker in ending if worker.is_exiting or worker.has_own_way_to_stop]
            for worker in leaving:
                worker.dismiss()
            for worker in ending:
                if worker not in leaving:
                    self._launcher.kill(worker)
                elif not worker.is_exiting:
                    self._launcher.signal(worker, signal.SIGTERM)
            await self.until(lambda worker: worker not in leaving, self._grace)
            self.unkillable = await self._launcher.sweep([each.pid for each in (*but, *self.standbys) if each.pid])
            if stuck := self.unkillable:
                warn(f"processes {stuck} on {self._node} do not die of SIGKILL; they are stuck in the kernel")
            else:
                await self.until(lambda worker: worker in but, _TIME_TO_EXIT)
            last_look()
            for worker in ending:
                self._workers.pop(worker.rank).close()


def _may_yet_park(worker: WorkerHandle) -> bool:
    is_able = worker.alive and worker.page.fields.recoverable and not worker.is_parked
    return is_able and worker.os_status != psutil.STATUS_STOPPED
