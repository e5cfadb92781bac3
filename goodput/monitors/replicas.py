"""Find the replicas whose state has silently come to differ from the others'."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from goodput.console import plural
from goodput.monitors.ranks import format_ranks

_NAMED_KEYS = 3


class Divergence(msgspec.Struct, frozen=True):
    ranks: tuple[int, ...]
    """Those that differ from a majority; or, if there is none, all that were compared."""
    outvoted: bool
    """Whether there is a majority, which makes `ranks` culprits and not only suspects."""
    keys: tuple[str, ...]
    """The first few that differ."""
    evidence: str


def compare_replicas(checksums: Mapping[int, Mapping[str, int]], groups: Iterable[Iterable[int]]) -> list[Divergence]:
    """One for each group whose ranks should hold equal tensors under equal keys, and do not.

    A key is compared among the ranks of the group that give it, and ranks that gave nothing have no vote. Give a
    rank's keys to one call only if the same group replicates them all.
    """
    distinct = dict.fromkeys(tuple(sorted(checksums.keys() & set(group))) for group in groups)
    return [found for ranks in distinct if (found := _compare({rank: checksums[rank] for rank in ranks}))]


def _compare(group: Mapping[int, Mapping[str, int]]) -> Divergence | None:
    first = next(iter(group.values()), None)
    if all(sums == first for sums in group.values()):
        return None
    keys: list[str] = []
    culprits: set[int] = set()
    suspects: set[int] = set()
    for key in dict.fromkeys(key for sums in group.values() for key in sums):
        camps: dict[int, set[int]] = defaultdict(set)
        for rank, sums in group.items():
            if key in sums:
                camps[sums[key]].add(rank)
        if len(camps) > 1:
            keys.append(key)
            voters, largest = set().union(*camps.values()), max(camps.values(), key=len)
            if 2 * len(largest) > len(voters):
                culprits |= voters - largest
            else:
                suspects |= voters
    if not keys:
        return None
    ranks = culprits | suspects
    outvoted = not suspects and 2 * len(ranks) < len(group)
    named = ", ".join(keys[:_NAMED_KEYS]) + (f" and {len(keys) - _NAMED_KEYS:,} more" if keys[_NAMED_KEYS:] else "")
    if outvoted:
        verb = "differs" if len(ranks) == 1 else "differ"
        evidence = f"{format_ranks(ranks)} {verb} from {plural(len(group) - len(ranks), 'other replica')} in {named}"
    else:
        evidence = f"{format_ranks(ranks)} disagree in {named}, with no majority to say which is right"
    return Divergence(tuple(sorted(ranks)), outvoted, tuple(keys[:_NAMED_KEYS]), evidence)
