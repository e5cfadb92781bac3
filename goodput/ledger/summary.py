"""The report: the shape of `goodput report --format json`."""

import msgspec

from goodput.ledger.events import Action, IncidentKind, Status

REPORT_FORMAT = 1


class IncidentSummary(msgspec.Struct, kw_only=True):
    kind: IncidentKind
    cause: str
    planned: bool = False
    step: int | None = None
    role: str = "default"
    ranks: list[int] = []
    nodes: list[str] = []
    action: Action
    downtime_seconds: float | None = None
    """From the fault until steps ran again, first-step warm-up included."""
    steps_lost: int | None = None
    evidence: list[str] = []


class Steps(msgspec.Struct):
    completed: int
    lost: int | None


class Goodput(msgspec.Struct):
    scheduling: float | None
    runtime: float | None
    program: float | None
    overall: float | None


class Summary(msgspec.Struct, kw_only=True):
    format: int = REPORT_FORMAT
    status: Status
    wall_seconds: float
    attempts: int
    steps: Steps
    goodput: Goodput
    flops_source: str | None = None
    seconds: dict[str, float]
    phases: dict[str, float]
    incidents: list[IncidentSummary]
