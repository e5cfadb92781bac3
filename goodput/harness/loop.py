"""Small aids for the agent's event loop."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from goodput.background import in_background
from goodput.harness.spawn.descendants import die_with_parent

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()  # the loop itself keeps only weak references


async def off_loop(work: Callable[[], T]) -> T:
    """Do blocking work on a thread."""
    return await asyncio.wrap_future(in_background(work))


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody need await. If it raises, the loop's exception handler hears of it at once."""

    def finished(task: asyncio.Task[T]) -> None:
        _running.discard(task)
        if not task.cancelled():
            task.result()

    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(finished)
    return task


class Changes:
    """Lets coroutines wait for a condition on state that callbacks change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object], patience: float | None = None) -> bool:
        """Whether the condition came true within `patience` seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not condition():
                    await self._event.wait()
        return bool(condition())


async def run_child(command: Sequence[str], patience: float) -> bytes:
    """Its standard output. Raises OSError, which TimeoutError is.

    It is sent SIGTERM when this call or this process ends, which lets it end children of its own.
    """
    child = await asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
    )
    try:
        async with asyncio.timeout(patience):
            return (await child.communicate())[0]
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
