"""The run's incidents, and the seconds that each one cost."""

from bisect import bisect_left
from collections import Counter

from goodput.ledger import events
from goodput.ledger.accounting.summary import IncidentSummary
from goodput.ledger.log_names import attempt_logs, rank_log

# In the order in which they pass. All but the first are downtime.
PARTS = ("lost_work", "detection", "stop", "waiting", "start", "restore", "warm_up")
RECOVERY_BOUNDS = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600)


class IncidentCosts:
    """The incidents and their costs, with running totals so that a scrape need not read the list."""

    def __init__(self) -> None:
        self.all: list[IncidentSummary] = []
        self.counts: Counter[events.IncidentKind] = Counter()
        self.newest: dict[events.IncidentKind, IncidentSummary] = {}
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.recoveries = [0] * (len(RECOVERY_BOUNDS) + 1)
        """How many failures had a downtime up to each bound, and over the one before."""
        self.recovery_seconds = 0.0
        self.downtime_incident: IncidentSummary | None = None
        """The incident that downtime is charged to."""
        self.lost_work_incident: IncidentSummary | None = None
        """The incident that lost steps are charged to."""
        self.restarted: IncidentSummary | None = None
        """The incident that the current attempt followed."""
        self.updating: IncidentSummary | None = None
        """The newest switch of the newest update."""
        self.inexact_resumes = 0
        self.stopping = False
        """The workers of `downtime_incident` are being ended, and no others have been started."""

    def add(self, event: events.Incident, time: float, attempt: int | None) -> IncidentSummary:
        incident = IncidentSummary(
            time=time,
            kind=event.kind,
            cause=event.cause,
            planned=event.planned,
            step=event.step,
            role=event.role,
            replica=event.replica,
            ranks=event.ranks,
            nodes=event.nodes,
            domains=event.domains,
            attempt=attempt,
            log=None if attempt is None else log_of(event, attempt),
            action=event.action,
            downtime_seconds=0.0,
            steps_lost=0,
            seconds=None if event.action == "none" else dict.fromkeys(PARTS, 0.0),
            evidence=event.evidence,
        )
        self.all.append(incident)
        self.counts[event.kind] += 1
        self.newest[event.kind] = incident
        if event.kind == "update":
            self.updating = incident
        return incident

    def checked(self, event: events.Checked) -> None:
        self.inexact_resumes += event.exact is False
        if incident := self.restarted:
            incident.exact = event.exact
            incident.differs = event.differs
            incident.evidence = incident.evidence + event.evidence

    def begin_downtime(self, incident: IncidentSummary) -> None:
        self.end_downtime()
        self.downtime_incident = incident
        self.stopping = True
        if (
            self.lost_work_incident and incident.kind == "rollback"
        ):  # the steps that it gives up are not an earlier stop's doing
            self.lost_work_incident.steps_lost = self.lost_work_incident.steps_lost or 0
            self.lost_work_incident = None
        if self.lost_work_incident is None:
            self.lost_work_incident = incident
            incident.steps_lost = None

    def end_downtime(self) -> None:
        if (incident := self.downtime_incident) and not incident.planned:
            self.recoveries[bisect_left(RECOVERY_BOUNDS, incident.downtime_seconds or 0)] += 1
            self.recovery_seconds += incident.downtime_seconds or 0
        self.downtime_incident = None
        self.stopping = False

    def part_for(self, category: str) -> str | None:
        """What time of this category is to the incident that has the job down."""
        if category in ("startup", "restart"):
            return "stop" if self.stopping else "start"
        return category if category in ("waiting", "detection", "restore") else None

    def charge(self, incident: IncidentSummary | None, part: str | None, seconds: float) -> None:
        if incident and part and incident.seconds is not None:
            incident.seconds[part] += seconds
            self.seconds[part] += seconds
            if part != "lost_work":
                incident.downtime_seconds = (incident.downtime_seconds or 0.0) + seconds

    def charge_stop(self, seconds: float, until: float) -> None:
        """Charge the `seconds` up to `until` to a stop that is under way, without any from before it was asked for."""
        if self.stopping and self.downtime_incident:
            self.charge(
                self.downtime_incident, "stop", max(min(seconds, until - (self.downtime_incident.time or 0.0)), 0.0)
            )

    def lose(self, steps: int, seconds: float) -> None:
        if self.lost_work_incident:
            self.lost_work_incident.steps_lost = (self.lost_work_incident.steps_lost or 0) + steps
            self.charge(self.lost_work_incident, "lost_work", seconds)


def attempt_of(event: events.Incident, attempts: int, *, started: bool) -> int | None:
    """The attempt in which it happened, of the run's `attempts`. `started` is whether this launch has had one."""
    # A launch that was killed is recorded by the next one.
    return attempts - 1 if attempts and (started or event.cause == events.LEADER_KILLED) else None


def log_of(event: events.Incident, attempt: int) -> str:
    """The culprit's log, or the attempt's folder of logs. Relative to the run directory."""
    name = rank_log(attempt, event.ranks[0]) if event.ranks else attempt_logs(attempt)
    return name if event.replica is None else f"roles/{event.role}/{event.replica}/{name}"
