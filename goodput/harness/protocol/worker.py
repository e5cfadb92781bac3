"""What a worker and its agent tell each other: the worker's specification, its events, and requests for dumps."""

import signal
import socket
from pathlib import Path
from typing import Literal

import msgspec

from goodput.checkpoint.format.index import Shares
from goodput.checkpoint.snapshot.buffers import BufferPlan, SnapshotBufferConfig
from goodput.checkpoint.snapshot.records import ShardLocation, SnapshotId, SnapshotShard
from goodput.config.program import GuestNode, Program
from goodput.ledger.events import StartPart
from goodput.monitors.hangs.actors import Actor
from goodput.monitors.loss_spikes import Spike
from goodput.store.leader_disk import Ticket, use_ticket
from goodput.utils.log import ignoring

SPEC_VARIABLE = "GOODPUT_WORKER"
DRILL_VARIABLE = "GOODPUT_DRILL"

# Files in the worker's control folder.
DUMP_REQUESTS = "requests"
DUMP_RESPONSE = "dump"
DEVICE_RESPONSE = "dump-device"
STACKS = "stacks"
# Scripts and schedulers leave it alone, and it is harmless where no handler is: before the script, and at its exit.
STACK_SIGNAL = signal.SIGURG


class FromMemory(msgspec.Struct, tag=True, frozen=True):
    """Restore this snapshot."""

    version: SnapshotId
    places: dict[int, ShardLocation]
    """By rank. With a `directory`, a node is sent only those of its own ranks."""
    directory: tuple[str, int] | None = None
    """The agent that knows them all."""

    def for_ranks(self, ranks: range) -> "FromMemory":
        if self.directory is None:
            return self
        return FromMemory(self.version, {r: self.places[r] for r in ranks if r in self.places}, self.directory)


class FromStorage(msgspec.Struct, tag=True, frozen=True):
    """Restore this checkpoint."""

    folder: str
    weights_only: bool = False
    is_dcp: bool = False
    step: int = 0


Source = FromMemory | FromStorage


class OwnCheckpoint(msgspec.Struct, frozen=True):
    """A script that does not attach has saved for itself, on this rank and after this Unix time."""

    rank: int | None
    """None if it has taken steps since then, and was not seen to save."""
    at: float
    protected: bool
    """Whether the script is to be stopped if it starts over."""


class SetUp(msgspec.Struct, frozen=True, order=True):
    """A start at which all ranks ran the script's set-up together."""

    attempt: int
    key: bytes
    """Seals the records of that set-up."""

    def __repr__(self) -> str:
        return f"SetUp({self.attempt})"


class RoleContext(msgspec.Struct, frozen=True):
    """A worker's part in a job of several roles."""

    role: str
    roles: list[str]
    replica: int | None
    """None in the first role."""
    job_dir: str
    host: str
    snapshots_at: tuple[str, int] | None
    """Where this node's agent serves its memory to other nodes."""


class RayContext(msgspec.Struct, frozen=True):
    """A process's part in a Ray job."""

    is_driver: bool
    nodes: int
    is_first: bool
    """No earlier driver of this launch has left anything on the cluster."""


class NextAttemptIO(msgspec.Struct, frozen=True):
    """What a parked worker must take on for its next attempt, which a new process would have been started with."""

    environment: dict[str, str]
    output: tuple[int, int]
    """The agent's descriptors for its stdout and stderr."""


class WorkerSpec(msgspec.Struct, kw_only=True):
    """All that a worker is told at its start. Stored as `spec.json` in its control folder."""

    program: Program | None
    node: str
    local_rank: int = 0
    local_world_size: int = 1
    agent_pid: int = 0
    run_dir: str
    set_up_record: str = ""
    attempt: int
    epoch: int = 0
    secret: bytes = b""
    """The job's key, for reading snapshots from other nodes."""
    ticket: Ticket | None = None
    """For a run directory on the leader's disk."""
    source: Source | None
    had_steps: bool
    """Whether the run has done steps before, which makes a fresh start worth a warning."""
    buffers: SnapshotBufferConfig
    fixed_interval: bool
    checkpoint_steps: int | None = None
    """A snapshot is due at each multiple, whatever the cadence."""
    code: str | None = None
    """The file that has the pinned code."""
    finished_attempts: int = 0
    """See `RunState.finished_attempts`."""
    counter_offset: int = 0
    """See `Resumed.counter_offset`."""
    script_saved: OwnCheckpoint | None = None
    own_wins_after: int | None = None
    """See `script_saves.own_wins_after`."""
    log: str | None
    """Where a traceback goes if stderr is the console, on which the leader shows it once for all ranks."""
    expected_environment: dict[str, str | None] | None = None
    """For a warm worker: what the script had set when a cold one reached its first step."""
    flops_per_step: float | None = None
    peak_flops: float | None = None
    measured_peak: float | None = None
    compare_replicas: str = "never"
    watches_loss: bool = False
    first_loss: float | None = None
    skipped: list[tuple[int, int]] = []
    auto_attach: bool = False
    new_hyperparameters: bool = True
    checkpoints: str = ""
    """The folder that has them."""
    history: str = ""
    """Names the run since its last new start, for the loggers."""
    rollbacks: int = 0
    """Since that start."""
    role_context: RoleContext | None = None
    drill: str | None = None
    """The folder for its `StateChecksums`s, if the job is a drill."""
    set_up: SetUp | None = None
    """With restarts in place: the newest."""
    is_standby: bool = False
    """It sets up while the job trains on, and then sleeps. Given a `source`, it rehearses on that."""
    gpu_room: tuple[str, int] | None = None
    """For a standby beside a worker: their GPU, and the bytes of it that the standby may take."""
    handover: NextAttemptIO | None = None
    ray: RayContext | None = None

    @property
    def is_rehearsal(self) -> bool:
        """For a new process: whether it sets up alone, to join the others later."""
        return self.set_up is not None and (self.set_up.attempt != self.attempt or self.is_standby)

    @property
    def will_restore(self) -> bool:
        """Whether `attach` is going to load state. A standby learns which only when it is called."""
        return self.source is not None or self.is_standby

    def prefers_own_checkpoint(self, step: int) -> bool:
        """Whether a framework whose newest checkpoint is of this step is to start as it would without goodput."""
        return self.source is None or (self.own_wins_after is not None and step > self.own_wins_after)

    @property
    def is_replica(self) -> bool:
        return self.role_context is not None and self.role_context.replica is not None


SPEC = "spec.json"
PAGE = "page"
EVENTS = "events"
IMPORTS = "imports"
PROFILE = "profile"
PLACE = "place"
"""Locked by the process that has attached."""
FETCHED = "fetched"
"""Beside the control folders: shards that this node's workers have fetched for each other."""


def read_spec(folder: Path) -> WorkerSpec:
    """From a worker's control folder. This process then reaches the run as that worker does."""
    spec = msgspec.json.decode((folder / SPEC).read_bytes(), type=WorkerSpec)
    use_ticket(spec.ticket)
    return spec


class StateChecksums(msgspec.Struct, frozen=True):
    """One rank's state after `step` steps."""

    attempt: int
    rank: int
    world_size: int
    step: int
    at: float
    attached: bool
    sums: dict[str, int]


class Restored(msgspec.Struct, tag=True, frozen=True):
    """The worker knows which step comes next."""

    step: int | None
    source: Literal["memory", "storage", "script", "none"]
    at: float
    seconds: float = 0.0
    counter_offset: int = 0
    done: int = 0
    """Optimizer steps that came before `attach`, and were set-up after all."""
    is_frameworks: bool = False
    """The state came from the framework's own checkpoint."""


class StateDiffers(msgspec.Struct, tag=True, frozen=True):
    """This value, read back after the restore, is not as it was stored."""

    key: str
    step: int


class NewHyperparameters(msgspec.Struct, tag=True, frozen=True):
    """The script's values have taken the place of the stored ones."""

    step: int
    changes: list[str]


class NextStage(msgspec.Struct, tag=True, frozen=True):
    """Another trainer has attached, after one that ended at this step."""

    step: int


class SnapshotTaken(msgspec.Struct, tag=True, frozen=True):
    """The worker has finished a snapshot."""

    shard: SnapshotShard
    cost: float
    """What such a snapshot stalls training for."""
    step_seconds: float
    last: bool
    """The worker is finishing or stopping, and waits to be dismissed."""
    checksums: dict[str, int] = {}
    """Of the state that other ranks should hold too."""
    is_per_rank: bool = False
    """The rank has stored all of its own state, and no share of what others hold too."""
    shares: Shares = {}
    buffers: BufferPlan | None = None
    """None if the rank has all the slots that it should."""
    duration: float = 0.0
    """Until it was whole, which for an overlapped copy is more than its cost."""


class NoFreeSlot(msgspec.Struct, tag=True, frozen=True):
    """The worker has no free slot, for its last snapshot or because it has so few."""

    last: bool = True
    buffers: BufferPlan | None = None


class ReachedHold(msgspec.Struct, tag=True, frozen=True):
    """The worker has done this many steps, and waits as `HoldAt` has asked."""

    step: int


class NonFiniteLoss(msgspec.Struct, tag=True, frozen=True):
    """The loss was not finite from this step on, and that has harmed the state or persists."""

    step: int
    reason: str = ""


class FlopsEstimate(msgspec.Struct, tag=True, kw_only=True):
    """One rank's FLOPs and peak rate. Figures that the user gave are for the whole job."""

    flops_per_step: float | None = None
    flops_per_token: float | None = None
    stage: str | None = None
    """Names this rank's part of the model, if `flops_per_token` comes from its shape."""
    counted: float | None = None
    tokens_per_step: float | None = None
    peak: float | None = None
    peak_source: Literal["given", "table", "measured"] | None = None
    device: str = ""


class UsesGpu(msgspec.Struct, tag=True, frozen=True):
    """The worker has chosen this GPU."""

    uuid: str


class ProfileDone(msgspec.Struct, tag=True, frozen=True):
    """A profile that the agent asked for is over."""

    problem: str | None


class LoopExited(msgspec.Struct, tag=True, frozen=True):
    """The script has left `steps()` early, by `break` or an exception."""

    step: int | None = None
    """Of the snapshot that it holds back until the script has ended well, if it has taken one."""


class LoopResumed(msgspec.Struct, tag=True, frozen=True):
    """The script is training again, after it had finished or left a loop."""


class Raised(msgspec.Struct, tag=True, frozen=True):
    """The script ended with an exception, or with `sys.exit` and a code other than 0."""

    at: float
    name: str
    summary: str
    place: str
    traceback: str
    non_retryable: bool
    """Running it again cannot help: the script cannot be loaded, or goodput refused its state."""


class RunsSources(msgspec.Struct, tag=True, frozen=True):
    """The digests of the user's own modules, as this worker has imported them."""

    digests: dict[str, str]


INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
TRITON_CACHE = "TRITON_CACHE_DIR"


class UsedCompiled(msgspec.Struct, tag=True, frozen=True):
    """The worker has read or written this file, or this folder, in the cache that `variable` names."""

    variable: str
    folder: str
    name: str


class PreloadStale(msgspec.Struct, tag=True, frozen=True):
    """A warm worker found that a cold one would now import under another environment."""

    variable: str


class StartProfile(msgspec.Struct, tag=True, frozen=True):
    """A new worker's first step has ended."""

    seconds: dict[StartPart, float]
    """Since its script began."""


class Parked(msgspec.Struct, tag=True, frozen=True):
    """The worker has left its attempt, and could join another."""


class Unparked(msgspec.Struct, tag=True, frozen=True):
    """The worker has taken its `NextAttemptIO`."""


class StandbyCalled(msgspec.Struct, tag=True, frozen=True):
    """From the agent: a standby has become a worker of this attempt."""


class Recoverable(msgspec.Struct, tag=True, frozen=True):
    """From the agent: all of its workers are in a loop that can go on in place."""

    counts_for_itself: bool = False
    """See `LiveState.counts_for_itself`."""


class NotRecoverable(msgspec.Struct, tag=True, frozen=True):
    """The job cannot restart in place."""

    reason: str
    ends_attempt: bool = False
    """This attempt was such a restart, and the worker has exited."""
    is_replay: bool = False
    """It was a replacement, and any other would fare the same."""
    needs_plain_groups: bool = False
    """The script cannot run at all on the process groups of this mode."""


class SavedItself(msgspec.Struct, tag=True, frozen=True):
    """A script that does not attach is saving a checkpoint, for the first time in this attempt."""

    at: float


class StartedOver(msgspec.Struct, tag=True, frozen=True):
    """A script that had saved a checkpoint is back at step 0 without having loaded it."""

    file: str = ""


class Signalled(msgspec.Struct, tag=True, frozen=True):
    """The worker got a signal that asks the job to stop."""

    signal: int


class Warned(msgspec.Struct, tag=True, frozen=True):
    """A warning for the user, which the leader prints once."""

    text: str


class AutoAttached(msgspec.Struct, tag=True, frozen=True):
    """What `--auto-attach` has found."""

    what: str


class ActorStarts(msgspec.Struct, tag=True, frozen=True):
    """A process of a Ray job says who it is, and again if it has since learnt its rank."""

    actor: Actor


class CallRepeated(msgspec.Struct, tag=True, frozen=True):
    """A Ray job's driver sends new trainers the call that it first sent `at`. All of the step until then is kept."""

    at: float


class Logged(msgspec.Struct, tag=True, frozen=True):
    """A line for the agent's log."""

    level: int
    text: str


class LossSpike(msgspec.Struct, tag=True, frozen=True):
    """This rank's loss has risen, or come back."""

    spike: Spike
    can_skip: bool
    """Whether the script looks at `run.skip`."""


WorkerEvent = (
    Restored
    | StateDiffers
    | NewHyperparameters
    | NextStage
    | SnapshotTaken
    | NoFreeSlot
    | ReachedHold
    | SavedItself
    | StartedOver
    | NonFiniteLoss
    | LossSpike
    | FlopsEstimate
    | UsesGpu
    | ProfileDone
    | LoopExited
    | LoopResumed
    | Raised
    | RunsSources
    | UsedCompiled
    | PreloadStale
    | StartProfile
    | Parked
    | Unparked
    | StandbyCalled
    | Recoverable
    | NotRecoverable
    | Signalled
    | Warned
    | AutoAttached
    | ActorStarts
    | CallRepeated
    | Logged
)


class Register(msgspec.Struct, tag=True, frozen=True):
    """A guest, which is a worker that no agent has started, asks the agent at a Unix socket to take it in."""

    node: GuestNode
    rank: int | None
    """None if it only waits for this agent, of an earlier launch, to end."""


class Admitted(msgspec.Struct, tag=True, frozen=True):
    """The answer, once the guest's control folder is ready."""

    folder: str


class Exiting(msgspec.Struct, tag=True, frozen=True):
    """A guest's script has ended. Only a parent can see a process's real exit code."""

    code: int


class Farewell(msgspec.Struct, tag=True, frozen=True):
    """The agent's last word to a guest."""

    error: str = ""
    kind: str = "GoodputError"
    """The error's class, in `goodput.errors`."""
    is_saved: bool = True
    """Whether the job's newest state is on storage."""


GuestMessage = Register | Admitted | Exiting | Farewell


def tell(line: socket.socket, message: GuestMessage) -> None:
    with ignoring(OSError):  # whoever listens next finds that the other side has gone
        line.sendall(msgspec.json.encode(message))


def listen(line: socket.socket) -> GuestMessage | None:
    """None if the other side has gone. The socket keeps messages apart."""
    with ignoring(ConnectionError, msgspec.DecodeError):
        message: GuestMessage = msgspec.json.decode(line.recv(1 << 20), type=GuestMessage)
        return message
    return None


class DumpRequest(msgspec.Struct):
    """Asks a worker's debug thread for its flight-recorder dumps."""

    number: int
    device: bool
    """Whether to ask the GPU's stream too, which could spoil the capture of a CUDA graph."""


class DumpResponse(msgspec.Struct):
    """The debug thread's answer."""

    dumps: list[bytes]
    groups: dict[str, list[int]]
    stack: list[tuple[str, int, str]]
    """Of the main thread, innermost first, for where py-spy is denied."""
    has_device: bool
    """A `DeviceResponse` follows, unless CUDA blocks or fails."""


class DeviceResponse(msgspec.Struct):
    """The state of a worker's GPUs."""

    busy: bool
    allocations: int
