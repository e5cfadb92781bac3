"""Keep a copy of each node's newest snapshot in the memory of another node."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from goodput.checkpoint.snapshot.buffers import COPY_SLOTS
from goodput.checkpoint.snapshot.records import SnapshotId
from goodput.harness.control.agents import AgentHandle
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import NodePool
from goodput.harness.leader.snapshot_index import SnapshotIndex
from goodput.harness.protocol.commands import CancelReplication, ReplicateSnapshot
from goodput.harness.protocol.reports import Failure
from goodput.ledger.events import ReplicationFailed
from goodput.scheduler.pool import assign_backups, by_domain
from goodput.utils.aio import create_task, now

_TIMEOUT = 3600.0  # the agent gives up on a peer that is silent for seconds
_FAILURES_TO_REPORT = 3
_LONGEST_PAUSE = 30.0


class _Copy(NamedTuple):
    source: str
    target: AgentHandle
    request: ReplicateSnapshot
    earlier: int
    """How many other nodes' copies the target has been given before these."""


class SnapshotReplicator:
    """Has the shards of each active node copied to the node that `assign_backups` chooses."""

    def __init__(
        self, context: LeaderContext, pool: NodePool, index: SnapshotIndex, on_unpinned: Callable[[], None]
    ) -> None:
        self.replicated: SnapshotId | None = None
        """The newest snapshot that has had two copies of every shard."""
        self._being_read: SnapshotId | None = None
        self.is_busy = False
        self._has_room = True
        self._context = context
        self._agents = context.agents
        self._pool = pool
        self._index = index
        self._on_unpinned = on_unpinned
        self._backup_node: dict[str, str] = {}
        self._limits: dict[str, int] = {}
        """For the nodes that have run out of room: how many nodes' copies they can keep."""
        self._failures: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}
        self._task: asyncio.Task[None] | None = None

    def keep_for_reading(self, snapshot: SnapshotId | None) -> None:
        """A checkpoint is being written from its copies. Those of any other snapshot give way to newer ones."""
        self._being_read = snapshot

    def enable(self, has_room: bool) -> None:
        self._has_room = has_room
        if not has_room:
            self.replicated = None

    def replicate_newest(self) -> None:
        if len(self._pool.nodes) > 1 and self._has_room and not self.is_busy:
            self.is_busy, self._task = True, create_task(self._run())

    def retry_failed(self) -> None:
        if self._failures:
            self.replicate_newest()

    def begin_attempt(self) -> None:
        """A lost node has taken copies with it, and the next failure may come before a new snapshot."""
        self.replicated = next(filter(self._index.is_replicated, self._index.complete()), None)
        self._paused_until.clear()
        self._limits.clear()
        self.replicate_newest()

    def node_lost(self, agent: AgentHandle) -> None:
        backup = self._backup_node.get(agent.name)
        for name in (agent.name, backup or ""):
            self._failures.pop(name, None)
        if backup and agent.registration.address:
            self._agents.send([backup], CancelReplication(agent.registration.address))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        while self._has_room and (snapshot := self._index.newest()) and (copies := self._plan(snapshot)):
            self._index.pin(snapshot)
            await asyncio.gather(*map(self._copy, copies))
            if self._index.is_replicated(snapshot):
                self.replicated = snapshot
            self._index.unpin(snapshot)
            self._on_unpinned()
        self.is_busy = False
        self._on_unpinned()

    async def _copy(self, copy: _Copy) -> None:
        target = copy.target
        replies = await self._agents.request({target.name: copy.request}, _TIMEOUT)
        if not target.connected:
            return
        if failure := replies.failures.get(target.name):
            self._failed(copy.source, target.name, failure)
        elif not replies.values[target.name]:
            self._out_of_room(copy)
        else:
            self._failures.pop(target.name, None)
            for shard in replies.values[target.name]:
                self._index.add(target.name, shard)

    def _assign_backups(self) -> dict[str, str]:
        pool = self._pool
        return assign_backups(pool.active, sorted(pool.ready.difference(pool.active)), pool.domains, self._limits)

    def _plan(self, snapshot: SnapshotId) -> list[_Copy]:
        index = self._index
        handles = self._agents.handles
        self._backup_node = self._assign_backups()
        if len(self._pool.active) == 1:  # a spare may have the only copy, which then goes back to the lone node
            self._backup_node |= {spare: node for node, spare in self._backup_node.items()}
        keep = [snapshot, *filter(None, [self._being_read, self.replicated])]
        held = index.by_node(snapshot)
        sources: dict[str, list[str]] = defaultdict(list)
        for node in held:
            if (backup := self._backup_node.get(node)) in self._pool.ready:
                sources[backup].append(node)
        copies = []
        for backup, nodes in sources.items():
            target = handles[backup]
            slots = target.registration.workers * self._context.job.slots
            for earlier, node in enumerate(nodes):
                slots += COPY_SLOTS * len(held[node])
                address = handles[node].registration.address
                exposed = [each for each in held[node] if self._is_safer_on(backup, index.copies(snapshot)[each.rank])]
                if exposed and address and now() >= self._paused_until.get(backup, 0.0):
                    other_ranks = [shard.rank for other in nodes if other != node for shard in held[other]]
                    # The workers have planned their slots so that one node's copies always fit.
                    request = ReplicateSnapshot(address, exposed, keep, other_ranks, slots if earlier else 0)
                    copies.append(_Copy(node, target, request, earlier))
                    self._forget_copies(backup, [shard.rank for shard in exposed], keep)
        return copies

    def _is_safer_on(self, backup: str, holders: Collection[str]) -> bool:
        """Whether a copy there would be the second, or the first in another domain."""
        domains = self._pool.domains
        return len(holders) == 1 or len(by_domain(holders, domains)) == 1 < len(by_domain([*holders, backup], domains))

    def _forget_copies(self, node: str, ranks: list[int], keep: list[SnapshotId]) -> None:
        """Drop from the index the copies that the node is about to release to make room."""
        for snapshot in self._index.snapshots():
            for rank in ranks if snapshot not in keep else ():
                shard = self._index.copies(snapshot).get(rank, {}).get(node)
                if shard and shard.slot >= self._context.job.slots:
                    self._index.drop_copy(node, snapshot, rank)

    def _out_of_room(self, copy: _Copy) -> None:
        node = copy.target.name
        self._limits[node] = min(copy.earlier, self._limits.get(node, copy.earlier))
        if len(by_domain([copy.source, self._assign_backups().get(copy.source, node)], self._pool.domains)) == 1:
            domain = self._pool.domains[copy.source]
            self._context.incidents.warn(
                f"the nodes outside domain {domain} have no room for copies of all its snapshots, so some stay inside "
                "it, and its loss would cost all steps since the last checkpoint; raise --snapshot-memory, or use more "
                "nodes of other domains"
            )

    def _failed(self, source: str, node: str, failure: Failure) -> None:
        self._failures[node] += 1
        self._paused_until[node] = now() + min(2.0 ** min(self._failures[node], 8) / 2, _LONGEST_PAUSE)
        is_dying = source in self._agents.handles and self._agents.handles[source].missed > 1
        if self._failures[node] >= _FAILURES_TO_REPORT and not is_dying:
            ledger = self._context.ledger
            ledger.record(ReplicationFailed(time=ledger.time(), node=node, reason=failure.message))
            self._context.incidents.warn(
                f"{node} cannot keep a copy of the snapshots of {source} ({failure.message}), so the loss of {source} "
                "would cost all steps since the last checkpoint; training goes on",
                node=node,
            )
