"""What a process learns from Slurm's environment, and what it may ask of Slurm."""

from collections.abc import Mapping
from typing import NamedTuple


class Step(NamedTuple):
    """The `srun` that started this process."""

    nodes: int
    node: int
    launcher_address: str | None


def current_step(environ: Mapping[str, str]) -> Step | None:
    """None outside `srun`. A batch script has the allocation's variables, but runs on one node only."""
    nodes, node = environ.get("SLURM_STEP_NUM_NODES", ""), environ.get("SLURM_NODEID", "")
    if not (nodes.isdecimal() and node.isdecimal()):
        return None
    return Step(int(nodes), int(node), environ.get("SLURM_LAUNCH_NODE_IPADDR"))


def run_name(environ: Mapping[str, str]) -> str | None:
    """A requeued job keeps its id, and so its run."""
    return f"slurm-{job}" if (job := environ.get("SLURM_JOB_ID")) else None


def node_name(environ: Mapping[str, str]) -> str | None:
    return environ.get("SLURMD_NODENAME")
