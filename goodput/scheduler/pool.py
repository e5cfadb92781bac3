"""Which nodes work and which wait as spares. Pure."""

from collections.abc import Sequence
from typing import NamedTuple


class Size(NamedTuple):
    """How many nodes a job may run on."""

    least: int
    most: int
    multiple: int = 1

    def usable(self, available: int) -> int:
        """How many of that many nodes would work; 0 if they are too few."""
        count = min(available, self.most)
        count -= count % self.multiple
        return count if count >= self.least else 0


def seat(previous: Sequence[str], available: Sequence[str], size: Size) -> list[str]:
    """The nodes of the next attempt, by group rank; empty if there are too few.

    A survivor keeps its seat, and so its ranks and its snapshots. Empty seats go first to survivors whose own
    seats no longer exist, and then to the others in the order of `available`.
    """
    present = set(available)
    count = size.usable(len(present))
    staying = [name if name in present else None for name in previous[:count]]
    seated = set(previous)
    waiting = iter([n for n in previous[count:] if n in present] + [n for n in available if n not in seated])
    return [name or next(waiting) for name in staying + [None] * (count - len(staying))]
