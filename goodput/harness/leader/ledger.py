"""Append events to the ledger, and keep the run's state up to date with them."""

import asyncio
import errno
import sys
from collections.abc import Callable, Sequence

from goodput import torch_private
from goodput.config.settings import Settings
from goodput.errors import GoodputError
from goodput.harness.control.retries import STALL_TIMEOUT, retry
from goodput.ledger import events, log
from goodput.ledger.run_state import Lineage, RunState
from goodput.store.job_identity import arguments_of, differences
from goodput.store.location import write_interval
from goodput.store.run_dir import RunDir
from goodput.utils.aio import Condition, create_task, now, to_daemon_thread, until_stalled
from goodput.utils.console import valid_text, warn
from goodput.utils.log import ignoring
from goodput.utils.redaction import redact

_QUIET = 5.0
_RETRY_AFTER = 1.0
_FLUSH_TIMEOUT = 10.0
_SAVE_STATE_EVERY = 256 << 10  # bytes of events, and so about the most that a new leader reads


def notes(lineage: Lineage, step: int) -> list[str]:
    """For the newest launch, of a run that has reached `step`."""
    launch = lineage.launch
    last = lineage.previous_launch
    if launch is None or last is None or not launch.arguments or lineage.begins_anew:
        return []
    found = []
    if launch.fresh:
        found.append(
            "--fresh applies once, and this command has had it, so the run goes on; "
            "to start again, use another --run-dir"
        )
    elif launch.resume_from and lineage.checkpoint is not None:
        found.append(
            f"--resume-from {launch.resume_from} was applied in an earlier launch, so the run goes on from its own "
            "state; to go back there again, add --fresh"
        )
    if launch.init_from and lineage.checkpoint is not None:
        found.append(
            "--init-from is not used, since the run has state of its own; to start from those weights, add --fresh"
        )
    before = arguments_of(last, launch.arguments[0]) or redact(last.command)
    if step and before != launch.arguments:
        found.append(
            f"this run is resumed with other arguments than its last launch ({differences(before, launch.arguments)}); "
            "for a new experiment, add --fresh or use another --run-dir"
        )
    return found


async def read_ledger(run_dir: RunDir) -> tuple[RunState, log.Position, int]:
    """The state at the end of the ledger, where that end is, and how many bytes it took to get there."""

    def read(advance: Callable[[int], None]) -> tuple[RunState, log.Position, int]:
        reader = run_dir.ledger_reader()
        return log.load_state(reader, advance), reader.position, reader.bytes_read

    return await retry(lambda: until_stalled(read, STALL_TIMEOUT))


class Ledger:
    """One leader's file of the ledger. Recording never waits: a background task writes, syncs and retries."""

    def __init__(
        self, run_dir: RunDir, epoch: int, clock_offset: float, state: RunState, follows: log.Position, unsaved: int
    ) -> None:
        """`clock_offset` turns the loop's clock into ledger time. The last three are from `read_ledger`."""
        self.epoch = epoch
        self.state = state
        self.follows = follows
        self.listeners: list[Callable[[events.Event], None]] = []
        """Called on the loop with each event, so they must not block."""
        self._run_dir = run_dir
        self._clock_offset = clock_offset
        self._recorded_at = now()
        self._unwritten: list[bytes] = []
        self._written = log.Position(epoch)
        self._bytes_since_state = unsaved
        self._error: OSError | None = None
        self._changes = Condition()
        self._writing = create_task(self._write())

    def time(self, moment: float | None = None) -> float:
        """Ledger time, now or at a moment of the loop's clock. It never jumps, whatever the wall clock does."""
        return round((now() if moment is None else moment) + self._clock_offset, 6)

    def record(self, event: events.Event) -> None:
        self.state.apply(event)
        self._unwritten.append(log.encode(event))
        self._recorded_at = now()
        self._changes.notify()
        for listener in self.listeners:
            listener(event)

    def keep_alive(self) -> None:
        if now() - self._recorded_at > _QUIET:
            self.record(events.Alive(time=self.time()))

    async def launch(
        self,
        began: float,
        node: str,
        arguments: list[str],
        settings: Settings,
        *,
        takeover: bool = False,
        roles: Sequence[str] = (),
    ) -> list[str]:
        """Record the first events of this epoch, and return what to tell the user about the launch."""
        state = self.state
        time = self.time(began)
        step = state.step
        lineage = state.lineage
        killed = state.began and state.status == "running"
        self.record(
            events.Launched(
                time=time,
                format=events.FORMAT,
                epoch=self.epoch,
                node=node,
                command=redact(list(map(valid_text, sys.argv))),
                arguments=redact(list(map(valid_text, arguments))),
                resume_from=str(settings.resume_from) if settings.resume_from else None,
                init_from=valid_text(str(settings.init_from)) if settings.init_from else None,
                fresh=settings.fresh,
                gpu_hour_price=settings.gpu_hour_price,
                takeover=takeover,
                roles=list(roles),
                follows=self.follows[:2] if self.follows.epoch else None,
            )
        )
        if takeover:
            return []
        if killed:
            evidence = ["the launch before this one recorded no end: it was killed, or its machine went down"]
            cause = events.LEADER_KILLED
            self.record(
                events.Incident(time=time, kind="crash", cause=cause, action="restart", step=step, evidence=evidence)
            )
        if lineage.begins_anew and step:
            cause = "resume_from" if settings.resume_from else "fresh"
            self.record(
                events.Incident(time=time, kind="rollback", cause=cause, action="restart", planned=True, step=step)
            )
        # A later leader that did not find this launch would start anew a second time, and set its work aside.
        if lineage.begins_anew and not await self.flush(STALL_TIMEOUT):
            raise GoodputError(
                f"cannot record the new start in {self._run_dir.ledger}; mend the storage, and try again"
            )
        return [*filter(None, [torch_private.untested_version()]), *notes(lineage, step)]

    async def close(self) -> None:
        """Write what is left, if the store allows that soon."""
        if not await self.flush():
            if self._error and self._error.errno in (errno.ENOSPC, errno.EDQUOT):
                create_task(to_daemon_thread(self._run_dir.release_space))
            if not await self.flush(_FLUSH_TIMEOUT):
                warn(f"the last {len(self._unwritten):,} events are not in the ledger, so its report is incomplete")
        self.abandon()

    def abandon(self) -> None:
        self._writing.cancel()

    async def flush(self, timeout: float = 2 * _RETRY_AFTER) -> bool:
        """Whether all events were on storage within `timeout` seconds."""
        return await self._changes.until(lambda: not self._unwritten, timeout)

    async def _write(self) -> None:
        while await self._changes.until(lambda: self._unwritten):
            try:
                await self._write_batch()
                self._error = None
                if pause := write_interval(self._run_dir.path):  # so that the next batch has all that comes meanwhile
                    await asyncio.sleep(pause)
            except OSError as error:
                if self._error is None:
                    warn(f"cannot write to the ledger in {self._run_dir.path} ({error.strerror}); training goes on")
                self._error = error
                await asyncio.sleep(_RETRY_AFTER)

    async def _write_batch(self) -> None:
        """After a failure the same bytes go to the same offset, so it does not matter how many had arrived."""
        store, (epoch, offset, lines) = self._run_dir.store, self._written
        count = len(self._unwritten)
        data = b"".join(self._unwritten)
        end = log.Position(epoch, offset + len(data), lines + count)
        state = log.encode_state(self.state, end) if self._bytes_since_state >= _SAVE_STATE_EVERY else None
        await to_daemon_thread(lambda: store.write_at(log.ledger_key(epoch), offset, data, sync=True))
        self._written, self._bytes_since_state = end, 0 if state else self._bytes_since_state + len(data)
        if state:
            with ignoring(OSError):
                await to_daemon_thread(lambda: log.save_state(store, epoch, state))
        del self._unwritten[:count]
        self._changes.notify()
