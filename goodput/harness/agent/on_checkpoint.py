"""Run the command of `--on-checkpoint` on this node."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path

from goodput.config.settings import variable_of
from goodput.errors import GoodputError
from goodput.harness.control.context import RunContext
from goodput.harness.control.retries import STALL_TIMEOUT
from goodput.harness.process.processes import HelperGoneError, Processes, spawn_request
from goodput.harness.protocol.commands import RunOnCheckpoint
from goodput.ledger.log_names import on_checkpoint_log
from goodput.store.outbox import outbox
from goodput.utils.aio import to_daemon_thread
from goodput.utils.log import ignoring

_FIRST_TO_BE_KILLED = "1000"


class CheckpointCommand:
    """Runs one at a time, below a supervisor of its own: a restart of the workers must not end it."""

    def __init__(self, run: RunContext, environment: Mapping[str, str]) -> None:
        self._run = run
        # A job that the command starts would otherwise run it too.
        self._environment = {name: value for name, value in environment.items() if name != variable_of("on_checkpoint")}
        self._processes: Processes | None = None
        self._ending: asyncio.Future[int | None] | None = None
        self._is_beside_workers = False
        self._turn = asyncio.Lock()

    async def run(self, request: RunOnCheckpoint) -> int | None:
        """Its exit code, or None if it was ended. All that it has started ends with it."""
        self.cancel()
        ending: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._ending = ending
        self._is_beside_workers = request.is_beside_workers
        async with self._turn:
            self._processes = processes = self._processes or Processes()
            try:
                await self._start(request, processes, ending)
                return await ending
            except HelperGoneError:
                return None
            finally:
                await processes.sweep([])

    def give_way(self) -> None:
        """Workers are about to start here."""
        if not self._is_beside_workers:
            self.cancel()

    def cancel(self) -> None:
        if self._ending and not self._ending.done():
            self._ending.set_result(None)

    async def close(self) -> None:
        self.cancel()
        async with self._turn:
            if self._processes:
                await self._processes.close()

    async def _start(self, request: RunOnCheckpoint, processes: Processes, ending: asyncio.Future[int | None]) -> None:
        run = self._run
        if (text := run.job.settings.on_checkpoint) is None:
            raise GoodputError("its agent was started without --on-checkpoint")
        command = ["/bin/sh", "-c", text]
        environment = self._environment | {"GOODPUT_CHECKPOINT": request.folder, "GOODPUT_STEP": str(request.step)}
        if request.is_beside_workers:
            command = ["nice", "-n", "19", *command]
            environment["CUDA_VISIBLE_DEVICES"] = ""

        def exited(code: int) -> None:
            if not ending.done():
                ending.set_result(code)

        log = run.run_dir.local / on_checkpoint_log(request.step, run.node)
        outbox.send(run.run_dir, log)
        fd = await to_daemon_thread(lambda: _open_log(log), STALL_TIMEOUT)
        try:
            if not ending.done():
                pid = await processes.spawn(spawn_request(command, environment, [1, 2]), [fd, fd], exited)
                with ignoring(OSError):  # if memory runs out, the kernel is to spare the workers
                    Path(f"/proc/{pid}/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)
        finally:
            await to_daemon_thread(lambda: os.close(fd))


def _open_log(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
