"""Watch an attempt for hangs: keep the time, ask for evidence when progress stops, and have it judged."""

import asyncio
import dataclasses
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence

import msgspec

from goodput.harness.leader.incidents import IncidentReporter
from goodput.harness.leader.root_cause import at_step
from goodput.harness.protocol.commands import CollectDiagnostics, Diagnostics
from goodput.harness.protocol.steps import StepRecord
from goodput.monitors.hangs.detector import Hang, HangDetector, NeedsDump, Stage, Stall
from goodput.monitors.hangs.rank_status import RankStatus
from goodput.monitors.hangs.timeouts import HangTimeouts
from goodput.policy import Fault
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.console import format_ranks
from goodput.utils.values import format_duration

_POLL = 0.25
_QUIET = 0.9  # steps are reported a few times a second, so a longer gap may be a stall
_TRAFFIC_AFTER = 1.0  # seconds by which a step is overdue before the sockets are read too
_SUSPEND_CHECK_INTERVAL = 1.0
_SUSPENDED = 0.75  # a nap that overruns by this much was not merely late

Collect = Callable[[CollectDiagnostics], Awaitable[Diagnostics | None]]


class HangMonitor:
    """Polls the ranks while no step is reported, and gives what it finds to a `HangDetector`."""

    def __init__(
        self, timeouts: HangTimeouts, collect: Collect, node_of: Mapping[int, str], incidents: IncidentReporter
    ) -> None:
        self._timeouts = timeouts
        self._incidents = incidents
        self._stalled_since: float | None = None
        self._collect = collect
        self._node_of = node_of
        self._started = self._stepped_at = self._moved_at = self._awake_at = self._resumed_at = now()
        self._detector: HangDetector | None = None
        self._last_progress: object = None
        self._backends: set[str] = set()
        self._stepped = False
        self._expects_steps = timeouts.has_seen_steps
        self._paused = 0.0  # how long the job, and we with it, has been suspended since its last step

    def expect_steps(self) -> None:
        self._expects_steps = True

    def observe(self, rows: Sequence[StepRecord]) -> None:
        for row in rows:
            if self._stepped:
                self._timeouts.learn_step(row.seconds / max(row.steps, 1), row.phases)
            elif row.steps:
                self._stepped = True
                self._timeouts.learn_start(row.time - self._started)
            self._stepped_at = row.time
            self._paused = 0.0
            self._moved_at = max(row.time, self._moved_at)
        if rows:
            self._job_moved()

    async def until_hung(self) -> Fault:
        clock = create_task(self._notice_suspensions())
        try:
            return await self._watch()
        finally:
            clock.cancel()

    async def _notice_suspensions(self) -> None:
        """Time in which this process did not run is not held against the job."""
        while True:
            self._awake_at = now()
            await asyncio.sleep(_SUSPEND_CHECK_INTERVAL)
            if (gap := now() - self._awake_at - _SUSPEND_CHECK_INTERVAL) > _SUSPENDED:
                self._paused += gap
                self._resumed_at = now()
                self._detector = None

    async def _watch(self) -> Fault:
        while True:
            await asyncio.sleep(self._pause())
            request = CollectDiagnostics(traffic=now() - self._moved_at > self._timeouts.usual_step + _TRAFFIC_AFTER)
            if now() - self._stepped_at < _QUIET or (seen := await self._collect(request)) is None:
                continue
            detector = self._current_detector(seen.statuses)
            at = now() - self._moved_at
            if isinstance(detector.judge(at, self._without_suspended_time(seen.statuses)), NeedsDump) and (
                hang := await self._examine(detector, seen)
            ):
                fault = self._fault(hang, seen.statuses, "hung")
                grows = hang.deadline is not None and self._timeouts.fired(hang.deadline, hang.place, fault.step)
                return dataclasses.replace(fault, deadline_grows=grows)
            self._show_stall(detector.stall if detector is self._detector else None, seen.statuses)

    def _job_moved(self) -> None:
        if self._detector:
            self._timeouts.learn_wait(self._detector.longest_wait)
        self._detector = None
        self._show_stall(None, [])

    def _show_stall(self, stall: Stall | None, statuses: Sequence[RankStatus]) -> None:
        if stall and self._stalled_since is None:
            self._stalled_since = self._moved_at
            verb = f"made no progress for {format_duration(now() - self._moved_at)}"
            self._incidents.report_stall(self._fault(stall.suspected, statuses, verb), stall.seconds_left)
        elif self._stalled_since is not None and not stall:
            self._incidents.report_stall_over(now() - self._stalled_since)
            self._stalled_since = None

    def _pause(self) -> float:
        """Look closely only once a step is overdue, and less so as the wait, or the job, gets large."""
        is_overdue = self._stepped and -1 < now() - self._moved_at - self._timeouts.usual_step < 60
        poll = (_POLL if is_overdue else 3 * _POLL) * max(1.0, len(self._node_of) / 2048)
        return max(poll, self._stepped_at + _QUIET - now())

    def _current_detector(self, statuses: Sequence[RankStatus]) -> HangDetector:
        """A new one if any rank has moved: a phase's edge or a heartbeat is progress too."""
        marks = self._stage(statuses), [(s.rank, s.moved_at) for s in statuses]
        if self._detector is None or marks != self._last_progress:
            self._job_moved()
            moves = (s.moved_at + s.node_clock for s in statuses if s.moved_at)
            self._moved_at = max(self._moved_at, self._resumed_at, *moves)
            self._detector = HangDetector(self._timeouts, marks[0], len(self._node_of))
            self._last_progress = marks
        return self._detector

    async def _examine(self, detector: HangDetector, seen: Diagnostics) -> Hang | None:
        overdue = now() - self._moved_at >= self._timeouts.idle(s.phase for s in seen.statuses).report
        dumped = await self._collect(
            CollectDiagnostics(dumps=True, stacks=True, device=overdue and self._stepped, traffic=True)
        )
        if dumped is None:
            return None
        self._backends.update(entry.backend for s in dumped.statuses if s.dump for entry in s.dump.entries)
        moved = [s.moved_at for s in dumped.statuses] != [s.moved_at for s in seen.statuses]
        at = now() - self._moved_at
        verdict = await to_daemon_thread(
            lambda: detector.judge(at, self._without_suspended_time(dumped.statuses), dumped.groups)
        )
        awake = detector is self._detector and now() - self._awake_at < _SUSPEND_CHECK_INTERVAL + _SUSPENDED
        if isinstance(verdict, Hang) and awake and (not moved or verdict.cause == "phase_timeout"):
            return verdict
        return None

    def _stage(self, statuses: Sequence[RankStatus]) -> Stage:
        """Until the first step, a program that is slow to start looks like one that has no steps."""
        if any(s.steps_hidden for s in statuses):
            return "stepless"
        if self._stepped:
            return "stepping"
        return "starting" if self._expects_steps or any(s.imports_goodput for s in statuses) else "unknown"

    def _without_suspended_time(self, statuses: list[RankStatus]) -> list[RankStatus]:
        return [msgspec.structs.replace(s, phase_age=s.phase_age - self._paused) for s in statuses]

    def _fault(self, hang: Hang, statuses: Sequence[RankStatus], verb: str) -> Fault:
        nodes = sorted({self._node_of[rank] for rank in hang.culprits})
        steps = [s.step for s in statuses if s.step is not None and (s.rank in hang.culprits or not hang.culprits)]
        step = min(steps, default=None)
        who = f"{format_ranks(hang.culprits)} on {', '.join(nodes[:4])}" if nodes else "the job"
        waiting = [line for line in hang.evidence if re.search(r"\bwaits? in\b", line)][:1]
        headline = f"{who} {verb}{at_step(step)} ({'; '.join([hang.detail, *waiting])})"
        return Fault(
            kind=hang.kind,
            cause=hang.cause,
            headline=headline,
            remedy=hang.remedy,
            ranks=hang.culprits,
            nodes=nodes,
            step=step,
            signature=f"{hang.cause} in {hang.place}",
            began=self._moved_at,
            evidence=[headline, *hang.evidence],
            backend="gloo" if self._backends == {"gloo"} else None,
        )
