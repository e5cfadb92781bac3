"""Answer the agent's dump requests from inside a worker whose main thread may be stuck."""

import _thread
import ctypes
import faulthandler
import functools
import gc
import operator
import os
import sys
import threading
from collections.abc import Callable
from itertools import accumulate, chain, repeat, takewhile
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import msgspec

from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.status_page import StatusPage
from goodput.harness.protocol.worker import STACK_SIGNAL, DeviceResponse, DumpRequest, DumpResponse
from goodput.utils.cuda_driver import ignore_graph_captures
from goodput.utils.files import atomic_write
from goodput.utils.log import ignoring

_PR_SET_PTRACER = 0x59616D61


def allow_stack_dumps(folder: Path, agent: int) -> None:
    """For py-spy, which Yama keeps from all but ancestors; and for faulthandler, where ptrace is denied outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, agent, 0, 0, 0)
    file = os.open(folder / protocol.STACKS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    # Linux gives the signal to the main thread. Reading the frames of others, which run on, can crash the process.
    faulthandler.register(STACK_SIGNAL, file, all_threads=False)


def start_answering(folder: Path, page: StatusPage, on_interrupt: Callable[[], None]) -> None:
    """The thread sleeps until asked. It is unknown to `threading`, so the script sees the threads that it expects."""
    _thread.start_new_thread(
        _answer, (folder, page, on_interrupt, os.open(folder / protocol.DUMP_REQUESTS, os.O_RDONLY | os.O_NONBLOCK))
    )


def _answer(folder: Path, page: StatusPage, on_interrupt: Callable[[], None], dump_requests: int) -> None:
    page.fields.debug_thread_id = _thread.get_native_id()
    os.set_blocking(dump_requests, True)
    while asked := os.read(dump_requests, 4096):
        with ignoring(Exception):  # no answer is an answer too
            if page.fields.interruption:
                on_interrupt()
            if not (asked := asked.strip()):  # an empty line only wakes this thread
                continue
            page.fields.imports_goodput = _script_imports_goodput()
            request = msgspec.json.decode(asked.splitlines()[-1], type=DumpRequest)
            atomic_write(
                folder / f"{protocol.DUMP_RESPONSE}-{request.number}", msgspec.msgpack.encode(dump := _dump(page))
            )
            if dump.has_device:  # second, since these calls can block or fail with the GPU
                answer = msgspec.msgpack.encode(_device_state(request))
                atomic_write(folder / f"{protocol.DEVICE_RESPONSE}-{request.number}", answer)


def _script_imports_goodput() -> bool:
    """Under any name, as a module or as one of its functions or classes."""
    values = list(vars(sys.modules["__main__"]).values())
    names = [value.__name__ for value in values if type(value) is ModuleType]
    names += [value.__module__ for value in values if issubclass(type(value), FunctionType | type)]
    return any(str(name).partition(".")[0] == "goodput" for name in names)


def _dump(page: StatusPage) -> DumpResponse:
    from goodput import torch_private as private

    frames = stacks().get(page.fields.thread or threading.main_thread().ident or 0, [])
    stack = [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]
    has_device = sys.modules["torch"].cuda.is_initialized()
    return DumpResponse(private.flight_recorder_dumps(), private.process_groups(), stack, has_device)


def _device_state(request: DumpRequest) -> DeviceResponse:
    ignore_graph_captures()
    cuda = sys.modules["torch"].cuda
    counts = [cuda.memory_stats(device).get("allocation.all.allocated", 0) for device in range(cuda.device_count())]
    # Asking a GPU that the script has not used would make a context on it.
    used = [device for device, count in enumerate(counts) if count and request.device]
    return DeviceResponse(any(not cuda.default_stream(device).query() for device in used), sum(counts))


# Python 3.11 may collect garbage as it makes the object for a frame. A finalizer can then let the other thread return
# from that frame, and the process crashes on freed memory. So frames are only made with the collector off.
def stacks() -> dict[int, list[FrameType]]:
    """Each thread's frames, from the innermost."""
    return {thread: _walk(frame) for thread, frame in _without_collection(sys._current_frames).items()}


def _walk(innermost: FrameType) -> list[FrameType]:
    frames = takewhile(bool, accumulate(repeat("f_back"), getattr, initial=innermost))
    walked: list[FrameType] = _without_collection(functools.partial(list, frames))
    return walked


def _without_collection(builtin: Callable[[], Any]) -> Any:
    """No bytecode runs between the steps, so the script never finds the collector off, and its own switch holds."""
    plans: dict[bool, Any] = {True: iter((gc.disable, builtin, gc.enable)), False: iter((bool, builtin, bool))}
    steps = chain.from_iterable(map(plans.__getitem__, map(operator.call, [gc.isenabled])))
    return list(map(operator.call, steps))[1]
