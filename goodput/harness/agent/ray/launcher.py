"""Start the workers that the raylet's stubs ask for, as forks where that is safe."""

import asyncio
import json
import os
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence

from goodput.config.program import Program
from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.process import helper_command
from goodput.harness.process.fork_server.manager import ForkServerManager, ForkServers
from goodput.harness.process.fork_server.plan import PER_WORKER
from goodput.harness.process.processes import HelperGoneError, Processes, spawn_request
from goodput.harness.protocol.actors import WorkerWanted
from goodput.harness.protocol.imports import EnvironmentChanges, ImportRecord
from goodput.harness.protocol.worker import SPEC_VARIABLE
from goodput.utils.aio import create_task
from goodput.utils.connections import own_process_at
from goodput.utils.log import ignoring

# Ray sets these for each actor, or each job, after the worker has started.
_PER_ACTOR = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "RAY_ADDRESS", "RAY_JOB_ID")
_LONGEST_REQUEST = 16 << 20
_PROGRAM = Program("ray-worker", is_module=True, args=[])


class ActorLauncher:
    """Serves the stubs. One fork server has all that any of the node's actors has imported."""

    def __init__(
        self,
        environment: Mapping[str, str],
        make_handle: Callable[[Program], Awaitable[WorkerHandle]],
        timeout: float,
        warn: Callable[[str], None],
    ) -> None:
        self.address = f"goodput-ray-{secrets.token_hex(16)}"
        self.processes = Processes()
        self.is_cold = False
        self._servers = ForkServers(self.processes, _PROGRAM, dict.fromkeys(PER_WORKER, "") | dict(environment))
        self.fork_servers = ForkServerManager(self._servers, _PROGRAM, 1, _PER_ACTOR, timeout, warn, lambda _: None)
        self._make_handle = make_handle
        self._unlearnt: dict[WorkerHandle, list[ImportRecord]] = {}
        self._positions: dict[WorkerHandle, ImportRecord] = {}
        """The environment and the path in force at the end of what has been read of each one's imports."""
        self._first_runtime_env: EnvironmentChanges | None = None
        self._forking = asyncio.Lock()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0{self.address}")
        self._serving = create_task(asyncio.start_unix_server(self._serve, sock=listener, limit=_LONGEST_REQUEST))

    def learn(self, worker: WorkerHandle) -> None:
        """Only from a worker that has stayed in its interpreter, which it shows by a record that it is ready."""
        if worker not in self._unlearnt:
            return
        lines = self._unlearnt[worker]
        lines += worker.read_imports()
        if worker not in self._positions:
            if not any(line.ready for line in lines):
                return
            self._positions[worker] = ImportRecord(environment={}, path=[])
        position = self._positions[worker]
        self._unlearnt[worker] = []
        self.fork_servers.learn(0, lines and [position, *lines])
        for line in lines:
            environment = position.environment if line.environment is None else line.environment
            position = ImportRecord(environment=environment, path=line.path or position.path)
            if line.ready and environment is not None:
                if self._first_runtime_env is None:
                    self._first_runtime_env = environment
                self.fork_servers.vary(name for name, _ in self._first_runtime_env.items() ^ environment.items())
        self._positions[worker] = position

    async def sweep(self, spared: Sequence[int]) -> list[int]:
        async with self._forking:
            return await self._servers.sweep(spared)

    async def close(self) -> None:
        (await self._serving).close()
        await self.processes.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The stub and its worker end together."""
        with ignoring(OSError, ValueError):
            if own_process_at(writer.get_extra_info("socket")):
                wanted = WorkerWanted(**json.loads(await reader.readline()))
                target, *arguments = wanted.arguments
                worker = await self._make_handle(Program(target, False, list(map(os.fsencode, arguments))))
                await self._start(worker, wanted.environment, writer.close)
                await reader.read()
                if worker.alive and worker.pid:
                    self.processes.kill(worker.pid)
        writer.close()

    async def _start(self, worker: WorkerHandle, environment: dict[str, str], on_exit: Callable[[], None]) -> None:
        def exited(code: int) -> None:
            worker.exited(code)
            self._unlearnt.pop(worker, None)
            self._positions.pop(worker, None)
            on_exit()

        self._unlearnt[worker] = []
        request = spawn_request(
            helper_command("worker", "ray"), environment | {SPEC_VARIABLE: str(worker.folder)}, [1, 2]
        )
        fds = [worker.stdout.workers_end, worker.stderr.workers_end]
        try:
            async with self._forking:
                (server,) = await self.fork_servers.assign([{}], cold=self.is_cold)
                worker.started(await self.processes.spawn(request, fds, exited, server))
        except HelperGoneError:
            exited(-signal.SIGKILL)
        finally:
            for fd in fds:
                os.close(fd)
