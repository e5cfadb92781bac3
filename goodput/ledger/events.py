"""The ledger's stored format: one JSON object a line, with `event` naming its kind.

Stored ledgers must open in every later release. A field or a kind may be added, the field with a default;
none may be renamed or change its meaning. `time` is Unix seconds on the clock of the agent that led.
"""

from typing import Literal

import msgspec

FORMAT = 1
LEADER_KILLED = "agent_killed"
"""The cause that is recorded when a launch finds that the one before it never ended."""

Status = Literal["running", "succeeded", "failed", "stopped"]
IncidentKind = Literal[
    "crash",
    "hang",
    "desync",
    "node_lost",
    "gpu_fault",
    "straggler",
    "corruption",
    "preemption",
    "drain",
    "rollback",
    "loss_spike",
    "update",
]
UpdateVerdict = Literal["identical", "different", "untried", "worse", "slower", "failed", "abandoned"]
Action = Literal["restart", "replace_node", "resize", "requeue", "stop", "none"]
NodeState = Literal["active", "spare", "drained", "lost"]
StartPart = Literal["imports", "set_up", "process_groups", "restore", "compilation"]
Restart = Literal["in_place", "warm", "cold"]
Difference = Literal["state", "inputs", "generators", "hyperparameters", "loss"]
FlopsSource = Literal["given", "model_shape", "counted"]

# What an RL script records. Each mean is stored as a sum, beside the count of its terms.
COUNTS = ("rollouts", "rollouts_used", "rollouts_discarded")
MEANS = ("reward", "staleness", "logprob_gap")
TALLIES = (*COUNTS, *MEANS, *(f"{name}_count" for name in MEANS))


class _Event(msgspec.Struct, tag_field="event", frozen=True, kw_only=True, omit_defaults=True):
    time: float


class Launched(_Event, tag="launched", frozen=True, kw_only=True):
    """An agent began to lead. The first line of every ledger file."""

    format: int
    epoch: int
    node: str
    command: list[str] = []
    arguments: list[str] | None = None
    """The script and its arguments. Here and in `command`, a digest stands for each secret."""
    resume_from: str | None = None
    init_from: str | None = None
    fresh: bool = False
    takeover: bool = False
    """The job was running, and this agent took the place of its leader."""
    gpu_hour_price: float | None = None
    roles: list[str] = []
    """The names of the roles, if the job has several. This ledger belongs to the first."""
    follows: tuple[int, int] | None = None
    """The epoch and the byte up to which this leader had read. What earlier leaders wrote after that does not count."""


class NodeChanged(_Event, tag="node_changed", frozen=True, kw_only=True):
    """A node has a new state.

    Each leader names every node that it has. A launch that is no takeover starts with none.
    """

    node: str
    state: NodeState
    gpus: int = 0
    domain: str | None = None
    standbys: int = 0
    """How many it has ready."""


class Waiting(_Event, tag="waiting", frozen=True, kw_only=True):
    """The job has too few nodes to start."""


class AttemptStarted(_Event, tag="attempt_started", frozen=True, kw_only=True):
    """The workers of an attempt have been started on these nodes."""

    attempt: int
    nodes: list[str]
    world_size: int
    workers_per_node: list[int] = []
    """In the order of `nodes`."""
    warm: bool = False
    in_place: bool = False
    """It has kept workers of the attempt before."""
    standby: bool = False
    """Some of its workers were standbys."""
    observed: bool = True
    """False for a program that cannot show steps, whose time is then `other` rather than start-up."""
    code: str | None = None
    """The version of the pinned code that it runs."""
    commit: str | None = None

    @property
    def restart(self) -> Restart:
        return "in_place" if self.in_place else "warm" if self.warm else "cold"


class StartProfiled(_Event, tag="start_profiled", frozen=True, kw_only=True):
    """Where this attempt's time went until its first step had ended, on the new worker that waited least for others."""

    seconds: dict[StartPart, float]


class Resumed(_Event, tag="resumed", frozen=True, kw_only=True):
    """The workers know which step comes next. Steps from there on that were done before are lost."""

    step: int | None
    """None if the script resumes by itself and its optimizer has no step counter."""
    source: Literal["memory", "storage", "script", "none"]
    seconds: float = 0.0
    """How long the restore took, up to `time`."""
    counter_offset: int = 0
    """Steps in the optimizer's counter that are not the script's: DCP takes one to create the state."""


class Checked(_Event, tag="checked", frozen=True, kw_only=True):
    """What is known so far of whether this attempt's resume was exact. It replaces the attempt's last of its kind."""

    exact: bool | None
    differs: list[Difference] = []
    evidence: list[str] = []
    """What is new."""


class HyperparametersChanged(_Event, tag="hyperparameters_changed", frozen=True, kw_only=True):
    """The script's new values are in force from this step on."""

    step: int
    changes: list[str]


class StageEnded(_Event, tag="stage_ended", frozen=True, kw_only=True):
    """The script has gone on to another trainer. The last one's checkpoint is kept, for each restart to pass it by."""

    step: int


class FlopsEstimated(_Event, tag="rated", frozen=True, kw_only=True):
    """The FLOPs of this attempt's steps, those already written included. All figures are for the whole job."""

    source: FlopsSource | None = None
    flops_per_step: float | None = None
    flops_per_token: float | None = None
    """Given instead, where a step's tokens are recorded."""
    tokens_per_step: float | None = None
    """For steps that record none."""
    peak_flops: float | None = None
    peak_source: Literal["given", "table", "measured"] | None = None
    device: str = ""


class Worked(_Event, tag="worked", frozen=True, kw_only=True):
    """Consecutive steps of about equal length that ended at `time`; or, with no steps, a phase or stall."""

    steps: int
    seconds: float
    data: float = 0.0
    checkpoint: float = 0.0
    straggler: float = 0.0
    phases: dict[str, float] = {}
    tokens: float | None = None
    loss: float | None = None
    """The last one recorded, if it is finite."""
    tallies: dict[str, float] = {}
    """By the names in `TALLIES`, summed over steps and ranks."""


class Called(_Event, tag="called", frozen=True, kw_only=True):
    """The time that a Ray job's actors have spent in calls since the last event of this kind."""

    seconds: dict[str, dict[str, float]]
    """By class and by method, as the mean over the class's actors. The method "" stands for any."""


class StepInterrupted(_Event, tag="step_interrupted", frozen=True, kw_only=True):
    """A Ray job's trainers have failed. The rest of the job goes on with the step, which may yet be kept."""


class StepKept(_Event, tag="step_kept", frozen=True, kw_only=True):
    """New trainers take the interrupted step over. The work on it until `time` is not done again."""


class Snapshotted(_Event, tag="snapshotted", frozen=True, kw_only=True):
    """The newest snapshot that is complete on all ranks. Written with the steps, not for every snapshot."""

    step: int


class Checkpointed(_Event, tag="checkpointed", frozen=True, kw_only=True):
    """A checkpoint has been committed."""

    step: int
    seconds: float
    size: int


class ScriptSaved(_Event, tag="script_saved", frozen=True, kw_only=True):
    """A script that does not attach has begun to save checkpoints of its own in this attempt."""

    attempt: int
    rank: int
    at: float
    """A Unix time on that rank's clock, before any of them was written."""


class CheckpointFailed(_Event, tag="checkpoint_failed", frozen=True, kw_only=True):
    """A checkpoint could not be written."""

    step: int
    reason: str


class ReplicationFailed(_Event, tag="replication_failed", frozen=True, kw_only=True):
    """A node keeps failing to copy its peer's snapshots."""

    node: str
    reason: str


class Invalidated(_Event, tag="invalidated", frozen=True, kw_only=True):
    """The state was corrupt at this step. So is what this attempt and earlier ones saved at this step or later."""

    attempt: int
    step: int


class RolledBack(_Event, tag="rolled_back", frozen=True, kw_only=True):
    """The run goes back to its newest state at or before `step`, of those saved by `attempt` and earlier ones."""

    attempt: int
    step: int
    checkpoint: int | None = None
    """The step of a checkpoint that is known to be left."""
    skip: list[tuple[int, int]] = []
    """Steps whose batches are from now on not trained on: from the first of each pair up to the second."""
    request: str = ""


class LossSpiked(_Event, tag="loss_spiked", frozen=True, kw_only=True):
    """The state at `step` is from before a spike, and a checkpoint of it is kept until the spike is `over`."""

    step: int
    over: bool = False


class Stalled(_Event, tag="stalled", frozen=True, kw_only=True):
    """The job has been idle for `seconds`, which is longer than usual. That becomes an incident only if it lasts."""

    seconds: float
    over: bool = False
    """The job has gone on by itself."""
    step: int | None = None
    ranks: list[int] = []
    nodes: list[str] = []
    detail: str = ""


class Incident(_Event, tag="incident", frozen=True, kw_only=True):
    """Something went wrong, or the job was asked to stop, and this is what was decided."""

    kind: IncidentKind
    cause: str
    action: Action
    undetected: float = 0.0
    """How long before `time` the fault began."""
    excess: float = 0.0
    """For a straggler: seconds of the steps before `time` that were spent waiting for it."""
    planned: bool = False
    step: int | None = None
    role: str = "default"
    replica: int | None = None
    ranks: list[int] = []
    nodes: list[str] = []
    domains: list[str] = []
    """Those whose nodes failed together."""
    evidence: list[str] = []

    @property
    def is_restart(self) -> bool:
        """Whether it counts against `--max-restarts`."""
        return self.action != "none" and not self.planned and self.kind != "node_lost" and self.cause != LEADER_KILLED


class RestartHistory(msgspec.Struct, frozen=True):
    """What the restart policy remembers of earlier faults."""

    restarts: int = 0
    highest_step: int = -1
    restarts_without_progress: int = 0
    """Restarts in a row that reached no new highest step."""
    outage_retries: int = 0
    """Since the job last got well past its highest step."""
    seen: tuple[tuple[str, int | None], ...] = ()
    """The signatures and the steps of the latest faults that must not come twice."""
    blamed: tuple[str, ...] = ()
    """The nodes blamed for the latest faults, while those came in quick succession."""
    has_unexplained_hang: bool = False
    """The latest fault was a stuck collective, for which no node could be blamed."""
    recurring: str = ""
    recurrences: int = 0
    """The signature of an exception that came soon after the latest start, and in how many attempts in a row."""


class Remembered(_Event, tag="remembered", frozen=True, kw_only=True):
    """What a leader that takes over must know of this launch's faults. It replaces the last of its kind."""

    history: RestartHistory
    last_resort: list[str] = []
    """The nodes that were blamed so often that they are the last spares to be called."""
    outvoted: list[str] = []
    """The nodes whose replica of the state has differed from the others'."""


class Profiled(_Event, tag="profiled", frozen=True, kw_only=True):
    """Some ranks have been profiled."""

    step: int
    folder: str
    """Of the traces, relative to the run directory."""
    reason: Literal["requested", "regression"]
    shares: dict[str, float] = {}
    """Of the device's time, summing to 1: matmul, other_compute, exposed_communication, memory, idle."""


class CodeVersion(msgspec.Struct, frozen=True, omit_defaults=True):
    """A copy of the user's source, and the arguments that an update has given it."""

    version: str
    commit: str | None = None
    arguments: list[str] | None = None
    """A digest stands for each secret."""
    sealed_arguments: bytes | None = None


class CodeComparison(msgspec.Struct, frozen=True, kw_only=True):
    """What an update's trial has shown. In each pair, the old code comes first."""

    verdict: UpdateVerdict
    summary: str
    losses: list[tuple[int, float | None, float | None]] = []
    """Steps, each with its two losses, as the mean over the ranks."""
    step_seconds: tuple[float | None, float | None] = (None, None)
    memory_bytes: tuple[int | None, int | None] = (None, None)

    @property
    def is_kept(self) -> bool:
        return self.verdict in ("identical", "different", "untried")

    @property
    def outcome(self) -> str:
        """In words, after "the update is"."""
        reasons = {
            "worse": "turned back, for its loss",
            "slower": "turned back, for its speed",
            "abandoned": "given up",
        }
        return f"{'kept' if self.is_kept else reasons.get(self.verdict, 'turned back')}: {self.summary}"


class Pinned(_Event, tag="pinned", frozen=True, kw_only=True):
    """This launch runs this code, or with None whatever is on the disk."""

    code: CodeVersion | None
    job: str | None = None
    """Of Slurm or Kubernetes."""


class UpdateBegan(_Event, tag="update_began", frozen=True, kw_only=True):
    """This code is to be tried for so many steps."""

    request: str
    code: CodeVersion
    steps: int


class OnTrial(_Event, tag="on_trial", frozen=True, kw_only=True):
    """This attempt runs an update's code. Nothing that it saves counts, unless the update is kept while it runs."""

    attempt: int


class Repeated(_Event, tag="repeated", frozen=True, kw_only=True):
    """An attempt on trial has spent the `seconds` up to `time` on steps that are not the run's."""

    seconds: float


class UpdateEnded(_Event, tag="update_ended", frozen=True, kw_only=True):
    """An update has its verdict. If it is kept, the attempts from this one on are the run's, on the new code."""

    request: str
    attempt: int
    comparison: CodeComparison


class StopScheduled(_Event, tag="stop_scheduled", frozen=True, kw_only=True):
    """`goodput stop` has asked for the job to end once it has done this many steps."""

    step: int
    epoch: int
    job: str | None = None


class CommandDue(_Event, tag="command_due", frozen=True, kw_only=True):
    """`--on-checkpoint` is to run for this step's checkpoint, which is not pruned until it has."""

    step: int


class CommandEnded(_Event, tag="command_ended", frozen=True, kw_only=True):
    """`--on-checkpoint` has run for this step's checkpoint or, with no exit code, has been passed over."""

    step: int
    exit_code: int | None
    node: str = ""
    seconds: float = 0.0
    log: str = ""
    """Relative to the run directory."""


class Saving(_Event, tag="saving", frozen=True, kw_only=True):
    """The workers have gone, and the job holds its nodes only to write a checkpoint."""


class Alive(_Event, tag="alive", frozen=True, kw_only=True):
    """Nothing else has happened for a while. Bounds the time that a killed leader leaves unrecorded."""


class Ended(_Event, tag="ended", frozen=True, kw_only=True):
    """The launch has ended with this status."""

    status: Status


Event = (
    Launched
    | NodeChanged
    | Waiting
    | AttemptStarted
    | StartProfiled
    | Resumed
    | Checked
    | HyperparametersChanged
    | StageEnded
    | FlopsEstimated
    | Worked
    | Called
    | StepInterrupted
    | StepKept
    | Snapshotted
    | Checkpointed
    | ScriptSaved
    | CheckpointFailed
    | ReplicationFailed
    | Invalidated
    | RolledBack
    | LossSpiked
    | Stalled
    | Incident
    | Remembered
    | Profiled
    | Pinned
    | UpdateBegan
    | OnTrial
    | Repeated
    | UpdateEnded
    | StopScheduled
    | CommandDue
    | CommandEnded
    | Saving
    | Alive
    | Ended
)
