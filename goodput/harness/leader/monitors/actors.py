"""Watch a Ray job for hangs, and for an actor's death that nothing mends."""

import asyncio
import dataclasses
from collections.abc import Sequence

from goodput.harness.control.agents import AgentConnections
from goodput.harness.leader.incidents import IncidentReporter
from goodput.harness.leader.root_cause import at_step
from goodput.harness.protocol.commands import InspectActors
from goodput.harness.protocol.steps import StepRecord
from goodput.monitors.hangs.actors import ActorStatus, JobActivity, find_holdup, waits_for_its_agent
from goodput.monitors.hangs.timeouts import HangTimeouts, IdleDeadlines
from goodput.policy import Fault
from goodput.utils.aio import now
from goodput.utils.values import format_duration

_TIMEOUT = 30.0
_POLL = 1.0
_SLOWEST_POLL = 10.0
_SUSPENDED = 5.0  # a nap that overruns by this much was not merely late
_AFTER_A_DEATH = IdleDeadlines(3.0, 3.0)


class ActorMonitor:
    """Looks at the actors once a step is overdue. A long call that ends, such as a generation, is progress too."""

    def __init__(
        self, timeouts: HangTimeouts, agents: AgentConnections, nodes: Sequence[str], incidents: IncidentReporter
    ) -> None:
        self.culprits: list[ActorStatus] = []
        self.step: int | None = None
        self._timeouts = timeouts
        self._agents = agents
        self._nodes = nodes
        self._incidents = incidents
        self._started = now()
        self._stepped_at: float | None = None
        self._moved_at = self._started
        self._activity = JobActivity()
        self._death: Fault | None = None
        self._stalled_since: float | None = None

    def expect_steps(self) -> None:
        """A Ray job need have none."""

    def observe(self, rows: Sequence[StepRecord]) -> None:
        for row in (row for row in rows if row.steps):
            if self._stepped_at is None:
                self._timeouts.learn_start(row.time - self._started)
            else:
                self._timeouts.learn_step(row.seconds / row.steps, {})
            self._stepped_at = row.time
            if self._death and row.time - row.seconds > (self._death.began or 0.0):
                self._death = None
            self._moved(row.time)

    def actor_died(self, fault: Fault) -> None:
        """It is the job's fault if the job falls idle before it has done another whole step."""
        self._death = self._death or fault
        self._moved(now())

    async def until_hung(self) -> Fault:
        while True:
            pause = _POLL / 2 if self._death else min(max((now() - self._moved_at) / 20, _POLL), _SLOWEST_POLL)
            woken_by = now() + pause + _SUSPENDED
            await asyncio.sleep(pause)
            if now() > woken_by:
                self._moved(now())
            if now() - self._moved_at > self._deadlines().report / 4 and (fault := await self._look()):
                return fault

    def _deadlines(self) -> IdleDeadlines:
        if self._death:
            return _AFTER_A_DEATH
        return self._timeouts.idle([None]) if self._stepped_at else self._timeouts.idle_at_start()

    def _moved(self, at: float) -> None:
        if at > self._moved_at:
            self._moved_at = at
            self._activity = JobActivity()
            if self._stalled_since is not None:
                self._incidents.report_stall_over(now() - self._stalled_since)
                self._stalled_since = None

    async def _look(self) -> Fault | None:
        deadlines = self._deadlines()
        is_overdue = now() - self._moved_at >= deadlines.report * 2 / 3
        if not (statuses := await self._inspect(stacks=is_overdue and not self._death)):
            return None
        self._moved(max(each.status.moved_at + each.status.node_clock for each in statuses))
        if waits_for_its_agent(statuses) and not self._death:
            self._moved(now())
        quiet_for = now() - self._moved_at
        self._activity.add(quiet_for, statuses)
        if quiet_for < deadlines.report:
            return None
        is_idle = self._activity.is_idle(quiet_for, statuses, deadlines.report * 3 / 4)
        holdup = find_holdup(statuses, quiet_for, now() - (self._stepped_at or self._started))
        ceiling = self._timeouts.busy(starting=self._stepped_at is None)
        deadline = deadlines.act if is_idle else ceiling
        limit = self._timeouts.grown(deadline, holdup.place)
        if self._death:
            return self._death if is_idle or quiet_for > ceiling else None
        if not (self._timeouts.has_seen_steps or (is_idle and holdup.evidence)):  # it may be a job without steps
            return None
        who = " and ".join(each.describe() for each in holdup.culprits[:2]) or "the job"
        how = f"{'idle' if is_idle else 'busy without progress'} in {holdup.place}"
        how = how if holdup.culprits else "its actors wait for each other"
        verb = "hung" if quiet_for >= limit else f"made no progress for {format_duration(quiet_for)}"
        headline = f"{who} {verb}{at_step(self.step)} ({how})"
        fault = Fault(
            kind="hang",
            cause="stuck_actor" if is_idle else "no_progress",
            headline=headline,
            nodes=sorted({each.node for each in holdup.culprits}),
            step=self.step,
            signature=f"stuck_actor in {holdup.place}",
            began=self._moved_at,
            evidence=[headline, *holdup.evidence],
        )
        if quiet_for >= limit:
            self.culprits = holdup.culprits
            return dataclasses.replace(fault, deadline_grows=self._timeouts.fired(deadline, holdup.place, self.step))
        if is_idle and self._stalled_since is None:
            self._stalled_since = self._moved_at
            self._incidents.report_stall(fault, limit - quiet_for)
        return None

    async def _inspect(self, *, stacks: bool) -> list[ActorStatus]:
        """Empty unless every node answers. One that is silent is left to the heartbeats."""
        replies = await self._agents.request(dict.fromkeys(self._nodes, InspectActors(stacks)), _TIMEOUT)
        statuses = [] if replies.failures else [each for found in replies.values.values() for each in found or ()]
        for each in statuses:
            each.status.node_clock = self._agents.handles[each.node].on_our_clock(0.0)
        return statuses
