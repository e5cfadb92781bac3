"""A worker's line to whoever looks after it: its agent or, without one, the process itself."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from goodput.harness.worker import protocol, witness
from goodput.harness.worker.page import Page
from goodput.harness.worker.protocol import Note, UsesGpu, WorkerSpec


class Link(Protocol):
    spec: WorkerSpec
    page: Page

    def send(self, note: Note) -> None: ...


class AgentLink:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = msgspec.json.decode((folder / protocol.SPEC).read_bytes(), type=WorkerSpec)
        self.page = Page.open(folder / protocol.PAGE)
        self.pid = 0
        self.attached = False
        self.on_ready: Callable[[], None] | None = None
        self._notes = os.open(folder / protocol.NOTES, os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._notes, True)
        self._lock = threading.RLock()  # a signal handler may send in the middle of a send
        self._answering = False

    def claim(self) -> None:
        """Make this process the one that the agent watches."""
        self.pid = self.page.fields.pid = os.getpid()
        self._answering = False
        witness.allow_stack_dumps(self.folder, self.spec.agent_pid)

    def send(self, note: Note) -> None:
        data = msgspec.json.encode(note) + b"\n"
        with self._lock, contextlib.suppress(BrokenPipeError):  # the agent is gone, and the keeper is on its way
            while data:
                data = data[os.write(self._notes, data) :]

    def answer_questions(self) -> None:
        """Call once torch is imported."""
        if not self._answering:
            self._answering = True
            witness.start_answering(self.folder, self.page)

    def ready(self) -> None:
        """The script has set itself up: it is attaching, or taking its first optimizer step."""
        self.answer_questions()
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            self.send(UsesGpu(f"GPU-{cuda.get_device_properties(cuda.current_device()).uuid}"))
        on_ready, self.on_ready = self.on_ready, None
        if on_ready:
            on_ready()


_link_at = functools.cache(AgentLink)


def agent_link() -> AgentLink | None:
    """None unless `goodput run` started this process, or a wrapper around it that does not train itself."""
    if not (folder := os.environ.get(protocol.SPEC_VARIABLE)) or not Path(folder).is_dir():
        return None
    link = _link_at(Path(folder))
    if link.page.fields.pid != os.getpid():
        if link.page.fields.step >= 0:  # we are a helper of the trainer, such as an evaluation that it started
            return None
        link.claim()
    return link
