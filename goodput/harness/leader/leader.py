"""The leader's main loop: gather nodes, restore, run an attempt, decide, and go round again."""

import asyncio
import functools
import logging
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from goodput import policy
from goodput.errors import GoodputError
from goodput.harness.control.agents import AgentHandle
from goodput.harness.control.retries import relaunches, status_after
from goodput.harness.leader import root_cause
from goodput.harness.leader.attempt import Attempt, Ending
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.checkpoint_manager import CheckpointManager
from goodput.harness.leader.context import LeaderContext, StopReason, StopRequest
from goodput.harness.leader.in_place import InPlaceRestarts
from goodput.harness.leader.leftovers import wait_for_leftovers
from goodput.harness.leader.link_check import LinkChecker
from goodput.harness.leader.monitors.monitors import MonitorHistory
from goodput.harness.leader.node_health import NodeHealthChecker
from goodput.harness.leader.node_pool import NodePool
from goodput.harness.leader.planned_stops import PlannedStops
from goodput.harness.leader.ray import RayRestarts
from goodput.harness.leader.role_scheduler import RoleScheduler
from goodput.harness.leader.rollbacks import Rollbacks
from goodput.harness.leader.slurm_allocation import SlurmAllocation
from goodput.harness.leader.steering import Steering
from goodput.harness.leader.straggler_swaps import StragglerSwaps
from goodput.harness.protocol import commands, reports, worker
from goodput.ledger.events import Action, Ended, Remembered, RestartHistory, Saving, Status
from goodput.policy import AttemptProgress, Fault
from goodput.store.status import ClusterStatus
from goodput.utils.aio import now
from goodput.utils.console import format_ranks, plural, say

_OF_THE_JOB = worker.Signalled | worker.Warned | worker.AutoAttached


class Takeover(NamedTuple):
    """What a leader that replaces another in mid-job knows of the job."""

    predecessor: str
    heard_at: float
    nodes: Collection[str]
    """Those that were active or spare."""
    is_planned: bool = False
    """The predecessor has handed over, and is coming back as a follower."""


class Leader:
    """Decides for the job during one epoch. `_run_attempt` is the story of a recovery."""

    def __init__(self, context: LeaderContext, manager: CheckpointManager) -> None:
        self.hands_over = False
        self._context = context
        self._job = context.job
        self._ledger = context.ledger
        self._incidents = context.incidents
        self._stop = context.stop
        self._manager = manager
        self._pool = NodePool(context)
        self._checkpoints = CheckpointCoordinator(context, self._pool, manager)
        self._in_place = (RayRestarts if self._job.settings.ray else InPlaceRestarts)(
            context, self._pool, self._checkpoints
        )
        self.rollbacks = Rollbacks(context, manager, self._checkpoints, lambda: self._attempt)
        self.planned_stops = PlannedStops(context, self._pool, self._in_place, lambda: self._attempt)
        self._roles = RoleScheduler(context, self._pool, lambda: self._attempt)
        self._allocation = SlurmAllocation(context, self._pool)
        self._health = NodeHealthChecker(context, self._pool, self._allocation)
        self._links = LinkChecker(context, self._pool, self._checkpoints)
        self._swaps = StragglerSwaps(context, self._pool, self.planned_stops)
        state = context.ledger.state
        remembered = state.remembered or Remembered(time=0.0, history=RestartHistory())
        self._monitor_history = MonitorHistory(context.job, remembered.outvoted)
        self.steering = Steering(
            context,
            self._pool,
            manager,
            self._checkpoints,
            self._monitor_history.steps,
            lambda: self._attempt,
            self._in_place.standbys,
        )
        self._updates = self.steering.updates
        self._history = replace(remembered.history, restarts=state.restarts)
        self._rollbacks_in_history = self.rollbacks.count
        self._attempt: Attempt | None = None
        self._interrupted_at: float | None = None
        self._start_cold = False
        self._had_mixed_code = False
        self._restart_at = 0.0
        self._last_line = ""
        context.agents.subscribe(self._handle_report)
        context.agents.vouch_by(lambda agent: self._attempt is not None and self._attempt.steps_with(agent))

    async def run(self, takeover: Takeover | None) -> commands.Shutdown | None:
        """None if this node is leaving, and another is to go on with the job."""
        try:
            await self._manager.open(takeover=takeover is not None)
            await self.steering.open()
            status = await self._take_over(takeover) if takeover else None
            self.planned_stops.nodes_are_back()
            while status is None:
                if self.planned_stops.is_leader_leaving and not self._stop.ends_job:
                    self.hands_over = True
                    return None
                status = await self._run_attempt_or_turn_back()
            if self._stop.error:
                raise self._stop.error
        except GoodputError as error:
            say(str(error), logging.ERROR)
            self._stop.fail(error)
            status = status_after(error, self._job)
            if self._attempt:
                await self._attempt.halt()
        return await self._end(status)

    def tick(self) -> None:
        """Call at every beat."""
        self._ledger.keep_alive()
        self._pool.record(self.cluster_status(None), self._roles.gpus_by_node())
        self._checkpoints.tick()
        self._roles.arrange()
        self.steering.tick()
        if not self._stop.ends_job and (notice := self._allocation.notice()):
            self.planned_stops.allocation_ends(notice.cause, notice.headline)
        if self._allocation.is_out_of_time():  # the requeue must be asked for, even if storage hangs
            self._checkpoints.give_up()
        self.planned_stops.dismiss_leaving_nodes()
        if attempt := self._attempt:
            attempt.tick()
            while self._monitor_history.steps.suspects:
                self._health.distrust(self._monitor_history.steps.suspects.pop())
            if attempt.is_stepping and self._stop.request is None:
                self._pool.warm_up_spares()
                self._health.check_spares()
                warned = self._health.warned_about & attempt.assignment.ranks_of.keys()
                suspects = [*filter(None, [attempt.monitors.straggling_node]), *sorted(warned)]
                if not self._updates.is_on_trial(attempt):  # whose code may be turned back, and whose steps are timed
                    if suspects:
                        self._in_place.rehearse_for(attempt, suspects[0])
                    self._in_place.keep_standbys(attempt, suspects, self._updates.coming_code)
                if attempt.is_attached and self._pool.could_grow():
                    self.planned_stops.grow()
                self._swaps.tick(attempt)

    async def profile(self, steps: int, ranks: list[int] | None) -> str:
        if self._attempt is None:
            raise GoodputError("the workers are not running")
        return await self._attempt.monitors.profiling.capture(steps, ranks, "requested")

    @property
    def has_several_at_work(self) -> bool:
        return self._attempt is not None and self._attempt.is_stepping and len(self._attempt.assignment.nodes) > 1

    def cluster_status(self, metrics_url: str | None) -> ClusterStatus:
        return self._pool.status(self._attempt.assignment.ranks_of if self._attempt else {}, metrics_url)

    async def requeue_if_due(self) -> None:
        if self.steering.stops.is_due:
            self.steering.stops.end_for_good()
        elif self._stop.request and self._stop.ends_job and not self._stop.error:
            await self._allocation.requeue(self._stop.request.cause)

    def close(self) -> None:
        """Stop all background work, since the job has ended or has another leader."""
        self._context.agents.subscribe(lambda *_: None)
        self._checkpoints.give_up()
        self._allocation.close()
        self._roles.close()
        self.steering.abandon()

    async def _run_attempt_or_turn_back(self) -> Status | None:
        """An error that would end the job ends only the update, if its code is on trial."""
        try:
            return await self._run_attempt()
        except GoodputError as error:
            if (attempt := self._attempt) is None or not self._updates.is_on_trial(attempt):
                raise
            attempt.end_trial()
            await attempt.halt()
            self._attempt = None
            self._stop.withdraw(error)
            self._updates.trial_failed(str(error))
            return None

    async def _run_attempt(self) -> Status | None:
        """Returns the job's status if this ends it."""
        await self._context.agents.changes.until(lambda: self._stop.ends_job, max(self._restart_at - now(), 0))
        self._health.drain_failed_nodes()
        if fault := next(iter(self._pool.faults.values()), None):
            return self._recover(fault, AttemptProgress(None, 0.0), now())
        if (assignment := await self._pool.wait_for_nodes()) is None:
            return self._too_few_nodes()
        await self._health.check_active_nodes()
        began = now()
        first = assignment.nodes[0]
        urls = await self._roles.prepare_attempt(assignment, lambda: self.planned_stops.is_leader_leaving)
        meeting_point = self._in_place.meeting_point(assignment)
        opened = await self._pool.require({first: meeting_point}, self._in_place.time_to_open)
        opened.raise_errors()
        await self._pool.wait_for_silent_neighbours()
        survivors = await self._in_place.find_survivors(assignment)
        rollbacks = self.rollbacks.count
        source = await self._checkpoints.choose_restore_source()
        plan = await self._updates.plan(source, assignment.world_size)
        attempt = self._in_place.attempt_class(
            self._context, self._pool, self._checkpoints, self._monitor_history, assignment, began
        )
        if plan.is_trial and not await self._updates.announce_trial(attempt):
            return None

        # All of that took time. Nothing is awaited between these checks and the command to start.
        if self._stop.ends_job:
            return "stopped"
        if self.planned_stops.is_leader_leaving or self.rollbacks.count != rollbacks:
            return None
        if loss := root_cause.lost_nodes(assignment, None):
            return self._recover(loss, AttemptProgress(None, now() - began), now())
        if opened.failures or not (self._pool.is_intact(assignment) and self._checkpoints.can_restore(source)):
            return None
        if urls is None:
            return None
        if not self._updates.can_start(plan):
            return None
        self._stop.nodes_reassigned()
        self.rollbacks.begin_attempt()
        if disk_server := self._context.disk_server:
            disk_server.job_has_formed()
            disk_server.assign_ranks(assignment.ranks_of)
        if rollbacks != self._rollbacks_in_history:
            self._rollbacks_in_history = rollbacks
            self._remember(policy.after_rollback(self._history))
        self._attempt = attempt
        self._roles.give_urls(attempt, urls)
        self._updates.begin_attempt(attempt, plan)
        cold = self._start_cold or plan.is_cold
        await attempt.start(
            plan.source,
            opened.values[first],
            None if plan.is_trial else self._interrupted_at,
            cold=cold,
            swaps_groups=self._in_place.is_possible and not cold,
            rejoins=self._in_place.choose(
                survivors, assignment, source, functools.partial(self._updates.may_rejoin, plan), cold=cold
            ),
            code=plan.code,
            standbys=self._in_place.standbys.ready,
        )

        with self.steering.following(attempt):
            ending = await attempt.watch()
        is_trial = self._updates.is_on_trial(attempt)
        if ending is Ending.FINISHED and not (self._stop.ends_job or is_trial) and self.rollbacks.count == rollbacks:
            fault, self._last_line = await wait_for_leftovers(self._context, assignment)
            ending = fault or ending
        noticed = now()
        await attempt.halt()
        await self._roles.attempt_ended(assignment.nodes)
        self._attempt = None
        if isinstance(ending, Fault):
            ending = await self._links.explain(ending, assignment)
        await self._pool.wait_for_silent_neighbours()
        self._start_cold = ending is Ending.PRELOAD_STALE
        if is_trial:
            ending = self._updates.conclude_trial(attempt, ending)
        has_finished = ending is Ending.FINISHED or (isinstance(ending, Fault) and ending.cause == policy.EXIT_HANG)
        if has_finished and self.rollbacks.count != rollbacks:
            ending = Ending.STOPPED
        if ending not in (Ending.NOT_IN_PLACE, Ending.MIXED_CODE):  # which are part of the same recovery
            self._interrupted_at = noticed
        return self._conclude(attempt, ending, noticed)

    def _conclude(self, attempt: Attempt, ending: Ending | Fault, noticed: float) -> Status | None:
        if ending is Ending.FINISHED:
            is_first = attempt.number == self._ledger.state.first_attempt and self._job.replica is None
            if self._job.is_command and attempt.step is None:
                raise GoodputError(
                    f"{self._job.arguments[0]} has ended, and no step was seen, so nothing was watched or saved. If it "
                    "trains in processes of its own, give goodput the script that they run; if not, add --no-python"
                )
            if is_first and (finish_note := attempt.finish_note):
                say(finish_note)
            return "succeeded"
        if ending is Ending.MIXED_CODE:
            self._restart_on_one_code(attempt)
        self._had_mixed_code = ending is Ending.MIXED_CODE and not attempt.is_in_place
        # Nodes that go down together are missed one by one, and one that is going down loses its workers first.
        has_finished = isinstance(ending, Fault) and ending.cause == policy.EXIT_HANG
        if not (self._stop.ends_job or has_finished) and (
            loss := root_cause.lost_nodes(attempt.assignment, attempt.step)
        ):
            ending = loss
            noticed = now()
        if isinstance(ending, Fault):
            self._in_place.attempt_failed(attempt, ending)
            status = self._recover(ending, attempt.progress, noticed)
            self._start_cold &= not attempt.is_in_place  # a warm restart is the next thing to try
            return status
        return "stopped" if self._stop.ends_job else None

    def _restart_on_one_code(self, attempt: Attempt) -> None:
        """An edit may have come while the workers started. If it happens again, the nodes have different copies."""
        if self._had_mixed_code:
            raise GoodputError(f"{attempt.mixed_code}, and all ranks must run the same code; give each node the same")
        say(f"restarting{' warm, and not in place' * attempt.is_in_place}: {attempt.mixed_code}")

    def _recover(self, fault: Fault, progress: AttemptProgress, noticed: float) -> Status | None:
        fault = self._pool.with_its_domain(fault)
        if self._stop.ends_job:
            self._incidents.report_failure(fault, "stop", "stopping with the newest snapshot", noticed)
            return "stopped"
        if self._job.has_guests:
            self._incidents.report_failure(fault, "stop", "saving the newest snapshot", noticed)
            return "failed"
        self._checkpoints.interval.failed(noticed)
        budget = self._job.settings.max_restarts
        if self._job.replica is None:
            decision = policy.decide(fault, progress, self._history, self._pool.capacity_without(fault.nodes), budget)
        else:
            decision = policy.decide_for_replica(fault, progress, self._history, budget)
        self._start_cold = decision.cold
        self._restart_at = now() + decision.delay
        self._interrupted_at = fault.began or noticed
        self._incidents.report_failure(fault, decision.action, decision.reason, noticed)
        for name in fault.nodes:
            if decision.drain:
                self._health.drain(name, fault.cause)
            elif decision.deprioritize:
                self._pool.deprioritize(name)
            elif self._job.replica is not None:  # the job's own leader acts on the node
                self._pool.clear_fault(name)
        self._remember(decision.history)
        self._health.suspect((fault.nodes or self._pool.active) if decision.check else [])
        if fault.cause == policy.EXIT_HANG:
            self._last_line = (
                f"the script ran to its last line, but {format_ranks(fault.ranks)} had to be ended afterwards, "
                "so its exit work, such as an upload, may be unfinished"
            )
        if decision.action == "requeue":
            self._stop.ask(StopRequest(StopReason.TOO_FEW_NODES, fault.cause))
        ends: dict[Action, Status] = {"stop": "failed", "requeue": "stopped", "none": "succeeded"}
        return ends.get(decision.action)

    def _remember(self, history: RestartHistory) -> None:
        """In the ledger too, for a leader that takes over."""
        self._history = history
        self._ledger.record(
            Remembered(
                time=self._ledger.time(),
                history=history,
                last_resort=sorted(self._pool.last_resort),
                outvoted=sorted(self._monitor_history.replicas.outvoted),
            )
        )

    async def _take_over(self, takeover: Takeover) -> Status | None:
        state = self._ledger.state
        pool = self._pool
        # The last leader may have died in a recovery, and the nodes that it had missed are not reported again.
        # Spares are waited for too: one may be needed, or hold the only copy of a snapshot.
        expected = {*pool.active, *takeover.nodes} - {takeover.predecessor} - state.recently_lost
        await pool.wait_for_return(expected | {takeover.predecessor} if takeover.is_planned else expected)
        gone = {
            name: state.ranks_of(name)
            for name in state.active_nodes
            if name not in pool.nodes and name not in state.recently_lost
        }
        if takeover.is_planned and not gone:
            self._interrupted_at = takeover.heard_at
            return None
        fault = root_cause.node_loss(gone or {takeover.predecessor: ()}, state.step, takeover.heard_at)
        return self._recover(fault, AttemptProgress(state.step, state.attempt_seconds), now())

    def _too_few_nodes(self) -> Status:
        if not self._stop.ends_job:
            joined = plural(len(self._pool.available()), "node")
            problem = f"only {joined} of {self._pool.size.min_nodes} joined in time"
            if not (self._pool.active or relaunches(self._job)):
                raise GoodputError(f"{problem}; do all of them reach this one, and share its run directory?")
            self._stop.ask(StopRequest(StopReason.TOO_FEW_NODES, "too_few_nodes"))
            say(f"{problem}; stopping with the state saved", logging.WARNING)
        return "stopped"

    async def _end(self, status: Status) -> commands.Shutdown:
        ledger = self._ledger
        request = self._stop.request
        self.rollbacks.close()
        if self._checkpoints.has_unsaved:
            ledger.record(Saving(time=ledger.time()))
        saved, _ = await asyncio.gather(self._checkpoints.make_durable(), self._roles.stop_replicas(status))
        await self._checkpoints.close()
        await self.steering.close(status)
        if not saved:
            say(
                "the newest state is not on storage; the same command resumes from what is left in the nodes' memory, "
                "or else from the last checkpoint",
                logging.ERROR,
            )
            status = "stopped" if status != "failed" and relaunches(self._job) else "failed"
        elif request and request.reason is StopReason.REPLICA_ENDS:
            status = "succeeded" if request.status == "succeeded" else "stopped"
        elif status == "stopped":
            step = self._manager.newest_step
            is_named = self._job.settings.run_dir or self._job.run_name
            how = (
                "run the same command to resume"
                if is_named
                else f"to resume, add --run-dir {self._context.run_dir.path}"
            )
            say(f"stopped{'' if step is None else f' with step {step} saved'}; {how}")
        ledger.record(Ended(time=ledger.time(), status=status))
        return commands.Shutdown(status, keep_snapshots=not saved, last_line=self._last_line)

    def _handle_report(self, agent: AgentHandle, report: reports.Report | None) -> None:
        if self.steering.intercepts(agent, report):
            return
        match report:
            case reports.ActorReport(report=reports.WorkerEventReport(event=event)) if isinstance(event, _OF_THE_JOB):
                self._handle_report(agent, report.report)
            case None:
                self._node_lost(agent)
            case reports.Register():
                self._pool.joined(agent)
                for batch in report.fingerprints if self._attempt is None else ():
                    if self._ledger.state.first_attempt <= batch.attempt == self._ledger.state.attempts - 1:
                        self._monitor_history.steps.fingerprints.add(batch)
                self._checkpoints.node_joined(agent)
                self._roles.node_joined(agent)
            case reports.GpusDetected(count):
                self._pool.set_gpus(agent.name, count)
            case reports.GpuFailed():
                self._health.gpu_failed(agent.name, report)
            case reports.StandbysChanged(ready):
                self._in_place.standbys.changed(agent.name, ready)
            case reports.GpuWarned():
                self._health.warned_about.add(agent.name)
            case reports.Interrupted(number) | reports.WorkerEventReport(event=worker.Signalled(number)):
                self.planned_stops.signalled(agent.name, number)
            case reports.StopReplica(status):
                self._stop.ask(StopRequest(StopReason.REPLICA_ENDS, "replica_ends", status=status))
            case reports.ServerStarts():
                self._roles.server_starts(agent.name, report)
            case reports.ReplicaFailed():
                self._roles.replica_failed(report)
            case reports.WorkerEventReport(event=worker.Warned(text)):
                self._incidents.warn(text)
            case reports.WorkerEventReport(event=worker.AutoAttached(what)):
                self._incidents.say_once(f"attached {what}")
            case reports.WorkerEventReport(event=worker.LossSpike() as event):
                if self._attempt and report.attempt == self._attempt.number and not self._stop.request:
                    self.rollbacks.loss_changed(report.rank, event)
            case _ if self._attempt and isinstance(report, reports.AttemptReport):
                said = report.report if isinstance(report, reports.ActorReport) else report
                if isinstance(said, reports.WorkerEventReport) and isinstance(said.event, worker.NotRecoverable):
                    self._in_place.refused(said.event)
                self._attempt.handle_report(agent, report)

    def _node_lost(self, agent: AgentHandle) -> None:
        if agent.name in self._pool.spares():
            self._incidents.spare_lost(agent.name)
        self._pool.lost(agent.name)
        self._in_place.standbys.changed(agent.name, [])
        self.planned_stops.node_lost(agent.name)
        self._checkpoints.node_lost(agent)
        self._roles.node_lost(agent.name)
        self._health.node_lost(agent.name)
        if self._attempt:
            self._attempt.node_lost(agent)
