"""Answer the agent's questions from inside a worker whose main thread may be stuck."""

import _thread
import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from pathlib import Path

import msgspec

from goodput.harness.worker import protocol
from goodput.harness.worker.page import Page
from goodput.harness.worker.protocol import Question, Testimony
from goodput.publish import publish

# Scripts and schedulers leave it alone, and it is harmless where no handler is: before the script, and at its exit.
STACK_SIGNAL = signal.SIGURG
_PR_SET_PTRACER = 0x59616D61


def allow_stack_dumps(folder: Path, agent: int) -> None:
    """For py-spy, which Yama keeps from all but ancestors; and for faulthandler, where ptrace is denied outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, agent, 0, 0, 0)
    faulthandler.register(
        STACK_SIGNAL, os.open(folder / protocol.STACKS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    )


def start_answering(folder: Path, page: Page) -> None:
    """The thread sleeps until asked. It is unknown to `threading`, so the script sees the threads that it expects."""
    _thread.start_new_thread(_answer, (folder, page, os.open(folder / protocol.QUESTIONS, os.O_RDONLY | os.O_NONBLOCK)))


def _answer(folder: Path, page: Page, questions: int) -> None:
    page.fields.witness = _thread.get_native_id()
    os.set_blocking(questions, True)
    while asked := os.read(questions, 4096):
        with contextlib.suppress(Exception):  # no answer is an answer too
            question = msgspec.json.decode(asked.splitlines()[-1], type=Question)
            publish(folder / f"{protocol.TESTIMONY}-{question.number}", msgspec.msgpack.encode(_testify(question)))


def _testify(question: Question) -> Testimony:
    from goodput import torch_private as private

    cuda = sys.modules["torch"].cuda
    # Asked only once the deadline is near, because a query from another thread spoils a CUDA graph's capture.
    devices = range(cuda.device_count()) if question.device and cuda.is_initialized() else ()
    busy = any(cuda.memory_reserved(device) and not cuda.default_stream(device).query() for device in devices)
    return Testimony(private.flight_recorder_dumps(), private.process_groups(), busy)
