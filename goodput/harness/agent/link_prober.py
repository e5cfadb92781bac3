"""This node's part in a check of the links. The probes run in a child, since the agent must never touch CUDA."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Mapping

import msgspec
from torch.distributed import TCPStore

from goodput.harness.control.network import Interface
from goodput.harness.process.descendants import die_with_parent
from goodput.harness.protocol import commands
from goodput.monitors.checks import link_probe
from goodput.monitors.checks.links import ProbeResult
from goodput.utils.aio import to_daemon_thread


class LinkProber:
    """Carries out each `LinkCommand`. It has a child and a store from `OpenProber` until `close`."""

    def __init__(self, interface: Interface, environment: Mapping[str, str], line: socket.socket | None = None) -> None:
        """`line` is from `fork_child`. Without it, the child is a new interpreter."""
        self._interface = interface
        self._environment = environment
        self._forked = line
        self._child: asyncio.subprocess.Process | None = None
        self._stream: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._store: TCPStore | None = None
        self._lock = asyncio.Lock()  # a probe that the leader has given up may still be running

    async def handle(self, command: commands.LinkCommand) -> commands.Prober | ProbeResult | None:
        match command:
            case commands.OpenProber():
                self.close()
                async with self._lock:
                    return await self._open()
            case commands.ProbeLink(probe):
                async with self._lock:
                    return msgspec.json.decode(await self._ask(msgspec.json.encode(probe) + b"\n"), type=ProbeResult)
        self.close()
        return None

    def close(self) -> None:
        """Workers need the GPUs."""
        if self._stream:
            self._stream[1].close()
        if self._child and self._child.returncode is None:
            self._child.kill()
        self._stream = None
        self._child = None
        self._store = None

    async def _open(self) -> commands.Prober:
        line = self._forked or await self._start_child()
        self._forked = None
        self._stream = await asyncio.open_unix_connection(sock=line)
        try:
            store = self._store = await to_daemon_thread(self._interface.host_store)
        except RuntimeError as error:  # as c10d's errors are
            raise ConnectionError(f"cannot host a store: {error}") from error
        return commands.Prober((self._interface.advertised, store.port), int(await self._ask(b"")))

    async def _start_child(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        return ours

    async def _ask(self, request: bytes) -> bytes:
        if self._stream:
            reader, writer = self._stream
            writer.write(request)
            if answer := await reader.readline():
                return answer
        raise ConnectionError("the process that runs the probes has ended")


def fork_child() -> socket.socket:
    """For a process that has imported torch and has yet to start a thread, which saves a second import."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            ours.close()
            die_with_parent()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            for stream in (1, 2):  # c10d is loud about each connection that fails
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            link_probe.serve(theirs, die_with_parent)
        finally:
            os._exit(0)
    theirs.close()
    return ours


if __name__ == "__main__":
    link_probe.serve(socket.socket(fileno=os.dup(0)), die_with_parent)
    os._exit(0)  # torch takes longer to shut down than the probes did
