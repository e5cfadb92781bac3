"""Stop the workers at a step boundary, so that no step is lost: for a drain, a signal or a change of size."""

import signal
from collections.abc import Callable

from goodput.harness.leader.attempt import Attempt
from goodput.harness.leader.context import LeaderContext, StopReason, StopRequest
from goodput.harness.leader.in_place import InPlaceRestarts
from goodput.harness.leader.node_pool import NodePool
from goodput.ledger.events import Action, IncidentKind


class PlannedStops:
    """Asks for such stops and reports them. It also tracks the nodes that leave under `--on-sigterm leave`."""

    def __init__(
        self,
        context: LeaderContext,
        pool: NodePool,
        in_place: InPlaceRestarts,
        attempt: Callable[[], Attempt | None],
    ) -> None:
        self._context = context
        self._stop = context.stop
        self._pool = pool
        self._in_place = in_place
        self._attempt = attempt
        self._leaving: set[str] = set()
        self._is_pool_complete = False

    @property
    def is_leader_leaving(self) -> bool:
        return self._context.agents.own_name in self._leaving

    def nodes_are_back(self) -> None:
        """After a change of leader, too few nodes is no reason to stop until the others have had time to return."""
        self._is_pool_complete = True
        self.dismiss_leaving_nodes()

    def node_lost(self, node: str) -> None:
        self._leaving.discard(node)

    def allocation_ends(self, cause: str, headline: str) -> None:
        self._ask(StopRequest(StopReason.ALLOCATION_ENDS, cause), "preemption", "requeue", f"{headline}: stopping")

    def grow(self) -> None:
        request = StopRequest(StopReason.REASSIGN, "nodes_joined")
        self._ask(request, "drain", "resize", "more nodes have come; growing at the next step")

    def drain(self, node: str) -> None:
        if self._context.job.has_guests:
            self._context.incidents.warn(f"{node} is not drained: only `goodput run` can move its work")
        elif self._pool.drain(node) and (attempt := self._attempt()) and node in attempt.assignment.ranks_of:
            if rehearsal := self._in_place.rehearse_for(attempt, node):
                rehearsal.add_done_callback(lambda _: self._move_off(node, attempt))
            else:
                self._move_off(node, attempt)

    def swap(self, node: str, spare: str, cause: str, message: str) -> None:
        """Have the two change places. The node stays in the pool."""
        self._pool.swap(node, spare)
        self._ask(StopRequest(StopReason.REASSIGN, cause), "drain", "replace_node", message, node)

    def signalled(self, node: str, number: int) -> None:
        is_own = node == self._context.agents.own_name
        pool = self._pool
        holds_run = is_own and self._context.holds_run
        if not is_own and node not in (*pool.active, *pool.role_only, *self._leaving):
            pool.dismiss(node)
        elif self._context.job.leaves_on(number) and node not in pool.role_only and not holds_run:
            self._leave(node)
        else:
            self._stop_for_signal(node, number)
        self.dismiss_leaving_nodes()

    def dismiss_leaving_nodes(self) -> None:
        """Each stays until the next attempt has read the snapshot that it holds."""
        if self._leaving and self._is_pool_complete and not self._pool.capacity_without([]).can_shrink:
            self._stop_for_signal(min(self._leaving), signal.SIGTERM)
        attempt = self._attempt()
        if attempt and not self._stop.request and (attempt.is_attached or attempt.is_stepping):
            for node in sorted(self._leaving - attempt.assignment.ranks_of.keys()):
                self._pool.dismiss(node)

    def _leave(self, node: str) -> None:
        """There is no time for a rehearsal, since the node is killed when its grace period ends."""
        if node in self._leaving:
            return
        self._leaving.add(node)
        self._pool.drain(node)
        if (attempt := self._attempt()) and self._pool.capacity_without([]).can_shrink and not self._stop.ends_job:
            if node in attempt.assignment.ranks_of:
                self._move_off(node, attempt, "sigterm")
            elif node == self._context.agents.own_name:  # a change of leader restarts the workers
                request = StopRequest(StopReason.REASSIGN, "sigterm")
                self._ask(request, "drain", "restart", f"SIGTERM on {node}: handing over at the next step")

    def _move_off(self, node: str, attempt: Attempt, cause: str = "requested") -> None:
        if attempt is self._attempt() and not attempt.has_ended:
            action: Action = "replace_node" if self._pool.capacity_without([node]).can_replace else "resize"
            request = StopRequest(StopReason.REASSIGN, cause)
            why = "SIGTERM: " * (cause == "sigterm")
            self._ask(request, "drain", action, f"{why}draining {node} at the next step", node)

    def _stop_for_signal(self, node: str, number: int) -> None:
        if not self._stop.ends_job:
            name = signal.Signals(number).name
            again = " (Ctrl-C again to end at once)" if number == signal.SIGINT else ""
            request = StopRequest(StopReason.SIGNAL, name.lower(), number)
            self._ask(request, "preemption", "stop", f"{name} on {node}: stopping{again}")

    def _ask(
        self, request: StopRequest, kind: IncidentKind, action: Action, message: str, node: str | None = None
    ) -> None:
        self._stop.ask(request)
        attempt = self._attempt()
        nodes = [node] if node else []
        ranks = attempt.assignment.ranks_of[node] if attempt and node else ()
        step = attempt.step if attempt else None
        self._context.incidents.report_planned_stop(kind, request.cause, action, message, step, nodes, ranks)
