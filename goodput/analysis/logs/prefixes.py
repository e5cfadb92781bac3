"""Who wrote a line of a log, by its prefixes, and what torchrun and srun say of which rank ran where and died."""

import re
import signal
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import replace

from goodput.analysis.logs.deaths import Death, described_code, exit_finding
from goodput.analysis.logs.nodes import stated_address
from goodput.analysis.logs.printed_data import is_data
from goodput.monitors.signatures import excerpt

_HOST = r"[A-Za-z0-9][\w.-]{0,252}"
_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?"
_RANK = re.compile(r"\[rank(\d{1,7})\]: ?")
# They nest in any order, as launchers do.
_PREFIX = re.compile(
    rf"(?:{_TIME}|\[{_TIME}\]):?[ \t](?:std(?:out|err) [FP] )?"
    r"| *(?P<task>\d{1,7}): "  # srun --label
    r"|\[\d+,(?P<mpi>\d{1,7})\]<std(?:out|err)>:"  # mpirun --tag-output
    r"|(?:\w{3} \w{3} [ \d]\d [\d:]{8} \d{4})?\[(?P<horovod>\d{1,7})\]<std(?:out|err)>:"
    r"|\((?:[\w.<>\[\]() =,:-]{0,120}?)pid=(?P<actor>\d{1,10})(?:, ip=(?P<ip>[\w.:]{1,45}))?\) "  # Ray, vLLM
    r"|\(raylet(?:, ip=(?P<raylet>[\w.:]{1,45}))?\) "
    rf"|\[pod/(?P<pod>{_HOST})/[\w.-]+\] "  # kubectl logs --prefix
    r"|(?:[\w.-]{1,80}/\d+ )?\[(?!rank\d)[A-Za-z_]{1,40}(?P<local>\d{1,4})\]:"  # torchrun --tee, under torchx or not
)
_LABEL = re.compile(rf"({_HOST}): ")
# pdsh's `host: ` looks like any program's name, until it is seen before a line that starts with one of these.
_WHOLE_LINE = re.compile(r' *(?:Traceback \(|File "|\[rank\d+\]:|\[\d{4}-\d\d-\d\d [\d:,]+\] \[|\S+:\d+:\d+ \[)')
_NOT_A_HOST = re.compile(r"(?i:error|warn|warning|info|debug|critical|std\w+|wandb|traceback|.*(?:error|exception))")
_ADDRESS = re.compile(r"\d+(?:\.\d+){3}")
_MAX_HOSTS = 1 << 16
_LOG_DIR = re.compile(r"(.*)/attempt_\d+/(\d{1,4})/[^/]+")
_ATTEMPT_DIR = re.compile(r"(.*)/attempt[_-](\d{1,9})/.+")
_RANK_FILE = re.compile(r"(?<!local[_-])(?<!node[_-])(?<![a-z])rank[_-]?(\d{1,7})(?!\d)", re.IGNORECASE)

MARKERS = (
    *("exitcode", "local_rank: ", "host ", "host:", "closing signal", "srun: error", "====="),
    *("world size", "world_size", "Process rank: ", "Init COMPLETE", "MEMBER: "),
)

_WORLD_SIZE = re.compile(r"(?<![\w-])(?:(?i:world[ _]size)['\"]?[ :=.]+|nranks |MEMBER: \d+/)(\d{1,6})\b")
_OWN_RANK = re.compile(r"Process rank: (\d{1,6})\b")  # transformers' examples

_SUMMARY_HOST = re.compile(r"\s*host *: ([\w.-]{1,253})")
_SUMMARY_RANK = re.compile(r"\s*rank *: (\d{1,7}) \(local_rank: (\d{1,4})\)")
_EXIT = re.compile(r"\s*exitcode *: (-?\d{1,3}) \(pid: (\d{1,10})\)")
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4}) \(pid: (\d{1,10})\)")
_CLOSING = re.compile(r"Sending process (\d{1,10}) closing signal")
_TASKS = re.compile(r"srun: error: ([\w.-]{1,253}): tasks? (\d[\d,-]{0,200}): ([^(]*)")
_RANGE = re.compile(r"(\d{1,7})(?:-(\d{1,7}))?")
_TASKS_PER_NODE = 1024
_TASK_EXIT = re.compile(r"Exited with exit code (\d{1,3})")


class Writer(NamedTuple):
    """The process that wrote a line, as far as its prefixes say."""

    scope: str
    """The file; for torchrun's files of one worker each, the folder that holds its node's."""
    task: int | None = None
    """The label of srun or mpirun: a rank, or a node if each task is a torchrun."""
    actor: int | None = None
    """The pid in Ray's prefix."""
    host: str | None = None
    local: int | None = None
    """The rank within the node."""
    rank: int | None = None

    @property
    def launcher(self) -> "Writer":
        """What this writer shares with the other workers of its node, and with their torchrun."""
        return Writer(self.scope, self.task, self.actor, self.host)

    @property
    def is_one_process(self) -> bool:
        """False if any number of processes may have written under this prefix."""
        return (self.task, self.actor, self.local, self.rank) != (None, None, None, None)


class Line(NamedTuple):
    """A line of a log, split into its writer and what that wrote."""

    writer: Writer
    text: str
    ranked: bool = False
    """It has torch's own `[rankN]:`, which Python's side of torch puts only on an uncaught exception."""


class Prefixes:
    """Splits the lines of one file, and learns the host names that it has as prefixes."""

    def __init__(self, path: PurePath) -> None:
        self._file = _file_writer(path)
        self._hosts: set[str] = set()

    def split(self, line: str) -> Line:
        found: dict[str, str] = {}
        at = int(line.startswith("\r"))
        while True:
            if match := _PREFIX.match(line, at):
                found |= {name: value for name, value in match.groupdict().items() if value}
            elif (match := _LABEL.match(line, at)) and self._is_host(match[1], line, match.end()):
                found["host"] = match[1]
            else:
                break
            at = match.end()
        rank = self._file.rank
        # Not anchored: a progress bar or a logger's own prefix may come first.
        if ranked := _RANK.search(line, at):
            at = ranked.end()
            rank = int(ranked[1])
        writer = Writer(
            self._file.scope,
            task=_int(found.get("task") or found.get("mpi") or found.get("horovod")),
            actor=_int(found.get("actor")),
            host=found.get("ip") or found.get("raylet") or found.get("host") or found.get("pod"),
            local=_int(found["local"]) if "local" in found else self._file.local,
            rank=rank,
        )
        return Line(writer, line[at:], bool(ranked))

    def _is_host(self, label: str, line: str, end: int) -> bool:
        plausible = (label.islower() or not label.isalpha()) and not _NOT_A_HOST.fullmatch(label)
        shown = plausible and _WHOLE_LINE.match(line, end) and not is_data(f"{label}:")
        if shown and len(self._hosts) < _MAX_HOSTS:
            self._hosts.add(label)
        return label in self._hosts or bool(_ADDRESS.fullmatch(label))


def attempt_folder(path: PurePath) -> tuple[str, int] | None:
    """For a file in a folder of one attempt: the folder that holds all the attempts, and the attempt's number."""
    match = _ATTEMPT_DIR.fullmatch(f"/{path}")
    return (match[1], int(match[2])) if match else None


def _file_writer(path: PurePath) -> Writer:
    """What a file's name says about every line in it."""
    if match := _LOG_DIR.fullmatch(f"/{path}"):
        return Writer(match[1], local=int(match[2]))
    match = _RANK_FILE.search(path.name)
    return Writer(str(path), rank=int(match[1]) if match else None)


def _int(digits: str | None) -> int | None:
    return int(digits) if digits else None


class Launchers:
    """Collects the launchers' lines of a log. Ask it for ranks once it has seen them all."""

    def __init__(self) -> None:
        self.hosts: dict[int, str] = {}
        self.pids: dict[int | None, int] = {}
        """Ranks by process id."""
        self.ranks: set[int] = set()
        self.addresses: dict[str, str] = {}
        """Nodes by address."""
        self._stated_size = 0
        self._ranks_of: dict[Writer, set[int]] = {}
        self._first_rank: dict[Writer, int] = {}
        self._nodes: set[Writer] = set()
        self._tasks_are_nodes = False
        self._closed: set[tuple[Writer, int]] = set()
        self._host: dict[Writer, str] = {}
        self._task_hosts: dict[int, str] = {}
        self._listing: dict[Writer, int] = {}

    def saw(self, writer: Writer) -> Writer:
        """Note a writer. Within torchrun's list of failures, give the rank that is being listed."""
        if writer in self._listing:
            return writer._replace(rank=self._listing[writer])
        if writer.local is not None:
            self._nodes.add(writer.launcher)
            self._tasks_are_nodes = True
        if writer.rank is not None:
            self.ranks.add(writer.rank)
            self._ranks_of.setdefault(writer._replace(rank=None), set()).add(writer.rank)
            self._tasks_are_nodes |= writer.task not in (None, writer.rank)
            if writer.local is not None:
                self._first_rank[writer.launcher] = writer.rank - writer.local
        return writer

    def read(self, writer: Writer, text: str) -> tuple[Writer, Death] | None:
        """Take in a line. If it reports a death, give who died and how."""
        if text.lstrip().startswith("====="):
            self._listing.pop(writer, None)
        elif match := _SUMMARY_HOST.match(text):
            self._host[writer] = match[1]
        elif match := _SUMMARY_RANK.match(text):
            self._listing[writer] = rank = int(match[1])
            self.saw(writer._replace(local=int(match[2]), rank=rank))
            if writer in self._host:
                self.hosts[rank] = self._host[writer]
        elif (match := _EXIT.match(text)) and writer in self._listing:
            code = int(match[1])
            pid = int(match[2])
            self.pids[pid] = self._listing[writer]
            ended = code == -signal.SIGTERM or (writer.launcher, pid) in self._closed
            return self.saw(writer), _death(code, text, ended)
        elif match := _FAILED.search(text):
            ended = (writer.launcher, int(match[3])) in self._closed
            return self.saw(writer._replace(local=int(match[2]))), _death(int(match[1]), text[match.start() :], ended)
        elif match := _CLOSING.search(text):
            self._closed.add((writer.launcher, int(match[1])))
        elif match := _TASKS.search(text):
            return self._read_tasks(writer, match[1], match[2], match[3], text)
        elif match := _WORLD_SIZE.search(text):
            self._stated_size = max(self._stated_size, int(match[1]))
        elif match := _OWN_RANK.search(text):
            self._stated_size = max(self._stated_size, int(match[1]) + 1)
        elif address := stated_address(text):
            self.addresses[address[0]] = address[1]
        return None

    def world(self) -> set[int]:
        """The ranks that the job is known to have had, whether or not they wrote anything."""
        return set(range(max(self._stated_size, max(self.ranks, default=-1) + 1)))

    def rank(self, writer: Writer) -> int | None:
        """The global rank behind a line, where the logs settle it."""
        if writer.rank is not None:
            return writer.rank
        if writer.local is not None:
            first = self._first_rank.get(writer.launcher, 0 if len(self._nodes) == 1 else None)
            return None if first is None else first + writer.local
        if writer.actor is not None:
            ranks = self._ranks_of.get(writer, set())
            return min(ranks) if len(ranks) == 1 else None
        return None if self._tasks_are_nodes else writer.task

    def host(self, writer: Writer, rank: int | None) -> str | None:
        if rank is not None and rank in self.hosts:
            return self.hosts[rank]
        return writer.host or (None if writer.task is None else self._task_hosts.get(writer.task))

    def _read_tasks(self, writer: Writer, host: str, tasks: str, how: str, text: str) -> tuple[Writer, Death]:
        for first, last in _RANGE.findall(tasks):
            for task in range(int(first), int(last or first) + 1)[:_TASKS_PER_NODE]:
                self._task_hosts[task] = host
        exited = _TASK_EXIT.match(how)
        code = int(exited[1]) if exited else described_code(how.strip())
        alone = tasks.isdigit()
        # Tasks that are killed together were killed by srun.
        ended = code == -signal.SIGTERM or (code == -signal.SIGKILL and not alone)
        return Writer(writer.scope, task=int(tasks) if alone else None), _death(code, text, ended)._replace(node=host)


def _death(code: int | None, text: str, by_launcher: bool) -> Death:
    finding = exit_finding(code, excerpt(text))
    return Death(replace(finding, causality="symptom") if by_launcher else finding)
