"""`goodput status`: what a run is doing now."""

import argparse
import sys
import time

from goodput.cli.arguments import location_argument
from goodput.cli.output import add_format_flag, as_json
from goodput.dashboards.reports import incident_phrases, phrases
from goodput.store.run_dir import RunDir
from goodput.store.status import RunStatus, read_status
from goodput.utils.console import format_ranks, printable

_REFRESH = 1.0
_VERBS = {
    "starting": "is starting",
    "training": "is training",
    "stalled": "is stalled",
    "restarting": "is restarting",
    "stopping": "is stopping",
    "succeeded": "succeeded",
    "failed": "failed",
    "stopped": "stopped",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="goodput status", description="Show what a run is doing now, its nodes and its last incidents."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", type=location_argument, help="the run directory")
    parser.add_argument("--watch", action="store_true", help="show each change, until the run ends")
    add_format_flag(parser)
    args = parser.parse_args(argv)

    run_dir = RunDir(args.run_dir)
    shown = ""
    clear = "\x1b[H\x1b[J" if args.watch and args.format == "text" and sys.stdout.isatty() else ""
    while True:
        asked = time.monotonic()
        status = read_status(run_dir)
        if (text := as_json(status) if args.format == "json" else _render(status, run_dir)) != shown:
            print(clear + text, flush=True)
            shown = text
        if not args.watch or status.status != "running":
            return 0
        time.sleep(max(_REFRESH, 5 * (time.monotonic() - asked)))  # a ledger of months is slow to read


def _render(status: RunStatus, run_dir: RunDir) -> str:
    runtime = "n/a" if status.goodput.runtime is None else f"{status.goodput.runtime:.1%}"
    lines = [
        f"The run {_VERBS[status.activity or status.status]} at step {status.step:,}; runtime goodput {runtime}",
        *([f"Stalled since {phrases.moment(status.stall.since)}: {status.stall.detail}"] if status.stall else []),
        f"Newest snapshot: {_step(status.snapshot_step)}; newest checkpoint: {_step(status.checkpoint_step)}",
        *([f"Metrics: {status.metrics_url}"] if status.metrics_url else []),
        "",
        "Nodes" if status.status == "running" else "Nodes, when it ended",
    ]
    width = max((len(node.name) for node in status.nodes), default=0)
    domain_width = max((len(node.domain or "") for node in status.nodes), default=0)
    for node in status.nodes:
        domain = f"{node.domain or '-':<{domain_width}}  " if domain_width else ""
        detail = format_ranks(node.ranks) if node.ranks else "warm" if node.name in status.warm_spares else ""
        lines.append(f"  {node.name:<{width}}  {domain}{node.state:<7}  {detail}".rstrip())
    lines += ["", "Standbys"] if status.standbys else []
    for name, ranks in status.standbys.items():
        covered = [node.name for node in status.nodes if node.ranks and set(node.ranks) <= set(ranks)]
        others = ", ".join(each for each in covered if each != name)
        lines.append(f"  {name:<{width}}  {format_ranks(ranks)}{f'; it can replace {others}' * bool(others)}")
    lines += ["", "Roles"] if status.roles else []
    for name, role in status.roles.items():
        lines.append(
            f"  {name}: {role.up} of {role.replicas} up; runtime goodput {phrases.percent(role.runtime_goodput)}"
        )
    lines += ["", "Last incidents"] if status.incidents else []
    for incident in status.incidents:
        lines.append(f"  {phrases.moment(incident.time)}  {incident_phrases.headline(incident)}: {incident.action}")
        if incident.log and not incident.planned:
            lines.append(f"    log: {run_dir.path / incident.log}")
    return printable("\n".join(lines))


def _step(step: int | None) -> str:
    return "none" if step is None else f"step {step:,}"
