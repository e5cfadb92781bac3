"""The few shapes of panel that the dashboards are made of."""

import re
from collections.abc import Mapping
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")

# The same as in the post-mortem.
COLOURS = {
    "#2a9d78": ("productive", "active"),
    "#4f83dc": ("startup", "start"),
    "#b9a58a": ("waiting",),
    "#45b8d6": ("data",),
    "#8f72d8": ("checkpoint", "stop"),
    "#d96fb4": ("straggler", "warm_up"),
    "#df4f57": ("lost_work", "lost"),
    "#ec8f3a": ("detection", "drained"),
    "#e3c140": ("restart",),
    "#9dbb4a": ("restore",),
    "#98a2b3": ("other", "spare"),
}

Queries = Mapping[str, str]
"""PromQL by legend."""


def _panel(panel: Any, title: str, about: str, unit: str, queries: Queries, *, instant: bool = False) -> Any:
    """The SDK's panel builders have these methods in common, and no common base."""
    panel.title(title).description(about).datasource(SOURCE).unit(unit)
    for letter, (legend, expr) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expr).legend_format(legend)
        if isinstance(panel, table.Panel):
            query.format(PromQueryFormat.TABLE)
        panel.with_target(query.instant() if instant else query.range())
    if queries.keys() & {"{{category}}", "{{part}}", "{{state}}"}:
        for colour, names in COLOURS.items():
            fixed = model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})
            panel.with_override(model.MatcherConfig("byNames", {"mode": "include", "names": names}), [fixed])
    return panel


def _thresholds(base: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    levels = [model.Threshold(value, colour) for value, colour in ((None, base), *steps)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(levels)


def _last() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _legend(*, shown: bool = True) -> common.VizLegendOptions:
    legend = common.VizLegendOptions().display_mode(style.LegendDisplayMode.LIST)
    return legend.placement(style.LegendPlacement.BOTTOM).show_legend(shown)


def _tooltip() -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)


def figure(title: str, about: str, unit: str, expr: str, base: str = "text", *steps: tuple[float, str]) -> Any:
    """The last value in the range, so that a run that has ended still shows one."""
    panel = _panel(stat.Panel(), title, about, unit, {title: expr}).span(4).height(4).no_value("n/a")
    return panel.reduce_options(_last()).graph_mode(style.BigValueGraphMode.NONE).thresholds(_thresholds(base, *steps))


def total(title: str, about: str, unit: str, expr: str) -> Any:
    """For a query that itself spans the range."""
    panel = _panel(stat.Panel(), title, about, unit, {title: expr}, instant=True).span(4).height(4).no_value("n/a")
    return panel.reduce_options(_last()).graph_mode(style.BigValueGraphMode.NONE).thresholds(_thresholds("text"))


def lines(title: str, about: str, unit: str, queries: Queries, *, stacked: bool = False) -> Any:
    panel = _panel(timeseries.Panel(), title, about, unit, queries).span(8).height(8)
    panel.legend(_legend()).tooltip(_tooltip()).show_points(style.VisibilityMode.NEVER)
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    if unit == "percentunit":
        panel.min(0).axis_soft_max(1)
    if stacked:
        panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL)).fill_opacity(70).line_width(0)
    return panel


def bars(title: str, about: str, unit: str, legend: str, expr: str) -> Any:
    queries = {legend: f"sort_desc({expr})"}
    panel = _panel(bargauge.Panel(), title, about, unit, queries, instant=True).span(8).height(8).min(0)
    panel.orientation(style.VizOrientation.HORIZONTAL).display_mode(style.BarGaugeDisplayMode.BASIC)
    panel.display_name(re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", legend))  # else a lone bar has no name
    return panel.reduce_options(_last()).legend(_legend(shown=False)).thresholds(_thresholds("blue"))


def states(title: str, about: str, legend: str, expr: str, names: Mapping[int, tuple[str, str]]) -> Any:
    """`names` gives the text and colour of each value."""
    panel = _panel(statetimeline.Panel(), title, about, "none", {legend: expr}).span(8).height(8)
    results = {str(value): model.ValueMappingResult(text=text, color=colour) for value, (text, colour) in names.items()}
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
    return panel.mappings([model.ValueMap(options=results)]).legend(_legend(shown=False)).tooltip(_tooltip())


def rows(title: str, about: str, expr: str, value: str | None = None, unit: str = "none") -> Any:
    """A row for each series, with its labels as columns. `value` names the column of its value, if that matters.

    The unit also applies to any label that reads as a number.
    """
    panel = _panel(table.Panel(), title, about, unit, {"": expr}, instant=True).span(8).height(8).no_value("none")
    options = {"excludeByName": {"Time": True, "Value": not value}, "renameByName": {"Value": value or ""}}
    return panel.show_header(True).with_transformation(model.DataTransformerConfig(id_val="organize", options=options))
