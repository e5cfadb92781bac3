"""Take one job through one history of faults, as the leader would. Pure.

What follows each fault is decided by `policy.decide`. Only the passing of time is modelled here.

A seed always gives the same history. Every strategy meets the same histories, so a difference between two is not the
luck of the draw.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from random import Random
from typing import Literal, NamedTuple

from goodput import policy
from goodput.analysis.fleet.record import DAY
from goodput.analysis.planner.inputs import Inputs
from goodput.analysis.planner.nodes import SimBlockPool, SimNodePool
from goodput.analysis.planner.trace import FaultTrace, Outage
from goodput.errors import UsageError
from goodput.ledger.events import RestartHistory
from goodput.scheduler.pool import NodeRange

# Of Llama 3's 356 failures of hardware, 268 were of a GPU. The others are taken to silence the whole node.
_GPU_SHARE = 0.75
# The error of a mean falls with the faults behind it: with this many, to 1% of the time that is lost.
_FAULTS_WANTED = 10_000
_MOST_TRIALS = 500
_MOST_FAULTS = 100_000
_NODES_PER_FAULT = 100  # seating this many nodes takes about as long as simulating one fault

CATEGORIES = ("productive", "checkpoint", "lost_work", "detection", "restart", "waiting")
# How long a leader that is short of a node waits for one: where nodes can rejoin, and in Slurm.
_TIMEOUT = {True: 600.0, False: 60.0}
_FAULTS = {
    "crash": policy.Fault("crash", "simulated", ""),
    "gpu_fault": policy.Fault("gpu_fault", "simulated", "", "replace_node", nodes=["simulated"]),
    "node_lost": policy.Fault("node_lost", "simulated", "", "replace_node", nodes=["simulated"]),
}
_REQUEUED = {what: replace(fault, remedy="requeue") for what, fault in _FAULTS.items()}


class SimEvent(NamedTuple):
    """A simulated fault or repair."""

    time: float
    what: Literal["gpu_fault", "node_lost", "repair", "crash", "planned"]
    node: int = -1


def histories(inputs: Inputs, trace: FaultTrace | None) -> Iterator[list[SimEvent]]:
    """One for each trial, oldest first. Trials of a trace differ in which of the cluster's nodes the job is given."""
    per_node = inputs.duration / DAY / 1000
    expected = len(trace.outages) if trace else inputs.cluster_nodes * inputs.failure_rate * per_node
    expected += inputs.nodes * inputs.crash_rate * per_node + inputs.planned_rate * inputs.duration / DAY
    expected += inputs.cluster_nodes * inputs.domain_failure_rate * per_node  # an event for each node of the domain
    if expected > _MOST_FAULTS:
        raise UsageError(
            f"that is about {expected:,.0f} interruptions, and at most {_MOST_FAULTS:,} are simulated; "
            "shorten --duration, or check the rates' units in --help"
        )
    trials = min(math.ceil(_FAULTS_WANTED / (expected + inputs.cluster_nodes / _NODES_PER_FAULT)), _MOST_TRIALS)
    random = Random(inputs.seed)
    return (_history(inputs, trace, random) for _ in range(trials))


def _history(inputs: Inputs, trace: FaultTrace | None, random: Random) -> list[SimEvent]:
    history = [SimEvent(time, "crash") for time in _arrivals(inputs.nodes * inputs.crash_rate / 1000, inputs, random)]
    history += [SimEvent(time, "planned") for time in _arrivals(inputs.planned_rate, inputs, random)]
    outages = list(_placed(trace, inputs, random) if trace else _drawn(inputs, random))
    for outage in _merged([*outages, *_of_domains(inputs, random)]) if inputs.domain_failure_rate else outages:
        history.append(SimEvent(outage.start, "gpu_fault" if outage.gpu else "node_lost", outage.node))
        history.append(SimEvent(outage.end, "repair", outage.node))
    # By time alone, so that a repair that takes no time still follows its fault.
    return sorted((each for each in history if each.time < inputs.duration), key=lambda each: each.time)


def _arrivals(per_day: float, inputs: Inputs, random: Random) -> Iterator[float]:
    time = 0.0
    while per_day and (time := time + DAY * random.expovariate(per_day)) < inputs.duration:
        yield time


def _drawn(inputs: Inputs, random: Random) -> Iterator[Outage]:
    back: dict[int, float] = {}
    for time in _arrivals(inputs.cluster_nodes * inputs.failure_rate / 1000, inputs, random):
        node = random.randrange(inputs.cluster_nodes)
        if back.get(node, 0.0) <= time:  # a node that is out cannot fail
            back[node] = time + inputs.repair_time * random.expovariate(1)
            yield Outage(time, back[node], node, random.random() < _GPU_SHARE)


def _of_domains(inputs: Inputs, random: Random) -> Iterator[Outage]:
    width = inputs.domain_nodes
    domains = math.ceil(inputs.cluster_nodes / width)
    for time in _arrivals(domains * inputs.domain_failure_rate / 1000, inputs, random):
        first = width * random.randrange(domains)
        end = time + inputs.domain_repair_time * random.expovariate(1)
        yield from (Outage(time, end, node, False) for node in range(first, min(first + width, inputs.cluster_nodes)))


def _merged(outages: Iterable[Outage]) -> list[Outage]:
    """A node's outages that overlap become one."""
    merged: list[Outage] = []
    for outage in sorted(outages, key=lambda each: (each.node, each.start)):
        if merged and merged[-1].node == outage.node and outage.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, outage.end))
        else:
            merged.append(outage)
    return merged


def _placed(trace: FaultTrace, inputs: Inputs, random: Random) -> Iterator[Outage]:
    places = random.sample(range(inputs.cluster_nodes), trace.nodes)
    return (outage._replace(node=places[outage.node]) for outage in trace.outages)


class Strategy(NamedTuple):
    """How a simulated job saves its state, and how many spares it has."""

    in_memory: bool
    """True for goodput. False for checkpoint-and-requeue, which meets every fault with a new allocation."""
    save_every: int
    """Steps between the saves that hold up training: snapshots for goodput, and otherwise checkpoints."""
    checkpoint_every: float
    """Seconds between the checkpoints that goodput writes in the background."""
    spares: int = 0


@dataclass
class SimOutcome:
    """Where the time of one simulated job went."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CATEGORIES, 0.0))
    actions: Counter[str] = field(default_factory=Counter)
    """What the policy decided, and `planned` for each planned stop."""
    training: float = 0.0
    """Seconds in which steps ran, kept or not."""
    rollbacks: int = 0
    """Faults that came in those seconds."""
    fallbacks: int = 0
    """Recoveries that had to go back to a checkpoint, because a snapshot was lost with its copy."""
    shortages: int = 0
    """Faults for which there was no spare."""


def simulate(inputs: Inputs, strategy: Strategy, history: Iterable[SimEvent]) -> SimOutcome:
    return _Job(inputs, strategy, history).run()


class _Job:
    def __init__(self, inputs: Inputs, strategy: Strategy, history: Iterable[SimEvent]) -> None:
        self._inputs = inputs
        self._strategy = strategy
        self._coming = deque(history)
        size = NodeRange(inputs.min_nodes, inputs.nodes, inputs.node_multiple)
        pool = inputs.cluster_nodes, size, strategy.spares, inputs.rejoin and strategy.in_memory
        has_blocks = inputs.node_multiple > 1 and inputs.domain_nodes > 1
        self._nodes = SimBlockPool(*pool, inputs.domain_nodes) if has_blocks else SimNodePool(*pool)
        self._outcome = SimOutcome()
        self._now = 0.0
        self._history = RestartHistory()
        self._at_risk = 0.0  # seconds of kept work that no checkpoint has
        self._nodes_lost: list[
            int
        ] = []  # those that took their memory with them, since the last attempt began to train

    def run(self) -> SimOutcome:
        set_up = self._launch()
        while self._now < self._inputs.duration:
            set_up = self._attempt(set_up)
        return self._outcome

    def _attempt(self, set_up: float) -> float:
        """Start, train, and deal with whatever ends that. Returns how long the next attempt takes to start."""
        if not self._nodes.usable:  # a further node failed while the last fault was being dealt with
            return self._requeue()
        self._nodes.activate()
        began = self._now
        active = len(self._nodes.active)
        step = None
        cause = self._spend(set_up, "restart", until=self._ends_start)
        if cause is None and self._nodes.usable == active:
            cause, step = self._train(active)
        if cause is None or cause.what == "repair":  # the run is over, or can grow again
            return self._inputs.failover_time
        if cause.what == "planned":
            self._outcome.actions["planned"] += 1
            return self._requeue(save=True)
        self._spend(self._inputs.detection_time, "detection")
        return self._recover(cause, policy.AttemptProgress(step, self._now - began), active)

    def _train(self, active: int) -> tuple[SimEvent | None, int | None]:
        """Returns what ended the training, and the highest step that it completed."""
        inputs = self._inputs
        strategy = self._strategy
        outcome = self._outcome
        seconds = self._outcome.seconds
        began = self._now
        self._nodes_lost = []
        cause = self._pass(math.inf, until=lambda each: self._ends_start(each) or self._nodes.usable > active)
        ran = self._now - began
        speed = active / inputs.nodes
        failed = cause is not None and cause.what in _FAULTS

        interval = strategy.save_every * inputs.step_time / speed
        saves, rest = divmod(ran, interval + (inputs.snapshot_stall if strategy.in_memory else inputs.checkpoint_stall))
        unsaved = min(rest, interval)
        worked = saves * interval + unsaved
        step = int((seconds["productive"] + worked * speed) / inputs.step_time)
        lost = unsaved if failed else 0.0
        seconds["productive"] += (worked - lost) * speed
        seconds["lost_work"] += lost * speed
        seconds["checkpoint"] += (ran - worked) * speed
        seconds["waiting"] += ran * (1 - speed)
        outcome.training += ran
        outcome.rollbacks += failed

        self._at_risk += (worked - lost) * speed
        if (written := self._at_risk - inputs.checkpoint_time) > 0:
            self._at_risk -= written - written % strategy.checkpoint_every
        return cause, step if worked * speed >= inputs.step_time else None

    def _recover(self, cause: SimEvent, reach: policy.AttemptProgress, active: int) -> float:
        inputs = self._inputs
        options = self._nodes.options(active)
        # The leader, too, acts on a node that is gone rather than on the crash that came with it.
        what = "node_lost" if cause.what == "crash" and len(self._nodes.active) < active else cause.what
        fault = (_FAULTS if self._strategy.in_memory else _REQUEUED)[what]
        decision = policy.decide(fault, reach, self._history, options, max_restarts=None)
        self._history = decision.history
        self._outcome.actions[decision.action] += 1
        self._outcome.shortages += not options.can_replace
        reading = self._fall_back() if self._strategy.in_memory and self._has_lost_both_copies(active) else 0.0

        if decision.action == "restart":
            usual = inputs.restart_time + (inputs.in_place_time - inputs.restart_time) * inputs.in_place_percent / 100
            return self._with_standbys(usual) + reading
        if decision.action in ("replace_node", "resize"):
            if not self._nodes.usable:
                self._spend(_TIMEOUT[inputs.rejoin], "waiting", until=lambda _: self._nodes.usable > 0)
            if self._nodes.usable:
                is_same_size = decision.action == "replace_node"
                return (self._with_standbys(inputs.failover_time) if is_same_size else inputs.failover_time) + reading
        return self._requeue(save=self._strategy.in_memory)  # a job that has stopped is submitted again at once

    def _has_lost_both_copies(self, active: int) -> bool:
        """A copy is in another domain if the job has one. Any two nodes that could be such a pair are taken to be."""
        if len(self._nodes_lost) < min(2, active):
            return False
        width = self._inputs.domain_nodes
        first, *others = {node - node % width for node in self._nodes_lost}
        return width == 1 or bool(others) or not self._nodes.holds_outside(range(first, first + width))

    def _with_standbys(self, seconds: float) -> float:
        """The mean time of a recovery that takes this long without one."""
        return seconds + (self._inputs.standby_time - seconds) * self._inputs.standby_percent / 100

    def _fall_back(self) -> float:
        """Lose what only the snapshots had. Returns the time that reading a checkpoint adds."""
        self._outcome.fallbacks += self._at_risk > 0
        self._outcome.seconds["productive"] -= self._at_risk
        self._outcome.seconds["lost_work"] += self._at_risk
        self._at_risk = 0.0
        return self._inputs.checkpoint_time

    def _requeue(self, *, save: bool = False) -> float:
        if save:
            self._spend(self._inputs.checkpoint_time, "checkpoint")
        self._spend(self._inputs.queue_time, "waiting")
        return self._launch()

    def _launch(self) -> float:
        if not self._nodes.allocate():
            self._spend(math.inf, "waiting", until=lambda _: self._nodes.allocate())
        self._history = RestartHistory()
        self._at_risk = 0.0
        self._nodes_lost = []
        return self._inputs.launch_time

    @staticmethod
    def _ends_start(event: SimEvent) -> bool:
        return event.what != "repair"

    def _spend(self, seconds: float, category: str, until: Callable[[SimEvent], bool] | None = None) -> SimEvent | None:
        began = self._now
        cause = self._pass(seconds, until)
        self._outcome.seconds[category] += self._now - began
        return cause

    def _pass(self, seconds: float, until: Callable[[SimEvent], bool] | None) -> SimEvent | None:
        """Advance by `seconds`, or to an event that `until` accepts. It is not asked about faults of idle nodes."""
        end = min(self._now + seconds, self._inputs.duration)
        while self._coming and self._coming[0].time <= end:
            event = self._coming.popleft()
            if event.what == "repair":
                self._nodes.repair(event.node)
            elif event.node >= 0 and not self._nodes.fail(event.node):
                continue
            if event.what == "node_lost":
                self._nodes_lost.append(event.node)
            if until and until(event):
                self._now = event.time
                return event
        self._now = end
        return None
