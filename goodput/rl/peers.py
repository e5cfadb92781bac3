"""How a worker finds the other roles."""

import os
from pathlib import Path

import msgspec

from goodput import directory
from goodput.directory import Address
from goodput.errors import UsageError
from goodput.harness.worker.protocol import SPEC, SPEC_VARIABLE, Casting, WorkerSpec
from goodput.rundir import RunDir


def host() -> str:
    """The address to listen on: the other roles reach this node there."""
    return own_part()[1].host


def announce(port: int) -> Address:
    """Say that this worker listens on `port`. It holds until the worker ends, so say it at every start."""
    spec, casting = own_part()
    address = Address(casting.replica or 0, int(os.environ["RANK"]), spec.node, casting.host, port)
    directory.announce(RunDir(Path(casting.job_dir)), casting.role, address)
    return address


def find(role: str) -> list[Address]:
    """Where that role listens now, by replica and rank. Ask again whenever a connection fails."""
    _, casting = own_part()
    if role not in casting.roles:
        raise UsageError(f"this job has no role {role!r}, only {', '.join(casting.roles)}")
    return directory.find(RunDir(Path(casting.job_dir)), role)


def secret() -> bytes:
    """What only this job's processes know, to authenticate their own connections with."""
    return RunDir(Path(own_part()[1].job_dir)).secret()


def own_part() -> tuple[WorkerSpec, Casting]:
    if folder := os.environ.get(SPEC_VARIABLE):  # a worker's own children may ask too
        spec = msgspec.json.decode(Path(folder, SPEC).read_bytes(), type=WorkerSpec)
        if spec.casting:
            return spec, spec.casting
    raise UsageError("goodput.rl needs a job of several roles: start it with `goodput run --config FILE`")
