"""The fault injector. It touches only workers that descend from the agent which lists them."""

import contextlib
import signal
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.status_page import StatusPage
from goodput.harness.protocol.worker import WorkerSpec
from goodput.utils.log import ignoring

_FOR_EVER = 1e9


@dataclass(frozen=True)
class Target:
    """A live worker."""

    node: str
    role: str | None
    replica: int | None
    """None in the job's first, or only, role."""
    attempt: int
    rank: int | None
    """None for a Ray actor, which incidents name in words."""
    process: psutil.Process
    page: StatusPage

    @property
    def steps_done(self) -> int:
        """In this attempt. A replica's heartbeats count."""
        return self.page.totals()[0]

    @property
    def ranks(self) -> list[int]:
        return [] if self.rank is None else [self.rank]

    def crash(self) -> None:
        self._signal(signal.SIGKILL)

    def raise_error(self) -> None:
        """At the end of its next `run.recoverable()` block."""
        self.page.fields.drill_raises = True

    def stop(self) -> None:
        self._signal(signal.SIGSTOP)

    def hang(self) -> None:
        """It goes to sleep at the end of its next step."""
        self.slow_down(_FOR_EVER)

    def slow_down(self, seconds_a_step: float) -> None:
        self.page.fields.delay = seconds_a_step

    def _signal(self, number: int) -> None:
        with ignoring(psutil.NoSuchProcess):
            self.process.send_signal(number)


def find_workers(memory: Path, role: str | None = None) -> list[Target]:
    """Of the agents whose --snapshot-dir is `memory` or a folder in it; by default, of the first role."""
    found: list[Target] = []
    with contextlib.suppress(FileNotFoundError):  # folders come and go
        for folder in (*memory.glob("goodput-*/workers/*"), *memory.glob("*/goodput-*/workers/*")):
            with ignoring(OSError, ValueError, msgspec.DecodeError, psutil.Error):
                found += filter(None, [_target(folder)])
    wanted = (each for each in found if (each.role == role if role else each.replica is None))
    return sorted(wanted, key=lambda each: (each.replica or 0, each.rank or 0, each.attempt))


def _target(folder: Path) -> Target | None:
    spec = msgspec.json.decode((folder / protocol.SPEC).read_bytes(), type=WorkerSpec)
    page = StatusPage.open(folder / protocol.PAGE)
    if not page.fields.pid or spec.is_standby or (spec.ray and page.fields.step < 0):
        return None
    process = psutil.Process(page.fields.pid)
    if process.status() == psutil.STATUS_ZOMBIE or all(parent.pid != spec.agent_pid for parent in process.parents()):
        return None
    role, replica = (spec.role_context.role, spec.role_context.replica) if spec.role_context else (None, None)
    rank = None if spec.ray else int(folder.name.rpartition("-")[2])
    return Target(spec.node, role, replica, spec.attempt, rank, process, page)


def signal_tree(pid: int, number: int) -> list[psutil.Process]:
    """Signal an agent that the caller started, and all below it, as a power cut or a freeze would. Returns them."""
    processes = []
    with ignoring(psutil.NoSuchProcess):
        agent = psutil.Process(pid)
        processes = [agent, *agent.children(recursive=True)]
    for each in (signal.SIGSTOP, number):  # frozen first, so that none sees another go
        for process in processes:
            with ignoring(psutil.NoSuchProcess):
                process.send_signal(each)
    return processes


def flip_a_bit(path: Path, at: int = -1) -> None:
    with path.open("r+b") as file:
        file.seek(at, 2 if at < 0 else 0)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
