"""Run Ray jobs on machines that have no route to anywhere else, and find their actors. The tests share it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from benchmarks.namespaces import ENVIRONMENT, Network
from goodput.drill.faults import signal_tree

T = TypeVar("T")
_TIMEOUT = 500


class RayCluster:
    """Its jobs run in `folder`, with the run directory `run`, and note in `out` what they do."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self.folder = folder
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        """The newest on each machine."""
        self.scratch = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Ray's sockets need a short path
        unproxied = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        self.environment = unproxied | ENVIRONMENT | {"RAY_TMPDIR": str(self.scratch), "RAY_USAGE_STATS_ENABLED": "0"}
        self._network = Network(folder)
        self._started: list[subprocess.Popen[bytes]] = []
        (folder / "out").mkdir(exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            if process.poll() is None:
                signal_tree(process.pid, signal.SIGKILL)
            process.wait()
        self._network.close()
        subprocess.run(["rm", "-rf", self.scratch], check=True)

    def start(self, machine: str, *command: object) -> subprocess.Popen[bytes]:
        with (self.folder / "output").open("ab") as log:
            words = [*self._network.boot(machine), *map(str, command)]
            process = subprocess.Popen(words, cwd=self.folder, env=self.environment, stdout=log, stderr=log)
        self.processes[machine] = process
        self._started.append(process)
        return process

    def run(self, flags: Sequence[str], command: Sequence[object], nodes: int = 1, spares: int = 0) -> None:
        """Start `goodput run --ray` on n1, n2 and so on."""
        for number in range(1, nodes + spares + 1):
            self.join(f"n{number}", flags, command, nodes if nodes + spares > 1 else None)

    def join(self, machine: str, flags: Sequence[str], command: Sequence[object], nodes: int | None) -> None:
        # Five seconds of silence, so that an agent which is starved of CPU is not taken for a lost one.
        seat = f"--rdzv-conf=seat={int(machine[1:]) - 1},keep_alive_max_attempt=10,last_call_timeout=600"
        joint = [f"--nnodes={nodes}", "--rdzv-backend=c10d", "--rdzv-endpoint=n1:29400", seat] if nodes else []
        self.start(machine, sys.executable, "-m", "goodput", "run", "--ray", "--run-dir=run", *joint, *flags, *command)

    def power_off(self, machine: str) -> None:
        self._network.cut_off(machine)
        signal_tree(self.processes.pop(machine).pid, signal.SIGKILL)

    def actors(self, name: str) -> list[psutil.Process]:
        """By the titles that Ray gives them."""
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error, IndexError):
                found += [process] * process.cmdline()[0].startswith(f"ray::{name}")
        return found

    def descendants(self) -> list[psutil.Process]:
        running = (psutil.Process(each.pid) for each in self._started if each.poll() is None)
        return [child for process in running for child in process.children(recursive=True)]

    def ask_for(self, fault: str) -> None:
        """As in `update.kill`, which the job's probe carries out."""
        (self.folder / "out" / fault).touch()

    def notes(self, event: str, after: float = 0.0) -> list[dict[str, Any]]:
        lines = [line for path in self.folder.glob("out/*.jsonl") for line in path.read_text().split("\n")[:-1]]
        found = (each for each in map(json.loads, lines) if each["event"] == event and each["time"] > after)
        return sorted(found, key=lambda each: each["time"])

    def steps(self, count: int = 1, after: float | None = None) -> dict[str, Any]:
        """Wait for that many more steps, and return the last."""
        since = after or time.time()
        return self.until(lambda: self.notes("step", since)[count - 1 :])[0]

    def until(self, condition: Callable[[], T]) -> T:
        deadline = time.monotonic() + _TIMEOUT
        while True:
            has_ended = all(each.poll() is not None for each in self.processes.values())
            if found := condition():
                return found
            if has_ended or time.monotonic() > deadline:
                raise TimeoutError(f"the job has ended or stalled:\n{self.output[-8000:]}")
            time.sleep(0.05)

    def wait(self, code: int = 0) -> None:
        codes = [each.wait(_TIMEOUT) for each in self.processes.values()]
        if set(codes) != {code}:
            raise RuntimeError(f"exit codes {codes}:\n{self.output[-8000:]}")

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")


def own_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("GOODPUT_", "RAY_"))}
