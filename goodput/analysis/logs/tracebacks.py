"""Follow Python's tracebacks and C++'s uncaught exceptions through a log, to the error inside any wrappers.

Whatever stands before `File "..."` on a frame's line is taken as the prefix of that traceback's other lines, so
no logger's format needs to be known.
"""

import functools
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from goodput.analysis.logs.mentions import Severity, is_warning, stated_rank
from goodput.analysis.logs.prefixes import Line, Writer
from goodput.analysis.logs.printed_data import is_data

MARKERS = (
    "Traceback (most",
    'File "',
    "above exception",
    "Exception ignored",
    "Exception in thread",
    "Logging error",
    "Error in atexit",
    "Error:",
    "Exception:",
    "what():",
    "with the following error",
)

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]{1,1000})", line \d+(?:, in (\S+)|\s*$)')
_RAISED = re.compile(r"((?:[A-Za-z_<][\w<>]*\.)*)(\w+)(?:\([\w.]+\))?(:|\s*$)")
_USUAL_NAME = re.compile(r"(?:[A-Z]\w*)?(?:Error|Exception|ExceptionGroup)|KeyboardInterrupt")
_CAMEL = re.compile(r"_?[A-Z]+[a-z0-9]+[A-Z]")
_WHAT = re.compile(r"\bwhat\(\): +(\S.*)")
_IGNORED = re.compile(r"Exception ignored |--- Logging error ---|Error in atexit")
_CLEAN_UP = {"_run_finalizers", "_exitfunc", "__del__"}
_TOP = {"<module>", "_run_module_as_main", "_bootstrap"}
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
# These quote another traceback after their own line.
_WRAPPER = re.compile(
    r"RayTaskError|ProcessRaisedException|ExceptionGroup|RemoteTraceback|TrainingFailedError|WorkerGroupError"
    r"|Caught \w+ in (?:DataLoader worker|pin memory thread|replica)|error raised in its creation task"
)
# A notebook's kernel outlives any exception in a cell.
_CELL = re.compile(r"[/\\]ipykernel_\d+[/\\]|<ipython-input-")
_QUOTE_LINES = 2  # a traceback this soon after a message that ends with a colon is part of that message
_GAP = 5000  # lines of other writers, after which an unfinished traceback is given up
_STRAY_LINES = 50  # the same, in lines under its own prefix
_MAX_PREFIX = 300


class Raised(NamedTuple):
    """The line that ends a traceback."""

    name: str
    text: str
    """Without its prefix."""
    severity: Severity
    relation: Literal["first", "wraps", "inside"] = "first"
    """To the writer's previous exception: none, raised because of it, or quoted by it."""
    ignored: bool = False
    """Python printed it and went on, as it does for an error in `__del__`."""
    bare: bool = False
    """No traceback came before it."""
    rank: int | None = None
    local: int | None = None


@dataclass
class _Traceback:
    """What is known of a writer's present or next traceback."""

    seen_at: int
    prefix: str = ""
    open: bool = False
    frames: int = 0
    after_frame: bool = False
    """No line has come since the last frame but its source."""
    stray_lines: int = 0
    severity: Severity = Severity.ERROR
    relation: Literal["first", "wraps", "inside"] = "first"
    ignored: bool = False
    local: int | None = None
    may_quote: bool = False
    """The message of the writer's last exception ended with a colon."""


class Tracebacks:
    """Follows each writer's tracebacks in one file."""

    def __init__(self) -> None:
        self._states: dict[Writer, _Traceback] = {}
        self._last_open = -_GAP
        self._open = 0
        self._quote_ends = 0

    def is_open(self, number: int) -> bool:
        """True if the line with this number may belong to a traceback, whatever it holds."""
        return (self._open > 0 and number - self._last_open < _GAP) or number <= self._quote_ends

    def read(self, line: Line, number: int) -> Raised | Literal["frame", "source"] | None:
        """Take in a line, and give what part of a traceback it is."""
        state = self._states.get(line.writer)
        if state is None or number - state.seen_at > (_GAP if state.open or line.writer.is_one_process else 200):
            self._open -= bool(state and state.open)
            state = self._states[line.writer] = _Traceback(number)
        was_open = state.open
        if state.may_quote and line.text.strip():
            state.may_quote = False
            if _HEADER in line.text and number - state.seen_at <= _QUOTE_LINES:
                state.relation = "inside"
        part = _advance(state, line)
        if part:
            state.seen_at = number
            self._last_open = number if state.open else self._last_open
            self._quote_ends = number + _QUOTE_LINES if state.may_quote else self._quote_ends
        self._open += state.open - was_open
        return part


def _advance(state: _Traceback, line: Line) -> Raised | Literal["frame", "source"] | None:
    text = line.text
    if "\\n" in text and 'File "' in text and is_data(text):  # a whole traceback, within a string
        return "source"
    if frame := _FRAME.search(text):
        state.ignored |= not (state.open and state.frames) and bool(_CELL.search(frame[1]))
        # multiprocessing runs its helpers with `python -c`, and their deaths are not the job's.
        _take_frame(state, text[: frame.start()], None if frame[1] == "<string>" else frame[2])
    elif (at := text.find(_HEADER)) >= 0 and "\\n" not in text[at:]:
        state.prefix = text[:at][:_MAX_PREFIX]
        state.open = True
        state.frames = 0
        state.stray_lines = 0
        if is_warning(state.prefix):
            state.severity = Severity.WARNING
        # A sample's traceback starts right after its label. Anything more may be a line that the job left unfinished.
        state.ignored |= is_data(state.prefix) and state.prefix.rstrip().endswith((":", "]", ">", '"', "'"))
    elif "above exception" in text:
        state.relation = "wraps"
    elif _IGNORED.search(text):
        state.ignored = True
    elif "Exception in thread" in text:
        state.severity = Severity.WARNING
    elif spawned := _SPAWNED.search(text):
        state.local = int(spawned[1])
        state.severity = Severity.UNCAUGHT
    elif what := _WHAT.search(text):
        return Raised("what", what[1], Severity.UNCAUGHT)
    else:
        return _take_other(state, line)
    return "frame"


def _take_frame(state: _Traceback, prefix: str, function: str | None) -> None:
    if not state.open:
        state.frames = 0
    if is_warning(prefix):
        state.severity = Severity.WARNING
    elif not state.frames and function in _TOP and not prefix.strip(" |") and state.severity == Severity.ERROR:
        state.severity = Severity.UNCAUGHT
    state.ignored |= not state.frames and function in _CLEAN_UP
    state.prefix = prefix[:_MAX_PREFIX]
    state.open = True
    state.after_frame = True
    state.stray_lines = 0
    state.frames += 1


def _take_other(state: _Traceback, line: Line) -> Raised | Literal["source"] | None:
    shared = _prefix_pattern(re.sub(r"\d+", "0", state.prefix.rstrip())).match(line.text)
    rest = line.text[shared.end() :] if shared else line.text
    body = rest.lstrip()
    indented = len(rest) - len(body) > len(state.prefix) - len(state.prefix.rstrip())
    if state.open and shared and indented and state.after_frame:
        return "source"
    follows_frame = state.open and state.after_frame and bool(shared)
    state.after_frame = False
    if match := _RAISED.match(body):
        module, name, colon = match.groups()
        usual = _USUAL_NAME.fullmatch(name) and (state.open or (colon == ":" and name != "Error"))
        # Another process's line can fall in the middle, so an unusual name must come right after the frames.
        if usual or (follows_frame and (_CAMEL.match(name) or (module and colon == ":"))):
            return _close(state, line, name, body)
    state.stray_lines += 1
    state.open &= state.stray_lines < _STRAY_LINES
    return None


def _close(state: _Traceback, line: Line, name: str, text: str) -> Raised:
    severity = state.severity
    if line.ranked and severity > Severity.WARNING and line.text.lstrip(" |").startswith(text):
        severity = Severity.FATAL
    bare = not state.open and state.relation == "first"
    raised = Raised(name, text, severity, state.relation, state.ignored, bare, stated_rank(state.prefix), state.local)
    state.open = False
    state.may_quote = text.partition(":")[2].rstrip().endswith(":")
    if _WRAPPER.search(text, 0, 300):
        state.relation = "inside"
    else:
        state.relation = "first"
        state.severity = Severity.ERROR
        state.ignored = False
        state.local = None
    return raised


@functools.lru_cache(maxsize=256)
def _prefix_pattern(prefix: str) -> re.Pattern[str]:
    """Matches a prefix with any numbers in the place of its zeros, and any width of padding."""
    return re.compile(r"\s*" * bool(prefix) + r"\s+".join(map(re.escape, prefix.split())).replace("0", r"\d+"))
