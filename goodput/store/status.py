"""How a run stands now: from its ledger, and from `nodes.json`, which the leader keeps up to date."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from goodput.errors import UsageError
from goodput.ledger.accounting.summary import Goodput, IncidentSummary
from goodput.ledger.accounting.time import TimeAccounting, runtime_goodput
from goodput.ledger.events import NodeState, Status
from goodput.ledger.log import LedgerReader, ledger_epochs
from goodput.store.epochs import Epochs
from goodput.store.run_dir import RunDir
from goodput.utils.log import ignoring

_INCIDENTS_SHOWN = 5
_NODES = "nodes.json"
_BLOCK = 4096

Activity = Literal["starting", "training", "stalled", "restarting", "stopping"]


class NodeStatus(msgspec.Struct, frozen=True):
    """One node's state, and the ranks that it runs."""

    name: str
    state: NodeState
    ranks: list[int]
    domain: str | None = None


class ClusterStatus(msgspec.Struct, frozen=True):
    """The contents of `nodes.json`."""

    nodes: list[NodeStatus] = []
    least: int = 1
    """How many nodes the job needs."""
    metrics_url: str | None = None
    warm: list[str] = []
    """The spares whose fork servers are ready."""
    standbys: dict[str, list[int]] = {}
    """By node: the ranks for which it has a standby ready."""


class RoleStatus(msgspec.Struct):
    """How many of a role's replicas have started, and how many are running."""

    replicas: int
    up: int
    runtime_goodput: float | None


class Stall(msgspec.Struct):
    """The job has been idle for longer than usual."""

    since: float
    """In Unix seconds."""
    ranks: list[int]
    nodes: list[str]
    detail: str


class RunStatus(msgspec.Struct, kw_only=True):
    """The shape of `goodput status --format json`."""

    status: Status
    activity: Activity | None
    """What a running job is doing."""
    stall: Stall | None
    step: int
    goodput: Goodput
    nodes: list[NodeStatus]
    warm_spares: list[str]
    standbys: dict[str, list[int]]
    snapshot_step: int | None
    checkpoint_step: int | None
    incidents: list[IncidentSummary]
    metrics_url: str | None
    roles: dict[str, RoleStatus]


def read_status(run_dir: RunDir) -> RunStatus:
    accounting = accounting_for_report(run_dir)
    cluster_status = read_cluster_status(run_dir)
    live = accounting.status == "running"
    stall = accounting.stall if live else None
    return RunStatus(
        status=accounting.status,
        activity=_activity(accounting) if live else None,
        stall=Stall(stall.time - stall.seconds, stall.ranks, stall.nodes, stall.detail) if stall else None,
        step=accounting.step,
        goodput=accounting.goodput(),
        nodes=cluster_status.nodes,
        warm_spares=cluster_status.warm if live else [],
        standbys=cluster_status.standbys if live else {},
        snapshot_step=accounting.snapshot.step if accounting.snapshot and live else None,
        checkpoint_step=accounting.checkpoint.step if accounting.checkpoint else None,
        incidents=accounting.incidents[-_INCIDENTS_SHOWN:],
        metrics_url=cluster_status.metrics_url if live else None,
        roles={
            name: RoleStatus(len(each), sum(one.is_up and live for one in each), runtime_goodput(each))
            for name, each in accounting.by_role().items()
        },
    )


def _activity(accounting: TimeAccounting) -> Activity:
    if accounting.stall:
        return "stalled"
    attempts = [each for each in accounting.history.attempts if each.number >= accounting.first_attempt]
    cause = accounting.incident_costs.downtime_incident if attempts else None
    if cause and cause.attempt == attempts[-1].number and cause.action != "none":
        return "stopping" if cause.action in ("stop", "requeue") else "restarting"
    if attempts and (accounting.stepped_at or 0.0) >= attempts[-1].began:
        return "training"
    return "restarting" if cause and len(attempts) > 1 else "starting"


def accounting_for_report(run_dir: RunDir) -> TimeAccounting:
    """The accounting of a run and of its roles. A run whose leader died before it could say so counts as failed."""
    with run_dir.reading():
        if not ledger_epochs(run_dir.store):
            raise UsageError(f"{run_dir.path} is not a run directory: it has no ledger")
        accounting = TimeAccounting()
        reader = run_dir.ledger_reader()
        _catch_up(accounting, reader)
        if accounting.status == "running" and not Epochs(run_dir).is_live():
            accounting.status = "failed"
            _catch_up(accounting, reader)  # it may have ended this moment
        accounting.replicas = ReplicaAccounting(run_dir).read(accounting.roles[1:])
    return accounting


class ReplicaAccounting:
    """The accounting of a job's replicas. Each `read` takes in only the events since the last."""

    def __init__(self, job: RunDir) -> None:
        self._job = job
        self._ledgers: dict[tuple[str, int], tuple[TimeAccounting, LedgerReader]] = {}

    def read(self, roles: Iterable[str]) -> dict[str, dict[int, TimeAccounting]]:
        """By role and replica. One that has not started is left out."""
        found: dict[str, dict[int, TimeAccounting]] = {}
        for role in roles:
            for index in sorted(int(name) for name in self._job.store.list(f"roles/{role}") if name.isdecimal()):
                if (role, index) not in self._ledgers:
                    self._ledgers[role, index] = TimeAccounting(), self._job.replica(role, index).ledger_reader()
                accounting, reader = self._ledgers[role, index]
                _catch_up(accounting, reader)
                if accounting.began:
                    found.setdefault(role, {})[index] = accounting
        return found


def write_cluster_status(run_dir: RunDir, cluster_status: ClusterStatus) -> None:
    text = msgspec.json.encode(cluster_status)
    # In whole blocks, because a client that has cached a smaller size would cut the text short.
    run_dir.store.write(_NODES, text + b" " * (-len(text) % _BLOCK))


def read_cluster_status(run_dir: RunDir) -> ClusterStatus:
    with ignoring(OSError, ValueError, msgspec.DecodeError):
        if _NODES in run_dir.store.list(""):
            return msgspec.json.decode(run_dir.store.read(_NODES), type=ClusterStatus)
    return ClusterStatus()


def _catch_up(accounting: TimeAccounting, reader: LedgerReader) -> None:
    for event in reader.read():
        accounting.apply(event)
