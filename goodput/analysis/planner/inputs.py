"""The planner's inputs: given, measured from the ledgers of earlier runs, or published; and which each was."""

import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import msgspec

from goodput.analysis.fleet import scorecard
from goodput.analysis.fleet.record import DAY, RunRecord
from goodput.analysis.planner.trace import FaultTrace
from goodput.errors import UsageError
from goodput.utils.console import plural
from goodput.utils.values import RawValue, flag_of, int_in_range, parse_duration

MOST_NODES = 200_000
_LONGEST = 3650 * DAY

# A drill breaks a job many times in a minute. Its costs are worth having, and its rates are not.
LEAST_NODE_DAYS = 1.0


class Input(msgspec.Struct):
    """The value of one input, and where it comes from."""

    value: float | bool
    unit: str
    source: Literal["given", "measured", "default"]
    samples: int | None = None
    """How many observations a measured value stands on."""


class Spec(NamedTuple):
    """The flag and the default of one input."""

    parse: Callable[[str], float]
    metavar: str
    unit: str
    help: str
    default: str | None
    """None if there is none, or it follows from other inputs."""


def _time(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least <= (seconds := parse_duration(text)) <= _LONGEST:
            raise ValueError(f"expected from {least:g} s to {_LONGEST / DAY:.0f} days")
        return seconds

    return parse


def _rate(text: str) -> float:
    if not re.fullmatch(r"(\d{1,18}\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text.strip(), re.ASCII):
        raise ValueError("expected a number such as 6.5, or 0")
    return float(text)


def _yes(text: str) -> bool:
    if (word := text.strip().lower()) not in ("yes", "no"):
        raise ValueError("expected yes or no")
    return word == "yes"


def _input(spec: Spec) -> Any:
    return field(metadata={"spec": spec})


def _number(least: int, unit: str, summary: str, default: str | None = None, most: int = MOST_NODES) -> Any:
    return _input(Spec(int_in_range(least, most), "N", unit, summary, default))


def _seconds(summary: str, default: str | None, least: float = 0) -> Any:
    return _input(Spec(_time(least), "DURATION", "s", summary, default))


def _frequency(unit: str, summary: str, default: str) -> Any:
    return _input(Spec(_rate, "RATE", unit, f"{summary}, {unit}", default))


@dataclass(frozen=True)
class Inputs:
    """All the inputs of a plan."""

    nodes: int = _number(1, "nodes", "nodes that train, without the spares")
    min_nodes: int = _number(1, "nodes", "fewest nodes that the job may shrink to (default: it does not shrink)")
    cluster_nodes: int = _number(
        1, "nodes", "nodes in the cluster (default: those in the trace; without one, unlimited)"
    )
    domain_nodes: int = _number(1, "nodes", "nodes in each rack or NVLink domain", "1")
    node_multiple: int = _number(1, "nodes", "nodes in a block of the job, which must be in one domain", "1")
    duration: float = _seconds("wall time of the run; with --trace, the default is the trace's length", "30d", least=1)
    failure_rate: float = _frequency("per 1,000 node-days", "failures that need a node replaced", "6.5")
    domain_failure_rate: float = _frequency("per 1,000 domain-days", "outages of a whole domain", "0")
    crash_rate: float = _frequency("per 1,000 node-days", "failures that need only a restart", "0")
    planned_rate: float = _frequency("per day", "planned stops, each with a save and a requeue", "0")
    repair_time: float = _seconds("mean time to repair a failed node", "1d")
    domain_repair_time: float = _seconds("mean length of a domain's outage", "1h")
    rejoin: bool = _input(
        Spec(_yes, "yes|no", "", "whether a repaired node rejoins the job as a spare; under Slurm, give no", "yes")
    )
    step_time: float = _seconds("time of one training step", "10s", least=0.001)
    detection_time: float = _seconds("time from a failure until it is noticed", "30s")
    restart_time: float = _seconds("time from noticing a failure until steps run on the same nodes", "2m")
    in_place_time: float = _seconds("time from noticing a failure until steps run in a restart in place", "10s")
    in_place_percent: int = _number(0, "%", "share of the restarts on the same nodes that are in place", "0", most=100)
    standby_time: float = _seconds("time from noticing a failure until steps run on standbys", "10s")
    standby_percent: int = _number(0, "%", "share of all restarts and failovers that use standbys", "0", most=100)
    failover_time: float = _seconds("time from noticing a failure until steps run on a spare or fewer nodes", "3m")
    queue_time: float = _seconds("time from a requeue until the next allocation", "5m")
    launch_time: float = _seconds("time from an allocation until steps run, loading a checkpoint included", "10m")
    snapshot_stall: float = _seconds("time for which a snapshot holds up training", "1s")
    checkpoint_time: float = _seconds("time to write or read a checkpoint", "30s")
    checkpoint_stall: float = _seconds(
        "time for which a checkpoint holds up the checkpoint-and-requeue baseline (default: --checkpoint-time)", None
    )
    seed: int = _number(0, "", "seed of the random faults", "0", most=2**32 - 1)
    spares: int | None = _number(0, "nodes", "spares to hold (default: the best)")
    snapshot_every: int | None = _number(1, "steps", "steps between snapshots (default: the best)", most=10**9)
    checkpoint_every: float | None = _seconds("time between checkpoints (default: the best)", None, least=0.001)


SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Inputs)}
_IN_A_TRACE = ("failure_rate", "repair_time")


def parse(texts: Mapping[str, str]) -> dict[str, Input]:
    values = {name: RawValue(text, flag_of(name)).parsed(SPECS[name].parse) for name, text in texts.items()}
    return {name: Input(value, SPECS[name].unit, "given") for name, value in values.items()}


def settle(
    given: Mapping[str, Input], measured: Mapping[str, Input], trace: FaultTrace | None
) -> tuple[Inputs, dict[str, Input]]:
    """The values to simulate with, and the list of them to show. What is given outranks what was measured."""
    listed = {
        name: Input(spec.parse(spec.default), spec.unit, "default") for name, spec in SPECS.items() if spec.default
    }
    listed |= measured
    if trace:
        if twice := [name for name in _IN_A_TRACE if name in given]:
            raise UsageError(f"{flag_of(twice[0])} cannot go with --trace, which has its own failures and repairs")
        listed["duration"] = Input(trace.seconds, SPECS["duration"].unit, "measured", trace.faults)
        listed["cluster_nodes"] = Input(trace.nodes, SPECS["cluster_nodes"].unit, "measured", trace.faults)
    listed |= given
    if "nodes" not in listed:
        raise UsageError("give the job's size, as in --nodes 64, or runs to measure, as in --from RUN_DIR")

    values: dict[str, Any] = dict.fromkeys(SPECS) | {name: each.value for name, each in listed.items()}
    derived = {
        "min_nodes": values["nodes"],
        "cluster_nodes": _ample_cluster(values),
        "checkpoint_stall": values["checkpoint_time"],
    }
    for name in derived.keys() - listed.keys():
        values[name], listed[name] = derived[name], Input(derived[name], SPECS[name].unit, "default")
    inputs = Inputs(**values)
    _check(inputs, trace)
    return inputs, {name: listed[name] for name in SPECS if name in listed and not (trace and name in _IN_A_TRACE)}


def _ample_cluster(values: Mapping[str, Any]) -> int:
    """Enough for the job, all the spares that could pay, and six deviations more than the usual number in repair."""
    nodes = values["nodes"]
    down = nodes * values["failure_rate"] / 1000 * min(values["repair_time"], values["duration"]) / DAY
    extra = down + 6 * math.sqrt(down) + 2 * math.sqrt(nodes) + 2
    width = values["domain_nodes"]
    if width > 1:  # a domain's nodes beyond its last block cannot work, and each broken node may idle a block
        block = min(values["node_multiple"], width)
        out = nodes / width * values["domain_failure_rate"] / 1000 * values["domain_repair_time"] / DAY
        extra = extra * block + nodes * (width % block) / (width - width % block)
        extra += width * math.ceil(1 + out + 6 * math.sqrt(out))
    return int(nodes + (values["spares"] or 0) + math.ceil(min(extra, MOST_NODES)))


def _check(inputs: Inputs, trace: FaultTrace | None) -> None:
    if inputs.min_nodes > inputs.nodes:
        raise UsageError(f"--min-nodes is {inputs.min_nodes}, which is more than the job's {inputs.nodes} nodes")
    if inputs.nodes % inputs.node_multiple:
        raise UsageError(f"--nodes {inputs.nodes} is no multiple of --node-multiple {inputs.node_multiple}")
    if 1 < inputs.domain_nodes < inputs.node_multiple:
        raise UsageError(f"a block of --node-multiple {inputs.node_multiple} does not fit in --domain-nodes")
    if inputs.domain_failure_rate and inputs.domain_nodes == 1:
        raise UsageError("--domain-failure-rate needs the size of a domain, as in --domain-nodes 18")
    domains, rest = divmod(inputs.cluster_nodes, inputs.domain_nodes)
    blocks = domains * (inputs.domain_nodes // inputs.node_multiple) + rest // inputs.node_multiple
    if inputs.domain_nodes > 1 and blocks * inputs.node_multiple < inputs.nodes <= inputs.cluster_nodes:
        raise UsageError(f"the cluster's domains hold only {plural(blocks, 'block')} of {inputs.node_multiple} nodes")
    if (held := inputs.nodes + (inputs.spares or 0)) > inputs.cluster_nodes:
        hint = "; a trace names only the nodes that failed, so give --cluster-nodes" if trace else ""
        raise UsageError(f"the job would hold {held:,} nodes, and the cluster has {inputs.cluster_nodes:,}{hint}")
    if trace and trace.nodes > inputs.cluster_nodes:
        raise UsageError(f"--cluster-nodes is {inputs.cluster_nodes}, but the trace names {trace.nodes:,} nodes")
    if trace and inputs.duration > trace.seconds:
        raise UsageError(f"--duration is longer than the trace, which ends after {trace.seconds / DAY:.4g} days")


def measure(records: Sequence[RunRecord]) -> dict[str, Input]:
    """Only what the runs have shown: a failure that never came has neither a rate nor a cost."""
    found: dict[str, Input] = {}

    def note(name: str, total: float, per: float, samples: int) -> None:
        if samples and per > 0:
            found[name] = Input(max(total, 0.0) / per, SPECS[name].unit, "measured", samples)

    def mean(name: str, values: Sequence[float]) -> None:
        note(name, math.fsum(values), len(values), len(values))

    if sizes := [record.size for record in records if record.size]:
        found["nodes"] = Input(statistics.median_high(sizes), SPECS["nodes"].unit, "measured", len(sizes))
    domains = scorecard.domain_scores(records)
    if domains and (width := max(each.nodes for each in domains)) > 1:  # a job may have only a part of the others
        found["domain_nodes"] = Input(width, SPECS["domain_nodes"].unit, "measured", len(domains))
    interruptions = [each for record in records for each in record.interruptions]
    if (worked := node_days(records)) >= LEAST_NODE_DAYS:
        failures = [each for each in interruptions if not each.event.planned and each.event.kind != "preemption"]
        taken_out = sum(max(len(each.was_active), 1) for each in failures if each.needs_node and not each.event.domains)
        outages = sum(each.outages for each in domains)
        note("domain_failure_rate", outages, sum(map(_domain_days, records)) / 1000, outages)
        crashes = sum(not each.needs_node for each in failures)
        stops = sum(each.event.kind == "preemption" and each.waited for each in interruptions)  # not a run's end
        note("failure_rate", taken_out, worked / 1000, taken_out)
        note("crash_rate", crashes, worked / 1000, crashes)
        note("planned_rate", stops, sum(record.seconds for record in records) / DAY, stops)
        mean("repair_time", scorecard.repair_times(records)[0])
    restarts, failovers = (scorecard.recoveries(records, moved=moved) for moved in (False, True))
    if on_standbys := [each for each in (*restarts, *failovers) if each.booked.standby]:
        count = len(restarts) + len(failovers)
        found["standby_percent"] = Input(round(100 * len(on_standbys) / count), "%", "measured", count)
    restarts, failovers = ([each for each in some if not each.booked.standby] for some in (restarts, failovers))
    in_place, others = (
        [each for each in restarts if (each.booked.restart == "in_place") is it] for it in (True, False)
    )
    if in_place:
        found["in_place_percent"] = Input(round(100 * len(in_place) / len(restarts)), "%", "measured", len(restarts))
    times = {"restart_time": others, "in_place_time": in_place, "failover_time": failovers, "standby_time": on_standbys}
    for name, recoveries in times.items():
        mean(name, [(each.booked.downtime_seconds or 0.0) - each.event.undetected for each in recoveries])
    mean("detection_time", scorecard.detection_times(records))
    mean("queue_time", [time for record in records for time in record.queues])
    mean("launch_time", [time for record in records for time in record.launches])
    mean("checkpoint_time", [time for record in records for time in record.checkpoint_writes])
    steps = sum(record.steps for record in records)
    snapshots = sum(record.snapshots for record in records)
    if (stepping := sum(record.step_seconds for record in records)) > 0:
        note("step_time", stepping, steps, steps)
    note("snapshot_stall", sum(record.stall_seconds for record in records), snapshots, snapshots)
    return found


def _domain_days(record: RunRecord) -> float:
    """A domain is at risk for as long as any of its nodes works."""
    seconds: dict[str, float] = {}
    for node, domain in record.domains.items():
        seconds[domain] = max(record.exposure.get(node, 0.0), seconds.get(domain, 0.0))
    return sum(seconds.values()) / DAY


def node_days(records: Sequence[RunRecord]) -> float:
    return sum(sum(record.exposure.values()) for record in records) / DAY
