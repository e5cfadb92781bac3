"""Serve `goodput save`, `stop` and `update`, and run all that a user has asked of a live job beside its attempts."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator

from goodput.errors import GoodputError
from goodput.harness.control.agents import AgentHandle
from goodput.harness.leader.attempt import Attempt
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.checkpoint_manager import CheckpointManager
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.monitors.resumes import EarlierSteps
from goodput.harness.leader.node_pool import NodePool
from goodput.harness.leader.on_checkpoint import CheckpointCommands
from goodput.harness.leader.pinned_code import CodeVersions
from goodput.harness.leader.requested_stops import RequestedStops
from goodput.harness.leader.standbys import Standbys
from goodput.harness.leader.updates import Updates
from goodput.harness.protocol import commands, reports, worker
from goodput.ledger.events import Status
from goodput.store import requests
from goodput.store.requests import Answer, Order
from goodput.utils.aio import create_task, to_daemon_thread
from goodput.utils.console import say, valid_text
from goodput.utils.log import ignoring

_TIME_TO_ANSWER = 10.0


class Steering:
    """Takes each order to the part that it is for, and has the workers wait where one of those wants them to stop."""

    def __init__(
        self,
        context: LeaderContext,
        pool: NodePool,
        manager: CheckpointManager,
        checkpoints: CheckpointCoordinator,
        earlier: EarlierSteps,
        attempt: Callable[[], Attempt | None],
        standbys: Standbys,
    ) -> None:
        self._context = context
        self._manager = manager
        self._checkpoints = checkpoints
        self._attempt = attempt
        self._versions = CodeVersions(context, earlier)
        self.updates = Updates(context, checkpoints, self._versions, earlier, self._send_hold, standbys)
        self.stops = RequestedStops(context)
        self._commands = CheckpointCommands(context, pool, manager, lambda: self._running is not None)
        self._running: Attempt | None = None
        """The attempt whose workers have been started, and have not ended."""
        self._hold: int | None = None
        self._is_open = False
        self._signals = 0
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._duties: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        if not self._context.ledger.state.steering.is_pinned:
            self.updates.give_up("the job was launched again")
        await self._versions.pin_launch()
        self._is_open = True
        if self._versions.is_pinning:
            self._duties.append(create_task(self._versions.watch_disk()))
        if self._context.job.runs_on_checkpoint:
            self._duties.append(create_task(self._commands.run()))
        self.tick()

    def take(self, order: Order) -> None:
        """It is found again at each look, until it has been answered."""
        if self._is_open and order.name not in self._serving:
            self._serving[order.name] = create_task(self._serve(order))

    def tick(self) -> None:
        attempt = self._running
        is_trial = attempt is not None and self.updates.is_on_trial(attempt)
        step = attempt.step if attempt and not is_trial else None
        if self._is_open and (step is not None or is_trial or self.stops.step == 0 or self._is_saved_past_stop):
            self.stops.reached(self._context.ledger.state.step if step is None else step)
        if self._context.job.runs_on_checkpoint:
            self._commands.tick()
        self._send_hold()

    @contextlib.contextmanager
    def following(self, attempt: Attempt) -> Iterator[None]:
        self._running = attempt
        self._hold = None
        self._send_hold()
        task = create_task(self.updates.follow(attempt))
        try:
            yield
        finally:
            task.cancel()
            self._running = None

    def intercepts(self, agent: AgentHandle, report: reports.Report | None) -> bool:
        """Sees every report first. True if the rest of the leader is not to."""
        attempt = self._attempt()
        match report:
            case reports.Register():
                self._versions.send_to([agent.name])
                if self._context.job.runs_on_checkpoint:
                    self._context.agents.send([agent.name], commands.CancelOnCheckpoint())
            case reports.Interrupted():
                self._signals += 1
            case _ if not (attempt and attempt.assignment.agents.get(agent.name) is agent):
                pass
            case reports.WorkerEventReport(event=worker.ReachedHold(step)) if report.attempt == attempt.number:
                self.stops.reached(step + 1)
                self.updates.workers_wait_at(step)
            case reports.Progress() | reports.WorkerEventReport():
                return self.updates.intercepts(agent, report)
        return False

    async def close(self, status: Status) -> None:
        """The job has ended, and its last checkpoint is written."""
        context = self._context
        self.updates.give_up(f"the job has {'finished' if status == 'succeeded' else status}")
        if self._is_open and context.job.runs_on_checkpoint:
            has_time = status == "succeeded" or (self.stops.is_due and not self._signals)
            before = self._signals, context.stop.request
            timeout = context.job.settings.hang_ceiling if has_time else 0.0
            await self._commands.finish(timeout, lambda: (self._signals, context.stop.request) != before)
        self._is_open = False
        if serving := [task for task in self._serving.values() if not task.done()]:
            await asyncio.wait(serving, timeout=_TIME_TO_ANSWER)

    def abandon(self) -> None:
        """The orders that are left are the next leader's."""
        for task in (*self._duties, *self._serving.values()):
            task.cancel()

    @property
    def _is_saved_past_stop(self) -> bool:
        """After a crash, the run may have to do its last steps again."""
        state = self._context.ledger.state
        return self.stops.step is not None and min(state.step, state.saved_step or 0) >= self.stops.step

    def _send_hold(self) -> None:
        """A stop comes one step after the workers have paused, so they wait that much earlier."""
        if (attempt := self._running) is None or self.updates.is_on_trial(attempt):
            return
        steps = [max(step - 1, 1) for step in (self.stops.step, self.updates.stop_step) if step]
        hold = min(steps, default=None)
        if hold != self._hold and not self._context.stop.request:
            self._hold = hold
            self._context.agents.send(attempt.assignment.nodes, commands.HoldAt(hold))

    async def _serve(self, order: Order) -> None:
        context = self._context
        launch = context.ledger.state.lineage.launch
        try:
            if launch and order.epoch < launch.epoch:
                raise GoodputError("the request was meant for a launch that has ended; ask again")
            outcome = await self._carry_out(order)
        except GoodputError as error:
            outcome = Answer(error=valid_text(str(error)))
        while True:
            with ignoring(OSError):
                return await to_daemon_thread(functools.partial(requests.close_order, context.run_dir, order, outcome))
            await asyncio.sleep(1.0)

    async def _carry_out(self, order: Order) -> Answer:
        context = self._context
        if isinstance(order, requests.Update):
            return await self.updates.serve(order.terms(context.run_dir, context.job_key))
        if isinstance(order, requests.Stop):
            self.stops.schedule(order)
            self.tick()
            await context.ledger.flush(_TIME_TO_ANSWER)
            return Answer()
        return await self._save()

    async def _save(self) -> Answer:
        def is_unattached() -> bool:
            return self._running is not None and self._running.is_stepping and not self._running.is_attached

        saving = asyncio.create_task(self._checkpoints.save_for_good())
        saving.add_done_callback(lambda _: self._context.agents.changes.notify())
        try:
            await self._context.agents.changes.until(lambda: saving.done() or is_unattached())
            if not saving.done():
                raise GoodputError("there is nothing to save: the script trains with nothing attached")
        finally:
            saving.cancel()
        step = saving.result()
        say(f"step {step} is saved for good, for `goodput save`")
        return Answer(valid_text(str(await self._manager.folder_of(step) or self._manager.directory.path)))
