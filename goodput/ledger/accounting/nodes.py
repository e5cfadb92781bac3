"""The run's nodes: the state of each over time, and what they cost, each second once for every GPU."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from goodput.ledger.accounting.history import AttemptRecord
from goodput.ledger.accounting.summary import Cost
from goodput.ledger.accounting.work import Totals
from goodput.ledger.events import NodeChanged, NodeState

HOUR = 3600


class GpuTime:
    """Turns seconds into GPU-seconds, counting each attempt and the restart after it with that attempt's GPUs."""

    def __init__(self) -> None:
        self._closed: dict[str, float] = {}
        self._weighed: Mapping[str, float] = {}

    def close(self, seconds: Mapping[str, float], attempt: AttemptRecord) -> None:
        self._closed, self._weighed = self._until(seconds, attempt), dict(seconds)

    def by_category(
        self, seconds: Mapping[str, float], attempt: AttemptRecord, kept: Totals, idle: Mapping[str, float]
    ) -> dict[str, float]:
        weighed = self._until(seconds, attempt)
        # A rollback may discard the work of an attempt of another size, and `kept` knows whose.
        discarded = weighed["productive"] + weighed["lost_work"] - kept.gpu_seconds
        weighed |= {"productive": kept.gpu_seconds, "lost_work": discarded, **idle}
        return {category: max(round(value, 6), 0.0) for category, value in weighed.items()}

    def _until(self, seconds: Mapping[str, float], attempt: AttemptRecord) -> dict[str, float]:
        return {
            category: self._closed.get(category, 0.0) + (value - self._weighed.get(category, 0.0)) * attempt.devices
            for category, value in seconds.items()
        }


def cost(gpu_seconds: Mapping[str, float], kept: Totals, price: float | None, *, has_gpus: bool) -> Cost:
    hours = {category: seconds / HOUR for category, seconds in gpu_seconds.items()}
    result = Cost(basis="gpus" if has_gpus else "ranks", total_gpu_hours=sum(hours.values()), gpu_hours=hours)
    if price is not None:
        result.gpu_hour_price = price
        result.total = total = result.total_gpu_hours * price
        result.money = {category: value * price for category, value in hours.items()}
        result.per_step = total / kept.steps if kept.steps else None
        result.per_million_tokens = 1e6 * total / kept.tokens if kept.tokens > 0 else None
    return result


@dataclass(slots=True)
class NodeSpan:
    """A stretch of time in which a node had one state."""

    state: NodeState
    began: float
    ended: float | None = None


class Idle(NamedTuple):
    """Seconds of nodes, and of their GPUs, under `spare`, `drained` and `waiting`."""

    nodes: dict[str, float]
    gpus: dict[str, float]


class NodeTimes:
    """Each node's states over time.

    Call `advance` before each change. No method that a scrape calls looks at every node.
    """

    def __init__(self) -> None:
        self.spans: dict[str, list[NodeSpan]] = {}
        self.counts: Counter[NodeState] = Counter()
        self.gpus: Counter[NodeState] = Counter()
        self.inactive: dict[str, NodeState] = {}
        """The nodes that are not active, the most recently changed last."""
        self.standbys = 0
        """How many are ready, on all nodes."""
        self._standbys: dict[str, int] = {}
        self.has_gpus = False
        self.had_spares = False
        self._states: dict[str, NodeState] = {}
        self._gpus: dict[str, int] = {}
        self._active: set[str] = set()
        self._inactive_nodes: Counter[NodeState] = Counter()
        self._inactive_gpus: Counter[NodeState] = Counter()
        self._idle = Idle(*(dict.fromkeys(("waiting", "spare", "drained"), 0.0) for _ in Idle._fields))
        self._time = 0.0

    def advance(self, time: float, waiting: bool) -> None:
        self._idle = self.idle(time, waiting)
        self._time = time

    def idle(self, time: float, waiting: bool) -> Idle:
        def extended(
            totals: dict[str, float], held: Counter[NodeState], inactive: Counter[NodeState]
        ) -> dict[str, float]:
            now = {"drained": inactive["drained"]}
            if waiting:
                now["waiting"] = held["active"] + held["spare"]
            elif self._active:  # until a launch has active nodes, its time goes to the GPUs that will get them
                now["spare"] = inactive["spare"]
            return {name: total + now.get(name, 0) * (time - self._time) for name, total in totals.items()}

        return Idle(
            extended(self._idle.nodes, self.counts, self._inactive_nodes),
            extended(self._idle.gpus, self.gpus, self._inactive_gpus),
        )

    def had_spare_after(self, time: float) -> bool:
        spans = (span for each in self.spans.values() for span in each)
        return any(span.state == "spare" and (span.ended is None or span.ended > time) for span in spans)

    def change(self, event: NodeChanged, attempt: AttemptRecord) -> None:
        name = event.node
        known = self._gpus.get(event.node, 0)
        gpus = event.gpus or known  # a new leader does not know what a lost node had
        self._count(name, -1)
        self._gpus[name] = gpus
        self._enter(name, event.state)
        self._count(name, 1)
        self._set_standbys(name, event.standbys)
        self.has_gpus |= gpus > 0
        self.had_spares |= event.state == "spare" and bool(self._active) and name not in self._active
        if name in self._active:
            attempt.gpus += gpus - known

    def activate(self, names: list[str], attempt: AttemptRecord) -> None:
        """The leader notes states only at its next beat, so an attempt's nodes are active from its start."""
        active = set(names)
        moved = (active ^ self._active) | (active & self.inactive.keys())
        for name in moved:
            self._count(name, -1)
        self._active = active
        for name in sorted(moved):
            if name in active:
                self._enter(name, "active")
            self._count(name, 1)
        attempt.gpus = sum(self._gpus.get(name, 0) for name in names)
        self.had_spares |= self._inactive_nodes["spare"] > 0

    def forget_standbys(self) -> None:
        """A new leader names again those that are still there."""
        for name in [name for name, state in self.inactive.items() if state != "lost"]:
            self._drop(name)

    def release(self) -> None:
        for name in list(self._states):
            self._drop(name)
        self._active = set()

    def _enter(self, name: str, state: NodeState) -> None:
        if self._states.get(name) == state:
            return
        spans = self.spans.setdefault(name, [])
        if name in self._states:
            spans[-1].ended = self._time
        spans.append(NodeSpan(state, self._time))
        self._states[name] = state
        self.inactive.pop(name, None)
        if state != "active":
            self.inactive[name] = state

    def _set_standbys(self, name: str, count: int) -> None:
        self.standbys += count - self._standbys.pop(name, 0)
        if count:
            self._standbys[name] = count

    def _drop(self, name: str) -> None:
        self._set_standbys(name, 0)
        self._count(name, -1)
        self.spans[name][-1].ended = self._time
        self.inactive.pop(name, None)
        del self._states[name]

    def _count(self, name: str, sign: int) -> None:
        if state := self._states.get(name):
            gpus = sign * self._gpus.get(name, 0)
            self.counts[state] += sign
            self.gpus[state] += gpus
            if name not in self._active:
                self._inactive_nodes[state] += sign
                self._inactive_gpus[state] += gpus
