"""Move the job's snapshots through the tiers, and find the newest state that an attempt can restore."""

import asyncio
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from goodput.checkpoint.snapshot.buffers import BufferPlan, shortfall
from goodput.checkpoint.snapshot.interval import SnapshotInterval
from goodput.checkpoint.snapshot.records import ShardLocation, SnapshotId, SnapshotShard
from goodput.errors import CorruptCheckpointError, GoodputError
from goodput.harness.control.agents import AgentHandle, Replies
from goodput.harness.control.retries import RETRY_DELAYS
from goodput.harness.leader.checkpoint_manager import CheckpointManager
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, NodePool
from goodput.harness.leader.replication import SnapshotReplicator
from goodput.harness.leader.snapshot_index import SnapshotIndex, SnapshotState
from goodput.harness.protocol import commands
from goodput.harness.protocol.reports import ErrorKind, Failure, RequestError
from goodput.harness.protocol.worker import FromMemory, FromStorage, NoFreeSlot, Source
from goodput.ledger.events import Invalidated
from goodput.store.location import Location, RemotePath
from goodput.utils.aio import create_task, now
from goodput.utils.console import warn

_RETRY_AFTER = 30.0
_SLOW = 5.0  # a write that is quicker than this is not called slow, however short the interval
_TRANSFER_TIMEOUT = 6 * 3600.0  # the agent gives up on a transfer that stalls for minutes
_USUAL_INTERVAL = 600.0  # stands for that of checkpoints which are taken only by steps
_SLOTS_FOR_A_TRIAL = 3  # for its first step, its last, and the next snapshot


class _Save(NamedTuple):
    """A checkpoint that `goodput save` waits for."""

    at_least: int
    written: asyncio.Future[int]


class CheckpointCoordinator:
    """Owns the snapshots. It says when they are copied, written and released, and the agents move the bytes."""

    def __init__(self, context: LeaderContext, pool: NodePool, manager: CheckpointManager) -> None:
        settings = context.job.settings
        self.index = SnapshotIndex(context.ledger.state.lineage, context.ledger.epoch)
        self._longest_gap = _USUAL_INTERVAL if math.isinf(settings.checkpoint_every) else settings.checkpoint_every
        self.interval = SnapshotInterval(settings.snapshot_every, self._longest_gap)
        self._context = context
        self._agents = context.agents
        self._pool = pool
        self._manager = manager
        self._replicator = SnapshotReplicator(context, pool, self.index, self._release_unneeded)
        self._reduced: dict[int, BufferPlan] = {}
        """The ranks that have fewer slots than they should."""
        self._smallest_plan: BufferPlan | None = None
        self._warned_plan: BufferPlan | None = None
        self._held_for_standby: SnapshotId | None = None
        self._before_spike: SnapshotId | None = None
        self._rollback_target: SnapshotId | None = None
        self._trial_start: SnapshotId | None = None
        self._due_by_steps: SnapshotId | None = None
        self._counted_to = 0
        """The step of the newest snapshot that was due by steps, or at which this attempt began."""
        self._saves: list[_Save] = []
        self._wants_snapshot = False
        self._final: SnapshotId | None = None
        """The snapshot with which this attempt has finished training."""
        self._writing: asyncio.Task[Failure | None] | None = None
        self._write_before_choice: asyncio.Task[Failure | None] | None = None
        self._trial_write: asyncio.Task[None] | None = None
        self._tries = itertools.count()
        self._bad_writers: set[str] = set()
        self._write_began = now()
        self._write_due = now() + settings.checkpoint_every
        self._is_hurried = False
        self._has_saved_for_stop = False
        self._has_given_up = False
        self._last_verified: Location | None = None

    @property
    def has_unsaved(self) -> bool:
        newest = self.index.newest()
        return newest is not None and not self._manager.has(newest)

    def node_joined(self, agent: AgentHandle) -> None:
        """A node that was only cut off may bring back the one copy of a shard."""
        if (diverged := agent.registration.diverged) and self._context.job.settings.non_finite_loss == "rollback":
            self.invalidate_from(*diverged)
        for shard in agent.registration.snapshots:
            self.index.add(agent.name, shard)
        self._release(self.index.evict_unpinned(keep=self.index.snapshots()))

    def node_lost(self, agent: AgentHandle) -> None:
        self.index.drop_node(agent.name)
        self._replicator.node_lost(agent)

    def snapshot_taken(self, node: str, shard: SnapshotShard, buffers: BufferPlan | None) -> bool:
        """Returns whether that snapshot is now complete."""
        self._note_buffers(shard.rank, buffers)
        self.index.taken(node, shard)
        if is_complete := self.index.is_complete(shard.version):
            self._tell_shortfall()
            self._final = shard.version if shard.version.final else None
            self._replicator.replicate_newest()
            self._count_steps(shard.version)
            if self._wants_snapshot:
                self._wants_snapshot = False
                self._set_interval(self.interval.every)
            self._write_if_due()
        self._release_unneeded()
        return is_complete

    def observe_cost(self, cost: float, step_seconds: float) -> bool:
        """Returns whether the interval has changed. A network file system gets no more than checkpoints need."""
        return self.interval.observe(
            math.inf if self._smallest_plan and self._smallest_plan.place == "network" else cost, step_seconds, now()
        )

    def make_room(self, rank: int, need: NoFreeSlot) -> None:
        self._note_buffers(rank, need.buffers)
        if need.buffers and need.buffers.slots == 1 and not self._rollback_target:
            self.index.abandon(rank, SnapshotState.PARTIAL, SnapshotState.COMPLETE)
        elif need.last:  # it has gone further than the others, who may never catch up
            self.index.abandon(rank, SnapshotState.PARTIAL)
        keep = self._worth_keeping()
        if need.last and (need.buffers or self._trial_start):
            keep &= {self._trial_start} if self.has_room_for_trial else set()
        self._release(self.index.evict_unpinned(keep))

    def loss_diverged(self, attempt: int, step: int) -> None:
        self._manager.loss_diverged(attempt, step)

    def invalidate_from(self, attempt: int, step: int) -> None:
        """Never resume from this step or a later one, under this leader or any other."""
        ledger = self._context.ledger
        # All that an attempt on trial saves is invalid already, so the old code's state is left alone.
        if not ledger.state.lineage.is_invalid(attempt, step):
            ledger.record(Invalidated(time=ledger.time(), attempt=attempt, step=step))
            self.index.apply_invalidation()

    def keep_snapshot_before(self, step: int | None) -> None:
        """Keep the newest at or before this step, if the ranks can spare a slot; None lets it go."""
        usable = (
            each for each in self.index.complete() if step is not None and each.step <= step and not self._smallest_plan
        )
        self._before_spike = next(usable, None)

    def hold_for_rollback(self) -> None:
        """Call once a rollback is recorded. The newest snapshot that is left stays, and is written at once."""
        self.index.apply_invalidation()
        self._rollback_target = self.index.newest()
        self._is_hurried = self.has_unsaved
        self._write_if_due()

    @property
    def needs_last_slot(self) -> bool:
        """Whether a rank has no room for another snapshot beside the one that the job is to go back to."""
        return self._rollback_target is not None and self._smallest_plan is not None and self._smallest_plan.slots == 1

    def hurry_snapshot(self) -> None:
        """Have the workers take one at their next step."""
        self._wants_snapshot = True
        self._set_interval(1)

    @property
    def has_room_for_trial(self) -> bool:
        return self._smallest_plan is None or self._smallest_plan.slots >= _SLOTS_FOR_A_TRIAL

    def hold_for_trial(self, snapshot: SnapshotId | None) -> None:
        """Keep the snapshot from which an update's code is to start; None lets it go."""
        self._trial_start = snapshot
        self._release_unneeded()

    async def verified(self, snapshot: SnapshotId) -> FromMemory | None:
        """None unless all of it can be read now."""
        if not self.index.is_complete(snapshot):
            return None
        source = self._locate(snapshot)
        requests = {node: commands.VerifySnapshot(its) for node, its in self.index.by_node(snapshot).items()}
        return None if (await self._agents.request(requests, REQUEST_TIMEOUT)).failures else source

    def is_still_there(self, source: FromMemory) -> bool:
        return self.index.is_complete(source.version) and source == self._locate(source.version)

    async def save_for_good(self) -> int:
        """Write the job's present state, as a checkpoint that is never pruned. Returns its step."""
        save = _Save(self._context.ledger.state.step, asyncio.get_running_loop().create_future())
        self._saves.append(save)
        self.tick()
        return await save.written

    def save_for_stop(self) -> None:
        """The job may be killed before its step ends, so the newest snapshot is written without a wait for that."""
        if self._context.stop.ends_job and not self._has_saved_for_stop:
            self._has_saved_for_stop = True
            self._is_hurried = self.has_unsaved
            self._write_if_due()

    def tick(self) -> None:
        self.save_for_stop()
        self._write_if_due()
        if self._wants_snapshot or (self._saves and not self._served_by(self.index.newest())):
            self.hurry_snapshot()  # again, for workers that have started since
        self._replicator.retry_failed()

    async def choose_restore_source(self) -> Source | None:
        if (newest := self.index.newest()) is None or newest.step < (self._manager.newest_step or 0):
            await self._wait_for_write()  # it may be of the snapshot that has just been lost
        self._write_before_choice = self._writing if self._writing and self._writing.done() else None
        return await self._manager.choose_source(self)

    def can_restore(self, source: Source | None) -> bool:
        """False if snapshots or checkpoints have come or gone since it was chosen, so that it may not be the newest."""
        newest = self.index.newest()
        if isinstance(source, FromMemory):
            return (
                newest is not None
                and source == self._locate(newest)
                and newest.step >= (self._manager.newest_step or 0)
            )
        return self._writing is self._write_before_choice and not self.has_unsaved

    def begin_attempt(self, attempt: int, source: Source | None, world_size: int) -> None:
        for rank in [rank for rank in self._reduced if rank >= world_size]:
            self._note_buffers(rank, None)
        if isinstance(source, FromMemory) and source.directory:
            self._agents.send([self._agents.own_name], commands.PublishLocations(source.version, source.places))
        restored = source.version if isinstance(source, FromMemory) else None
        step = restored.step if restored else source.step if isinstance(source, FromStorage) else 0
        if attempt in self._context.ledger.state.lineage.trials:  # the run stays where the old code has left it
            restored = self.index.newest()
            step = restored.step if restored else step
            self._is_hurried |= self.has_unsaved and self._trial_start is not None
        self.index.begin_attempt(attempt, restored)
        self._counted_to = step
        self._saves = [save._replace(at_least=min(save.at_least, step)) for save in self._saves]
        self._final = None
        self._held_for_standby = None
        self._before_spike = None
        self._rollback_target = None
        self.interval.begin(now())
        self._replicator.begin_attempt()
        self.index.evict_unpinned(self._worth_keeping())
        self._agents.send(self._pool.nodes, commands.KeepSnapshots(self.index.snapshots()))

    @contextlib.contextmanager
    def hold_newest_snapshot(self) -> Iterator[FromMemory | None]:
        """For a spare to read while the job trains on. None if there is none, or the ranks cannot spare a slot."""
        if (snapshot := self.index.newest()) is None or self._smallest_plan:
            yield None
            return
        self._held_for_standby = snapshot
        try:
            yield FromMemory(snapshot, self._locate(snapshot).places)
        finally:
            self._held_for_standby = None
            self._release_unneeded()

    def try_storage(self) -> None:
        """Find out now, in the background, if no checkpoint could ever be written."""
        self._trial_write = self._trial_write or create_task(self._try_storage())

    async def make_durable(self) -> bool:
        """Write the newest snapshot, if that is needed. False if the job's newest state is not on storage."""
        await self._wait_for_write()
        delays = iter(RETRY_DELAYS)
        while self.has_unsaved and not self._has_given_up:
            bad_writers = len(self._bad_writers)
            writing = self._writing
            if writing is None or writing.done():
                writing = self._start_write(self._next_to_write())
            await self._wait_for_write()
            failure = None if writing.cancelled() else writing.result()
            has_other_writers = len(self._bad_writers) > bad_writers and len(self._pool.nodes) > 1
            if failure and failure.kind is not ErrorKind.LOST and not has_other_writers:
                if failure.kind is not ErrorKind.UNAVAILABLE or (delay := next(delays, None)) is None:
                    break
                await asyncio.sleep(delay)
        final = self._final
        return not self.has_unsaved and (final is None or self._manager.has(final) or self._is_invalid(final))

    async def close(self) -> None:
        if self._trial_write:
            await asyncio.wait([self._trial_write], timeout=_SLOW)  # so that it leaves nothing behind
        self.give_up()

    def give_up(self) -> None:
        """Stop all writing and copying, for good."""
        self._has_given_up = True
        self._replicator.cancel()
        self._answer_saves(self._saves, GoodputError("the job ended before it had written the checkpoint"))
        for task in (self._writing, self._trial_write):
            if task:
                task.cancel()

    async def intact_snapshot(self, at_least: int) -> FromMemory | None:
        """Only wrong bytes count against a copy. After any other error it is tried again, and another one first."""
        delays = iter((0.0, *RETRY_DELAYS))
        while (snapshot := self.index.newest()) and snapshot.step >= at_least:
            shards = self.index.by_node(snapshot)
            unread = None
            requests = {node: commands.VerifySnapshot(its) for node, its in shards.items()}
            for node, failure in (await self._agents.request(requests, REQUEST_TIMEOUT)).failures.items():
                if failure.kind is ErrorKind.CORRUPT:
                    warn(
                        f"the snapshot of step {snapshot.step} on {node} is damaged ({failure.message}); "
                        "looking for another copy"
                    )
                    self.index.drop_node(node, snapshot)
                elif failure.kind is not ErrorKind.LOST:
                    self.index.prefer_others(node, snapshot)
                    unread = RequestError(node, failure)
            if unread and (delay := next(delays, None)) is not None:
                await asyncio.sleep(delay)
            elif unread:
                raise GoodputError(
                    f"the snapshot of step {snapshot.step} may be intact, but cannot be read now ({unread}); mend "
                    "that and run the same command again, or go back to a checkpoint with `goodput rollback`"
                )
            elif self.index.is_complete(snapshot) and self.index.by_node(snapshot) == shards:
                return self._locate(snapshot)
        return None

    async def verify_checkpoint(self, folder: Location) -> int:
        """Each node reads a share, which its workers then find in its page cache.

        A node with a bad mount sees errors or missing files. So another node must confirm any damage.
        A bucket has no page cache, and its tensors are checked as the workers read them. They are read here too only
        if the same checkpoint is needed again, perhaps because a worker found damage.
        """
        tensors = not isinstance(folder, RemotePath) or folder == self._last_verified
        failed: dict[str, Failure] = {}
        while True:
            connected = [agent.name for agent in self._agents.connected() if agent.name not in failed]
            readers = [name for name in connected if name in self._pool.active] or connected
            damage = [failure for failure in failed.values() if failure.kind is ErrorKind.CORRUPT]
            if len(damage) > 1 or (damage and len(failed) == 1 and not readers):
                raise CorruptCheckpointError(damage[0].message)
            if not readers:
                raise RequestError(*next(each for each in failed.items() if each[1].kind is not ErrorKind.CORRUPT))
            requests = {
                name: commands.VerifyCheckpoint(str(folder), (i, len(readers)), tensors)
                for i, name in enumerate(readers)
            }
            replies = await self._agents.request(requests, _TRANSFER_TIMEOUT)
            if not replies.failures:
                self._last_verified = folder
                return replies.values[readers[0]]
            failed |= {node: each for node, each in replies.failures.items() if each.kind is not ErrorKind.LOST}

    def _locate(self, snapshot: SnapshotId) -> FromMemory:
        handles = self._agents.handles
        places = {}
        for rank, nodes in self.index.copies(snapshot).items():
            node, shard = next(iter(nodes.items()))
            places[rank] = ShardLocation(node, handles[node].registration.address, shard.folder)
        return FromMemory(snapshot, places, handles[self._agents.own_name].registration.address)

    def _note_buffers(self, rank: int, buffers: BufferPlan | None) -> None:
        before = self._reduced.pop(rank, None)
        if buffers:
            self._reduced[rank] = buffers
        if buffers and (self._smallest_plan is None or buffers.protection <= self._smallest_plan.protection):
            self._smallest_plan = buffers
        elif before and self._smallest_plan and before.protection == self._smallest_plan.protection:
            self._smallest_plan = min(self._reduced.values(), key=lambda plan: plan.protection, default=None)
        self._replicator.enable(self._smallest_plan is None or self._smallest_plan.copies > 0)

    def _tell_shortfall(self) -> None:
        job = self._context.job
        worst = self._smallest_plan
        told = self._warned_plan
        if worst and (told is None or worst.protection < told.protection):
            self._warned_plan = worst
            if text := shortfall(worst, self._longest_gap, has_peers=job.clustered):
                self._context.incidents.warn(text)

    def _is_invalid(self, snapshot: SnapshotId) -> bool:
        return self._context.ledger.state.lineage.is_invalid(snapshot.attempt, snapshot.step)

    def _worth_keeping(self) -> set[SnapshotId]:
        slots = self._smallest_plan.slots if self._smallest_plan else self._context.job.slots
        # Of two slots, one must come free again, unless a newer copy is on its way.
        keep = set(filter(None, [self._replicator.replicated] if slots > 2 or self._replicator.is_busy else []))
        keep.update(filter(None, [self._held_for_standby, self._before_spike, self._rollback_target]))
        keep.update(filter(None, [self._trial_start, self._due_by_steps if slots > 2 else None]))
        # A NaN in the weights at step N first shows in step N's loss, after snapshot N was taken. So the snapshot
        # before is kept too, if a slot is free, to have one to roll back to.
        with_newest_two = keep.union(self.index.complete()[:2])
        return with_newest_two if len(with_newest_two.union(self.index.pinned())) < slots else keep

    def _release_unneeded(self) -> None:
        self._release(self.index.evict_unpinned(self._worth_keeping()))

    def _release(self, snapshots: list[SnapshotId]) -> None:
        if snapshots:
            self._agents.send(self._pool.nodes, commands.ReleaseSnapshots(snapshots))

    def _set_interval(self, every: int) -> None:
        """After a takeover, some of the active nodes may not have come back."""
        nodes = [name for name in self._pool.active if name in self._pool.nodes]
        self._agents.send(nodes, commands.SetSnapshotInterval(every))

    def _count_steps(self, snapshot: SnapshotId) -> None:
        """If the snapshot at a multiple was missed, the next one stands in."""
        every = self._context.job.settings.checkpoint_steps
        if every and snapshot.step // every > self._counted_to // every:
            self._counted_to = snapshot.step
            self._due_by_steps = snapshot

    def _served_by(self, snapshot: SnapshotId | None) -> list[_Save]:
        return [save for save in self._saves if snapshot and save.at_least <= snapshot.step]

    def _answer_saves(self, saves: list[_Save], outcome: int | GoodputError) -> None:
        waiting = [save.written for save in saves]
        self._saves = [save for save in self._saves if save.written not in waiting]
        for written in (each for each in waiting if not each.done()):
            if isinstance(outcome, int):
                written.set_result(outcome)
            else:
                written.set_exception(outcome)

    @property
    def _unwritten_by_steps(self) -> SnapshotId | None:
        due = self._due_by_steps
        return due if due and self.index.is_complete(due) and not self._manager.has(due) else None

    def _next_to_write(self) -> SnapshotId:
        snapshot = (None if self._has_saved_for_stop else self._unwritten_by_steps) or self.index.newest()
        assert snapshot is not None
        return snapshot

    def _write_if_due(self) -> None:
        is_timely = (self._is_hurried or now() >= self._write_due) and self.has_unsaved
        is_asked_for = self._served_by(self.index.newest())
        if not (is_timely or is_asked_for or self._unwritten_by_steps) or self._has_given_up:
            return
        if self._writing is None or self._writing.done():
            self._start_write(self._next_to_write())
        elif now() - self._write_began > _SLOW and not (self._is_hurried or is_asked_for):
            self._context.incidents.warn(
                f"storage is slow: a checkpoint takes longer to write to {self._manager.directory.path} than "
                "--checkpoint-every allows, so there will be fewer of them; training goes on"
            )

    async def _wait_for_write(self) -> None:
        if self._writing and not self._writing.done():
            await asyncio.wait([self._writing])

    def _start_write(self, snapshot: SnapshotId) -> asyncio.Task[Failure | None]:
        self.index.pin(snapshot)
        self._due_by_steps = None
        if self._is_hurried and self._has_saved_for_stop and not snapshot.final:
            self._manager.mark_stopgap(snapshot.step)
        self._is_hurried &= snapshot != self.index.newest()
        self._write_began = now()
        self._write_due = now() + self._context.job.settings.checkpoint_every
        shards = self.index.by_node(snapshot, avoid=self._bad_writers)
        if any(shard.slot >= self._context.job.slots for its in shards.values() for shard in its):
            self._replicator.keep_for_reading(snapshot)
        self._writing = create_task(self._write(snapshot, shards))
        return self._writing

    async def _write(self, snapshot: SnapshotId, shards: dict[str, list[SnapshotShard]]) -> Failure | None:
        write = functools.partial(self._write_shards, snapshot, shards)
        saves = self._served_by(snapshot)
        if failure := await self._manager.commit(snapshot, next(self._tries), write, for_good=bool(saves)):
            if failure.kind is not ErrorKind.LOST:
                self._answer_saves(saves, GoodputError(f"the checkpoint was not written ({failure.message})"))
            self._write_due = min(self._write_due, now() + _RETRY_AFTER)
            if failure.kind is ErrorKind.CORRUPT and self._manager.newest_step is None:
                # Better now than at the first resume.
                self._context.stop.fail(GoodputError(f"no checkpoint can be committed: {failure.message}"))
        elif not self._is_invalid(snapshot):
            self._answer_saves(saves, snapshot.step)
            if self._due_by_steps:  # without a wait for the next beat
                asyncio.get_running_loop().call_soon(self._write_if_due)
        return failure

    async def _write_shards(
        self, snapshot: SnapshotId, shards: dict[str, list[SnapshotShard]], staging: Location
    ) -> None:
        requests = {node: commands.WriteShards(str(staging), its) for node, its in shards.items()}
        try:
            replies = await self._agents.request(requests, _TRANSFER_TIMEOUT)
        finally:
            self.index.unpin(snapshot)
            self._replicator.keep_for_reading(None)
        self._release_unneeded()
        # The next try takes those shards from their other holders.
        self._bad_writers = self._bad_writers.difference(replies.values).union(replies.failures)
        _raise_first_failure(replies)

    async def _try_storage(self) -> None:
        async def write(staging: Location) -> None:
            requests = {node: commands.WriteTrial(str(staging), number) for number, node in enumerate(nodes)}
            _raise_first_failure(await self._agents.request(requests, _TRANSFER_TIMEOUT))

        try:
            nodes = list(self._pool.active)
            await self._manager.try_commit(len(nodes), write)
        except GoodputError as error:
            self._context.stop.fail(error)


def _raise_first_failure(replies: Replies[None]) -> None:
    for node, failure in replies.failures.items():
        # A shard that is gone from memory says nothing against the state or the storage.
        raise RequestError(
            node, Failure(ErrorKind.UNAVAILABLE, failure.message) if failure.kind is ErrorKind.CORRUPT else failure
        )
