"""What all parts of a leader share: the run, the agents, the ledger, and the request to stop."""

import enum
import signal
from dataclasses import dataclass

from goodput.config.job import Job
from goodput.errors import GoodputError
from goodput.harness.control.agents import AgentConnections
from goodput.harness.leader.incidents import IncidentReporter
from goodput.harness.leader.ledger import Ledger
from goodput.ledger.events import Status
from goodput.store.disk_server import DiskServer
from goodput.store.run_dir import RunDir
from goodput.utils.aio import Condition


class StopReason(enum.Enum):
    """Why the workers are to stop at their next step."""

    REASSIGN = "reassign"
    """The job goes on at once: with other nodes, from an earlier step, or on other code."""
    SIGNAL = "signal"
    """A user or a scheduler has sent one."""
    REQUESTED = "requested"
    """By `goodput stop`."""
    ALLOCATION_ENDS = "allocation_ends"
    """Slurm is about to take the nodes away."""
    TOO_FEW_NODES = "too_few_nodes"
    """The job cannot go on with those that are left."""
    REPLICA_ENDS = "replica_ends"
    """This run is a replica, and its job has ended or wants it on another node."""


@dataclass(frozen=True)
class StopRequest:
    """A request to stop at the next step."""

    reason: StopReason
    cause: str
    """As the ledger names it."""
    signal: int = signal.SIGTERM
    """What a script that does not attach is sent."""
    status: Status = "stopped"


class StopControl:
    """Whether the job has been asked to stop, and whether it has failed for a reason outside its workers."""

    def __init__(self, changes: Condition) -> None:
        self.request: StopRequest | None = None
        self.error: GoodputError | None = None
        self._changes = changes

    @property
    def ends_job(self) -> bool:
        return self.error is not None or (self.request is not None and self.request.reason is not StopReason.REASSIGN)

    def ask(self, request: StopRequest) -> None:
        """The first request that ends the job stands."""
        if not self.ends_job:
            self.request = request
            self._changes.notify()

    def fail(self, error: GoodputError) -> None:
        self.error = self.error or error
        self._changes.notify()

    def withdraw(self, error: GoodputError) -> None:
        """It was an update's doing, and the job goes on without that."""
        if self.error is error:
            self.error = None

    def nodes_reassigned(self) -> None:
        if not self.ends_job:
            self.request = None


@dataclass(frozen=True)
class LeaderContext:
    """The services that last for a leader's whole term."""

    job: Job
    run_dir: RunDir
    agents: AgentConnections
    ledger: Ledger
    incidents: IncidentReporter
    stop: StopControl
    disk_server: DiskServer | None = None
    job_key: bytes = b""

    @property
    def holds_run(self) -> bool:
        """Whether other nodes depend on this node's disk."""
        return self.disk_server is not None and self.disk_server.is_used
