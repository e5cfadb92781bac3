"""`goodput update`: run some steps on the old code, run them again on the new, and keep the better.

Until the verdict, the run is where the old code has left it. The attempt on trial saves nothing and records no step, so
to go back is only to restart. Whatever cuts an update short, a new leader included, makes it begin again from there.
"""

import enum
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from goodput.checkpoint.snapshot.records import SnapshotId
from goodput.errors import GoodputError
from goodput.harness.control.agents import AgentHandle
from goodput.harness.leader import root_cause
from goodput.harness.leader.attempt import Attempt, Ending
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext, StopReason, StopRequest
from goodput.harness.leader.monitors.resumes import EarlierSteps
from goodput.harness.leader.pinned_code import CodeVersions
from goodput.harness.leader.standbys import Standbys
from goodput.harness.protocol import commands, reports, worker
from goodput.harness.protocol.worker import FromMemory, SetUp, Source
from goodput.ledger.events import CodeComparison, OnTrial, UpdateBegan, UpdateEnded, UpdateVerdict
from goodput.monitors import trials
from goodput.monitors.trials import Measurements
from goodput.policy import NON_FINITE_LOSS, AttemptProgress, Fault
from goodput.store.code import name_some
from goodput.store.requests import Answer, UpdateTerms
from goodput.utils.console import plural, say, show, warn
from goodput.utils.redaction import without_digests

_MOST_TRIALS = 5
_TIME_TO_FETCH = 120.0
_TIME_TO_RECORD = 10.0
_TIME_TO_REPORT = 2.0  # for the last fingerprints, and for the memory


class Blame(enum.Enum):
    """What a fault in a trial is put down to."""

    CODE = "code"
    """The update is turned back."""
    NODE = "node"
    """It is the job's fault like any other, and the update is tried again."""
    FORK = "fork"
    """A warm start may be the cause, so the trial is repeated cold."""
    CHANCE = "chance"
    """A kill or an outage, which counts against the code only if the next trial fails too."""


def blame(fault: Fault, progress: AttemptProgress, *, has_failed_before: bool) -> Blame:
    if fault.kind in ("node_lost", "gpu_fault") or fault.remedy in ("replace_node", "requeue"):
        return Blame.NODE
    if has_failed_before or fault.remedy == "stop" or fault.kind in ("hang", "desync"):
        return Blame.CODE
    if fault.raised and progress.warm and progress.step is None:
        return Blame.FORK
    is_own_error = fault.cause == NON_FINITE_LOSS or (fault.raised and fault.ranks and not fault.is_transient)
    return Blame.CODE if is_own_error else Blame.CHANCE


class AttemptPlan(NamedTuple):
    """Which code an attempt runs, and from which state."""

    code: commands.Code | None
    source: Source | None
    repeats: int | None = None
    """For a trial: how many of its steps the old code has done."""
    is_cold: bool = False

    @property
    def is_trial(self) -> bool:
        return self.repeats is not None


@dataclass
class _Baseline:
    """The old code's half of an update."""

    attempt: int
    start: SnapshotId | None
    """None with `--trial 0`."""
    measured: Measurements
    resumed_at: int = 0
    """The attempt's first step."""
    is_done: bool = False


@dataclass
class _Trial:
    """The new code's half."""

    attempt: Attempt
    old: Measurements
    measured: Measurements
    end: int | None
    """The step that the old code has reached. None with `--trial 0`, for which any one step is enough."""
    has_finished: bool = False

    @property
    def is_done(self) -> bool:
        if self.end is None:
            return self.attempt.is_stepping or self.has_finished
        return (self.attempt.step or 0) >= self.end


class Updates:
    """Takes one update at a time from its request to its verdict."""

    def __init__(
        self,
        context: LeaderContext,
        checkpoints: CheckpointCoordinator,
        versions: CodeVersions,
        earlier: EarlierSteps,
        on_stop_step: Callable[[], None],
        standbys: Standbys,
    ) -> None:
        """`on_stop_step` is called when `stop_step` has changed."""
        self._standbys = standbys
        self._context = context
        self._ledger = context.ledger
        self._state = context.ledger.state.steering
        self._changes = context.agents.changes
        self._checkpoints = checkpoints
        self._versions = versions
        self._earlier = earlier
        self._on_stop_step = on_stop_step
        self._is_accepting = False
        self._baseline: _Baseline | None = None
        self._trial: _Trial | None = None
        self._last_blame: Blame | None = None
        self._held_at = 0

    @property
    def coming_code(self) -> commands.Code | None:
        """The version and the arguments that the job is about to switch to. Known from the request to the verdict."""
        return self._versions.for_nodes(update.code) if (update := self._state.update) else None

    @property
    def stop_step(self) -> int | None:
        """Where the old code is to stop."""
        baseline = self._baseline
        return baseline.measured.steps.stop if baseline and baseline.start and not baseline.is_done else None

    async def serve(self, terms: UpdateTerms) -> Answer:
        """Raises if the update is refused. An earlier leader may have begun it, or even ended it."""
        state = self._state
        notes = []
        if terms.name not in (each.request for each in (state.update, state.verdict) if each):
            notes = await self._accept(terms)
        await self._changes.until(lambda: state.verdict and state.verdict.request == terms.name)
        assert state.verdict is not None
        comparison = state.verdict.comparison
        await self._ledger.flush(_TIME_TO_RECORD)
        return Answer(text="\n".join([*notes, f"The update is {comparison.outcome}"]), is_kept=comparison.is_kept)

    async def plan(self, source: Source | None, world_size: int) -> AttemptPlan:
        """For the next attempt, which would otherwise start from this source."""
        baseline = self._baseline
        if self._state.update and self._state.trials >= _MOST_TRIALS:
            self.give_up(f"{_MOST_TRIALS} trials were cut short by faults")
        elif self._state.update and baseline and baseline.is_done:
            is_cold = self._last_blame is Blame.FORK
            if baseline.start is None:
                return AttemptPlan(self.coming_code, source, 0, is_cold)
            start = baseline.start
            reached = source.version if isinstance(source, FromMemory) else start
            is_comparable = (reached.attempt, reached.world_size) == (start.attempt, world_size)
            has_all_steps = is_comparable and reached.step >= baseline.measured.steps.stop
            if has_all_steps and (held := await self._checkpoints.verified(start)):
                return AttemptPlan(self.coming_code, held, reached.step - start.step, is_cold)
        if self._baseline:
            self._drop_baseline()
            say("the update begins again, on the old code")
        return AttemptPlan(self._versions.current, source)

    async def announce_trial(self, attempt: Attempt) -> bool:
        """A later leader must know that what this attempt saves does not count."""
        self._ledger.record(OnTrial(time=self._ledger.time(), attempt=attempt.number))
        if not (is_recorded := await self._ledger.flush(_TIME_TO_RECORD)):
            self.give_up("the ledger cannot be written")
        return is_recorded

    def can_start(self, plan: AttemptPlan) -> bool:
        if not plan.is_trial:
            return True
        is_there = not isinstance(plan.source, FromMemory) or self._checkpoints.is_still_there(plan.source)
        return is_there and self._baseline is not None

    def may_rejoin(self, plan: AttemptPlan, set_up: SetUp) -> bool:
        """Whether the parked workers and the standbys of this set-up have imported the code that the plan is for."""
        is_rejected = set_up.attempt in self._ledger.state.lineage.trials
        return not (plan.is_trial or is_rejected) and set_up.attempt >= self._state.code_since

    def begin_attempt(self, attempt: Attempt, plan: AttemptPlan) -> None:
        self._held_at = 0
        lineage = self._ledger.state.lineage
        source = plan.source
        # What one version has done says nothing of whether the other resumes exactly.
        is_from_old_code = not isinstance(source, FromMemory) or source.version.attempt < self._state.code_since
        is_switch = plan.is_trial or attempt.number - 1 in lineage.trials
        if is_switch or (self._state.code_since and is_from_old_code):
            attempt.monitors.resume.forget_earlier()
        if is_switch:
            self._earlier.sources.clear()
        if plan.repeats is not None:
            assert self._baseline is not None
            old = self._baseline.measured
            end = old.steps.start + plan.repeats if self._baseline.start else None
            self._trial = _Trial(attempt, old, Measurements(old.steps, attempt.assignment.world_size), end)
            attempt.recorder.begin_trial(plan.repeats)

    def is_on_trial(self, attempt: Attempt) -> bool:
        return self._trial is not None and self._trial.attempt is attempt

    async def follow(self, attempt: Attempt) -> None:
        """For as long as the attempt runs. One that is kept may be the next update's old code."""
        if self._trial:
            await self._follow_trial(self._trial)
        while not attempt.has_ended and await self._changes.until(lambda: self._state.update and not self._baseline):
            await self._follow_old_code(attempt)

    def workers_wait_at(self, step: int) -> None:
        self._held_at = step
        self._changes.notify()

    def intercepts(self, agent: AgentHandle, report: reports.AttemptReport) -> bool:
        """Takes the measurements. True for what an attempt on trial says of state that is not to count."""
        trial = self._trial if self._trial and self._trial.attempt.number == report.attempt else None
        if isinstance(report, reports.Progress):
            if trial:
                _measure(trial.measured, report, trial.old.steps.start)
            elif self._baseline and self._baseline.attempt == report.attempt:
                _measure(self._baseline.measured, report, self._baseline.resumed_at)
        if trial is None or not isinstance(report, reports.WorkerEventReport):
            return False
        event = report.event
        if isinstance(event, worker.SnapshotTaken):
            self._context.agents.send([agent.name], commands.ReleaseSnapshots([event.shard.version]))
        if isinstance(event, worker.SnapshotTaken | worker.NoFreeSlot) and event.last:
            trial.has_finished = not self._context.stop.request
            trial.attempt.end_trial()
        return isinstance(event, worker.SnapshotTaken | worker.NoFreeSlot | worker.LossSpike | worker.NextStage)

    def conclude_trial(self, attempt: Attempt, ending: Ending | Fault) -> Ending | Fault:
        """For one that has ended before it was kept. A fault is returned only if it is the job's own."""
        trial = self._trial
        assert trial is not None
        ending = root_cause.lost_nodes(attempt.assignment, attempt.step) or ending
        if self._state.update is None:
            pass
        elif isinstance(ending, Fault):
            self._fault_in_trial(trial, ending)
        elif ending is Ending.MIXED_CODE:
            self._turn_back("failed", attempt.mixed_code)
        elif trial.is_done and not self._context.stop.request:
            self._end(trials.judge(trial.old, trial.measured))
        elif ending is Ending.FINISHED or trial.has_finished:
            self._turn_back("failed", f"the script ended{root_cause.at_step(attempt.step)}, before its trial had")
        self._trial = None
        is_the_jobs = (
            isinstance(ending, Fault) and blame(ending, attempt.progress, has_failed_before=True) is Blame.NODE
        )
        return ending if is_the_jobs else Ending.STOPPED

    def trial_failed(self, problem: str) -> None:
        self._turn_back("failed", problem)
        self._trial = None

    def give_up(self, reason: str) -> None:
        self._turn_back("abandoned", reason)

    async def _accept(self, terms: UpdateTerms) -> list[str]:
        """Returns what to tell the user beside the verdict."""
        self._require_possible(terms)
        present = self._state.code
        assert present is not None
        self._is_accepting = True
        try:
            code = await self._versions.take_from_disk(terms.arguments)
            fetch = commands.FetchCode(self._versions.for_nodes(code))
            agents = self._context.agents
            replies = await agents.request({each.name: fetch for each in agents.connected()}, _TIME_TO_FETCH)
            replies.raise_errors()
            changes = [await self._versions.changes(present, code), "new arguments" * (terms.arguments is not None)]
            not_pinned = await self._versions.not_pinned()
        except OSError as error:
            raise GoodputError(f"cannot take a copy of the new code ({error.strerror})") from error
        finally:
            self._is_accepting = False
        self._require_possible(terms)
        self._last_blame = None
        self._ledger.record(UpdateBegan(time=self._ledger.time(), request=terms.name, code=code, steps=terms.steps))
        self._changes.notify()
        changed = "; ".join(filter(None, changes)) or "no pinned file has changed"
        say(f"updating ({changed})" + f": first {plural(terms.steps, 'step')} on the old code" * bool(terms.steps))
        notes = [f"Changes: {changed}"]
        return notes + [f"Not pinned, so both versions import it from the disk: {name_some(not_pinned)}"] * bool(
            not_pinned
        )

    def _require_possible(self, terms: UpdateTerms) -> None:
        job = self._context.job
        arguments = map(os.fsdecode, self._versions.with_secrets(terms.arguments or []))
        if job.role or job.settings.ray:
            problem = "only one program can be, and not a job with roles or --ray"
        elif self._versions.current is None:
            problem = "its code is not pinned, for which `goodput run` must start a Python script, without --code disk"
        elif self._context.stop.ends_job:
            problem = "it is ending"
        elif self._state.update or self._is_accepting:
            problem = "another update is under way"
        elif any(without_digests(word) != word or "/<hidden:" in word for word in arguments):
            problem = "an argument looks like a new secret, which the run's bucket would show to all who can read it"
        else:
            return
        raise GoodputError(f"the job cannot be updated: {problem}")

    async def _follow_old_code(self, attempt: Attempt) -> None:
        update = self._state.update
        assert update is not None
        # Before the old code's steps are timed, which a set-up beside them would slow.
        await self._changes.until(lambda: not self._standbys.is_preparing(attempt, self.coming_code))
        size = attempt.assignment.world_size
        baseline = _Baseline(attempt.number, None, Measurements(range(0), size))
        if update.steps:
            if (start := await self._hold_snapshot(attempt)) is None:
                return
            steps = range(start.step, start.step + update.steps)
            resumed_at = (attempt.step or 0) - attempt.recorder.done
            baseline = self._baseline = _Baseline(attempt.number, start, Measurements(steps, size), resumed_at)
            for batch in self._earlier.fingerprints.since(start.step):
                if batch.attempt == attempt.number:
                    baseline.measured.add_fingerprints(batch)
            self._on_stop_step()
            await self._changes.until(lambda: max(self._held_at + 1, attempt.step or 0) >= steps.stop)
            baseline.measured.memory = await self._memory(attempt)
        await self._changes.until(lambda: not self._context.stop.request)
        self._baseline = baseline
        baseline.is_done = True
        self._context.stop.ask(StopRequest(StopReason.REASSIGN, "update"))
        step = max(baseline.measured.steps.stop, attempt.step or 0)
        message = (
            f"trying the new code from step {baseline.start.step}" if baseline.start else "switching to the new code"
        )
        self._context.incidents.report_planned_stop("update", "requested", "restart", message, step)

    async def _hold_snapshot(self, attempt: Attempt) -> SnapshotId | None:
        """A new one, so that the old code's steps from there on can all be timed."""
        checkpoints = self._checkpoints
        await self._changes.until(lambda: attempt.is_stepping)
        if attempt.is_attached:
            before = checkpoints.index.newest()
            checkpoints.hurry_snapshot()
            await self._changes.until(lambda: (new := checkpoints.index.newest()) and (not before or new > before))
        if not attempt.is_attached:
            self.give_up("a trial needs a script that attaches; --trial 0 restarts it from its own checkpoint")
        elif not checkpoints.has_room_for_trial:
            self.give_up("a trial needs memory for three snapshots; --trial 0 only switches")
        else:
            checkpoints.hold_for_trial(start := checkpoints.index.newest())
            return start
        return None

    async def _follow_trial(self, trial: _Trial) -> None:
        attempt = trial.attempt
        stop = self._context.stop
        steps = trial.old.steps
        await self._changes.until(lambda: stop.request or (attempt.is_stepping and (attempt.step or 0) >= steps.stop))
        if steps and not stop.request:
            trial.measured.memory = await self._memory(attempt)
            await self._changes.until(lambda: stop.request or trial.measured.whole(steps[-1]), _TIME_TO_REPORT)
        comparison = trials.judge(trial.old, trial.measured)
        if comparison.is_kept:  # the old code may have gone a little further
            await self._changes.until(lambda: stop.request or trial.is_done)
        if stop.request:
            attempt.end_trial()
        elif attempt.has_ended:
            return
        elif comparison.is_kept:
            self._end(comparison, attempt)
            self._trial = None
            attempt.recorder.keep_trial()
        else:
            self._end(comparison)
            attempt.end_trial()

    async def _memory(self, attempt: Attempt) -> int | None:
        requests = dict.fromkeys(attempt.assignment.nodes, commands.MeasureMemory())
        replies = await self._context.agents.request(requests, _TIME_TO_REPORT)
        return None if replies.failures else max(filter(None, replies.values.values()), default=None)

    def _fault_in_trial(self, trial: _Trial, fault: Fault) -> None:
        attempt = trial.attempt
        found = blame(fault, attempt.progress, has_failed_before=self._last_blame is not None)
        if found is Blame.CODE:
            if fault.traceback:
                show(fault.traceback, logging.ERROR)
            rank = fault.ranks[0] if fault.ranks else 0
            logs = f"goodput logs {self._context.incidents.run_argument} --rank {rank} --attempt {attempt.number}"
            self._turn_back("worse" if fault.cause == NON_FINITE_LOSS else "failed", f"{fault.headline} (see {logs})")
        elif found is Blame.FORK:
            warn(f"{fault.headline}; trying the new code again, cold")
        elif found is Blame.CHANCE:
            self._context.incidents.report_failure(fault, "restart", "trying the new code again")
        if found is not Blame.NODE:
            self._last_blame = found

    def _turn_back(self, verdict: UpdateVerdict, reason: str) -> None:
        trial = self._trial
        self._end(trials.unfinished(verdict, reason, *((trial.old, trial.measured) if trial else ())))

    def _end(self, comparison: CodeComparison, goes_on: Attempt | None = None) -> None:
        if (update := self._state.update) is None:
            return
        ledger = self._ledger
        attempt = goes_on.number if goes_on else ledger.state.attempts
        ledger.record(UpdateEnded(time=ledger.time(), request=update.request, attempt=attempt, comparison=comparison))
        self._drop_baseline()
        if not comparison.is_kept:
            self._versions.disk_differs()
        say(f"the update is {comparison.outcome}", logging.INFO if comparison.is_kept else logging.WARNING)
        self._changes.notify()

    def _drop_baseline(self) -> None:
        self._baseline = None
        self._checkpoints.hold_for_trial(None)
        self._on_stop_step()


def _measure(measured: Measurements, report: reports.Progress, first_step: int) -> None:
    measured.add_fingerprints(report.fingerprints or ())
    for row in (row for row in report.rows if row.steps):
        measured.add_time(first_step + row.done - 1, max(row.seconds - row.stall, 0.0) / row.steps)
