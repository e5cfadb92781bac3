"""Who starts and ends a node's workers: the agent itself, or whoever has started the script."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Protocol

from torch.distributed.elastic.utils import macros

from goodput import torch_private
from goodput.config.job import Job
from goodput.config.program import GuestNode
from goodput.errors import GoodputError
from goodput.harness.agent.output import is_readable
from goodput.harness.agent.workers.failure_causes import UNKNOWN_EXIT
from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.agent.workers.leftovers import wait_for_leftovers
from goodput.harness.process import helper_command
from goodput.harness.process.fork_server.manager import ForkServerManager
from goodput.harness.process.processes import HelperClient, HelperGoneError, Processes, spawn_request
from goodput.harness.protocol.commands import Leftover
from goodput.harness.protocol.worker import Admitted, Exiting, Farewell, Register, listen, tell
from goodput.utils.aio import create_task, to_daemon_thread
from goodput.utils.connections import own_process_at
from goodput.utils.log import logger

_TIME_TO_REGISTER = 60.0
_TIME_FOR_THE_OTHERS = 10.0  # they may be in a collective, which fails only once this rank has really gone


class WorkerLauncher(Protocol):
    """Gives workers their processes, and takes them away."""

    async def launch(
        self, workers: Sequence[WorkerHandle], environments: Sequence[Mapping[str, str]], *, cold: bool
    ) -> bool:
        """For each worker that has no process yet. `environments` is by local rank. Returns whether they are warm."""

    def signal(self, worker: WorkerHandle, number: int) -> None:
        """The worker, with its process group."""

    def kill(self, worker: WorkerHandle) -> None:
        """The worker alone. What it has started is for `sweep`."""

    async def sweep(self, spared: Sequence[int]) -> list[int]:
        """End all other processes of the job, and return those that will not die."""

    async def leftovers(self, workers: Sequence[WorkerHandle], timeout: float) -> list[Leftover]:
        """Wait for what the finished workers have left running."""

    async def close(self) -> None: ...


class ChildLauncher:
    """Starts workers below the agent's supervisor: as forks of a fork server, or cold."""

    def __init__(self, job: Job, node: str, processes: Processes, fork_servers: ForkServerManager | None) -> None:
        self._job = job
        self._node = node
        self._processes = processes
        self._fork_servers = fork_servers

    async def launch(
        self, workers: Sequence[WorkerHandle], environments: Sequence[Mapping[str, str]], *, cold: bool
    ) -> bool:
        servers: list[HelperClient | None] = [None] * len(environments)
        if self._fork_servers:
            servers = await self._fork_servers.assign(environments, cold=cold)
        new = [(each, each.spec.local_rank) for each in workers if not each.spec.handover]
        await asyncio.gather(*(self._start(each, environments[at], servers[at]) for each, at in new))
        return any(servers)

    def signal(self, worker: WorkerHandle, number: int) -> None:
        if worker.pid is not None:
            self._processes.signal(worker.pid, number)

    def kill(self, worker: WorkerHandle) -> None:
        if worker.pid is not None:
            self._processes.kill(worker.pid)

    async def sweep(self, spared: Sequence[int]) -> list[int]:
        return await (self._fork_servers.servers if self._fork_servers else self._processes).sweep(spared)

    async def leftovers(self, workers: Sequence[WorkerHandle], timeout: float) -> list[Leftover]:
        return await wait_for_leftovers(workers, self._processes, timeout)

    async def close(self) -> None:
        await self._processes.close()

    async def _start(self, worker: WorkerHandle, environment: Mapping[str, str], server: HelperClient | None) -> None:
        job = self._job
        local_rank = worker.spec.local_rank
        command = macros.substitute(worker.command, str(local_rank))
        if job.program:
            command = helper_command("worker", *command[2:])
        fds = [worker.stdout.workers_end, worker.stderr.workers_end]
        try:
            cpus = torch_private.numa_cpus(job.config, local_rank) if job.config.numa_options else None
            request = spawn_request(command, environment, [1, 2], cpus)
            worker.started(await self._processes.spawn(request, fds, worker.exited, server))
        except HelperGoneError:
            logger.debug("the helper that was to start rank %d has died", worker.rank)
            worker.exited(-signal.SIGKILL)
        except (OSError, RuntimeError) as error:
            raise GoodputError(f"cannot start {worker.command[0]} on {self._node} ({error})") from error
        finally:
            for fd in fds:
                os.close(fd)


class Guests:
    """Workers that plain `python` or torchrun has started. They register at a Unix socket, and are only ever let go."""

    node: GuestNode

    def __init__(self, listener: socket.socket) -> None:
        """Blocks until all of this node's ranks have registered. Raises TimeoutError if one does not."""
        self._listener = listener
        self._lines: dict[int, socket.socket] = {}
        self._successors: list[socket.socket] = []
        self._is_ending = False
        self._lingering: list[asyncio.TimerHandle] = []
        listener.settimeout(_TIME_TO_REGISTER)
        while not self._lines or len(self._lines) < self.node.workers:
            line, _ = listener.accept()
            self._register(line)

    async def launch(
        self, workers: Sequence[WorkerHandle], environments: Sequence[Mapping[str, str]], *, cold: bool
    ) -> bool:
        loop = asyncio.get_running_loop()
        for worker in workers:
            line = self._lines[worker.rank]
            os.close(worker.stdout.workers_end)
            os.close(worker.stderr.workers_end)
            worker.started(own_process_at(line) or 0)
            tell(line, Admitted(str(worker.folder)))
            loop.add_reader(line, self._has_left, worker, line)
        loop.add_reader(self._listener, self._accept)
        return False

    def signal(self, worker: WorkerHandle, number: int) -> None:
        """It is not ours to signal."""

    def kill(self, worker: WorkerHandle) -> None:
        self._is_ending = True
        worker.dismiss()
        if worker.alive:
            asyncio.get_running_loop().remove_reader(self._lines[worker.rank])
            worker.exited(UNKNOWN_EXIT)

    async def sweep(self, spared: Sequence[int]) -> list[int]:
        """Those that are exiting now stay until all is saved, since torchrun or a container may end with them."""
        for timer in self._lingering:
            timer.cancel()
        return []

    async def leftovers(self, workers: Sequence[WorkerHandle], timeout: float) -> list[Leftover]:
        return []

    async def close(self) -> None:
        self._is_ending = True

    def say_farewell(self, error: GoodputError | None, *, is_saved: bool) -> None:
        self._listener.close()
        for line in self._lines.values():
            tell(line, Farewell(str(error or ""), type(error).__name__, is_saved))

    def _accept(self) -> None:
        line, _ = self._listener.accept()
        create_task(to_daemon_thread(functools.partial(self._register, line)))

    def _register(self, line: socket.socket) -> None:
        """A later launch of the same run waits for this agent's end, unless the script still runs."""
        request = listen(line) if own_process_at(line) else None
        if not isinstance(request, Register):
            line.close()
        elif request.rank is not None:
            self.node = request.node
            self._lines[request.rank] = line
        elif self._is_ending or not self._lines or any(is_readable(each.fileno(), 0) for each in self._lines.values()):
            self._successors.append(line)
        else:
            with contextlib.closing(line):
                tell(line, Farewell(f"pid {min(own_process_at(each) or 0 for each in self._lines.values())}"))

    def _has_left(self, worker: WorkerHandle, line: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(line)
        message = listen(line)
        worker.read_events()
        code = message.code if isinstance(message, Exiting) else 0 if worker.has_finished else UNKNOWN_EXIT
        self._is_ending = True
        self._lingering.append(loop.call_later(_TIME_FOR_THE_OTHERS, tell, line, Farewell()))
        worker.exited(code)
