"""A worker's connection to its agent."""

import fcntl
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil

from goodput.errors import StateError
from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.status_page import StatusPage, WorkerState
from goodput.harness.protocol.worker import Logged, RunsSources, Unparked, UsesGpu, WorkerEvent
from goodput.harness.worker import debug_thread
from goodput.harness.worker.sources import Sources
from goodput.utils.console import valid_text
from goodput.utils.log import ignoring, logger

if TYPE_CHECKING:
    import torch


class AgentClient:
    """Sends events through the agent's pipe, and shares the status page with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = protocol.read_spec(self.folder)
        self.page = StatusPage.open(folder / protocol.PAGE)
        self.pid = 0
        self.attached = False
        self.attach_refusal = ""
        """Why this process must not attach, if so."""
        self.sources = Sources()
        self.obstacles: list[Callable[[], str | None]] = [self.sources.edited]
        """Each says why this process cannot go on in place, if so."""
        self._events = os.open(folder / protocol.EVENTS, os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._events, True)
        self._lock = threading.RLock()  # a signal handler may send in the middle of a send
        self._answering = False
        self._on_ready: list[Callable[[], None]] = []
        self._on_interrupt: list[Callable[[], None]] = []
        self._on_call: list[Callable[[], object]] = []
        self._on_save: list[Callable[[object], None]] = []

    def when_ready(self, listener: Callable[[], None]) -> None:
        self._on_ready.append(listener)

    def when_interrupted(self, listener: Callable[[], None]) -> None:
        """It is called on the debug thread."""
        self._on_interrupt.append(listener)

    def when_called(self, listener: Callable[[], object]) -> None:
        """For a standby, as it becomes a worker."""
        self._on_call.append(listener)

    def before_save(self, listener: Callable[[object], None]) -> None:
        self._on_save.append(listener)

    def claim(self) -> None:
        """Make this process the one that the agent watches."""
        self.pid = self.page.fields.pid = os.getpid()
        self._answering = False
        debug_thread.allow_stack_dumps(self.folder, self.spec.agent_pid)
        logger.handlers[:] = [_ToAgent(self)]
        logger.setLevel(logging.DEBUG)

    def send(self, event: WorkerEvent) -> None:
        data = msgspec.json.encode(event) + b"\n"
        with self._lock, ignoring(BrokenPipeError):  # the agent is gone, and the supervisor is on its way
            while data:
                data = data[os.write(self._events, data) :]

    def require_agent(self) -> None:
        """Raises if the agent has ended. A worker that it has started does not outlive it."""

    def take_place(self) -> None:
        """Have this process be the one that attaches as this rank. Raises if another live one is."""
        if self.attach_refusal:
            raise StateError(self.attach_refusal)
        fd = os.open(self.folder / protocol.PLACE, os.O_RDWR | os.O_CREAT, 0o600)  # it stays open, for the lock
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which a forked child does not inherit
        except (BlockingIOError, PermissionError):
            os.close(fd)
            raise StateError(
                f"another process has attached as rank {os.environ.get('RANK')}, and a restart could give either the "
                "other's state; each process that trains must be a worker of its own, or a role"
            ) from None
        if self.page.fields.pid != os.getpid():
            self.claim()

    def start_debug_thread(self) -> None:
        """Call once torch is imported."""
        if not self._answering:
            self._answering = True
            debug_thread.start_answering(self.folder, self.page, self._interrupted)

    def ready(self, device: "torch.device | None") -> None:
        """The script has set itself up: it is attaching, or taking its first optimizer step.

        `device` is the GPU that has its state, which need not be the current one.
        """
        self.start_debug_thread()
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            self.send(UsesGpu(f"GPU-{cuda.get_device_properties(device).uuid}"))
        while self._on_ready:
            self._on_ready.pop()()

    def attach(self, device: "torch.device | None") -> None:
        if self.attached:
            raise StateError("goodput.attach was called a second time; attach all the state in one dict")
        self.attached = True
        self.ready(device)

    def saving(self, file: object) -> None:
        """Call before torch or safetensors writes it."""
        for listener in self._on_save:
            listener(file)

    def report_sources(self) -> None:
        self.send(RunsSources(self.sources.digests()))

    def enter_next_attempt(self) -> None:
        """For a parked worker, once the agent has written its new spec."""
        self.spec = protocol.read_spec(self.folder)
        if self.spec.handover is None:  # a standby is to rehearse
            return
        os.environ.update(self.spec.handover.environment)
        for stream, (ours, agents) in zip(
            (sys.stdout, sys.stderr), enumerate(self.spec.handover.output, 1), strict=True
        ):
            with ignoring(OSError, ValueError):
                stream.flush()
            fd = os.open(f"/proc/{self.spec.agent_pid}/fd/{agents}", os.O_WRONLY | os.O_NOCTTY)
            os.dup2(fd, ours)
            os.close(fd)
        self.send(Unparked())
        self.report_sources()
        while self._on_call:
            self._on_call.pop(0)()

    def _interrupted(self) -> None:
        for listener in self._on_interrupt:
            listener()


class _ToAgent(logging.Handler):
    def __init__(self, client: AgentClient) -> None:
        super().__init__()
        self._client = client

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._client.pid:  # a forked child may have inherited the pipe's lock, held
            self._client.send(Logged(record.levelno, valid_text(record.getMessage())))


_client_at = functools.cache(AgentClient)


def agent_client(*, to_attach: bool = False) -> AgentClient | None:
    """None unless `goodput run` started this process, or a wrapper around it that does not train itself."""
    if not (folder := os.environ.get(protocol.SPEC_VARIABLE)) or not Path(folder).is_dir():
        return None
    client = _client_at(Path(folder))
    trainer = client.page.fields.pid
    is_taken = trainer != os.getpid() and client.page.fields.step >= 0
    if is_taken and not (to_attach and _is_rival(trainer)):
        return None  # we are a helper of the trainer, such as an evaluation that it started
    if to_attach:
        client.take_place()
    elif trainer != os.getpid():
        client.claim()
    return client


def is_rehearsing() -> bool:
    if not (folder := os.environ.get(protocol.SPEC_VARIABLE)) or not Path(folder).is_dir():
        return False
    return bool(_client_at(Path(folder)).page.fields.state != WorkerState.TRAINING)


def _is_rival(trainer: int) -> bool:
    """Whether that process is alive, and did not start this one."""
    with ignoring(psutil.Error):
        is_alive = psutil.Process(trainer).status() != psutil.STATUS_ZOMBIE
        return is_alive and trainer not in (parent.pid for parent in psutil.Process().parents())
    return False
