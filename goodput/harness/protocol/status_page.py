"""The memory that a worker shares with its agent.

Reading it needs neither a thread nor the GIL in the worker, and it outlives a worker that is killed. Each
field has one writer, except two that one side sets and the other clears, `busy` and `profile_steps`; `state`, which is
the agent's while the worker is parked; and `moved_at`, which the agent sets for a server that answers its health check.
"""

import ctypes
import enum
import math
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from goodput.harness.protocol.steps import StepRecord
from goodput.ledger.events import TALLIES
from goodput.monitors.fingerprints import PARTS

MAX_PHASES = 64
FINGERPRINT_SLOTS = 512
_ROWS = 512
# Phases used, steps done, time and loss; then totals: seconds, data, stall, tokens and the tallies.
_FIXED = struct.Struct(f"qq{6 + len(TALLIES)}d")
_ROW_BYTES = _FIXED.size + 8 * MAX_PHASES
_NAME_BYTES = 128


class Interrupted(BaseException):
    """Another rank has failed. It is no `Exception`, so that a script's own handlers let it pass."""


class WorkerState(enum.IntEnum):
    """Where a worker's process stands to the job's attempts. Only restarts in place and standbys leave `TRAINING`."""

    TRAINING = 0
    """It is a rank of an attempt, from its set-up to its exit handlers."""
    REHEARSING = 1
    """It sets up as a replacement or a standby, and may run throwaway steps."""
    LEAVING = 2
    """It runs the rest of a step that does not count, and then rejoins."""
    PARKED = 3
    """It waits until the agent has given it an attempt, or has dismissed it."""
    REJOINING = 4
    """It connects to the ranks of its next attempt, and restores."""


class Interruption(enum.IntEnum):
    """How a worker is asked to leave its step, for a restart in place."""

    NONE = 0
    AT_NEXT_COLLECTIVE = 1
    """Or at the step's end. Its process groups are aborted."""
    AT_ONCE = 2
    """An exception is raised in its main thread."""


class Verdict(enum.IntEnum):
    """What has become of a worker's last snapshot."""

    SAVED = 0
    NOT_SAVED = 1
    """It ends training, and could not be written to storage."""
    AGAIN = 2
    """It was of no use, and must be taken again."""


class FingerprintFields(ctypes.Structure):
    """A `fingerprints.RECORD`, which the worker fills as its step goes on."""

    _fields_ = (
        ("step", ctypes.c_int64),
        ("rank", ctypes.c_int32),
        ("losses", ctypes.c_int32),
        ("first_loss", ctypes.c_double),
        ("last_loss", ctypes.c_double),
        ("parts", ctypes.c_uint32 * len(PARTS)),
    )


class StatusFields(ctypes.Structure):
    """The fixed fields at the start of the page."""

    _fields_ = (
        # The worker's. Times are on the monotonic clock.
        ("pid", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("fingerprints", ctypes.c_int64),  # how many have been begun
        ("whole_fingerprints", ctypes.c_int64),
        ("step", ctypes.c_int64),  # the next to do; -1 until known
        ("moved_at", ctypes.c_double),  # the last step, heartbeat, or edge of a phase
        ("stepped_at", ctypes.c_double),  # the end of the last step; 0 before the first
        ("phase", ctypes.c_int64),  # the innermost open one; -1 for none
        ("phase_timeout", ctypes.c_double),  # of the open phase whose declared deadline comes first; 0 for none
        ("phase_began", ctypes.c_double),  # when that one was entered
        ("waits_for_input", ctypes.c_bool),  # a `wait` phase is open
        ("debug_thread_id", ctypes.c_int64),  # the id of the thread that answers dump requests; 0 for none
        ("thread", ctypes.c_uint64),  # the `ident` of the one that does the work; 0 for the main thread
        ("imports_goodput", ctypes.c_bool),  # the script does, so it is going to attach; known after a dump request
        ("steps_hidden", ctypes.c_bool),
        ("script_ended", ctypes.c_bool),
        ("waiting_for_agent", ctypes.c_bool),
        ("recoverable", ctypes.c_bool),  # it is in a loop that can go on in place
        ("counts_for_itself", ctypes.c_bool),  # that loop has an iterator with a count that no restore sets
        ("state", ctypes.c_int64),
        # The agent's.
        ("interruption", ctypes.c_int64),
        ("dismissed", ctypes.c_bool),  # a parked worker has no next attempt
        ("roused", ctypes.c_bool),  # a sleeping standby is to take its memory back
        ("is_called", ctypes.c_bool),  # it has been given an attempt, and so is no standby
        ("snapshot_every", ctypes.c_int64),
        ("stopping", ctypes.c_bool),  # wait at the next step boundary until `stop_at` is known
        ("stop_at", ctypes.c_int64),
        ("hold_at", ctypes.c_int64),  # with this many steps done, wait for `stopping`; 0 for never
        ("final_snapshot_acks", ctypes.c_int64),  # rises when a worker that has taken its last snapshot may go on
        ("verdict", ctypes.c_int64),  # on that snapshot
        ("saves_per_rank", ctypes.c_bool),  # the replicas differ by design
        ("profile_steps", ctypes.c_int64),
        ("profile_on_gpus", ctypes.c_bool),
        ("delay", ctypes.c_double),  # a drill's: seconds to sleep in each step
        ("drill_raises", ctypes.c_bool),
        ("busy", ctypes.c_bool * 8),
        ("names", (ctypes.c_char * _NAME_BYTES) * MAX_PHASES),
    )


_RING = ctypes.sizeof(StatusFields)
_FINGERPRINTS = _RING + _ROWS * _ROW_BYTES
_SIZE = _FINGERPRINTS + FINGERPRINT_SLOTS * ctypes.sizeof(FingerprintFields)


class StatusPage:
    """A worker's status fields and a ring of step records, in shared memory.

    Rows hold running totals, so a reader that falls behind the ring loses detail but no time.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.fields = StatusFields.from_buffer(memory)
        self.fingerprints = (FingerprintFields * FINGERPRINT_SLOTS).from_buffer(memory, _FINGERPRINTS)
        self._read = 0
        self._fingerprints_read = 0
        self._last: tuple[float, ...] = (0,) * (8 + len(TALLIES))
        self._last_phases: Sequence[float] = ()

    @classmethod
    def create(cls, path: Path | None) -> "StatusPage":
        """A new page; with no path, one that only this process sees."""
        if path is not None:
            with path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, _SIZE)
        page = cls.open(path) if path else cls(mmap.mmap(-1, _SIZE))
        page.reset()
        return page

    def reset(self) -> None:
        """Make it as new for another attempt, but for what says which process has it. That process must be parked."""
        fields = StatusFields(step=-1, phase=-1, stop_at=-1, snapshot_every=1)
        for name in (
            "pid",
            "debug_thread_id",
            "imports_goodput",
            "recoverable",
            "counts_for_itself",
            "state",
            "is_called",
        ):
            setattr(fields, name, getattr(self.fields, name))
        self._memory[:_RING] = bytes(fields)
        self._fingerprints_read = 0
        self._read = 0
        self._last = (0,) * len(self._last)
        self._last_phases = ()

    @classmethod
    def open(cls, path: Path) -> "StatusPage":
        with path.open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), _SIZE))

    def name_phase(self, index: int, name: str) -> None:
        self.fields.names[index].value = name.encode(errors="replace")[: _NAME_BYTES - 1]

    def phase_name(self, index: int) -> str:
        name: bytes = self.fields.names[index].value
        return name.decode(errors="ignore")

    def write_row(self, done: int, time: float, totals: Sequence[float], loss: float, phases: list[float]) -> None:
        rows = self.fields.rows
        at = _RING + rows % _ROWS * _ROW_BYTES
        _FIXED.pack_into(self._memory, at, len(phases), done, time, loss, *totals)
        if phases:
            struct.pack_into(f"{len(phases)}d", self._memory, at + _FIXED.size, *phases)
        self.fields.rows = rows + 1

    def totals(self) -> tuple[int, float]:
        """The steps and the seconds in all rows so far."""
        if not self.fields.rows:
            return 0, 0.0
        _, done, _, _, seconds, *_ = _FIXED.unpack_from(self._raw(self.fields.rows - 1))
        return done, seconds

    def read_rows(self) -> list[StepRecord]:
        """The rows since the last call."""
        written = self.fields.rows
        raw = [(index, self._raw(index)) for index in range(max(self._read, written - _ROWS), written)]
        intact = self.fields.rows - _ROWS  # the writer may have come round while we read
        if not (raw := [(index, data) for index, data in raw if index > intact]):
            return []
        self._read = written
        names = [self.phase_name(index) for index in range(_FIXED.unpack_from(raw[-1][1])[0])]
        return [self._row(data, names) for _, data in raw]

    def read_fingerprints(self, *, unfinished: bool) -> bytes:
        """The records since the last call. `unfinished` is for a worker that has left its attempt."""
        end = self.fields.fingerprints if unfinished else self.fields.whole_fingerprints
        numbers = range(max(self._fingerprints_read, end - FINGERPRINT_SLOTS), end)
        records = [bytes(self.fingerprints[number % FINGERPRINT_SLOTS]) for number in numbers]
        overwritten = self.fields.fingerprints + 1 - FINGERPRINT_SLOTS - numbers.start
        self._fingerprints_read = max(end, self._fingerprints_read)
        return b"".join(records[max(overwritten, 0) :])

    def _raw(self, index: int) -> bytes:
        at = _RING + index % _ROWS * _ROW_BYTES
        return self._memory[at : at + _ROW_BYTES]

    def _row(self, data: bytes, names: list[str]) -> StepRecord:
        fixed = _FIXED.unpack_from(data)
        last = self._last
        used, done, time, loss, seconds, waited, stall, tokens, *tallies = fixed
        phases = struct.unpack_from(f"{used}d", data, _FIXED.size)
        before = (*self._last_phases, *(0.0,) * used)
        self._last = fixed
        self._last_phases = phases
        return StepRecord(
            done=done,
            steps=done - int(last[1]),
            time=time,
            seconds=seconds - last[4],
            data=waited - last[5],
            stall=stall - last[6],
            tokens=tokens - last[7] if tokens else None,
            loss=loss if math.isfinite(loss) else None,
            phases={name: now - then for name, now, then in zip(names, phases, before, strict=False) if now > then},
            tallies={
                name: now - then for name, now, then in zip(TALLIES, tallies, last[8:], strict=True) if now != then
            },
        )
