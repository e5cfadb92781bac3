"""A job of several nodes, all on this machine: each is an agent with a memory of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from goodput.checkpoint.snapshot.memory_tier import SHARED_MEMORY
from goodput.drill.faults import Target, find_workers, signal_tree
from goodput.harness.agent.ray.daemons import remove_ray_folder
from goodput.harness.process.descendants import die_with_parent
from goodput.store.epochs import Epochs
from goodput.store.run_dir import RunDir
from goodput.utils.log import ignoring


class LocalCluster:
    """Agents on this machine named n1, n2 and so on. The first `nodes` of them work, and any others are spares."""

    def __init__(
        self,
        run_dir: RunDir,
        nodes: int,
        flags: Sequence[str],
        script: Sequence[str],
        environment: Mapping[str, str],
        *,
        rdzv_conf: str = "",
        logs: Path | None = None,
    ) -> None:
        """The agents' output goes to a file for each in `logs`, or else to ours."""
        self.run_dir = run_dir
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        where = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
        self.memory = Path(tempfile.mkdtemp(prefix="goodput-local-", dir=where))
        self._nodes = nodes
        self._flags = flags
        self._script = script
        self._rdzv_conf = rdzv_conf
        self._logs = logs
        self._environment = {name: value for name, value in environment.items() if not name.startswith("SLURM")}
        self._environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PET_STANDALONE": "0"}
        self._port = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for name in list(self.agents):
            self.power_off(name)
        shutil.rmtree(self.memory, ignore_errors=True)

    def launch(self, spares: int, leader: str = "n1", own: Callable[[int], Mapping[str, str]] = lambda _: {}) -> None:
        """`own` gives the variables of each group_rank."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        for group_rank in range(self._nodes + spares):
            self.start(f"n{group_rank + 1}", group_rank, own(group_rank), leads=leader == f"n{group_rank + 1}")

    def start(
        self, name: str, group_rank: int, variables: Mapping[str, str] | None = None, *, leads: bool = False
    ) -> None:
        conf = filter(None, [self._rdzv_conf, f"seat={group_rank},is_host={leads},last_call_timeout=600"])
        ours = {
            "nnodes": self._nodes,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"127.0.0.1:{self._port}",
            "rdzv-conf": ",".join(conf),
            "local-addr": "127.0.0.1",
            "node-name": name,
            "run-dir": self.run_dir.path,
            "snapshot-dir": self.memory / name,
        }
        words = [*self._flags, *(f"--{flag}={value}" for flag, value in ours.items()), *self._script]
        with (self._logs / f"{name}.log").open("ab") if self._logs else open(os.dup(2), "wb") as output:  # noqa: PTH123
            self.agents[name] = subprocess.Popen(
                [sys.executable, "-m", "goodput", "run", *words],
                env=self._environment | dict(variables or {}),
                stdout=output,
                stderr=output,
                preexec_fn=die_with_parent,  # noqa: PLW1509
            )

    @property
    def is_running(self) -> bool:
        return any(agent.poll() is None for agent in self.agents.values())

    @property
    def leader(self) -> str:
        epoch = Epochs(self.run_dir).newest()
        assert epoch is not None
        return epoch.lease.node

    def workers(self, role: str | None = None) -> list[Target]:
        return find_workers(self.memory, role)

    def until(self, condition: Callable[[], object], timeout: float = float("inf"), poll: float = 0.02) -> bool:
        """Whether the condition came true before the job ended, and in time."""
        deadline = time.monotonic() + timeout
        while self.is_running and time.monotonic() < deadline:
            if condition():
                return True
            time.sleep(poll)
        return bool(condition())

    def wait(self) -> int:
        """The job's exit code."""
        return max((agent.wait() for agent in self.agents.values()), default=0)

    def power_off(self, name: str) -> None:
        """Its agent, its workers and its memory all go."""
        agent = self.agents.pop(name)
        processes = signal_tree(agent.pid, signal.SIGKILL) if agent.poll() is None else []
        agent.wait()
        self._until_dead(processes)
        for link in self.memory.glob(f"{name}/goodput-*/ray"):
            remove_ray_folder(link)
        shutil.rmtree(self.memory / name, ignore_errors=True)

    def signal(self, name: str, number: int) -> None:
        self.agents[name].send_signal(number)

    @staticmethod
    def _until_dead(processes: Sequence[psutil.Process]) -> None:
        """Not until they are gone: in a container, init may never reap them."""
        deadline = time.monotonic() + 5
        for process in processes:
            with ignoring(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.002)
