"""One start of the job's workers, followed until it finishes, fails or is stopped."""

import dataclasses
import enum
import secrets
import signal
from collections.abc import Callable

from msgspec.structs import replace

from goodput.checkpoint.snapshot.records import SnapshotId
from goodput.config.settings import needing_attach
from goodput.harness.control.agents import AgentHandle
from goodput.harness.control.pulse import Pulse
from goodput.harness.leader import root_cause, script_saves, standby_plan
from goodput.harness.leader.attempt_log import AttemptRecorder
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.monitors.monitors import MonitorHistory, Monitors, collect_diagnostics
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, NodePool, RankAssignment
from goodput.harness.protocol import commands, reports, worker
from goodput.harness.protocol.status_page import Verdict
from goodput.harness.protocol.worker import FromMemory, FromStorage, Restored, SetUp, SnapshotTaken, Source
from goodput.ledger.events import AttemptStarted
from goodput.policy import AttemptProgress, Fault
from goodput.utils.aio import create_task, now
from goodput.utils.console import plural, say

_TIME_TO_ATTACH = 60.0  # a script may take steps before it does, as in a search for its learning rate
_WAIT_FOR_A_CAUSE = 1.5
_WAIT_FOR_ALL_TO_FINISH = 30.0


class AttemptPhase(enum.Enum):
    """Where an attempt is in its life."""

    RUNNING = "running"
    """The workers are starting or training."""
    SAVED = "saved"
    """They have taken their last snapshot for a planned stop, and are on their way out."""
    FINISHED = "finished"
    """The script has left its training loop. It may do other work, or train again."""
    ENDED = "ended"
    """The workers are gone, and later reports do not count."""


class Ending(enum.Enum):
    """How an attempt ended, if not with a `Fault`."""

    FINISHED = "finished"
    """The script has run to its end."""
    STOPPED = "stopped"
    """It was stopped on request."""
    PRELOAD_STALE = "preload_stale"
    """The fork server's imports no longer suit the script, which must start cold."""
    NOT_IN_PLACE = "not_in_place"
    """It was a restart in place or on standbys, which a worker has found that it cannot join."""
    MIXED_CODE = "mixed_code"
    """Its ranks have imported different versions of the user's code."""
    SERVER_RESTARTS = "server_restarts"
    """A server to which it has sent its weights is about to start again without them."""


class Attempt:
    """Starts the workers, collects what their agents report, and says how it ended."""

    def __init__(
        self,
        context: LeaderContext,
        pool: NodePool,
        checkpoints: CheckpointCoordinator,
        history: MonitorHistory,
        assignment: RankAssignment,
        began: float,
    ) -> None:
        """`began` is when the nodes were chosen."""
        self.number = max(context.ledger.state.attempts, *(n.agent.registration.attempts for n in pool.nodes.values()))
        self.assignment = assignment
        self.phase = AttemptPhase.RUNNING
        self.has_kept_workers = False
        self.urls: dict[str, str] = {}
        """Of the roles that the workers name. Set it before `start`."""
        self.counts_for_itself = False
        """See `worker.Recoverable`."""
        self.later_loops = 0
        """How often a rank has begun another loop over `run.steps`."""
        self.mixed_code = ""
        """What differs, if the ranks do not run the same code."""
        self._sources: dict[str, tuple[str, str]] = {}
        """For each of the user's modules: the first node that has reported it, and its digest."""
        self._context = context
        self._agents = context.agents
        self._pool = pool
        self._checkpoints = checkpoints
        self._history = history
        self._began = began
        self._log = AttemptRecorder(context.ledger, self._step_sources, began)
        self.monitors = Monitors(context, checkpoints, history, assignment, self.number, self._log)
        self._group_rank = {name: group_rank for group_rank, name in enumerate(assignment.nodes)}
        self._pulse = Pulse()
        self._source: Source | None = None
        self._interrupted_at: float | None = None
        self._step_before = context.ledger.state.step
        self._resumption: tuple[str, int] | None = None
        """What to say of the resume once a step has ended, and how many steps were lost."""
        self._warm = False
        self._has_standby = False
        self._recoverable_nodes: set[str] = set()
        self._has_said_unattached = False
        self._signalled = False
        self._restored: dict[int, Restored] = {}
        self._failures: list[reports.WorkerFailed] = []
        self._exits: list[reports.WorkerExited] = []
        self._has_lost_node = False
        self._cut_short: Ending | None = None
        self._command: commands.StartWorkers | None = None
        self._left_at: int | None = None
        """The step at which the script has left its loop by `break`."""
        self._rejected: SnapshotId | None = None
        """The newest snapshot that was put together from replicas that differ."""
        self._snapshot_costs: dict[SnapshotId, float] = {}
        self._final_snapshots: dict[int, SnapshotId] = {}
        """The ranks that wait after their last snapshot."""

    @property
    def step(self) -> int | None:
        """The next step to do, as far as the leader has heard."""
        restored = next(iter(self._restored.values()), None)
        return None if restored is None else (restored.step or 0) + self._log.done

    @property
    def is_attached(self) -> bool:
        """Whether every rank saves through goodput, and so can stop at an agreed step."""
        if self._context.job.replica is not None:  # its next step may wait for a trainer that has gone
            return False
        return len(self._restored) == self.assignment.world_size and self._restored[0].source != "script"

    @property
    def is_stepping(self) -> bool:
        return self._log.done > 0

    @property
    def is_in_place(self) -> bool:
        return self._command is not None and self._command.is_in_place

    @property
    def is_recoverable(self) -> bool:
        """Whether its workers may be able to go on in place."""
        return self._swaps_groups and self.is_attached

    @property
    def is_known_to_recover(self) -> bool:
        """Whether every worker has shown, in a step, that it can."""
        return self.is_recoverable and len(self._recoverable_nodes) == len(self.assignment.nodes)

    @property
    def has_ended(self) -> bool:
        return self._has_failed()

    @property
    def progress(self) -> AttemptProgress:
        counted = any(restored.step is not None for restored in self._restored.values())
        # The groups that stand in for torch's may be the cause of an early exception, as a fork may.
        is_warm_or_in_place = self._warm or self._swaps_groups
        step = self.step if self.is_stepping else None
        return AttemptProgress(
            step, now() - self._began, counted, is_warm_or_in_place, self.is_in_place, self._log.done
        )

    @property
    def finish_note(self) -> str | None:
        """What to tell the user if this, a launch's first attempt, has finished."""
        restored = next(iter(self._restored.values()), None)
        if restored is None and isinstance(self._source, FromStorage):
            return f"{self._source.folder} was not loaded, since the script did not call goodput.attach"
        if restored is None and (flags := needing_attach(self._context.job.settings)):
            return (
                f"no step was seen, so {' and '.join(flags)} had no effect. If the script starts a launcher of "
                "its own, give goodput the script that it would start"
            )
        if restored and restored.step and not self._log.done:
            return (
                f"nothing was left to do: the run had already reached step {restored.step}. To train further, raise "
                "the script's number of steps; to start again, add --fresh or use another --run-dir"
            )
        return None

    async def start(
        self,
        source: Source | None,
        master: commands.Address,
        interrupted_at: float | None,
        *,
        cold: bool,
        swaps_groups: bool,
        rejoins: SetUp | None,
        code: commands.Code | None,
        standbys: standby_plan.Ready,
    ) -> None:
        """`interrupted_at` is when training last stopped, if this is a restart."""
        self._source = source
        self._interrupted_at = interrupted_at
        job = self._context.job
        ledger = self._context.ledger
        assignment = self.assignment
        state = ledger.state
        restart_count = self.number - ledger.state.first_attempt
        self._checkpoints.begin_attempt(self.number, source, assignment.world_size)
        self._command = commands.StartWorkers(
            epoch=ledger.epoch,
            attempt=self.number,
            restart_count=restart_count,
            group_rank=0,
            group_world_size=len(assignment.nodes),
            first_rank=0,
            world_size=assignment.world_size,
            master=master,
            urls=self.urls,
            had_steps=state.step > 0 and (restart_count > 0 or not state.lineage.begins_anew),
            finished_attempts=state.finished_attempts,
            script_saved=script_saves.known(self._context),
            own_wins_after=None
            if rejoins
            else script_saves.own_wins_after(source, state, is_restart=restart_count > 0),
            counter_offset=state.counter_offset,
            snapshot_every=self._checkpoints.interval.every,
            cold=cold,
            code=code,
            swaps_groups=swaps_groups,
            measured_peak=self._history.measured_peak,
            saves_per_rank=not self._history.replicas.compared,
            set_up=rejoins or SetUp(self.number, secrets.token_bytes()),
            skipped=state.lineage.skipped,
            first_loss=state.lineage.first_loss,
            rollbacks=len(state.lineage.rollbacks) + len(state.lineage.corruptions),
            origin=state.lineage.origin.epoch if state.lineage.origin else 0,
        )
        calls_standbys = rejoins is not None
        if not (rejoins or cold) and (store := self._store_of_standbys(standbys)):
            self._command = replace(self._command, master=store, swaps_groups=False)
            calls_standbys = True
        requests = {name: self._command_for(name, with_standbys=calls_standbys) for name in assignment.nodes}
        replies = await self._pool.require(requests, job.settings.startup_timeout + REQUEST_TIMEOUT)
        replies.raise_errors()
        self._warm = any(replies.values.values())
        ledger.record(
            AttemptStarted(
                time=ledger.time(self._began),
                attempt=self.number,
                nodes=assignment.nodes,
                world_size=assignment.world_size,
                workers_per_node=[len(ranks) for ranks in assignment.ranks_of.values()],
                warm=self._warm,
                in_place=self.is_in_place,
                code=code.version if code else None,
                commit=code.commit if code else None,
                standby=self._has_standby,
                observed=job.program is not None or job.has_guests or bool(job.role and job.role.health),
            )
        )

    def standby_command(
        self, node: str, store: commands.Address | None = None, code: commands.Code | None = None
    ) -> commands.StartWorkers:
        """Makes standbys for this node's ranks: for a warm restart, that meet at `store`, or else for one in place."""
        assert self._command is not None
        return self._command_for(
            node,
            with_standbys=True,
            is_standby=True,
            source=None,
            own_wins_after=None,
            cold=False,
            code=code or self._command.code,
            restart_count=self._command.restart_count + 1,
            swaps_groups=store is None,
            master=store or self._command.master,
        )

    async def watch(self) -> Ending | Fault:
        """Wait for a failure, for all workers to exit, or for a request to stop and then for that stop."""
        stop = self._context.stop
        self.monitors.start()
        try:
            await self._agents.changes.until(lambda: self._has_failed() or self._all_exited() or stop.request)
            if not (self._has_failed() or self._all_exited()):
                await self._stop_at_next_step()
        finally:
            self.monitors.stop()
        if stop.error:
            raise stop.error
        if self._cut_short:
            return self._cut_short
        # A script that does not attach dies of the signal that it is sent, and a job that is saved has nothing to lose.
        is_safe = stop.ends_job and (self._signalled or self.phase is AttemptPhase.SAVED)
        if fault := await self.monitors.corruption.fault() or (None if is_safe else await self._fault()):
            return fault
        exited_cleanly = self._all_exited() and not any(each.code for each in self._exits)
        has_finished = stop.request is None or (exited_cleanly and self.phase is AttemptPhase.FINISHED)
        newest = self._checkpoints.index.newest()
        if has_finished and self._left_at is not None and not (newest and newest.final):
            self._context.incidents.warn(
                f"the state in which the loop was left, at step {self._left_at}, is not saved: not every rank left it "
                "at that step and then ran its exit handlers. The last step that all completed is saved"
            )
        return Ending.FINISHED if has_finished else Ending.STOPPED

    async def halt(self) -> None:
        """End the workers, and close the attempt's part of the ledger."""
        if self.phase is not AttemptPhase.ENDED:
            index = self._checkpoints.index
            failed = {failure.rank for failure in self._failures}
            # If the failed ranks have their part of a snapshot, the others get a moment to finish theirs.
            is_near = index.furthest and failed and failed <= index.copies(index.furthest).keys()
            keep_within = commands.TIME_TO_PARK + 2 * self._history.timeouts.usual_step if self._keeps_workers else None
            self.has_kept_workers = keep_within is not None
            command = commands.StopWorkers(index.furthest.step if index.furthest and is_near else None, keep_within)
            timeout = self._context.job.shutdown_timeout + REQUEST_TIMEOUT + (keep_within or 0)
            await self._pool.require(dict.fromkeys(self.assignment.nodes, command), timeout)
            self.phase = AttemptPhase.ENDED
            self.monitors.resume.close()
            self._say_resumed(None)
            self._log.close()
            self._say_what_needs_attach()
            self._agents.changes.notify()

    def tick(self) -> None:
        if self.phase is not AttemptPhase.ENDED:
            self.monitors.observe(rows := self._log.advance(now()))
            if stepped := [row.time for row in rows if row.steps]:
                self._say_resumed(stepped[0])
            if now() - self._began > _TIME_TO_ATTACH:
                self._say_what_needs_attach()
            if self.is_stepping and self._checkpoints.interval.catch_up(now()):
                self._agents.send(self.assignment.nodes, commands.SetSnapshotInterval(1))

    def end_for_server(self) -> None:
        """At once, since its step may be waiting for that server."""
        self._cut_short = self._cut_short or Ending.SERVER_RESTARTS
        self._agents.changes.notify()

    def end_trial(self) -> None:
        """At once, since nothing that it has done is to be saved."""
        self._cut_short = self._cut_short or Ending.STOPPED
        self._agents.changes.notify()

    @property
    def recorder(self) -> AttemptRecorder:
        return self._log

    def steps_with(self, agent: AgentHandle) -> bool:
        """Whether this node's workers must be alive, since those of other nodes go on stepping."""
        is_one_of_several = self.assignment.agents.get(agent.name) is agent and len(self.assignment.nodes) > 1
        return is_one_of_several and not self._has_failed() and self._pulse.is_beating(now())

    def node_lost(self, agent: AgentHandle) -> None:
        self._has_lost_node |= self.assignment.agents.get(agent.name) is agent

    def handle_report(self, agent: AgentHandle, report: reports.AttemptReport) -> None:
        is_ours = report.attempt == self.number and self.assignment.agents.get(agent.name) is agent
        if not is_ours or self.phase is AttemptPhase.ENDED:
            return
        match report:
            case reports.Progress():
                for row in report.rows:
                    row.time = agent.on_our_clock(row.time)
                if report.fingerprints:
                    self.monitors.resume.observe(report.fingerprints)
                self._pulse.observe(report.rows, now())
                self._log.add(self._group_rank[agent.name], report.rows)
                if agent.name == self.assignment.nodes[0]:
                    self.tick()
            case reports.WorkerEventReport():
                self._handle_worker_event(agent, report.rank, report.event)
            case reports.WorkerFailed():
                self._failures.append(replace(report, at=agent.on_our_clock(report.at)))
            case reports.WorkerExited():
                self._exits.append(report)

    def _command_for(self, node: str, *, with_standbys: bool, **changes: object) -> commands.StartWorkers:
        assert self._command is not None
        ranks = self.assignment.ranks_of[node]
        source = self._source
        source = source.for_ranks(ranks) if isinstance(source, FromMemory) else source
        own = {"group_rank": self._group_rank[node], "first_rank": ranks.start, "source": source}
        command = replace(self._command, **own | changes)
        key = standby_plan.standby_key(command, len(ranks)) if with_standbys else None
        return replace(command, standbys=key)

    def _store_of_standbys(self, ready: standby_plan.Ready) -> commands.Address | None:
        """Where the standbys for a warm restart have met, if all are ready and can be this attempt's workers.

        They have freed their weights, and have not looked for a framework's own checkpoint since their set-up.
        """
        assert self._command is not None
        store = standby_plan.meeting_place(ready, self.assignment.nodes[0])
        if store is None or not isinstance(self._source, FromMemory) or self._command.own_wins_after is not None:
            return None
        keys = {node: self.standby_command(node, store).standbys for node in self.assignment.nodes}
        return store if standby_plan.are_all_ready(ready, keys) else None

    @property
    def _step_sources(self) -> int:
        """How many nodes report steps."""
        return len(self.assignment.nodes)

    @property
    def _swaps_groups(self) -> bool:
        return self._command is not None and self._command.swaps_groups

    @property
    def _resumed(self) -> str:
        return "resumed in place" if self.is_in_place else "resumed on standbys" if self._has_standby else "resumed"

    @property
    def _keeps_workers(self) -> bool:
        return self._context.job.restarts_in_place and not (self._context.stop.ends_job or self._cut_short)

    def _handle_worker_event(self, agent: AgentHandle, rank: int, event: worker.WorkerEvent) -> None:
        self.monitors.handle_worker_event(rank, event)
        match event:
            case Restored():
                self._restored[rank] = event
                self._log.began(replace(event, at=agent.on_our_clock(event.at)))
                if len(self._restored) == self.assignment.world_size:
                    self._all_restored(event)
            case SnapshotTaken() if not (self._context.stop.error or self._cut_short):
                self._snapshot_taken(agent.name, rank, event)
            case worker.StartProfile(seconds):
                self._log.start_profiled(seconds, now())
            case worker.NewHyperparameters() | worker.NextStage():
                self._log.note(event)
            case worker.StandbyCalled():
                self._has_standby = True
            case worker.Recoverable(counts_for_itself):
                self.counts_for_itself |= counts_for_itself
                self._recoverable_nodes.add(agent.name)
            case worker.NoFreeSlot():
                self._checkpoints.make_room(rank, event)
            case worker.SavedItself(at):
                script_saves.record(self._context, self.number, rank, at)
            case worker.StartedOver(file):
                script_saves.started_over(self._context, file)
            case worker.LoopExited(step):
                self._left_at = self._left_at if step is None else step
                self.phase = AttemptPhase.FINISHED
            case worker.LoopResumed():
                self.later_loops += 1
                self._left_at = None
                self.phase = AttemptPhase.RUNNING
            case worker.NotRecoverable(ends_attempt=True):
                self._cut_short = self._cut_short or Ending.NOT_IN_PLACE
            case worker.RunsSources(digests):
                self._compare_sources(agent.name, digests)
            case worker.PreloadStale(variable):
                self._cut_short = Ending.PRELOAD_STALE
                self._context.incidents.warn(f"restarting cold: the script now sets {variable} differently")

    def _compare_sources(self, node: str, digests: dict[str, str]) -> None:
        for module, digest in digests.items():
            first_node, first_digest = self._sources.setdefault(module, (node, digest))
            if digest != first_digest and not self._cut_short:
                name = "the script" if module == "__main__" else f"the module {module}"
                where = f"the ranks on {node}" if node == first_node else f"{first_node} and {node}"
                self.mixed_code = f"{name} differs between {where}"
                self._cut_short = Ending.MIXED_CODE

    def _all_restored(self, restored: Restored) -> None:
        if self.is_attached and self.number == self._context.ledger.state.first_attempt:
            self._checkpoints.try_storage()
        source = self._source
        step = restored.step
        if restored.source != "script":
            self.monitors.resume.begin(step or 0)
        if isinstance(source, FromStorage) and source.weights_only and not restored.is_frameworks:
            say(f"starting at step 0 with the weights of {source.folder}")
        elif step is not None and (self._interrupted_at is not None or restored.source in ("memory", "storage")):
            if restored.is_frameworks:
                where = " from the framework's own checkpoint"
            elif restored.source == "script":
                where = " from its own checkpoint" if step else ""
            elif restored.source == "memory":
                where = " from memory"
            else:
                where = f" from {source.folder}" if isinstance(source, FromStorage) else ""
            message = f"{self._resumed} at step {step}{where}"
            if self._interrupted_at is None:
                say(message)
            else:
                self._resumption = message, max(self._step_before - step, 0)

    def _say_what_needs_attach(self) -> None:
        is_unattached = self.is_stepping and all(each.source == "script" for each in self._restored.values())
        if is_unattached and not self._has_said_unattached and self._context.job.replica is None:
            self._has_said_unattached = True
            if not (flags := needing_attach(self._context.job.settings)):
                return
            self._context.incidents.warn(
                f"the script trains with nothing attached, so {' and '.join(flags)} will have no effect; "
                "it needs goodput.attach, or --auto-attach and a framework that it knows"
            )

    def _say_resumed(self, stepped_at: float | None) -> None:
        """A restart lasts until its first step has ended, since that step may compile."""
        if self._resumption and self._interrupted_at is not None:
            (message, lost), self._resumption = self._resumption, None
            took = "" if stepped_at is None else f" in {stepped_at - self._interrupted_at:.1f} s"
            say(f"{message}{took}; {plural(lost, 'step')} lost{self.monitors.resume.verdict}")

    def _snapshot_taken(self, node: str, rank: int, event: SnapshotTaken) -> None:
        snapshot = event.shard.version
        interval = self._checkpoints.interval
        if self.monitors.corruption.mixes_replicas(snapshot):
            self._rejected = snapshot
            self._checkpoints.index.reject(snapshot)
            self._agents.send(self.assignment.nodes, commands.SavePerRank())
        cost = self._snapshot_costs[snapshot] = max(event.cost, self._snapshot_costs.get(snapshot, 0.0))
        if event.last:
            if not self._final_snapshots:
                create_task(self._resume_after_final_snapshot())
            self._final_snapshots[rank] = snapshot
        if self._checkpoints.snapshot_taken(node, event.shard, event.buffers):
            self._log.snapshotted(snapshot.step)
            if not event.last and self._checkpoints.observe_cost(cost, event.step_seconds):
                self._agents.send(self.assignment.nodes, commands.SetSnapshotInterval(interval.every))
            self._snapshot_costs = {later: each for later, each in self._snapshot_costs.items() if later > snapshot}

    async def _resume_after_final_snapshot(self) -> None:
        """Let the ranks go once their last snapshot is complete and, if it ends training, durable."""
        while True:
            timeout = None if self._context.stop.request else _WAIT_FOR_ALL_TO_FINISH
            await self._until(lambda: len(self._final_snapshots) == self.assignment.world_size, timeout)
            if not await self._others_are_on_their_way():
                break
        snapshot = max(self._final_snapshots.values())
        if len({each.step for each in self._final_snapshots.values()}) > 1:
            self._context.incidents.warn(
                "the ranks finished at different steps; the last one that all completed is saved"
            )
        is_saved = True
        if snapshot.final and self._checkpoints.index.is_complete(snapshot):
            is_saved = await self._checkpoints.make_durable()
        ranks = list(self._final_snapshots)
        self._final_snapshots = {}
        if self._has_failed():
            return
        if snapshot == self._rejected:  # they take it again, each with all that it holds
            self._rejected = None
            self._agents.send(self.assignment.nodes, commands.ResumeWorkers(ranks, Verdict.AGAIN))
            return
        self.phase = AttemptPhase.FINISHED if snapshot.final else AttemptPhase.SAVED
        if snapshot.final or not self._keeps_workers:  # else they are about to be parked
            verdict = Verdict.SAVED if is_saved else Verdict.NOT_SAVED
            self._agents.send(self.assignment.nodes, commands.ResumeWorkers(ranks, verdict))
        self._agents.changes.notify()

    async def _others_are_on_their_way(self) -> bool:
        """Whether the ranks that have not finished are only late. One that has gone further may wait for the rest."""
        is_over = len(self._final_snapshots) == self.assignment.world_size or self._has_failed() or self._exits
        if is_over or self.phase is not AttemptPhase.RUNNING:
            return False
        seen = await collect_diagnostics(self._agents, self.assignment, commands.CollectDiagnostics())
        last = max(self._final_snapshots.values()).step
        others = [status for status in (seen.statuses if seen else ()) if status.rank not in self._final_snapshots]
        return all(status.step is not None and status.step < last for status in others)

    async def _stop_at_next_step(self) -> None:
        stop = self._context.stop
        checkpoints = self._checkpoints
        grace = self._context.job.shutdown_timeout
        nodes = self.assignment.nodes
        assert stop.request is not None
        checkpoints.save_for_stop()
        if not self.is_attached:  # the script has its own way to save, or is still starting
            self._signal_workers(stop.request.signal)
            await self._agents.changes.until(self._has_reacted_to_signal, grace)
        if not self.is_attached or self._has_failed() or self._all_exited():
            return
        paused = await self._pool.require(dict.fromkeys(nodes, commands.PauseAtStep()), REQUEST_TIMEOUT)
        self._agents.send(nodes, commands.StopAt(max(paused.values.values(), default=0) + 1))
        await self._until(lambda: self.phase is not AttemptPhase.RUNNING or self._exits or checkpoints.needs_last_slot)
        if stop.ends_job or self.phase is AttemptPhase.FINISHED:
            saving = create_task(checkpoints.make_durable())  # while the workers wind down
            if stop.request.signal == signal.SIGINT and self.phase is AttemptPhase.FINISHED:
                self._signal_workers(signal.SIGINT)
            try:
                await self._until(lambda: False, grace)
            finally:
                saving.cancel()

    def _signal_workers(self, number: int) -> None:
        self._signalled = True
        self._agents.send(self.assignment.nodes, commands.SendSignal(number))

    def _has_reacted_to_signal(self) -> bool:
        # A rank that has attached outlives the signal, and would wait in vain for one that did not.
        is_split = self._exits and any(restored.source != "script" for restored in self._restored.values())
        return bool(self.is_attached or is_split or self._has_lost_node or self.monitors.hang or self._all_exited())

    async def _fault(self) -> Fault | None:
        if fault := self._node_fault():
            return dataclasses.replace(fault, step=self.step)
        failures = [] if self._signalled else self._failures
        if not (failures or self._has_lost_node):
            return self.monitors.hang
        deadline = now() + _WAIT_FOR_A_CAUSE
        while not (self._has_lost_node or root_cause.is_conclusive(failures)):
            is_one_silent = any(agent.missed > 1 for agent in self.assignment.agents.values())
            if not is_one_silent and (now() > deadline or self._all_exited()):
                break
            await self._agents.changes.until(lambda: self._has_lost_node or root_cause.is_conclusive(failures), 0.05)
        loss = root_cause.lost_nodes(self.assignment, self.step)
        return loss or self._root_cause(failures)

    def _root_cause(self, failures: list[reports.WorkerFailed]) -> Fault:
        return root_cause.find_root_cause(failures, self._exits, self.assignment.node_of)

    def _node_fault(self) -> Fault | None:
        return next((fault for node, fault in self._pool.faults.items() if node in self._group_rank), None)

    def _has_failed(self) -> bool:
        in_workers = self._failures or self._cut_short or self.monitors.hang or self.monitors.corruption.found
        outside = self._has_lost_node or self._node_fault() or self._context.stop.error
        return bool(in_workers or outside or self.phase is AttemptPhase.ENDED)

    def _all_exited(self) -> bool:
        return len(self._exits) == self.assignment.world_size

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Wait for a condition, or for the attempt to be over."""
        await self._agents.changes.until(lambda: self._has_failed() or self._all_exited() or condition(), timeout)
