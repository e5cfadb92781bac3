"""Fold ledger events into seconds by category.

A cursor moves along the run's timeline, and each stretch that it passes is booked to exactly one category.
Seconds move between categories afterwards (a rollback, a warm-up) but are never made or dropped, which is
why the categories sum to the wall time.
"""

import copy
from collections.abc import Collection
from typing import TypeVar

from msgspec.structs import replace

from goodput.ledger import events
from goodput.ledger.accounting.advice import LongestWaits, advise
from goodput.ledger.accounting.history import AttemptRecord, RunHistory, warm_up_seconds
from goodput.ledger.accounting.incidents import IncidentCosts, attempt_of
from goodput.ledger.accounting.nodes import GpuTime, NodeTimes, cost
from goodput.ledger.accounting.roles import UNMEASURED, RlMetrics, goodput_of, merge, rl, sum_by_name
from goodput.ledger.accounting.summary import ActorTime, Cost, Goodput, Rl, Steps, Summary
from goodput.ledger.accounting.work import Totals, Work, profile, work_totals

CATEGORIES = (
    "productive",
    "waiting",
    "startup",
    "data",
    "checkpoint",
    "straggler",
    "lost_work",
    "detection",
    "restart",
    "restore",
    "other",
)

# A script that keeps its own checkpoints does not say when it saves, so work this old is presumed safe.
SETTLED_AFTER = 3600.0

_Saved = TypeVar("_Saved", events.Snapshotted, events.Checkpointed)


class TimeAccounting:
    """The accounts of one run. Feed every event to `apply`, in order; read them at any moment."""

    def __init__(self) -> None:
        self.status: events.Status = "running"
        self.began = 0.0
        self.launched_at: float | None = None  # of the newest launch; a takeover is not one
        self.attempts = 0
        self.first_attempt = 0  # of the newest launch
        self.incident_costs = IncidentCosts()
        self.incidents = self.incident_costs.all
        self.steps_lost: int | None = 0
        self.loss: float | None = None
        self.snapshot: events.Snapshotted | None = None
        self.checkpoint: events.Checkpointed | None = None
        self.checkpoints = 0
        self.checkpoint_failures = 0
        self.replication_failures = 0
        self.stall: events.Stalled | None = None  # the one that is going on
        self.stalls = 0
        self.steps_done = 0  # lost ones included
        self.snapshot_stall_seconds = 0.0
        self.stepped_at: float | None = None
        self.typical: events.Worked | None = None  # the newest steps that were not an attempt's first
        self.profiled: events.Profiled | None = None
        self.gpu_hour_price: float | None = None
        self.work = Work()
        self.pool = NodeTimes()
        self.history = RunHistory()
        self.pace = LongestWaits()
        self.phases: dict[str, float] = {}
        self.actors: dict[str, ActorTime] = {}
        self.tallies = RlMetrics()
        self.roles: list[str] = []
        self.replicas: dict[str, dict[int, TimeAccounting]] = {}
        """The accounting of the other roles, which whoever has read their ledgers puts here."""

        self._seconds = dict.fromkeys(CATEGORIES, 0.0)
        self._progress = self.work.seconds
        self._gpu_time = GpuTime()
        self._attempt = self._typical_of = AttemptRecord()  # without a number until a launch starts its first
        self._settled = 0.0

        self._cursor: float | None = None  # everything before it is booked
        self._latest = 0.0  # the newest time seen
        self._skew = 0.0  # added to this leader's clock if it is behind the last one's
        self._default_category = "startup"  # where time goes that no event claims
        self._starting = "startup"  # where this attempt's set-up goes: `restart` after a failure

        self._stepping = False
        self._safe_step: int | None = None  # the newest saved step; None if the script saves for itself
        self._first: events.Worked | None = None  # a first step whose warm-up is not yet known
        self._interrupted_at: float | None = None  # nothing is booked until it is known whether that step is kept
        self._carried = 0.0  # productive time of an interrupted step that has yet to end

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def is_up(self) -> bool:
        """Whether its workers have started, and have not failed since."""
        return self.status == "running" and self._attempt.world_size > 0 and self._attempt.ended is None

    def by_role(self) -> "dict[str, list[TimeAccounting]]":
        """Empty for a job without roles."""
        first = {name: [self] for name in self.roles[:1]}
        return first | {name: list(replicas.values()) for name, replicas in self.replicas.items()}

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.Launched):
            self._launched(event)
        if (time := event.time + self._skew) > self._latest:
            self._latest = time
        match event:  # nearly all of a long run's events are of the first two kinds
            case events.Worked():
                self._worked(event, time)
            case events.Snapshotted():
                self.snapshot = event
                self._saved(event.step)
            case _:
                self.pool.advance(self._latest, self._default_category == "waiting")
                self._apply_rare(event, time)

    def _apply_rare(self, event: events.Event, time: float) -> None:
        match event:
            case events.Called():
                self._called(event)
            case events.StepInterrupted():
                self._interrupted_at = self._interrupted_at or time
            case events.StepKept():
                self._interrupted_at = None
                self._carried += self._advance(time, "productive")
            case events.Waiting():
                self._switch(time, "waiting")
            case events.AttemptStarted():
                self._attempt_started(event, time)
            case events.Resumed():
                self._resumed(event, time)
            case events.StartProfiled() if self.incident_costs.restarted:
                self.incident_costs.restarted.start_seconds = event.seconds
            case events.Checked():
                self.incident_costs.checked(event)
            case events.Repeated():
                self._advance(time - event.seconds, self._default_category)
                repeated = self._advance(time, "lost_work")
                self.incident_costs.charge(self.incident_costs.downtime_incident, "lost_work", repeated)
            case events.UpdateBegan():
                self.incident_costs.updating = None
            case events.UpdateEnded() if self.incident_costs.updating:
                self.incident_costs.updating.update = event.comparison
            case events.NodeChanged():
                self.pool.change(event, self._attempt)
            case events.FlopsEstimated():
                self.work.rate(self._attempt, event)
            case events.Profiled() if event.shares or not self.profiled:
                self.profiled = event
            case events.Checkpointed():
                self.checkpoint = event
                self.checkpoints += 1
                self._saved(event.step)
            case events.RolledBack():
                self.checkpoint = _gone_back(self.checkpoint, event.step, event.checkpoint)
            case events.CheckpointFailed():
                self.checkpoint_failures += 1
            case events.ReplicationFailed():
                self.replication_failures += 1
            case events.Stalled():
                self.stalls += not event.over and self.stall is None
                self.stall = None if event.over else event
                self.pace.note_stall(event)
            case events.Incident():
                self._incident(event, time)
            case events.Saving():
                self._switch(time, "checkpoint")
            case events.Ended():
                self._ended(event)

    def seconds(self) -> dict[str, float]:
        """Seconds by category up to the newest event. Steps that may yet be lost count as productive."""
        seconds = dict(self._seconds)
        if self._cursor is not None:
            seconds[self._default_category] += self._latest - self._cursor
        return {category: max(value, 0.0) for category, value in seconds.items()}

    def settled_seconds(self) -> dict[str, float]:
        """As `seconds`, without the time whose category can still change. No value ever falls."""
        return self._seconds | {"productive": self._settled}

    def goodput(self) -> Goodput:
        return goodput_of(self.seconds(), self.phases, self.step, self.work.totals().mfu)

    def recent(self) -> Totals | None:
        """What the newest window of steps was worth."""
        if (window := self.typical) is None:
            return None
        seconds = window.seconds - window.data - window.checkpoint - window.straggler
        recording = 0 if window.tokens is None else window.steps
        return work_totals(self._typical_of, window.steps, seconds, window.tokens or 0, recording)

    def cost(self) -> Cost:
        attempt = self._attempt
        kept = self.work.totals()
        nodes, idle = self.pool.idle(self._latest, self._default_category == "waiting")
        if not self.pool.has_gpus:
            ranks = next((each.world_size / max(each.nodes, 1) for each in reversed(self.history.attempts)), 1)
            idle = {name: seconds * ranks for name, seconds in nodes.items()}
        gpu_seconds = self._gpu_time.by_category(self.seconds(), attempt, kept, idle)
        return cost(gpu_seconds, kept, self.gpu_hour_price, has_gpus=self.pool.has_gpus)

    def summary(self) -> Summary:
        seconds = self.seconds()
        goodput = self.goodput()
        rating = self.work.rating
        summary = Summary(
            status=self.status,
            began=self.began,
            wall_seconds=sum(seconds.values()),
            attempts=self.attempts,
            steps=Steps(completed=self.step, lost=self.steps_lost),
            goodput=goodput,
            flops_source=rating.source if rating and goodput.program is not None else None,
            flops=self.work.flops(),
            tokens=self.work.tokens(),
            seconds=seconds,
            phases=dict(self.phases),
            actors=copy.deepcopy(self.actors) or None,
            snapshot_stall_seconds=self.snapshot_stall_seconds,
            profile=profile(self.profiled, goodput.program) if self.profiled else None,
            cost=self.cost(),
            incidents=self.incidents,
        )
        if self.roles:
            others = {name: self._role_summary(each.values()) for name, each in self.replicas.items()}
            summary.roles = {self.roles[0]: copy.copy(summary)} | others
        summary.rl = self.rl()
        summary.advice = advise(summary, self.pace, self.pool)
        return summary

    def rl(self) -> Rl | None:
        if not (self.roles or self.tallies.totals):
            return None
        everyone = [self, *(accounting for replicas in self.replicas.values() for accounting in replicas.values())]
        return rl([each.tallies for each in everyone], [each.phases for each in everyone], self.seconds())

    def _role_summary(self, replicas: "Collection[TimeAccounting]") -> Summary:
        for accounting in replicas:
            accounting.gpu_hour_price = self.gpu_hour_price
        return merge([accounting.summary() for accounting in replicas], self.status)

    def _launched(self, event: events.Launched) -> None:
        if self._cursor is None:
            self._cursor = self._latest = event.time
            self.began = event.time
        self._lose_interrupted_step()
        self._skew = max(0.0, self._latest - event.time)
        self.status = "running"
        self.roles = event.roles
        self.gpu_hour_price = event.gpu_hour_price or self.gpu_hour_price
        self.pool.advance(self._latest, self._default_category == "waiting")
        if event.takeover:  # its incident follows, and accounts for the gap
            self.pool.forget_standbys()
            return
        self._advance(self._latest, "lost_work" if self._stepping else self._default_category)
        self._end_attempt()
        self._advance(event.time + self._skew, "waiting")
        self._default_category = "startup"
        self._starting = "startup"
        self.launched_at = event.time + self._skew
        self.first_attempt = self.attempts
        self.incident_costs.stopping = False
        self.pool.release()
        self._gpu_time.close(self._seconds, self._attempt)
        self._attempt = AttemptRecord()

    def _attempt_started(self, event: events.AttemptStarted, time: float) -> None:
        if not event.in_place:
            self._lose_interrupted_step()
        self._end_attempt()
        self.attempts = event.attempt + 1
        self._switch(time, self._starting if event.observed else "other")
        if self._attempt.world_size:  # else the launch's time so far goes to this attempt's GPUs
            self._gpu_time.close(self._seconds, self._attempt)
        self._attempt = AttemptRecord(event.attempt, time, None, len(event.nodes), event.world_size, event.restart)
        self.history.attempts.append(self._attempt)
        self.pool.activate(event.nodes, self._attempt)
        if self.incident_costs.stopping and not event.observed:  # no step will show that it is up again
            self.incident_costs.end_downtime()
        self.incident_costs.stopping = False
        self.incident_costs.restarted = incident = self.incident_costs.downtime_incident
        if incident:
            incident.restart = event.restart
            incident.standby = event.standby
            incident.start_seconds = None

    def _resumed(self, event: events.Resumed, time: float) -> None:
        self._book_warm_up()  # before a rollback can remove the step that it is about
        self._interrupted_at = None
        if self._stepping and self._safe_step is None:  # a warm-up took optimizer steps before `attach`
            self._stepping = False
            self._move(self.work.move_to(0), "productive", self._starting)
            self._default_category = self._starting
        self._advance(time - event.seconds, self._default_category)
        self._advance(time, "restore")
        self._safe_step = None if event.source == "script" else event.step
        if event.step is not None:
            self.snapshot = _gone_back(self.snapshot, event.step, event.step or None)
            self.checkpoint = _gone_back(self.checkpoint, event.step, event.step if event.source == "storage" else None)
            self._roll_back(event.step)
            self._settle(self._progress.at(event.step))
        elif self.step:
            self.steps_lost = None
        self.history.add_boundary(time, self.step)
        for incident in filter(None, (self.incident_costs.lost_work_incident, self.incident_costs.restarted)):
            incident.restored_from = event.source
        self.incident_costs.lost_work_incident = None

    def _called(self, event: events.Called) -> None:
        for name, calls in event.seconds.items():
            actor = self.actors.setdefault(name, ActorTime(0.0, {}))
            actor.seconds += calls.get("", 0.0)
            for call in filter(None, calls):
                actor.calls[call] = actor.calls.get(call, 0.0) + calls[call]

    def _worked(self, event: events.Worked, time: float) -> None:
        self._advance(time - event.seconds, self._default_category)
        left = self._advance(time, "productive") + self._carried
        self._carried = 0.0
        for category, seconds in (
            ("data", event.data),
            ("checkpoint", event.checkpoint),
            ("straggler", event.straggler),
            ("other", event.phases.get(UNMEASURED)),
        ):
            if seconds:
                left -= self._move(min(seconds, left), "productive", category)
        for name, seconds in event.phases.items():
            self.phases[name] = self.phases.get(name, 0.0) + seconds
        self.snapshot_stall_seconds += max(event.checkpoint, 0.0)
        self.loss = event.loss
        if event.tallies:
            self.tallies.add(event.tallies)
        if self._stepping:
            self.pace.note_steps(event)
        if event.steps and self._stepping:
            self.typical, self._typical_of = event, self._attempt
            self._book_warm_up()
        elif event.steps:
            self._first = event
            self._stepping = True
            self._default_category = "other"
        self.work.add(self._attempt, event, left)
        if event.steps:
            self.steps_done = self.steps_done + event.steps
            self.stepped_at = time
            self.history.worked(time, self._progress.step, event.loss)
        if self._safe_step is None:
            self._settle(self._seconds["productive"] - SETTLED_AFTER)

    def _book_warm_up(self) -> None:
        """Move what the first step took beyond a typical one out of `productive`."""
        first = self._first
        typical = self.typical
        self._first = None
        if first is None:
            return
        spent = self._progress.at(self.step) - self._progress.at(self.step - first.steps)
        excess = warm_up_seconds(first, spent, typical, attached=self._safe_step is not None)
        self._progress.extend(0, -self._move(excess, "productive", self._starting, "warm_up"))
        if (
            self.incident_costs.downtime_incident is not self.incident_costs.lost_work_incident
        ):  # else a stop was asked for in this first step
            self.incident_costs.end_downtime()

    def _incident(self, event: events.Incident, time: float) -> None:
        attempt = attempt_of(event, self.attempts, started=self._attempt.world_size > 0)
        incident = self.incident_costs.add(event, time, attempt)
        self.pace.note_incident(incident, stepping=self._stepping)
        if event.action == "none":
            excess = min(event.excess, self._seconds["productive"])
            self._progress.extend(0, -self._move(excess, "productive", "straggler"))
            return
        if not event.planned:  # a planned stop lets the steps go on until the agreed one
            cut_short = self._advance(
                time - event.undetected, "lost_work" if self._stepping else self._default_category
            )
            self.incident_costs.charge(incident, "lost_work", cut_short if self._stepping else 0.0)
            self._end_attempt()
        elif not self._stepping:  # the start-up so far is not the stop's doing
            self._advance(time, self._default_category)
        self.incident_costs.begin_downtime(incident)
        if not event.planned:
            self._advance(time, "detection")
            self._starting = "restart"
            self._default_category = "other" if event.action == "stop" else "restart"

    def _ended(self, event: events.Ended) -> None:
        self._lose_interrupted_step()
        self._switch(self._latest, self._default_category)
        self._end_attempt()
        self.status = event.status
        self.incident_costs.stopping = False
        self.pool.release()
        if event.status != "succeeded" and self._safe_step is not None:
            self._roll_back(min(self._safe_step, self.step))
            self.history.add_boundary(self._latest, self.step)
        if event.status == "succeeded" or self._safe_step is not None:
            self._settle(self._seconds["productive"])

    def _end_attempt(self) -> None:
        self._book_warm_up()
        if self._attempt.ended is None:
            self._attempt.ended = self._cursor
            self.history.add_boundary(self._cursor or 0.0, self.step)
        self._stepping = False
        self.stall = None

    def _lose_interrupted_step(self) -> None:
        at = self._interrupted_at
        self._interrupted_at = None
        lost = self._move(self._carried, "productive", "lost_work") + self._advance(at or 0.0, "lost_work")
        self._carried = 0.0
        self.incident_costs.charge(self.incident_costs.downtime_incident, "lost_work", lost)

    def _saved(self, step: int) -> None:
        self._safe_step = max(step, self._safe_step or 0)
        if self._first is None:
            self._settle(self._progress.at(step))

    def _settle(self, seconds: float) -> None:
        self._settled = max(self._settled, seconds)

    def _roll_back(self, step: int) -> None:
        lost = max(self.step - step, 0)
        self.incident_costs.lose(lost, self._move(self.work.move_to(step), "productive", "lost_work"))
        if self.steps_lost is not None:
            self.steps_lost += lost

    def _switch(self, time: float, default_category: str) -> None:
        length = self._advance(time, self._default_category)
        if self._default_category in ("other", "checkpoint"):  # as after a planned stop
            self.incident_costs.charge_stop(length, time)
        self._default_category = default_category

    def _advance(self, time: float, category: str) -> float:
        """Book the stretch from the cursor to `time`, if there is one, and return its length."""
        if self._cursor is None or time <= self._cursor or self._interrupted_at is not None:
            return 0.0
        length = time - self._cursor
        self._cursor = time
        self._book(length, category)
        return length

    def _move(self, seconds: float, source: str, target: str, part: str | None = None) -> float:
        seconds = max(seconds, 0.0)
        self._seconds[source] -= seconds
        self._book(seconds, target, part)
        return seconds

    def _book(self, seconds: float, category: str, part: str | None = None) -> None:
        self._seconds[category] += seconds
        if downtime_incident := self.incident_costs.downtime_incident:
            self.incident_costs.charge(downtime_incident, part or self.incident_costs.part_for(category), seconds)


def runtime_goodput(replicas: Collection[TimeAccounting]) -> float | None:
    seconds = sum_by_name(accounting.seconds() for accounting in replicas)
    phases = sum_by_name(accounting.phases for accounting in replicas)
    return goodput_of(seconds, phases, sum(accounting.step for accounting in replicas), None).runtime


def _gone_back(newest: _Saved | None, step: int, left: int | None) -> _Saved | None:
    """The newest save once the run has gone back to `step`. `left` is the newest step that is known to remain."""
    if newest is None or newest.step <= step:
        return newest
    return None if left is None else replace(newest, step=left)
