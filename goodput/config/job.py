"""What `goodput run` was asked to do, as torchrun would read it and as we do."""

import argparse
import contextlib
import copy
import importlib.metadata
import os
import re
import shutil
import signal
import sys
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import LogsSpecs
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

from goodput.checkpoint.snapshot.buffers import SLOTS, SLOTS_WITH_PEERS
from goodput.config import settings as our
from goodput.config.flags import torchruns_parser
from goodput.config.program import GuestNode, Program
from goodput.config.roles import PlacedReplica
from goodput.errors import UsageError
from goodput.monitors.generation import Probe
from goodput.scheduler.slurm import environment as slurm_env
from goodput.store.run_dir import RunDir
from goodput.utils.connections import is_loopback
from goodput.utils.console import valid_text
from goodput.utils.values import RawValue, int_in_range, local_path

# All their nodes are there already. One that is wrongly taken for lost could not be made up for by a restart.
_PATIENCE_WITH_GUESTS = {"join_timeout": 120, "keep_alive_max_attempt": 60}


class RolePlacement(NamedTuple):
    """All the roles of a job that has several."""

    placement: list[list[PlacedReplica]]
    """The replicas of each node."""
    gpus: int
    """On each node."""
    uses_urls: dict[str, list[str]]
    """For each role, those that it names in a `${ROLE.url}`."""


class RoleSpec(NamedTuple):
    """The role that a `Job` plays."""

    role: str
    roles: list[str]
    replica: int | None = None
    """None for the first role."""
    health: str | None = None
    health_timeout: float = 0.0
    on_ready: Sequence[str] = ()
    restarts_trainer: bool = False
    """It is a server whose restart loses the weights that the trainer has sent it, with nothing to send them again."""
    probe: Probe | None = None
    uses_urls: Sequence[str] = ()
    """The roles that it names in a `${ROLE.url}`."""


@dataclass(frozen=True)
class Job:
    """Everything that one `goodput run` command asks for."""

    settings: our.Settings
    config: LaunchConfig
    """torchrun's reading of its own flags."""
    args: argparse.Namespace
    command: list[str]
    """What torchrun would run, with `${local_rank}` still in it."""
    program: Program | None
    """The same, if it is a Python program that this interpreter runs."""
    endpoint: tuple[str, int] | None
    clustered: bool
    """Whether other agents may take part."""
    run_name: str | None
    """A name for the run that all its agents know without asking each other."""
    preferred_group_rank: int | None
    stop_signals: list[signal.Signals]
    arguments: list[str]
    """The script and its arguments, which tell one command from another."""
    roles: RolePlacement | None = None
    role: RoleSpec | None = None
    environment: dict[str, str] = field(default_factory=dict)
    """What its workers get beyond the agent's own."""
    is_command: bool = False
    """The script is an installed command, whose training goodput may fail to see."""
    has_guests: bool = False
    """Plain `python` or torchrun has started its workers. They are saved, and never signalled, ended or restarted."""

    @property
    def replica(self) -> int | None:
        return self.role.replica if self.role else None

    def whole_run(self, own: RunDir) -> RunDir:
        """For a replica, the run of the job that it is part of."""
        return own if self.replica is None else RunDir(own.path.parent.parent.parent)

    def option(self, default: float, *names: str) -> float:
        """A number from `--rdzv-conf`."""
        given = next((self.config.rdzv_configs[n] for n in names if n in self.config.rdzv_configs), default)
        try:
            return float(given)
        except ValueError:
            raise UsageError(f"--rdzv-conf {names[0]} is {given!r}: expected a number") from None

    @property
    def is_on_one_machine(self) -> bool:
        return not self.clustered or (self.endpoint is not None and is_loopback(self.endpoint[0]))

    @property
    def metrics_host(self) -> str:
        is_alone = self.is_on_one_machine or (self.config.max_nodes == 1 and self.settings.metrics_port is None)
        return self.settings.metrics_host or ("127.0.0.1" if is_alone else "0.0.0.0")

    @property
    def slots(self) -> int:
        """For each rank's own snapshots."""
        return SLOTS_WITH_PEERS if self.clustered else SLOTS

    @property
    def restarts_in_place(self) -> bool:
        """Not with roles or actors, to which a rehearsal could send weights."""
        is_one_program = self.program is not None and not (self.roles or self.role or self.settings.ray)
        return self.settings.restart == "in-place" and is_one_program

    @property
    def runs_on_checkpoint(self) -> bool:
        return self.settings.on_checkpoint is not None and self.replica is None

    def leaves_on(self, number: int | None) -> bool:
        """Whether this signal takes away only the node that gets it."""
        return number == signal.SIGTERM and self.settings.on_sigterm == "leave" and self.clustered

    @property
    def beat(self) -> float:
        """Seconds between an agent's heartbeats."""
        return self.option(0.5, "keep_alive_interval")

    @property
    def max_missed_heartbeats(self) -> int:
        return int(self.option(5, "keep_alive_max_attempt"))

    @property
    def heartbeat_timeout(self) -> float:
        """Seconds of silence after which a node is lost."""
        return self.beat * self.max_missed_heartbeats

    @property
    def join_timeout(self) -> float:
        return self.option(900, "join_timeout", "timeout")

    @property
    def rejoin_timeout(self) -> float:
        """How long a job that is short of a node waits. Slurm adds none to an allocation: only a lost one can come."""
        return self.option(60 if self.endpoint is None else 600, "join_timeout", "timeout")

    @property
    def shutdown_timeout(self) -> float:
        return float(self.args.shutdown_timeout or getattr(self.config, "shutdown_timeout", None) or 30)

    def logs_specs(self, folder: str | Path) -> LogsSpecs:
        """torchrun's redirects and tee, with their files under `folder`."""
        args = copy.copy(self.args)
        args.log_dir = str(folder)
        with as_usage_error():
            specs = torchrun.config_from_args(args)[0].logs_specs
        assert specs is not None
        return specs


def build_job_config(args: argparse.Namespace, settings: our.Settings, typed: set[str]) -> Job:
    """`typed` names the flags of torchrun's that were given."""
    typed = typed | {name for name in vars(args) if f"PET_{name.upper()}" in os.environ}
    step = slurm_env.current_step(os.environ)
    aimed = bool(typed & {"rdzv_endpoint", "master_addr", "master_port"})
    by_slurm = step is not None and step.nodes > 1 and not aimed and not args.standalone
    if step and by_slurm and "nnodes" not in typed:
        args.nnodes = str(step.nodes)
    with as_usage_error("--nnodes takes N or MIN:MAX: "):
        _, max_nodes = torchrun.parse_min_max_nnodes(args.nnodes)
    run_name = None if args.standalone or args.rdzv_id == "none" else args.rdzv_id

    # The defaults that torchrun's `run` fills in before it reads its flags.
    bare = args.rdzv_backend == "static" and not args.rdzv_endpoint and args.master_port is None
    if args.standalone or (bare and max_nodes == 1 and not by_slurm):
        args.rdzv_backend, args.rdzv_endpoint, args.rdzv_id = "c10d", "localhost:0", str(uuid.uuid4())
    args.master_port = args.master_port or 29500
    if args.rdzv_backend not in ("static", "c10d"):
        raise UsageError(f"--rdzv-backend {args.rdzv_backend} is not supported; use c10d, with any node as endpoint")

    is_command = _find_command(args)
    if settings.standby and args.no_python:
        raise UsageError("--standby needs a Python script, whose set-up goodput can watch; drop it or --no-python")
    if settings.ray:
        _check_ray_job(args)
        args.nproc_per_node = "1"
    trial = copy.copy(args)
    trial.log_dir = os.devnull  # or torchrun would make a temporary folder
    with as_usage_error():
        config, entrypoint, words = torchrun.config_from_args(trial)
        endpoint = None if by_slurm else parse_rendezvous_endpoint(config.rdzv_endpoint, 29400)
    if not re.search(r"(^|,)\s*timeout\s*=", args.rdzv_conf):  # torch fills one in, which would hide our defaults
        config.rdzv_configs.pop("timeout", None)
    if config.nproc_per_node < 1:
        raise UsageError(f"--nproc-per-node is {args.nproc_per_node}: this node would have no workers")
    if settings.node_multiple > max_nodes or max_nodes - max_nodes % settings.node_multiple < config.min_nodes:
        raise UsageError(f"--nnodes {args.nnodes} allows no multiple of --node-multiple {settings.node_multiple}")
    if max_nodes > 1 and endpoint and not endpoint[1]:
        raise UsageError("--nnodes above 1 needs an endpoint that the others can find: drop --standalone or port 0")
    static = args.rdzv_backend == "static" and not by_slurm
    command = [entrypoint, *words] if isinstance(entrypoint, str) else [sys.executable, "-u", *words]
    _check_exists(args)
    if args.log_dir:
        RawValue(args.log_dir, "--log-dir").parsed(local_path)
    return Job(
        settings=settings,
        config=config,
        args=args,
        command=command,
        program=_program(args, command, is_command=is_command),
        is_command=is_command,
        endpoint=endpoint,
        clustered=by_slurm or max_nodes > 1 or args.node_rank > 0 or (not static and bool(endpoint and endpoint[1])),
        run_name=slurm_env.run_name(os.environ) or run_name,
        preferred_group_rank=args.node_rank
        if static
        else step.node
        if step and by_slurm
        else _asked_group_rank(config),
        stop_signals=_signals(args.signals_to_handle),
        arguments=[valid_text(word) for word in (args.training_script, *args.training_script_args)],
    )


def job_of_guests(settings: our.Settings, node: GuestNode) -> Job:
    """That of a script which has attached without the launcher."""
    words = ["--standalone", "--nproc-per-node", str(node.workers), "--no-python", sys.executable]
    job = build_job_config(torchruns_parser().parse_args(words), settings, set())
    job.args.rdzv_id = node.launch
    config = replace(job.config, min_nodes=node.nodes, max_nodes=node.nodes, rdzv_backend="static")
    config.rdzv_configs |= _PATIENCE_WITH_GUESTS
    return replace(
        job,
        settings=replace(settings, metrics_host=settings.metrics_host or "127.0.0.1", check="never"),
        config=config,
        endpoint=node.endpoint,
        clustered=node.nodes > 1,
        preferred_group_rank=node.group_rank,
        stop_signals=[],
        arguments=node.arguments,
        has_guests=True,
    )


def _check_ray_job(args: argparse.Namespace) -> None:
    if args.no_python or args.role != "default":
        raise UsageError("--ray runs one Python script or module as the driver; drop --no-python, --role and roles")
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError("--ray needs Ray, which is not installed; install goodput with its extra `ray`") from None
    if not re.match(r"2\.\d+\.", version):
        raise UsageError(f"--ray does not know Ray {version}; install goodput with its extra `ray`")


def _asked_group_rank(config: LaunchConfig) -> int | None:
    seat = config.rdzv_configs.get("seat")
    return None if seat is None else RawValue(str(seat), "--rdzv-conf seat").parsed(int_in_range(0))


def _find_command(args: argparse.Namespace) -> bool:
    """If the script is an installed command, point `args` at its file."""
    script = args.training_script
    if args.no_python or args.module or args.run_path or script.endswith(".py"):
        return False
    if (found := shutil.which(script)) is None or (found != script and Path(script).exists()):
        return False
    args.training_script = found
    with Path(found).open("rb") as file:
        is_python = b"python" in file.readline(512) + file.readline(512)  # pip may wrap it in two lines of sh
    args.no_python = found != script and not is_python
    return found != script or (is_python and Path(found).parent.name == "bin")


def _program(args: argparse.Namespace, command: list[str], *, is_command: bool) -> Program | None:
    if (args.no_python and not args.run_path) or command[0] != sys.executable:
        return None
    is_module = args.module and not args.run_path
    return Program(
        args.training_script, is_module, [os.fsencode(word) for word in args.training_script_args], is_command
    )


def _check_exists(args: argparse.Namespace) -> None:
    script = args.training_script
    if args.no_python and not args.run_path:
        if shutil.which(script) is None:
            raise UsageError(f"cannot run {script}: it is not an executable file, here or on PATH")
    elif (args.run_path or not args.module) and not Path(script).exists():
        raise UsageError(f"cannot run {script}: there is no such file or command")


def _signals(names: str) -> list[signal.Signals]:
    try:
        listed = [signal.Signals[name.strip().upper()] for name in names.split(",") if name.strip()]
    except KeyError as error:
        raise UsageError(f"--signals-to-handle names {error}, which is no signal") from None
    return list({*listed, signal.SIGUSR1} - {signal.SIGKILL, signal.SIGSTOP})


@contextlib.contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, RuntimeError, OSError) as error:
        raise UsageError(f"{prefix}{error}") from error
