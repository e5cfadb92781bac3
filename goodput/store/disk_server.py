"""Serve the run directory to the nodes that the job has admitted, and that do not share it.

A newcomer is admitted if it has `GOODPUT_SECRET`. If that is not set, it is admitted only while the job forms, as under
torchrun. Either way it must be the same job. `served` in the run directory keeps this server's port for later launches.

Even an admitted node may never touch the run's secret, its requests, or the files that say which code to run.
"""

import errno
import itertools
import re
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from goodput.ledger.log_names import agent_log
from goodput.store.epochs import Epochs
from goodput.store.filesystem import FileStore
from goodput.store.job_identity import JobIdentity, mismatches
from goodput.store.leader_disk import (
    SCHEME,
    SECRET_VARIABLE,
    Application,
    Request,
    Ticket,
    key_from_environment,
)
from goodput.store.ranges import FileRange, serve
from goodput.store.run_dir import RunDir
from goodput.utils.files import make_folder, replacing, sync
from goodput.utils.log import ignoring, logger
from goodput.utils.sealing import derive, seal

_READING = ("read", "list", "keys", "age", "size")
_NEVER = {"secret", "requests", "imports", "compiled", "code"}
# A rank restores from the shards of others, and a spare rehearses with the sealed record of any rank.
_COMMON = re.compile(r"run\.json|(epochs|weights|set-up|loggers|roles/[^/]+/addresses)(/.*)?")
_OF_A_RANK = re.compile(r"(?:weights/rank-|set-up/rank-|roles/[^/]+/addresses/0-)(\d+)\.\w+")
_OF_A_REPLICA = re.compile(r"roles/([^/]+)/(?:(\d+)(?:/|$)|addresses/(\d+)-)")
_OUTPUT = re.compile(r"(logs|profiles|loggers)/.+")

SERVED = "served"
_LONGEST_APPLICATION = 4  # MiB
_WRITING = ("write", "create", "write_at")


class Part(NamedTuple):
    """What the leader has given a node to do."""

    node: str
    ranks: Collection[int] = ()
    replicas: Collection[tuple[str, int]] = ()


def is_allowed(verb: str, key: str, part: Part, checkpoints: str, *, is_others: bool) -> bool:
    """`checkpoints` is the key of that folder. `is_others` says that the file exists, and this node did not make it."""
    replica = _OF_A_REPLICA.match(key)
    if replica and (replica[1], int(replica[2] or replica[3])) in part.replicas:
        return key[replica.end() :].partition("/")[0] not in _NEVER
    if verb in _READING:
        is_checkpoint = key == checkpoints or key.startswith(f"{checkpoints}/")
        return is_checkpoint or _COMMON.fullmatch(key) is not None or (verb, key) == ("list", "ledger")
    if rank := _OF_A_RANK.fullmatch(key):
        return int(rank[1]) in part.ranks
    if key in (agent_log(part.node), f"{agent_log(part.node)}.1"):  # which an earlier launch may have begun
        return True
    return not is_others and (key.startswith(f"{checkpoints}/.writing-") or _OUTPUT.fullmatch(key) is not None)


class DiskServer:
    """Answers `LeaderDisk` from background threads, with each node's own part of the run and nothing else."""

    def __init__(
        self,
        root: Path,
        checkpoints: str,
        listener: socket.socket,
        host: str,
        own: Application,
        on_first_use: Callable[[], None],
    ) -> None:
        """`checkpoints` is the key of that folder, and `own` describes this node."""
        self._port = listener.getsockname()[1]
        self.url = f"{SCHEME}://{f'[{host}]' if ':' in host else host}:{self._port}{root}"
        self.is_used = False
        self.used_at = 0.0
        self._root = root
        self._store = FileStore(root)
        self._checkpoints = checkpoints
        self._secret = RunDir(root).secret()
        self._job_key = RunDir(root).job_key() or b""
        self._own = own
        self._on_first_use = on_first_use
        self._is_forming = True
        self._ranks: Mapping[str, Collection[int]] = {}
        self._hosts: dict[tuple[str, int], str] = {}
        """The node of each replica."""
        self._makers: dict[Path, str] = {}
        """The node that made each file."""
        self._most_makers = 1024
        self._lock = threading.Lock()
        serve(listener, self._token, Request, self._answer)

    def job_has_formed(self) -> None:
        self._is_forming = False

    def assign_ranks(self, ranks_of: Mapping[str, Collection[int]]) -> None:
        self._ranks = ranks_of

    def assign_replica(self, role: str, replica: int, node: str) -> None:
        self._hosts = self._hosts | {(role, replica): node}

    def _answer(self, node: str, request: Request, body: Iterator[bytes]) -> bytes | FileRange:
        if request.verb == "admit":
            return self._admit(node, body)
        result = self._do(node, request, body)
        return result if isinstance(result, bytes | FileRange) else msgspec.json.encode(result)

    def _token(self, node: str) -> bytes:
        """It follows from the run's secret, so that a ticket holds when this leader is started again."""
        return derive(self._secret, f"node {node}") if node else key_from_environment()

    def _admit(self, known_as: str, body: Iterator[bytes]) -> bytes:
        """A node that has been admitted applies again if its name turns out to be taken."""
        text = b"".join(itertools.islice(body, _LONGEST_APPLICATION))
        if next(body, None):
            raise OSError(errno.E2BIG, "the command line is too long")
        application = msgspec.json.decode(text, type=Application)
        node = application.node
        if not (known_as and re.fullmatch(rf"{re.escape(known_as)}-\d+", node)):
            self._require_welcome(application.job)
        if node in ("", self._own.node):
            node = f"{node}-2"
        self._note_use()
        logger.debug("%s is admitted", node)
        return seal(self._token(known_as), msgspec.json.encode(Ticket(node, self._token(node), self._job_key)))

    def _require_welcome(self, job: JobIdentity) -> None:
        has_secret = bool(key_from_environment())
        if not self._is_forming and (newest := Epochs(RunDir(self._root)).newest()) and newest.lease.state != "running":
            raise ConnectionResetError(errno.ECONNRESET, "the job has ended")
        if not (has_secret or self._is_forming):
            raise PermissionError(
                errno.EACCES, f"the job has formed, and a node that comes later needs {SECRET_VARIABLE}, set on all"
            )
        # It has found this server through its endpoint, however it spells that.
        if found := mismatches(self._own.job, msgspec.structs.replace(job, endpoint=self._own.job.endpoint)):
            # A stranger is not told what to say.
            what = "; ".join(found.values()) if has_secret else f"it has another {' and '.join(found)}"
            raise PermissionError(errno.EACCES, f"the live run is another job: {what}")

    def _note_use(self) -> None:
        self.used_at = time.monotonic()
        if not self.is_used:
            with self._lock:
                if not self.is_used:
                    self._store.write(SERVED, str(self._port).encode())
                    self.is_used = True
                    self._on_first_use()

    def _authorise(self, node: str, verb: str, path: Path) -> None:
        part = Part(node, self._ranks.get(node, ()), [each for each, host in self._hosts.items() if host == node])
        key = str(path.relative_to(self._root))
        is_others = self._makers.get(path) != node and verb in (*_WRITING, "delete") and path.exists()
        if not is_allowed(verb, key, part, self._checkpoints, is_others=is_others and verb != "create"):
            raise PermissionError(errno.EACCES, f"it is not {node}'s part of the run")
        if verb in _WRITING and not is_others:
            with self._lock:
                if len(self._makers) > self._most_makers:
                    self._makers = {each: maker for each, maker in self._makers.items() if each.parent.exists()}
                    self._most_makers = 2 * len(self._makers) + 1024
                self._makers[path] = node

    def _do(self, node: str, request: Request, body: Iterator[bytes]) -> object:
        store = self._store
        path = Path(request.path)
        if not node:
            raise PermissionError(errno.EACCES, "this node has not been admitted")
        if ".." in path.parts or "\0" in request.path or not path.is_relative_to(self._root):
            raise PermissionError(errno.EACCES, "it is outside the run directory")
        self._authorise(node, request.verb, path)
        self._note_use()
        key = str(path.relative_to(self._root))
        if request.verb in _WRITING:
            make_folder(path.parent)
        match request.verb:
            case "read":
                if path.parent.name == "epochs":  # a lease is renewed in place, and would fail its checksum
                    return store.read(key)
                return FileRange(path, request.offset, None if request.wanted < 0 else request.wanted)
            case "write":
                _receive(path, body, private=request.private)
                self._note_use()
            case "create":
                return store.create(key, b"".join(body), private=request.private)
            case "write_at":
                store.write_at(key, request.offset, b"".join(body), sync=True)
            case "delete":
                store.delete(key)
            case "list":
                return store.list(key)
            case "keys":
                return store.keys(key)
            case "age":
                return store.age(key)
            case "size":
                return store.size(key)
        return None


def earlier_port(root: Path) -> int:
    """The one that nodes of an earlier launch know this directory by, or 0."""
    with ignoring(OSError, ValueError):
        return int((root / SERVED).read_text())
    return 0


def _receive(path: Path, body: Iterator[bytes], *, private: bool) -> None:
    with replacing(path, 0o600 if private else 0o666) as draft:
        with draft.open("wb") as file:
            file.writelines(body)
        sync(draft)
    sync(path.parent)
