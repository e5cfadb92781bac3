"""The leader's side of `--ray`: the cluster, an attempt whose ranks are actors, and restarts of the trainers alone."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from goodput.harness.control.agents import AgentHandle
from goodput.harness.leader import root_cause
from goodput.harness.leader.attempt import Attempt, AttemptPhase
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.in_place import InPlaceRestarts
from goodput.harness.leader.monitors.actors import ActorMonitor
from goodput.harness.leader.monitors.monitors import MonitorHistory
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, NodePool, RankAssignment
from goodput.harness.protocol import commands, reports, worker
from goodput.harness.protocol.actors import RAY_FAILED, UNFINISHED_SYNC, CallSeconds, Fate
from goodput.harness.protocol.commands import Survivors
from goodput.harness.protocol.reports import ActorReport, WorkerFailed
from goodput.harness.protocol.worker import FromMemory, SetUp, Source
from goodput.ledger.events import Called, StepInterrupted, StepKept
from goodput.monitors.hangs.actors import DRIVER, Actor
from goodput.policy import Fault
from goodput.utils.aio import now
from goodput.utils.console import say

_RECORD_CALLS_EVERY = 10.0


class ActorAssignment(RankAssignment):
    """Ray places the ranks, so each is known only once it trains. Until then the driver stands for them."""

    def __init__(self, nodes: RankAssignment) -> None:
        super().__init__(list(nodes.agents.values()))
        self.group: str | None = None
        """The actors that are the job's ranks: the first to take a step."""
        self._seat_only(0, self.nodes[0], 1)

    def seat(self, actor: Actor, node: str) -> None:
        rank = actor.rank or 0
        if self.group is None:
            self.group = actor.group
            self._seat_only(rank, node, actor.world_size)
        elif actor.group == self.group:
            self.node_of[rank] = node
            others = self.ranks_of[node] or range(rank, rank + 1)
            self.ranks_of[node] = range(min(rank, others.start), max(rank + 1, others.stop))

    def _seat_only(self, rank: int, node: str, world_size: int) -> None:
        self.world_size = world_size
        self.ranks_of = dict.fromkeys(self.nodes, range(0)) | {node: range(rank, rank + 1)}
        self.node_of = {rank: node}


class RayAttempt(Attempt):
    """One run of the driver or, in place, of its trainers."""

    assignment: ActorAssignment

    def __init__(
        self,
        context: LeaderContext,
        pool: NodePool,
        checkpoints: CheckpointCoordinator,
        history: MonitorHistory,
        assignment: RankAssignment,
        began: float,
    ) -> None:
        super().__init__(context, pool, checkpoints, history, ActorAssignment(assignment), began)
        assert isinstance(self.monitors.hangs, ActorMonitor)
        self._monitor = self.monitors.hangs
        self._failed: dict[int, tuple[str, ActorReport]] = {}
        """For each of the failures, by its `rank`: its node, and who it was."""
        self._lost: list[WorkerFailed] = []
        """Deaths that the framework may yet mend."""
        self._has_profile = False
        self._seconds = CallSeconds()
        self._actors: dict[str, dict[str, int]] = {}
        self._calls_recorded = began

    def tick(self) -> None:
        step = self.step
        super().tick()
        self._monitor.step = self.step
        if self.step != step and step is not None:
            self._lost = [each for each in self._lost if (each.step or 0) + 1 >= (self.step or 0)]
        if now() > self._calls_recorded + _RECORD_CALLS_EVERY:
            self._record_calls()

    async def halt(self) -> None:
        if self.phase is not AttemptPhase.ENDED:
            halted_at = now()
            await super().halt()
            self._record_calls()
            if self.has_kept_workers:
                self._context.ledger.record(StepInterrupted(time=self._context.ledger.time(halted_at)))

    def handle_report(self, agent: AgentHandle, report: reports.AttemptReport) -> None:
        is_ours = report.attempt == self.number and self.assignment.agents.get(agent.name) is agent
        if not is_ours or self.phase is AttemptPhase.ENDED:
            return
        if isinstance(report, reports.CallsTimed):
            self._actors[agent.name] = report.actors
            self._seconds.add(report.seconds)
        elif isinstance(report, ActorReport):
            self._handle_actor(agent, report)

    @property
    def _step_sources(self) -> int:
        return 1

    @property
    def _resumed(self) -> str:
        return "the trainers resumed alone" if self.is_in_place else "resumed"

    @property
    def _keeps_workers(self) -> bool:
        """Whether only trainers are at fault."""
        if self.monitors.hang:
            culprits = [each.actor for each in self._monitor.culprits]
        else:
            culprits = [self._failed[each.rank][1].actor for each in self._failures]
        is_more = self._context.stop.request or self._cut_short or self._has_lost_node or self._node_fault()
        is_sound = self.is_attached and not (is_more or self.monitors.corruption.found)
        return is_sound and bool(culprits) and all(each.is_trainer for each in culprits)

    def _all_exited(self) -> bool:
        return bool(self._exits) or self.phase is AttemptPhase.SAVED

    def _handle_actor(self, agent: AgentHandle, told: ActorReport) -> None:
        actor = told.actor
        self._has_profile |= actor.is_trainer
        match report := told.report:
            case WorkerFailed():
                self._actor_failed(agent, told, report)
            case reports.WorkerExited():
                self._exits.append(report)
            case reports.Progress() if actor.group == self.assignment.group:
                for row in report.rows:
                    row.time = agent.on_our_clock(row.time)
                self._log.add(0, report.rows)
                self.tick()
            case reports.WorkerEventReport(event=worker.SnapshotTaken()) if self._is_tainted:
                pass
            case reports.WorkerEventReport(event=worker.CallRepeated(at)):
                self._context.ledger.record(StepKept(time=self._context.ledger.time(agent.on_our_clock(at))))
            case reports.WorkerEventReport(event=event):
                if isinstance(event, worker.Restored):
                    self.assignment.seat(actor, agent.name)
                if actor.group == self.assignment.group or isinstance(
                    event, worker.PreloadStale | worker.NotRecoverable
                ):
                    self._handle_worker_event(agent, report.rank, event)

    @property
    def _is_tainted(self) -> bool:
        """A step that ends after an engine has died may have been trained on that engine's errors."""
        return any(not self._failed[each.rank][1].actor.is_trainer for each in self._failures)

    def _actor_failed(self, agent: AgentHandle, told: ActorReport, report: WorkerFailed) -> None:
        """Without a profile, only what the job does next shows whether it can do without an actor."""
        failure = replace(report, rank=len(self._failed), at=agent.on_our_clock(report.at), step=self.step)
        self._failed[failure.rank] = agent.name, told
        is_fatal = told.fate is Fate.LOST and (self._has_profile or bool(self._failures))
        if told.fate is None or told.actor.is_trainer or is_fatal:
            self._failures += [*self._lost, failure]
            self._lost = []
            return
        fault = self._root_cause([failure])
        if told.fate is Fate.RESTARTED:
            self._context.incidents.report_failure(fault, "none", "Ray starts it again")
        else:
            self._context.incidents.warn(f"{fault.headline}; the job restarts unless it goes on without it")
            self._lost.append(failure)
            self._monitor.actor_died(fault)

    def _root_cause(self, failures: list[WorkerFailed]) -> Fault:
        first = min(
            failures,
            key=lambda each: (
                each.finding.causality == "symptom",
                self._failed[each.rank][1].actor.name == DRIVER,
                each.at,
            ),
        )
        node, told = self._failed[first.rank]
        fault = root_cause.find_root_cause([first], [], {first.rank: node})
        headline = f"{told.actor.describe(node, told.call)} {first.what}{root_cause.at_step(first.step)}"
        # The driver's log has all that the actors print, and no actor has another.
        return dataclasses.replace(fault, headline=headline, ranks=[], evidence=[headline, *fault.evidence[1:]])

    def _record_calls(self) -> None:
        self._calls_recorded = now()
        actors = sum(map(Counter, self._actors.values()), Counter[str]())
        means = {
            name: {call: round(seconds / max(actors[name], 1), 4) for call, seconds in calls.items()}
            for name, calls in self._seconds.take().items()
        }
        if means:
            self._context.ledger.record(Called(time=self._context.ledger.time(), seconds=means))


class RayRestarts(InPlaceRestarts):
    """Keeps the cluster while its nodes stay the same, and the driver if only its trainers have failed."""

    attempt_class = RayAttempt

    def __init__(self, context: LeaderContext, pool: NodePool, checkpoints: CheckpointCoordinator) -> None:
        super().__init__(context, pool, checkpoints)
        self._broken_clusters = 0
        self._only_trainers_failed = False

    @property
    def time_to_open(self) -> float:
        return self._context.job.settings.startup_timeout + REQUEST_TIMEOUT

    def meeting_point(self, assignment: RankAssignment) -> commands.Request[commands.Address]:
        """Ray takes up to a minute to notice a lost node, and a new cluster starts in seconds."""
        members = [agent.registration.instance for agent in assignment.agents.values()]
        name = repr((self._context.ledger.epoch, self._broken_clusters, members))
        self._context.agents.send(self._pool.nodes.keys() - assignment.nodes, commands.LeaveRay())
        return commands.StartRayHead(hashlib.sha256(name.encode()).hexdigest())

    def attempt_failed(self, attempt: Attempt, fault: Fault) -> None:
        super().attempt_failed(attempt, fault)
        self._only_trainers_failed = attempt.has_kept_workers
        self._broken_clusters += fault.cause == RAY_FAILED or (fault.kind == "hang" and not attempt.is_stepping)

    async def find_survivors(self, assignment: RankAssignment) -> dict[str, Survivors | None]:
        requests = dict.fromkeys(assignment.nodes, commands.StopWorkers(keep_within=0.0))
        return dict((await self._pool.require(requests, REQUEST_TIMEOUT)).values)

    def choose(
        self,
        survivors: Mapping[str, Survivors | None],
        assignment: RankAssignment,
        source: Source | None,
        may_rejoin: Callable[[SetUp], bool],
        *,
        cold: bool,
    ) -> SetUp | None:
        is_worth_saying = self._only_trainers_failed or self._problem
        problem = self._problem
        self._problem = None
        self._only_trainers_failed = False
        set_ups = {each.set_up if each else None for each in map(survivors.get, assignment.nodes)}
        if None in set_ups or len(set_ups) > 1:
            problem = problem or f"{UNFINISHED_SYNC}, or new trainers cannot join the engines"
        elif not isinstance(source, FromMemory):
            problem = problem or "no step of theirs is in memory"
        if problem and is_worth_saying:
            say(f"restarting the whole job, and not only its trainers: {problem}")
        return None if problem or cold else set_ups.pop()
