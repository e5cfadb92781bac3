"""Start Ray on this node, and ask it what has become of an actor."""

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from goodput.errors import GoodputError
from goodput.harness.process import helper_command
from goodput.harness.process.processes import Processes, spawn_request
from goodput.harness.protocol.actors import NODE_FD, Death, Fate
from goodput.harness.protocol.commands import Address
from goodput.utils.log import ignoring
from goodput.utils.sealing import derive

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Workers that are started ahead have no runtime environment, and a fork is as quick.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A worker that is killed as it starts counts against this for a minute.
    "RAY_worker_maximum_startup_concurrency": "256",
    # A busy node, or a slow file system, outlasts Ray's own limits. --startup-timeout is the one that counts.
    "RAY_raylet_start_wait_time_s": "3600",
    "RAY_worker_register_timeout_seconds": "3600",
}
_TAIL = 2000


def ray_environment(inherited: Mapping[str, str], job_key: bytes, folder: Path, *, on_loopback: bool) -> dict[str, str]:
    """For every process of the job."""
    ours = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": derive(job_key, "ray").hex(), "RAY_TMPDIR": str(folder)}
    if on_loopback:  # despite its name, this is what keeps Ray on loopback
        ours["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return _DEFAULTS | {name: value for name, value in inherited.items() if name != "RAY_ADDRESS"} | ours


def make_ray_folder(link: Path) -> Path:
    """Its path must be short, for Ray's sockets. `link` leads the next launch to one that a killed agent has left."""
    remove_ray_folder(link)
    link.symlink_to(folder := tempfile.mkdtemp(prefix="goodput-ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    return Path(folder)


def remove_ray_folder(link: Path) -> None:
    with ignoring(FileNotFoundError):
        shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()


class RayDaemons:
    """This node's share of one cluster. They are the session of a helper process, which ends if any of them does."""

    def __init__(self, head: Address, folder: Path, on_failure: Callable[[str], None]) -> None:
        self.head = head
        self.pid: int | None = None
        self.is_running = True
        self._folder = folder
        self._on_failure = on_failure
        self._line, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.setblocking(False)
        self._asking = asyncio.Lock()

    async def start(self, processes: Processes, own_ip: str, flags: list[str], environment: Mapping[str, str]) -> None:
        """Returns when the node has joined. `flags` say whether it is the head."""
        with self._theirs, (self._folder / "start.log").open("wb") as log:
            request = spawn_request(helper_command("ray", own_ip, *flags), environment, [1, 2, NODE_FD])
            self.pid = await processes.spawn(request, [log.fileno(), log.fileno(), self._theirs.fileno()], self._ended)
        async with self._asking:
            if not await asyncio.get_running_loop().sock_recv(self._line, 1):
                raise GoodputError(f"`ray start` has failed:\n{_tail(self._folder / 'start.log').strip()}")

    async def fate(self, death: Death) -> Fate:
        loop = asyncio.get_running_loop()
        async with self._asking:
            with ignoring(OSError, msgspec.DecodeError):
                await loop.sock_sendall(self._line, msgspec.json.encode(death))
                return msgspec.json.decode(await loop.sock_recv(self._line, 64), type=Fate)
        return Fate.LOST

    def stderr_of(self, pid: int) -> str:
        """Ray gives each worker a file of its own."""
        return "".join(map(_tail, self._folder.glob(f"ray/session_latest/logs/worker-*-{pid}.err")))

    def forget(self) -> None:
        """They are about to be killed."""
        self.is_running = False
        with ignoring(OSError):
            self._line.shutdown(socket.SHUT_RDWR)

    def _ended(self, code: int) -> None:
        if self.is_running:
            self.is_running = False
            self._on_failure(_tail(self._folder / "start.log").strip().rpartition("\n")[2] or f"exit code {code}")


def _tail(path: Path) -> str:
    with ignoring(OSError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL, 0))
        return file.read().decode(errors="replace")
    return ""
