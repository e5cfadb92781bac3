"""The Prometheus endpoints: the leader's for the job, and each agent's for its own GPUs, so that no scrape grows.

Every series of the job comes from the ledger, so restarts add and reset nothing. A scrape reads running totals only:
its cost and its number of series do not grow with the run or its nodes.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from goodput.ledger.accounting.incidents import RECOVERY_BOUNDS
from goodput.ledger.accounting.nodes import HOUR
from goodput.ledger.accounting.time import TimeAccounting, runtime_goodput
from goodput.ledger.events import IncidentKind, NodeState
from goodput.monitors.gpu.readings import LIMITS, GpuReading

Samples = Iterable[tuple[str | Sequence[str], float | None]]
"""The value of each label, and the figure. What was not measured has no sample, rather than a zero."""

_INACTIVE_SHOWN = 16

# The field of a reading, its series, and what that means.
_GAUGES = (
    ("utilisation", "utilization_ratio", "Share of time in which any kernel ran. A hung rank can read 1."),
    ("tensor_activity", "tensor_active_ratio", "Share of time in which the tensor cores worked."),
    ("memory_used", "memory_used_bytes", "Memory in use."),
    ("memory_total", "memory_size_bytes", "Memory installed."),
    ("watts", "power_watts", "Power drawn."),
    ("celsius", "temperature_celsius", "Temperature of the die."),
    ("sm_hertz", "clock_hertz", "SM clock."),
    ("max_sm_hertz", "max_clock_hertz", "Highest SM clock."),
    ("rows_remapped", "remapped_rows", "Memory rows that have been replaced by spare ones."),
    ("remap_pending", "remap_pending", "1 if a remapping waits for a reset."),
    ("remap_failed", "remap_failed", "1 if a row could not be remapped."),
    ("nvlinks_up", "nvlinks_up", "NVLinks that are active."),
)
_COUNTERS = (
    ("joules", "energy_joules", "Energy used since the driver was loaded."),
    ("ecc_corrected", "ecc_corrected_errors", "Corrected memory errors since the driver was loaded."),
    ("ecc_uncorrected", "ecc_uncorrected_errors", "Uncorrectable memory errors since the driver was loaded."),
    ("nvlink_errors", "nvlink_errors", "Errors on all of its NVLinks."),
)


def gauge(name: str, meaning: str, value: float | None) -> Metric:
    return gauges(name, meaning, "", [((), value)])


def counter(name: str, meaning: str, value: float | None) -> Metric:
    return counters(name, meaning, "", [((), value)])


def gauges(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _fill(GaugeMetricFamily(f"goodput_{name}", meaning, labels=labels.split()), samples)


def counters(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _fill(CounterMetricFamily(f"goodput_{name}", meaning, labels=labels.split()), samples)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        if value is not None:
            family.add_metric([labels] if isinstance(labels, str) else labels, value)
    return family


@contextlib.contextmanager
def serve(collector: Collector, host: str, port: int) -> Iterator[int]:
    """Answer scrapes from background threads. Yields the port, which is chosen freely if given as 0."""
    registry = CollectorRegistry()
    registry.register(collector)
    server, _ = start_http_server(port, addr=host, registry=registry)

    def stop() -> None:
        server.shutdown()
        server.server_close()

    try:
        yield server.server_port
    finally:
        # `shutdown` waits out the server's half-second poll, which the job's exit need not.
        threading.Thread(target=stop, daemon=True).start()


class AccountingCollector(Collector):
    """Turns a run's accounting into series. `current` gives it on a scrape's thread, and keeps it still meanwhile."""

    def __init__(
        self,
        current: Callable[[], contextlib.AbstractContextManager[TimeAccounting]],
        checkpoint_every: float | None = None,
    ) -> None:
        self._current = current
        self._checkpoint_every = checkpoint_every

    def collect(self) -> list[Metric]:
        with self._current() as accounting:
            groups = _time, _work, _saves, _incidents, _nodes, _roles, _rl
            metrics = [each for group in groups for each in group(accounting)]
        return [
            *metrics,
            gauge("checkpoint_interval_seconds", "The value of --checkpoint-every.", self._checkpoint_every),
        ]


def _time(accounting: TimeAccounting) -> Iterator[Metric]:
    goodput = accounting.goodput()
    seconds = accounting.seconds()
    settled = accounting.settled_seconds()
    yield gauge("runtime_ratio", "Share of the time with enough nodes that went into kept steps.", goodput.runtime)
    yield gauge("scheduling_ratio", "Share of the wall time in which the job had its nodes.", goodput.scheduling)
    yield gauge("program_ratio", "Model FLOPs utilisation over productive time.", goodput.program)
    yield gauge("overall_ratio", "The product of scheduling, runtime and program goodput.", goodput.overall)
    yield counters("seconds", "Wall time whose category is settled.", "category", settled.items())
    unsettled = max(sum(seconds.values()) - sum(settled.values()), 0.0)
    yield gauge("unsettled_seconds", "Time that is not yet in goodput_seconds_total.", unsettled)
    yield gauges("provisional_seconds", "All wall time, as the report would book it now.", "category", seconds.items())


def _work(accounting: TimeAccounting) -> Iterator[Metric]:
    window = accounting.typical
    recent = accounting.recent()
    tokens = accounting.work.tokens()
    flops = accounting.work.flops()
    yield gauge("step", "Completed steps; falls back at a rollback.", accounting.step)
    yield counter("steps_done", "Steps done, those discarded later included.", accounting.steps_done)
    yield counter("steps_lost", "Steps that were done and then discarded.", accounting.steps_lost)
    yield gauge("step_timestamp_seconds", "When the newest step ended.", accounting.stepped_at)
    yield gauge("launch_timestamp_seconds", "When the newest launch began.", accounting.launched_at)
    yield gauge("stalled", "1 while the job has been idle for longer than usual.", accounting.stall is not None)
    yield counter("stalls", "Times that the job was idle for longer than usual.", accounting.stalls)
    yield gauge("step_seconds", "Mean length of the newest steps.", window.seconds / window.steps if window else None)
    yield gauge("loss", "The newest recorded loss.", accounting.loss)
    yield gauge("tokens", "Tokens in kept steps.", tokens.total if tokens else None)
    yield gauge(
        "tokens_per_second", "Tokens in kept steps, over productive time.", tokens.per_second if tokens else None
    )
    yield gauge("flops_per_second", "Model FLOPs over productive time.", flops.per_second if flops else None)
    yield gauge("peak_flops_per_second", "The peak of all the job's devices.", flops.peak if flops else None)
    yield gauge("recent_program_ratio", "MFU of the newest steps.", recent.mfu if recent else None)
    yield gauge("recent_tokens_per_second", "Rate of the newest steps.", recent.tokens_per_second if recent else None)
    straggling = window.straggler / window.seconds if window and window.seconds > 0 else None
    yield gauge("straggler_ratio", "Share of the newest steps that went to waiting for a slow rank.", straggling)
    shares = accounting.profiled.shares if accounting.profiled else {}
    yield gauges("device_time_ratio", "Shares of device time in the newest profile.", "activity", shares.items())
    calls = [((name, call), each) for name, actor in accounting.actors.items() for call, each in actor.calls.items()]
    yield counters("call_seconds", "Time in a method of a Ray actor, for one of its class.", "actor call", calls)


def _saves(accounting: TimeAccounting) -> Iterator[Metric]:
    snapshot = accounting.snapshot
    checkpoint = accounting.checkpoint
    work = accounting.work.seconds
    for tier, saved in (("snapshot", snapshot), ("checkpoint", checkpoint)):
        # A script that saves for itself does not say when.
        lag = work.total - work.at(saved.step if saved else 0) if snapshot or accounting.checkpoints else None
        yield gauge(f"{tier}_step", f"Step of the newest {tier}.", saved.step if saved else None)
        yield gauge(f"{tier}_timestamp_seconds", f"When the newest {tier} was recorded.", saved.time if saved else None)
        yield gauge(f"{tier}_lag_seconds", f"Productive time that no {tier} holds.", lag)
    yield counter(
        "snapshot_stall_seconds", "Time for which snapshots held up steps.", accounting.snapshot_stall_seconds
    )
    yield gauge(
        "checkpoint_write_seconds", "Time to write the newest checkpoint.", checkpoint.seconds if checkpoint else None
    )
    yield gauge("checkpoint_size_bytes", "Size of the newest checkpoint.", checkpoint.size if checkpoint else None)
    yield counter("checkpoints", "Checkpoints committed.", accounting.checkpoints)
    yield counter("checkpoint_failures", "Checkpoints that could not be written.", accounting.checkpoint_failures)
    yield counter(
        "replication_failures",
        "Repeated failures to copy to a peer.",
        accounting.replication_failures,
    )


def _incidents(accounting: TimeAccounting) -> Iterator[Metric]:
    incident_costs = accounting.incident_costs
    yield counter("inexact_resumes", "Resumes that differed from what came before.", incident_costs.inexact_resumes)
    yield counter("attempts", "Starts of the workers.", accounting.attempts)
    yield counters(
        "incidents", "Incidents.", "kind", ((kind, incident_costs.counts[kind]) for kind in get_args(IncidentKind))
    )
    yield counters("incident_seconds", "What incidents have cost.", "part", incident_costs.seconds.items())
    newest = (
        ((kind, each.cause, each.action, each.nodes[0] if each.nodes else ""), each.time)
        for kind, each in incident_costs.newest.items()
    )
    yield gauges("incident_timestamp_seconds", "The newest incident of each kind.", "kind cause action node", newest)
    bounds = [*(str(float(bound)) for bound in RECOVERY_BOUNDS), "+Inf"]
    yield HistogramMetricFamily(
        "goodput_recovery_seconds",
        "From a failure until steps ran again.",
        buckets=list(zip(bounds, accumulate(incident_costs.recoveries), strict=True)),
        sum_value=incident_costs.recovery_seconds,
    )


def _nodes(accounting: TimeAccounting) -> Iterator[Metric]:
    pool = accounting.pool
    cost = accounting.cost()
    states = get_args(NodeState)
    yield gauges("nodes", "Nodes, by state.", "state", ((state, pool.counts[state]) for state in states))
    yield gauges(
        "gpus",
        "GPUs, by their node's state.",
        "state",
        ((state, pool.gpus[state]) for state in states if pool.has_gpus),
    )
    yield gauge("standbys", "Standbys that are ready, beside workers and on spares.", pool.standbys)
    yield gauge("spares_expected", "1 if the run has had a spare.", pool.had_spares)
    inactive = ((pair, 1) for pair in islice(reversed(pool.inactive.items()), _INACTIVE_SHOWN))
    yield gauges(
        "node_info", f"The {_INACTIVE_SHOWN} nodes that last became other than active.", "node state", inactive
    )
    held = ((category, hours * HOUR) for category, hours in cost.gpu_hours.items())
    yield gauges("held_gpu_seconds", "GPU time; a rank counts as a GPU where there are none.", "category", held)
    yield gauges("cost", "Cost of the GPU time held, by category.", "category", (cost.money or {}).items())


def _roles(accounting: TimeAccounting) -> Iterator[Metric]:
    roles = accounting.by_role().items()
    yield gauges("role_runtime_ratio", "Runtime goodput.", "role", ((n, runtime_goodput(each)) for n, each in roles))
    yield gauges("role_replicas", "Replicas that have started.", "role", ((name, len(each)) for name, each in roles))
    up = ((name, sum(one.is_up for one in each)) for name, each in roles)
    yield gauges("role_replicas_up", "Replicas of the role that are running.", "role", up)
    incidents = (
        ((name, kind), sum(one.incident_costs.counts[kind] for one in each))
        for name, each in roles
        for kind in get_args(IncidentKind)
    )
    yield counters("role_incidents", "Incidents of all the role's replicas.", "role kind", incidents)


def _rl(accounting: TimeAccounting) -> Iterator[Metric]:
    if rl := accounting.rl():
        yield gauges("rl_seconds", "Time so far, summed over replicas.", "activity", rl.seconds.items())
        yield counters("rl_rollouts", "Rollouts made, used and discarded.", "fate", rl.rollouts.items())
        for name, meaning, mean in (
            ("reward", "The mean reward", rl.reward),
            ("staleness_steps", "How far the weights behind the rollouts lagged", rl.staleness),
            ("logprob_gap", "The gap between the sampler's and the trainer's log-probabilities", rl.logprob_gap),
        ):
            yield gauge(f"rl_{name}", f"{meaning}, in the newest steps.", mean.recent if mean else None)


class GpuCollector(Collector):
    """Turns GPU readings into series. `readings` runs on a scrape's thread, and must not call NVML."""

    def __init__(self, node: str, readings: Callable[[], list[GpuReading]]) -> None:
        self._node = node
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        gpus = [((self._node, str(gpu.index)), gpu) for gpu in self._readings()]
        for family, table in ((gauges, _GAUGES), (counters, _COUNTERS)):
            for field, name, meaning in table:
                yield family(f"gpu_{name}", meaning, "node gpu", ((at, getattr(gpu, field)) for at, gpu in gpus))

        facts = (((*at, gpu.uuid, gpu.name, "" if gpu.rank is None else str(gpu.rank)), 1) for at, gpu in gpus)
        yield gauges("gpu_info", "Which device this is, and whose.", "node gpu uuid model rank", facts)
        faults = (((*at, gpu.fault or ""), gpu.fault is not None) for at, gpu in gpus)
        yield gauges("gpu_fault", "1 if the GPU must not be used.", "node gpu cause", faults)
        limits = (((*at, why), why in gpu.limits) for at, gpu in gpus if gpu.limits is not None for why in LIMITS)
        yield gauges("gpu_throttled", "1 if this holds its clocks down now.", "node gpu reason", limits)
        xids = (((*at, str(xid)), count) for at, gpu in gpus for xid, count in gpu.xids.items())
        yield counters("gpu_xid_events", "Xid events since the agent started.", "node gpu xid", xids)
