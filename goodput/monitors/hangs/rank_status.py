"""What an agent can see of one rank, with its stack, and what the rank has been doing during a stall. Pure."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

import msgspec

from goodput.monitors.flight_recorder import Dump
from goodput.monitors.gpu.readings import GpuActivity
from goodput.monitors.signatures import Finding
from goodput.utils.console import format_ranks
from goodput.utils.log import logger

_SHOWN_STACKS = 6
_FRAME = re.compile(r'\s*File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
# By shape and not by this interpreter's paths, since a stack may come from another environment.
_LIBRARY = re.compile(r"/(?:site|dist)-packages/|/lib(?:64)?/python\d|^<(?!string>|stdin>)|/torchinductor_")
_OUR_PACKAGE = PurePath(__file__).parents[2]
_OUR_EXAMPLES = _OUR_PACKAGE / "examples"

ProcessState = Literal["running", "sleeping", "stopped", "traced"]

_BUSY_CPU = 0.1  # of one core
_BUSY_IO = 32 << 10  # bytes a second
_SAMPLES = 128


class Frame(msgspec.Struct, frozen=True, array_like=True):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str


class _SpyFrame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _SpyThread(msgspec.Struct):
    pid: int
    frames: list[_SpyFrame]
    thread_id: int | None = None
    os_thread_id: int | None = None
    thread_name: str | None = None


def parse_py_spy(output: str | bytes, thread: int = 0) -> list[Frame]:
    """That thread's frames or the main one's, innermost first, from `py-spy dump --json`. Empty if it shows none."""
    try:
        threads = msgspec.json.decode(output, type=list[_SpyThread])
    except (msgspec.DecodeError, UnicodeError) as error:
        logger.debug("py-spy gave no stack: %s", error)
        return []
    # With --nonblocking py-spy may know neither ids nor names. It lists the oldest thread last.
    named = (t for t in threads if t.os_thread_id == t.pid or t.thread_name == "MainThread")
    named = (t for t in threads if t.thread_id == thread) if thread else named
    main = next(named, threads[-1] if threads else None)
    return [Frame(frame.filename, frame.line, frame.name) for frame in main.frames] if main else []


def parse_faulthandler(text: str) -> list[Frame]:
    """The frames, innermost first, from the last of faulthandler's dumps of one thread in the text."""
    matches = filter(None, map(_FRAME.fullmatch, text.rpartition("Stack (most recent")[2].splitlines()))
    return [Frame(match[1], int(match[2]) if match[2].isdigit() else 0, match[3]) for match in matches]


def where(frames: Sequence[Frame]) -> str:
    """The innermost frame of the user's own code, as `data.py:88 read_shard`; failing that, the innermost."""
    return _show(next(filter(_is_users, frames), frames[0])) if frames else "an unknown place"


def group_stacks(stacks: Mapping[int, Sequence[Frame]]) -> list[str]:
    """One line for each place that ranks are in, the rarest first, since the odd one out is the suspect."""
    places = defaultdict(list)
    for rank, frames in sorted(stacks.items()):
        places[_place(frames)].append(rank)
    ordered = sorted(places.items(), key=lambda place: len(place[1]))
    lines = [f"{format_ranks(ranks)}: {place}" for place, ranks in ordered]
    if len(lines) <= _SHOWN_STACKS:
        return lines
    hidden = ordered[_SHOWN_STACKS - 2 : -1]
    others = format_ranks(rank for _, ranks in hidden for rank in ranks)
    return [*lines[: _SHOWN_STACKS - 2], f"{others}: {len(hidden):,} other places", lines[-1]]


def _place(frames: Sequence[Frame]) -> str:
    if not frames:
        return "no stack"
    own = where(frames)
    innermost = frames[0]
    if own == _show(innermost):
        return own
    return f"{own}, in {innermost.function} ({PurePath(innermost.file).name})"


def _is_users(frame: Frame) -> bool:
    if frame.file.startswith(f"{_OUR_PACKAGE}/"):
        return frame.file.startswith(f"{_OUR_EXAMPLES}/")
    return not _LIBRARY.search(frame.file)


def _show(frame: Frame) -> str:
    return f"{PurePath(frame.file).name}:{frame.line} {frame.function}"


class RankStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One rank's status page, process state and, if they were asked for, dumps and stacks."""

    rank: int

    # From its page.
    step: int | None = None
    moved_at: float = 0.0
    """Of its last step, heartbeat or edge of a phase. On its node's monotonic clock."""
    phase: str | None = None
    phase_age: float = 0.0
    phase_timeout: float | None = None
    waits_for_agent: bool = False
    waits_for_role: bool = False
    """It is in a `wait` phase, in a job of several roles."""
    imports_goodput: bool = False
    steps_hidden: bool = False
    script_ended: bool = False

    # From the kernel. The counters include the processes that it has started.
    state: ProcessState = "sleeping"
    cpu_seconds: float = 0.0
    io_bytes: int = 0
    """Of files, pipes and TCP connections."""

    gpu: GpuActivity | None = None
    """From NVML."""

    printed: Finding | None = None
    """The strongest error on its stderr since it last moved."""

    # Only if asked for.
    stack: list[Frame] | None = None
    dump: Dump | None = None
    kernel_log_read: bool = False
    kernel_fault: Finding | None = None
    """The worst that its node's kernel has said about a GPU since the stall began."""
    device_busy: bool = False
    """Its GPU has work queued that is not done."""
    allocations: int | None = None
    """How often it has allocated GPU memory, which nearly every operator does."""
    cpu_waits: Sequence[float] = ()
    """The share of each step asked about in which its main thread was ready to run, and had no core."""
    dump_clock: float = 0.0
    """Add this to a dump's time, in seconds, to get its node's monotonic time."""
    node_clock: float = 0.0
    """Add this to its node's monotonic time to get the leader's."""


class _Sample(NamedTuple):
    at: float
    cpu_seconds: float
    io_bytes: int
    running: bool


class Activity:
    """Samples of one rank's CPU use, I/O and stacks, which tell a busy rank from a frozen one."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        self._counters = 0.0, 0
        self._stack: list[Frame] = []
        self._stack_since = 0.0
        self._last_collective: object = None
        self.communicated_at = 0.0
        """When its recorder was last found to have a new entry, or a newly finished one."""
        self.last_dump: Dump | None = None
        """The latest that it gave, if its stack has not changed since."""
        self._allocations: int | None = None
        self._device_worked_at = 0.0
        self.stopped_since = 0.0
        """Meaningful only while it is stopped."""
        self._stopped = False

    def add(self, at: float, status: RankStatus) -> None:
        # A descendant that ends as an orphan takes its counts with it, which must not hide the others' work.
        cpu_seconds = status.cpu_seconds
        io_bytes = status.io_bytes
        if self._samples:
            cpu_seconds = self._samples[-1].cpu_seconds + max(cpu_seconds - self._counters[0], 0)
            io_bytes = self._samples[-1].io_bytes + max(io_bytes - self._counters[1], 0)
        self._counters = status.cpu_seconds, status.io_bytes
        self._samples.append(_Sample(at, cpu_seconds, io_bytes, status.state == "running"))
        if len(self._samples) > _SAMPLES:  # the counters are totals, so older samples can be sparser
            del self._samples[1 : _SAMPLES * 3 // 4 : 2]
        if not self._stopped:
            self.stopped_since = at
        self._stopped = status.state == "stopped"
        if status.stack and status.stack != self._stack:
            self._stack = status.stack
            self._stack_since = at
            self.last_dump = None
        if status.dump:
            self.last_dump = status.dump if status.stack else None
            entries = status.dump.entries
            newest = [(entry.group, entry.seq) for entry in entries[-1:]], sum(not entry.done for entry in entries)
            if self._last_collective not in (None, newest):
                self.communicated_at = at
            self._last_collective = newest
        has_allocated = None not in (self._allocations, status.allocations) and status.allocations != self._allocations
        if has_allocated or status.gpu in (None, "working"):
            self._device_worked_at = at
        self._allocations = status.allocations or self._allocations

    def is_frozen(self, at: float, seconds: float) -> bool:
        """Also true of a rank that has never given a stack."""
        return at - self._stack_since >= seconds

    def is_seen_frozen(self, at: float, seconds: float) -> bool:
        return bool(self._stack) and self.is_frozen(at, seconds)

    def device_may_work(self, at: float, window: float) -> bool:
        """A healthy loop that waits in `item()` looks like a stuck GPU, unless NVML says that nothing is done."""
        return at - self._device_worked_at < window

    def is_busy(self, at: float, window: float) -> bool:
        """Over about the last `window` seconds. With too little to go by, it is."""
        recent = self._recent(at, window)
        if (seconds := recent[-1].at - recent[0].at) < window / 2:
            return True
        return (
            recent[-1].cpu_seconds - recent[0].cpu_seconds > _BUSY_CPU * seconds
            or self.moves_data(at, window)
            # On a crowded machine a rank can want a core all the time, and hardly ever get one.
            or sum(sample.running for sample in recent) >= 0.8 * len(recent)
        )

    def moves_data(self, at: float, window: float) -> bool:
        recent = self._recent(at, window)
        return recent[-1].io_bytes - recent[0].io_bytes > _BUSY_IO * (recent[-1].at - recent[0].at)

    def _recent(self, at: float, window: float) -> list[_Sample]:
        recent = self._samples[bisect_left(self._samples, (at - window,)) :]
        return recent if recent and recent[-1].at - recent[0].at >= window / 2 else self._samples[-len(recent) - 1 :]
