"""A leader's sign of life in the run directory, `epochs/<N>.pulse`.

An agent that stops hearing the leader cannot tell from the network which of them is cut off. This file
tells: if it has stopped changing too, the leader is gone. It holds a count, so no clocks are compared.
"""

import contextlib
from pathlib import Path
from typing import Literal

import msgspec

from goodput.ledger.events import Status
from goodput.rundir import RunDir


class Lease(msgspec.Struct, frozen=True):
    beat: int = 0
    state: Status | Literal["resigned"] = "running"


def _path(run_dir: RunDir, epoch: int) -> Path:
    return run_dir.epoch_file(epoch).with_suffix(".pulse")


def write_lease(run_dir: RunDir, epoch: int, lease: Lease) -> None:
    draft = _path(run_dir, epoch).with_suffix(f".{lease.state}")
    with contextlib.suppress(OSError):  # while the network holds, nobody looks
        draft.write_bytes(msgspec.json.encode(lease))
        draft.replace(_path(run_dir, epoch))


def read_lease(run_dir: RunDir, epoch: int) -> Lease:
    try:
        return msgspec.json.decode(_path(run_dir, epoch).read_bytes(), type=Lease)
    except (OSError, ValueError, msgspec.DecodeError):
        return Lease()
