"""What the leader tells an agent to do. A `Request[T]` is answered with a T."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar, get_args

import msgspec

from goodput.checkpoint.snapshot.records import ShardLocation, SnapshotId, SnapshotShard
from goodput.harness.protocol.imports import PreloadPlan
from goodput.harness.protocol.standbys import StandbyKey, StandbyProblem
from goodput.harness.protocol.status_page import Verdict
from goodput.harness.protocol.worker import OwnCheckpoint, SetUp, Source
from goodput.ledger.events import Status
from goodput.monitors.checks.links import Probe, ProbeResult
from goodput.monitors.fingerprints import Fingerprints
from goodput.monitors.hangs.actors import ActorStatus
from goodput.monitors.hangs.rank_status import RankStatus

T = TypeVar("T")
Address = tuple[str, int]

TIME_TO_PARK = 2.0
"""Seconds, beyond what a step takes, after which a worker counts as stuck and is replaced."""


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Request(_Message, Generic[T], frozen=True):
    """A command that has a reply."""

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


# About the agent itself.


class HeartbeatAck(_Message, frozen=True):
    """The answer to a `Heartbeat`."""

    beat: int
    """Of the leader's lease."""
    ledger_time: float
    has_witnesses: bool = False
    """Other nodes than the leader's have workers, and so can tell whether the job goes on while it is silent."""


class Rejoin(_Message, frozen=True):
    """The leader has given this agent up. It must stop its workers and register again."""


class NameTaken(_Message, frozen=True):
    """Another live agent has this one's name, so it must register under another."""


class DrainNode(Request[None], frozen=True):
    """This node gets no more work, from this leader or a later one, until its agent is started again."""


class AssignReplicas(Request[None], frozen=True):
    """End the replicas on this node with `status`, and start those of this entry of the placement."""

    placement_index: int | None
    status: Status = "stopped"
    lost: list[str] = []
    """The nodes that the job has lost, from which some of the replicas may come."""


class StartServer(_Message, frozen=True):
    """No trainer is left that believes this replica to have its weights, so it may start."""

    role: str
    replica: int


class Announce(_Message, frozen=True):
    """Tell this node's console what has happened to its ranks."""

    message: str
    is_culprit: bool
    traceback: str = ""


class Shutdown(Request[None], frozen=True):
    """The job has ended."""

    status: Status
    keep_snapshots: bool
    last_line: str = ""
    """What the user must not miss."""


class LeaderResigned(Request[None], frozen=True):
    """The leader's node is leaving. It has stopped the workers at a snapshot, and another agent is to lead."""


class Code(msgspec.Struct, frozen=True):
    """A version of the user's pinned code."""

    version: str
    commit: str | None = None
    arguments: list[bytes] | None = None
    """In place of those that the script was launched with."""

    def __repr__(self) -> str:
        return f"Code({self.version})"  # an argument may be a secret


class StartWorkers(Request[bool], frozen=True, kw_only=True):
    """Start this node's workers for an attempt. The reply says whether they are warm."""

    epoch: int = 0
    attempt: int
    restart_count: int
    skipped: list[tuple[int, int]] = []
    first_loss: float | None = None
    origin: int = 0
    """The epoch of the newest `--fresh` or `--resume-from`."""
    rollbacks: int = 0
    """Since then, those after corruption included."""
    group_rank: int
    group_world_size: int
    first_rank: int
    world_size: int
    master: Address
    urls: dict[str, str] = {}
    """What each `${ROLE.url}` stands for."""
    source: Source | None = None
    had_steps: bool = False
    finished_attempts: int = 0
    counter_offset: int = 0
    own_wins_after: int | None = None
    script_saved: OwnCheckpoint | None = None
    snapshot_every: int = 1
    cold: bool = False
    measured_peak: float | None = None
    saves_per_rank: bool = False
    code: Code | None = None
    set_up: SetUp
    """For a restart in place, that of an earlier attempt, whose parked workers are kept."""
    swaps_groups: bool = False
    """The workers get process groups that can be made again, as a later restart in place needs."""
    is_standby: bool = False
    standbys: StandbyKey | None = None
    """The key of the standbys that this makes, or that are to be the workers if they are ready."""

    @property
    def is_in_place(self) -> bool:
        return self.set_up.attempt != self.attempt


class MakeStandbys(Request[StandbyProblem | None], frozen=True):
    """Start the standbys that this key lacks. The reply comes when they sleep, or says why they do not."""

    start: StartWorkers
    may_rehearse: bool = False


class RehearseStandbys(Request[StandbyProblem | None], frozen=True):
    """Have standbys for a restart in place run throwaway steps from this snapshot, and sleep again."""

    key: StandbyKey
    source: Source


class RouseStandbys(_Message, frozen=True):
    """These may soon be called, and are to take their memory back. The node's others are to sleep."""

    keys: list[StandbyKey]


class DropStandbys(_Message, frozen=True):
    """End these standbys."""

    keys: list[StandbyKey]


class Survivors(msgspec.Struct, frozen=True):
    """A node's parked workers."""

    set_up: SetUp
    world_size: int
    ranks: list[int]


class StopWorkers(Request[Survivors | None], frozen=True):
    """End the workers and all that they started. Their last progress is reported before the reply."""

    snapshot_step: int | None = None
    """A snapshot that a failed rank has finished, which the others get a moment to finish too."""
    keep_within: float | None = None
    """If given, workers that park within so many seconds are kept."""


class ReleaseSnapshots(_Message, frozen=True):
    """Free the slots of these snapshots."""

    snapshots: list[SnapshotId]


class KeepSnapshots(_Message, frozen=True):
    """Release every other snapshot, whether or not the leader has heard of it."""

    snapshots: list[SnapshotId]


# About the workers, and the machine that they run on.


class OpenStore(Request[Address], frozen=True):
    """Host a fresh c10d store for the workers. The reply is its address."""

    for_standbys: bool = False


class StartRayHead(Request[Address], frozen=True):
    """Be the head of the Ray cluster of this name, and start that unless it is running. The reply is its address."""

    cluster: str


class LeaveRay(_Message, frozen=True):
    """This node has no part in the next attempt, so its Ray ends."""


class InspectActors(Request[list[ActorStatus] | None], frozen=True):
    """As `CollectDiagnostics`, for every process of a Ray job."""

    stacks: bool = False
    """With the flight recorders' dumps."""


class SetSnapshotInterval(_Message, frozen=True):
    """Take a snapshot at each multiple of this many steps."""

    every: int


class PauseAtStep(Request[int], frozen=True):
    """Make the workers wait at their next step boundary. The reply is the highest step that one is in."""


class StopAt(_Message, frozen=True):
    """Let the paused workers run up to this step, and take their last snapshot there."""

    step: int


class HoldAt(_Message, frozen=True):
    """Have the workers wait for `PauseAtStep` once they have done this many steps. None lets them go on."""

    step: int | None


class FetchCode(Request[None], frozen=True):
    """Have this version ready, ahead of the start that needs it."""

    code: Code


class MeasureMemory(Request[int | None], frozen=True):
    """The reply is the most bytes that one of this node's ranks uses: on its GPU, if it has one."""


class RunOnCheckpoint(Request[int | None], frozen=True):
    """Run the command of `--on-checkpoint`. The reply is its exit code, or None if it was ended."""

    step: int
    folder: str
    is_beside_workers: bool


class CancelOnCheckpoint(_Message, frozen=True):
    """End that command, which an earlier leader has started."""


class ResumeWorkers(_Message, frozen=True):
    """Let these workers, which have taken their last snapshot, go on."""

    ranks: list[int]
    verdict: Verdict = Verdict.SAVED


class SavePerRank(_Message, frozen=True):
    """The replicas differ by design, so each worker is to save all of its own state."""


class KeepFingerprints(_Message, frozen=True):
    """These are of the leader's own ranks, and would be lost with it."""

    fingerprints: Fingerprints


class SendSignal(_Message, frozen=True):
    """Send this signal to every worker."""

    signal: int


class Diagnostics(msgspec.Struct):
    """The status of some ranks, and the members of their process groups."""

    statuses: list[RankStatus]
    groups: dict[str, list[int]]


class CollectDiagnostics(Request[Diagnostics | None], frozen=True):
    """Look at the ranks. Their pages and processes are always read; the rest costs them something."""

    dumps: bool = False
    stacks: bool = False
    device: bool = False
    traffic: bool = False
    dumps_since: float | None = None
    """Want all the recorders' entries of this many seconds, and nothing about the processes."""
    steps: Sequence[tuple[float, float]] = ()
    """How many seconds ago each step began and ended, for which the ranks' waits for a core are wanted."""


class Leftover(msgspec.Struct, frozen=True):
    """A process that has outlived the worker that started it."""

    rank: int
    name: str
    pid: int
    is_working: bool
    is_server: bool
    """It is ended with the job. Any other is left running."""


class AwaitLeftovers(Request[list[Leftover] | None], frozen=True):
    """The workers have finished. Wait for the work that they left running. The reply lists what is still there."""

    timeout: float


class Profile(_Message, frozen=True):
    """Have these ranks profile their next steps."""

    ranks: list[int]
    steps: int
    folder: str
    """Relative to the run directory."""
    on_gpus: bool = True
    """If not, a rank that uses CUDA declines."""


class ExplainSlowness(Request[str | None], frozen=True):
    """The reply says why this rank's GPU is held back, if it is."""

    rank: int


class RunCheck(Request[list[str]], frozen=True):
    """Run `goodput check`, unless workers start first. The reply lists what failed."""


class Prober(msgspec.Struct, frozen=True):
    """A node that is ready to probe its links."""

    store: Address
    gpus: int
    """That NCCL could use."""


class OpenProber(Request[Prober | None], frozen=True):
    """Get ready to probe links, until `CloseProber` or the next start of workers."""


class ProbeLink(Request[ProbeResult], frozen=True):
    """Exchange messages with another node."""

    probe: Probe


class CloseProber(_Message, frozen=True):
    """The check of the links is over."""


LinkCommand = OpenProber | ProbeLink | CloseProber


class GetPreloadPlan(Request[PreloadPlan | None], frozen=True):
    """The reply is what this node's fork servers import."""


class WarmUp(Request[bool | None], frozen=True):
    """Start a fork server. The reply comes when it has imported all, and says whether that worked."""

    plan: PreloadPlan

    def __repr__(self) -> str:
        return "WarmUp()"  # scripts put tokens in their environment, which the plan has


# About the bytes of snapshots and checkpoints.


class VerifySnapshot(Request[None], frozen=True):
    """Check that the node still holds these shards, and that their files are whole."""

    shards: list[SnapshotShard]


class PublishLocations(_Message, frozen=True):
    """To the leader's own agent: tell the workers that ask where the shards of this snapshot are."""

    snapshot: SnapshotId
    places: dict[int, ShardLocation]


class VerifyCheckpoint(Request[int], frozen=True):
    """Read the i-th of n shares of a checkpoint, and compare it with its checksums. The reply is its step."""

    folder: str
    share: tuple[int, int]
    tensors: bool = True


class WriteShards(Request[None], frozen=True):
    """Copy these shards to a staging folder on storage."""

    staging: str
    shards: list[SnapshotShard]


class WriteTrial(Request[None], frozen=True):
    """Write a small file to a staging folder, in the way that shards are written."""

    staging: str
    number: int


class ReplicateSnapshot(Request[list[SnapshotShard]], frozen=True):
    """Copy a peer's shards to this node's memory. The reply lists the copies."""

    address: Address
    shards: list[SnapshotShard]
    keep: list[SnapshotId]
    """Other copies of those ranks' shards are released first, to make room."""
    other_ranks: list[int] = []
    """Those of other peers, whose copies this node keeps too."""
    slots_needed: int = 0
    """In all. Without room for so many, nothing is copied and the reply is empty."""


class CancelReplication(_Message, frozen=True):
    """The peer at this address is lost, so stop waiting for its shards."""

    address: Address


WorkerCommand = (
    OpenStore
    | StartRayHead
    | LeaveRay
    | InspectActors
    | SetSnapshotInterval
    | PauseAtStep
    | StopAt
    | HoldAt
    | FetchCode
    | MeasureMemory
    | RunOnCheckpoint
    | CancelOnCheckpoint
    | ResumeWorkers
    | SavePerRank
    | SendSignal
    | CollectDiagnostics
    | AwaitLeftovers
    | Profile
    | ExplainSlowness
    | RunCheck
    | LinkCommand
    | GetPreloadPlan
    | WarmUp
    | MakeStandbys
    | RehearseStandbys
    | RouseStandbys
    | DropStandbys
)
SnapshotCommand = (
    VerifySnapshot
    | PublishLocations
    | VerifyCheckpoint
    | WriteShards
    | WriteTrial
    | ReplicateSnapshot
    | CancelReplication
)
Command = (
    WorkerCommand
    | SnapshotCommand
    | HeartbeatAck
    | Rejoin
    | NameTaken
    | DrainNode
    | AssignReplicas
    | StartServer
    | Announce
    | Shutdown
    | LeaderResigned
    | StartWorkers
    | StopWorkers
    | ReleaseSnapshots
    | KeepSnapshots
    | KeepFingerprints
)


class CommandEnvelope(msgspec.Struct, array_like=True):
    """A command as it is sent."""

    command: Command
    request_id: int | None = None
    """Given if a `Reply` is wanted."""
