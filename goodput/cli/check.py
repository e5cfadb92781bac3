"""`goodput check`: whether this node is fit to train."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from goodput.cli.arguments import argument_type, path_argument
from goodput.cli.output import add_format_flag, as_json, encodable
from goodput.errors import EXIT_FAILED
from goodput.monitors.checks.node import NAMES, CheckOptions, check_node
from goodput.monitors.checks.verdicts import CheckReport
from goodput.utils.console import printable
from goodput.utils.values import positive_duration

_VERDICTS = {"pass": "passed", "warn": "passed, with warnings", "fail": "failed", "skipped": "had nothing to check"}


def main(argv: Sequence[str]) -> int:
    if "--peers" in argv:  # by name, since that check imports torch and this one must not
        return int(importlib.import_module("goodput.cli.check_peers").main(argv))
    args = _parser().parse_args(argv)
    options = CheckOptions(
        checkpoint_dir=args.checkpoint_dir,
        snapshot_dir=args.snapshot_dir,
        commands=tuple(args.command),
        gpus=args.gpus,
        skip=frozenset(args.skip),
        timeout=args.timeout,
    )
    for signum in (signal.SIGTERM, signal.SIGHUP):  # leave by an exception, which ends the checks' processes
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    report = check_node(options)
    text = as_json(report) if args.format == "json" else _render(report)
    print(encodable(text))
    return EXIT_FAILED if report.status == "fail" else 0


def _render(report: CheckReport) -> str:
    lines = [f"{check.status:<8} {check.name:<15} {check.detail}".replace("\n", "\\n") for check in report.checks]
    return printable("\n".join([*lines, f"{report.node} {_VERDICTS[report.status]}"]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput check",
        description="Test this node's GPUs, network, memory and storage. Exits with 1 if a check fails.",
        epilog="With --peers it tests the links between nodes instead: see goodput check --peers --help.",
    )
    add = parser.add_argument
    add("--checkpoint-dir", metavar="DIR", type=path_argument, help="test that checkpoints can be written to DIR")
    add(
        "--snapshot-dir",
        metavar="DIR",
        type=path_argument,
        default=CheckOptions.snapshot_dir,
        help="folder for in-memory snapshots, to test (default: %(default)s)",
    )
    add("--command", metavar="CMD", action="append", default=[], help="a shell command that must succeed; repeatable")
    add("--gpus", metavar="N", type=int, help="fail if the node has fewer than N GPUs")
    add(
        "--skip",
        metavar="CHECK",
        action="append",
        default=[],
        choices=NAMES,
        type=lambda name: name.lower().replace("-", "_"),
        help=f"skip this check, one of {', '.join(NAMES)}; repeatable",
    )
    add(
        "--timeout",
        metavar="DURATION",
        type=argument_type(positive_duration),
        default=CheckOptions.timeout,
        help="time limit for each check (default: 2m)",
    )
    add_format_flag(parser)
    return parser
