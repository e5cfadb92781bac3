"""All that watches an attempt's steps: for hangs, stragglers and slowdowns, and for what the steps are worth."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from goodput.console import say
from goodput.harness import messages as m
from goodput.harness.leader.context import Context, Lineup
from goodput.harness.leader.hang_watch import HangWatch
from goodput.harness.leader.probes import Probes
from goodput.harness.leader.profiling import Profiling
from goodput.harness.leader.straggler_watch import StragglerWatch
from goodput.harness.loop import spawn
from goodput.harness.progress import Row
from goodput.harness.timeline import Timeline
from goodput.harness.worker.protocol import Rating
from goodput.ledger.events import Incident
from goodput.monitors.stragglers import Straggler
from goodput.policy import Fault


class Watches:
    def __init__(self, context: Context, lineup: Lineup, timeline: Timeline) -> None:
        self._context, self._lineup, self._timeline = context, lineup, timeline
        probes = Probes(context.cluster, lineup.seats)
        self.hangs = HangWatch(context.job, context.deadlines, probes, lineup.node_of)
        self.profiling = Profiling(context, lineup)
        self.hang: Fault | None = None
        self._stragglers = StragglerWatch(probes, self._straggling)
        self._ratings: dict[int, Rating] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [spawn(self._guard(work)) for work in (self._until_hung, self.profiling.follow_regressions)]
        if self._lineup.world_size > 1:
            self._tasks.append(spawn(self._guard(self._stragglers.run)))

    def stop(self) -> None:
        self.profiling.close()
        for task in self._tasks:
            task.cancel()

    def observe(self, rows: Sequence[Row]) -> None:
        for watch in (self.hangs, self._stragglers, self.profiling):
            watch.observe(rows)

    def rated(self, rank: int, rating: Rating) -> None:
        self._ratings[rank] = rating
        if len(self._ratings) == self._lineup.world_size:
            ratings = [self._ratings[each] for each in sorted(self._ratings)]
            if rating.peak_source == "measured":
                self._context.measured_peak = max(each.peak or 0.0 for each in ratings)
            self._timeline.rated(ratings)

    async def _guard(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self._context.warn(f"a monitor has failed, and training goes on without it: {error!r}")

    async def _until_hung(self) -> None:
        self.hang = await self.hangs.until_hung()
        self._context.cluster.changes.notify()

    async def _straggling(self, found: Straggler | None, is_new: bool) -> None:
        throttling = await self._throttling(found.rank) if found and is_new else None
        self._timeline.flush()
        self._timeline.straggling = found.share if found else 0.0
        if found and is_new:
            recorder, node = self._context.recorder, self._lineup.node_of[found.rank]
            headline = (
                f"rank {found.rank} on {node} is a straggler: the others wait for it for {found.share:.0%} of each step"
                + (f"; {throttling}" if throttling else "")
            )
            say(headline)
            recorder.record(
                Incident(
                    time=recorder.time(),
                    kind="straggler",
                    cause="gpu_throttled" if throttling else "slow_rank",
                    action="none",
                    excess=found.seconds,
                    step=recorder.books.step,
                    role=self._context.job.config.role,
                    ranks=[found.rank],
                    nodes=[node],
                    evidence=[headline],
                )
            )

    async def _throttling(self, rank: int) -> str | None:
        replies = await self._context.cluster.ask({self._lineup.node_of[rank]: m.ExplainSlowness(rank)})
        return next((str(reply.value) for reply in replies.values() if reply.value), None)
