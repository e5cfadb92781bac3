"""What a process learns from the variables that Slurm and the batch script set."""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

DRAIN_VARIABLE = "GOODPUT_SLURM_DRAIN"
REQUEUE_VARIABLE = "GOODPUT_SLURM_SCRIPT_REQUEUES"
"""Set by a batch script that requeues its job when `srun` exits with `EXIT_REQUEUE`."""
EXIT_REQUEUE = 76


class Step(NamedTuple):
    """The `srun` that started this process."""

    nodes: int
    node: int
    launcher_address: str | None


def current_step(environ: Mapping[str, str]) -> Step | None:
    """None outside `srun`. A batch script has the allocation's variables, but runs on one node only."""
    nodes = environ.get("SLURM_STEP_NUM_NODES", "")
    node = environ.get("SLURM_NODEID", "")
    if not (nodes.isdecimal() and node.isdecimal()):
        return None
    return Step(int(nodes), int(node), environ.get("SLURM_LAUNCH_NODE_IPADDR"))


def job_id(environ: Mapping[str, str]) -> str | None:
    """One task of each array has the array's own id, with which a command would act on all its tasks."""
    array = environ.get("SLURM_ARRAY_JOB_ID")
    task = environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else environ.get("SLURM_JOB_ID")


def end_time(environ: Mapping[str, str]) -> int | None:
    """The Unix time of the time limit, as it was when the job started."""
    return int(end) if (end := environ.get("SLURM_JOB_END_TIME", "")).isdecimal() else None


def run_name(environ: Mapping[str, str]) -> str | None:
    """A requeued job keeps its id, and so its run."""
    return f"slurm-{job}" if (job := environ.get("SLURM_JOB_ID")) else None


def step_name(environ: Mapping[str, str]) -> str | None:
    """Tells one `srun` from the job's others, those before a requeue included."""
    step = environ.get("SLURM_STEP_ID", "")
    return f"step-{requeues(environ)}-{step}" if step.isdecimal() else None


def requeues(environ: Mapping[str, str]) -> int:
    return int(count) if (count := environ.get("SLURM_RESTART_COUNT", "")).isdecimal() else 0


def node_name(environ: Mapping[str, str]) -> str | None:
    return environ.get("SLURMD_NODENAME")


def domain(environ: Mapping[str, str]) -> str | None:
    """The node's block under `topology/block`, and its leaf switch under `topology/tree`.

    The address goes from the top down, as in `core.leaf3.n17`, with the pattern `switch.switch.node`.
    """
    levels = environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")
    address = environ.get("SLURM_TOPOLOGY_ADDR", "")
    if len(levels) < 2 or levels[-1] != "node":
        return None
    node = node_name(environ)  # which may have dots of its own
    above = address.removesuffix(f".{node}") if address.endswith(f".{node}") else address.rpartition(".")[0]
    return next(filter(None, reversed(above.split(".", len(levels) - 2))), None)


def step_hosts(environ: Mapping[str, str]) -> list[str]:
    """The nodes of the `srun`, in the order of their numbers, from a list such as `gpu[01-04,07],big`."""
    hosts: list[str] = []
    for word in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", environ.get("SLURM_STEP_NODELIST", "")):
        parts = re.split(r"\[([\d,-]+)\]", word)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [str(number).zfill(len(low)) for low, high in bounds for number in range(int(low), int(high or low) + 1)]
