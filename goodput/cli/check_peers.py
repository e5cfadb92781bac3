"""`goodput check --peers`: whether the links between some nodes are fit to train over."""

import argparse
import asyncio
import os
import socket
import sys
from collections.abc import Sequence

from goodput.cli.output import add_format_flag, as_json, encodable
from goodput.errors import EXIT_FAILED, UsageError
from goodput.monitors.checks.links import PROFILES, LinkReport
from goodput.scheduler import kubernetes
from goodput.scheduler.slurm import environment as slurm_env
from goodput.utils.console import plural, printable, say
from goodput.utils.gc import gc_disabled
from goodput.utils.values import format_size

_LINES_SHOWN = 20
_VERDICTS = {"pass": "passed", "warn": "passed, with warnings", "fail": "failed"}
# They mean what they do for `goodput run`, and its parser reads them.
_FLAGS_OF_RUN = {
    "nnodes": "how many nodes take part, as N or MIN:MAX (default: those of the srun)",
    "nproc-per-node": "how many of each node's GPUs to test (default: all)",
    "rdzv-backend": "static or c10d",
    "rdzv-endpoint": "HOST[:PORT] of the node that directs the check, and prints its report",
    "rdzv-id": "a name for this check",
    "rdzv-conf": "join_timeout=SECONDS is the wait for the other nodes (default: about 10 s after the last to come)",
    "node-rank": "this node's number",
    "master-addr": "the node of rank 0",
    "master-port": "a free port on it",
    "local-addr": "the address at which the others reach this node",
    "node-name": "this node's name",
    "domain": "this node's rack or NVLink domain",
}


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    given = {flag: value for flag in _FLAGS_OF_RUN if (value := getattr(args, flag.replace("-", "_"))) is not None}
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d prints a C++ stack for each connection that drops
    with gc_disabled():
        from goodput.config import command_line
        from goodput.harness.agent.domain import with_domain
        from goodput.harness.agent.link_prober import fork_child
        from goodput.harness.agent.peer_check import PeerCheck
        from goodput.harness.control.network import interface_for

    line = fork_child()
    job = command_line.parse([*(f"--{flag}={value}" for flag, value in given.items()), "--no-python", sys.executable])
    if job.config.max_nodes < 2:
        raise UsageError("--peers needs two nodes or more: give --nnodes and an endpoint, or run it under srun")
    job = with_domain(job)
    environ = os.environ
    name = job.settings.node_name or slurm_env.node_name(environ) or kubernetes.node_name(environ)
    check = PeerCheck(job, name or socket.gethostname(), interface_for(job), line)
    outcome = asyncio.run(check.run(args.backend, job.config.nproc_per_node if "nproc-per-node" in given else None))
    if not isinstance(outcome, LinkReport):
        if outcome.last_line and not slurm_env.current_step(environ):  # srun merges the nodes' output
            say(outcome.last_line)
        return EXIT_FAILED if outcome.status == "failed" else 0
    if args.backend not in (None, outcome.backend):
        raise UsageError(f"not every node has a GPU that NCCL can use, so only gloo was checked: {outcome.status}")
    print(encodable(as_json(outcome) if args.format == "json" else _render(outcome)))
    return EXIT_FAILED if outcome.status == "fail" else 0


def _render(report: LinkReport) -> str:
    lines = [f"fail  {finding.describe()}" for finding in report.findings]
    lines += [f"warn  {doubt}" for doubt in report.doubts]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"and {len(lines) - _LINES_SHOWN:,} more, which --format json lists"]
    rate = f", at {format_size(int(report.bytes_per_second))}/s for the median pair" if report.bytes_per_second else ""
    lines.append(
        f"{report.passed:,} of {plural(report.pairs, 'pair')} passed over {report.backend} "
        f"in {plural(report.rounds, 'round')}{rate}"
    )
    lines.append(f"the links of {plural(report.nodes, 'node')} {_VERDICTS[report.status]}")
    return "\n".join(printable(line.replace("\n", " ")) for line in lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput check --peers",
        description="Test the links between nodes. Start it on each. Exits with 1 if one is dead, lossy or slow.",
    )
    parser.add_argument("--peers", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--backend", choices=list(PROFILES), help="the job's own (default: nccl if every node has a GPU, else gloo)"
    )
    for flag, summary in _FLAGS_OF_RUN.items():
        parser.add_argument(*dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"]), metavar="X", help=summary)
    add_format_flag(parser)
    return parser
