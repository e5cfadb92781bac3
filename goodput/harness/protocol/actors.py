"""The processes of a Ray job: who each one is, the table of its calls, and what is asked of a node's Ray."""

import ctypes
import enum
import mmap
import threading
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

import msgspec

from goodput.monitors.hangs.actors import OpenCall

CALLS = "calls"
"""The table's file, in the process's control folder."""
ANY_CALL = ""
STUB_VARIABLE = "GOODPUT_RAY_AGENT"
"""The abstract socket at which the raylet's stubs ask the agent for their workers."""
NODE_FD = 3
RAY_FAILED = "ray_failed"
UNFINISHED_SYNC = "an engine may have been left with part of their weights"

_ROWS = 256
_NAME_BYTES = 96


class WorkerWanted(msgspec.Struct, frozen=True):
    """What the raylet has started a stub with."""

    arguments: list[str]
    environment: dict[str, str]


class Death(msgspec.Struct, frozen=True):
    """Asks Ray what it makes of the end of an actor's process."""

    actor_id: str
    pid: int


class Fate(enum.Enum):
    """The answer."""

    INTENDED = "intended"
    """The job has killed the actor or let go of it, or it has gone with its owner."""
    RESTARTED = "restarted"
    """Ray starts it again, as the job has asked it to."""
    LOST = "lost"


class _Row(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * _NAME_BYTES),
        ("open", ctypes.c_int64),
        ("seconds", ctypes.c_double),  # with a call open, until `moved_at`
        ("moved_at", ctypes.c_double),  # when the first of the open calls began, or the latest call ended
        ("sent_at", ctypes.c_double),  # when this process last called such a method of another
    )


class CallTable:
    """One row for each method, in memory that the agent shares. It can be read while the process is stopped."""

    def __init__(self, folder: Path) -> None:
        with (folder / CALLS).open("a+b") as file:
            file.truncate(size := _ROWS * ctypes.sizeof(_Row))
            self._rows = (_Row * _ROWS).from_buffer(mmap.mmap(file.fileno(), size))
        self._named = {ANY_CALL: self._rows[0]}
        self._lock = threading.Lock()

    def begin(self, call: str) -> float:
        with self._lock:
            now = monotonic()
            for row in (self._rows[0], self._row(call)):
                row.moved_at = row.moved_at if row.open else now
                row.open += 1
        return now

    def end(self, call: str) -> float:
        with self._lock:
            now = monotonic()
            for row in (self._rows[0], self._row(call)):
                row.seconds += now - row.moved_at
                row.moved_at = now
                row.open -= 1
        return now

    def sent(self, call: str) -> None:
        with self._lock:
            self._row(call).sent_at = monotonic()

    def seconds(self, now: float) -> dict[str, float]:
        """For how long each method has had a call open, and under `ANY_CALL` any method."""
        return {name: row.seconds + (now - row.moved_at) * bool(row.open) for name, row in self._used() if row.moved_at}

    def open_calls(self, now: float) -> list[OpenCall]:
        """The newest first."""
        rows = self._used()[1:]
        found = [
            OpenCall(name, now - row.moved_at, [other for other, its in rows if its.sent_at >= row.moved_at])
            for name, row in rows
            if row.open
        ]
        return sorted(found, key=lambda call: call.age)

    def _used(self) -> list[tuple[str, _Row]]:
        used = [(ANY_CALL, self._rows[0])]
        while len(used) < _ROWS and (row := self._rows[len(used)]).name:
            used.append((row.name.decode(errors="ignore"), row))
        return used

    def _row(self, call: str) -> _Row:
        if (row := self._named.get(call)) is None:
            is_full = len(self._named) >= _ROWS - 1
            row = self._named[call] = self._rows[min(len(self._named), _ROWS - 1)]
            row.name = b"(further calls)" if is_full else call.encode()[: _NAME_BYTES - 1]
        return row


class CallSeconds:
    """Sums of the time in calls, by class and by method."""

    def __init__(self) -> None:
        self._sums: dict[str, dict[str, float]] = {}

    def add(self, seconds: Mapping[str, Mapping[str, float]]) -> None:
        for name, calls in seconds.items():
            for call, each in calls.items():
                sums = self._sums.setdefault(name, {})
                sums[call] = sums.get(call, 0.0) + each

    def take(self) -> dict[str, dict[str, float]]:
        """All since the last time."""
        sums = self._sums
        self._sums = {}
        return sums
