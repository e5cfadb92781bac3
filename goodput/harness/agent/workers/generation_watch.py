"""Read a server's token counters, and probe it when they stand still."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from goodput.harness.agent.workers.server_client import ServerClient
from goodput.monitors.generation import Counters, GenerationTracker, Interval, Probe, read_counters

_POLL = 0.5
_POLL_WITHOUT_COUNTERS = 30.0  # each such request is a line in the server's log


class Frozen(NamedTuple):
    """A server that no longer generates."""

    since: float
    what: str


class GenerationWatch:
    """Probes after a quarter of `timeout` without a token, warns after the whole, and gives up after twice that."""

    def __init__(
        self,
        client: ServerClient,
        probe: Probe | None,
        timeout: float,
        book: Callable[[Interval], None],
        warn: Callable[[str], None],
    ) -> None:
        self._client = client
        self._probe = probe
        self._timeout = timeout
        self._book = book
        self._warn = warn
        self._has_counters = False
        self._read_at = -_POLL_WITHOUT_COUNTERS

    async def begin(self) -> GenerationTracker:
        """Before any client is told of the server, so that all its tokens are counted."""
        counters = await self._read()
        return GenerationTracker(time.monotonic(), counters, is_probed=self._probe is not None)

    async def until_frozen(self, tracker: GenerationTracker) -> Frozen:
        timeout = self._timeout
        warned_about: float | None = None
        while True:
            await asyncio.sleep(min(timeout / 4, _POLL))
            counters = await self._read()
            if interval := tracker.observe(time.monotonic(), counters):
                self._book(interval)
            since = tracker.alive_at
            deadline = since + (2 * timeout if warned_about == since else timeout)
            is_due = time.monotonic() - since >= timeout / 4
            if (is_due or interval is None) and await self._is_paused(tracker):
                self._book(tracker.excuse(time.monotonic(), counters, 0))
                continue
            problem = await self._send_probe(tracker, deadline) if is_due else ""
            if not problem or time.monotonic() < deadline:
                continue
            what = f"made no token for {time.monotonic() - since:.0f} s ({problem})"
            if warned_about == since:
                return Frozen(since, what)
            warned_about = since
            self._warn(f"the server has {what}, and will be restarted; if it is only slow, raise its heartbeat_timeout")

    async def _read(self) -> Counters | None:
        if not self._has_counters and time.monotonic() - self._read_at < _POLL_WITHOUT_COUNTERS:
            return None
        self._read_at = time.monotonic()
        counters = read_counters((await self._client.ask("/metrics", timeout=self._timeout / 4)).text)
        self._has_counters |= counters is not None
        return counters

    async def _is_paused(self, tracker: GenerationTracker) -> bool:
        for name in tracker.counters.engine.pauses if tracker.counters else ():
            if (await self._client.ask(f"/{name}", timeout=self._timeout / 4)).field(name) is True:
                return True
        return False

    async def _send_probe(self, tracker: GenerationTracker, deadline: float) -> str:
        """Returns what went wrong, unless the server has shown itself to be alive."""
        probe = self._probe or (tracker.counters and tracker.counters.engine.probe)
        if not probe:
            return ""
        answer = await self._client.ask(probe.path, probe.body, max(deadline - time.monotonic(), self._timeout / 4))
        if answer.status is None or answer.status >= 500:
            tracker.miss_probe()
            # On a busy server the probe may only have been waiting for its turn.
            alive_at = tracker.alive_at
            if interval := tracker.observe(time.monotonic(), await self._read()):
                self._book(interval)
            return answer.problem if tracker.alive_at == alive_at else ""
        if answer.problem:  # as for want of a key, which proves nothing
            self._warn(
                f"cannot tell whether the server generates ({answer.problem}); give the role a probe that it takes"
            )
        made = answer.field("usage", "completion_tokens") or answer.field("tokens_predicted")
        counters = await self._read()
        self._book(tracker.excuse(time.monotonic(), counters, made if isinstance(made, int) else not answer.problem))
        return ""
