"""Work out why one worker failed, from its exception, its stderr, its signal and the kernel log. Pure."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from goodput.harness.protocol.reports import WorkerFailed
from goodput.harness.protocol.worker import Raised
from goodput.monitors.signatures import Finding, Signatures, looks_transient, signal_finding

UNKNOWN_EXIT = 256
"""Stands for the exit code of a worker that was not the agent's child, and has not said how it ended."""

# NCCL calls its errors warnings.
_WARNING = re.compile(r"(?<!NCCL )\bWARN(?:ING)?\b|Warning\b|\bwarning:|(?i:\b(?:retrying|will retry|ignored)\b)")
_DIGITS = re.compile(r"\d+")
_MAY_PASS = ("exception", "exit_code", "stale_file_handle", "dataloader_timeout")


class ExitEvidence(NamedTuple):
    """What a worker left behind."""

    pid: int
    raised: Raised | None
    code: int | None
    stderr: str
    """Its end, without what the worker survived."""
    kernel_log: Sequence[str] | None


class FailureCause(NamedTuple):
    """Why a worker failed, and the lines that show it."""

    finding: Finding
    what: str
    signature: str
    evidence: list[str]
    is_transient: bool
    """It looks like an outage elsewhere, which will pass."""

    def report(
        self, attempt: int, rank: int, at: float, step: int | None, raised: Raised | None, *, shown: bool
    ) -> WorkerFailed:
        return WorkerFailed(
            attempt=attempt,
            rank=rank,
            at=at,
            step=step,
            finding=self.finding,
            what=self.what,
            signature=self.signature,
            traceback=raised.traceback if raised else "",
            shown=shown,
            evidence=self.evidence,
            is_transient=self.is_transient,
        )


def not_survived(earlier: str, latest: str) -> str:
    """The latest lines, without warnings and without those that were printed earlier too, with any numbers."""
    survived = set(_DIGITS.sub("", earlier).splitlines())
    lines = (line for line in latest.splitlines() if not _WARNING.search(line))
    return "\n".join(line for line in lines if _DIGITS.sub("", line) not in survived)


def find_cause(left: ExitEvidence, signatures: Signatures) -> FailureCause:
    raised = left.raised
    code = left.code
    if raised and raised.traceback:
        own = Finding("exception", "root", "retry_once", "crash", raised.summary)
        finding = signatures.classify(raised.traceback) or own
        what = f"raised {raised.summary}"
        signature = f"{raised.name} at {raised.place}"
    elif code is not None and code < 0:
        own = signal_finding(-code)
        printed = signatures.classify(left.stderr)
        finding = printed if printed and _explains_signal(printed, -code) else own
        what = f"was {own.line}"
        signature = own.line
    else:
        what = "ended without running its exit handlers" if code == UNKNOWN_EXIT else f"exited with code {code}"
        what = f"called sys.exit ({raised.summary})" if raised else what
        own = Finding("exit_code", "root", "retry_once" if raised else "retry", "crash", what)
        finding = signatures.classify(left.stderr) or own
        signature = f"{what} at {raised.place if raised else ''}"
    if raised and raised.non_retryable and finding.causality != "symptom":
        finding = replace(finding, remedy="stop")
    elif finding.kind == "desync":  # it may depend on timing, and a warm restart is a cheap way to find out
        finding = replace(finding, remedy="retry_once")

    evidence = [] if finding is own else [finding.line]
    # The kernel's word on a GPU or on this very process outranks what the process made of it.
    relevant = [line for line in left.kernel_log or () if "NVRM" in line or f"process {left.pid} " in line]
    if (kernel := signatures.classify("\n".join(relevant))) and kernel.causality == "root":
        evidence.append(f"kernel log: {kernel.line}")
        if kernel.remedy == "replace_node" or finding.causality != "root":
            finding = kernel
    elif left.kernel_log is None and (finding.causality == "ambiguous" or finding.kind == "gpu_fault"):
        evidence.append("kernel log: not available")
    printed_error = raised.traceback if raised and raised.traceback else left.stderr
    is_transient = finding.cause in _MAY_PASS and finding.remedy != "stop" and looks_transient(printed_error)
    return FailureCause(finding, what, signature, evidence, is_transient)


def _explains_signal(printed: Finding, number: int) -> bool:
    """A process aborts because of what it printed. Other signals come from outside, or from a fault in its code."""
    if number == signal.SIGTERM:
        return printed.causality != "root" or printed.kind in ("preemption", "node_lost")
    return number == signal.SIGABRT or (printed.causality == "root" and printed.kind == "gpu_fault")
