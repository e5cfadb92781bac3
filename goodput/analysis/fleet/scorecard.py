"""Add up the records of runs: the shape of `goodput fleet --format json`. Pure.

A suspect is a node that fails significantly more often than the others. If all nodes are alike, each fault falls on a
node in proportion to its time at work. So, whatever the failure rate, a node's share of the faults is binomial, and its
tail is an exact test. It only compares nodes with each other: it finds nothing if all are equally bad, and little among
two or three.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from goodput.analysis.fleet.record import DAY, Interruption, NodeFault, RunRecord, faults_by_node
from goodput.analysis.fleet.runs import Runs, Unreadable
from goodput.ledger.events import LEADER_KILLED, IncidentKind
from goodput.scheduler.kubernetes import machine_of

FALSE_ALARM_RATE = 0.05
"""The chance that any node of a sound cluster is named."""
# A node's exposure ends at the fault that retires it, which can make one early fault look like a high rate.
_FEWEST_FAULTS = 2


class Outlier(NamedTuple):
    """A node with more faults than chance explains."""

    node: str
    expected: float
    """The faults that it would have had, were it like the nodes that it was compared with."""
    p_value: float
    """Corrected for the number of nodes."""


def outliers(faults: Mapping[str, int], exposure: Mapping[str, float]) -> list[Outlier]:
    """Worst first. Each one found is set aside, so that a very bad node does not hide a bad one."""
    rest = {node: seconds for node, seconds in exposure.items() if seconds > 0}
    found: list[Outlier] = []
    while candidates := [node for node in faults if node in rest and faults[node] >= _FEWEST_FAULTS]:
        total = sum(faults.get(node, 0) for node in rest)
        seconds = math.fsum(rest.values())
        tail, node = min((binomial_tail(faults[node], total, rest[node] / seconds), node) for node in candidates)
        # Holm's correction, under which no later node is more certain than an earlier one.
        p_value = max(tail * len(rest), found[-1].p_value if found else 0.0)
        if p_value > FALSE_ALARM_RATE:
            break
        found.append(Outlier(node, total * rest.pop(node) / seconds, p_value))
    return found


def binomial_tail(least: int, trials: int, chance: float) -> float:
    """The probability of `least` successes or more."""
    if least <= 0 or chance >= 1:
        return 1.0
    tail = 0.0
    for count in range(least, trials + 1):
        ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
        term = math.exp(ways + count * math.log(chance) + (trials - count) * math.log1p(-chance))
        tail += term
        if count > trials * chance and term <= tail * 1e-17:
            break
    return min(tail, 1.0)


class Durations(msgspec.Struct):
    """Summary statistics of some durations."""

    count: int
    mean_seconds: float
    median_seconds: float
    p90_seconds: float
    max_seconds: float


class CauseCount(msgspec.Struct):
    """The interruptions that had one cause."""

    kind: IncidentKind
    cause: str
    planned: bool
    count: int
    downtime_seconds: float


class Failures(msgspec.Struct):
    """Unplanned interruptions. The means are null until there is one."""

    count: int
    mean_seconds_between: float | None
    """Of a job's time with its nodes."""
    mean_node_days_between: float | None
    per_1000_node_days: float | None


class Times(msgspec.Struct):
    """How long each part of a recovery took. A field is null if that never happened."""

    launch: Durations | None
    """From the start of `goodput run` to the end of the first step."""
    detection: Durations | None
    restart: Durations | None
    """From a fault until steps ran on the same nodes. Recoveries that waited or were cut short are left out."""
    failover: Durations | None
    """As `restart`, but on other nodes."""
    queue: Durations | None
    """From a requeue to the next launch."""
    repair: Durations | None
    """An upper bound, since a node may be mended and idle."""


class SpareCover(msgspec.Struct):
    """How often a spare was needed, and how often there was one."""

    needed: int
    """Failures after which the job could not go on with the same nodes."""
    covered: int
    time_ratio: float | None
    """The share of the jobs' time with at least one spare."""
    node_days: float | None


class NodeScore(msgspec.Struct):
    """One node's faults and its time in service."""

    name: str
    faults: int
    node_days: float
    causes: dict[str, int]


class Suspect(NodeScore):
    """A node that fails more often than chance explains."""

    expected_faults: float
    p_value: float


class DomainScore(msgspec.Struct):
    """One rack or NVLink domain."""

    name: str
    nodes: int
    node_days: float
    outages: int
    """Incidents in which several of its nodes failed together. They count against none of those nodes."""
    node_faults: int


class Scorecard(msgspec.Struct, kw_only=True):
    """The output of `goodput fleet`."""

    format: int = 1
    runs: int
    unreadable: list[Unreadable]
    nodes: int
    job_seconds: float
    node_days: float
    """At work; spares are counted apart."""
    interruptions: list[CauseCount]
    failures: Failures
    times: Times
    spares: SpareCover
    nodes_not_back: list[str]
    """Out of service when last seen, and so in no repair time."""
    faulty_nodes: list[NodeScore]
    false_alarm_rate: float = FALSE_ALARM_RATE
    suspects: list[Suspect]
    domains: list[DomainScore]
    """Worst first."""


def score(runs: Runs) -> Scorecard:
    records = runs.records
    interruptions = [each for record in records for each in record.interruptions]
    failures = [each for each in interruptions if not each.event.planned]
    exposure: defaultdict[str, float] = defaultdict(float)
    for record in records:
        for node, worked in record.exposure.items():
            exposure[machine_of(node)] += worked
    seconds = sum(record.seconds for record in records)
    node_days = sum(exposure.values()) / DAY
    repairs, not_back = repair_times(records)
    faulty = _faulty_nodes(records, exposure)
    return Scorecard(
        runs=len(records),
        unreadable=runs.unreadable,
        nodes=len(exposure),
        job_seconds=seconds,
        node_days=node_days,
        interruptions=_by_cause(interruptions),
        failures=Failures(
            count=len(failures),
            mean_seconds_between=seconds / len(failures) if failures else None,
            mean_node_days_between=node_days / len(failures) if failures else None,
            per_1000_node_days=1000 * len(failures) / node_days if node_days else None,
        ),
        times=Times(
            launch=_durations(time for record in records for time in record.launches),
            detection=_durations(detection_times(records)),
            restart=_durations(each.booked.downtime_seconds or 0.0 for each in recoveries(records, moved=False)),
            failover=_durations(each.booked.downtime_seconds or 0.0 for each in recoveries(records, moved=True)),
            queue=_durations(time for record in records for time in record.queues),
            repair=_durations(repairs),
        ),
        spares=_spare_cover(records, failures),
        nodes_not_back=not_back,
        faulty_nodes=list(faulty.values()),
        suspects=[
            Suspect(**msgspec.structs.asdict(faulty[found.node]), expected_faults=found.expected, p_value=found.p_value)
            for found in outliers({name: node.faults for name, node in faulty.items()}, exposure)
        ],
        domains=domain_scores(records),
    )


def domain_scores(records: Sequence[RunRecord]) -> list[DomainScore]:
    machines: defaultdict[str, set[str]] = defaultdict(set)
    seconds: defaultdict[str, float] = defaultdict(float)
    faults: Counter[str | None] = Counter()
    for record in records:
        for node, domain in record.domains.items():
            machines[domain].add(machine_of(node))
            seconds[domain] += record.exposure.get(node, 0.0)
        domain_of = {machine_of(node): domain for node, domain in record.domains.items()}
        faults.update(domain_of.get(fault.node) for fault in _node_faults(record).elements())
    outages = Counter(domain for record in records for each in record.interruptions for domain in each.event.domains)
    scores = [DomainScore(n, len(machines[n]), seconds[n] / DAY, outages[n], faults[n]) for n in machines]
    return sorted(scores, key=lambda domain: (-domain.outages, -domain.node_faults, domain.name))


def recoveries(records: Iterable[RunRecord], *, moved: bool) -> list[Interruption]:
    """Failures that were recovered from with the nodes at hand: on the same ones, or on others."""
    failures = (each for record in records for each in record.interruptions if not each.event.planned)
    whole = (each for each in failures if each.recovered and not each.waited and each.event.cause != LEADER_KILLED)
    return [each for each in whole if each.moved == moved]


def detection_times(records: Iterable[RunRecord]) -> list[float]:
    """A job that was killed whole had nothing left to detect it."""
    incidents = (each.event for record in records for each in record.interruptions)
    return [event.undetected for event in incidents if not event.planned and event.cause != LEADER_KILLED]


def repair_times(records: Iterable[RunRecord]) -> tuple[list[float], list[str]]:
    """From each fault that took a node out until any run had the node again; and the nodes that none has had."""
    out: dict[str, float] = {}
    times = []
    for time, node, serving in sorted(each for record in records for each in record.service):
        if not serving:
            out.setdefault(machine_of(node), time)
        elif machine_of(node) in out:
            times.append(time - out.pop(machine_of(node)))
    return times, sorted(out)


def _durations(seconds: Iterable[float]) -> Durations | None:
    if not (ordered := sorted(seconds)):
        return None
    p90 = ordered[math.ceil(0.9 * len(ordered)) - 1]
    return Durations(len(ordered), statistics.fmean(ordered), statistics.median(ordered), p90, ordered[-1])


def _by_cause(interruptions: Iterable[Interruption]) -> list[CauseCount]:
    downtimes: defaultdict[tuple[IncidentKind, str, bool], list[float]] = defaultdict(list)
    for each in interruptions:
        downtimes[each.event.kind, each.event.cause, each.event.planned].append(each.booked.downtime_seconds or 0.0)
    causes = [CauseCount(*key, len(seconds), sum(seconds)) for key, seconds in downtimes.items()]
    return sorted(causes, key=lambda cause: (cause.planned, -cause.count, cause.kind, cause.cause))


def _spare_cover(records: Sequence[RunRecord], failures: Iterable[Interruption]) -> SpareCover:
    needed = [each for each in failures if each.needs_node and each.event.action != "stop"]
    known = [record for record in records if record.names_spares]
    seconds = sum(record.seconds for record in known)
    return SpareCover(
        needed=len(needed),
        covered=sum(each.event.action == "replace_node" and not each.waited for each in needed),
        time_ratio=sum(record.covered_seconds for record in known) / seconds if seconds else None,
        node_days=sum(record.spare_seconds for record in known) / DAY if known else None,
    )


def _node_faults(record: RunRecord) -> Counter[NodeFault]:
    return faults_by_node(
        (each.event, sorted(set(map(machine_of, each.own_faults(record.domains))))) for each in record.interruptions
    )


def _faulty_nodes(records: Iterable[RunRecord], exposure: Mapping[str, float]) -> dict[str, NodeScore]:
    causes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for (node, cause), count in _node_faults(record).items():
            causes[node][cause] += count
    nodes = [
        NodeScore(name, own.total(), exposure[name] / DAY, dict(own.most_common())) for name, own in causes.items()
    ]
    return {node.name: node for node in sorted(nodes, key=lambda node: (-node.faults, node.name))}
