"""Judge an inference server by the tokens that it makes: how long it has worked, and whether it is frozen. Pure.

Counters that stand still are only a suspicion. The server may be paused for new weights, and its gauge of requests may
be out of date. The proof is a request for one token that is not served either.
"""

import math
import re
from typing import NamedTuple


class Probe(NamedTuple):
    """A request that makes a server generate."""

    path: str
    body: str | None = None
    """JSON to post. Without it the request is a GET."""


class Engine(NamedTuple):
    """What one kind of server calls its Prometheus samples."""

    tokens: str
    progress: tuple[str, ...]
    """These change while it works, even if `tokens` grows only when a request ends."""
    pending: tuple[str, ...]
    seconds: tuple[str, ...]
    """The summed length of the requests that have ended."""
    probe: Probe
    pauses: tuple[str, ...] = ()
    """Each is a path, and the key in its JSON answer that is true while the server is told not to generate."""


_ONE_TOKEN = Probe("/v1/completions", '{"prompt": "Hi", "max_tokens": 1}')

LLAMA_CPP = Engine(
    tokens="llamacpp:tokens_predicted_total",
    progress=("llamacpp:n_decode_total",),
    pending=("llamacpp:requests_processing", "llamacpp:requests_deferred"),
    seconds=("llamacpp:prompt_seconds_total", "llamacpp:tokens_predicted_seconds_total"),
    probe=_ONE_TOKEN,
)
VLLM = Engine(
    tokens="vllm:generation_tokens_total",
    progress=("vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc"),
    pending=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    seconds=("vllm:e2e_request_latency_seconds_sum",),
    probe=_ONE_TOKEN,
    pauses=("is_paused", "is_sleeping"),
)
SGLANG = Engine(
    tokens="sglang:generation_tokens_total",
    progress=("sglang:realtime_tokens_total", "sglang:num_used_tokens"),
    pending=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    seconds=("sglang:e2e_request_latency_seconds_sum",),
    probe=Probe("/health_generate"),
)
_ENGINES = (LLAMA_CPP, VLLM, SGLANG)
_NAMES = [name for each in _ENGINES for name in (each.tokens, *each.progress, *each.pending, *each.seconds)]
# Only these few lines are parsed, since vLLM's page has a thousand and is read twice a second.
_SAMPLE = re.compile(rf"^({'|'.join(_NAMES)})(?:\{{.*\}})?[ \t]+([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)(?!\S)", re.MULTILINE)


class Counters(NamedTuple):
    """One reading of a server's metrics, summed over their labels."""

    engine: Engine
    tokens: float
    progress: tuple[float, ...]
    pending: float
    seconds: float


def read_counters(page: str) -> Counters | None:
    """None if the page is not a known engine's."""
    totals: dict[str, float] = {}
    for name, text in _SAMPLE.findall(page):
        if math.isfinite(value := float(text)):
            totals[name] = totals.get(name, 0.0) + value

    def values(names: tuple[str, ...]) -> tuple[float, ...]:
        return tuple(totals.get(name, 0.0) for name in names)

    for engine in _ENGINES:
        if totals.keys() & {engine.tokens, *engine.pending}:  # SGLang has no counter until its first request ends
            pending = sum(values(engine.pending))
            seconds = sum(values(engine.seconds))
            return Counters(engine, totals.get(engine.tokens, 0.0), values(engine.progress), pending, seconds)
    return None


class Interval(NamedTuple):
    """A stretch of a server's time, for the ledger."""

    seconds: float
    busy: float | None
    """None, like `tokens`, without counters."""
    tokens: float | None


class GenerationTracker:
    """Turns readings into intervals, and knows when the server last showed that it can generate."""

    def __init__(self, now: float, counters: Counters | None, *, is_probed: bool) -> None:
        """`is_probed` says that the server must show this even when it has nothing to do."""
        self.alive_at = now
        self.counters = counters
        """The newest that were read."""
        self._is_probed = is_probed
        self._has_missed_probe = False
        self._booked = counters
        self._booked_at = now

    def observe(self, now: float, counters: Counters | None) -> Interval | None:
        """None while the time may yet be a hang: requests wait and nothing moves, or the server does not answer."""
        before = self._booked
        self.counters = counters or self.counters
        if counters and before and (counters.tokens, counters.progress) != (before.tokens, before.progress):
            self.alive_at = now
            seconds = now - self._booked_at
            # A request that is open at only one end is counted whole in the interval in which it ends.
            is_whole = (before.pending and counters.pending) or not counters.seconds
            busy = seconds if is_whole else counters.seconds - before.seconds
            return self._book(now, counters, min(max(busy, 0.0), seconds), 0)
        if self._has_missed_probe and self._is_probed:
            return None
        if self.counters and (counters is None or (before and counters.pending)):
            return None
        if not self._is_probed:
            self.alive_at = now
        return self._book(now, counters, 0.0, 0)

    def miss_probe(self) -> None:
        self._has_missed_probe = True

    def excuse(self, now: float, counters: Counters | None, probe_tokens: int) -> Interval:
        """It has served a probe, or is paused. Neither is work."""
        self.alive_at = now
        self.counters = counters or self.counters
        return self._book(now, counters, 0.0, probe_tokens)

    def _book(self, now: float, counters: Counters | None, busy: float, probe_tokens: int) -> Interval:
        seconds = now - self._booked_at
        before = self._booked
        self._has_missed_probe = False
        self._booked_at = now
        self._booked = counters
        if counters is None or before is None:
            return Interval(seconds, None, None)
        return Interval(seconds, busy, max(counters.tokens - before.tokens - probe_tokens, 0.0))
