"""All that watches an attempt: for hangs, corruption, stragglers and slowdowns, and for the FLOPs of its steps."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from goodput.config.job import Job
from goodput.harness.control.agents import AgentConnections
from goodput.harness.leader.attempt_log import AttemptRecorder
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.monitors.actors import ActorMonitor
from goodput.harness.leader.monitors.corruption import CorruptionDetector
from goodput.harness.leader.monitors.hangs import HangMonitor
from goodput.harness.leader.monitors.profiling import ProfileMonitor
from goodput.harness.leader.monitors.resumes import EarlierSteps, ResumeCheck
from goodput.harness.leader.monitors.stragglers import StragglerMonitor
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, RankAssignment
from goodput.harness.protocol import worker
from goodput.harness.protocol.commands import CollectDiagnostics, Diagnostics, ExplainSlowness
from goodput.harness.protocol.steps import StepRecord
from goodput.monitors.hangs.timeouts import HangTimeouts
from goodput.monitors.replica_checksums import ReplicaMismatchTracker
from goodput.monitors.step_times import RegressionDetector, StepTimes
from goodput.monitors.stragglers import Straggler
from goodput.policy import Fault
from goodput.utils.aio import create_task
from goodput.utils.log import logger

_TIMEOUT = 30.0  # the agent bounds each part of its work by a second or two


async def collect_diagnostics(
    agents: AgentConnections, assignment: RankAssignment, request: CollectDiagnostics
) -> Diagnostics | None:
    """None unless every node answers. One that is silent is left to the heartbeats."""
    replies = await agents.request(dict.fromkeys(assignment.nodes, request), _TIMEOUT)
    joined = Diagnostics([], {})
    for node, agent in assignment.agents.items():
        if (found := replies.values.get(node)) is None:
            return None
        for status in found.statuses:
            status.node_clock = agent.on_our_clock(0.0)
        joined.statuses.extend(found.statuses)
        joined.groups.update(found.groups)
    return joined


class MonitorHistory:
    """What the monitors have learnt in earlier attempts."""

    def __init__(self, job: Job, outvoted: Sequence[str] = ()) -> None:
        settings = job.settings
        self.timeouts = HangTimeouts(
            settings.hang_timeout, settings.hang_ceiling, settings.startup_timeout, has_roles=bool(job.roles)
        )
        self.replicas = ReplicaMismatchTracker(outvoted, can_roll_back=not job.has_guests)
        self.steps = EarlierSteps()
        self.regressions = RegressionDetector()
        self.step_times: dict[int, StepTimes] = defaultdict(StepTimes)
        """By world size."""
        self.measured_peak: float | None = None
        """Of one rank's CPU, which later attempts need not measure again."""

    def learn_peak(self, estimates: Sequence[worker.FlopsEstimate]) -> None:
        if estimates[-1].peak_source == "measured":
            self.measured_peak = max(each.peak or 0.0 for each in estimates)


class Monitors:
    """The monitors of one attempt. One that has a bug is dropped, and training goes on."""

    def __init__(
        self,
        context: LeaderContext,
        checkpoints: CheckpointCoordinator,
        history: MonitorHistory,
        assignment: RankAssignment,
        attempt: int,
        log: AttemptRecorder,
    ) -> None:
        collect = functools.partial(collect_diagnostics, context.agents, assignment)
        self.hang: Fault | None = None
        self.straggling_node: str | None = None
        self.corruption = CorruptionDetector(context, checkpoints, history.replicas, assignment, attempt)
        self.resume = ResumeCheck(context, checkpoints, history.steps, assignment, attempt)
        self.profiling = ProfileMonitor(context, history.regressions, assignment)
        self.hangs: HangMonitor | ActorMonitor = HangMonitor(
            history.timeouts, collect, assignment.node_of, context.incidents
        )
        if context.job.settings.ray:
            self.hangs = ActorMonitor(history.timeouts, context.agents, assignment.nodes, context.incidents)
        self._stragglers = StragglerMonitor(
            history.step_times[assignment.world_size], collect, self._straggler_changed, context.incidents.warn
        )
        self._context = context
        self._history = history
        self._assignment = assignment
        self._log = log
        self._estimates: dict[int, worker.FlopsEstimate] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def stragglers(self) -> StragglerMonitor:
        return self._stragglers

    def start(self) -> None:
        if self._context.job.has_guests:  # these monitors look into the workers' processes
            return
        work = [self._watch_for_hang]
        if not self._context.job.settings.ray:  # whose steps differ with their rollouts
            work.append(self.profiling.follow_regressions)
        if self._assignment.world_size > 1 and self._context.job.settings.stragglers != "never":
            work.append(self._stragglers.run)
        self._tasks = [create_task(self._guard(each)) for each in work]

    def stop(self) -> None:
        self.profiling.close()
        for task in self._tasks:
            task.cancel()

    def observe(self, rows: Sequence[StepRecord]) -> None:
        for monitor in (self.hangs, self._stragglers, self.profiling):
            monitor.observe(rows)

    def handle_worker_event(self, rank: int, event: worker.WorkerEvent) -> None:
        match event:
            case worker.Restored():
                self.hangs.expect_steps()
            case worker.SnapshotTaken():
                self.corruption.validate_snapshot(rank, event)
            case worker.NonFiniteLoss(step, reason):
                self.corruption.loss_diverged(rank, step, reason)
            case worker.StateDiffers(key, step):
                self.resume.state_differs(rank, key, step)
            case worker.RunsSources(digests):
                self.resume.runs(digests)
            case worker.NewHyperparameters():
                self.resume.forget_earlier()
            case worker.LossSpike(spike) if spike.stage == "confirmed":
                self._history.steps.spike = spike.step
            case worker.ProfileDone():
                self.profiling.profile_done(rank, event)
            case worker.FlopsEstimate():
                self._estimates[rank] = event
                if len(self._estimates) == self._assignment.world_size:
                    estimates = [self._estimates[each] for each in sorted(self._estimates)]
                    self._history.learn_peak(estimates)
                    self._log.record_flops(estimates)

    async def _guard(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            logger.debug("a monitor has failed", exc_info=True)
            self._context.incidents.warn(f"a monitor has failed, and training goes on without it: {error!r}")

    async def _watch_for_hang(self) -> None:
        self.hang = await self.hangs.until_hung()
        self._context.agents.changes.notify()

    async def _straggler_changed(self, found: Straggler | None, is_new: bool) -> None:
        if found is None or not is_new:
            self._log.set_straggling(found.share if found else 0.0)
            return
        node = self.straggling_node = self._assignment.node_of[found.rank]
        replies = await self._context.agents.request({node: ExplainSlowness(found.rank)}, REQUEST_TIMEOUT)
        throttling = replies.values.get(node)
        self._log.set_straggling(found.share)
        headline = (
            f"rank {found.rank} on {node} is a straggler: the others wait for it for {found.share:.0%} of each step"
        )
        headline += f"; {throttling}" if throttling else ""
        fault = Fault(
            kind="straggler",
            cause="gpu_throttled" if throttling else "slow_rank",
            headline=headline,
            ranks=[found.rank],
            nodes=[node],
            step=self._context.ledger.state.step,
            evidence=[headline],
            excess=found.seconds,
        )
        self._context.incidents.report_failure(fault, "none")
