"""The job's nodes: the state of each, and which of them work in the next attempt."""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from goodput.harness.control.agents import AgentHandle, Replies
from goodput.harness.leader.context import LeaderContext
from goodput.harness.protocol.commands import DrainNode, GetPreloadPlan, Request, Shutdown, WarmUp
from goodput.harness.protocol.reports import ErrorKind
from goodput.ledger import events
from goodput.policy import Fault, SpareCapacity
from goodput.scheduler.pool import (
    NO_DOMAINS,
    NodeRange,
    assign_group_ranks,
    failed_together,
    has_whole_block,
    split_blocks,
)
from goodput.store.status import ClusterStatus, NodeStatus
from goodput.utils.aio import create_task, now
from goodput.utils.console import plural, say
from goodput.utils.log import logger

T = TypeVar("T")

REQUEST_TIMEOUT = 120.0
"""For a request that an agent answers at once, unless its machine is overloaded."""
_QUIET_WAIT = 2.0


class RankAssignment:
    """The nodes of one attempt, in the order of their group ranks, and their ranks."""

    def __init__(self, agents: Sequence[AgentHandle]) -> None:
        self.nodes = [agent.name for agent in agents]
        self.agents = {agent.name: agent for agent in agents}
        self.ranks_of: dict[str, range] = {}
        self.world_size = 0
        for agent in agents:
            self.ranks_of[agent.name] = range(self.world_size, self.world_size + agent.registration.workers)
            self.world_size += agent.registration.workers
        self.node_of = {rank: name for name, ranks in self.ranks_of.items() for rank in ranks}

    def lost(self) -> list[AgentHandle]:
        return [agent for agent in self.agents.values() if not agent.connected]


class NodeState(enum.Enum):
    """Whether a node can be given work, and if not, why."""

    READY = "ready"
    """It works, or is a spare."""
    FAULTY = "faulty"
    """It has a fault that the leader has yet to act on."""
    DRAINING = "draining"
    """It gets no more work. A later leader would not know that until the node has answered."""
    DRAINED = "drained"
    """It gets no more work until its agent is started again."""
    LOST = "lost"
    """It has stopped answering, and is welcome back."""
    LEFT = "left"
    """It was a spare, and its agent was asked to stop."""


@dataclass
class NodeInfo:
    """What the pool knows of one node."""

    agent: AgentHandle
    gpus: int
    state: NodeState = NodeState.READY
    is_warm: bool | None = None
    """Whether its fork server is ready. None until it is asked to warm up."""
    standbys: Mapping[int, list[int]] = field(default_factory=dict)
    """The ranks for which it has standbys ready, by the group rank of their node."""


class NodePool:
    """Owns the state of every node that has registered with this leader."""

    def __init__(self, context: LeaderContext) -> None:
        job = context.job
        self.size = NodeRange(job.config.min_nodes, job.config.max_nodes, job.settings.node_multiple)
        self.nodes: dict[str, NodeInfo] = {}
        self.ready: set[str] = set()
        self.faults: dict[str, Fault] = {}
        """Of the nodes that are FAULTY."""
        self.active = list(context.ledger.state.active_nodes)
        """The nodes of the newest attempt, by group rank. After a takeover, they come from the ledger."""
        self.domains = dict(context.ledger.state.domains)
        """Of the nodes whose domain is known, lost ones included."""
        self.role_only: frozenset[str] = frozenset()
        """The nodes that host only replicas of other roles."""
        remembered = context.ledger.state.remembered
        self.last_resort = set(remembered.last_resort if remembered else ())
        """The nodes that are the last spares to be called."""
        self._context = context
        self._agents = context.agents
        self._last_call = job.option(5, "last_call_timeout")
        self._drained_instances: set[str] = set()
        self._to_replace = self.last_resort.intersection(self.active)
        self._swaps: dict[str, str] = {}
        """Active nodes, and the spares that are to take their places at the next start."""
        self._has_whole_block = has_whole_block(self.active, self.size.multiple, self.domains)
        self._recorded: dict[str, tuple[events.NodeState, int, str | None, int]] = {}

    def joined(self, agent: AgentHandle) -> None:
        self.nodes.pop(agent.name, None)  # to the end of the queue
        self.nodes[agent.name] = NodeInfo(agent, agent.registration.gpus)
        self.domains.pop(agent.name, None)
        if agent.registration.domain:
            self.domains[agent.name] = agent.registration.domain
        self._set_state(agent.name, NodeState.READY)
        if agent.registration.drained or agent.registration.instance in self._drained_instances:
            self.drain(agent.name)

    def lost(self, name: str) -> None:
        if self.nodes[name].state not in (NodeState.DRAINED, NodeState.LEFT):
            self._set_state(name, NodeState.LOST)

    def dismiss(self, name: str) -> None:
        """Let a spare go."""
        self._agents.send([name], Shutdown("stopped", keep_snapshots=True))
        self._set_state(name, NodeState.LEFT)
        self._agents.disconnect(self.nodes[name].agent)

    def drain(self, name: str) -> bool:
        """False if the node was out of use already."""
        node = self.nodes.get(name)
        if node is None or node.state not in (NodeState.READY, NodeState.FAULTY):
            return False
        self._drained_instances.add(node.agent.registration.instance)
        self._set_state(name, NodeState.DRAINING)
        create_task(self._confirm_drain(node))
        return True

    def mark_faulty(self, fault: Fault) -> None:
        if (name := fault.nodes[0]) in self.ready:
            self._set_state(name, NodeState.FAULTY)
            self.faults[name] = fault

    def clear_fault(self, name: str) -> None:
        if name in self.faults:
            self._set_state(name, NodeState.READY)

    def deprioritize(self, name: str) -> None:
        """Have a spare take this node's place, and make it the last spare to be called."""
        self.last_resort.add(name)
        self._to_replace.add(name)

    def swap(self, name: str, spare: str) -> None:
        """Have this spare take this node's place at the next start, and make the node the last spare to be called."""
        self.last_resort.add(name)
        self.last_resort.discard(spare)
        self._swaps[name] = spare

    def reinstate(self, name: str) -> None:
        """Call this node in its turn again."""
        self.last_resort.discard(name)

    def set_gpus(self, name: str, count: int) -> None:
        self.nodes[name].gpus = count

    def cover(self, name: str, standbys: Mapping[int, list[int]]) -> None:
        self.nodes[name].standbys = standbys

    def reserve_for_roles(self, names: Collection[str]) -> None:
        self.role_only = frozenset(names)

    def available(self, without: Collection[str] = ()) -> list[str]:
        """In the order in which they are called: by the group rank that each asked for, then as they came."""

        def priority(name: str) -> tuple[bool, float]:
            wanted = self.nodes[name].agent.registration.preferred_group_rank
            return name in self.last_resort, math.inf if wanted is None else wanted

        eligible = self.ready.difference(without, self.role_only)
        return sorted((name for name in self.nodes if name in eligible), key=priority)

    def spares(self) -> list[str]:
        return self.available(without=self.active)

    def spare_for(self, name: str) -> str | None:
        """The spare that would take this active node's place, if one can without any other node moving."""
        chosen = self._assign([name])
        changes = {old: new for old, new in zip(self.active, chosen, strict=False) if old != new}
        return changes[name] if changes.keys() == {name} and len(chosen) >= len(self.active) else None

    def capacity_without(self, names: Collection[str]) -> SpareCapacity:
        usable = self._usable(names)
        return SpareCapacity(
            can_replace=usable >= len(self.active),
            can_shrink=usable > 0,
            others_may_join=self._context.job.clustered,
            would_split_block=usable < len(self.active) <= self._enough_for(names),
        )

    def with_its_domain(self, fault: Fault) -> Fault:
        """The fault, with the nodes of its domain that have failed in the same way, and the name of that domain."""
        struck = {self.domains[name] for name in fault.nodes if name in self.domains}
        if fault.kind not in ("node_lost", "gpu_fault") or not struck:
            return fault
        neighbours = [name for name in self.nodes if self.domains.get(name) in struck and name not in fault.nodes]
        if fault.kind == "node_lost":
            since = (fault.began or now()) - self._context.job.heartbeat_timeout
            lost = (self.nodes[name] for name in neighbours if self.nodes[name].state is NodeState.LOST)
            others = [
                Fault(fault.kind, fault.cause, "", nodes=[n.agent.name]) for n in lost if n.agent.heard_at > since
            ]
        else:
            others = [each for name in neighbours if (each := self.faults.get(name)) and each.kind == fault.kind]
        nodes = sorted({*fault.nodes, *(name for each in others for name in each.nodes)})
        if not (domains := failed_together(nodes, self.domains)):
            return fault
        headline = f"{len(nodes)} nodes of domain {', '.join(domains)} have failed together: {fault.headline}"
        return replace(
            fault,
            headline=headline,
            nodes=nodes,
            ranks=sorted({*fault.ranks, *(rank for each in others for rank in each.ranks)}),
            domains=domains,
            evidence=[headline, *fault.evidence[1:], *(line for each in others for line in each.evidence)],
        )

    async def wait_for_silent_neighbours(self) -> None:
        """A domain's nodes are missed one by one. Those that have fallen silent must first answer, or be lost too."""

        def is_settled() -> bool:
            struck = {self.domains.get(name) for name, node in self.nodes.items() if node.state is NodeState.LOST}
            silent = (agent.name for agent in self._agents.connected() if agent.missed > 1)
            return not any(name in self.domains and self.domains[name] in struck for name in silent)

        if self.domains:
            await self._agents.changes.until(is_settled, 2 * self._context.job.heartbeat_timeout)

    def could_grow(self) -> bool:
        if (usable := self._usable()) <= len(self.active):
            return False
        # Each resize costs a restart, so nodes that arrive together are taken in together.
        last_joined = max(agent.joined_at for agent in self._agents.connected())
        return usable == self.size.usable(self.size.max_nodes) or now() - last_joined > self._last_call

    async def wait_for_nodes(self) -> RankAssignment | None:
        """Choose the nodes of the next attempt. None if too few came in time, or the job is to end."""
        job = self._context.job
        ledger = self._context.ledger
        stop = self._context.stop
        changes = self._agents.changes
        is_first = not self.active
        timeout = job.join_timeout if is_first else job.rejoin_timeout
        if not self._usable() or (is_first and not self._is_at_full_size()):
            ledger.record(events.Waiting(time=ledger.time()))
            if not await changes.until(lambda: self._usable() or stop.ends_job, _QUIET_WAIT):
                missing = max(self.size.min_nodes - len(self.available()), 1)
                say(f"waiting up to {timeout:.0f} s for {plural(missing, 'more node')}")
                await changes.until(lambda: self._usable() or stop.ends_job, max(timeout - _QUIET_WAIT, 0))
            if is_first and self._usable():
                await changes.until(lambda: self._is_at_full_size() or stop.ends_job, self._last_call)
        if is_first and self.domains and (ledger.state.saved_step or 0) > (ledger.state.lineage.checkpoint or 0):
            # If a domain has lost power and is back, a spare outside it may be on its way with the only copies.
            await changes.until(lambda: self._has_snapshots() or stop.ends_job, self._last_call)
        if stop.ends_job or not self._usable():
            return None
        replaced = self._to_replace if self.capacity_without(self._to_replace).can_replace else set()
        swaps = {old: new for old, new in self._swaps.items() if new in self.spares()}
        chosen = self._assign(replaced)
        self.active = [swaps[name] if name in swaps and swaps[name] not in chosen else name for name in chosen]
        self._to_replace = set()
        self._swaps = {}
        self._has_whole_block = has_whole_block(self.active, self.size.multiple, self.domains)
        if split := split_blocks(self.active, self.size.multiple, self.domains):
            self._context.incidents.warn(
                f"the block of {', '.join(split[0])} spans several domains, since the nodes of one do not come in "
                f"multiples of --node-multiple {self.size.multiple}, or their ranks were given"
            )
        return RankAssignment([self.nodes[name].agent for name in self.active])

    async def wait_for_return(self, expected: Collection[str]) -> None:
        """After a takeover. A thousand agents take a while to connect, so the timeout runs from the last that did."""
        while len(self.ready) < len(self.active) or any(name not in self.nodes for name in expected):
            if not await self._another_joins():
                return

    def is_intact(self, assignment: RankAssignment) -> bool:
        """Whether all its nodes can still be given work."""
        return self.ready.issuperset(assignment.nodes) and not assignment.lost()

    async def require(self, requests: Mapping[str, Request[T]], timeout: float) -> Replies[T]:
        """Make requests that the job cannot go on without. A node whose agent does not answer is faulty."""
        replies = await self._agents.request(requests, timeout)
        for name, failure in replies.failures.items():
            if failure.kind is ErrorKind.TIMEOUT:
                headline = f"the agent on {name} is stuck in {type(requests[name]).__name__} ({failure.message})"
                self.mark_faulty(
                    Fault("hang", "agent_stuck", headline, "replace_node", [], [name], evidence=[headline])
                )
        return replies

    def warm_up_spares(self) -> None:
        """Have new spares import what the first active node's workers import."""
        if cold := [self.nodes[name] for name in self.spares() if self.nodes[name].is_warm is None]:
            for node in cold:
                node.is_warm = False
            create_task(self._warm_up(cold, like=self.active[0]))

    def status(self, ranks_of: Mapping[str, Sequence[int]], metrics_url: str | None = None) -> ClusterStatus:
        """`ranks_of` has the nodes whose workers are running."""
        states: dict[str, events.NodeState] = dict.fromkeys(self._context.ledger.state.lost_nodes, "lost")
        working = self.role_only.union(self.active)
        for name, node in self.nodes.items():
            if node.agent.connected and name in ranks_of:
                states[name] = "active"
            elif node.state in (NodeState.DRAINED, NodeState.LEFT):
                states[name] = "drained"
            else:
                states[name] = "lost" if node.state is NodeState.LOST else "active" if name in working else "spare"
        nodes = [
            NodeStatus(name, state, list(ranks_of.get(name, ())) if state == "active" else [], self.domains.get(name))
            for name, state in sorted(states.items())
        ]
        warm = [node.name for node in nodes if node.state == "spare" and self.nodes[node.name].is_warm]
        needed = self.size.min_nodes + -self.size.min_nodes % self.size.multiple + len(self.role_only)
        standbys = {name: self._standby_ranks(name) for name, node in sorted(self.nodes.items()) if node.standbys}
        return ClusterStatus(nodes, needed, metrics_url, warm, standbys)

    def record(self, status: ClusterStatus, role_gpus: Mapping[str, int]) -> None:
        """Write the changes of state to the ledger. GPUs of other roles are in those roles' ledgers."""
        ledger = self._context.ledger
        for node in status.nodes:
            gpus = max(self.nodes[node.name].gpus - role_gpus.get(node.name, 0), 0) if node.name in self.nodes else 0
            ready = len(status.standbys.get(node.name, ()))
            if self._recorded.get(node.name) != (node.state, gpus, node.domain, ready):
                self._recorded[node.name] = node.state, gpus, node.domain, ready
                ledger.record(
                    events.NodeChanged(
                        time=ledger.time(),
                        node=node.name,
                        state=node.state,
                        gpus=gpus,
                        domain=node.domain,
                        standbys=ready,
                    )
                )

    def _standbys_first(self, names: list[str]) -> list[str]:
        """A spare that has standbys for a place that is free is called before the others."""
        there = set(names)
        free = {group_rank for group_rank, name in enumerate(self.active) if name not in there}
        return sorted(names, key=lambda name: (name in self.last_resort, free.isdisjoint(self.nodes[name].standbys)))

    def _standby_ranks(self, name: str) -> list[int]:
        return sorted(rank for ranks in self.nodes[name].standbys.values() for rank in ranks)

    def _set_state(self, name: str, state: NodeState) -> None:
        logger.debug("%s is %s", name, state.value)
        self.nodes[name].state = state
        self.faults.pop(name, None)
        (self.ready.add if state is NodeState.READY else self.ready.discard)(name)
        self._agents.changes.notify()

    def _assign(self, without: Collection[str] = ()) -> list[str]:
        available = self._standbys_first(self.available(without))
        is_given = not self.active and any(self.nodes[name].agent.registration.has_given_rank for name in available)
        domains = NO_DOMAINS if is_given else self.domains
        return assign_group_ranks(self.active, available, self.size, domains, self.last_resort)

    def _usable(self, without: Collection[str] = ()) -> int:
        """How many nodes the next attempt would have."""
        most = self._enough_for(without)
        return len(self._assign(without)) if most and self._has_whole_block else most

    def _enough_for(self, without: Collection[str]) -> int:
        """It is asked again as each node arrives, so it must not go through them all."""
        return self.size.usable(len(self.ready) - len(self.ready.intersection(self.role_only.union(without))))

    def _is_at_full_size(self) -> bool:
        """Without counting nodes that came as spares, or those of a split block, which one more might make whole."""
        full = self.size.usable(self.size.max_nodes)
        if len(self.nodes) < full:
            return False
        wanted = (agent.registration.preferred_group_rank for agent in self._agents.connected())
        if sum(group_rank is None or group_rank < self.size.max_nodes for group_rank in wanted) < full:
            return False
        return self.size.multiple == 1 or not split_blocks(self._assign(), self.size.multiple, self.domains)

    def _has_snapshots(self) -> bool:
        return any(agent.registration.snapshots for agent in self._agents.connected())

    async def _another_joins(self) -> bool:
        known = len(self.nodes)
        return await self._agents.changes.until(lambda: len(self.nodes) > known, self._context.job.heartbeat_timeout)

    async def _confirm_drain(self, node: NodeInfo) -> None:
        await self._agents.request({node.agent.name: DrainNode()}, REQUEST_TIMEOUT)
        if node.agent.connected:
            self._set_state(node.agent.name, NodeState.DRAINED)

    async def _warm_up(self, spares: list[NodeInfo], like: str) -> None:
        plans = await self._agents.request({like: GetPreloadPlan()}, REQUEST_TIMEOUT)
        if plans.failures:  # whoever takes that node's place is asked in turn
            for node in spares:
                node.is_warm = None
        elif plan := plans.values[like]:
            requests = {node.agent.name: WarmUp(plan) for node in spares}
            replies = await self._agents.request(requests, self._context.job.settings.startup_timeout)
            for node in spares:
                node.is_warm = bool(replies.values.get(node.agent.name))
