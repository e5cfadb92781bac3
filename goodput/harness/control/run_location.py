"""Find the job's run directory, and reach it through the leader if this node does not share it.

A command that names none gets one of those of its Slurm job or its `--rdzv-id`. With that id as NAME, the first run is
`goodput-runs/NAME`, and each later one `NAME-<digest of its command>`, with a number if that is taken too.
`NAME/commands/` has links, which agents can race to make:

    first                 the digest of the first run's command
    <digest>              the first run that this command took part in
    <folder>@<requeues>   the launch that has taken this run in this allocation
    step-<requeues>-<N>   the run of this `srun`
"""

import contextlib
import errno
import itertools
import os
import re
import time
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec
import xxhash

from goodput.checkpoint.storage.resume import check_starting_point
from goodput.config.job import Job
from goodput.errors import GoodputError, NameTakenError, UsageError
from goodput.harness.control.context import identity_of
from goodput.harness.control.election import CONNECT_TIMEOUT, hosts_endpoint
from goodput.harness.control.network import Interface
from goodput.harness.control.retries import NobodyAnswersError, is_outage
from goodput.harness.control.transport import Announcement, Transport
from goodput.ledger.run_state import RunState
from goodput.scheduler.slurm import environment as slurm_env
from goodput.store.disk_server import DiskServer, earlier_port
from goodput.store.epochs import Epochs
from goodput.store.job_identity import arguments_of, differences, timeless
from goodput.store.leader_disk import Application, LeaderDisk, key_from_environment, own_ticket, use_ticket
from goodput.store.location import is_in_bucket, locate
from goodput.store.run_dir import RunDir
from goodput.utils.console import say, warn
from goodput.utils.files import is_own
from goodput.utils.log import ignoring
from goodput.utils.redaction import redact
from goodput.utils.threads import run_in_daemon_thread

RUNS = Path("goodput-runs")
_INPUTS = "inputs.json"
_SETTINGS_FILES = (".yaml", ".yml", ".json", ".toml", ".gin", ".cfg", ".conf", ".ini", ".env")
_LARGEST_INPUT = 1 << 20
_MOST_INPUTS = 256
_OF_CREDENTIALS = (errno.ENOKEY, errno.EKEYEXPIRED)


class _Earlier:
    """A run that an earlier launch has made."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.run_dir = RunDir(path)

    @cached_property
    def state(self) -> RunState:
        return self.run_dir.read_state()

    @cached_property
    def is_live(self) -> bool:
        with self.run_dir.reading():
            return Epochs(self.run_dir).is_live()

    @property
    def is_finished(self) -> bool:
        return self.state.status == "succeeded"

    def arguments(self, script: str) -> list[str]:
        launch = self.state.lineage.launch
        return (launch and arguments_of(launch, script)) or []

    def edited(self, inputs: dict[str, str]) -> str | None:
        """A file that differs, and was written after the run had last been live. The job itself may write others."""
        with ignoring(OSError, msgspec.DecodeError):
            before = msgspec.json.decode(self.run_dir.store.read(_INPUTS), type=dict[str, str])
            epochs = Epochs(self.run_dir)
            ended = time.time() - (epochs.age(newest) if (newest := epochs.newest()) else 0.0)
            for name, digest in inputs.items():
                if before.get(name, digest) != digest and Path(name).stat().st_mtime > ended:
                    return name
        return None


class UnnamedRuns:
    """Only the same job resumes one, and only if it is unfinished. A requeue goes through them all again."""

    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._plain = (RUNS / re.sub(r"[^\w.-]|^\.", "_", name)[:200]).absolute()
        self._commands = self._plain / "commands"
        command = job.arguments, job.settings.init_from, job.settings.checkpoint_dir
        self._digest = xxhash.xxh3_64_hexdigest(ascii(command).encode())[:8]
        self._arguments = redact(job.arguments)
        self._requeues = slurm_env.requeues(os.environ)
        self._step = slurm_env.step_name(os.environ)
        self._launch = f"{self._step}-{self._digest}" if self._step else uuid.uuid4().hex

    def live(self) -> RunDir | None:
        """This command's run, if that has a leader."""
        return next((each.run_dir for each in self._earlier() if self._is_ours(each) and each.is_live), None)

    def choose(self) -> RunDir:
        inputs = _read_inputs(self._job.arguments)
        # The agents of one step are one job, even if each has its own arguments.
        step = self._step if self._job.endpoint is None else None
        if not (name := step and self._linked(step)):
            name, reason = self._decide(inputs)
            if step:
                name = self._link(step, name)
            if reason and not self._job.preferred_group_rank:
                say(f"{reason}, so this is a new run; to resume that one, give it as --run-dir")
        self._link(self._digest, name)
        run_dir = RunDir(self._plain.with_name(name))
        if not self._job.preferred_group_rank:
            with run_dir.writing():
                run_dir.store.make_folder("")
                run_dir.store.write(_INPUTS, msgspec.json.encode(inputs))
        return run_dir

    def _decide(self, inputs: dict[str, str]) -> tuple[str, str | None]:
        """The run's name and, if it is new although there are others, the reason."""
        earlier = self._earlier()
        if self._requeues and (found := self._from_before_the_requeue(earlier)):
            return found.name, None
        reason = f"{self._plain} is another command's run" if earlier else None
        newest = next(filter(self._is_ours, reversed(earlier)), None)
        if newest and (reason := self._why_not(newest, inputs)) is None:
            return newest.name, None
        return next(name for name in self._names() if self._take_new(name, earlier)), reason

    def _why_not(self, run: _Earlier, inputs: dict[str, str]) -> str | None:
        path = run.run_dir.path
        if run.is_finished:
            return f"{path} has finished"
        if run.is_live:  # an agent with an endpoint goes on to ask whether it is the same job
            return None if self._job.clustered and self._job.endpoint else f"{path} is in use"
        edited = run.edited(inputs)
        return edited and f"{edited} has changed since {path} last ran"

    def _from_before_the_requeue(self, earlier: list[_Earlier]) -> _Earlier | None:
        """The batch script runs again from its top. Each of its commands gets the run that it had, in their order."""
        script = self._job.arguments[0]
        wanted = list(map(timeless, self._arguments))
        alike = [each for each in earlier if list(map(timeless, each.arguments(script))) == wanted]
        of_another_time = [each for each in alike if each.arguments(script) != self._arguments]
        for run in [*filter(self._is_ours, earlier), *of_another_time]:
            if self._claim(run.name):
                return run
        for run in earlier:
            is_left = not run.is_finished and run.state.step and self._linked(self._claim_of(run.name)) is None
            if is_left and run.arguments(script)[:1] == [script] and not self._job.settings.fresh:
                raise UsageError(
                    f"this job was requeued, and {run.run_dir.path} is unfinished, but its command was another "
                    f"({differences(run.arguments(script), self._arguments) or 'in its checkpoints'}); "
                    "not starting from step 0. Give a --run-dir, so that it is clear which run is meant"
                )
        return None

    def _earlier(self) -> list[_Earlier]:
        """Oldest first."""
        pattern = re.compile(re.escape(self._plain.name) + r"(-[0-9a-f]{8}(-\d+)?)?")
        paths = self._plain.parent.glob("*/ledger")
        runs = [_Earlier(path.parent) for path in paths if pattern.fullmatch(path.parent.name)]
        return sorted((run for run in runs if run.state.began), key=lambda run: run.state.began)

    def _is_ours(self, run: _Earlier) -> bool:
        """Whether it is of this command."""
        is_plain = run.name == self._plain.name
        if self._linked(self._digest) == run.name:
            return True
        if (self._linked("first") if is_plain else run.name[len(self._plain.name) + 1 :][:8]) == self._digest:
            return True
        if not is_plain or self._linked("first") is not None:
            return False
        arguments = run.arguments(self._job.arguments[0])  # the run is older than the links
        return arguments == self._arguments or (bool(self._job.roles) and not arguments)

    def _names(self) -> Iterator[str]:
        yield self._plain.name
        yield (name := f"{self._plain.name}-{self._digest}")
        yield from (f"{name}-{number}" for number in itertools.count(2))

    def _take_new(self, name: str, earlier: list[_Earlier]) -> bool:
        if any(each.name == name for each in earlier):
            return False
        if name == self._plain.name and self._link("first", self._digest) != self._digest:
            return False
        # Agents that share a machine may all take themselves for the first, and then must agree.
        return self._claim(name) or (self._job.clustered and self._job.endpoint is not None)

    def _claim(self, name: str) -> bool:
        return self._link(self._claim_of(name), self._launch) == self._launch

    def _claim_of(self, name: str) -> str:
        return f"{name}@{self._requeues}"

    def _linked(self, key: str) -> str | None:
        with RunDir(self._plain).reading(), contextlib.suppress(FileNotFoundError):
            return (self._commands / key).readlink().name
        return None

    def _link(self, key: str, value: str) -> str:
        """The value that `key` has, which is this one unless another agent came first."""
        with RunDir(self._plain).writing():
            self._commands.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (self._commands / key).symlink_to(value)
            return (self._commands / key).readlink().name


def _read_inputs(arguments: list[str]) -> dict[str, str]:
    """Digests of the script, and of the files of settings that it is given or that are in the working directory."""
    named = [word.rpartition("=")[2] for word in arguments]
    found = {}
    with ignoring(OSError):
        names = [name for name in (*named, *sorted(os.listdir())) if name.endswith(_SETTINGS_FILES)]  # noqa: PTH208
        for name in [*(name for name in named if name.endswith(".py")), *names][:_MOST_INPUTS]:
            with ignoring(OSError, ValueError):
                if name.isprintable() and Path(name).is_file() and Path(name).stat().st_size <= _LARGEST_INPUT:
                    found[name] = xxhash.xxh3_64_hexdigest(Path(name).read_bytes())
    return found


def locate_run(job: Job, node: str, transport: Transport) -> RunDir:
    """The run directory: as given, as the first leader says, as this job had it before, or else a new one."""
    if job.settings.run_dir:
        return RunDir(job.settings.run_dir)
    unnamed = UnnamedRuns(job, job.run_name) if job.run_name else None
    deadline = time.monotonic() + job.join_timeout
    has_looked = False
    while job.clustered and job.endpoint:
        if announced := _announcement(transport, job.endpoint):
            if unnamed and announced.name != job.run_name:
                break
            if theirs := _reach(job, node, announced):  # else it is the command before this one
                return theirs
        if hosts_endpoint(job, transport):
            break
        if unnamed and not has_looked and (live := unnamed.live()):  # the node at the endpoint may be lost
            return live
        has_looked = True
        if time.monotonic() > deadline:
            raise GoodputError(f"no agent answered at {job.endpoint[0]}:{job.endpoint[1]} in {job.join_timeout:.0f} s")
        time.sleep(0.5)
    if unnamed:
        return unnamed.choose()
    return RunDir((RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}").absolute())


def create_run(job: Job, run_dir: RunDir) -> str:
    """Check the starting point, make the run unless it exists, and return its id.

    A node of a cluster waits for a bucket that is down, as it would for the other nodes: they may be training.
    """
    deadline = time.monotonic() + job.join_timeout
    has_warned = False
    while True:
        try:
            if not run_dir.is_on_leaders_disk:
                check_starting_point(job.settings.resume_from or job.settings.init_from, run_dir)
            return run_dir.create()
        except GoodputError as error:
            cause = error.__cause__
            is_down = isinstance(cause, OSError) and is_outage(cause) and cause.errno not in _OF_CREDENTIALS
            if not (is_down and job.clustered and is_in_bucket(run_dir.path)):
                raise
            if time.monotonic() > deadline:
                raise NobodyAnswersError(f"{error}; waited for {job.join_timeout:.0f} s") from error
            if not has_warned:
                warn(f"{error}; trying again for up to {job.join_timeout:.0f} s")
            has_warned = True
        time.sleep(1.0)


def run_to_join(job: Job, node: str, own: RunDir, announced: Announcement) -> RunDir | None:
    """The leader has another run than this node. None if that is a mistake of the user's."""
    given = job.settings.run_dir
    if not announced.url or not (announced.run_dir == str(given) if given else announced.name == job.run_name):
        return None
    return _reach(job, node, announced) or own


def admitted_name(job: Job, node: str, run_dir: RunDir) -> str:
    """On the leader's disk, a node has the name on its ticket. That of the leader itself is not to be had."""
    if run_dir.is_on_leaders_disk and (ticket := own_ticket()) and not ticket.node.startswith(node):
        with run_dir.reading():
            _apply(job, node, run_dir)
    name = ticket.node if run_dir.is_on_leaders_disk and (ticket := own_ticket()) else node
    if job.settings.node_name not in (None, name):
        raise NameTakenError(f"an agent named {node} is already in this run; give each its own --node-name")
    return name


def serve_run(job: Job, node: str, run_dir: RunDir, interface: Interface, transport: Transport) -> DiskServer | None:
    """The first leader of several nodes offers its disk, unless the user has named a folder that all of them share."""
    if not (isinstance(path := run_dir.path, Path) and job.config.max_nodes > 1 and job.endpoint):
        return None
    port = earlier_port(path)
    is_shared = job.settings.run_dir and not (port or key_from_environment() or job.has_guests)
    if is_shared or not hosts_endpoint(job, transport):
        return None

    def tell() -> None:
        lost = "the ledger is" if job.settings.checkpoint_dir else "the ledger and the checkpoints are"
        warn(
            f"the nodes share no storage, so this node holds the run: the job stops if it fails, and {lost} lost "
            "with its disk; a --run-dir in a bucket or on a shared file system survives that"
        )

    checkpoints = str(job.settings.checkpoint_dir or run_dir.checkpoints).removeprefix(f"{path}/")
    own = Application(node, identity_of(job, node))
    for each in (port, 0):
        with ignoring(OSError):
            return DiskServer(path, checkpoints, interface.listen(each), interface.advertised, own, tell)
    return None


def _announcement(transport: Transport, address: tuple[str, int]) -> Announcement | None:
    with ignoring(OSError):
        return run_in_daemon_thread(lambda: transport.connect(address)).result(CONNECT_TIMEOUT).announcement
    return None


def _reach(job: Job, node: str, announced: Announcement) -> RunDir | None:
    """The leader's run, or None if it has ended."""
    shared = RunDir(path := Path(announced.run_dir))
    with ignoring(OSError):  # anyone can write to a c10d store, so a path counts only if it is a run of this user's
        if is_own(path / "secret") and shared.read_id() == announced.run:
            newest = Epochs(shared).newest()
            is_running = newest is None or newest.number < announced.epoch or newest.lease.state == "running"
            return shared if is_running else None
    with ignoring(ValueError):
        if announced.url and (served := RunDir(locate(announced.url))).is_on_leaders_disk:
            use_ticket(None)
            try:
                _apply(job, node, served)
            except ConnectionError:  # a leader that is exiting
                return None
            except OSError as error:
                raise UsageError(f"the leader of {announced.run_dir} refuses this node: {error.strerror}") from error
            return served
    raise UsageError(
        f"the leader runs in {announced.run_dir}, where this node sees no run of this user's; "
        "give all nodes one --run-dir on a shared file system or in a bucket"
    )


def _apply(job: Job, node: str, served: RunDir) -> None:
    assert isinstance(served.store, LeaderDisk)
    use_ticket(served.store.apply(Application(node, identity_of(job, node))))
