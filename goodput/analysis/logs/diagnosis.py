"""Weigh what a job's logs and dumps show, and name its incidents. Pure.

Each cause that the job did not survive is a candidate, and the strongest of an attempt's is the incident. A weaker
one is an incident of its own only if it is a root cause on other ranks; otherwise it is that incident's evidence.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from goodput.analysis.logs.advice import OUTAGE, RESTARTED
from goodput.analysis.logs.candidates import (
    Candidate,
    Precedence,
    Tier,
    format_who,
    from_mentions,
    from_waits,
    not_survived,
    own_failures,
    peers,
    victims,
    who,
)
from goodput.analysis.logs.job_files import LogScan
from goodput.analysis.logs.mentions import EXCEPTION, EXIT_CODE, LoggedError
from goodput.ledger.accounting.summary import IncidentSummary
from goodput.monitors.flight_recorder import Dump, members
from goodput.monitors.hangs.waits import SYNCHRONISING, WaitAnalysis, WaitGraph, analyse
from goodput.monitors.signatures import looks_transient
from goodput.utils.console import format_ranks

NOBODY = "the evidence names no rank or node"
UNKNOWN = "the cause is unknown"

_SHOWN_OTHERS = 4
_FEWEST_WAITERS = 3  # fewer may only have been the first to print, before the launcher ended the rest
_MISSED_BARRIER = re.compile(r"Ranks? (\d{1,7}(?:, \d{1,7})*) failed to pass monitoredBarrier")
_HINTS = {
    "killed": "SIGKILL most often means that the host ran out of memory",
    "terminated": "SIGTERM comes from outside: a scheduler, a container runtime or a person",
    "step_cancelled": "srun cancels a step when a task aborts, and so does scancel",
}
_DumpSets = Sequence[Mapping[int, Dump | None]]


def analyse_counters(dumps: Mapping[int, Dump]) -> WaitAnalysis:
    """Analyse the dumps that were rebuilt from the watchdog's lines."""
    analysis = analyse(dumps)
    if not analysis.culprits:  # too few ranks print their counters to say that all arrived
        return WaitAnalysis("none")
    note = "this is from the watchdog's counters; flight-recorder dumps would show waits in every group"
    return msgspec.structs.replace(analysis, evidence=[*analysis.evidence, note])


def analyse_dumps(given: Mapping[int, Dump | None], logged: set[int], victims: set[int | None]) -> WaitAnalysis:
    """Analyse dumps that were collected by hand, and perhaps after the collectives had timed out."""
    dumps = {rank: dump for rank, dump in given.items() if dump}
    listed = {runs for dump in dumps.values() for runs in dump.groups.values()}
    world = {rank for runs in listed for rank in members(runs)} or {*range(max(given)), *logged}
    lacking = (world | given.keys()) - dumps.keys()
    # With most of the dumps lacking, the likelier story is that they were not passed.
    if len(lacking) > len(dumps):
        analysis = analyse(_reopen(dumps, victims))
        note = f"only {len(dumps):,} of {len(dumps) + len(lacking):,} ranks' dumps were given; pass them all"
        return msgspec.structs.replace(analysis, evidence=[*analysis.evidence, note])
    return analyse(_reopen({**dict.fromkeys(lacking), **dumps}, victims))


def _reopen(dumps: Mapping[int, Dump | None], victims: set[int | None]) -> dict[int, Dump | None]:
    """Undo gloo's marking of a collective as done when it fails, where it cannot have finished."""
    reopened = dict(dumps)
    for rank, dump in dumps.items():
        if dump and dump.entries and (last := dump.entries[-1]).backend == "gloo" and last.done:
            entries = [*dump.entries[:-1], msgspec.structs.replace(last, done=False)]
            reopened[rank] = msgspec.structs.replace(dump, entries=entries)
    result = dict(dumps)
    for wait in WaitGraph(reopened, {}).waits:
        failed = victims.issuperset(wait.waiters) and not wait.finished
        differs = len({entry.op for entry in wait.arrived.values()}) > 1
        if failed or differs or (wait.absent and wait.entry.op in SYNCHRONISING):
            result.update({rank: reopened[rank] for rank in wait.waiters})
    return result


def diagnose(scan: LogScan, dump_sets: _DumpSets, precedence: Precedence) -> list[IncidentSummary]:
    """The incidents, the last attempt's and the best supported first; none if nothing shows a failure."""
    attempts: dict[int, list[LoggedError]] = defaultdict(list, {0: []})
    for mention in scan.mentions():
        attempts[mention.age].append(mention)
    incidents: list[IncidentSummary] = []
    for age, mentions in sorted(attempts.items()):
        mentions_left = own_failures(not_survived(mentions, scan.finished and not age))
        candidates = from_mentions(mentions_left, precedence)
        if not age:
            candidates += _waits(scan, dump_sets, mentions_left)
        found = _incidents(sorted(candidates, key=lambda candidate: candidate.tier), mentions_left, scan)
        recovered = scan.finished and all(incident.action == "none" for incident in incidents)
        for incident in found if age else ():
            incident.evidence.append(RESTARTED)
            incident.action = "none" if recovered else incident.action
        incidents += found
    return incidents


def _waits(scan: LogScan, dump_sets: _DumpSets, mentions: Sequence[LoggedError]) -> list[Candidate]:
    analyses = [analyse_dumps(dumps, scan.launchers.ranks, victims(mentions)) for dumps in dump_sets]
    if not analyses and mentions:
        counted = analyse_counters(scan.watchdogs().dumps())
        analyses = [counted if counted.culprits else _absent(scan, mentions)]
    return [
        from_waits(analysis, scan.launchers.hosts)
        for index, analysis in enumerate(analyses)
        if analysis.verdict != "none" and analysis not in analyses[:index]
    ]


def _absent(scan: LogScan, mentions: Sequence[LoggedError]) -> WaitAnalysis:
    """The ranks that a monitored barrier names, or the only one that did not time out in a collective."""
    for mention in mentions:
        if missed := _MISSED_BARRIER.search(mention.finding.line):
            ranks = sorted(map(int, missed[1].split(", ")))
            return WaitAnalysis("absent", culprits=ranks, evidence=[f"{mention.place}: {mention.finding.line}"])
    timeouts = [mention for mention in mentions if mention.finding.cause == "collective_timeout"]
    waiters, collective = scan.watchdogs().waiting_together()
    silent = scan.launchers.world() - waiters
    # With a file for each rank, the silent one's may just not have been passed.
    is_here = silent <= scan.launchers.ranks or len({mention.file for mention in timeouts}) < len(waiters)
    if len(silent) != 1 or len(waiters) < _FEWEST_WAITERS or not (timeouts and is_here) or silent & victims(timeouts):
        return WaitAnalysis("none")
    evidence = [
        f"{timeouts[0].place}: {format_ranks(waiters)} timed out in {collective}",
        f"{format_ranks(silent)} alone did not, so it never arrived; flight-recorder dumps would confirm that",
    ]
    return WaitAnalysis("absent", culprits=sorted(silent), evidence=evidence)


def _incidents(candidates: list[Candidate], mentions: Sequence[LoggedError], scan: LogScan) -> list[IncidentSummary]:
    if not candidates:
        return []
    incidents = _merge(candidates)
    first = incidents[0]
    tier = candidates[0].tier
    waiting = victims(mentions)
    deaths = [mention for mention in mentions if mention.death]
    if not first.planned and tier != Tier.EXIT and first.cause != "hangup":
        _add_exits(first, tier, deaths, waiting)
    if tier in (Tier.DEATH, Tier.EXIT, Tier.ENDED) and not first.planned:
        first.evidence += _unknown_cause(first, deaths)
    if first.cause == EXCEPTION and looks_transient(candidates[0].mentions[0].finding.line):
        first.evidence.append(OUTAGE)
    if tier > Tier.DEATH and not first.planned:
        first.evidence += _lost_peers(first, mentions)
    if any(death.aftermath.at_exit for death in deaths):
        first.evidence.append("the job had already said that it finished")
    if first.planned or first.cause in ("hangup", "interrupted"):
        return incidents
    if not first.ranks and not first.nodes:
        if not peers(mentions):
            first.evidence.append(NOBODY)
        unheard = scan.launchers.world() - waiting
        silent = unheard if len(unheard) < len(waiting) else scan.launchers.ranks - waiting
        if tier == Tier.SYMPTOM and silent and waiting and None not in waiting:
            first.evidence.append(f"look first at {format_ranks(silent)}, which reported no error")
    if tier != Tier.ROOT and first.kind != "desync" and not scan.has_kernel_log:
        first.evidence.append("kernel log not available, so an Xid or the OOM killer is not ruled out")
    return incidents


def _lost_peers(first: IncidentSummary, mentions: Sequence[LoggedError]) -> list[str]:
    """Name the nodes that others lost. One that lost a peer itself may only have gone down after it."""
    lost = [mention for mention in mentions if mention.peer and mention.finding.causality == "symptom"]
    named = [node for node in peers(lost) if node not in first.nodes]
    _, reporters = who(lost)
    if silent := [node for node in named if node not in reporters]:
        return [f"look first at {', '.join(silent)}, to which connections were lost"]
    return [f"connections were lost to {', '.join(named)}"] if named else []


def _merge(candidates: list[Candidate]) -> list[IncidentSummary]:
    kept = candidates[:1]
    first = kept[0].incident
    folded = 0
    named = set(first.nodes)
    has_symptom = kept[0].tier == Tier.SYMPTOM
    for candidate in candidates[1:]:
        tier, other, _ = candidate
        if other.cause == EXIT_CODE or tier == Tier.ENDED or (tier == Tier.SYMPTOM and has_symptom):
            continue
        # Two sets of dumps are two failures, even of one rank.
        related = [known.incident for known in kept if not tier == known.tier == Tier.WAITS]
        host = next((known for known in related if not set(known.ranks).isdisjoint(other.ranks)), None)
        # The kernel and Slurm know what happened, and often only the job's own output knows to whom.
        if not first.ranks and not first.planned and _can_locate(first, candidate):
            first.ranks, first.nodes, host = other.ranks, first.nodes or other.nodes, first
        apart = other.ranks or (other.nodes and first.nodes and set(other.nodes).isdisjoint(first.nodes))
        if host is None and apart and (tier == Tier.ROOT or (tier == Tier.WAITS and not first.planned)):
            kept.append(candidate)
        elif tier in (Tier.WAITS, Tier.INSIDE):
            (host or first).evidence += other.evidence
        elif tier == Tier.SYMPTOM:
            first.evidence += [line for line in other.evidence if line.startswith(f"{other.cause} was reported")]
            has_symptom = True
        elif (folded := folded + 1) <= _SHOWN_OTHERS or not named.issuperset(other.nodes):
            where = f" on {', '.join(other.nodes)}" if other.nodes else ""
            (host or first).evidence.append(f"also {other.cause}{where}: {other.evidence[0]}")
            named.update(other.nodes)
    return [candidate.incident for candidate in kept]


def _can_locate(first: IncidentSummary, candidate: Candidate) -> bool:
    tier, other, mentions = candidate
    if not other.ranks and (first.nodes or not other.nodes):
        return False
    if first.kind in ("node_lost", "desync"):  # what the other ranks printed is about themselves
        return tier == Tier.WAITS
    explained = first.kind == "gpu_fault" or any(m.death or m.finding.cause == "dataloader_died" for m in mentions)
    return tier in (Tier.DEATH, Tier.WAITS) or (tier == Tier.ROOT and explained)


def _add_exits(first: IncidentSummary, tier: Tier, deaths: Sequence[LoggedError], waiting: set[int | None]) -> None:
    """Add who the launcher says exited: as the culprit of an error that names nobody, or else as evidence."""
    exits = [death for death in deaths if death.finding.cause == EXIT_CODE and death.finding.causality != "symptom"]
    ranks, nodes = who([death for death in exits if death.rank is not None] or exits)
    # Ranks that lost a peer exit with the same code, and if their lines carry no rank they cannot be told apart.
    certain = None not in waiting or len(ranks) == len(nodes) == 1
    if tier == Tier.ROOT and certain and not first.ranks and first.kind not in ("node_lost", "desync"):
        if not first.nodes or not nodes or set(nodes) <= set(first.nodes):
            first.ranks, first.nodes = ranks, first.nodes or nodes
    elif tier == Tier.ROOT and first.ranks and not first.nodes:
        _, nodes = who(exits)
        first.nodes = nodes if len(nodes) <= len(first.ranks) and not waiting else []
    elif not first.ranks and not first.nodes:
        ranks, nodes = who([death for death in deaths if death.rank is not None] or deaths)
        if ranks or nodes:
            first.evidence.append(f"the launcher reported the end of {format_who(ranks, nodes)}")


def _unknown_cause(first: IncidentSummary, deaths: Sequence[LoggedError]) -> list[str]:
    hint = [_HINTS[first.cause]] if first.cause in _HINTS else []
    quoted = next((death.context for death in deaths if death.context), ())
    if not quoted:
        return [UNKNOWN, *hint]
    return [f"{UNKNOWN}; the output ends with:", *(f"| {line}" for line in quoted), *hint]
