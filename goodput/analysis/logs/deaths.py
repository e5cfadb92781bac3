"""Recognise a line that reports a process's death: a launcher's, a shell's, the kernel's or its own. Pure.

torchrun's and srun's reports also say where ranks ran, so `prefixes` reads those.
"""

import re
import signal
from typing import NamedTuple

from msgspec.structs import replace

from goodput.analysis.logs.mentions import EXIT_CODE, Severity, is_warning
from goodput.monitors.signatures import Finding, excerpt, signal_finding

WORKER_DIED = "worker_died"
"""The cause of a death that Ray reports, which gives neither signal nor exit code."""

MARKERS = (
    *("exit code", "exit status", "exitcode", "exit_code", "return code", "with code", "signal", "died", "dead"),
    *("killed", "segmentation fault", "segfault at", "aborted", "bus error", "illegal instruction", "terminated"),
    *("floating point exception", "terminate called", "Fatal Python error", "received at time", "traps: "),
    *("MPI_ABORT", "non-zero", "Process name: ", "BAD TERMINATION", "low on", "Evicted", "HYDRA_FULL_ERROR"),
    *(": error: ", "can't open file", "' failed", "ChildFailedError", " failure ", "process received SIG"),
    *("Hangup", " CANCELLED AT ", "Detected KeyboardInterrupt"),
)

# As Linux words them, whichever system reads the log.
_DESCRIPTIONS = {
    "Killed": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Hangup": signal.SIGHUP,
    "Aborted": signal.SIGABRT,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
}
_SAID = rf"(?P<said>{'|'.join(_DESCRIPTIONS)})"
_CODE = r"(?P<code>-?\d{1,3})\b"
_SIGNAL = r"(?P<signal>\d{1,2}\b|SIG[A-Z]+)"
_RANK = r"(?P<rank>\d{1,7})"
_PID = r"(?P<pid>\d{1,10})"
_NODE = r"(?P<node>[\w.-]{1,253})"
_OOM = Finding("host_oom", "root", "retry_once", "crash", "")
_EVICTED = Finding("evicted", "root", "requeue", "preemption", "")
_NODE_FAILURE = Finding("node_failure", "root", "replace_node", "node_lost", "")
_TERMINATED = Finding("terminated", "symptom", "retry", "crash", "")
_STEP_CANCELLED = Finding("step_cancelled", "symptom", "retry", "crash", "")
# What a terminal sends, when it closes and on Ctrl-C. People interrupt jobs that have hung, so that explains little.
_FROM_A_TERMINAL: dict[int, Finding] = {
    signal.SIGHUP: Finding("hangup", "root", "retry", "crash", "got SIGHUP, as when its terminal closes"),
    signal.SIGINT: Finding("interrupted", "symptom", "stop", "crash", "got SIGINT, as on Ctrl-C"),
}
_BAD_COMMAND = Finding("bad_command", "root", "stop", "crash", "")
_WORKER_DIED = Finding(WORKER_DIED, "ambiguous", "retry", "crash", "")


class Death(NamedTuple):
    """A report that a process died."""

    finding: Finding
    severity: Severity = Severity.REPORTED
    rank: int | None = None
    local: int | None = None
    node: str | None = None
    pid: int | None = None
    own: bool = False
    """The process that wrote the line is the one that died."""


class _Form(NamedTuple):
    """One way to report a death. The pattern's groups say how it died, unless `finding` does."""

    pattern: str
    severity: Severity = Severity.REPORTED
    finding: Finding | None = None
    own: bool = False


_FORMS = [
    # DeepSpeed and torch.distributed.launch quote their last worker's command, so its --local_rank means nothing.
    _Form(rf"exits with return code = {_CODE}"),
    _Form(r"Command .* died with <Signals\.\w+: (?P<signal>\d+)>", Severity.ERROR),
    _Form(rf"Command .*(?:python|torchrun|deepspeed|\.py\b).* non-zero exit status {_CODE}", Severity.ERROR),
    _Form(rf"process (?P<local>\d{{1,4}}) terminated with (?:signal {_SIGNAL}|exit code {_CODE})"),  # mp.spawn
    _Form(rf"(?:\[rank: {_RANK}\] )?Child process with PID {_PID} terminated with code {_CODE}"),  # Lightning
    _Form(rf"pdsh@\S+: {_NODE}: \w+ exited with exit code {_CODE}"),
    # Open MPI, MPICH and Intel MPI, then PALS.
    _Form(rf"process rank {_RANK} with PID \S+ on node {_NODE} exited on\b(?: signal {_SIGNAL})?"),
    _Form(rf"Process name: \[(?:\[\d+,\d+\]|\S+@\d+),{_RANK}\]"),
    _Form(rf"MPI_ABORT was invoked on rank {_RANK}"),
    _Form(rf"(?:KILLED BY SIGNAL: |EXIT STRING: .*\(signal ){_SIGNAL}"),
    _Form(r"processes exited with non-zero status|BAD TERMINATION OF|^a non-zero exit code"),
    _Form(rf"(?:{_NODE}: )?\brank {_RANK} (?:died from signal {_SIGNAL}|exited with code {_CODE})"),
    # Ray runs a task again when its worker dies, so the job may go on.
    _Form(r"killed due to (?:memory pressure|the node running low on memory)", Severity.ERROR, _OOM),
    _Form(r"has been marked dead because|NodeDiedError|its node has died", Severity.ERROR, _NODE_FAILURE),
    _Form(
        r"(?:actor|worker) died unexpectedly|A worker died or was killed|its worker process has died",
        Severity.ERROR,
        _WORKER_DIED,
    ),
    _Form(r"Job '[^']*' failed"),
    # Kubernetes.
    _Form(r"\bOOMKilled\b(?!\W+false)", finding=_OOM),
    _Form(r"The node was low on resource|Reason: +Evicted", finding=_EVICTED),
    # The kernel, then shells.
    _Form(rf"\[{_PID}\]: (?P<said>segfault) at ", Severity.UNCAUGHT),
    _Form(rf"traps: .*\[{_PID}\] (?:trap )?(?P<said>general protection|invalid opcode)", Severity.UNCAUGHT),
    _Form(rf"(?:: line \d+: +{_PID} |^\[\d+\][+-]? +(?:\d+ )?){_SAID}\b", Severity.UNCAUGHT),
    _Form(rf"(?:^\s*|\]){_SAID}(?: \(core dumped\).*)?\s*$", Severity.UNCAUGHT),
    # A process's last words.
    _Form(rf"Fatal Python error: (?:{_SAID})?", Severity.UNCAUGHT, own=True),
    _Form(
        rf"(?:Caught signal|\] Signal: [\w ]+ \(|\*\*\*) ?{_SIGNAL}(?: \(|\)| received at)", Severity.ERROR, own=True
    ),
    _Form(r"(?P<said>terminate called) ", Severity.ERROR, own=True),
    _Form(r"^\S+\.py: error: |python[\d.]*: can't open file", Severity.UNCAUGHT, _BAD_COMMAND, own=True),
    _Form(r"Detected KeyboardInterrupt, attempting", Severity.UNCAUGHT, _FROM_A_TERMINAL[signal.SIGINT], own=True),
    _Form(r"Test (?:NCCL|CUDA) failure", Severity.UNCAUGHT, own=True),
    _Form(r"HYDRA_FULL_ERROR=1 for a complete|ChildFailedError:", Severity.UNCAUGHT),
    # A launcher that is told to stop.
    _Form(rf"Received (?:Signals\.)?{_SIGNAL} death signal", finding=_TERMINATED),
    _Form(rf"SignalException: Process \d+ got signal: {_SIGNAL}", finding=_TERMINATED),
    _Form(rf"Main process received {_SIGNAL}, exiting", finding=_TERMINATED),
    _Form(r"STEP \S+ ON \S+ CANCELLED AT \S+ \*\*\*", Severity.ERROR, _STEP_CANCELLED),
    _Form(r"^s(?:run|batch): error: (?:Unable to|.*(?:launch|submission) failed)", Severity.UNCAUGHT),
]
# Any other mention of an exit code, such as a container runtime's or a wrapper script's.
_LOOSE_FORMS = [
    _Form(rf"(?i:\bexit(?:ed)?(?: with)?(?: exit)?[ _]?(?:code|status)\W{{1,8}}?){_CODE}", Severity.ERROR),
    _Form(rf"(?i:(?:killed|terminated) (?:by|with) signal ){_SIGNAL}", Severity.ERROR),
]
_PATTERNS = {form.pattern: re.compile(form.pattern) for form in _FORMS + _LOOSE_FORMS}
_OTHER_WORDS = {
    "segfault": signal.SIGSEGV,
    "general protection": signal.SIGSEGV,
    "invalid opcode": signal.SIGILL,
    "terminate called": signal.SIGABRT,
}
# Libraries run these, and go on if they fail.
_TOOL = re.compile(r"(?<![\w/.-])(?:git|nvcc|gcc|cc|ld|ninja|cmake|pip|nvidia-smi|lscpu)(?![\w/.-])")
_NO_SUCH_COMMAND = 127
_LONG_LINE = 8000


def read_death(text: str, raised: bool) -> Death | None:
    """The death that a line reports, if it does. A `raised` exception may be about any program that the job ran."""
    if len(text) > _LONG_LINE:  # a long command is quoted in the middle
        text = text[: _LONG_LINE // 2] + text[-_LONG_LINE // 2 :]
    for form in _FORMS if raised or _TOOL.search(text) else _FORMS + _LOOSE_FORMS:
        if not (match := _PATTERNS[form.pattern].search(text)):
            continue
        found = match.groupdict()
        code = _exit_code(found)
        if code == 0 or (form.severity == Severity.ERROR and not form.finding and is_warning(text)):
            return None
        shown = excerpt(text, match.start() if form.finding else match.end())
        is_settled = form.finding and -(code or 0) not in _FROM_A_TERMINAL
        finding = replace(form.finding, line=shown) if form.finding and is_settled else exit_finding(code, shown)
        rank, local, pid = (int(digits) if (digits := found.get(name)) else None for name in ("rank", "local", "pid"))
        return Death(finding, form.severity, rank, local, found.get("node"), pid, form.own)
    return None


def exit_finding(code: int | None, line: str) -> Finding:
    """What an exit code says. A negative one is a signal, and None is not known."""
    if signum := _signal_behind(code or 0):
        finding = _FROM_A_TERMINAL.get(signum) or signal_finding(signum)
        return replace(finding, line=f"{finding.line}: {line}")
    if code == _NO_SUCH_COMMAND:
        return replace(_BAD_COMMAND, line=f"a command or a library was not found: {line}")
    return Finding(EXIT_CODE, "ambiguous", "retry", "crash", line)


def described_code(description: str) -> int | None:
    """The exit code for words such as `Segmentation fault`."""
    signum = _DESCRIPTIONS.get(description) or _OTHER_WORDS.get(description)
    return -signum if signum else None


def _exit_code(found: dict[str, str | None]) -> int | None:
    if code := found.get("code"):
        return int(code)
    if name := found.get("signal"):
        return -int(name) if name.isdigit() else -signal.Signals.__members__.get(name, 0) or None
    return described_code(found.get("said") or "")


def _signal_behind(code: int) -> int | None:
    """A shell passes a signal on as 128 + N, and a launcher that exits with -N gives 256 - N."""
    if code < 0:
        return -code
    if 128 < code < 160:
        return code - 128
    return 256 - code if code != 255 and 256 - code in _DESCRIPTIONS.values() else None  # 255 is exit(-1)
