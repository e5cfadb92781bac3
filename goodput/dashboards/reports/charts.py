"""The geometry of the post-mortem's charts, which share one axis of time. Pure; the template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import NamedTuple

from goodput.dashboards.reports import digest
from goodput.ledger.accounting.summary import Summary
from goodput.ledger.accounting.time import TimeAccounting
from goodput.ledger.events import CodeComparison
from goodput.utils.values import format_duration

WIDTH = 1000
LEFT = 84
RIGHT = 984
PLOT_HEIGHT = 104
_LANES = 12
_MOST_BREAKS = 30
_THINNEST = 1.0
_LARGEST = 1e30  # a diverging loss is still finite, and its range need not be
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


class Tick(NamedTuple):
    """A label on an axis."""

    at: float
    label: str


class Bar(NamedTuple):
    """A stretch of time in a lane of the timeline."""

    x: float
    width: float
    style: str
    title: str


class Mark(NamedTuple):
    """An incident on the time axis."""

    x: float
    number: int
    labelled: bool


class Plot(NamedTuple):
    """A line over time, as an SVG path."""

    title: str
    path: str
    ticks: list[Tick]
    notes: Sequence[Tick] = ()
    """Along the time axis."""


class Curves(NamedTuple):
    """The losses of an update's trial, over its steps."""

    old: str
    new: str
    ticks: list[Tick]
    steps: list[Tick]


class Timeline(NamedTuple):
    """All the charts of a post-mortem."""

    ticks: list[Tick]
    marks: list[Mark]
    lanes: list[tuple[str, list[Bar]]]
    plots: list[Plot]
    nodes_left_out: int


@dataclass(frozen=True)
class _Clock:
    began: float
    seconds: float

    def x(self, time: float | None) -> float:
        """None is now."""
        share = 1 if time is None else min(max((time - self.began) / self.seconds, 0), 1)
        return round(LEFT + (RIGHT - LEFT) * share, 1)

    def bar(self, began: float, ended: float | None, style: str, title: str) -> Bar:
        length = (self.began + self.seconds if ended is None else ended) - began
        width = round(max(self.x(ended) - self.x(began), _THINNEST), 1)
        return Bar(self.x(began), width, style, f"{title}, {format_duration(max(length, 0))}")

    def ticks(self) -> list[Tick]:
        name, unit = next((each for each in _TIME_UNITS if self.seconds >= 4 * each[1]), _TIME_UNITS[-1])
        values = round_values(0, self.seconds / unit, 9)
        return [Tick(self.x(self.began + v * unit), f"{v:g} {name}") for v in values if v * unit <= self.seconds]


def round_values(low: float, high: float, about: int) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    rough = max(high - low, abs(high) * 1e-3, 1e-12) / about
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    first = math.floor(low / spacing)
    return [index * spacing for index in range(first, max(math.ceil(high / spacing), first + 1) + 1)]


def timeline(accounting: TimeAccounting, summary: Summary) -> Timeline | None:
    if not accounting.history.attempts or summary.wall_seconds <= 0:
        return None
    clock = _Clock(summary.began, summary.wall_seconds)
    spans = accounting.pool.spans
    points = accounting.history.points
    attempts = [
        clock.bar(each.began, each.ended, "attempt", f"Attempt {each.number} at world size {each.world_size:,}")
        for each in accounting.history.attempts
    ]
    nodes = [
        (name, [clock.bar(span.began, span.ended, span.state, f"{name}: {span.state}") for span in spans[name]])
        for name in digest.notable_nodes(spans, _LANES)
    ]
    plots = []
    if accounting.steps_done:
        plots.append(_plot("Step", [(clock.x(point.time), point.step) for point in points]))
    if any(point.loss is not None for point in points):
        breaks = len(attempts) <= _MOST_BREAKS  # where steps stop, unless that would leave only dots
        losses = [(clock.x(p.time), p.loss) for p in points if p.loss is not None or (p.corner and breaks)]
        plots.append(_plot("Loss", losses)._replace(notes=_spikes(clock, summary)))
    return Timeline(
        clock.ticks(), _marks(clock, summary), [("Attempts", attempts), *nodes], plots, len(spans) - len(nodes)
    )


def curves(comparison: CodeComparison | None) -> Curves | None:
    losses = comparison.losses if comparison else []
    if all(old is None and new is None for _, old, new in losses):
        return None
    first = losses[0][0]
    last = max(losses[-1][0], first + 1)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - first) / (last - first), 1)

    old = [(x(step), loss) for step, loss, _ in losses]
    new = [(x(step), loss) for step, _, loss in losses]
    paths, ticks = _lines(old, new)
    steps = [step for step in round_values(first, last, 9) if first <= step <= last and step.is_integer()]
    return Curves(paths[0], paths[1], ticks, [Tick(x(step), f"{step:,.0f}") for step in steps])


def _spikes(clock: _Clock, summary: Summary) -> list[Tick]:
    """Each with the cost of the rollback that followed it, if one did."""
    notes = []
    incidents = [each for each in summary.incidents if each.kind in ("loss_spike", "rollback")]
    for spike, after in zip_longest(incidents, incidents[1:]):
        if spike.kind == "loss_spike":
            cost = sum((after.seconds or {}).values()) if after and after.kind == "rollback" else None
            outcome = "not rolled back" if cost is None else f"rolled back, for {format_duration(cost)}"
            notes.append(Tick(clock.x(spike.time), f"spike at step {spike.step or 0:,}: {outcome}"))
    return notes


def _marks(clock: _Clock, summary: Summary) -> list[Mark]:
    places = [clock.x(incident.time) for incident in summary.incidents]
    roomy = all(after - before >= 18 for before, after in pairwise(places))
    return [Mark(x, number, roomy) for number, x in enumerate(places, 1)]


def _plot(title: str, points: Sequence[tuple[float, float | None]]) -> Plot:
    (path,), ticks = _lines(points)
    return Plot(title, path, ticks)


def _lines(*lines: Sequence[tuple[float, float | None]]) -> tuple[list[str], list[Tick]]:
    """A path for each, and the ticks of the scale that they share."""

    def bounded(value: float) -> float:
        return min(max(value, -_LARGEST), _LARGEST)

    values = [bounded(value) for points in lines for _, value in points if value is not None]
    grid = round_values(min(values), max(values), 4)

    def y(value: float) -> float:
        return round(PLOT_HEIGHT * (grid[-1] - value) / (grid[-1] - grid[0]), 1)

    def path(points: Sequence[tuple[float, float | None]]) -> str:
        parts = []
        drawing = False
        for x, value in points:
            if value is not None:
                parts.append(f"L{x} {y(bounded(value))}" if drawing else f"M{x} {y(bounded(value))}h0")
            drawing = value is not None
        return "".join(parts)

    ticks = [Tick(y(value), f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}") for value in grid]
    return list(map(path, lines)), ticks
