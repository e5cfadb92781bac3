"""Keep the other roles' replicas on live nodes: beside the first role's workers, or on nodes of their own."""

import asyncio
import functools
from collections.abc import Callable

from goodput.errors import GoodputError
from goodput.harness.control.agents import AgentHandle
from goodput.harness.leader import root_cause
from goodput.harness.leader.attempt import Attempt, AttemptPhase
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import NodePool, NodeState, RankAssignment
from goodput.harness.leader.role_urls import RoleUrls
from goodput.harness.protocol.commands import AssignReplicas, StartServer
from goodput.harness.protocol.reports import ReplicaFailed, ServerStarts
from goodput.ledger.events import Status
from goodput.store import service_registry
from goodput.utils.aio import create_task, to_daemon_thread
from goodput.utils.log import ignoring

_STOP_TIMEOUT = 1800.0  # a replica writes a checkpoint as it stops
_UNREGISTER_TIMEOUT = 5.0


class RoleScheduler:
    """Owns the placement of replicas on nodes.

    The placement has one entry for each node. The first entries go with the first role's group ranks, and the others
    get nodes of their own.
    """

    def __init__(self, context: LeaderContext, pool: NodePool, attempt: Callable[[], Attempt | None]) -> None:
        self._attempt = attempt
        self._context = context
        self._agents = context.agents
        self._pool = pool
        self._placement = context.job.roles.placement if context.job.roles else []
        self._index_of: dict[str, int] = {}
        """The entry that each node hosts."""
        self._role_only: dict[int, str] = {}
        self._failed: set[tuple[str, int]] = set()
        self._moving: asyncio.Task[None] | None = None
        self._started: set[tuple[str, int]] = set()
        """The servers that have started under this leader."""
        self._is_running = False
        self._named = (
            {name for names in context.job.roles.uses_urls.values() for name in names} if context.job.roles else set()
        )
        """The roles whose URLs some role uses."""
        self._urls = RoleUrls(context, lambda node: not self._placement or node in self._index_of)
        self._following: asyncio.Task[None] | None = None

    def gpus_by_node(self) -> dict[str, int]:
        return {name: sum(len(each.gpus) for each in self._placement[index]) for name, index in self._index_of.items()}

    def node_joined(self, agent: AgentHandle) -> None:
        """Replicas outlive a leader, and stay where they are under the next."""
        if (index := agent.registration.placement_index) is not None:
            self._place(agent.name, index)
            if index >= self._pool.size.max_nodes and agent.name in self._pool.ready:
                self._set_role_only({index: agent.name} | self._role_only)

    def node_lost(self, name: str) -> None:
        if (index := self._index_of.pop(name, None)) is None:
            return
        if name in self._pool.role_only and self._pool.nodes[name].state is not NodeState.LEFT:
            fault = root_cause.node_loss({name: ()}, None, None)
            self._context.incidents.report_failure(fault, "none", "its replicas go to a spare, as soon as there is one")
        self._set_role_only({each: node for each, node in self._role_only.items() if node != name})
        for placed in self._placement[index]:
            where = self._context.run_dir, placed.role.name, placed.replica, [name]
            create_task(to_daemon_thread(functools.partial(service_registry.unregister, *where)))

    def replica_failed(self, report: ReplicaFailed) -> None:
        self._failed.add((report.role, report.replica))
        peers = (placed for entry in self._placement for placed in entry if placed.role.name == report.role)
        if all((report.role, placed.replica) in self._failed for placed in peers):
            self._context.stop.fail(GoodputError(f"no replica of the role {report.role} is left, so the job stops"))
        elif report.replica == 0 and report.role in self._named:
            message = f"{report.role} 0 has been given up, and ${{{report.role}.url}} is its address, so the job stops"
            self._context.stop.fail(GoodputError(message))

    def server_starts(self, node: str, report: ServerStarts) -> None:
        """A trainer sends its weights to the servers as it starts, so a server's restart is the trainer's too."""
        is_restart = report.is_restart or (report.role, report.replica) in self._started
        self._started.add((report.role, report.replica))
        attempt = self._attempt() if is_restart else None
        if attempt:
            self._restart(
                attempt,
                f"{report.role} {report.replica} starts again without the trainer's weights, so the trainer restarts "
                "too (see on_ready)",
            )
        create_task(self._start_server(node, report, attempt))

    async def prepare_attempt(
        self, assignment: RankAssignment, is_leader_leaving: Callable[[], bool]
    ) -> dict[str, str] | None:
        """The first role has its nodes, so the others may have theirs.

        Returns the URLs that this run's workers use, once those are ready, or None if the attempt is not to start.
        """
        state = self._context.ledger.state
        if not (self._is_running or self._index_of) and state.attempts == state.first_attempt:
            for role in self._named:  # a killed launch has left their addresses behind
                await self._unregister_replica(role, 0, None)
        self._is_running = bool(self._placement)
        self.arrange()
        await self._unregister(None)  # what a killed launch, or a lost node, had announced
        stop = self._context.stop
        return await self._urls.wait(
            lambda: stop.ends_job or is_leader_leaving() or not self._pool.is_intact(assignment)
        )

    def give_urls(self, attempt: Attempt, urls: dict[str, str]) -> None:
        """Workers cannot be told of a later URL, so the attempt lasts only while these hold."""
        attempt.urls = urls
        self._following = create_task(self._follow_urls(attempt)) if urls else None

    def close(self) -> None:
        if self._following:
            self._following.cancel()

    async def attempt_ended(self, nodes: list[str]) -> None:
        self.close()
        await self._unregister(nodes)

    def arrange(self) -> None:
        if not self._is_running or (self._moving and not self._moving.done()):
            return
        pool = self._pool
        self._set_role_only({index: name for index, name in self._role_only.items() if name in pool.ready})
        vacant = [index for index in range(pool.size.max_nodes, len(self._placement)) if index not in self._role_only]
        self._set_role_only(self._role_only | dict(zip(vacant, pool.spares(), strict=False)))
        wanted = {name: index for index, name in (*enumerate(pool.active), *self._role_only.items())}
        moves = {
            agent: wanted.get(agent.name)
            for agent in self._agents.connected()
            if self._index_of.get(agent.name) != wanted.get(agent.name)
        }
        if moves:
            self._moving = create_task(self._move(moves))

    async def stop_replicas(self, status: Status) -> None:
        self._is_running = False
        if self._moving:
            await self._moving
        if self._placement:
            nodes = [agent.name for agent in self._agents.connected()]
            await self._agents.request(dict.fromkeys(nodes, AssignReplicas(None, status)), _STOP_TIMEOUT)

    async def _follow_urls(self, attempt: Attempt) -> None:
        role, url = await self._urls.until_changed(attempt.urls)
        self._restart(attempt, f"${{{role}.url}} is now {url}; restarting with it")

    def _restart(self, attempt: Attempt, message: str) -> None:
        if not attempt.has_ended and not self._context.stop.ends_job:
            self._context.incidents.report_planned_stop("crash", "server_restarted", "restart", message, attempt.step)
            attempt.end_for_server()

    async def _start_server(self, node: str, report: ServerStarts, attempt: Attempt | None) -> None:
        await self._agents.changes.until(lambda: attempt is None or attempt.phase is AttemptPhase.ENDED)
        self._agents.send([node], StartServer(report.role, report.replica))

    def _place(self, node: str, index: int) -> None:
        self._index_of[node] = index
        if disk_server := self._context.disk_server:
            for placed in self._placement[index]:
                disk_server.assign_replica(placed.role.name, placed.replica, node)

    def _set_role_only(self, nodes: dict[int, str]) -> None:
        self._role_only = nodes
        self._pool.reserve_for_roles(nodes.values())

    async def _move(self, moves: dict[AgentHandle, int | None]) -> None:
        hosts = [agent.name for agent in moves if agent.name in self._index_of]
        await self._agents.request(dict.fromkeys(hosts, AssignReplicas(None)), _STOP_TIMEOUT)
        lost = sorted(self._context.ledger.state.lost_nodes)
        for agent, index in moves.items():
            if agent.connected and index is None:
                self._index_of.pop(agent.name, None)
            elif agent.connected and index is not None:
                self._place(agent.name, index)
                self._failed -= {(placed.role.name, placed.replica) for placed in self._placement[index]}
                self._agents.send([agent.name], AssignReplicas(index, lost=lost))

    async def _unregister(self, nodes: list[str] | None) -> None:
        """Remove the addresses of this run's own workers."""
        if role := self._context.job.role:
            await self._unregister_replica(role.role, role.replica or 0, nodes)

    async def _unregister_replica(self, role: str, replica: int, nodes: list[str] | None) -> None:
        run_dir = self._context.job.whole_run(self._context.run_dir)
        with ignoring(TimeoutError):
            await to_daemon_thread(
                lambda: service_registry.unregister(run_dir, role, replica, nodes), _UNREGISTER_TIMEOUT
            )
