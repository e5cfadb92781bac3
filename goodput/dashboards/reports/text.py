"""The report as text for a terminal."""

import os
import sys

from goodput.dashboards.reports import incident_phrases, phrases
from goodput.dashboards.reports.digest import replica_incidents
from goodput.dashboards.reports.phrases import amount, percent
from goodput.ledger.accounting.summary import IncidentSummary, Summary
from goodput.ledger.accounting.time import TimeAccounting
from goodput.store.location import Location
from goodput.utils.console import printable, valid_text
from goodput.utils.values import format_duration

_BAR = 30
_INCIDENTS_SHOWN = 20
_COLOURS = {"good": "32", "fair": "33", "poor": "31", "warning": "1;33"}


def render(accounting: TimeAccounting, run_dir: Location, *, colour: bool = False) -> str:
    """With `colour`, ratings and warnings are also marked by ANSI codes."""

    def marked(text: str, style: str | None) -> str:
        return f"\x1b[{_COLOURS[style]}m{printable(text)}\x1b[0m" if colour and style else printable(text)

    summary = accounting.summary()
    status = "in progress" if summary.status == "running" else summary.status
    lines = [f"Run {status}: {phrases.outcome(summary)}. Began at {phrases.moment(summary.began)}."]
    lines += map(printable, filter(None, [incident_phrases.ending(summary)]))
    for warning in incident_phrases.warnings(summary, accounting.stall):
        lines += ["", marked(f"WARNING: {warning}", "warning")]
    lines += [*map(printable, _incidents(summary, valid_text(str(run_dir)))), ""]
    for name, value, meaning, rating in phrases.figures(summary):
        lines.append(f"{name:<20}" + marked(f"{value:>6}  {rating or '':<4}", rating) + f"  {meaning}")
    return "\n".join([*lines, *map(printable, _details(summary))])


def _incidents(summary: Summary, run_dir: str) -> list[str]:
    lines = []
    for title, incidents in (("Incidents", summary.incidents), ("Incidents of replicas", replica_incidents(summary))):
        lines += ["", title] if incidents else []
        if (earlier := len(incidents) - _INCIDENTS_SHOWN) > 0:
            lines.append(f"  {earlier:,} earlier ones are not shown; the other formats have them all")
        for incident in incidents[-_INCIDENTS_SHOWN:]:
            lines += _incident(incident, run_dir)
    return lines


def _details(summary: Summary) -> list[str]:
    lines = []
    if summary.cost.basis == "gpus" or summary.cost.total is not None:
        lines.append(phrases.costs(summary))
    if summary.steps.lost is None:
        lines.append("The optimizer has no step counter, so steps that were done again count as productive.")
    lines += _table("Time", summary.seconds, summary.wall_seconds)
    lines += _table("Phases", summary.phases, summary.wall_seconds)
    lines += _table("Actors and their calls", phrases.calls(summary), summary.wall_seconds)
    if (profile := summary.profile) and (shares := profile.waterfall or profile.shares):
        title = "From peak to achieved" if profile.waterfall else "Device time"
        lines += ["", f"{title} (profile at step {profile.step})"]
        lines += [f"  {name:<22}{percent(share):>8}  {_bar(share)}".rstrip() for name, share in shares.items()]
    if money := summary.cost.money:
        lines += ["", f"{'Cost':<14}{'GPU-hours':>12}{'money':>12}"]
        lines += [
            f"  {name:<12}{amount(summary.cost.gpu_hours[name]):>12}{amount(value):>12}"
            for name, value in sorted(money.items(), key=lambda row: -row[1])
            if value
        ]
    for title, rows in (("Roles", phrases.roles(summary)), ("RL", phrases.rl(summary))):
        lines += ["", title, *(f"  {name:<17} {words}" for name, words in rows)] if rows else []
    if summary.advice:
        lines += ["", "What to change (each saving is estimated separately)"]
        for advice in summary.advice:
            lines += [f"  {advice.change}", f"    {advice.reason}", f"    It {phrases.gain(advice, summary)}."]
    return lines


def _bar(share: float) -> str:
    return "#" * round(_BAR * min(share, 1))


def _table(title: str, seconds: dict[str, float], wall: float) -> list[str]:
    rows = sorted(((name, value) for name, value in seconds.items() if value >= 0.005), key=lambda r: -r[1])
    if not rows or not wall:
        return []
    width = max(12, *(len(name) for name, _ in rows))
    return ["", title] + [
        f"  {name:<{width}}{format_duration(value):>10}{value / wall:>8.1%}  {_bar(value / wall)}".rstrip()
        for name, value in rows
    ]


def _incident(incident: IncidentSummary, run_dir: str) -> list[str]:
    # The first line of each piece of evidence is its headline; the other formats have the rest.
    details = [text.partition("\n")[0] for text in incident.evidence if not text.startswith("Traceback")]
    details += filter(None, [incident_phrases.response(incident), incident_phrases.parts(incident)])
    if incident.log:
        details.append(f"Log: {incident.log} ({incident_phrases.logs_command(incident, run_dir)})")
    else:
        details.append(incident_phrases.NO_LOG)
    headline = f"  {phrases.moment(incident.time)}  {incident_phrases.headline(incident)}"
    return [headline, *(f"    {line}" for line in details)]


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
