"""Turn an attempt's mentions and waits into candidate incidents, in the order of how much they explain. Pure."""

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from goodput.analysis.logs.deaths import WORKER_DIED
from goodput.analysis.logs.mentions import EXCEPTION, EXIT_CODE, LoggedError, Severity
from goodput.analysis.logs.nodes import expand
from goodput.ledger.accounting.summary import IncidentSummary
from goodput.ledger.events import Action
from goodput.monitors.hangs.waits import WaitAnalysis
from goodput.monitors.signatures import Finding, Remedy
from goodput.utils.console import format_ranks

FROM_LAUNCHERS = {"worker_failed", "terminated", "step_cancelled", "interrupted"}
"""Symptoms that say only that the job was ended."""

# Deaths that a process brings on itself after an error, as against a signal that needs no error before it.
_AFTER_AN_ERROR = {EXIT_CODE, "aborted", WORKER_DIED}
_BROKEN_PIPE = re.compile(r"ConnectionResetError|ConnectionRefusedError|BrokenPipeError|EOFError|.*signal: Terminated")

Precedence = Callable[[Finding], tuple[int, int]]

_ACTIONS: dict[Remedy, Action] = {
    "retry": "restart",
    "retry_once": "restart",
    "replace_node": "replace_node",
    "requeue": "requeue",
    "stop": "stop",
}
# Among root causes the first in the log wins, but these are printed after the errors that they explain,
_EXPLAINING = {"host_oom", "device_assert", "duplicate_gpu", "shm_full", "shm_too_small"}
# and these before the errors that explain them.
_VAGUE = {"cuda_error", "dataloader_died", "nccl_misuse"}
# An ambiguous error that points at the process or the node that prints it,
_LOCAL = {"link_error", "network_setup", "daemon_lost"}
# and one that does so unless other nodes print it too.
_LOCAL_IF_ALONE = {"ucx_error", "mpi_error"}
SHOWN_NODES = 8


def not_survived(mentions: Sequence[LoggedError], finished: bool) -> list[LoggedError]:
    """Those of an attempt's mentions that may have ended it. `finished` is the word of any of the job's logs."""
    left = [mention for mention in mentions if not _went_on(mention)]
    deaths = [mention for mention in left if mention.death and not _is_exit_noise(mention, finished)]
    if not deaths:
        left = [mention for mention in left if not _is_exit_noise(mention, finished)]
        return left if any(map(_shows_failure, left)) else []
    errors = [mention for mention in left if not mention.death and mention.severity > Severity.WARNING]
    explained = any(m.finding.causality != "symptom" and m.finding.kind != "preemption" for m in errors)
    if explained or not all(m.finding.cause in _AFTER_AN_ERROR for m in deaths if m.finding.causality != "symptom"):
        return left
    # The job died, and nothing else says why: what looked like progress was another rank's, or was buffered.
    waited = bool(victims(errors))
    kept = set(map(id, left))
    return [mention for mention in mentions if id(mention) in kept or _may_be_fatal(mention, waited)]


def own_failures(mentions: Sequence[LoggedError]) -> list[LoggedError]:
    """Discount what followed from a lost peer, a kill or the scheduler's notice. Such a death becomes a symptom."""
    waiting = victims(mentions)
    causes = {mention.finding.cause for mention in mentions}
    killed = any(m.death and m.finding.cause == "killed" and m.finding.causality != "symptom" for m in mentions)
    notices = _first_lines(m for m in mentions if m.finding.kind == "preemption" or m.finding.cause == "hangup")
    stops = _first_lines(filter(_tells_to_stop, mentions))
    explained = any(
        not m.death and m.finding.causality == "ambiguous" and m.severity > Severity.WARNING for m in mentions
    )
    ending = _first_lines(filter(_begins_the_end, mentions))

    def is_side_effect(error: LoggedError) -> bool:
        broken_pipe = killed and _BROKEN_PIPE.match(error.finding.line) is not None
        if error.finding.cause == EXCEPTION and broken_pipe:
            return True
        is_vague = error.finding.cause in (EXCEPTION, *_VAGUE, *_LOCAL_IF_ALONE) and error.finding.kind == "crash"
        return is_vague and _comes_after(error, stops)

    def is_secondary(death: LoggedError) -> bool:
        cause = death.finding.cause
        if notices or "interrupted" in causes or (death.rank is not None and death.rank in waiting):
            return True
        if _comes_after(death, stops):
            return True
        if cause == "aborted":  # on a C++ exception, whose message or whose report may carry no rank
            return explained or (bool(waiting) and (None in waiting or death.rank is None))
        if cause in ("killed", "terminated"):  # torchrun lists its deaths out of order, but says whom it killed
            return "exitcode" not in death.finding.line and _comes_after(death, ending)
        return cause == WORKER_DIED and "collective_timeout" in causes

    def weighed(mention: LoggedError) -> LoggedError:
        if mention.death and mention.finding.causality == "ambiguous" and is_secondary(mention):
            return replace(mention, finding=replace(mention.finding, causality="symptom"))
        return mention

    return [weighed(mention) for mention in mentions if not is_side_effect(mention)]


def victims(mentions: Iterable[LoggedError]) -> set[int | None]:
    """The ranks that lost a peer or waited for one, with None for any whose lines carry no rank."""
    return {
        mention.rank
        for mention in mentions
        if mention.finding.causality == "symptom"
        and not mention.death
        and mention.finding.cause not in FROM_LAUNCHERS
        and mention.severity > Severity.WARNING
    }


def _went_on(mention: LoggedError) -> bool:
    after = mention.aftermath
    if mention.severity == Severity.REPORTED:
        return False
    if after.habitual:
        return True
    if mention.finding.kind == "preemption":  # a job trains on for a while after the notice
        return after.sustained and after.finished
    if mention.severity == Severity.FATAL:
        return after.sustained and (after.by_writer or after.finished)
    if mention.severity == Severity.UNCAUGHT:
        return after.sustained
    # A batch script says `done` whatever became of its command, so that alone excuses little.
    return after.progressed or (after.finished and not mention.death and _is_minor(mention))


def _is_exit_noise(mention: LoggedError, finished: bool) -> bool:
    """Ranks leave at different times, and those that are left complain of it."""
    at_exit = mention.aftermath.at_exit and (
        not mention.death or mention.finding.cause in ("aborted", "step_cancelled")
    )
    return (at_exit or (finished and not mention.death)) and _is_minor(mention)


def _is_minor(mention: LoggedError) -> bool:
    finding = mention.finding
    vague = finding.causality != "root" or finding.cause == EXCEPTION
    grave = finding.kind in ("preemption", "gpu_fault") or finding.cause == "collective_timeout"
    return mention.severity == Severity.WARNING or (mention.severity == Severity.ERROR and vague and not grave)


def _shows_failure(mention: LoggedError) -> bool:
    if mention.finding.cause == EXCEPTION and not mention.raised and not mention.aftermath.last:
        return False  # programs print the name of an exception that they have caught
    if (
        mention.finding.cause in (EXCEPTION, "ucx_error")
        and mention.severity == Severity.ERROR
        and mention.aftermath.outlived
    ):
        return False
    if mention.raised and mention.aftermath.last:  # the job may wait for a thread that has died
        return True
    return mention.severity > Severity.WARNING or mention.finding.remedy == "replace_node"


def _may_be_fatal(mention: LoggedError, waited: bool) -> bool:
    if mention.severity >= Severity.UNCAUGHT:
        return not mention.death
    return mention.severity == Severity.ERROR and mention.raised and not (mention.aftermath.sustained or waited)


def _begins_the_end(mention: LoggedError) -> bool:
    """True if the launcher goes on to kill what is left of the job."""
    cause = mention.finding.cause
    if cause in ("cancelled", "step_cancelled"):
        return True
    return mention.severity == Severity.REPORTED and cause not in ("killed", "terminated")


def _tells_to_stop(mention: LoggedError) -> bool:
    """True for a scheduler's notice, and for a signal from outside to the launcher."""
    finding = mention.finding
    if finding.kind == "preemption" or finding.cause in ("hangup", "interrupted"):
        return True
    return finding.cause == "terminated" and "death signal" in finding.line


def _first_lines(mentions: Iterable[LoggedError]) -> dict[str, int]:
    """The number of the first mention's line, by file."""
    return {mention.file: mention.number for mention in reversed(list(mentions))}


def _comes_after(mention: LoggedError, lines: dict[str, int]) -> bool:
    return mention.number > lines.get(mention.file, mention.number)


class Tier(enum.IntEnum):
    """How much a candidate explains, most first."""

    ROOT = enum.auto()
    DEATH = enum.auto()
    """A process died in a way that names no cause, and not for want of a peer."""
    WAITS = enum.auto()
    """Dumps show who the others waited for."""
    TIME_LIMIT = enum.auto()
    """A hung job runs into its limit, so any fault comes first."""
    AMBIGUOUS = enum.auto()
    INSIDE = enum.auto()
    """Dumps show waits, but nobody absent."""
    SYMPTOM = enum.auto()
    EXIT = enum.auto()
    """A process exited with an error, and no message says why."""
    ENDED = enum.auto()
    """Only that the job was ended."""
    WARNING = enum.auto()


class Candidate(NamedTuple):
    """A possible incident."""

    tier: Tier
    incident: IncidentSummary
    mentions: Sequence[LoggedError] = ()


def from_mentions(mentions: Sequence[LoggedError], precedence: Precedence) -> list[Candidate]:
    """One candidate for each cause."""
    groups = defaultdict(list)
    for mention in sorted(mentions, key=lambda mention: precedence(mention.finding)):
        finding = mention.finding
        name = finding.line.partition(":")[0] if finding.cause == EXCEPTION else ""
        groups[finding.cause, finding.causality, name, mention.severity == Severity.WARNING].append(mention)
    # Lines of different files cannot be put in order, so there the table's order decides.
    files = {file: index for index, file in enumerate(dict.fromkeys(same[0].file for same in groups.values()))}

    def order(candidate: Candidate) -> tuple[int, ...]:
        first = candidate.mentions[0]
        if candidate.tier != Tier.ROOT:
            return (candidate.tier,)
        return candidate.tier, _root_cause_priority(candidate.mentions), files[first.file], first.number

    waiting = victims(mention for mention in mentions if mention.finding.cause == "peer_closed")
    return sorted((_candidate(same, waiting) for same in groups.values()), key=order)


def from_waits(analysis: WaitAnalysis, hosts: Mapping[int, str]) -> Candidate:
    desync = analysis.verdict == "mismatch"
    incident = IncidentSummary(
        kind="desync" if desync else "hang",
        cause="collective_mismatch" if desync else "absent_rank" if analysis.culprits else "stuck_collective",
        ranks=analysis.culprits,
        nodes=sorted({hosts[rank] for rank in analysis.culprits if rank in hosts}),
        action="stop" if desync else "restart",
        evidence=list(analysis.evidence),
    )
    return Candidate(Tier.WAITS if analysis.culprits else Tier.INSIDE, incident)


def who(mentions: Sequence[LoggedError]) -> tuple[list[int], list[str]]:
    """The ranks and nodes that the mentions are about."""
    ranks = sorted({mention.rank for mention in mentions if mention.rank is not None})
    return ranks, sorted({node for mention in mentions if mention.node for node in expand(mention.node)})


def peers(mentions: Sequence[LoggedError]) -> list[str]:
    """The nodes at the other end of the connections that failed."""
    return sorted({mention.peer for mention in mentions if mention.peer and mention.peer != mention.node})


def format_who(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    """As in `ranks 3-4 on n1`."""
    more = len(nodes) - SHOWN_NODES
    names = ", ".join(nodes[:SHOWN_NODES]) + (f" and {more:,} more" if more > 0 else "")
    return " on ".join(filter(None, [format_ranks(ranks) if ranks else "", names]))


def _candidate(same: Sequence[LoggedError], waiting: set[int | None]) -> Candidate:
    first = next((mention for mention in same if mention.rank is not None), same[0])
    finding, tier, (ranks, nodes) = first.finding, _tier(first), who(same)
    # The one rank that exited without having lost a peer is the peer that the others lost.
    if tier == Tier.EXIT and len(ranks) == 1 and waiting and None not in waiting:
        tier = Tier.DEATH
    if tier in (Tier.ROOT, Tier.TIME_LIMIT):
        # A mismatch is reported by whichever side notices it.
        blames = finding.kind not in ("desync", "preemption") and finding.cause != "hangup"
    else:
        is_local = finding.cause in _LOCAL or (finding.cause in _LOCAL_IF_ALONE and len(nodes) <= 1)
        own = first.death or finding.kind in ("gpu_fault", "hang") or is_local
        blames = own and finding.causality != "symptom"
    far_ends = peers(same) if finding.causality != "symptom" else []
    if len(far_ends) == 1 and len(set(nodes) - set(far_ends)) > 1:  # several nodes cannot reach the same one
        blames = False
    elif len(far_ends) > 1 and (hubs := _in_every_link(same)):
        far_ends = hubs
        blames = False
    elif far_ends:
        blames = True
    evidence = [f"{first.place}: {finding.line}"]
    if first.context and not first.death:
        evidence.append(f"raised as {first.context[0]}")
    if (ranks or nodes) and not blames and finding.cause != "interrupted":
        finish_note = ", as a symptom of a failure elsewhere" if tier == Tier.SYMPTOM else ""
        evidence.append(f"{finding.cause} was reported by {format_who(ranks, nodes)}{finish_note}")
    incident = IncidentSummary(
        kind=finding.kind,
        cause=finding.cause,
        planned=finding.kind == "preemption",
        ranks=ranks if blames else [],
        nodes=sorted({*far_ends, *(nodes if blames else [])}),
        action=_ACTIONS[finding.remedy],
        evidence=evidence,
    )
    return Candidate(tier, incident, same)


def _in_every_link(same: Sequence[LoggedError]) -> list[str]:
    """The one node that is at an end of each of several links that failed, if there is one."""
    links = {frozenset((mention.node, mention.peer)) for mention in same if mention.node and mention.peer}
    return sorted(frozenset.intersection(*links)) if len(links) > 1 else []


def _tier(mention: LoggedError) -> Tier:
    finding = mention.finding
    if (
        mention.severity == Severity.WARNING
        and finding.remedy != "replace_node"
        and finding.cause not in FROM_LAUNCHERS
    ):
        return Tier.WARNING
    if finding.causality == "root":
        return Tier.TIME_LIMIT if finding.cause == "time_limit" else Tier.ROOT
    if finding.cause == "interrupted":  # after any sign of the hang that somebody may have been ending
        return Tier.SYMPTOM
    if finding.causality == "symptom":
        return Tier.ENDED if mention.death or finding.cause in FROM_LAUNCHERS else Tier.SYMPTOM
    if finding.cause == EXIT_CODE:
        return Tier.EXIT
    return Tier.DEATH if mention.death else Tier.AMBIGUOUS


def _root_cause_priority(same: Sequence[LoggedError]) -> int:
    """Sorts root causes, before their order in the log does."""
    finding = same[0].finding
    if finding.remedy == "replace_node" or (finding.kind == "gpu_fault" and finding.cause not in _VAGUE):
        return 0
    if finding.cause in _EXPLAINING:
        return 1
    if finding.cause == EXCEPTION and all(mention.severity < Severity.UNCAUGHT for mention in same):
        return 4 if any(mention.raised for mention in same) else 5  # it may have been caught
    return 3 if finding.cause in _VAGUE else 2
