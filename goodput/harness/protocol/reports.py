"""What an agent tells the leader. Times are on the agent's monotonic clock."""

import enum
from typing import Any

import msgspec

from goodput.checkpoint.snapshot.records import SnapshotShard
from goodput.errors import CorruptCheckpointError, GoodputError, is_transient
from goodput.harness.protocol.actors import Fate
from goodput.harness.protocol.standbys import ReadyStandbys
from goodput.harness.protocol.steps import StepRecord
from goodput.harness.protocol.worker import WorkerEvent
from goodput.ledger.events import Status
from goodput.monitors.fingerprints import Fingerprints
from goodput.monitors.hangs.actors import Actor
from goodput.monitors.signatures import Finding


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Register(_Message, frozen=True):
    """The agent has no workers, and is ready for commands. It is the first report to each leader."""

    instance: str
    """Tells this agent's process from another with the same node name."""
    workers: int
    preferred_group_rank: int | None = None
    address: tuple[str, int] | None = None
    """Where it serves its snapshots."""
    snapshots: list[SnapshotShard] = []
    attempts: int = 0
    """One more than the last attempt that it has started, which the ledger may not have recorded."""
    diverged: tuple[int, int] | None = None
    """That attempt and the step at which its loss was not finite, which no leader may have heard."""
    drained: bool = False
    """An earlier leader has taken it out of use."""
    gpus: int = 0
    placement_index: int | None = None
    """Which replicas it hosts; see `AssignReplicas`."""
    fingerprints: list[Fingerprints] = []
    """The newest of its own ranks, and of an earlier leader's."""
    has_given_rank: bool = False
    """The user has chosen its preferred group rank, so the topology does not change it."""
    domain: str | None = None


class GpusDetected(_Message, frozen=True):
    """The GPU driver has answered since the agent registered."""

    gpus: int


class GpuFailed(_Message, frozen=True):
    """One of the job's GPUs must not be used, whether or not a worker has noticed."""

    cause: str
    ranks: list[int]
    evidence: list[str]


class GpuWarned(_Message, frozen=True):
    """One of the job's GPUs has had an error that is not fatal, and may soon have one that is."""


class StandbysChanged(_Message, frozen=True):
    """All the standbys that are now ready on this node."""

    ready: list[ReadyStandbys]


class Heartbeat(_Message, frozen=True):
    """The agent is alive."""


class Progress(_Message, frozen=True):
    """The steps that this node's workers have done since the last report."""

    attempt: int
    rows: list[StepRecord]
    fingerprints: Fingerprints | None = None


class WorkerEventReport(_Message, frozen=True):
    """A worker's event, passed on."""

    attempt: int
    rank: int
    event: WorkerEvent


class WorkerFailed(_Message, frozen=True):
    """A worker has raised or died, and this is the likely cause."""

    attempt: int
    rank: int
    at: float
    step: int | None
    finding: Finding
    what: str
    """What the worker did, as in "was killed by SIGKILL"."""
    signature: str
    traceback: str = ""
    shown: bool = False
    """Whether the traceback has already reached the console."""
    evidence: list[str] = []
    is_transient: bool = False


class WorkerExited(_Message, frozen=True):
    """A worker's process has ended."""

    attempt: int
    rank: int
    code: int


class ActorReport(_Message, frozen=True):
    """A report on one process of a Ray job."""

    attempt: int
    actor: Actor
    report: Progress | WorkerEventReport | WorkerFailed | WorkerExited
    call: str | None = None
    """The newest that it has open."""
    fate: Fate | None = None
    """Of an actor that has died."""


class CallsTimed(_Message, frozen=True):
    """The time that this node's actors have spent in calls since the last report."""

    attempt: int
    seconds: dict[str, dict[str, float]]
    """By class and by method, summed over the actors."""
    actors: dict[str, int]


class Interrupted(_Message, frozen=True):
    """The agent got a signal that asks the job to stop."""

    signal: int


class StopReplica(_Message, frozen=True):
    """To the leader of a replica: the job has ended in this way, or wants the replica elsewhere."""

    status: Status


class ReplicaFailed(_Message, frozen=True):
    """A replica has failed, and will not be started again."""

    role: str
    replica: int


class ServerStarts(_Message, frozen=True):
    """A replica that will have lost the trainer's weights waits for `StartServer`."""

    role: str
    replica: int
    is_restart: bool


class ErrorKind(enum.Enum):
    """Why a request failed, which decides what the leader does next."""

    LOST = "lost"
    """The node went away before it answered."""
    TIMEOUT = "timeout"
    """The deadline passed, or the work stalled. It may still be going on."""
    UNAVAILABLE = "unavailable"
    """Storage or a peer gave an error that may pass."""
    UNUSABLE = "unusable"
    """It will fail again until someone mends the set-up."""
    CORRUPT = "corrupt"
    """The data was read, and is not as it was written."""


class Failure(msgspec.Struct, frozen=True):
    """An error in a form that crosses the network."""

    kind: ErrorKind
    message: str

    @classmethod
    def of(cls, error: OSError | GoodputError) -> "Failure":
        if isinstance(error, RequestError):
            return error.failure
        if isinstance(error, CorruptCheckpointError):
            return cls(ErrorKind.CORRUPT, str(error))
        if isinstance(error, TimeoutError):
            return cls(ErrorKind.TIMEOUT, error.strerror or "timed out")
        return cls(ErrorKind.UNAVAILABLE if is_transient(error) else ErrorKind.UNUSABLE, str(error))


class RequestError(GoodputError):
    """A request has failed on a node."""

    def __init__(self, node: str, failure: Failure) -> None:
        self.failure = Failure(failure.kind, f"on {node}: {failure.message}")
        super().__init__(self.failure.message)


class Reply(_Message, frozen=True):
    """The answer to a request: a value of the request's type, or a failure."""

    request_id: int
    value: Any = None
    failure: Failure | None = None


AttemptReport = Progress | WorkerEventReport | WorkerFailed | WorkerExited | ActorReport | CallsTimed
Report = (
    AttemptReport
    | Register
    | GpusDetected
    | GpuFailed
    | GpuWarned
    | StandbysChanged
    | Heartbeat
    | Interrupted
    | StopReplica
    | ReplicaFailed
    | ServerStarts
    | Reply
)


class ReportEnvelope(msgspec.Struct, array_like=True):
    """A report as it is sent."""

    node: str
    session: str
    """Names the queue of this agent's commands, which is new each time that it joins."""
    sent: float
    report: Report
