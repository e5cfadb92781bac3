"""Which standbys an attempt can use, and which are to be made next. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from goodput.harness.protocol.commands import Address, StartWorkers
from goodput.harness.protocol.standbys import ReadyStandbys, StandbyKey, StandbyProblem

Ready = Mapping[str, Sequence[ReadyStandbys]]
"""By the node that has them."""

_MOST_FAILURES = 3
_LONGEST_PAUSE = 600.0


def standby_key(start: StartWorkers, workers: int) -> StandbyKey:
    """Of the standbys that could be the workers which this command starts."""
    arguments = start.code.arguments if start.code else None
    return StandbyKey(
        code=start.code.version if start.code else None,
        arguments=None if arguments is None else tuple(arguments),
        world_size=start.world_size,
        nodes=start.group_world_size,
        group_rank=start.group_rank,
        first_rank=start.first_rank,
        workers=workers,
        history=(start.origin, start.rollbacks),
        set_up=start.set_up if start.swaps_groups else None,
        store=None if start.swaps_groups else start.master,
    )


def find(ready: Ready, node: str, key: StandbyKey | None) -> ReadyStandbys | None:
    return next((each for each in ready.get(node, ()) if each.key == key), None)


def meeting_place(ready: Ready, node: str) -> Address | None:
    """The store of this node's standbys for a warm restart, if it has those."""
    return next((each.key.store for each in ready.get(node, ()) if each.key.store), None)


def are_all_ready(ready: Ready, keys: Mapping[str, StandbyKey | None]) -> bool:
    return all((found := find(ready, node, key)) and found.is_whole for node, key in keys.items())


def order_of_cover(nodes: Sequence[str], suspects: Iterable[str]) -> list[str]:
    """The active nodes, in the order in which spares prepare for them."""
    active = set(nodes)
    return list(dict.fromkeys([*(each for each in suspects if each in active), *nodes]))


@dataclass(frozen=True)
class Setbacks:
    """The tries in a row that have given no standbys."""

    tries: int = 0
    failures: int = 0
    """Those that were the script's doing."""
    retry_at: float = 0.0

    @property
    def is_final(self) -> bool:
        return self.failures >= _MOST_FAILURES

    def allows_try(self, time: float) -> bool:
        return not self.is_final and time >= self.retry_at

    def after(self, problem: StandbyProblem, time: float) -> "Setbacks":
        if not problem.reason:
            return replace(self, retry_at=time + 1.0)
        pause = min(2.0 ** min(self.tries, 10), _LONGEST_PAUSE)
        return Setbacks(self.tries + 1, self.failures + (not problem.may_pass), time + pause)
