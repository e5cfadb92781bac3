"""Figures and facts in words, the same in every form of the report."""

import time
from typing import Literal, NamedTuple

from goodput.dashboards.reports import digest
from goodput.ledger.accounting.summary import Advice, Summary
from goodput.utils.console import plural
from goodput.utils.values import format_duration

Rating = Literal["good", "fair", "poor"]

MEANINGS = {
    "productive": "Steps that were kept",
    "waiting": "Without enough nodes",
    "startup": "From a launch to its first step",
    "data": "Waiting for input",
    "checkpoint": "Training held up by saving",
    "straggler": "Waiting for a slow rank",
    "lost_work": "Steps that were discarded",
    "detection": "Until a fault was noticed",
    "restart": "From a failure to the next step",
    "restore": "Loading saved state",
    "other": "Teardown, and work outside steps",
}
_LAST_MOMENT = 2**37  # in the year 6325


class Scale(NamedTuple):
    """The least ratio that is fair, and the least that is good."""

    fair: float
    good: float


TIME = Scale(0.8, 0.9)  # as on the dashboards; the alert GoodputLow fires below the first
MFU = Scale(0.2, 0.35)
OVERALL = Scale(0.13, 0.28)  # about the product of the three


def rate(ratio: float | None, scale: Scale) -> Rating | None:
    """None for a figure that is unknown, or over 100%, as an MFU is if its FLOPs or its peak are wrong."""
    if ratio is None or not (shown := round(ratio, 3)) <= 1:
        return None
    return "good" if shown >= scale.good else "fair" if shown >= scale.fair else "poor"


class Figure(NamedTuple):
    """One headline figure, in words."""

    name: str
    value: str
    meaning: str
    rating: Rating | None = None


def label(key: str) -> str:
    return key.replace("_", "-" if key in ("warm_up", "set_up") else " ")


def percent(ratio: float | None) -> str:
    return "n/a" if ratio is None else f"{ratio:.1%}"


def amount(value: float | None) -> str:
    """Money or GPU-hours. Three digits at least, because one step of a small job costs far less than a cent."""
    if value is None:
        return "n/a"
    if value >= 1 or not value:
        return f"{value:,.{0 if value >= 10_000 or not value else 2}f}"
    return f"{value:.{min(2 - int(f'{value:e}'.partition('e')[2]), 9)}f}"


def scaled(value: float, unit: str = "") -> str:
    """`25.4 k`, or `412 TFLOP/s`."""
    for prefix in ("", *"kMGTPEZY"):
        if abs(value) < 999.5 or prefix == "Y":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip()


def moment(unix: float | None) -> str:
    if unix is None or not 0 <= unix < _LAST_MOMENT:
        return "an unknown time"
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix))


def figures(summary: Summary) -> list[Figure]:
    """The headline figures that were measured."""
    goodput = summary.goodput
    cost = summary.cost
    runtime = _ratio("Runtime goodput", goodput.runtime, "of the time with enough nodes went into kept steps", TIME)
    if summary.status != "failed" and not (summary.steps.completed or summary.steps.lost):
        runtime = runtime._replace(meaning="no training step has been seen", rating=None)
    rows = [runtime, _ratio("Scheduling goodput", goodput.scheduling, "of the wall time had enough nodes", TIME)]
    if achieved := _flops(summary):
        rows.append(_ratio("MFU", goodput.program, achieved, MFU))
    if goodput.overall is not None:
        rows.append(_ratio("Overall goodput", goodput.overall, "runtime goodput x scheduling goodput x MFU", OVERALL))
    if (tokens := summary.tokens) and tokens.per_second:
        meaning = f"while training; {scaled(tokens.total)} tokens in all"
        rows.append(Figure("Tokens per second", scaled(tokens.per_second), meaning))
    if cost.total is not None and cost.money:
        brief = amount if cost.total < 1e6 else scaled
        wasted = brief(cost.total - cost.money["productive"])
        rows.append(Figure("Cost", brief(cost.total), f"of which {wasted} was not spent on kept steps"))
    return rows


def _ratio(name: str, ratio: float | None, meaning: str, scale: Scale) -> Figure:
    return Figure(name, percent(ratio), meaning, rate(ratio, scale))


def outcome(summary: Summary) -> str:
    lost = "an unknown number lost" if summary.steps.lost is None else f"{summary.steps.lost:,} lost"
    return (
        f"{plural(summary.steps.completed, 'step')} ({lost}) in {format_duration(summary.wall_seconds)}, "
        f"{plural(summary.attempts, 'attempt')}, {plural(len(digest.all_incidents(summary)), 'incident')}"
    )


def _flops(summary: Summary) -> str | None:
    if (flops := summary.flops) is None:
        return None
    achieved = scaled(flops.per_second, "FLOP/s")
    if flops.peak is None:
        return f"{achieved}; the device's peak is unknown"
    kind = {"measured": "a measured peak", "given": "a given peak"}.get(flops.peak_source or "", "a peak")
    return f"{achieved}, against {kind} of {scaled(flops.peak, 'FLOP/s')}"


def costs(summary: Summary) -> str:
    cost = summary.cost
    text = f"{amount(cost.total_gpu_hours)} GPU-hours"
    if cost.basis == "ranks":
        text += " (no node has GPUs, so a rank counts as one)"
    if cost.total is not None:
        text += f"; {amount(cost.total)} at {amount(cost.gpu_hour_price)} per GPU-hour"
    for value, unit in ((cost.per_step, "per kept step"), (cost.per_million_tokens, "per million tokens")):
        text += "" if value is None else f", {amount(value)} {unit}"
    return text


def gain(advice: Advice, summary: Summary) -> str:
    text = f"saves {'up to' if advice.at_most else 'about'} {format_duration(advice.seconds)}"
    if advice.money is not None:
        text += f" (worth {amount(advice.money)})"
    if advice.runtime is not None:
        return f"{text}, for a runtime goodput of {percent(advice.runtime)}"
    return f"{text}, {percent(advice.seconds / summary.wall_seconds)} of the wall time"


def roles(summary: Summary) -> list[tuple[str, str]]:
    return [
        (
            name,
            f"runtime goodput {percent(role.goodput.runtime)}; {plural(role.replicas, 'replica')}, "
            f"{plural(len(role.incidents), 'incident')}, {amount(role.cost.total_gpu_hours)} GPU-hours"
            + ("; it shows no token counters" if role.goodput.runtime is None else "")
            + (f"; {role.tokens.total:,.0f} tokens" if role.tokens else "")
            + ("; failed and no longer restarted" if role.status == "failed" != summary.status else ""),
        )
        for name, role in (summary.roles or {}).items()
    ]


def rl(summary: Summary) -> list[tuple[str, str]]:
    """The name and the words for each thing that was recorded."""
    if (found := summary.rl) is None:
        return []
    seconds = dict(found.seconds)
    starved = seconds.pop("starved")
    rows = [
        ("Time", ", ".join(f"{label(name)} {format_duration(spent)}" for name, spent in seconds.items() if spent)),
        (
            "Trainer waited",
            f"{format_duration(starved)} for rollouts, {percent(starved / (summary.wall_seconds or 1))} of its time",
        ),
        ("Rollouts", ", ".join(f"{count:,.0f} {fate}" for fate, count in found.rollouts.items() if count is not None)),
    ]
    for name, mean in (("Reward", found.reward), ("Staleness", found.staleness), ("Log-prob gap", found.logprob_gap)):
        if mean:
            rows.append((name, f"{mean.first:.3g} at first, {mean.recent:.3g} recently, {mean.overall:.3g} overall"))
    return [row for row in rows if row[1]]


def calls(summary: Summary) -> dict[str, float]:
    """A Ray job's time in each class of actor, and in those of its methods that took 1% of the class's."""
    rows = {}
    for name, actor in (summary.actors or {}).items():
        rows[name] = actor.seconds
        rows |= {f"{name}.{call}": seconds for call, seconds in actor.calls.items() if seconds >= actor.seconds / 100}
    return rows
