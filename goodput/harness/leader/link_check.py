"""After a hang that names nobody, check the links between the nodes, and blame the nodes that the check names."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from goodput.harness.control.link_rounds import check_links
from goodput.harness.leader.checkpoint_coordinator import CheckpointCoordinator
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import NodePool, RankAssignment
from goodput.harness.protocol.commands import CloseProber
from goodput.monitors.checks.links import SURVEY_ROUNDS, Finding, LinkReport
from goodput.policy import BAD_LINKS, Fault
from goodput.utils.aio import create_task
from goodput.utils.console import plural, say

_FINDINGS_SHOWN = 8


def concerns(finding: Finding, active: Collection[str], domains: Mapping[str, str]) -> bool:
    """Whether the job's own traffic crosses it, and not only that of the spares which took part."""
    if finding.what != "domain":
        return all(name in active for name in finding.nodes)
    used = {domains.get(name) for name in active}
    return len(used) > 1 and used.issuperset(finding.domains)


def nodes_to_move(findings: Sequence[Finding], suspicion: Callable[[str], tuple[int, ...]]) -> list[str]:
    """Each bad node, and one end of each bad link: the end that has most of them, and then the more suspect."""
    chosen = {finding.nodes[0] for finding in findings if finding.what == "node"}
    chosen.update(name for each in findings if each.what == "domain" and len(each.domains) == 1 for name in each.nodes)
    links = [finding.nodes for finding in findings if finding.what == "link"]
    counts = Counter(name for ends in links for name in ends)
    for ends in links:
        if chosen.isdisjoint(ends):
            chosen.add(max(reversed(ends), key=lambda name: (counts[name], *suspicion(name))))
    return sorted(chosen)


class LinkChecker:
    """Runs `goodput check --peers` on the job's own agents, between two attempts."""

    def __init__(self, context: LeaderContext, pool: NodePool, checkpoints: CheckpointCoordinator) -> None:
        self._context = context
        self._pool = pool
        self._checkpoints = checkpoints
        self._named: Counter[str] = Counter()
        """How often each node has been part of a finding. An end that stayed, and is named again, goes next."""

    async def explain(self, fault: Fault, assignment: RankAssignment) -> Fault:
        """The fault, with the culprit that the check has found, or with the word that it found none."""
        if not self._is_called_for(fault, assignment) or (report := await self._check(fault, assignment)) is None:
            return fault
        active = assignment.agents.keys()
        for finding in report.findings:
            if finding.what == "node" and finding.nodes[0] not in active:
                self._pool.deprioritize(finding.nodes[0])
                self._context.incidents.warn(f"{finding.describe()}; it is the last spare to be called")
        findings = [each for each in report.findings if concerns(each, active, self._pool.domains)]
        findings = [each for each in findings if each.defect != "slow"] or findings  # which hangs no job
        if not findings:
            summary = f"{report.passed} of {plural(report.pairs, 'pair')} of nodes passed the check of the links"
            say(summary)
            return dataclasses.replace(fault, evidence=[*fault.evidence, summary, *report.doubts[:_FINDINGS_SHOWN]])
        # With nothing to compare with, the probe itself may be at fault, as when the script picks the interface.
        nodes = nodes_to_move(findings, self._suspicion) if report.passed else []
        nodes = [name for name in nodes if name in active]
        self._named.update(name for finding in findings for name in finding.nodes)
        lines = [finding.describe() for finding in findings[:_FINDINGS_SHOWN]]
        headline = f"{fault.headline}; {lines[0]}"
        is_proven = all(each.what == "node" and each.defect != "slow" for each in findings)
        if findings[0].defect != "slow":
            await self._do_without_snapshots_of(nodes, can_write=all(each.what == "link" for each in findings))
        return dataclasses.replace(
            fault,
            cause=BAD_LINKS[findings[0].defect] if nodes else fault.cause,
            headline=headline,
            remedy="replace_node" if is_proven else "retry",
            ranks=sorted(rank for name in nodes for rank in assignment.ranks_of.get(name, ())),
            nodes=nodes,
            domains=sorted({domain for finding in findings for domain in finding.domains}),
            evidence=[headline, *lines[1:], *fault.evidence[1:]],
        )

    def _is_called_for(self, fault: Fault, assignment: RankAssignment) -> bool:
        job = self._context.job
        # The rank that reports an error of the network is as likely at the good end.
        has_no_culprit = (fault.kind == "hang" and not fault.nodes) or fault.cause == "link_error"
        is_allowed = job.settings.check != "never" and not self._must_end(assignment)
        return has_no_culprit and is_allowed and len(assignment.agents) > 1

    async def _check(self, fault: Fault, assignment: RankAssignment) -> LinkReport | None:
        """None if a lost node or a stop has cut it short."""
        agents = self._context.agents
        # In a small job the spares take part, as good nodes that tell which end of a link is at fault.
        nodes = [*assignment.agents, *self._pool.spares()[: max(SURVEY_ROUNDS + 1 - len(assignment.agents), 0)]]
        say(f"{fault.headline}; checking the links between {len(nodes)} nodes")
        domains = {name: self._pool.domains.get(name) for name in nodes}
        checking = create_task(check_links(agents.request, domains, fault.backend, None))
        checking.add_done_callback(lambda _: agents.changes.notify())
        try:
            await agents.changes.until(lambda: checking.done() or self._must_end(assignment))
        finally:
            checking.cancel()
        agents.send(nodes, CloseProber())
        await asyncio.wait([checking])
        return None if checking.cancelled() or self._must_end(assignment) else checking.result()

    async def _do_without_snapshots_of(self, nodes: list[str], *, can_write: bool) -> None:
        """Any rank may need any shard, and would read it over the bad link. So it must come from a copy, or storage."""
        index = self._checkpoints.index
        if can_write and index.needs_any_of(nodes):
            await self._checkpoints.make_durable()
        for name in nodes:
            index.drop_node(name)

    def _must_end(self, assignment: RankAssignment) -> bool:
        return self._context.stop.ends_job or bool(assignment.lost())

    def _suspicion(self, name: str) -> tuple[int, ...]:
        can_move = self._pool.spare_for(name) is not None
        return self._named[name], can_move, name != self._context.agents.own_name
