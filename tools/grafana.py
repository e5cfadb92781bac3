"""Build the Grafana dashboards that the package ships: python -m tools.grafana"""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from goodput.dashboards.grafana import STACK
from tools.panels import SOURCE, bars, figure, lines, rows, states, total

RUN = 'run="$run"'
GPU = 'run="$run", node=~"$node"'
RUNS = 'run=~"$run"'
FAILURES = 'kind!~"straggler|preemption|drain|rollback|loss_spike|update"'
RATIO = "percentunit"

Sections = Mapping[str, Sequence[Any]]


def own(name: str, *matchers: str) -> str:
    return f"goodput_{name}{{{', '.join([RUN, *matchers])}}}"


def gpu(name: str) -> str:
    return f"goodput_gpu_{name}{{{GPU}}}"


def fleet(name: str, *matchers: str) -> str:
    return f"goodput_{name}{{{', '.join([RUNS, *matchers])}}}"


def last(series: str) -> str:
    """Of a run that has ended, too."""
    return f"last_over_time({series}[$__range])"


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def spread(series: str) -> dict[str, str]:
    """Three lines, however many GPUs there are."""
    return {"highest": f"max({series})", "mean": f"avg({series})", "lowest": f"min({series})"}


def alerts(selector: str) -> Any:
    firing = f'max by (alertname, run, severity) (ALERTS{{alertstate="firing", {selector}}})'
    return rows("Alerts", "Firing now, if Prometheus has goodput's rules.", firing)


def job() -> Sections:
    steps, stall = rate(own("steps_done_total")), rate(own("snapshot_stall_seconds_total"))
    newest = last(own("incident_timestamp_seconds"))
    return {
        "Now": [
            figure(
                "Runtime goodput",
                "Share of the time with enough nodes that went into kept steps.",
                RATIO,
                own("runtime_ratio"),
                "red",
                (0.8, "orange"),
                (0.9, "green"),
            ),
            figure(
                "Scheduling goodput",
                "Share of the wall time with enough nodes.",
                RATIO,
                own("scheduling_ratio"),
                "red",
                (0.8, "orange"),
                (0.9, "green"),
            ),
            figure(
                "MFU", "Model FLOPs over the peak, in productive time (program goodput).", RATIO, own("program_ratio")
            ),
            figure("Step", "Completed steps.", "locale", own("step")),
            figure("Tokens per second", "Over all productive time.", "short", own("tokens_per_second")),
            figure("Cost", "At --gpu-hour-price, spares included.", "short", f"sum({own('cost')})"),
        ],
        "Where the time goes": [
            lines(
                "Goodput",
                "Since the first launch.",
                RATIO,
                {name: own(f"{name}_ratio") for name in ("runtime", "scheduling", "program", "overall")},
            ),
            lines(
                "Time by category",
                "A step is counted once a snapshot covers it, so this comes in bursts and can pass 100%.",
                RATIO,
                {"{{category}}": rate(own("seconds_total"))},
                stacked=True,
            ),
            bars(
                "Time lost",
                "Since the first launch, as in the report.",
                "s",
                "{{category}}",
                last(own("provisional_seconds", 'category!="productive"')) + " > 0",
            ),
        ],
        "Progress": [
            lines("Steps", "Falls back at a rollback.", "locale", {n: own(n) for n in ("step", "checkpoint_step")}),
            lines("Loss", "The newest that the script recorded.", "none", {"loss": own("loss")}),
            lines("Step time", "Of the newest steps.", "s", {"step": own("step_seconds")}),
            lines("Tokens per second", "Of the newest steps.", "short", {"tokens": own("recent_tokens_per_second")}),
            lines("MFU", "Of the newest steps.", RATIO, {"MFU": own("recent_program_ratio")}),
            bars("Device time", "In the newest profile.", RATIO, "{{activity}}", last(own("device_time_ratio"))),
        ],
        "Saving": [
            lines(
                "Work at risk",
                "Productive time that no snapshot, or no checkpoint, holds.",
                "s",
                {tier: own(f"{tier}_lag_seconds") for tier in ("snapshot", "checkpoint")},
            ),
            lines(
                "Snapshots",
                "The age of the newest, and the stall that they add to an average step.",
                "s",
                {"age": f"time() - {own('snapshot_timestamp_seconds')}", "stall a step": f"{stall} / ({steps} > 0)"},
            ),
            lines("Checkpoint writes", "Slow storage shows here.", "s", {"write": own("checkpoint_write_seconds")}),
        ],
        "Incidents": [
            bars("Incidents", "Since the first launch.", "none", "{{kind}}", last(own("incidents_total")) + " > 0"),
            bars("What they cost", "By part of the recovery.", "s", "{{part}}", last(own("incident_seconds_total"))),
            lines(
                "Recovery time",
                "From a failure until steps ran again: the mean since the first launch.",
                "s",
                {"mean": f"{own('recovery_seconds_sum')} / ({own('recovery_seconds_count')} > 0)"},
            ),
            rows(
                "Newest of each kind",
                "`goodput report` has them all, with their evidence.",
                f"time() - topk by (kind) (1, max by (kind, cause, node, action) ({newest}))",
                "ago",
                "s",
            ),
            lines(
                "Stalls",
                "Idle for longer than usual. A stall becomes an incident only if it lasts.",
                "none",
                {"stalled now": own("stalled"), "stalls so far": own("stalls_total")},
            ),
            alerts(RUN),
        ],
        "RL and roles": [
            lines("Goodput by role", "Runtime goodput.", RATIO, {"{{role}}": own("role_runtime_ratio")}),
            lines("Replicas up", "Running now.", "none", {"{{role}}": own("role_replicas_up")}),
            bars("RL time", "Summed over replicas.", "s", "{{activity}}", last(own("rl_seconds"))),
            lines("Rollouts", "A second.", "short", {"{{fate}}": rate(own("rl_rollouts_total"))}).span(6),
            lines("Reward", "Of the newest steps.", "none", {"reward": own("rl_reward")}).span(6),
            lines("Staleness", "Steps by which rollouts lag.", "none", {"steps": own("rl_staleness_steps")}).span(6),
            lines("Log-prob gap", "Sampler against trainer.", "none", {"gap": own("rl_logprob_gap")}).span(6),
            lines(
                "Ray actors",
                "The share of time for which an actor of each class is in each of its methods.",
                RATIO,
                {"{{actor}}.{{call}}": rate(own("call_seconds_total"))},
            ).span(24),
        ],
    }


def nodes() -> Sections:
    def count_of(state: str) -> str:
        return own("nodes", f'state="{state}"')

    codes = {1: ("spare", "#98a2b3"), 2: ("drained", "#ec8f3a"), 3: ("lost", "#df4f57")}
    coded = " or ".join(f"{code} * " + own("node_info", f'state="{name}"') for code, (name, _) in codes.items())
    return {
        "Now": [
            figure("Active nodes", "Those with ranks.", "none", count_of("active")),
            figure("Spares", "Standing by.", "none", count_of("spare"), "orange", (1, "green")),
            figure("Lost or drained", "Out of use.", "none", "sum(" + own("nodes", 'state=~"lost|drained"') + ")"),
            figure("Faulty GPUs", "By NVML.", "none", f"sum({gpu('fault')})", "green", (1, "red")),
            figure("Hottest GPU", "Its die.", "celsius", f"max({gpu('temperature_celsius')})", "text", (85, "red")),
            figure("Power", "Of all GPUs.", "watt", f"sum({gpu('power_watts')})"),
        ],
        "Nodes": [
            lines("Nodes by state", "As the leader sees them.", "none", {"{{state}}": own("nodes")}, stacked=True),
            states("Nodes without ranks", "The 16 that changed last.", "{{node}}", f"max by (node) ({coded})", codes),
            lines(
                "Straggling", "Share of a step spent waiting for a slow rank.", RATIO, {"wait": own("straggler_ratio")}
            ),
        ],
        "GPU load": [
            lines("Utilisation", "A hung rank can read 100%.", RATIO, spread(gpu("utilization_ratio"))),
            lines("Tensor activity", "On GPUs that measure it.", RATIO, spread(gpu("tensor_active_ratio"))),
            lines("Memory", "In use.", RATIO, spread(f"{gpu('memory_used_bytes')} / {gpu('memory_size_bytes')}")),
            lines("Power", "Of one GPU.", "watt", spread(gpu("power_watts"))),
            lines("Temperature", "Of the die.", "celsius", spread(gpu("temperature_celsius"))),
            lines("Clock", "Of the SMs.", "hertz", spread(gpu("clock_hertz"))),
        ],
        "GPU health": [
            lines("Throttled GPUs", "By reason.", "none", {"{{reason}}": f"sum by (reason) ({gpu('throttled')})"}),
            bars(
                "Slowest clocks",
                "Against each GPU's highest. A straggler is often among these.",
                RATIO,
                "{{node}} GPU {{gpu}}",
                f"bottomk(10, max by (node, gpu) ({gpu('clock_hertz')} / {gpu('max_clock_hertz')}))",
            ),
            rows("Faults", "GPUs that must not be used.", f"max by (node, gpu, cause) ({last(gpu('fault'))}) == 1"),
            rows(
                "Xid events",
                "Since each agent started.",
                f"sum by (node, gpu, xid) ({last(gpu('xid_events_total'))})",
                "count",
            ),
            lines(
                "Errors",
                "In all GPUs.",
                "cps",
                {
                    name.replace("_", " "): f"sum({rate(gpu(f'{name}_errors_total'))})"
                    for name in ("ecc_corrected", "ecc_uncorrected", "nvlink")
                },
            ),
            rows(
                "Remapped rows", "Failing memory.", f"topk(10, max by (node, gpu) ({gpu('remapped_rows')}) > 0)", "rows"
            ),
        ],
    }


def across_runs() -> Sections:
    held = "sum(" + last(fleet("provisional_seconds", 'category!="waiting"')) + ")"
    failures, gpu_time = f"sum({last(fleet('incidents_total', FAILURES))})", last(fleet("held_gpu_seconds"))
    productive = last(fleet("held_gpu_seconds", 'category="productive"'))
    recoveries = {name: f"sum({last(fleet(f'recovery_seconds_{name}'))})" for name in ("sum", "count")}
    blamed = fleet("incident_timestamp_seconds", FAILURES, 'node!=""')
    return {
        "Every run seen in the range, since its first launch": [
            total("Runs", "Live or ended.", "none", f"count({last(fleet('step'))})"),
            total("Useful GPU time", "Share that went into kept steps.", RATIO, f"sum({productive}) / sum({gpu_time})"),
            total("GPU-hours", "Spares included.", "short", f"sum({gpu_time}) / 3600"),
            total("Cost", "Of the runs that have a price.", "short", f"sum({last(fleet('cost'))})"),
            total("Between failures", "Mean running time of a job per failure.", "s", f"{held} / ({failures} > 0)"),
            total("Recovery", "Mean time to steps again.", "s", f"{recoveries['sum']} / ({recoveries['count']} > 0)"),
        ],
        "Runs": [
            lines("Runtime goodput", "Since each run's first launch.", RATIO, {"{{run}}": fleet("runtime_ratio")}),
            lines("MFU", "Over productive time.", RATIO, {"{{run}}": fleet("program_ratio")}),
            lines("Active nodes", "By run.", "none", {"{{run}}": fleet("nodes", 'state="active"')}, stacked=True),
            lines("Spares", "By run.", "none", {"{{run}}": fleet("nodes", 'state="spare"')}),
            bars(
                "Wasted GPU-hours",
                "The ten runs with most.",
                "short",
                "{{run}}",
                "topk(10, sum by (run) (" + last(fleet("held_gpu_seconds", 'category!="productive"')) + ") / 3600)",
            ),
            alerts(f'{RUNS}, run_id!=""'),
        ],
        "Causes": [
            bars("GPU-hours", "By category.", "short", "{{category}}", f"sum by (category) ({gpu_time}) / 3600 > 0"),
            bars("Incidents", "By kind.", "none", "{{kind}}", f"sum by (kind) ({last(fleet('incidents_total'))}) > 0"),
            bars(
                "Nodes blamed most",
                "As far as scrapes caught them. `goodput fleet` counts from the ledgers.",
                "none",
                "{{node}}",
                f"topk(10, sum by (node) (changes({blamed}[$__range]) + 1))",
            ),
        ],
    }


def variable(name: str, series: str, *, several: bool) -> dashboard.QueryVariable:
    query = f"label_values({series}, {name})"
    built = dashboard.QueryVariable(name).label(name.capitalize()).datasource(SOURCE).query(query).definition(query)
    built.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(model.VariableSort.NATURAL_ASC)
    if several:
        built.multi(True).include_all(True).all_value(".+").current(model.VariableOption(text="All", value="$__all"))
    return built


def board(name: str, title: str, since: str, sections: Sections, *variables: dashboard.QueryVariable) -> str:
    incidents = (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(SOURCE)
        .enable(True)
        .icon_color("red")
        .expr(f"1000 * goodput_incident_timestamp_seconds{{{RUNS if name == 'fleet' else RUN}}}")
        .use_value_for_time(True)
        .title_format("{{kind}} ({{cause}})")
        .text_format("{{run}} {{node}}: {{action}}")
        .tag_keys("kind")
    )
    others = dashboard.DashboardLink("goodput").type(model.DashboardLinkType.DASHBOARDS).tags(["goodput"])
    built = (
        dashboard.Dashboard(f"goodput: {title}")
        .uid(f"goodput-{name}")
        .tags(["goodput"])
        .time(f"now-{since}", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True).include_vars(name != "fleet"))
        .annotation(incidents)
        .variables([dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"), *variables])
    )
    # The SDK would tuck both into a menu.
    incidents.build().placement = others.build().placement = None  # type: ignore[assignment]
    ids = count(1)
    for heading, panels in sections.items():
        built.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)))
    return json.dumps(built.build(), cls=JSONEncoder, sort_keys=True, indent=1) + "\n"


def build() -> dict[str, str]:
    run, runs = (variable("run", "goodput_step", several=several) for several in (False, True))
    node = variable("node", own("gpu_info"), several=True)
    return {
        "goodput-job.json": board("job", "job", "6h", job(), run),
        "goodput-nodes.json": board("nodes", "nodes and GPUs", "6h", nodes(), run, node),
        "goodput-fleet.json": board("fleet", "fleet", "7d", across_runs(), runs),
    }


if __name__ == "__main__":
    for file, text in build().items():
        (STACK / "grafana" / "dashboards" / file).write_text(text)
