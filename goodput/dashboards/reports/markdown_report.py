"""The post-mortem as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

from goodput.dashboards.reports import digest, incident_phrases, phrases
from goodput.dashboards.reports.phrases import amount, label, percent
from goodput.ledger.accounting.summary import IncidentSummary, Summary
from goodput.ledger.accounting.time import TimeAccounting
from goodput.utils.console import printable
from goodput.utils.values import format_duration

_ROWS = 20
_SAMPLES = 10
_INCIDENTS_FIRST = 10  # more would push the figures out of sight
# What can begin markup, a link or a mention. An underscore inside a word cannot.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def render(name: str, accounting: TimeAccounting, run_dir: str = "RUN_DIR") -> str:
    summary = accounting.summary()
    ending = incident_phrases.ending(summary)
    numbered = list(enumerate(digest.all_incidents(summary), 1))
    earlier = numbered[:-_INCIDENTS_FIRST]
    latest = numbered[-_INCIDENTS_FIRST:]
    blocks = [
        f"# {_text(name)}: {summary.status}",
        f"{phrases.outcome(summary)}. Began at {phrases.moment(summary.began)}.",
        *([f"**{_text(ending)}**"] if ending else []),
        *(f"> **Warning.** {_text(each)}" for each in incident_phrases.warnings(summary, accounting.stall)),
        "## Incidents",
        *_causes(summary),
        *([f"The first {len(earlier):,} are at the end of this report."] if earlier else []),
        *_incidents(latest, run_dir),
        "## Goodput",
        _table(
            ["Figure", "Value", "Rating", "Meaning"],
            ((each.name, each.value, each.rating or "", each.meaning) for each in phrases.figures(summary)),
        ),
        *_losses(summary),
        *_roles(summary),
        *_hardware(summary),
        *_attempt_log(accounting, summary),
        *(["## Earlier incidents"] if earlier else []),
        *_incidents(earlier, run_dir),
    ]
    return printable("\n\n".join(blocks))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _verbatim(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _losses(summary: Summary) -> Iterator[str]:
    if losses := digest.losses(summary):
        yield "## Time lost"
        yield _table(
            ["Category", "Time", "Of the wall time", ""],
            ((label(name), format_duration(s), percent(share), phrases.MEANINGS[name]) for name, s, share in losses),
        )
    if summary.advice:
        yield "## What to change"
        yield "\n".join(
            f"{number}. **{advice.change}.** {_text(advice.reason)} Estimate: {phrases.gain(advice, summary)}."
            for number, advice in enumerate(summary.advice, 1)
        )
    if calls := phrases.calls(summary):
        yield "## Actors and their calls"
        yield _table(["Actor or call", "Time"], ((name, format_duration(seconds)) for name, seconds in calls.items()))
    if summary.phases:
        yield "## Phases"
        yield _table(["Phase", "Time"], ((name, format_duration(seconds)) for name, seconds in summary.phases.items()))


def _roles(summary: Summary) -> Iterator[str]:
    for title, rows in (("Roles", phrases.roles(summary)), ("RL", phrases.rl(summary))):
        if rows:
            yield f"## {title}"
            yield _table(["", ""], rows)


def _hardware(summary: Summary) -> Iterator[str]:
    if (profile := summary.profile) and (shares := profile.waterfall or profile.shares):
        yield "## From peak to achieved" if profile.waterfall else "## Device time"
        yield f"From the profile at step {profile.step:,}, in {_text(profile.folder)}."
        yield _table(["", "Share"], ((label(name), percent(share)) for name, share in shares.items()))
    cost = summary.cost
    yield "## Cost"
    yield f"{phrases.costs(summary)}."
    columns = {"GPU-hours": cost.gpu_hours} | ({"Money": cost.money} if cost.money else {})
    names = sorted(filter(cost.gpu_hours.get, cost.gpu_hours), key=lambda name: -cost.gpu_hours[name])
    yield _table(["Category", *columns], ([label(n), *(amount(each[n]) for each in columns.values())] for n in names))


def _attempt_log(accounting: TimeAccounting, summary: Summary) -> Iterator[str]:
    def at(time: float) -> str:
        return format_duration(max(time - summary.began, 0))

    if not (attempts := accounting.history.attempts):
        return
    yield "## Timeline"
    yield f"Times count from the launch.{f' These are the last {_ROWS} attempts.' if len(attempts) > _ROWS else ''}"
    yield _table(
        ["Attempt", "Began", "Ended", "Nodes", "Ranks", "Start"],
        (
            (
                str(each.number),
                at(each.began),
                "" if each.ended is None else at(each.ended),
                f"{each.nodes:,}",
                f"{each.world_size:,}",
                each.restart.replace("_", " "),
            )
            for each in attempts[-_ROWS:]
        ),
    )
    spans = accounting.pool.spans
    yield _table(
        ["Node" if len(spans) <= _ROWS else f"Node ({_ROWS} of {len(spans):,})", "Latest states"],
        (
            (node, ", ".join(f"{span.state} at {at(span.began)}" for span in spans[node][-6:]))
            for node in digest.notable_nodes(spans, _ROWS)
        ),
    )
    if points := [point for point in accounting.history.points if not point.corner]:
        picks = sorted({(len(points) - 1) * index // _SAMPLES for index in range(_SAMPLES + 1)})
        yield _table(
            ["Time", "Step", "Loss"],
            (
                (at(time), f"{step:,}", "" if loss is None else f"{loss:.4g}")
                for time, step, loss, _ in (points[index] for index in picks)
            ),
        )


def _causes(summary: Summary) -> Iterator[str]:
    if not (incidents := digest.all_incidents(summary)):
        yield "None."
    elif len(causes := digest.causes(incidents)) < len(incidents):
        yield _table(
            ["Cause", "Count", "Time lost"],
            (
                (incident_phrases.name(kind, cause), f"{times:,}", format_duration(seconds))
                for kind, cause, times, seconds in causes
            ),
        )


def _incidents(numbered: Iterable[tuple[int, IncidentSummary]], run_dir: str) -> Iterator[str]:
    for number, incident in numbered:
        yield f"### {number}. {_text(incident_phrases.headline(incident))}"
        yield f"At {phrases.moment(incident.time)}. {incident_phrases.response(incident)}"
        if parts := incident.seconds:
            yield _table([label(part) for part in parts], [list(map(format_duration, parts.values()))])
        if incident.evidence:
            yield _verbatim("\n".join(incident.evidence))
        if incident.log:
            yield f"Log: {_text(incident.log)}. To read it:"
            yield _verbatim(incident_phrases.logs_command(incident, run_dir))
        else:
            yield incident_phrases.NO_LOG
