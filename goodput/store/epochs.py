"""Who leads a run, and whether that leader is alive.

Whoever creates the key `epochs/<N>` leads epoch N. The key holds that agent's lease, in which it keeps raising a count.
A leader whose count has stopped is gone. No two clocks are compared, and no locks are needed.
"""

import errno
import functools
import os
import time
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import psutil

from goodput.errors import UsageError
from goodput.ledger.events import Status
from goodput.ledger.log import ledger_epochs
from goodput.store.job_identity import JobIdentity
from goodput.store.location import write_interval
from goodput.store.run_dir import RunDir
from goodput.utils.log import ignoring

LONGEST_RENEWAL = 1.0
"""A leader renews its lease at least this often, in seconds."""
# How long a lease must have been still for its run to count as dead: if the leader may only be cut off from the store,
# and if it is known to have died, but another agent may be about to take over.
_UNRENEWED = 15.0
_TAKEOVER = 6.0
_POLL = 0.05
_PADDING = 32  # room for any beat and any state

LeaseState = Status | Literal["resigned"]


class Lease(msgspec.Struct, frozen=True):
    """The contents of an epoch's key: who leads, where to connect, and the sign that it is alive."""

    node: str
    pid: int
    host: str = ""
    port: int = 0
    """0 if it leads a job that no other agent can join."""
    machine: str = ""
    """Names the kernel and the namespace in which `pid` is valid. Empty if the leader locks the file instead."""
    started: int = 0
    """When that process started, in clock ticks since the boot."""
    beat: int = 0
    state: LeaseState = "running"
    job: JobIdentity | None = None
    key: str = ""
    """A digest of the job's key, if the store has nowhere to keep that private."""
    key_port: int = 0
    """Where the leader then hands it out."""

    @classmethod
    def of_this_process(cls, node: str, host: str = "", port: int = 0) -> "Lease":
        return cls(node, os.getpid(), host, port, _this_machine(), _started(os.getpid()))


class Epoch(NamedTuple):
    """An epoch's number, and its lease as it was last read."""

    number: int
    lease: Lease


class Epochs:
    """The epochs of one run."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._store = run_dir.store

    def newest_number(self) -> int:
        return max((int(name) for name in self._store.list("epochs") if name.isdecimal()), default=0)

    def newest(self) -> Epoch | None:
        if not (number := self.newest_number()):
            # A copy of a run may lack its epochs, and the next leader must not overwrite a file of its ledger.
            recorded = ledger_epochs(self._store)
            if not (number := self.newest_number()):
                return Epoch(recorded[0], Lease("", 0, state="resigned")) if recorded else None
        for _ in range(3):  # a read can catch a renewal half done
            with ignoring(ValueError, msgspec.DecodeError):
                return Epoch(number, msgspec.json.decode(self._store.read(_key(number)), type=Lease))
        return Epoch(number, Lease("an unknown node", 0, machine="unknown"))

    def take(self, epoch: Epoch) -> bool:
        """False if another agent took it first."""
        try:
            return self._store.create(_key(epoch.number), _encode(epoch.lease))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        self._run_dir.release_space()
        return self._store.create(_key(epoch.number), _encode(epoch.lease))

    def take_alone(self, node: str, *, even_if_live: bool = False) -> Epoch:
        """Take the next epoch for a job that has no other agents."""
        with self._run_dir.writing():
            number = newest.number if (newest := self.newest()) else 0
            if not even_if_live:
                self.require_no_live_run()
            while not self.take(epoch := Epoch(number + 1, Lease.of_this_process(node))):
                if not even_if_live:
                    self.require_no_live_run()
                number += 1
        return epoch

    def renewal_interval(self, wanted: float) -> float:
        """The pause between two renewals, as near to `wanted` as the store and the readers allow."""
        return min(max(wanted, write_interval(self._run_dir.path)), LONGEST_RENEWAL)

    def renew(self, epoch: Epoch) -> None:
        """Written in place and at one length, which needs no free space and suits clients that cache a file's size."""
        self._store.write_at(_key(epoch.number), 0, _encode(epoch.lease), sync=False)

    def age(self, epoch: Epoch) -> float:
        return self._store.age(_key(epoch.number))

    def is_process_alive(self, epoch: Epoch) -> bool | None:
        """Whether the leader's process exists. None if it is on another machine."""
        lease = epoch.lease
        if not lease.machine:  # a run directory of format 1
            return False
        if lease.machine != _this_machine():
            return None
        if not psutil.pid_exists(lease.pid):
            return False
        with ignoring(OSError):  # /proc may hide other users' processes
            return _started(lease.pid) == lease.started
        return None

    def is_live(self) -> bool:
        """Whether the run has a leader. For one on another machine, it waits for the lease to move: up to 15 s."""
        if (epoch := self.newest()) is None or epoch.lease.state not in ("running", "resigned"):
            return False
        alive = self.is_process_alive(epoch) if epoch.lease.state == "running" else False
        if alive or (alive is False and not epoch.lease.port):
            return alive
        age = self.age(epoch)
        deadline = time.monotonic() + (max(_UNRENEWED - age, 3 * LONGEST_RENEWAL) if alive is None else _TAKEOVER - age)
        while time.monotonic() < deadline:
            time.sleep(_POLL)
            if (newest := self.newest()) != epoch:
                return newest is not None and newest.lease.state in ("running", "resigned")
        return False

    def require_no_live_run(self) -> None:
        if self.is_live():
            raise self.in_use()

    def in_use(self) -> UsageError:
        holder = f" (pid {epoch.lease.pid} on {epoch.lease.node})" if (epoch := self.newest()) else ""
        return UsageError(
            f"the run directory {self._run_dir.path} is in use by a live run{holder}; "
            "stop that run, or choose another --run-dir"
        )


def _key(number: int) -> str:
    return f"epochs/{number:06d}"


def _encode(lease: Lease) -> bytes:
    shortest = msgspec.json.encode(msgspec.structs.replace(lease, beat=0, state="failed"))
    return msgspec.json.encode(lease).ljust(len(shortest) + _PADDING)


@functools.cache
def _this_machine() -> str:
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"


def _started(pid: int) -> int:
    """-1 for a zombie. See proc_pid_stat(5); psutil's figure changes when the wall clock is set."""
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return -1 if state == b"Z" else int(fields[18])
