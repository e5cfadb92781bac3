"""The report: the shape of `goodput report --format json`."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from goodput.ledger.events import Action, CodeComparison, Difference, IncidentKind, Restart, StartPart, Status

REPORT_FORMAT = 1


class IncidentSummary(msgspec.Struct, kw_only=True):
    """One incident in the report, with what it cost."""

    time: float | None = None
    """When it was noticed, in Unix seconds."""
    kind: IncidentKind
    cause: str
    planned: bool = False
    step: int | None = None
    role: str = "default"
    replica: int | None = None
    ranks: list[int] = []
    nodes: list[str] = []
    domains: list[str] = []
    """Those whose nodes failed together."""
    attempt: int | None = None
    """The one in which it happened. None before a launch's first."""
    log: str | None = None
    """The culprit's output, or the folder with every rank's. Relative to the run directory."""
    action: Action
    downtime_seconds: float | None = None
    """From the fault until steps ran again, first-step warm-up included."""
    steps_lost: int | None = None
    seconds: dict[str, float] | None = None
    """By `incidents.PARTS`: the downtime, split, and the lost work. None if the job went on."""
    restart: Restart | None = None
    standby: bool = False
    """Whether the restart used one."""
    start_seconds: dict[StartPart, float] | None = None
    """Of a new worker, until its first step had ended. None if no worker was new."""
    restored_from: str | None = None
    """These five describe the attempt that followed."""
    exact: bool | None = None
    """Whether that resume agrees with what came before. None if there was nothing to compare."""
    differs: list[Difference] = []
    evidence: list[str] = []
    update: CodeComparison | None = None
    """For an update: its verdict, and both curves."""


class Steps(msgspec.Struct):
    """How many steps the run has kept, and how many it has lost to rollbacks."""

    completed: int
    lost: int | None


class Goodput(msgspec.Struct):
    """The three kinds of goodput, and their product."""

    scheduling: float | None
    runtime: float | None
    program: float | None
    overall: float | None

    @classmethod
    def of(cls, seconds: Mapping[str, float], steps: int, program: float | None) -> "Goodput":
        wall = sum(seconds.values())
        held = wall - seconds["waiting"]
        runtime = seconds["productive"] / held if held > 0 and steps else 0.0
        scheduling = held / wall if wall else None
        overall = None if scheduling is None or program is None else scheduling * runtime * program
        return cls(scheduling, runtime, program, overall)


class Tokens(msgspec.Struct):
    """The tokens of the kept steps."""

    total: float
    per_second: float | None


class Flops(msgspec.Struct):
    """The FLOPs of the kept steps, and the peak that MFU is measured against."""

    total: float
    per_second: float
    peak: float | None
    """Of the whole job, in its newest attempt."""
    peak_source: str | None
    device: str | None


class Profile(msgspec.Struct):
    """The newest profile, and its shares of the device's time."""

    step: int
    folder: str
    reason: str
    shares: dict[str, float]
    waterfall: dict[str, float] | None
    """Shares of the peak, summing to 1: each loss, and then `achieved`."""


class Cost(msgspec.Struct, kw_only=True):
    """GPU-hours and money, in all and by category."""

    basis: Literal["gpus", "ranks"]
    """`ranks` if no node has GPUs, and a rank is counted as one."""
    total_gpu_hours: float
    gpu_hours: dict[str, float]
    gpu_hour_price: float | None = None
    total: float | None = None
    money: dict[str, float] | None = None
    per_step: float | None = None
    per_million_tokens: float | None = None


class Advice(msgspec.Struct, kw_only=True):
    """A change, and what it would have saved in this run. An estimate, never a measurement."""

    topic: str
    change: str
    reason: str
    seconds: float
    at_most: bool = False
    """`seconds` is all that the cause took, of which the change may save only a part."""
    runtime: float | None = None
    """The runtime goodput with the change, if it bears on that."""
    money: float | None = None


class Mean(msgspec.Struct):
    """The mean of an RL metric: over the run, at its start, and lately."""

    overall: float
    first: float
    recent: float
    """These two are over a few steps."""


class Rl(msgspec.Struct, kw_only=True):
    """The report's section for RL jobs."""

    seconds: dict[str, float]
    """Summed over the roles' replicas: rollout, reward, training, weight_sync; and the trainer's `starved`."""
    rollouts: dict[str, float | None]
    """Made, used and discarded."""
    reward: Mean | None
    staleness: Mean | None
    logprob_gap: Mean | None


class ActorTime(msgspec.Struct):
    """The time that an actor of one class has spent in calls, on average."""

    seconds: float
    calls: dict[str, float]
    """By method. Calls of different methods may overlap."""


class Summary(msgspec.Struct, kw_only=True):
    """The whole report."""

    format: int = REPORT_FORMAT
    status: Status
    began: float
    wall_seconds: float
    attempts: int
    steps: Steps
    goodput: Goodput
    flops_source: str | None = None
    flops: Flops | None = None
    tokens: Tokens | None = None
    seconds: dict[str, float]
    phases: dict[str, float]
    actors: dict[str, ActorTime] | None = None
    """By class, in a Ray job."""
    snapshot_stall_seconds: float
    profile: Profile | None = None
    cost: Cost
    advice: list[Advice] = []
    incidents: list[IncidentSummary]
    replicas: int = 1
    roles: "dict[str, Summary] | None" = None
    rl: Rl | None = None
