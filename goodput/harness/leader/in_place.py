"""The leader's side of `--restart in-place`: whether an attempt keeps the last one's workers, and its standbys."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from goodput.harness.leader.attempt import Attempt, AttemptPhase
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, NodePool, RankAssignment
from goodput.harness.leader.standby_plan import Ready
from goodput.harness.leader.standbys import Standbys
from goodput.harness.protocol import commands
from goodput.harness.protocol.commands import Survivors
from goodput.harness.protocol.worker import FromStorage, NotRecoverable, SetUp, Source
from goodput.policy import Fault, may_be_the_restart_in_place
from goodput.utils.console import say


def usable_survivors(
    survivors: Mapping[str, Survivors | None],
    assignment: RankAssignment,
    standbys: Ready,
    may_rejoin: Callable[[SetUp], bool],
) -> tuple[SetUp | None, int]:
    """Of the parked workers and the standbys that keep their ranks: the newest set-up, and how many ranks it has."""
    parked = [(node, each) for node, each in survivors.items() if each]
    for node in standbys.keys() & assignment.nodes:
        alone = ((each.key.set_up, each.key.world_size, each.ranks) for each in standbys[node])
        parked += [(node, Survivors(set_up, size, ranks)) for set_up, size, ranks in alone if set_up]
    in_place = {
        (each.set_up, rank)
        for node, each in parked
        if each.world_size == assignment.world_size and may_rejoin(each.set_up)
        for rank in each.ranks
        if rank in assignment.ranks_of[node]
    }
    newest = max((set_up for set_up, _ in in_place), default=None)
    return newest, sum(set_up == newest for set_up, _ in in_place)


class InPlaceRestarts:
    """Chooses between a restart in place and a warm one, and says why if it is the latter."""

    attempt_class = Attempt

    def __init__(self, context: LeaderContext, pool: NodePool, checkpoints: CheckpointCoordinator) -> None:
        self.is_possible = context.job.restarts_in_place
        """False for the rest of a launch whose script needs torch's own process groups."""
        self._context = context
        self._pool = pool
        self._checkpoints = checkpoints
        self.standbys = Standbys(context, pool, checkpoints, self._cannot_replay)
        self._problem: str | None = None
        """Why the next restart cannot be in place."""
        self._replay_problem: str | None = None
        """Why no worker can be replaced. A second try would cost the time of a set-up again."""
        self._rehearsal: tuple[Attempt, str, asyncio.Task[None] | None] | None = None

    @property
    def time_to_open(self) -> float:
        return REQUEST_TIMEOUT

    def meeting_point(self, assignment: RankAssignment) -> commands.Request[commands.Address]:
        """What the first node must open for the next attempt."""
        return commands.OpenStore()

    def refused(self, event: NotRecoverable) -> None:
        if self._context.job.settings.standby and not self._context.job.restarts_in_place:
            return self._context.incidents.say_once(f"restarting without the standbys: {event.reason}")
        self._problem = self._problem or event.reason
        if event.is_replay:
            self._replay_problem = event.reason
        if event.needs_plain_groups:
            self.is_possible = False
        if not event.ends_attempt:
            self._context.incidents.warn(f"restarts will be warm, and not in place: {event.reason}")
        return None

    def attempt_failed(self, attempt: Attempt, fault: Fault) -> None:
        if may_be_the_restart_in_place(fault, attempt.progress):
            self._problem = self._problem or "the restart in place did not finish a step"

    async def find_survivors(self, assignment: RankAssignment) -> dict[str, Survivors | None]:
        """Ask each node for its parked workers, and end those on nodes outside the assignment."""
        context = self._context
        if not context.job.restarts_in_place:
            return {}
        context.agents.send(self._pool.nodes.keys() - assignment.nodes, commands.StopWorkers())
        requests = dict.fromkeys(assignment.nodes, commands.StopWorkers(keep_within=0.0))
        return dict((await self._pool.require(requests, context.job.shutdown_timeout + REQUEST_TIMEOUT)).values)

    def choose(
        self,
        survivors: Mapping[str, Survivors | None],
        assignment: RankAssignment,
        source: Source | None,
        may_rejoin: Callable[[SetUp], bool],
        *,
        cold: bool,
    ) -> SetUp | None:
        """The set-up that the next attempt goes on from, or None for a full start."""
        set_up, count = usable_survivors(survivors, assignment, self.standbys.ready, may_rejoin)
        problem = self._problem
        self._problem = None
        if not (problem or set_up or any(each and may_rejoin(each.set_up) for each in survivors.values())) or cold:
            return None
        if problem is None and set_up is None:
            problem = "the job has another size, or its ranks other nodes"
        elif problem is None and (source is None or (isinstance(source, FromStorage) and source.weights_only)):
            problem = "no step has been saved yet"
        elif count < assignment.world_size:
            problem = problem or self._replay_problem
        if problem:
            say(f"restarting warm, and not in place: {problem}")
        return None if problem else set_up

    def keep_standbys(self, attempt: Attempt, suspects: Sequence[str], coming: commands.Code | None) -> None:
        """Call while the job steps. Spares prepare for the `suspects` first. `coming` is the code of an update."""
        job = self._context.job
        self.standbys.rouse_for_silent_nodes(attempt)  # whose peers may have failed already
        if attempt.has_ended or attempt.phase is not AttemptPhase.RUNNING:
            return
        if not (job.settings.standby and job.program and attempt.is_attached):
            if self.standbys.ready:
                self.standbys.drop_stale(attempt)
        elif self._checkpoints.index.newest() is None:
            return
        elif attempt.is_known_to_recover and self._can_replay:
            self.standbys.keep_for_restart_in_place(attempt, [*suspects, *sorted(self._pool.last_resort)])
        else:
            self.standbys.keep_for_warm_restart(attempt, None if job.restarts_in_place else coming)

    def rehearse_for(self, attempt: Attempt, node: str) -> "asyncio.Task[None] | None":
        """Have a spare set up this node's ranks, while the job trains on. None if there is nothing to wait for."""
        if self._rehearsal and self._rehearsal[0] is attempt:
            return self._rehearsal[2] if self._rehearsal[1] == node else None
        chosen = self._pool.spare_for(node)
        spares = sorted(self._pool.spares(), key=lambda spare: spare != chosen)
        if not (self._context.job.restarts_in_place and spares and self._can_replay and attempt.is_known_to_recover):
            return None
        self._rehearsal = attempt, node, self.standbys.prepare(attempt, node, spares)
        return self._rehearsal[2]

    @property
    def _can_replay(self) -> bool:
        return not (self._problem or self._replay_problem)

    def _cannot_replay(self, reason: str) -> None:
        self._replay_problem = reason
