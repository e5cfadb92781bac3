"""Look at and steer a live job, through files in its run directory.

The leader keeps `nodes.json` up to date, and picks up `requests/drain-*`. Whoever may write to the run
directory may steer the job, and neither side needs the other's address.
"""

import contextlib
import uuid
from typing import Literal

import msgspec

from goodput.rundir import RunDir


class NodeStatus(msgspec.Struct, frozen=True):
    name: str
    state: Literal["active", "spare", "drained", "lost"]
    ranks: list[int]


class Roster(msgspec.Struct, frozen=True):
    nodes: list[NodeStatus] = []
    least: int = 1
    """How many nodes the job needs."""
    metrics_url: str | None = None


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


def request_drain(run_dir: RunDir, node: str) -> None:
    draft = run_dir.path / "requests" / f".{uuid.uuid4().hex}"
    draft.parent.mkdir(exist_ok=True)
    draft.write_text(node, encoding="utf-8")
    draft.rename(draft.with_name(f"drain-{draft.name[1:]}"))


def take_drain_requests(run_dir: RunDir) -> list[str]:
    nodes = []
    for path in run_dir.path.glob("requests/drain-*"):
        with contextlib.suppress(OSError, ValueError):
            name = path.read_text(encoding="utf-8")
            path.unlink()
            nodes.append(name)
    return nodes
