"""Look at and steer a live job, through files in its run directory.

The leader keeps `nodes.json` up to date, and picks up `requests/drain-*`. Whoever may write to the run
directory may steer the job, and neither side needs the other's address.
"""

import contextlib
import time
import uuid
from pathlib import Path

import msgspec

from goodput.console import plural
from goodput.errors import GoodputError, UsageError
from goodput.ledger.events import NodeState, Status
from goodput.ledger.summary import Goodput, IncidentSummary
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
    )


def drain(run_dir: RunDir, node: str) -> None:
    """Returns once the node has no work. Refuses if the job could not go on without it."""
    if (status := run_dir.books_for_report().status) != "running":
        raise UsageError(f"the run in {run_dir.path} has {status}, so there is nothing to drain")
    roster = read_roster(run_dir)
    states = {each.name: each.state for each in roster.nodes}
    if states.get(node, "lost") == "lost":
        raise UsageError(f"the run has no live node {node!r}; `goodput status` lists its nodes")
    others = sum(state in ("active", "spare") for name, state in states.items() if name != node)
    if states[node] == "active" and others < roster.least:
        raise UsageError(f"the job needs {plural(roster.least, 'node')} and has no spare; start one first")
    request = _request_drain(run_dir, node)
    while (state := next((each.state for each in read_roster(run_dir).nodes if each.name == node), None)) != "drained":
        if state == "lost" or not run_dir.is_held(run_dir.newest_epoch()):
            request.unlink(missing_ok=True)
            raise GoodputError(f"{node if state == 'lost' else 'the leader'} went away before the drain was done")
        time.sleep(0.05)


def write_roster(run_dir: RunDir, roster: Roster) -> None:
    draft = run_dir.path / f".nodes-{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        draft.write_bytes(msgspec.json.encode(roster))
        draft.replace(run_dir.path / "nodes.json")


def read_roster(run_dir: RunDir) -> Roster:
    try:
        return msgspec.json.decode((run_dir.path / "nodes.json").read_bytes(), type=Roster)
    except (OSError, ValueError, msgspec.DecodeError):
        return Roster()


def _request_drain(run_dir: RunDir, node: str) -> Path:
    draft = run_dir.path / "requests" / f".{uuid.uuid4().hex}"
    try:
        draft.parent.mkdir(exist_ok=True)
        draft.write_text(node, encoding="utf-8")
        return draft.rename(draft.with_name(f"drain-{draft.name[1:]}"))
    except OSError as error:
        raise UsageError(f"cannot write to {run_dir.path} ({error.strerror}); is this your run?") from error


def take_drain_requests(run_dir: RunDir) -> list[str]:
    nodes = []
    for path in run_dir.path.glob("requests/drain-*"):
        with contextlib.suppress(OSError, ValueError):
            name = path.read_text(encoding="utf-8")
            path.unlink()
            nodes.append(name)
    return nodes
