"""The run directory: its identity, and where things are in it.

run.json            the run's id
secret              on a file system: what the job's key and the nodes' tickets are made from
epochs/<N>          the lease of each agent that has led the run
ledger/             one file for each epoch
state/              what a new leader needs of a long ledger, so that it reads only the rest
served              the port at which nodes that do not share it have reached it
admissions/         in a bucket: where a node shows that it may write to the run
nodes.json          what each node is doing
requests/           from `goodput drain`, `stop`, `update` and the like
reserve/            a little space, which is given up when the disk is full
logs/               each agent's log, and the workers' stdout and stderr
checkpoints/        unless --checkpoint-dir puts them elsewhere
code/               the user's Python source, one file for each version that has run
imports/            what the script imports, unless --imports-dir puts that elsewhere
set-up/             for a restart in place: what each rank's set-up got from its collectives
compiled/           the compilers' caches, for nodes that lack them
commands/           in a run directory that was not named: which command has which, of those beside it
inputs.json         there too: digests of the script and its files of settings
snapshots/          only what did not fit in memory
roles/<NAME>/<N>/   a run directory of its own for each replica of the roles after the first
weights/            where the trainer's published weights are
loggers/            which run of each experiment tracker is this one's
profiles/           traces of a few steps
prometheus/         the job's endpoints, for Prometheus to discover
report.md, .html    the post-mortem
"""

import contextlib
import functools
import secrets
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from goodput.errors import UsageError
from goodput.ledger.accounting.time import TimeAccounting
from goodput.ledger.events import Event
from goodput.ledger.log import LedgerReader, load_state
from goodput.ledger.run_state import RunState
from goodput.store.base import Store
from goodput.store.leader_disk import LeaderDisk
from goodput.store.location import Location, RemotePath, is_in_bucket, locate, store_at
from goodput.utils.console import warn
from goodput.utils.log import ignoring
from goodput.utils.sealing import derive, seal, unseal

# Several files, since a disk can run out of inodes as well as of blocks.
_RESERVE = [f"reserve/{number}" for number in range(4)]
_RESERVE_BYTES = 64 << 10


class _Identity(msgspec.Struct):
    id: str


class RunDir:
    """One run's directory. Its small files go through `store`. Whatever must be a real file is under `local`."""

    def __init__(self, path: Location, store: Store | None = None) -> None:
        self.path = path
        self.store = store or store_at(path)

    @property
    def local(self) -> Path:
        """The directory itself if it is mounted, and otherwise this process's copy, from which the `Outbox` sends."""
        return self.path if isinstance(self.path, Path) else Path(_scratch().name, self.path.key)

    @property
    def is_on_leaders_disk(self) -> bool:
        """Whether this node reaches it through the leader."""
        return isinstance(self.store, LeaderDisk)

    @property
    def ledger(self) -> Location:
        return self.path / "ledger"

    @property
    def checkpoints(self) -> Location:
        return self.path / "checkpoints"

    @property
    def roles(self) -> Location:
        return self.path / "roles"

    @property
    def logs(self) -> Path:
        return self.local / "logs"

    @property
    def snapshots(self) -> Path:
        return self.local / "snapshots"

    @property
    def imports(self) -> Path:
        return self.local / "imports"

    @property
    def compiled(self) -> Path:
        return self.local / "compiled"

    def set_up(self, rank: int) -> Path:
        return self.local / "set-up" / f"rank-{rank}.pt"

    def locate(self, text: str) -> Location:
        """Where this node finds what the leader calls `text`."""
        path = self.path
        found = locate(text)
        if self.is_on_leaders_disk and isinstance(path, RemotePath) and text.startswith(f"/{path.key}/"):
            return path / text.removeprefix(f"/{path.key}/")
        return found

    def replica(self, role: str, index: int) -> "RunDir":
        return RunDir(self.roles / role / str(index))

    def create(self) -> str:
        """Make the run unless it exists, and return its id. Any number of agents may race to."""
        with self.writing():
            if isinstance(self.path, RemotePath) and self.read_id() is None:
                self.store.require_conditional_writes()
            for folder in ("epochs", "ledger", "requests"):
                self.store.make_folder(folder)
            if isinstance(self.path, Path):  # nowhere else can one file be kept from those who read the others
                self._create_once("secret", secrets.token_hex().encode(), private=True)
            if not (self.is_on_leaders_disk and self.read_id()):
                self._create_once("run.json", msgspec.json.encode(_Identity(uuid.uuid4().hex)), private=False)
            run_id = self.read_id()
        if run_id is None:
            raise UsageError(f"{self.path / 'run.json'} is not goodput's; choose another --run-dir")
        return run_id

    def run_id(self) -> str | None:
        """Tells this run from an earlier one at the same path. None if no run can be read here."""
        with ignoring(OSError):
            return self.read_id()
        return None

    def read_id(self) -> str | None:
        """As `run_id`, but raises OSError if storage fails."""
        with ignoring(FileNotFoundError, NotADirectoryError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self.store.read("run.json"), type=_Identity).id
        return None

    def secret(self) -> bytes:
        try:
            return self.store.read("secret")
        except OSError as error:
            raise UsageError(f"cannot read {error.filename} ({error.strerror}); is this your run?") from error

    def job_key(self) -> bytes | None:
        """What its agents prove to each other that they know. None if the store can keep nothing private."""
        return derive(self.secret(), "job") if isinstance(self.path, Path) else None

    def seal(self, job_key: bytes, data: bytes) -> bytes:
        """For the owner's launches alone. In a bucket each has another key, so there it is for all who can read it."""
        return seal(self._owners_key(job_key), data)

    def unseal(self, job_key: bytes, sealed: bytes) -> bytes:
        """Raises ValueError unless it comes from `seal`."""
        return unseal(self._owners_key(job_key), sealed)

    def events(self, on_damage: Callable[[str], None] = warn) -> Iterator[Event]:
        """Every event of the run, oldest first. Damaged lines are reported and passed over."""
        return self.ledger_reader(on_damage).read()

    def ledger_reader(self, on_damage: Callable[[str], None] = warn) -> LedgerReader:
        return LedgerReader(self.store, lambda problem: on_damage(f"{self.path}/{problem}"))

    def read_state(self) -> RunState:
        with self.reading():
            return load_state(self.ledger_reader())

    def read_accounting(self) -> TimeAccounting:
        accounting = TimeAccounting()
        with self.reading():
            for event in self.events():
                accounting.apply(event)
        return accounting

    def reserve_space(self) -> None:
        """Set space aside, so that a leader can still be elected and the ledger closed when the disk is full."""
        with ignoring(OSError):
            self.store.make_folder("reserve")
            for key in self._reserve:
                self.store.write_at(key, 0, secrets.token_bytes(_RESERVE_BYTES), sync=False)  # zeros would compress

    def release_space(self) -> None:
        with ignoring(OSError):
            for key in self._reserve:
                self.store.delete(key)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot read {error.filename or self.path} ({error.strerror})") from error

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "" if is_in_bucket(self.path) else "; choose another --run-dir"  # a bucket's error has its own
            raise UsageError(f"cannot write to the run directory {self.path} ({error.strerror}){advice}") from error

    @property
    def _reserve(self) -> list[str]:
        return [] if isinstance(self.path, RemotePath) else _RESERVE

    def _owners_key(self, job_key: bytes) -> bytes:
        return derive(job_key if isinstance(self.path, Path) else b"", "owner")

    def _create_once(self, key: str, data: bytes, *, private: bool) -> None:
        try:
            self.store.create(key, data, private=private)
        except OSError:
            if key not in self.store.list(""):  # else a spare could not join a run whose disk is full
                raise


def remove_local_copies() -> None:
    """For a process that ends without its exit handlers."""
    if _scratch.cache_info().currsize:
        _scratch().cleanup()
        _scratch.cache_clear()


@functools.cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="goodput-run-", ignore_cleanup_errors=True)
