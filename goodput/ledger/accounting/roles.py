"""What an RL script records, and one report for a role from those of its replicas.

Times are means over the replicas, while counts and costs add up.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from goodput.ledger.accounting.summary import Cost, Goodput, Mean, Rl, Steps, Summary, Tokens
from goodput.ledger.events import MEANS, Status

UNMEASURED = "unmeasured"
"""The phase of a server that is up, and shows no token counters."""

_FEW = 10  # terms in the first and the recent mean
_PHASES = ("rollout", "reward", "weight_sync")


class RlMetrics:
    """The totals of the RL metrics. A rollback does not lower them."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._first: dict[str, float] = {}
        self._recent: dict[str, float] = {}

    def add(self, tallies: Mapping[str, float]) -> None:
        self.totals.update(tallies)
        for name in MEANS:
            if (terms := tallies.get(f"{name}_count", 0)) > 0:
                count = self.totals[f"{name}_count"]
                if count - terms < _FEW:
                    self._first[name] = self.totals[name] / count
                before = self._recent.get(name, 0.0)
                weight = min(terms / min(count, _FEW), 1.0)
                self._recent[name] = before + weight * (tallies.get(name, 0.0) / terms - before)

    def mean(self, name: str) -> Mean | None:
        count = self.totals[f"{name}_count"]
        return Mean(self.totals[name] / count, self._first[name], self._recent[name]) if name in self._first else None


def rl(tallies: Sequence[RlMetrics], phases: Sequence[Mapping[str, float]], trainer: Mapping[str, float]) -> Rl:
    """Combine all replicas' RL metrics, of which the trainer's come first. `trainer` is its seconds by category."""
    seconds = {name: sum(each.get(name, 0.0) for each in phases) for name in _PHASES}
    seconds["training"] = max(trainer["productive"] - sum(phases[0].get(name, 0.0) for name in _PHASES), 0.0)
    seconds["starved"] = trainer["data"]

    def count(name: str) -> float | None:
        known = [each.totals[name] for each in tallies if name in each.totals]
        return sum(known) if known else None

    def mean(name: str) -> Mean | None:
        """The trainer's, if it records one; else over the replicas that do."""
        own, *others = (each.mean(name) for each in tallies)
        if own or not (known := [(each.overall, each.first, each.recent) for each in others if each]):
            return own
        return Mean(*(sum(column) / len(known) for column in zip(*known, strict=True)))

    used = count("rollouts_used")
    discarded = count("rollouts_discarded")
    return Rl(
        seconds=seconds,
        rollouts={"made": count("rollouts"), "used": used, "discarded": discarded or (None if used is None else 0)},
        reward=mean("reward"),
        staleness=mean("staleness"),
        logprob_gap=mean("logprob_gap"),
    )


def sum_by_name(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for table in tables:
        for name, value in table.items():
            totals[name] = totals.get(name, 0.0) + value
    return totals


def goodput_of(seconds: Mapping[str, float], phases: Mapping[str, float], steps: int, program: float | None) -> Goodput:
    """A server that has shown no counters for most of its time has an unknown runtime goodput."""
    goodput = Goodput.of(seconds, steps, program)
    if phases.get(UNMEASURED, 0.0) > seconds["productive"] + seconds["data"]:
        return replace(goodput, runtime=None, overall=None)
    return goodput


def merge(replicas: Sequence[Summary], job: Status) -> Summary:
    def mean(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
        return {name: total / len(replicas) for name, total in sum_by_name(tables).items()}

    seconds = mean(each.seconds for each in replicas)
    phases = mean(each.phases for each in replicas)
    lost = [each.steps.lost for each in replicas]
    steps = Steps(sum(each.steps.completed for each in replicas), None if None in lost else sum(filter(None, lost)))
    tokens = [each.tokens for each in replicas if each.tokens]
    programs = [each.goodput.program for each in replicas if each.goodput.program is not None]
    return Summary(
        status="failed" if all(each.status == "failed" for each in replicas) else job,
        began=min(each.began for each in replicas),
        wall_seconds=sum(seconds.values()),
        attempts=sum(each.attempts for each in replicas),
        steps=steps,
        goodput=goodput_of(seconds, phases, steps.completed, sum(programs) / len(programs) if programs else None),
        flops_source=replicas[0].flops_source,
        tokens=Tokens(sum(t.total for t in tokens), sum(t.per_second or 0 for t in tokens)) if tokens else None,
        seconds=seconds,
        phases=phases,
        snapshot_stall_seconds=sum(each.snapshot_stall_seconds for each in replicas) / len(replicas),
        cost=_cost([each.cost for each in replicas]),
        incidents=sorted((i for each in replicas for i in each.incidents), key=lambda incident: incident.time or 0),
        replicas=len(replicas),
    )


def _cost(costs: Sequence[Cost]) -> Cost:
    hours = sum_by_name(each.gpu_hours for each in costs)
    money = sum_by_name(each.money or {} for each in costs)
    merged = replace(costs[0], gpu_hours=hours, total_gpu_hours=sum(hours.values()))
    total = sum(money.values()) if money else None
    return replace(merged, money=money or None, total=total, per_step=None, per_million_tokens=None)
