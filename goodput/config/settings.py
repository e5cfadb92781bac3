"""goodput's own settings. Each is a flag, a `GOODPUT_*` variable and a key of the `--config` file.

Values from all three are text and go through the same parser, so YAML's own ideas of type (`no` is false,
`010` is eight) never apply.
"""

import dataclasses
import math
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from goodput.config.yaml_file import keyed, read_mapping, text_of
from goodput.errors import UsageError
from goodput.store.location import Location, absolute_location
from goodput.utils.log import LEVELS
from goodput.utils.values import (
    RawValue,
    int_in_range,
    local_path,
    parse_amount,
    parse_duration,
    parse_size,
    positive_duration,
    switch,
)


def _interval(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    try:
        return int_in_range(1)(text)
    except ValueError:
        raise ValueError("expected auto, or a number of steps") from None


def _cadence(text: str) -> tuple[float, int | None]:
    """The seconds and the steps between checkpoints."""
    parts = [part.strip().lower() for part in text.split(",")]
    counts = [part.removesuffix("s").removesuffix("step").strip() for part in parts if part.endswith(("step", "steps"))]
    durations = [part for part in parts if not part.endswith(("step", "steps"))]
    try:
        (seconds,) = list(map(parse_duration, durations)) or [math.inf]
        (steps,) = list(map(int_in_range(1), counts)) or [0]
    except ValueError:
        raise ValueError(
            "expected a duration such as 90s or 10m, steps such as 500steps, or both: 500steps,1h"
        ) from None
    return seconds, steps or None


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected {', '.join(choices[:-1])} or {choices[-1]}")
        return text.lower()

    return parse


def _url(text: str) -> str | None:
    if text.lower() == "none":
        return None
    if not re.fullmatch(r"https?://[^\s/]+\S*", text, re.IGNORECASE):
        raise ValueError("expected a URL that starts with http:// or https://")
    return text


def _name(text: str) -> str:
    if not text.isprintable() or len(text) > 253:
        raise ValueError("expected a printable name of at most 253 characters")
    return text


def _setting(parse: Callable[[str], Any], metavar: str, summary: str, default: str | None = None) -> Any:
    value = None if default is None else parse(default)
    summary += "" if default is None else f" (default: {default})"
    return dataclasses.field(default=value, metadata={"parse": parse, "metavar": metavar, "help": summary})


def _choice(choices: str, summary: str) -> Any:
    """The first is the default."""
    return _setting(_one_of(*choices.split("|")), choices, summary, choices.partition("|")[0])


@dataclasses.dataclass(frozen=True)
class Settings:
    """The value of each setting, after flags, variables and the config file have been merged."""

    run_dir: Location | None = _setting(
        absolute_location,
        "DIR",
        "ledger, logs and checkpoints: a folder that all nodes share, or a URL such as s3://BUCKET/NAME; "
        "the same DIR resumes the run "
        "(default: new, under ./goodput-runs/; one for each command of a Slurm job or --rdzv-id)",
    )
    checkpoint_dir: Location | None = _setting(
        absolute_location, "DIR", "a folder or a URL for durable checkpoints (default: RUN_DIR/checkpoints)"
    )
    snapshot_dir: Path | None = _setting(
        local_path, "DIR", "where this node keeps its snapshots (default: a private folder under /dev/shm)"
    )
    snapshot_every: int | None = _setting(
        _interval, "auto|STEPS", "steps between snapshots; auto takes them as often as 1% of the time allows", "auto"
    )
    snapshot_memory: int | None = _setting(
        parse_size,
        "SIZE",
        "most memory that this node's snapshots may use, with the copies that it keeps for a peer "
        "(default: what is free, less a reserve)",
    )
    peer_interface: str | None = _setting(
        _name,
        "PREFIX[,PREFIX]",
        "network interface for snapshots between nodes, such as ib (default: the one that reaches the leader)",
    )
    checkpoint_every: float = _setting(
        lambda text: _cadence(text)[0],
        "DURATION|Nsteps",
        "time between checkpoints; or 500steps for one at each multiple; or both, as in 500steps,1h",
        "10m",
    )
    checkpoint_steps: int | None = None
    """From `checkpoint_every`, which is infinite if it has only steps."""
    on_checkpoint: str | None = _setting(
        str, "COMMAND", "a shell command to run after each checkpoint, with GOODPUT_CHECKPOINT and GOODPUT_STEP"
    )
    keep: int = _setting(int_in_range(1), "N", "how many of the newest checkpoints to keep", "3")
    keep_every: float = _setting(
        positive_duration, "DURATION", "also keep one checkpoint from each DURATION, for ever", "6h"
    )
    resume_from: Location | None = _setting(
        absolute_location, "PATH", "start from this checkpoint or DCP folder: once, not at each restart"
    )
    init_from: Location | None = _setting(
        absolute_location,
        "PATH",
        "start at step 0 with only the weights of this checkpoint, unless the run has state of its own",
    )
    fresh: bool = _setting(
        switch, "", "start from step 0 and set the run's state aside; the same command then resumes", "no"
    )
    max_restarts: int | None = _setting(
        int_in_range(0),
        "N",
        "how often the whole job may be restarted; planned stops and lost nodes do not count "
        "(default: stop after 3 restarts in a row that reach no new highest step)",
    )
    hang_timeout: float | None = _setting(
        positive_duration,
        "DURATION",
        "restart a job whose ranks have been idle for this long "
        "(default: 5m, or 5 times the longest wait seen; a warning comes after 30s)",
    )
    hang_ceiling: float = _setting(
        positive_duration, "DURATION", "restart a job whose ranks have been busy for this long without progress", "30m"
    )
    startup_timeout: float = _setting(
        positive_duration, "DURATION", "restart a job whose first step has not ended after this long", "30m"
    )
    signatures: Path | None = _setting(local_path, "FILE", "your own table of failure causes, in YAML")
    on_sigterm: str = _choice(
        "stop|leave",
        "stop saves and ends the job; leave drains the node, and stops only a job that cannot do without it",
    )
    node_multiple: int = _setting(int_in_range(1), "K", "with --nnodes MIN:MAX, use a multiple of K nodes", "1")
    node_name: str | None = _setting(
        _name,
        "NAME",
        "this node's name; agents with different names are different nodes "
        "(default: Slurm's name, POD@NODE in Kubernetes, else the host's)",
    )
    domain: str | None = _setting(
        _name,
        "NAME|none",
        "this node's rack or NVLink domain: the nodes that can fail together, or share a fast link "
        "(default: from Slurm's topology, the node's labels in Kubernetes, or NVML)",
    )
    metrics_port: int | None = _setting(
        int_in_range(0, 65535), "PORT", "port of the Prometheus endpoint /metrics (default: a free one)"
    )
    metrics_host: str | None = _setting(
        _name,
        "HOST",
        "address that the metrics endpoint listens on "
        "(default: loopback for a job on one machine, or of one node without --metrics-port; else all)",
    )
    metrics_targets: Path | None = _setting(
        local_path, "DIR", "where to write targets for Prometheus's file_sd (default: RUN_DIR/prometheus)"
    )
    gpu_hour_price: float | None = _setting(parse_amount, "PRICE", "what a GPU costs for an hour, for the report")
    webhook: str | None = _setting(
        _url, "URL|none", "post each incident to this URL: Slack, Discord, Teams, Google Chat or your own"
    )
    flops_per_step: float | None = _setting(
        parse_amount, "FLOPS", "FLOPs of one step of the whole job, for the MFU of a script that does not give them"
    )
    peak_flops: float | None = _setting(parse_amount, "FLOPS", "peak FLOP/s of one device (default: looked up)")
    profile: str = _choice(
        "auto|always|never", "profile a few steps when the job has become slower; auto leaves out jobs on GPUs"
    )
    stragglers: str = _choice(
        "auto|warn|never", "look for a slow rank that holds the job back; auto also tries a spare in its node's place"
    )
    compare_replicas: str = _choice(
        "auto|always|never",
        "compare the ranks' copies of the state, to find corruption; auto samples CPU state over 64 MiB",
    )
    non_finite_loss: str = _choice(
        "rollback|ignore", "what to do when a NaN or infinite loss has harmed the weights, or persists"
    )
    loss_spike: str = _choice(
        "warn|rollback|ignore",
        "what to do about a loss spike; rollback goes back and skips its batches, if the script honours run.skip",
    )
    inexact_resume: str = _choice(
        "warn|stop", "what to do when the steps that are done again differ from the first time"
    )
    hyperparameters: str = _choice("new|stored", "which win when the script's have changed since the state was saved")
    auto_attach: bool = _setting(
        switch, "", "attach Megatron-LM, torchtitan, OLMo-core, verl, or a Hugging Face or Lightning Trainer", "no"
    )
    ray: bool = _setting(switch, "", "start Ray on the job's nodes, and run the script once, as its driver", "no")
    ray_start: list[str] | None = _setting(
        shlex.split, "FLAGS", "more flags for `ray start`, as in --ray-start='--num-cpus 64 --include-dashboard true'"
    )
    config_file: Path | None = _setting(local_path, "FILE", "a configuration of `accelerate launch`")
    check: str = _choice(
        "auto|first|never",
        "run `goodput check` on spares and suspect nodes; first also checks every node before it works",
    )
    check_command: str | None = _setting(
        str, "COMMAND", "a shell command to add to the check of a node; exit code 0 passes"
    )
    log_level: str = _setting(
        _one_of(*LEVELS),
        "|".join(LEVELS),
        "what goodput prints; each agent's log in RUN_DIR/logs has at least the level debug",
        "info",
    )
    restart: str = _choice(
        "warm|cold|in-place",
        "warm forks workers from a process that has done their imports; cold starts them as torchrun does; "
        "in-place keeps the workers that are sound, if the loop uses run.recoverable()",
    )
    code: str = _choice("pinned|disk", "what a restart runs: your Python source as it was at the launch, or as it is")
    standby: bool = _setting(
        switch, "", "keep workers that have already run the script's set-up, for the next failure", "no"
    )
    imports_dir: Path | None = _setting(
        local_path,
        "DIR",
        "where to note what the script imports, so that its next launch is warm (default: RUN_DIR/imports)",
    )


FIELDS = {field.name: field for field in dataclasses.fields(Settings) if field.metadata}
SWITCHES = frozenset(name for name, field in FIELDS.items() if field.metadata["parse"] is switch)


def variable_of(name: str) -> str:
    return f"GOODPUT_{name.upper()}"


def from_environment(environ: Mapping[str, str]) -> dict[str, RawValue]:
    variables = {name: variable_of(name) for name in FIELDS}
    return {name: RawValue(environ[var], var) for name, var in variables.items() if environ.get(var, "").strip()}


def from_file(path: Path, known: Collection[str]) -> dict[str, RawValue]:
    """The settings in a YAML file. Its `roles` are for `roles.read_roles`."""
    found = keyed(read_mapping(path), [*known, "roles"], "goodput run --help lists the settings")
    return {name: RawValue(text_of(node, where), where) for name, (node, where) in found.items() if name != "roles"}


def resolve(*sources: Mapping[str, RawValue]) -> Settings:
    """Settings from sources in falling order of priority."""
    chosen = {name: given for source in reversed(sources) for name, given in source.items()}
    found = Settings(**{name: chosen[name].parsed(FIELDS[name].metadata["parse"]) for name in FIELDS if name in chosen})
    if given := chosen.get("checkpoint_every"):
        found = dataclasses.replace(found, checkpoint_steps=given.parsed(_cadence)[1])
    if found.resume_from and found.init_from:
        raise UsageError("--resume-from takes all the state and --init-from only the weights; give one of them")
    if found.standby and found.restart == "cold":
        raise UsageError("--standby starts workers ahead of time, which --restart cold rules out; drop one of them")
    if found.standby and found.ray:
        raise UsageError("--standby cannot be used with --ray, since Ray starts the actors; drop --standby")
    return found


def needing_attach(settings: Settings) -> list[str]:
    """The flags that were given, of those that act only on attached state."""
    names = ["auto_attach", "snapshot_every", "checkpoint_every", "keep", "keep_every", "inexact_resume"]
    names += ["hyperparameters", "loss_spike", "non_finite_loss", "compare_replicas", "on_checkpoint", "standby"]
    given = [f"--{name.replace('_', '-')}" for name in names if getattr(settings, name) != FIELDS[name].default]
    return given + ["--restart in-place"] * (settings.restart == "in-place")
