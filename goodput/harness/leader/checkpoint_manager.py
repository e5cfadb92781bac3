"""Commit checkpoints, prune them, and choose where to resume."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from goodput.checkpoint.snapshot.records import SnapshotId
from goodput.checkpoint.storage.checkpoints import CheckpointHeader
from goodput.checkpoint.storage.resume import ResumeSelector
from goodput.errors import CorruptCheckpointError, GoodputError, StorageUnavailableError
from goodput.harness.control.context import RunContext
from goodput.harness.control.retries import STALL_TIMEOUT, retry
from goodput.harness.leader.ledger import Ledger
from goodput.harness.protocol.reports import ErrorKind, Failure, RequestError
from goodput.harness.protocol.worker import FromMemory, FromStorage, Source
from goodput.ledger.events import Checkpointed, CheckpointFailed, CommandDue
from goodput.store.location import Location
from goodput.utils.aio import now, to_daemon_thread
from goodput.utils.console import valid_text, warn
from goodput.utils.log import ignoring

T = TypeVar("T")

_BRIEF_TIMEOUT = 5.0  # for what the job can go on without


class StateReader(Protocol):
    """Reads saved state, through the job's agents."""

    async def intact_snapshot(self, at_least: int) -> FromMemory | None:
        """The newest snapshot that is whole in memory, unless it is older than this step."""

    async def verify_checkpoint(self, folder: Location) -> int:
        """Read all of a checkpoint, and return its step. Raises CorruptCheckpointError only for damage."""


class CheckpointManager:
    """The one writer of the checkpoint directory in an epoch. Its caller moves the bytes."""

    def __init__(
        self,
        run: RunContext,
        ledger: Ledger,
        confirm_leadership: Callable[[], Awaitable[bool]],
        warn_once: Callable[[str], None],
    ) -> None:
        self.directory = run.checkpoints
        self._run = run
        self._settings = run.job.settings
        self._ledger = ledger
        self._lineage = ledger.state.lineage
        self._confirm_leadership = confirm_leadership
        self._warn = warn_once
        self._newest: SnapshotId | None = None
        self._has_cleared = False
        self._has_given_up = False
        """Checkpoints that a rollback has given up are yet to be set aside."""
        self._stopgap: int | None = None
        self._diverged: tuple[int, int] | None = None
        self.pruning = asyncio.Lock()
        """Whoever holds it can rely on a checkpoint that it has found."""

    @property
    def newest_step(self) -> int | None:
        """Of the newest valid checkpoint that is known."""
        newest = self._newest
        return newest.step if newest and not self._lineage.is_invalid(newest.attempt, newest.step) else None

    def has(self, snapshot: SnapshotId) -> bool:
        """Whether a valid checkpoint is at least as new as this snapshot."""
        newest = self._newest if self.newest_step is not None else None
        return newest is not None and (newest.step, newest.final) >= (snapshot.step, snapshot.final)

    def loss_diverged(self, attempt: int, step: int) -> None:
        """Prune nothing until a later attempt has passed this step."""
        if attempt not in self._lineage.trials:
            self._diverged = attempt, step

    async def open(self, *, takeover: bool) -> None:
        """Find the newest checkpoint. A leader that takes over can go on from memory while storage is away."""
        if not takeover:
            (await _read(self.directory.path, self._select)).require_known()
            return
        try:
            await self._select(_BRIEF_TIMEOUT)
        except (OSError, StorageUnavailableError) as error:
            self._warn(f"cannot read {self.directory.path} ({Failure.of(error).message}); training goes on")
            if self._lineage.checkpoint is not None:
                self._newest = SnapshotId(self._lineage.checkpoint, False, self._ledger.state.attempts, 0)

    async def choose_source(self, reader: StateReader) -> Source | None:
        """The newest valid state in any tier, or None for a fresh start. Raises rather than start over lost work."""
        # Storage is not touched on the way to a snapshot, so it may be as slow as it likes.
        is_settled = self._knows_newest and not self._has_given_up
        if is_settled and (snapshot := await reader.intact_snapshot(self.newest_step or 0)):
            return snapshot
        return await self._choose_from_storage(reader)

    async def commit(
        self, snapshot: SnapshotId, number: int, write: Callable[[Location], Awaitable[None]], *, for_good: bool
    ) -> Failure | None:
        """Have `write` fill a staging folder, and publish that as a checkpoint. Each try needs its own `number`."""
        ledger = self._ledger
        began = now()
        header = CheckpointHeader(
            step=snapshot.step,
            world_size=snapshot.world_size,
            run=self._run.run_id,
            epoch=ledger.epoch,
            attempt=snapshot.attempt,
            milestone=for_good,
            run_dir=valid_text(str(self._run.run_dir.path)),
        )
        staging = self.directory.staging(header, number)
        run_began = ledger.state.began
        try:
            await write(staging)
            await self._clear_stale_staging(STALL_TIMEOUT)
            await self._require_leadership()
            if self._lineage.is_invalid(snapshot.attempt, snapshot.step):
                await self._discard(staging)
                return None
            keep_every = self._settings.keep_every
            manifest = await _on_storage(lambda: self.directory.commit(header, run_began, keep_every, number))
        except (OSError, GoodputError) as error:
            failure = Failure.of(error)
            ledger.record(CheckpointFailed(time=ledger.time(), step=snapshot.step, reason=failure.message))
            self._warn(
                f"the checkpoint of step {snapshot.step} was not written ({failure.message}); earlier ones are intact"
            )
            await self._discard(staging)
            return failure
        if self._lineage.is_rolled_back(snapshot.attempt, snapshot.step):  # as it was published; it is set aside later
            return None
        ledger.record(Checkpointed(time=ledger.time(), step=snapshot.step, seconds=now() - began, size=manifest.size))
        if self._run.job.runs_on_checkpoint:
            ledger.record(CommandDue(time=ledger.time(), step=snapshot.step))
        if not self._knows_newest:  # a rollback has left checkpoints that may be newer than this snapshot
            self._has_given_up = True
            with ignoring(OSError, StorageUnavailableError):
                await self._select(_BRIEF_TIMEOUT)
        if not self.has(snapshot):
            self._newest = snapshot
        async with self.pruning:
            await self._prune(header)
        return None

    async def at_or_before(self, step: int) -> int | None:
        """The step of the newest checkpoint that a rollback to this one could use."""

        def find() -> int | None:
            return ResumeSelector(self.directory, self._run.run_id, self._ledger.epoch, self._lineage).at_or_before(
                step
            )

        return await _read(self.directory.path, lambda: _on_storage(find))

    async def folder_of(self, step: int) -> Location | None:
        """None if that checkpoint is not there. Raises if storage keeps failing."""

        def find() -> Location | None:
            return self.directory.folder(step) if step in self.directory.steps() else None

        return await _read(self.directory.path, lambda: _on_storage(find))

    async def try_commit(self, parts: int, write: Callable[[Location], Awaitable[None]]) -> None:
        """Go through a commit with small files. Raises if no checkpoint could ever be written."""
        staging = self.directory.trial_staging(self._ledger.epoch)
        try:
            await write(staging)
            await _on_storage(lambda: self.directory.commit_trial(staging, parts))
        except (OSError, GoodputError) as error:
            failure = Failure.of(error)
            await self._discard(staging)
            problem = f"a trial write to {self.directory.path} has failed ({failure.message})"
            if failure.kind in (ErrorKind.UNUSABLE, ErrorKind.CORRUPT):
                raise GoodputError(
                    f"no checkpoint can be committed: {problem}; choose another --checkpoint-dir"
                ) from error
            if failure.kind is not ErrorKind.LOST:
                self._warn(f"{problem}; training goes on")

    @property
    def _knows_newest(self) -> bool:
        return self._newest is None or self.newest_step is not None

    @property
    def _awaiting_command(self) -> list[int]:
        return self._ledger.state.steering.commands_due if self._run.job.runs_on_checkpoint else []

    async def _select(self, timeout: float = STALL_TIMEOUT) -> ResumeSelector:
        await self._clear_stale_staging(timeout)
        selector = await to_daemon_thread(
            lambda: ResumeSelector(self.directory, self._run.run_id, self._ledger.epoch, self._lineage), timeout
        )
        # It counts as final, so that a run which has nothing left to do does not write the same step again.
        self._newest = SnapshotId(selector.newest[0], True, selector.newest[1], 0) if selector.newest else None
        return selector

    async def _choose_from_storage(self, reader: StateReader) -> Source | None:
        folder = self.directory.path
        selector = await _read(folder, self._select)
        source: Source | None = None
        step: int | None = None
        while candidate := await _read(folder, lambda: _on_storage(selector.next_candidate)):
            if source := await reader.intact_snapshot(0 if candidate.is_invalid else candidate.step):
                break
            try:
                verify = functools.partial(reader.verify_checkpoint, candidate.folder)
                step = None if candidate.is_dcp else await _read(candidate.folder, verify)
            except CorruptCheckpointError as error:
                warn(selector.reject(candidate.folder, str(error)))
                continue
            source = FromStorage(str(candidate.folder), candidate.weights_only, candidate.is_dcp, step or 0)
            step = -1 if candidate.weights_only else step
            break
        source = source or await reader.intact_snapshot(0)
        step = source.version.step if isinstance(source, FromMemory) else step
        await _read(folder, self._require_leadership)
        accept = functools.partial(selector.accept, step) if source else selector.start_from_scratch
        for note in await _read(folder, lambda: _on_storage(accept)):
            warn(note)
        self._has_given_up = False
        await _read(folder, self._select)
        return source

    async def _require_leadership(self) -> None:
        """If the run's store does not answer, the checkpoints themselves may show a later leader."""
        if not await self._confirm_leadership():
            for header in await _on_storage(self.directory.headers):
                if header.run == self._run.run_id and header.epoch > self._ledger.epoch:
                    raise GoodputError(f"a later leader has already written step {header.step}")

    async def _clear_stale_staging(self, timeout: float) -> None:
        """This also fences an earlier leader that was paused in the middle of a commit."""
        if not self._has_cleared:
            await to_daemon_thread(lambda: self.directory.clear_leftovers(self._ledger.epoch), timeout)
            self._has_cleared = True

    async def _discard(self, staging: Location) -> None:
        with ignoring(OSError):
            await to_daemon_thread(lambda: self.directory.discard(staging), _BRIEF_TIMEOUT)

    def mark_stopgap(self, step: int) -> None:
        """This step is written in case a stop has no time for a later one, which then takes its place."""
        self._stopgap = step

    def _drop_stopgap(self) -> None:
        step = self._stopgap
        lineage = self._lineage
        if step is not None and step < (self.newest_step or 0) and lineage.before_spike is None:
            self._stopgap = None
            if (header := self.directory.header(step)) and not header.milestone and step not in self._awaiting_command:
                self.directory.delete(step)

    async def _prune(self, newest: CheckpointHeader) -> None:
        if self._diverged and not (newest.attempt > self._diverged[0] and newest.step > self._diverged[1]):
            self._warn("a recorded loss was not finite, so no checkpoint is pruned")
        elif not self._lineage.is_invalid(newest.attempt, newest.step) and newest.step != self._stopgap:
            lineage = self._lineage
            keep = self._settings.keep
            needed = [*lineage.stages, *self._awaiting_command]
            try:
                await _on_storage(self._drop_stopgap)
                await _on_storage(lambda: self.directory.prune(newest, keep, lineage.before_spike, needed))
            except (OSError, StorageUnavailableError) as error:
                self._warn(f"old checkpoints cannot be pruned ({Failure.of(error).message})")


async def _on_storage(work: Callable[[], T]) -> T:
    return await to_daemon_thread(work, STALL_TIMEOUT)


async def _read(folder: Location, operation: Callable[[], Awaitable[T]]) -> T:
    """An error of storage is tried again, and then ends the job. It never counts against what is stored."""
    try:
        return await retry(operation)
    except (OSError, StorageUnavailableError, RequestError) as error:
        raise GoodputError(
            f"{folder} may be intact, but cannot be read now ({Failure.of(error).message}); "
            "mend the storage, and run the same command again"
        ) from error
