"""One worker as its agent sees it: a status page, a pipe of events, a log of imports, and its output."""

import asyncio
import contextlib
import os
import shutil
import signal
import time
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from goodput.harness.agent.output import OutputRelay
from goodput.harness.agent.workers.failure_causes import not_survived
from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.imports import ImportRecord
from goodput.harness.protocol.status_page import Interruption, StatusPage, WorkerState
from goodput.harness.protocol.worker import DUMP_REQUESTS, DumpRequest, Source, WorkerEvent, WorkerSpec
from goodput.utils.log import ignoring

_event_decoder: msgspec.json.Decoder[WorkerEvent] = msgspec.json.Decoder(WorkerEvent)
_import_decoder = msgspec.json.Decoder(ImportRecord)
_CPU_WAIT_SAMPLES = 4096  # a quarter of an hour


class WorkerAssignment(NamedTuple):
    """What a worker is to do in one attempt, and who follows it."""

    spec: WorkerSpec
    command: list[str]
    stdout: OutputRelay
    stderr: OutputRelay
    on_event: Callable[["WorkerHandle", WorkerEvent], None]
    on_exit: Callable[["WorkerHandle"], None]


class WorkerHandle:
    """One worker's control folder, and what is known of its process. With restarts in place, it has several duties."""

    def __init__(self, rank: int, folder: Path, duty: WorkerAssignment) -> None:
        self.rank = rank
        self.folder = folder
        self.has_roles = duty.spec.role_context is not None
        self.pid: int | None = None
        self.code: int | None = None
        self.gpu: str | None = None
        self.traffic = TrafficMeter()
        self.cpu_wait = CpuWaitMeter()
        self._handed_over: list[int] = []
        self._is_closed = False
        folder.mkdir(mode=0o700, parents=True)
        self.page = StatusPage.create(folder / protocol.PAGE)
        is_outside = duty.spec.is_rehearsal or duty.spec.is_standby
        self.page.fields.state = WorkerState.REHEARSING if is_outside else WorkerState.TRAINING
        self._assign(duty)
        for pipe in (protocol.EVENTS, DUMP_REQUESTS):
            os.mkfifo(folder / pipe, 0o600)
        self._dump_requests = os.open(folder / DUMP_REQUESTS, os.O_RDWR | os.O_NONBLOCK)
        self._events = _LineReader(folder / protocol.EVENTS)
        self._imports = _LineReader(folder / protocol.IMPORTS)
        asyncio.get_running_loop().add_reader(self._events.fd, self.read_events)

    def reassign(self, duty: WorkerAssignment) -> None:
        """For a parked worker, which goes on at `unpark`."""
        self.page.reset()
        self._assign(duty)

    def seat(self, rank: int, spec: WorkerSpec) -> None:
        """For a process that was started before its rank was known, and has parked until it is."""
        self.rank = rank
        self.spec = spec
        (self.folder / protocol.SPEC).write_bytes(msgspec.json.encode(spec))
        self.page.fields.state = WorkerState.TRAINING

    def unpark(self) -> None:
        self._handed_over = [self.stdout.workers_end, self.stderr.workers_end]
        self.page.fields.state = WorkerState.LEAVING

    def rehearse_on(self, source: Source) -> None:
        """For a standby that sleeps in `attach`."""
        self.spec = msgspec.structs.replace(self.spec, source=source)
        (self.folder / protocol.SPEC).write_bytes(msgspec.json.encode(self.spec))
        self.page.fields.state = WorkerState.LEAVING

    def interrupt(self, how: Interruption) -> None:
        self.page.fields.interruption = how
        with ignoring(OSError):
            os.write(self._dump_requests, b"\n")

    def _assign(self, duty: WorkerAssignment) -> None:
        self.spec, self.command, self.stdout, self.stderr, self._on_event, self._on_exit = duty
        self.has_failed = False
        self.is_exiting = False
        """It has raised an exception of its own, and is running its exit handlers."""
        self.is_attached = False
        self.has_finished = False
        """It has taken the snapshot with which its training ends."""
        self.snapshot_step = -1
        self.snapshot_duration = 0.0
        self.began = time.monotonic()
        (self.folder / protocol.SPEC).write_bytes(msgspec.json.encode(duty.spec))

    @property
    def is_parked(self) -> bool:
        return self.alive and self.page.fields.state == WorkerState.PARKED

    @property
    def os_status(self) -> str | None:
        with ignoring(psutil.Error):
            return psutil.Process(self.pid).status()
        return None

    def dismiss(self) -> None:
        """It has no next attempt. If it is parked, or parks later, it raises the exception that took it there."""
        self.page.fields.dismissed = True

    def started(self, pid: int) -> None:
        self.pid = pid

    def failed(self, *, is_exiting: bool) -> None:
        self.has_failed = True
        self.is_exiting = is_exiting

    def exited(self, code: int) -> None:
        self.code = code
        if not self._is_closed:
            self._on_exit(self)

    @property
    def alive(self) -> bool:
        return self.pid is not None and self.code is None

    @property
    def trainer_pid(self) -> int | None:
        """The process that trains, which under a wrapper script is not the one that we started."""
        with ignoring(OSError):
            if (pid := int(self.page.fields.pid)) and os.getsid(pid) == self.pid:
                return pid
        return self.pid if self.alive else None

    @property
    def has_own_way_to_stop(self) -> bool:
        """Whether it saves for itself, and has a handler for SIGTERM that it is able to run."""
        with ignoring(OSError):
            if not self.is_attached and (pid := self.trainer_pid):
                status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
                return bool(int(status["SigCgt"], 16) >> signal.SIGTERM - 1 & 1) and "stop" not in status["State"]
        return False

    @property
    def moved_at(self) -> float:
        return float(self.page.fields.moved_at) or self.began

    @property
    def step(self) -> int | None:
        step: int = self.page.fields.step
        return step if step >= 0 else None

    def recent_stderr(self, since: float) -> str:
        """What it has written to stderr since that moment and since its last step, without what it has survived."""
        return not_survived(*self.stderr.split_at(max(since, self.page.fields.stepped_at)))

    def ask(self, request: DumpRequest) -> bool:
        """Whether there is anyone to answer."""
        if self.alive and self.page.fields.debug_thread_id:
            with ignoring(OSError):  # full, because it has not answered for hours
                return bool(os.write(self._dump_requests, msgspec.json.encode(request) + b"\n"))
        return False

    def profile(self, steps: int, folder: Path, *, on_gpus: bool) -> None:
        (self.folder / protocol.PROFILE).write_bytes(os.fsencode(folder / f"rank-{self.rank}.json.gz"))
        self.page.fields.profile_on_gpus = on_gpus
        self.page.fields.profile_steps = steps

    def read_events(self) -> None:
        for line in self._events.read():
            with ignoring(msgspec.DecodeError):  # cut off by a kill
                self._handle(_event_decoder.decode(line))

    def read_imports(self) -> list[ImportRecord]:
        lines = []
        for line in self._imports.read():
            with ignoring(msgspec.DecodeError):
                lines.append(_import_decoder.decode(line))
        return lines

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._events.fd)
        for fd in (self._events.fd, self._imports.fd, self._dump_requests):
            os.close(fd)
        self.pid = None
        self._is_closed = True
        self._close_handed_over()
        # These make a cycle through the group, which would keep the page mapped until a rare full collection.
        del self._on_event, self._on_exit
        shutil.rmtree(self.folder, ignore_errors=True)

    def _close_handed_over(self) -> None:
        while self._handed_over:
            os.close(self._handed_over.pop())

    def _handle(self, event: WorkerEvent) -> None:
        match event:
            case protocol.UsesGpu(uuid):
                self.gpu = uuid
                return None
            case protocol.Restored():
                self.is_attached = event.source != "script"
            case protocol.SnapshotTaken():
                self.snapshot_step = event.shard.version.step
                self.snapshot_duration = event.duration
                self.has_finished = event.shard.version.final
            case protocol.LoopResumed():
                self.has_finished = False
            case protocol.Unparked():
                return self._close_handed_over()
            case protocol.PreloadStale() | protocol.NotRecoverable(ends_attempt=True):
                self.has_failed = True  # its exit needs no report of its own
        return self._on_event(self, event)


class _LineReader:
    def __init__(self, path: Path) -> None:
        # Open for writing too, or a pipe would read as ended whenever the worker does not have it open.
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_CREAT, 0o600)
        self._rest = b""

    def read(self) -> list[bytes]:
        """The whole lines that have come since the last call."""
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.fd, 1 << 16):
                self._rest += data
        *lines, self._rest = self._rest.split(b"\n")
        return lines


class TrafficMeter:
    """The bytes that a rank's connections have moved while it made no progress. Connections come and go."""

    def __init__(self) -> None:
        self.total = 0
        self._moved_at: float | None = None
        self._bytes: Mapping[int, int] = {}

    def add(self, bytes_by_inode: Mapping[int, int], moved_at: float) -> None:
        """The first reading after the rank has moved only sets the starting point."""
        if moved_at == self._moved_at:
            self.total += sum(max(count - self._bytes.get(inode, 0), 0) for inode, count in bytes_by_inode.items())
        self._moved_at = moved_at
        self._bytes = bytes_by_inode


class CpuWaitMeter:
    """How long a rank's main thread has been ready to run and has had no core."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_CPU_WAIT_SAMPLES)
        self._is_available = Path("/proc/self/schedstat").exists()

    def sample(self, pid: int) -> None:
        with ignoring(OSError, IndexError):
            if self._is_available:
                waited = int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
                self._samples.append((time.monotonic(), waited))

    def shares(self, spans: Sequence[tuple[float, float]]) -> list[float]:
        """Of each span of monotonic time, as near as the samples tell. 0 if it is unknown."""
        samples = list(self._samples)
        if len(samples) < 2:
            return [0.0] * len(spans)
        times = [at for at, _ in samples]
        shares = []
        for start, end in spans:
            first = min(max(bisect_right(times, start) - 1, 0), len(times) - 2)
            last = min(max(bisect_left(times, end), first + 1), len(times) - 1)
            shares.append(max(samples[last][1] - samples[first][1], 0.0) / (times[last] - times[first]))
        return shares
