"""One error in a log: what it says, who it is about, how grave it looks, and what the job did next."""

import enum
import re

import msgspec

from goodput.monitors.signatures import Finding

EXCEPTION = "exception"
"""The cause of a traceback that no signature knows."""
EXIT_CODE = "exit_code"
"""The cause of a death of which only the exit code is known, or not even that."""

# The kernel, the driver or NCCL's watchdog prints these, and the script has no say in what follows.
_BEYOND_CATCHING = {
    "host_oom",
    "illegal_memory_access",
    "device_assert",
    "collective_timeout",
    "node_failure",
    "mpi_error",
}
# NCCL's `[Rank N]` counts within a process group, so it is taken only for the default one.
_RANK = re.compile(
    r"(?:Error|Exception): \[?[Rr]ank (\d{1,7})[:,]|Rank (\d{1,7}), node |on rank (\d{1,7}) at iteration"
    r"|(?:\(default_pg\)|\[PG 0) Rank (\d{1,7})\]|(?<![\w-])\[(?:rank|RANK)[ :=_]*(\d{1,7})\]"
)
_LOGGED_AS_WARNING = re.compile(
    r"(?<!NCCL )\bWARN(?:ING)?\b|\b[Ww]arning\b ?[:\]]|\w+Warning: |(?:^|[\[ :])W\d{3,4} \d\d:|\[W |NCCL INFO"
)
_HANDLED = re.compile(
    r"\bretrying\b|will (?:be )?retr(?:y|ied)|\bretry in \d|trying again|\bskipping\b|fall(?:ing)? back", re.IGNORECASE
)


class Severity(enum.IntEnum):
    """How surely a line means that its writer died."""

    WARNING = enum.auto()
    """Logged as a warning, said to be retried, or raised in a thread."""
    ERROR = enum.auto()
    """Printed, perhaps by code that caught it."""
    UNCAUGHT = enum.auto()
    """It reached the top of a program, which may have been a helper of the job's."""
    FATAL = enum.auto()
    """It reached the top of a rank."""
    REPORTED = enum.auto()
    """A launcher says that a worker is dead."""


class ProgressAfterError(msgspec.Struct, frozen=True):
    """What a log shows of the job around an error."""

    progressed: bool = False
    """Progress follows, though it may have been printed earlier and buffered."""
    sustained: bool = False
    """More progress follows than a buffer or a rank that is a step behind can explain."""
    by_writer: bool = False
    """Some of it is from the error's own writer."""
    finished: bool = False
    """The job said afterwards that it had finished."""
    at_exit: bool = False
    """It had said so before."""
    last: bool = False
    """The log ends within a few lines."""
    outlived: bool = False
    """The log goes on for longer than a job takes to die."""
    habitual: bool = False
    """The job has trained on after the same error before."""


class LoggedError(msgspec.Struct, kw_only=True):
    """A finding, and who it is about."""

    finding: Finding
    file: str
    number: int
    """Of the line."""
    severity: Severity = Severity.ERROR
    rank: int | None = None
    node: str | None = None
    peer: str | None = None
    """The node at the other end of a connection that failed."""
    pid: int | None = None
    death: bool = False
    """It says that a process died, as against what the process printed."""
    raised: bool = False
    """It ends a traceback that was not logged as a warning."""
    context: tuple[str, ...] = ()
    """For a death, the lines before it; for an exception, the one that wraps it."""
    aftermath: ProgressAfterError = ProgressAfterError()
    age: int = 0
    """How many attempts followed its own."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


def stated_rank(text: str) -> int | None:
    """The global rank that a message says it is from."""
    match = _RANK.search(text, 0, 1000)
    return int(match[match.lastindex or 0]) if match else None


def printed_severity(finding: Finding, line: str) -> Severity:
    """For a line that matched a signature and is no exception."""
    if is_warning(line):
        return Severity.WARNING
    return Severity.UNCAUGHT if finding.kind == "gpu_fault" or finding.cause in _BEYOND_CATCHING else Severity.ERROR


def is_warning(text: str) -> bool:
    """True if the line is logged as a warning, or says that the error is being handled."""
    return bool(_LOGGED_AS_WARNING.search(text, 0, 200) or _HANDLED.search(text, 0, 2000))
