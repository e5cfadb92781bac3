"""Keep standbys ready for the next failure: beside the workers and, for restarts in place, on the spares."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from goodput.harness.leader import standby_plan
from goodput.harness.leader.attempt import Attempt
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import REQUEST_TIMEOUT, NodePool
from goodput.harness.leader.standby_plan import Setbacks
from goodput.harness.protocol import commands
from goodput.harness.protocol.standbys import ReadyStandbys, StandbyKey, StandbyProblem
from goodput.harness.protocol.worker import FromMemory
from goodput.utils.aio import create_task, now
from goodput.utils.console import format_ranks, say

_ALL_NODES = ""
_UNANSWERED = StandbyProblem("", may_pass=True)
_NO_SNAPSHOT = StandbyProblem("the ranks cannot spare a snapshot", may_pass=True, are_kept=True)


class Standbys:
    """Knows which are ready on each node, and has the missing ones made in the background. Nothing waits for it."""

    def __init__(
        self,
        context: LeaderContext,
        pool: NodePool,
        checkpoints: CheckpointCoordinator,
        on_replay_problem: Callable[[str], None],
    ) -> None:
        self.ready: dict[str, list[ReadyStandbys]] = {}
        self._context = context
        self._agents = context.agents
        self._pool = pool
        self._checkpoints = checkpoints
        self._on_replay_problem = on_replay_problem
        self._making: dict[str, tuple[StandbyKey | None, asyncio.Task[None]]] = {}
        """By the node that is at it. For a warm restart, all nodes are."""
        self._setbacks: dict[str, Setbacks] = defaultdict(Setbacks)
        self._rehearsal_setbacks: dict[str, Setbacks] = defaultdict(Setbacks)
        self._roused: dict[str, list[StandbyKey]] = {}
        self._held: tuple[Attempt, FromMemory | None, contextlib.ExitStack] | None = None
        self._readers = 0
        self._coming: commands.Code | None = None
        self._has_tried_coming = False
        self._loop = 0, 0
        """The attempt, and its loop, that standbys have last been kept for."""

    def changed(self, node: str, ready: list[ReadyStandbys]) -> None:
        self.ready[node] = ready
        self._pool.cover(node, {each.key.group_rank: each.ranks for each in ready})
        if not ready:
            del self.ready[node]
            self._roused.pop(node, None)

    def keep_for_warm_restart(self, attempt: Attempt, coming: commands.Code | None) -> None:
        """On the code that the job runs, or on the one that is `coming` with an update."""
        nodes = attempt.assignment.nodes
        if self._is_busy(_ALL_NODES):
            return
        if coming != self._coming:  # one version's failures say nothing of the other
            self._coming = coming
            self._has_tried_coming = False
            self._setbacks.pop(_ALL_NODES, None)
        store = standby_plan.meeting_place(self.ready, nodes[0])
        keys = {node: attempt.standby_command(node, store, coming).standbys for node in nodes} if store else {}
        is_whole = bool(keys) and standby_plan.are_all_ready(self.ready, keys)
        self._drop_all_but(lambda node, key: is_whole and keys.get(node) == key)
        if coming and (is_whole or self._setbacks[_ALL_NODES].tries):
            self._has_tried_coming = True
            self._agents.changes.notify()
        elif not is_whole and self._setbacks[_ALL_NODES].allows_try(now()):
            self._making[_ALL_NODES] = None, create_task(self._make_together(attempt, coming))

    def is_preparing(self, attempt: Attempt, coming: commands.Code | None) -> bool:
        """Whether an update's code has yet to set up beside this attempt, or to fail at that once."""
        job = self._context.job
        is_unattached = attempt.is_stepping and not attempt.is_attached
        if coming is None or is_unattached or job.restarts_in_place or not job.settings.standby:
            return False
        return not (self._coming == coming and self._has_tried_coming)

    def keep_for_restart_in_place(self, attempt: Attempt, suspects: Sequence[str]) -> None:
        if attempt.later_loops and self._loop != (attempt.number, attempt.later_loops):
            self._loop = attempt.number, attempt.later_loops
            self._drop_all_but(lambda *_: False)  # they sleep in a loop that is over
        keys = self.drop_stale(attempt)
        for node, key in keys.items():
            if self._is_free(node) and self._needs_work(node, key):
                self._begin(attempt, node, node)
        spares = self._pool.spares()
        holders = {each.key: spare for spare in spares for each in self.ready.get(spare, ())}
        holders |= {made: spare for spare in spares if self._is_busy(spare) and (made := self._making[spare][0])}
        order = standby_plan.order_of_cover(attempt.assignment.nodes, suspects)
        for spare in filter(self._is_free, spares):
            unfinished = (
                node
                for node in order
                if holders.get(keys[node], spare) == spare and self._needs_work(spare, keys[node])
            )
            if chosen := next(unfinished, None):
                holders[keys[chosen]] = spare
                self._begin(attempt, chosen, spare)

    def drop_stale(self, attempt: Attempt) -> dict[str, StandbyKey]:
        """Keep only those that could join this attempt in place. Returns the key for each of its nodes."""
        keys = {node: key for node in attempt.assignment.nodes if (key := attempt.standby_command(node).standbys)}
        wanted = set(keys.values())
        spares = set(self._pool.spares())
        self._drop_all_but(lambda node, key: key in wanted if node in spares else key == keys.get(node))
        return keys

    def rouse_for_silent_nodes(self, attempt: Attempt) -> None:
        """It can be undone, so it need not wait until a node counts as lost."""
        silent = {at for at, agent in enumerate(attempt.assignment.agents.values()) if agent.missed > 1}
        for spare in self.ready.keys() - attempt.assignment.agents.keys():
            keys = [each.key for each in self.ready[spare] if each.key.group_rank in silent][:1]
            if keys != self._roused.get(spare, []):
                self._roused[spare] = keys
                self._agents.send([spare], commands.RouseStandbys(keys))

    def prepare(self, attempt: Attempt, node: str, spares: Sequence[str]) -> "asyncio.Task[None] | None":
        """Have a spare get ready for this node at once. None if one is ready."""
        key = attempt.standby_command(node).standbys
        if not all(self._needs_work(spare, key) for spare in spares):
            return None
        for spare in filter(self._is_busy, spares):
            if self._making[spare][0] == key:
                return self._making[spare][1]
        if self._is_busy(spares[0]) and (other := self._making[spares[0]][0]):
            self._agents.send(spares[:1], commands.DropStandbys([other]))
        elif self._setbacks[spares[0]].tries and (others := self.ready.get(spares[0])):  # it may be full
            self._agents.send(spares[:1], commands.DropStandbys([others[-1].key]))
        say(f"{spares[0]} sets up the ranks of {node}, while the job trains on")
        return self._begin(attempt, node, spares[0], is_urgent=True)

    def _needs_work(self, node: str, key: StandbyKey | None) -> bool:
        if (found := standby_plan.find(self.ready, node, key)) is None or not found.is_whole:
            return True
        return found.can_rehearse and self._rehearsal_setbacks[node].allows_try(now())

    def _is_busy(self, node: str) -> bool:
        return node in self._making and not self._making[node][1].done()

    def _is_free(self, node: str) -> bool:
        return not self._is_busy(node) and self._setbacks[node].allows_try(now())

    def _drop_all_but(self, is_wanted: Callable[[str, StandbyKey], bool]) -> None:
        for node, ready in list(self.ready.items()):
            if stale := [each.key for each in ready if not is_wanted(node, each.key)]:
                self.changed(node, [each for each in ready if each.key not in stale])
                self._agents.send([node], commands.DropStandbys(stale))

    def _begin(self, attempt: Attempt, node: str, holder: str, *, is_urgent: bool = False) -> "asyncio.Task[None]":
        start = attempt.standby_command(node)
        task = create_task(self._make_alone(attempt, start, holder, is_urgent=is_urgent))
        self._making[holder] = start.standbys, task
        return task

    async def _make_alone(self, attempt: Attempt, start: commands.StartWorkers, node: str, *, is_urgent: bool) -> None:
        key = start.standbys
        assert key is not None
        problem = await self._ask(node, commands.MakeStandbys(start, not attempt.counts_for_itself), key)
        found = standby_plan.find(self.ready, node, key)
        if problem is None and found and found.can_rehearse and not attempt.has_ended:
            with self._snapshot(attempt) as source:
                problem = await self._ask(node, commands.RehearseStandbys(key, source), key) if source else _NO_SNAPSHOT
        if problem and problem.reason and attempt.has_ended:  # the snapshot may have been taken from under them
            problem = _UNANSWERED
        what = f"the standbys for {format_ranks(key.ranks)} on {node}"
        if problem and problem.are_kept:
            self._rehearsal_setbacks[node] = self._rehearsal_setbacks[node].after(problem, now())
            self._context.incidents.warn(f"{what} have not rehearsed, and will compile when called: {problem.reason}")
            problem = None
        self._note(node, what, problem)
        if problem and problem.is_replay and (is_urgent or self._setbacks[node].is_final):
            self._on_replay_problem(problem.reason)

    async def _make_together(self, attempt: Attempt, code: commands.Code | None) -> None:
        first = attempt.assignment.nodes[0]
        opened = await self._agents.request({first: commands.OpenStore(for_standbys=True)}, REQUEST_TIMEOUT)
        if opened.failures or attempt.has_ended:
            return self._note(_ALL_NODES, "the standbys", _UNANSWERED)
        starts = {node: attempt.standby_command(node, opened.values[first], code) for node in attempt.assignment.nodes}
        problems: list[StandbyProblem] = []

        async def make(node: str, start: commands.StartWorkers) -> None:
            assert start.standbys is not None
            if problem := await self._ask(node, commands.MakeStandbys(start), start.standbys):
                for other, theirs in {} if problems else starts.items():  # which would wait for these for ever
                    self._agents.send([other], commands.DropStandbys(list(filter(None, [theirs.standbys]))))
                problems.append(problem)

        await asyncio.gather(*(make(*each) for each in starts.items()))
        return self._note(_ALL_NODES, "the standbys", next(iter(problems), None))

    async def _ask(
        self, node: str, request: commands.Request[StandbyProblem | None], key: StandbyKey
    ) -> StandbyProblem | None:
        timeout = self._context.job.settings.startup_timeout
        replies = await self._agents.request({node: request}, timeout)
        if failure := replies.failures.get(node):
            self._agents.send([node], commands.DropStandbys([key]))
            return StandbyProblem(failure.message) if self._agents.handles[node].connected else _UNANSWERED
        return replies.values[node]

    @contextlib.contextmanager
    def _snapshot(self, attempt: Attempt) -> Iterator[FromMemory | None]:
        """Rehearsals that overlap share one, since the ranks can spare only one slot."""
        if self._held is None or self._held[0] is not attempt:
            stack = contextlib.ExitStack()
            self._held = attempt, stack.enter_context(self._checkpoints.hold_newest_snapshot()), stack
            self._readers = 0
        held = self._held
        self._readers += 1
        try:
            yield held[1]
        finally:
            if self._held is held:
                self._readers -= 1
                if not self._readers:
                    self._held = None
                    held[2].close()

    def _note(self, node: str, what: str, problem: StandbyProblem | None) -> None:
        if problem is None:
            self._setbacks.pop(node, None)
            return
        setbacks = self._setbacks[node] = self._setbacks[node].after(problem, now())
        if setbacks.is_final:
            self._context.incidents.warn(f"{what} are given up for this launch: {problem.reason}")
        elif problem.reason and not self._context.stop.ends_job:  # a scheduler signals them too
            self._context.incidents.warn(f"{what} are not ready, and will be tried again: {problem.reason}")
