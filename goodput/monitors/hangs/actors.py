"""Decide whether a Ray job that makes no progress is hung, and follow its waits to the actor that holds it up. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from goodput.monitors.hangs import waits
from goodput.monitors.hangs.rank_status import Activity, RankStatus, where

DRIVER = "the driver"
TASKS = "a worker for tasks"
_LATELY = 5.0
_SKEW = 0.5  # seconds, by which one node may be asked later than another
_SHOWN = 6


class Actor(msgspec.Struct, frozen=True):
    """A process of a Ray job."""

    name: str
    """Its class, or `DRIVER` or `TASKS`."""
    id: str = ""
    group: str = ""
    """The same for the ranks that train together, and for no other process."""
    rank: int | None = None
    world_size: int = 1
    is_trainer: bool = False
    """A profile restarts its group behind the driver's handles."""
    is_restarted: bool = False

    def describe(self, node: str, call: str | None = None) -> str:
        rank = "" if self.rank is None else f" rank {self.rank}"
        return f"{self.name}{rank} on {node}" + (f", in {call}," if call else "")


class OpenCall(msgspec.Struct, frozen=True):
    """The calls of one method that an actor has begun and not ended."""

    name: str
    age: float
    """Seconds since the first began, or since another of the method ended."""
    sent: list[str] = []
    """The methods of other actors that the process has called since then."""

    def may_have_made(self, other: "OpenCall") -> bool:
        return other.name in self.sent and other.age <= self.age + _SKEW


class ActorStatus(msgspec.Struct, frozen=True):
    """What an agent sees of one process."""

    actor: Actor
    node: str
    pid: int
    status: RankStatus
    calls: list[OpenCall]
    """The newest first."""
    groups: dict[str, list[int]] = {}

    @property
    def key(self) -> tuple[str, int]:
        return self.node, self.pid

    def describe(self) -> str:
        return self.actor.describe(self.node, self.calls[0].name if self.calls else None)


class Holdup(NamedTuple):
    """Who keeps the job from its next step."""

    culprits: list[ActorStatus]
    """Empty if every open call waits for another."""
    evidence: list[str]

    @property
    def place(self) -> str:
        return where(self.culprits[0].status.stack or [] if self.culprits else [])


def in_collectives(statuses: Sequence[ActorStatus]) -> set[tuple[str, int]]:
    """Those that wait for another rank of their group."""
    groups = defaultdict(list)
    for each in statuses:
        groups[each.actor.group].append(each)
    waiting = {
        each.key for each in statuses if any("torch/distributed/" in f.file for f in (each.status.stack or [])[:2])
    }
    for members in (members for members in groups.values() if any(each.status.dump for each in members)):
        dumps = {each.actor.rank or 0: each.status.dump for each in members}
        analysis = waits.analyse(dumps, {name: ranks for each in members for name, ranks in each.groups.items()})
        waiting.update(each.key for each in members if each.actor.rank in analysis.waiting)
    return waiting


def waits_for_its_agent(statuses: Sequence[ActorStatus]) -> bool:
    """Whether goodput itself holds all the ranks of a group, as for a checkpoint. That has deadlines of its own."""
    held = {each.actor.group for each in statuses if each.status.waits_for_agent}
    return bool(held - {each.actor.group for each in statuses if not each.status.waits_for_agent})


def find_holdup(statuses: Sequence[ActorStatus], quiet_for: float, step_age: float) -> Holdup:
    """A call is stuck if it has been open for most of the silence. One from before this step may be meant to last."""
    stuck = {each.key: [call for call in each.calls if call.age >= quiet_for / 2] for each in statuses}
    callers = [each for each in statuses if stuck[each.key]]
    collective = in_collectives(statuses)

    def awaited(caller: ActorStatus) -> list[ActorStatus]:
        return [
            other
            for other in callers
            if other is not caller
            if any(own.may_have_made(its) for own in stuck[caller.key] for its in stuck[other.key])
        ]

    reasons = {}
    for each in callers:
        if each.key in collective:
            reasons[each.key] = "waits in a collective"
        elif others := awaited(each):
            reasons[each.key] = f"waits for {others[0].actor.name}"
    ends = sorted((each for each in callers if each.key not in reasons), key=lambda each: stuck[each.key][0].age)
    of_this_step = [each for each in ends if stuck[each.key][0].age <= step_age]
    # A rank that has left its call early, or was never called, leaves the others in their collective.
    groups = {each.actor.group for each in callers if each.key in collective}
    absent = [each for each in statuses if each.actor.group in groups and each.key not in collective]
    culprits = (
        of_this_step or absent or ends or [each for each in statuses if each.actor.name == DRIVER and not callers]
    )
    evidence = [
        f"{each.describe()} {reasons.get(each.key, 'waits for no actor')} ({where(each.status.stack or [])})"
        for each in sorted(callers, key=lambda each: each.key in reasons)[:_SHOWN]
    ]
    return Holdup(culprits, evidence)


class JobActivity:
    """Whether any process of the job has been working, over one stretch without progress."""

    def __init__(self) -> None:
        self._activity: dict[tuple[str, int], Activity] = defaultdict(Activity)

    def add(self, at: float, statuses: Sequence[ActorStatus]) -> None:
        for each in statuses:
            self._activity[each.key].add(at, each.status)

    def is_idle(self, at: float, statuses: Sequence[ActorStatus], window: float) -> bool:
        """NCCL spins while it waits, so a rank in a collective works only if its stack moves."""
        waiting = in_collectives(statuses)
        for each in statuses:
            activity = self._activity[each.key]
            is_busy = activity.is_busy(at, window) or activity.is_busy(at, min(window, _LATELY))
            spins = each.key in waiting and activity.is_frozen(at, window / 3)
            if (is_busy and not spins) or each.status.gpu == "working" or each.status.state == "traced":
                return False
        return True
