"""What a server's counters say of its work, and when it counts as frozen."""

import asyncio
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from goodput.harness.agent.workers.generation_watch import GenerationWatch
from goodput.harness.agent.workers.server_client import ServerClient
from goodput.monitors.generation import SGLANG, VLLM, Counters, GenerationTracker, Interval, Probe, read_counters
from tests.support.servers import serving


def reading(tokens=0, pending=0, seconds=0):
    return Counters(VLLM, tokens, (), pending, seconds)


def test_vllms_metrics_are_summed_over_its_engines_and_their_creation_times_are_left_out():
    registry = CollectorRegistry()
    labels = {"documentation": "", "labelnames": ["model_name", "engine"], "registry": registry}
    tokens = Counter("vllm:generation_tokens", **labels)
    running = Gauge("vllm:num_requests_running", **labels)
    latency = Histogram("vllm:e2e_request_latency_seconds", **labels)
    for engine, count in enumerate((2e9, 5)):
        tokens.labels('odd "} 7 name', engine).inc(count)
        running.labels("m", engine).set(2)
        latency.labels("m", engine).observe(1.5)
    assert read_counters(generate_latest(registry).decode()) == Counters(VLLM, 2_000_000_005, (0, 0), 4, 3)


def test_sglang_is_known_before_its_first_request_and_another_page_is_not():
    assert read_counters('sglang:num_running_reqs{tp_rank="0"} 0.0\r\n') == Counters(SGLANG, 0, (0, 0), 0, 0)
    for page in (
        "",
        "<html>",
        "http_requests_total 3",
        "vllm:generation_tokens_total NaN",
        "# vllm:num_requests_running 1",
    ):
        assert read_counters(page) is None


def test_only_the_time_of_requests_is_work():
    tracker = GenerationTracker(0, reading(), is_probed=False)
    assert tracker.observe(1, reading()) == Interval(1, 0, 0)
    assert tracker.observe(2, reading(8, seconds=0.25)) == Interval(1, 0.25, 8)
    assert tracker.observe(3, reading(10, 1, 0.25)) == Interval(1, 0, 2)
    assert tracker.observe(4, reading(10, 1, 0.25)) is None
    assert tracker.observe(5, None) is None
    assert tracker.alive_at == 3
    assert tracker.observe(6, reading(30, 1, 0.25)) == Interval(3, 3, 20)
    assert tracker.excuse(7, reading(31, 0, 4), probe_tokens=1) == Interval(1, 0, 0)
    assert GenerationTracker(0, None, is_probed=False).observe(1, None) == Interval(1, None, None)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1), st.integers(0, 3), st.booleans())))
def test_each_second_and_token_is_booked_once(polls):
    tracker = GenerationTracker(0, reading(), is_probed=False)
    tokens = seconds = 0
    booked = []
    for now, (made, pending, took, is_read) in enumerate(polls, 1):
        tokens += made
        seconds += took
        booked.append(tracker.observe(now, reading(tokens, pending, seconds) if is_read else None))
    booked = [each for each in (*booked, tracker.excuse(len(polls) + 1, reading(tokens), 0)) if each]
    assert sum(each.seconds for each in booked) == len(polls) + 1
    assert sum(each.tokens for each in booked) == tokens
    assert all(0 <= each.busy <= each.seconds for each in booked)


class PatientClient(ServerClient):
    """A busy machine must not turn an answer into none."""

    async def ask(self, path, body=None, timeout=None):
        return await super().ask(path, body)


WAITING = "vllm:num_requests_running 1\nvllm:generation_tokens_total 5\n"
IDLE = "vllm:num_requests_running 0\nvllm:generation_tokens_total 5\n"
STUCK = {"/v1/completions": (503, "")}


@pytest.mark.parametrize(
    ("answers", "probe", "is_frozen", "is_probed"),
    [
        pytest.param({"/metrics": (200, WAITING), **STUCK}, None, True, True, id="frozen with requests"),
        pytest.param({"/metrics": (200, IDLE), **STUCK}, Probe("/v1/completions", "{}"), True, True, id="frozen idle"),
        pytest.param(STUCK, Probe("/v1/completions", "{}"), True, True, id="frozen without counters"),
        pytest.param({"/metrics": (200, IDLE), **STUCK}, None, False, False, id="idle"),
        pytest.param({"/metrics": (200, WAITING), "/v1/completions": (200, {})}, None, False, True, id="stale gauge"),
        pytest.param({"/metrics": (200, WAITING), "/v1/completions": (401, {})}, None, False, True, id="needs a key"),
        *(
            pytest.param({"/metrics": (200, WAITING), f"/{state}": (200, {state: True})}, None, False, False, id=state)
            for state in ("is_paused", "is_sleeping")
        ),
    ],
)
def test_a_server_is_frozen_only_if_it_does_not_serve_a_probe_either(answers, probe, is_frozen, is_probed):
    timeout = 0.4
    asked, booked, warnings = [], [], []

    def answer(request, _):
        asked.append(request.path)
        return answers.get(request.path, (404, ""))

    async def watch(url):
        watch = GenerationWatch(PatientClient(url, 30), probe, timeout, booked.append, warnings.append)
        tracker = await watch.begin()
        began = tracker.alive_at
        watching = asyncio.create_task(watch.until_frozen(tracker))
        while not watching.done() and tracker.alive_at < began + 2.5 * timeout:
            await asyncio.sleep(0.01)
        watching.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            return await watching

    with serving(answer) as url:
        frozen = asyncio.run(watch(url))
    assert (frozen is not None, "/v1/completions" in asked) == (is_frozen, is_probed)
    assert not any(each.busy or each.tokens for each in booked)
    if frozen:
        assert "status 503" in frozen.what
        assert ["will be restarted" in each for each in warnings] == [True]
