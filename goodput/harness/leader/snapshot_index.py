"""Which snapshots exist, on which nodes, and which can be let go. Pure."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

from goodput.checkpoint.snapshot.records import SnapshotId, SnapshotShard
from goodput.ledger.run_state import Lineage

Copies = dict[int, dict[str, SnapshotShard]]
"""By rank, and then by node. The rank's own node comes first."""


class SnapshotState(enum.Enum):
    """Whether the job could resume from a snapshot."""

    PARTIAL = "partial"
    """Some ranks' shards are missing. They may yet be taken, or come back with a lost node."""
    COMPLETE = "complete"
    """Every rank's shard is on some node."""
    ABANDONED = "abandoned"
    """A rank has passed it by, or the job has gone back to before it."""
    INVALID = "invalid"
    """The state was found corrupt at or before its step."""


@dataclass
class _Entry:
    copies: Copies = field(default_factory=dict)
    verdict: SnapshotState | None = None
    """ABANDONED or INVALID, which are final."""
    pins: int = 0


class SnapshotIndex:
    """The leader's record of the shards in the nodes' memory."""

    def __init__(self, lineage: Lineage, epoch: int) -> None:
        self.furthest: SnapshotId | None = None
        """The newest that any rank has taken in this attempt."""
        self._lineage = lineage
        self._epoch = epoch
        self._entries: dict[SnapshotId, _Entry] = {}
        self._start: tuple[int, SnapshotId | None] | None = None

    def state(self, snapshot: SnapshotId) -> SnapshotState:
        if (entry := self._entries.get(snapshot)) is None:
            return SnapshotState.ABANDONED
        is_whole = len(entry.copies) == snapshot.world_size
        return entry.verdict or (SnapshotState.COMPLETE if is_whole else SnapshotState.PARTIAL)

    def is_complete(self, snapshot: SnapshotId) -> bool:
        return self.state(snapshot) is SnapshotState.COMPLETE

    def is_replicated(self, snapshot: SnapshotId) -> bool:
        """Whether it would survive the loss of any one node."""
        return self.is_complete(snapshot) and all(len(nodes) > 1 for nodes in self.copies(snapshot).values())

    def needs_any_of(self, nodes: Collection[str]) -> bool:
        """Whether some shard of the newest snapshot is only on these nodes."""
        copies = self.copies(newest) if (newest := self.newest()) else {}
        return any(all(node in nodes for node in holders) for holders in copies.values())

    def snapshots(self) -> list[SnapshotId]:
        return list(self._entries)

    def complete(self) -> list[SnapshotId]:
        """Newest first."""
        return sorted(filter(self.is_complete, self._entries), reverse=True)

    def newest(self) -> SnapshotId | None:
        return max(filter(self.is_complete, self._entries), default=None)

    def pinned(self) -> list[SnapshotId]:
        return [snapshot for snapshot, entry in self._entries.items() if entry.pins]

    def copies(self, snapshot: SnapshotId) -> Copies:
        return self._entries[snapshot].copies if snapshot in self._entries else {}

    def by_node(self, snapshot: SnapshotId, avoid: Collection[str] = ()) -> dict[str, list[SnapshotShard]]:
        """One copy of each rank's shard, grouped by the node that has it. Nodes to `avoid` come last."""
        grouped: dict[str, list[SnapshotShard]] = {}
        for _, nodes in sorted(self.copies(snapshot).items()):
            node = min(nodes, key=avoid.__contains__)
            grouped.setdefault(node, []).append(nodes[node])
        return grouped

    def add(self, node: str, shard: SnapshotShard) -> None:
        if (snapshot := shard.version) not in self._entries:
            self._entries[snapshot] = _Entry(verdict=self._verdict(snapshot))
        self._entries[snapshot].copies.setdefault(shard.rank, {})[node] = shard

    def taken(self, node: str, shard: SnapshotShard) -> None:
        """A rank has taken a snapshot, and so will never take any of the older ones that it skipped."""
        snapshot = shard.version
        is_new = shard.version not in self._entries
        self.add(node, shard)
        for other, entry in self._entries.items():
            was_skipped = other < snapshot and other.attempt == snapshot.attempt and shard.rank not in entry.copies
            if was_skipped or (other == snapshot and is_new and self.furthest and snapshot < self.furthest):
                entry.verdict = entry.verdict or SnapshotState.ABANDONED
        self.furthest = max(snapshot, self.furthest or snapshot)

    def drop_node(self, node: str, snapshot: SnapshotId | None = None) -> None:
        """Forget what a node holds, of one snapshot or of all."""
        for each in [snapshot] if snapshot else self._entries:
            for rank in list(self.copies(each)):
                self.drop_copy(node, each, rank)

    def prefer_others(self, node: str, snapshot: SnapshotId) -> None:
        """Have what this node holds of a snapshot read from another, where one has a copy."""
        for nodes in self.copies(snapshot).values():
            if node in nodes:
                nodes[node] = nodes.pop(node)

    def drop_copy(self, node: str, snapshot: SnapshotId, rank: int) -> None:
        copies = self.copies(snapshot)
        if node in copies.get(rank, ()):
            del copies[rank][node]
            if not copies[rank]:
                del copies[rank]

    def pin(self, snapshot: SnapshotId) -> None:
        """Keep its slots from being reused while they are read. A pin does not make it fit to resume from."""
        self._entries[snapshot].pins += 1

    def unpin(self, snapshot: SnapshotId) -> None:
        self._entries[snapshot].pins -= 1

    def apply_invalidation(self) -> None:
        """Call when the lineage has learnt of corruption."""
        for snapshot, entry in self._entries.items():
            if self._lineage.is_invalid(snapshot.attempt, snapshot.step):
                entry.verdict = SnapshotState.INVALID

    def reject(self, snapshot: SnapshotId) -> None:
        """Give up one snapshot, whose last shard may be yet to come."""
        entry = self._entries.setdefault(snapshot, _Entry())
        entry.verdict = entry.verdict or SnapshotState.ABANDONED

    def abandon(self, rank: int, *states: SnapshotState) -> None:
        """Give up the snapshots in these states that this rank has taken."""
        for snapshot, entry in self._entries.items():
            if rank in entry.copies and self.state(snapshot) in states:
                entry.verdict = SnapshotState.ABANDONED

    def begin_attempt(self, attempt: int, source: SnapshotId | None) -> None:
        """Abandon every snapshot that the attempt would otherwise mistake for its own past."""
        self.furthest = None
        self._start = (attempt, source)
        for snapshot, entry in self._entries.items():
            if not self.is_complete(snapshot) or source is None or snapshot > source:
                entry.verdict = entry.verdict or SnapshotState.ABANDONED

    def evict_unpinned(self, keep: Collection[SnapshotId]) -> list[SnapshotId]:
        """Forget and return what is neither the newest complete snapshot, nor able to become that, nor to `keep`."""
        newest = self.newest()
        evicted = [
            snapshot
            for snapshot, entry in self._entries.items()
            if not entry.pins and (entry.verdict or (newest and snapshot < newest and snapshot not in keep))
        ]
        for snapshot in evicted:
            del self._entries[snapshot]
        return evicted

    def _verdict(self, snapshot: SnapshotId) -> SnapshotState | None:
        lineage = self._lineage
        if lineage.is_invalid(snapshot.attempt, snapshot.step):
            return SnapshotState.INVALID
        if self._start and (snapshot.epoch, snapshot.attempt) == (self._epoch, self._start[0]):
            is_abandoned = False
        else:
            is_ahead = self._start and (self._start[1] is None or snapshot > self._start[1])
            is_before_origin = lineage.origin and 0 < snapshot.epoch < lineage.origin.epoch
            is_abandoned = bool(is_ahead or is_before_origin or lineage.is_abandoned(snapshot.attempt, snapshot.step))
        return SnapshotState.ABANDONED if is_abandoned else None
