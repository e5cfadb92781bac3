"""The report as text for a terminal."""

from goodput.console import plural, printable
from goodput.ledger.summary import IncidentSummary, Summary
from goodput.units import format_duration

_BAR = 30
_INCIDENTS_SHOWN = 20


def render(summary: Summary) -> str:
    lost = "lost unknown" if summary.steps.lost is None else f"{summary.steps.lost:,} lost"
    lines = [
        f"Run {summary.status}: {plural(summary.steps.completed, 'step')} ({lost}) "
        f"in {format_duration(summary.wall_seconds)}, {plural(summary.attempts, 'attempt')}",
        "",
        f"Runtime goodput     {_percent(summary.goodput.runtime):>6}  of the time held went into kept steps",
        f"Scheduling goodput  {_percent(summary.goodput.scheduling):>6}  of the wall time had enough nodes",
    ]
    if summary.steps.lost is None:
        lines.append("The optimizer has no step counter, so steps that were done again count as productive.")
    lines += _table("Time", summary.seconds, summary.wall_seconds)
    lines += _table("Phases", summary.phases, summary.wall_seconds)
    if summary.incidents:
        lines += ["", "Incidents"]
        if (earlier := len(summary.incidents) - _INCIDENTS_SHOWN) > 0:
            lines.append(f"  {earlier:,} earlier ones are in --format json")
        for incident in summary.incidents[-_INCIDENTS_SHOWN:]:
            lines += _incident(incident)
    return printable("\n".join(lines))


def _percent(ratio: float | None) -> str:
    return "n/a" if ratio is None else f"{ratio:.1%}"


def _table(title: str, seconds: dict[str, float], wall: float) -> list[str]:
    rows = sorted(((name, value) for name, value in seconds.items() if value >= 0.005), key=lambda r: -r[1])
    if not rows or not wall:
        return []
    width = max(12, *(len(name) for name, _ in rows))
    return ["", title] + [
        f"  {name:<{width}}{format_duration(value):>10}{value / wall:>8.1%}  "
        f"{'#' * round(_BAR * min(value / wall, 1))}".rstrip()
        for name, value in rows
    ]


def _incident(incident: IncidentSummary) -> list[str]:
    what = f"{incident.kind} ({incident.cause})"
    if incident.ranks:
        what += f" of rank {', '.join(map(str, incident.ranks))}"
    if incident.nodes:
        what += f" on {', '.join(incident.nodes)}"
    if incident.step is not None:
        what += f" at step {incident.step}"
    outcome: list[str] = [incident.action]
    if incident.downtime_seconds:
        outcome.append(f"{format_duration(incident.downtime_seconds)} down")
    if incident.steps_lost is not None and incident.action != "none":
        outcome.append(f"{plural(incident.steps_lost, 'step')} lost")
    # The first line of each piece of evidence is its headline; the JSON report has the rest.
    headlines = [text.partition("\n")[0] for text in incident.evidence if not text.startswith("Traceback")]
    return [f"  {what}: {', '.join(outcome)}", *(f"    {line}" for line in headlines)]
