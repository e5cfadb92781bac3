"""Try a spare in the place of a straggler that persists, and keep it there only if the job is faster for it."""

from dataclasses import dataclass

from goodput.harness.leader.attempt import Attempt
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.incidents import SWAP, SWAP_UNDONE
from goodput.harness.leader.node_pool import NodePool
from goodput.harness.leader.planned_stops import PlannedStops
from goodput.utils.console import say


@dataclass(frozen=True)
class Trial:
    """A swap that has yet to be judged."""

    node: str
    spare: str
    rank: int
    attempt: int
    """The last before the swap."""
    world_size: int
    step_seconds: float
    share: float
    """Of those seconds, that the others waited for the straggler."""

    def has_paid(self, step_seconds: float) -> bool:
        """Half of the promised gain will do. Less could be noise, or what any restart brings."""
        return step_seconds <= self.step_seconds * (1 - self.share / 2)


class StragglerSwaps:
    """Runs one trial at a time."""

    def __init__(self, context: LeaderContext, pool: NodePool, planned_stops: PlannedStops) -> None:
        self._context = context
        self._pool = pool
        self._planned_stops = planned_stops
        self._trial: Trial | None = None
        self._slow_anywhere: set[int] = set()
        """The ranks that were no faster on a spare, so that their work or their data is the cause."""
        self._start_seconds: tuple[int, float] = (-1, 0.0)
        """The newest attempt that has stepped, and how long it took to start."""

    def tick(self, attempt: Attempt) -> None:
        """Call at each beat in which the workers step."""
        job = self._context.job
        if self._start_seconds[0] != attempt.number:
            self._start_seconds = attempt.number, attempt.progress.seconds
        can_stop = attempt.is_attached and not (attempt.has_ended or self._context.stop.request or job.has_guests)
        step_seconds = attempt.monitors.stragglers.step_seconds
        if job.settings.stragglers != "auto" or not can_stop or step_seconds is None:
            return
        if self._trial is None:
            self._begin_if_due(attempt, step_seconds)
        elif attempt.number > self._trial.attempt:
            self._judge(self._trial, attempt, step_seconds)

    def _begin_if_due(self, attempt: Attempt, step_seconds: float) -> None:
        """Once the straggler has cost as much as a restart would, so that one which passes never costs double."""
        if (found := attempt.monitors.stragglers.persisting) is None or found.seconds_lost < self._start_seconds[1]:
            return
        rank, share, _ = found.straggler
        assignment = attempt.assignment
        node = assignment.node_of[rank]
        if rank in self._slow_anywhere or (spare := self._pool.spare_for(node)) in (None, *self._pool.last_resort):
            return
        assert spare is not None
        self._trial = Trial(node, spare, rank, attempt.number, assignment.world_size, step_seconds, share)
        message = f"rank {rank} on {node} is still a straggler; trying {spare} in its place from the next step"
        self._planned_stops.swap(node, spare, SWAP, message)

    def _judge(self, trial: Trial, attempt: Attempt, step_seconds: float) -> None:
        self._trial = None
        assignment = attempt.assignment
        if assignment.world_size != trial.world_size or assignment.node_of.get(trial.rank) != trial.spare:
            return  # a fault has come between, and there is nothing to compare
        times = f"steps take {step_seconds:.3g} s with {trial.spare}, and took {trial.step_seconds:.3g} s"
        if trial.has_paid(step_seconds):
            say(f"{times} with {trial.node}, which stays out as the last spare to be called")
            return
        self._slow_anywhere.add(trial.rank)
        self._pool.reinstate(trial.node)
        verdict = f"{times} with {trial.node}, so the node is not why rank {trial.rank} is slow"
        if trial.node in self._pool.spares():
            self._planned_stops.swap(trial.spare, trial.node, SWAP_UNDONE, f"{verdict}; changing back at the next step")
            self._pool.reinstate(trial.spare)
        else:
            say(verdict)
