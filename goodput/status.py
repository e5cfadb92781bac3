"""How a run stands now: from its ledger, and from `nodes.json`, which the leader keeps up to date."""

import contextlib

import msgspec

from goodput.ledger.books import runtime_goodput
from goodput.ledger.events import NodeState, Status
from goodput.ledger.summary import Goodput, IncidentSummary
from goodput.publish import publish
from goodput.rundir import RunDir

_INCIDENTS_SHOWN = 5


class NodeStatus(msgspec.Struct, frozen=True):
    name: str
    state: NodeState
    ranks: list[int]


class Roster(msgspec.Struct, frozen=True):
    nodes: list[NodeStatus] = []
    least: int = 1
    """How many nodes the job needs."""
    metrics_url: str | None = None
    warm: list[str] = []
    """The spares whose fork servers are ready."""


class RoleStatus(msgspec.Struct):
    replicas: int
    up: int
    runtime_goodput: float


class RunStatus(msgspec.Struct, kw_only=True):
    """The shape of `goodput status --format json`."""

    status: Status
    step: int
    goodput: Goodput
    nodes: list[NodeStatus]
    warm_spares: list[str]
    snapshot_step: int | None
    checkpoint_step: int | None
    incidents: list[IncidentSummary]
    metrics_url: str | None
    roles: dict[str, RoleStatus]


def read_status(run_dir: RunDir) -> RunStatus:
    books, roster = run_dir.books_for_report(), read_roster(run_dir)
    live = books.status == "running"
    return RunStatus(
        status=books.status,
        step=books.step,
        goodput=books.goodput(),
        nodes=roster.nodes,
        warm_spares=roster.warm if live else [],
        snapshot_step=books.snapshot.step if books.snapshot and live else None,
        checkpoint_step=books.checkpoint.step if books.checkpoint else None,
        incidents=books.incidents[-_INCIDENTS_SHOWN:],
        metrics_url=roster.metrics_url if live else None,
        roles={
            name: RoleStatus(len(each), sum(one.is_up and live for one in each), runtime_goodput(each))
            for name, each in books.by_role().items()
        },
    )


def write_roster(run_dir: RunDir, roster: Roster) -> None:
    with contextlib.suppress(OSError):
        publish(run_dir.path / "nodes.json", msgspec.json.encode(roster))


def read_roster(run_dir: RunDir) -> Roster:
    try:
        return msgspec.json.decode((run_dir.path / "nodes.json").read_bytes(), type=Roster)
    except (OSError, ValueError, msgspec.DecodeError):
        return Roster()
