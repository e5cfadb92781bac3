"""Fold one run's ledger into what happened to its nodes, and how long each thing took. Pure.

Not every fault counts against a node. A rank keeps its node from attempt to attempt, so a bug that one rank always
meets looks just like a bad node. Causes that are not listed here, such as exceptions, desyncs and running out of
memory, therefore blame none.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from goodput.ledger import events
from goodput.ledger.accounting.summary import IncidentSummary
from goodput.ledger.accounting.time import TimeAccounting
from goodput.ledger.events import Incident
from goodput.policy import BAD_LINKS, LONG_ATTEMPT

_HARDWARE_KINDS = frozenset({"node_lost", "gpu_fault"})
_HARDWARE_CAUSES = frozenset({"replicas_differ", "link_error", "unkillable_process", *BAD_LINKS.values()})
# The node's doing, or the code's.
_DOUBTFUL_CAUSES = frozenset(
    {"killed", "segfault", "illegal_instruction", "cuda_error", "watchdog_stuck", "device_stuck", "stopped_process"}
)

DAY = 86400.0


class NodeFault(NamedTuple):
    """A fault that counts against a node."""

    node: str
    cause: str


def is_hardware(incident: Incident) -> bool:
    return incident.kind in _HARDWARE_KINDS or incident.cause in _HARDWARE_CAUSES


def faults_by_node(incidents: Iterable[tuple[Incident, list[str]]]) -> Counter[NodeFault]:
    """Of one run. Each incident comes with those of its culprits that were at work, oldest first."""
    counted: Counter[NodeFault] = Counter()
    doubtful: defaultdict[tuple[str, tuple[int, ...]], list[tuple[float, str]]] = defaultdict(list)
    for incident, nodes in incidents:
        if incident.planned:
            continue
        if is_hardware(incident):
            counted.update(NodeFault(node, incident.cause) for node in nodes)
        elif incident.cause in _DOUBTFUL_CAUSES and len(nodes) == 1:
            doubtful[incident.cause, tuple(incident.ranks)].append((incident.time, nodes[0]))
    for (cause, ranks), faults in doubtful.items():
        if ranks and len({node for _, node in faults}) > 1:  # it followed the rank to another node
            continue
        last: dict[str, float] = {}
        for time, node in faults:
            if node not in last or time - last[node] >= LONG_ATTEMPT:  # a crash loop is one fault, met again
                counted[NodeFault(node, cause)] += 1
            last[node] = time
    return counted


@dataclass
class Interruption:
    """An incident that ended an attempt."""

    time: float
    event: events.Incident
    booked: IncidentSummary
    """The report's account of it."""
    was_active: list[str]
    """Those of its culprits that were at work."""
    waited: bool = False
    """The job had to wait for nodes, or be launched again."""
    restarted: bool = False
    recovered: bool = False
    """A step was done before anything else went wrong, so the downtime is that of a whole recovery."""

    @property
    def needs_node(self) -> bool:
        event = self.event
        return event.action != "restart" and not event.planned and (is_hardware(event) or self.moved)

    @property
    def moved(self) -> bool:
        return self.event.action in ("replace_node", "resize")

    def own_faults(self, domains: Mapping[str, str]) -> list[str]:
        """Of `was_active`, those that did not just go down with their domain."""
        return [node for node in self.was_active if domains.get(node) not in self.event.domains]


class Service(NamedTuple):
    """A node went out of service, or was seen in it."""

    time: float
    node: str
    serving: bool


@dataclass
class RunRecord:
    """What one run adds to the scorecard."""

    ended: float = 0.0
    seconds: float = 0.0
    """For which the job had its nodes."""
    size: int = 0
    """The most nodes in any attempt."""
    exposure: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Each node's seconds at work."""
    spare_seconds: float = 0.0
    covered_seconds: float = 0.0
    """With at least one spare."""
    names_spares: bool = False
    """True if the ledger records the nodes' states. A run without the launcher records none."""
    domains: dict[str, str] = field(default_factory=dict)
    """By node."""
    interruptions: list[Interruption] = field(default_factory=list)
    service: list[Service] = field(default_factory=list)
    launches: list[float] = field(default_factory=list)
    queues: list[float] = field(default_factory=list)
    checkpoint_writes: list[float] = field(default_factory=list)
    steps: int = 0
    step_seconds: float = 0.0
    snapshots: int = 0
    stall_seconds: float = 0.0


def fold(ledger: Iterable[events.Event]) -> RunRecord | None:
    """None if the ledger has no launch."""
    folder = _RecordBuilder()
    for event in ledger:
        folder.apply(event)
    return folder.finish()


class _RecordBuilder:
    def __init__(self) -> None:
        self._record = RunRecord()
        self._accounting = TimeAccounting()
        self._now: float | None = None
        self._skew = 0.0  # as in the accounting: added to a leader's clock that is behind the last one's
        self._active: dict[str, float] = {}  # since when
        self._spares: set[str] = set()
        self._states: dict[str, events.NodeState] = {}
        self._launched_at: float | None = None  # until the launch's first step
        self._open: Interruption | None = None
        self._stepping = False

    def apply(self, event: events.Event) -> None:
        self._accounting.apply(event)
        if isinstance(event, events.Launched):
            self._launched(event)
        if self._now is None:
            return
        record = self._record
        time = event.time + self._skew
        now = self._advance(self._now, time)
        match event:
            case events.Worked():
                self._worked(event, time)
            case events.Snapshotted():
                record.snapshots += 1
            case events.Checkpointed():
                record.checkpoint_writes.append(event.seconds)
            case events.NodeChanged():
                self._node_changed(event, now)
            case events.AttemptStarted():
                self._activate(event.nodes, now)
                self._stepping = False
                if self._open:
                    self._open.restarted = True
            case events.Waiting():
                self._activate([], now)
                if self._open:
                    self._open.waited = True
            case events.Incident() if event.action != "none":
                self._interrupted(event, time)
            case events.Ended():
                self._activate([], now)

    def finish(self) -> RunRecord | None:
        if self._now is None:
            return None
        self._activate([], self._now)
        self._record.ended = self._now
        return self._record

    def _advance(self, now: float, time: float) -> float:
        if time <= now:  # events are stamped with when they happened, and some are written late
            return now
        if self._active:
            self._record.seconds += time - now
            if self._spares:
                self._record.spare_seconds += (time - now) * len(self._spares)
                self._record.covered_seconds += time - now
        self._now = time
        return time

    def _launched(self, event: events.Launched) -> None:
        last = event.time if self._now is None else self._now
        self._now, self._skew = last, max(0.0, last - event.time)
        self._spares, self._states = set(), {}  # each leader names its own
        if event.takeover:
            return
        self._activate([], last)
        self._launched_at = event.time + self._skew
        if self._open and not self._open.waited and self._open.event.action == "requeue":
            self._record.queues.append(self._launched_at - last)
        if self._open:
            self._open.waited = True

    def _activate(self, nodes: list[str], now: float) -> None:
        record = self._record
        for node, since in self._active.items():
            record.exposure[node] += now - since
        record.service += [Service(now, node, True) for node in nodes if node not in self._active]
        record.size = max(record.size, len(nodes))
        self._active = dict.fromkeys(nodes, now)
        self._spares.difference_update(nodes)

    def _node_changed(self, event: events.NodeChanged, now: float) -> None:
        record = self._record
        before = self._states.get(event.node)
        record.names_spares, self._states[event.node] = True, event.state
        if event.domain:
            record.domains[event.node] = event.domain
        if event.state != "spare":
            self._spares.discard(event.node)
            return
        self._spares.add(event.node)
        if before == "active" and self._open and event.node in self._open.was_active:
            # It only became a spare, and so was never out of service.
            record.service = [s for s in record.service if s != (self._open.time, event.node, False)]
        record.service.append(Service(now, event.node, True))

    def _interrupted(self, event: events.Incident, time: float) -> None:
        was_active = [node for node in event.nodes if node in self._active]
        self._open = Interruption(time - event.undetected, event, self._accounting.incidents[-1], was_active)
        self._record.interruptions.append(self._open)
        if not event.planned and self._accounting.attempts > self._accounting.first_attempt:
            self._launched_at = None  # this launch's time to a first step would include a recovery
        if self._open.needs_node and is_hardware(event):
            for node in was_active:
                self._record.service.append(Service(self._open.time, node, False))
                if len(self._active) > 1:  # the last active node stands for the job, which goes on recovering
                    self._record.exposure[node] += max(time - self._active.pop(node), 0.0)

    def _worked(self, event: events.Worked, time: float) -> None:
        record = self._record
        record.stall_seconds += event.checkpoint
        if event.steps <= 0:
            return
        if self._stepping:  # an attempt's first steps are warm-up
            record.steps += event.steps
            record.step_seconds += event.seconds - event.checkpoint
        self._stepping = True
        if self._launched_at is not None:
            record.launches.append(max(time - event.seconds + event.seconds / event.steps - self._launched_at, 0.0))
            self._launched_at = None
        if self._open and self._open.restarted:
            self._open.recovered = True
            self._open = None
