"""Which nodes work, which wait as spares, and which keep each other's snapshots. Pure.

A domain is the nodes that can fail together or share a fast link, such as a rack. A block is `NodeRange.multiple` nodes
with consecutive group ranks. It is whole if they are all in one domain, and otherwise split.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

Domains = Mapping[str, str]
"""By node. A node whose domain is unknown is left out."""

NO_DOMAINS: Domains = MappingProxyType({})


class NodeRange(NamedTuple):
    """How many nodes a job may run on."""

    min_nodes: int
    max_nodes: int
    multiple: int = 1

    def usable(self, available: int) -> int:
        """How many of that many nodes would work; 0 if they are too few."""
        count = min(available, self.max_nodes)
        count -= count % self.multiple
        return count if count >= self.min_nodes else 0


def assign_group_ranks(
    previous: Sequence[str],
    available: Sequence[str],
    size: NodeRange,
    domains: Domains = NO_DOMAINS,
    last_resort: Collection[str] = (),
) -> list[str]:
    """The nodes of the next attempt, by group rank; empty if there are too few.

    A survivor keeps its group rank, and so its ranks and its snapshots. Free group ranks go first to survivors whose
    own no longer exist, then to spares, and then to those of `last_resort`. Among each of these, a node of the same
    domain is preferred, and then the order of `available`. A whole block is never split.
    """
    if has_whole_block(previous, size.multiple, domains):
        return _keep_blocks_whole(previous, available, size, domains)
    present = set(available)
    count = size.usable(len(present))
    if not previous:
        return _first_assignment(available, count, size.multiple, domains)
    were_active = set(previous)
    spares = [name for name in available if name not in were_active]
    seats = [name if name in present else None for name in previous[:count]]
    seats += [None] * (count - len(seats))
    for candidates in (
        [name for name in previous[count:] if name in present],
        [name for name in spares if name not in last_resort],
        [name for name in spares if name in last_resort],
    ):
        seats = _fill(seats, previous, candidates, domains)
    return [name for name in seats if name]


def has_whole_block(nodes: Sequence[str], multiple: int, domains: Domains) -> bool:
    """Whether these nodes limit which spares can be used."""
    return multiple > 1 and bool(domains) and any(_domain_of(block, domains) for block in _blocks(nodes, multiple))


def split_blocks(nodes: Sequence[str], multiple: int, domains: Domains) -> list[list[str]]:
    """Those that are known to span several domains."""
    return [block for block in _blocks(nodes, multiple) if len({domains[n] for n in block if n in domains}) > 1]


def by_domain(nodes: Iterable[str], domains: Domains) -> list[list[str]]:
    """In the order in which each domain first appears. A node whose domain is unknown is alone in its group."""
    groups: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for name in nodes:
        groups[name in domains, domains.get(name, name)].append(name)
    return list(groups.values())


def assign_backups(
    active: Sequence[str], spares: Sequence[str], domains: Domains, limits: Mapping[str, int]
) -> dict[str, str]:
    """For each active node, the node that keeps a copy of its snapshots: in another domain, if there is one.

    Each keeps one node's copies, unless a domain has most of the job. The nodes outside it then share its copies,
    and `limits` says how many nodes' copies some of them have room for.
    """
    groups = by_domain(active, domains)
    largest = max(groups, key=len, default=[])
    if 2 * len(largest) <= len(active):
        # No domain reaches that far round the ring. With no domains, it is the next node.
        ring = list(itertools.chain(*groups))
        return dict(zip(ring, ring[len(largest) :] + ring[: len(largest)], strict=True))
    others = [name for group in groups if group is not largest for name in group]
    home = domains.get(largest[0])
    outside = others + [name for name in spares if home is None or domains.get(name) != home]
    holders = (name for turn in range(len(largest)) for name in outside if turn < limits.get(name, len(largest)))
    backups = dict(zip(others, largest, strict=False))
    backups |= zip(reversed(largest), holders, strict=False)
    if len(active) == 1:
        return backups or dict(zip(active, spares, strict=False))
    shift = len(others) or 1  # past the nodes that keep the other domains' copies
    return {name: largest[(place + shift) % len(largest)] for place, name in enumerate(largest)} | backups


def _first_assignment(available: Sequence[str], count: int, multiple: int, domains: Domains) -> list[str]:
    """As many whole blocks as there can be, with each domain's side by side."""
    whole = list(itertools.chain(*_whole_blocks(available, multiple, domains)))[:count]
    taken = set(whole)
    rest = [name for name in available if name not in taken][: count - len(whole)]
    return list(itertools.chain(*by_domain(whole, domains), *by_domain(rest, domains)))


def _keep_blocks_whole(
    previous: Sequence[str], available: Sequence[str], size: NodeRange, domains: Domains
) -> list[str]:
    """A block that cannot be made up gives its survivors to the others, and its place to a block of spares."""
    present = set(available)
    were_active = set(previous)
    free = [name for name in available if name not in were_active]
    blocks = _blocks(previous, size.multiple)
    kept: dict[int, list[str]] = {}
    # Whole blocks choose first, since a split one can take any node. The last is the first to be given up.
    for place in sorted(range(len(blocks)), key=lambda place: (not _domain_of(blocks[place], domains), -place)):
        block = blocks[place]
        seats = [name if name in present else None for name in block]
        if None in seats:
            domain = _domain_of(block, domains)
            seats = _fill(seats, block, [name for name in free if domain in (None, domains.get(name))], domains)
        if len(members := [name for name in seats if name]) == size.multiple:
            kept[place] = members
            free = free if members == block else [name for name in free if name not in members]
        else:
            free = [name for name in block if name in present] + free
    new = _whole_blocks(free, size.multiple, domains)
    count = size.usable((len(kept) + len(new)) * size.multiple) // size.multiple
    waiting = iter([kept[place] for place in sorted(kept) if place >= count] + new)
    return [name for place in range(count) for name in kept.get(place) or next(waiting)]


def _fill(
    seats: Sequence[str | None], previous: Sequence[str], candidates: Sequence[str], domains: Domains
) -> list[str | None]:
    """Give the empty seats to candidates of their last holders' domains, and then to the others, domain by domain."""
    filled = list(seats)
    waiting = list(candidates)
    for place, before in enumerate(previous[: len(seats)]):
        if filled[place] is None and before in domains:
            filled[place] = next((name for name in waiting if domains.get(name) == domains[before]), None)
            waiting = [name for name in waiting if name != filled[place]]
    rest = itertools.chain(*by_domain(waiting[: filled.count(None)], domains))
    return [name or next(rest, None) for name in filled]


def _whole_blocks(nodes: Sequence[str], multiple: int, domains: Domains) -> list[list[str]]:
    """In the order in which they fill up. A node is a whole block of one, whether or not its domain is known."""
    members: dict[str, list[str]] = defaultdict(list)
    blocks = []
    for name in nodes:
        if multiple == 1:
            blocks.append([name])
        elif name in domains:
            members[domains[name]].append(name)
            if len(members[domains[name]]) == multiple:
                blocks.append(members.pop(domains[name]))
    return blocks


def _blocks(nodes: Sequence[str], multiple: int) -> list[list[str]]:
    return [list(nodes[first : first + multiple]) for first in range(0, len(nodes), multiple)]


def _domain_of(block: Sequence[str], domains: Domains) -> str | None:
    """None unless the block is whole."""
    found = {domains.get(name) for name in block}
    return found.pop() if len(found) == 1 else None


def failed_together(nodes: Iterable[str], domains: Domains) -> list[str]:
    """The domains that have more than one of these nodes."""
    return sorted(domain for domain, count in Counter(domains[n] for n in nodes if n in domains).items() if count > 1)
