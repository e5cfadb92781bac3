"""The leader's side of `--restart in-place`: whether an attempt keeps the last one's workers, and rehearsals."""

import asyncio
from collections.abc import Mapping

from msgspec.structs import replace

from goodput.harness.leader.attempt import Attempt
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, NodePool, RankAssignment
from goodput.harness.protocol import commands
from goodput.harness.protocol.commands import Survivors
from goodput.harness.protocol.worker import FromStorage, NotRecoverable, SetUp, Source
from goodput.policy import Fault, may_be_the_restart_in_place
from goodput.utils.aio import create_task
from goodput.utils.console import say
from goodput.utils.log import logger


def usable_survivors(survivors: Mapping[str, Survivors | None], assignment: RankAssignment) -> tuple[SetUp | None, int]:
    """Of the parked workers that keep their ranks: the newest set-up, and how many come from it."""
    in_place = [
        each.set_up
        for node, each in survivors.items()
        if each and each.world_size == assignment.world_size
        for rank in each.ranks
        if rank in assignment.ranks_of[node]
    ]
    newest = max(in_place, default=None)
    return newest, sum(each == newest for each in in_place)


class InPlaceRestarts:
    """Chooses between a restart in place and a warm one, and says why if it is the latter."""

    attempt_class = Attempt

    def __init__(self, context: LeaderContext, pool: NodePool, checkpoints: CheckpointCoordinator) -> None:
        self.is_possible = context.job.restarts_in_place
        """False for the rest of a launch whose script needs torch's own process groups."""
        self._context = context
        self._pool = pool
        self._checkpoints = checkpoints
        self._problem: str | None = None
        """Why the next restart cannot be in place."""
        self._replay_problem: str | None = None
        """Why no worker can be replaced. A second try would cost the time of a set-up again."""
        self._rehearsal: tuple[Attempt, str, asyncio.Task[None]] | None = None

    @property
    def time_to_open(self) -> float:
        return REQUEST_TIMEOUT

    def meeting_point(self, assignment: RankAssignment) -> commands.Request[commands.Address]:
        """What the first node must open for the next attempt."""
        return commands.OpenStore()

    def refused(self, event: NotRecoverable) -> None:
        self._problem = self._problem or event.reason
        if event.is_replay:
            self._replay_problem = event.reason
        if event.needs_plain_groups:
            self.is_possible = False
        if not event.ends_attempt:
            self._context.incidents.warn(f"restarts will be warm, and not in place: {event.reason}")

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
        *,
        cold: bool,
    ) -> SetUp | None:
        """The set-up that the next attempt goes on from, or None for a full start."""
        (set_up, count), problem, self._problem = usable_survivors(survivors, assignment), self._problem, None
        if not (problem or any(survivors.values())) or cold:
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

    def rehearse_for(self, attempt: Attempt, node: str) -> "asyncio.Task[None] | None":
        """Have the first spare set up this node's ranks, while the job trains on. None if that cannot be done."""
        if self._rehearsal and self._rehearsal[0] is attempt:
            return self._rehearsal[2] if self._rehearsal[1] == node else None
        spares = self._pool.spares()
        can_replay = not (self._problem or self._replay_problem)
        if not (self._context.job.restarts_in_place and spares and can_replay and attempt.is_recoverable):
            return None
        self._rehearsal = attempt, node, create_task(self._rehearse(attempt, node, spares[0]))
        return self._rehearsal[2]

    async def _rehearse(self, attempt: Attempt, node: str, spare: str) -> None:
        agents = self._context.agents
        timeout = self._context.job.settings.startup_timeout
        opened = await agents.request({spare: commands.OpenStore()}, REQUEST_TIMEOUT)
        with self._checkpoints.hold_newest_snapshot() as source:
            if opened.failures or source is None or attempt.has_ended:
                return
            say(f"{spare} sets up the ranks of {node}, while the job trains on")
            start = replace(attempt.command_for(node), source=source, master=opened.values[spare], is_standby=True)
            replies = await agents.request({spare: commands.Rehearse(start)}, timeout)
        if refusal := replies.values.get(spare):
            self._replay_problem = refusal.reason if refusal.is_replay else self._replay_problem
            self._context.incidents.warn(f"{spare} could not prepare for the ranks of {node}: {refusal.reason}")
        logger.debug("the rehearsal on %s is over: %s", spare, replies.failures or refusal or "it is ready")
