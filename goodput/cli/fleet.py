"""`goodput fleet`."""

import argparse

import msgspec

from goodput.analysis.fleet.runs import read_runs
from goodput.analysis.fleet.scorecard import Scorecard, Suspect, score
from goodput.cli.arguments import location_argument, path_argument
from goodput.cli.output import add_format_flag, as_json, table
from goodput.dashboards.reports import incident_phrases
from goodput.scheduler.slurm import exclude
from goodput.utils.console import plural, printable, say
from goodput.utils.values import format_duration

_DOMAINS_SHOWN = 10


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="goodput fleet",
        description="Measure a cluster's failure rates and recovery times from its runs, and find bad nodes.",
    )
    parser.add_argument(
        "paths", metavar="RUN_DIR", type=location_argument, nargs="+", help="a run directory, or a folder of them"
    )
    parser.add_argument(
        "--exclude-file",
        metavar="FILE",
        type=path_argument,
        help="write the nodes that fail unusually often to FILE, for `goodput submit --exclude-file`",
    )
    add_format_flag(parser)
    args = parser.parse_intermixed_args(argv)

    card = score(read_runs(args.paths, say))
    print(as_json(card) if args.format == "json" else _render(card))
    if args.exclude_file:
        for name in exclude.write(args.exclude_file, {node.name: _evidence(node) for node in card.suspects}):
            say(f"{name!r} was left out of {args.exclude_file}: it cannot be the name of a node in Slurm")
    return 0


def _render(card: Scorecard) -> str:
    left_out = f" ({len(card.unreadable):,} more could not be read)" if card.unreadable else ""
    title = (
        f"{plural(card.runs, 'run')}{left_out} on {plural(card.nodes, 'node')}: "
        f"{format_duration(card.job_seconds)} of job time, {_amount(card.node_days)} node-days"
    )
    sections = [[title], _failures(card), *_interruptions(card), _times(card), _spares(card)]
    sections += [_domains(card), _nodes(card)]
    # Line by line, so that a name cannot start a line of its own.
    return "\n\n".join("\n".join(printable(line.replace("\n", " ")) for line in lines) for lines in sections if lines)


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _failures(card: Scorecard) -> list[str]:
    failures = card.failures
    if failures.mean_seconds_between is None or not failures.mean_node_days_between:
        return [plural(failures.count, "failure")]
    return [
        f"{plural(failures.count, 'failure')}: one per {format_duration(failures.mean_seconds_between)} of job time, "
        f"or per {_amount(failures.mean_node_days_between)} node-days "
        f"({_amount(failures.per_1000_node_days or 0)} per 1,000 node-days)"
    ]


def _interruptions(card: Scorecard) -> list[list[str]]:
    sections = []
    for title, planned in (("Unplanned interruptions", False), ("Planned interruptions", True)):
        rows = [
            [incident_phrases.name(each.kind, each.cause), f"{each.count:,}", format_duration(each.downtime_seconds)]
            for each in card.interruptions
            if each.planned == planned
        ]
        sections.append(table([[title, "count", "downtime"], *rows], "<>>") if rows else [])
    return sections


def _times(card: Scorecard) -> list[str]:
    rows = []
    for name, times in msgspec.structs.asdict(card.times).items():
        if times:
            count, *seconds = msgspec.structs.astuple(times)
            rows.append([name, f"{count:,}", *map(format_duration, seconds)])
    lines = table([["Times", "count", "mean", "median", "90%", "longest"], *rows], "<>>>>>") if rows else []
    if card.nodes_not_back:
        lines.append(f"Nodes that no run has used since their fault: {_some(card.nodes_not_back)}")
    return lines


def _spares(card: Scorecard) -> list[str]:
    spares = card.spares
    lines = []
    if spares.needed:
        lines.append(f"A spare was ready for {spares.covered:,} of {plural(spares.needed, 'failure')} that needed one")
    if spares.time_ratio is not None and spares.node_days is not None:
        lines.append(
            f"Jobs had a spare {spares.time_ratio:.1%} of the time, at a cost of {_amount(spares.node_days)} node-days"
        )
    return lines


def _domains(card: Scorecard) -> list[str]:
    rows = [
        [each.name, f"{each.nodes:,}", _amount(each.node_days), f"{each.outages:,}", f"{each.node_faults:,}"]
        for each in card.domains[:_DOMAINS_SHOWN]
    ]
    lines = table([["Domains", "nodes", "node-days", "outages", "node faults"], *rows], "<>>>>") if rows else []
    return lines + [f"  and {len(card.domains) - len(rows):,} more"] * (len(card.domains) > len(rows))


def _nodes(card: Scorecard) -> list[str]:
    if not card.suspects:
        most = _some([f"{node.name} ({node.faults:,})" for node in card.faulty_nodes])
        return ["No node fails significantly more often than the others", *([f"  most faults: {most}"] if most else [])]
    return ["Nodes that fail significantly more often than the others"] + [
        f"  {node.name}: {_evidence(node)}; {_some([f'{cause} {count:,}' for cause, count in node.causes.items()])}"
        for node in card.suspects
    ]


def _evidence(node: Suspect) -> str:
    return (
        f"{plural(node.faults, 'fault')} in {_amount(node.node_days)} days, "
        f"where {_amount(node.expected_faults)} would be expected (p = {node.p_value:.2g})"
    )


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
