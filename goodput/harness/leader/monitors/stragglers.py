"""Watch an attempt for a rank that makes the job slower."""

import asyncio
import statistics
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from goodput.harness.leader.monitors.hangs import Collect
from goodput.harness.protocol.commands import CollectDiagnostics
from goodput.harness.protocol.steps import StepRecord
from goodput.monitors import stragglers
from goodput.monitors.hangs.rank_status import RankStatus
from goodput.monitors.step_times import StepTimes
from goodput.monitors.stragglers import WINDOW, Straggler, StragglerDetector
from goodput.utils.aio import now, to_daemon_thread

_WARM_UP = 4  # steps
_CONFIRM_AFTER = 20.0
_RECHECK = 60.0  # for as long as a straggler is named
_RECHECK_WHILE_SLOW = 600.0  # a straggler may have begun during a slowdown that had another cause


class Persisting(NamedTuple):
    """A straggler that has been found again, in steps after those in which it was named."""

    straggler: Straggler
    seconds_lost: float
    """Since it was named."""


class StragglerMonitor:
    """The step times say when the job is slower, at no cost. Only then are the flight recorders asked who is late.

    They are also asked once early on, when they hold little, since a rank may be slow from the first step.
    """

    def __init__(
        self,
        times: StepTimes,
        collect: Collect,
        on_change: Callable[[Straggler | None, bool], Awaitable[None]],
        warn: Callable[[str], None],
    ) -> None:
        self._times = times
        self._collect = collect
        self._on_change = on_change
        self._warn = warn
        self._steps: deque[tuple[float, float]] = deque(maxlen=2 * WINDOW)
        self._detector = StragglerDetector()
        self._with_cpu_waits = StragglerDetector()
        self._examined_until = 0.0
        self._count = 0
        self._count_at_look = 0
        self._needs_second_check = False
        self._knows_arrivals = False
        """Whether the recorders show when the ranks really reach a collective."""
        self._current: Straggler | None = None
        self._named_at: tuple[int, float] | None = None
        """The count of steps, and the time."""
        self._work_seconds: deque[float] = deque(maxlen=WINDOW)
        self._ready = asyncio.Event()
        times.new_attempt()

    @property
    def step_seconds(self) -> float | None:
        """The median of the latest steps, without their stalls. None until enough have followed the warm-up."""
        return statistics.median(self._work_seconds) if self._count > WINDOW + _WARM_UP else None

    @property
    def persisting(self) -> Persisting | None:
        if not (self._current and self._named_at) or self._count_at_look < self._named_at[0] + WINDOW // 2:
            return None
        if self._times.is_faster:  # the next look will tell whether it is over
            return None
        return Persisting(self._current, self._current.share * (self._examined_until - self._named_at[1]))

    def observe(self, rows: Sequence[StepRecord]) -> None:
        for row in rows:
            if row.steps:
                self._count += 1
                self._steps.append((row.time - row.seconds, row.time))
                self._work_seconds.append((row.seconds - row.stall) / row.steps)
                self._times.add(self._work_seconds[-1])
        if self._count > WINDOW and self._should_check():
            self._ready.set()

    async def run(self) -> None:
        while True:
            await self._ready.wait()
            await self._check()
            self._ready.clear()

    def _should_check(self) -> bool:
        fresh = self._count - self._count_at_look
        if not self._count_at_look:
            return True
        if self._current:
            is_unconfirmed = self._named_at is not None and self._named_at[0] == self._count_at_look
            wait = _CONFIRM_AFTER if is_unconfirmed else _RECHECK
            return fresh >= WINDOW // 2 and (self._times.is_faster or now() - self._examined_until > wait)
        if self._detector.has_suspect and self._may_be_slowed(stragglers.LEAST_SHARE):
            return fresh >= WINDOW // 6
        is_overdue = self._steps[-1][1] - self._examined_until > _RECHECK_WHILE_SLOW
        is_still_slow = is_overdue and self._times.has_lost(stragglers.LEAST_SHARE)
        return fresh >= WINDOW // 2 and (self._times.is_slower or self._needs_second_check or is_still_slow)

    def _may_be_slowed(self, share: float) -> bool:
        """Whether the job is slower by a good part of this share.

        With no earlier step time to compare with, late arrival alone counts as a slowdown.
        """
        return self._times.has_lost(share / 2) or (self._knows_arrivals and not self._times.has_reference)

    async def _check(self) -> None:
        steps = [step for step in self._steps if step[1] > self._examined_until]
        # The first look at a slowdown may find nobody, since some of its steps are from before. It gets a second.
        self._needs_second_check = not self._needs_second_check and self._times.is_slower
        self._times.examined()
        self._count_at_look = self._count
        if not steps:
            return
        self._examined_until = steps[-1][1]
        asked = now()
        ages = [(asked - start, asked - end) for start, end in steps]
        dumped = await self._collect(CollectDiagnostics(dumps=True, dumps_since=ages[0][0] + 0.1, steps=ages))
        await self._add_lateness(steps, dumped.statuses if dumped else [])
        found = self._detector.straggler()
        before = self._current
        if not (found or self._detector.has_suspect or self._with_cpu_waits.has_suspect):
            self._times.note_no_straggler()
        if found and not (before or self._may_be_slowed(found.share)):
            found = None
        if found and not self._knows_arrivals:
            self._warn(
                f"steps have become slower, and rank {found.rank} is the last to issue its collectives. That alone "
                "proves nothing on a GPU; with TORCH_NCCL_ENABLE_TIMING=1 goodput can tell whether it is a straggler"
            )
            self._detector = StragglerDetector()
            return
        if not found and (starved := self._with_cpu_waits.straggler()) and self._may_be_slowed(starved.share):
            self._warn(
                f"rank {starved.rank} waits for a CPU core, and the others wait for it for {starved.share:.0%} of each "
                "step; its node runs more than it has cores for"
            )
        self._current = found
        if is_new := found is not None and (before is None or before.rank != found.rank):
            self._named_at = self._count_at_look, self._examined_until
        if found or before:
            await self._on_change(found, is_new)

    async def _add_lateness(self, steps: list[tuple[float, float]], statuses: Sequence[RankStatus]) -> None:
        dumps = {s.rank: (s.dump, s.dump_clock + s.node_clock) for s in statuses if s.dump}
        nccl = [entry for dump, _ in dumps.values() for entry in dump.entries if entry.backend == "nccl"]
        is_timed = any(entry.duration_ms is not None for entry in nccl)
        self._knows_arrivals = is_timed or not nccl
        of_hosts = await to_daemon_thread(lambda: stragglers.lateness(dumps, steps))
        lateness = await to_daemon_thread(lambda: stragglers.device_lateness(dumps, steps)) if is_timed else of_hosts
        cpu_waits = {s.rank: s.cpu_waits for s in statuses}
        for_cores = await to_daemon_thread(lambda: stragglers.lateness_for_cores(cpu_waits, steps))
        for (start, end), late, host_late, for_core in zip(steps, lateness, of_hosts, for_cores, strict=True):
            if late:
                self._with_cpu_waits.add(end - start, late)
                excused = {rank: for_core[rank] for rank in late}
                if is_timed:  # a host that is ahead of its GPU delays nothing by waiting for a core
                    excused = {rank: min(excused[rank], max((host_late or {}).get(rank, 0.0), 0.0)) for rank in late}
                self._detector.add(end - start, {rank: late[rank] - excused[rank] for rank in late})
