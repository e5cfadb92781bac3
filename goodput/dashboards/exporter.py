"""The Prometheus endpoint. Every series is read from the books, so restarts add and reset nothing."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from goodput.ledger.books import Books
from goodput.ledger.events import IncidentKind


class BooksCollector(Collector):
    """Hold `lock` while changing `books`: scrapes come on other threads."""

    def __init__(self, books: Books, lock: threading.Lock) -> None:
        self._books = books
        self._lock = lock

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(_metrics(self._books))


def _metrics(books: Books) -> Iterator[Metric]:
    goodput, settled = books.goodput(), books.settled_seconds()
    snapshot, checkpoint = books.snapshot, books.checkpoint
    unsettled = max(sum(books.seconds().values()) - sum(settled.values()), 0.0)
    gauges = [
        ("runtime_ratio", "Share of the time held that went into kept steps.", goodput.runtime),
        ("scheduling_ratio", "Share of the wall time in which the job had its nodes.", goodput.scheduling),
        ("program_ratio", "Model FLOPs utilisation over productive time.", goodput.program),
        ("step", "Completed steps; falls back at a rollback.", books.step),
        ("loss", "The newest recorded loss.", books.loss),
        ("unsettled_seconds", "Time that is not yet in goodput_seconds_total.", unsettled),
        ("snapshot_step", "Step of the newest snapshot.", snapshot.step if snapshot else None),
        ("checkpoint_step", "Step of the newest checkpoint.", checkpoint.step if checkpoint else None),
        ("checkpoint_timestamp_seconds", "When it was committed.", checkpoint.time if checkpoint else None),
        ("checkpoint_write_seconds", "How long it took to write.", checkpoint.seconds if checkpoint else None),
        ("checkpoint_size_bytes", "Its size.", checkpoint.size if checkpoint else None),
    ]
    for name, meaning, value in gauges:
        # What was not measured has no sample, rather than a zero.
        yield GaugeMetricFamily(f"goodput_{name}", meaning, value=value)

    counters = [
        ("attempts", "Starts of the workers.", books.attempts),
        ("steps_lost", "Steps that were done and then discarded.", books.steps_lost),
        ("checkpoints", "Checkpoints committed.", books.checkpoints),
        ("checkpoint_failures", "Checkpoints that could not be written.", books.checkpoint_failures),
    ]
    for name, meaning, count in counters:
        yield CounterMetricFamily(f"goodput_{name}", meaning, value=count)

    seconds = CounterMetricFamily("goodput_seconds", "Wall time, by where it went.", labels=["category"])
    for category, total in settled.items():
        seconds.add_metric([category], total)
    yield seconds

    counts = Counter(incident.kind for incident in books.incidents)
    incidents = CounterMetricFamily("goodput_incidents", "Incidents, by kind.", labels=["kind"])
    for kind in get_args(IncidentKind):
        incidents.add_metric([kind], counts[kind])
    yield incidents


@contextlib.contextmanager
def serve(collector: Collector, host: str, port: int) -> Iterator[int]:
    """Answer scrapes from background threads. Yields the port, which is chosen freely if given as 0."""
    registry = CollectorRegistry()
    registry.register(collector)
    server, _ = start_http_server(port, addr=host, registry=registry)
    try:
        yield server.server_port
    finally:
        # `shutdown` waits out the server's half-second poll, which the job's exit need not.
        threading.Thread(target=server.shutdown, daemon=True).start()
