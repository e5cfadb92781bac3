"""Fold ledger events into seconds by category.

A cursor moves along the run's timeline, and each stretch that it passes is booked to exactly one category.
Seconds move between categories afterwards (a rollback, a warm-up) but are never made or dropped, which is
why the categories sum to the wall time.
"""

from array import array
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from goodput.ledger import events
from goodput.ledger.summary import Goodput, IncidentSummary, Steps, Summary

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
_DOWNTIME = {"waiting", "startup", "detection", "restart", "restore"}

# A script that keeps its own checkpoints does not say when it saves, so work this old is presumed safe.
SETTLED_AFTER = 3600.0


# The cause recorded when a launch finds that the one before it never ended.
LEADER_KILLED = "agent_killed"


class ResumedFrom(NamedTuple):
    """The newest `--resume-from`, and the epoch in which it was first given."""

    path: str | None
    epoch: int


class _Progress:
    """The productive seconds that each kept step stands on, so that a rollback knows what it discards."""

    def __init__(self) -> None:
        self._steps = array("q", [0])
        self._seconds = array("d", [0.0])

    @property
    def step(self) -> int:
        return self._steps[-1]

    def extend(self, steps: int, seconds: float) -> None:
        if steps:
            self._steps.append(self.step + steps)
            self._seconds.append(self._seconds[-1])
        self._seconds[-1] += seconds

    def seconds_at(self, step: int) -> float:
        after = bisect_right(self._steps, step)
        if after == len(self._steps):
            return self._seconds[-1]
        share = (step - self._steps[after - 1]) / (self._steps[after] - self._steps[after - 1])
        return self._seconds[after - 1] + share * (self._seconds[after] - self._seconds[after - 1])

    def move_to(self, step: int) -> float:
        """Make `step` the newest, and return the seconds that this discards."""
        total, kept = self._seconds[-1], self.seconds_at(step)
        after = bisect_right(self._steps, step)
        del self._steps[after:], self._seconds[after:]
        self.extend(step - self.step, kept - self._seconds[-1])
        return total - kept


class Books:
    """The accounts of one run. Feed every event to `apply`, in order; read them at any moment."""

    def __init__(self) -> None:
        self.status: events.Status = "running"
        self.began = 0.0
        self.attempts = 0
        self.first_attempt = 0  # of this launch of the job, as are the next three
        self.restarts = 0
        self.nodes: list[str] = []
        self.lost_nodes: set[str] = set()
        self.resumed_from = ResumedFrom(None, 0)
        self.counter_offset = 0
        self.incidents: list[IncidentSummary] = []
        self.steps_lost: int | None = 0
        self.loss: float | None = None
        self.snapshot: events.Snapshotted | None = None
        self.checkpoint: events.Checkpointed | None = None
        self.checkpoints = 0
        self.checkpoint_failures = 0

        self._seconds = dict.fromkeys(CATEGORIES, 0.0)
        self._phases: Counter[str] = Counter()
        self._progress = _Progress()
        self._settled = 0.0

        self._cursor: float | None = None  # everything before it is booked
        self._latest = 0.0  # the newest time seen
        self._skew = 0.0  # added to this leader's clock if it is behind the last one's
        self._ambient = "startup"  # where time goes that no event claims
        self._starting = "startup"  # where this attempt's set-up goes: `restart` after a failure

        self._stepping = False
        self._safe_step: int | None = None  # the newest saved step; None if the script saves for itself
        self._first: events.Worked | None = None  # a first step whose warm-up is not yet known
        self._typical: events.Worked | None = None
        self._down: IncidentSummary | None = None  # the incident that downtime is charged to
        self._losing: IncidentSummary | None = None  # the incident that lost steps are charged to

    @property
    def step(self) -> int:
        return self._progress.step

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.Launched):
            self._launched(event)
        time = event.time + self._skew
        self._latest = max(self._latest, time)
        match event:
            case events.Worked():
                self._worked(event, time)
            case events.Waiting():
                self._switch(time, "waiting")
            case events.AttemptStarted():
                self._end_attempt()
                self.attempts, self.nodes = event.attempt + 1, event.nodes
                self._switch(time, self._starting if event.observed else "other")
            case events.Resumed():
                self._resumed(event, time)
            case events.Snapshotted():
                self.snapshot = event
                self._saved(event.step)
            case events.Checkpointed():
                self.checkpoint = event
                self.checkpoints += 1
                self._saved(event.step)
            case events.CheckpointFailed():
                self.checkpoint_failures += 1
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
            seconds[self._ambient] += self._latest - self._cursor
        return {category: max(value, 0.0) for category, value in seconds.items()}

    def settled_seconds(self) -> dict[str, float]:
        """As `seconds`, without the time whose category can still change. No value ever falls."""
        return self._seconds | {"productive": self._settled}

    def goodput(self) -> Goodput:
        seconds = self.seconds()
        wall = sum(seconds.values())
        held = wall - seconds["waiting"]
        runtime = seconds["productive"] / held if held > 0 and self.step else 0.0
        return Goodput(scheduling=held / wall if wall else None, runtime=runtime, program=None, overall=None)

    def summary(self) -> Summary:
        seconds = self.seconds()
        return Summary(
            status=self.status,
            wall_seconds=sum(seconds.values()),
            attempts=self.attempts,
            steps=Steps(completed=self.step, lost=self.steps_lost),
            goodput=self.goodput(),
            seconds=seconds,
            phases=dict(self._phases),
            incidents=self.incidents,
        )

    def _launched(self, event: events.Launched) -> None:
        if self._cursor is None:
            self._cursor = self._latest = event.time
            self.began = event.time
        self._skew = max(0.0, self._latest - event.time)
        self.status = "running"
        if event.resume_from != self.resumed_from.path and event.resume_from:
            self.resumed_from = ResumedFrom(event.resume_from, event.epoch)
        if not event.takeover:  # a takeover's incident follows, and accounts for the gap
            self._advance(self._latest, "lost_work" if self._stepping else self._ambient)
            self._end_attempt()
            self._advance(event.time + self._skew, "waiting")
            self._ambient = self._starting = "startup"
            self.restarts, self.first_attempt, self.nodes = 0, self.attempts, []
            self.lost_nodes = set()

    def _resumed(self, event: events.Resumed, time: float) -> None:
        if self._stepping and self._safe_step is None:  # a warm-up took optimizer steps before `attach`
            self._end_attempt()
            self._move(self._progress.move_to(0), "productive", self._starting)
            self._ambient = self._starting
        self._advance(time - event.seconds, self._ambient)
        self._advance(time, "restore")
        self.counter_offset = event.counter_offset
        self._safe_step = None if event.source == "script" else event.step
        if event.step is not None:
            self._roll_back(event.step)
            self._settle(self._progress.seconds_at(event.step))
        elif self.step:
            self.steps_lost = None
        self._losing = None

    def _worked(self, event: events.Worked, time: float) -> None:
        self._advance(time - event.seconds, self._ambient)
        left = self._advance(time, "productive")
        for category in ("data", "checkpoint", "straggler"):
            left -= self._move(min(getattr(event, category), left), "productive", category)
        self._phases.update(event.phases)
        self.loss = event.loss
        if event.steps and self._stepping:
            self._typical = event
            self._book_warm_up()
        elif event.steps:
            self._first, self._stepping, self._ambient = event, True, "other"
        self._progress.extend(event.steps, left)
        if self._safe_step is None:
            self._settle(self._seconds["productive"] - SETTLED_AFTER)

    def _book_warm_up(self) -> None:
        """Move what the first step took beyond a typical one out of `productive`."""
        first, typical, self._first = self._first, self._typical, None
        if first is None:
            return
        spent = self._progress.seconds_at(self.step) - self._progress.seconds_at(self.step - first.steps)
        if typical is not None:
            usual = (typical.seconds - typical.data - typical.checkpoint) / typical.steps * first.steps
            # A phase that later steps lack, such as an evaluation at step 0, is work and not warm-up.
            usual += sum(seconds for name, seconds in first.phases.items() if name not in typical.phases)
        else:
            # Without `attach` the first step is timed from the script's start, so it is mostly set-up.
            usual = 0.0 if self._safe_step is None else spent
        excess = self._move(min(max(spent - usual, 0.0), spent), "productive", self._starting)
        self._progress.extend(0, -excess)
        if self._down is not self._losing:  # else it is a stop that was asked for during this first step
            self._down = None

    def _incident(self, event: events.Incident, time: float) -> None:
        incident = IncidentSummary(
            kind=event.kind,
            cause=event.cause,
            planned=event.planned,
            step=event.step,
            role=event.role,
            ranks=event.ranks,
            nodes=event.nodes,
            action=event.action,
            downtime_seconds=0.0,
            steps_lost=0,
            evidence=event.evidence,
        )
        self.incidents.append(incident)
        self.lost_nodes.update(event.nodes if event.kind == "node_lost" else ())
        if event.action == "none":
            excess = min(event.excess, self._seconds["productive"])
            self._progress.extend(0, -self._move(excess, "productive", "straggler"))
            return
        if not event.planned:  # a planned stop lets the steps go on until the agreed one
            self._advance(time - event.undetected, "lost_work" if self._stepping else self._ambient)
            self._end_attempt()
        self._down = incident
        if self._losing is None:
            self._losing, incident.steps_lost = incident, None
        if not event.planned:
            self._advance(time, "detection")
            self.restarts += event.cause != LEADER_KILLED
            self._starting = "restart"
            self._ambient = "other" if event.action == "stop" else "restart"

    def _ended(self, event: events.Ended) -> None:
        self._advance(self._latest, self._ambient)
        self._end_attempt()
        self.status = event.status
        if event.status != "succeeded" and self._safe_step is not None:
            self._roll_back(min(self._safe_step, self.step))
        if event.status == "succeeded" or self._safe_step is not None:
            self._settle(self._seconds["productive"])

    def _end_attempt(self) -> None:
        self._book_warm_up()
        self._stepping = False

    def _saved(self, step: int) -> None:
        self._safe_step = max(step, self._safe_step or 0)
        if self._first is None:
            self._settle(self._progress.seconds_at(step))

    def _settle(self, seconds: float) -> None:
        self._settled = max(self._settled, seconds)

    def _roll_back(self, step: int) -> None:
        lost = max(self.step - step, 0)
        self._move(self._progress.move_to(step), "productive", "lost_work")
        if self.steps_lost is not None:
            self.steps_lost += lost
        if self._losing is not None:
            self._losing.steps_lost = (self._losing.steps_lost or 0) + lost

    def _switch(self, time: float, ambient: str) -> None:
        self._advance(time, self._ambient)
        self._ambient = ambient

    def _advance(self, time: float, category: str) -> float:
        """Book the stretch from the cursor to `time`, if there is one, and return its length."""
        if self._cursor is None or time <= self._cursor:
            return 0.0
        length, self._cursor = time - self._cursor, time
        self._book(length, category)
        return length

    def _move(self, seconds: float, source: str, target: str) -> float:
        seconds = max(seconds, 0.0)
        self._seconds[source] -= seconds
        self._book(seconds, target)
        return seconds

    def _book(self, seconds: float, category: str) -> None:
        self._seconds[category] += seconds
        if self._down is not None and category in _DOWNTIME:
            self._down.downtime_seconds = (self._down.downtime_seconds or 0.0) + seconds
