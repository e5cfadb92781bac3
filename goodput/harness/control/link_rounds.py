"""Take some nodes through the rounds of a `LinkSurvey`: for a leader, and for `goodput check --peers`."""

import secrets
from collections.abc import Mapping
from typing import Protocol, TypeVar

from goodput.harness.control.agents import Replies
from goodput.harness.protocol.commands import OpenProber, ProbeLink, Request
from goodput.harness.protocol.reports import ErrorKind, Failure
from goodput.monitors.checks.links import Backend, LinkReport, LinkSurvey, Probe, ProbeResult, join_sides

T = TypeVar("T")

_OPEN_TIMEOUT = 120.0  # for the import of torch
_TIME_TO_ANSWER = 10.0


class Requester(Protocol):
    """As `AgentConnections.request`."""

    async def __call__(self, requests: Mapping[str, Request[T]], timeout: float) -> Replies[T]: ...


async def check_links(
    request: Requester, domains: Mapping[str, str | None], backend: str | None, lanes: int | None
) -> LinkReport:
    """Check the nodes that `domains` lists, in the order of their ranks. The caller closes their probers.

    Unless `backend` is gloo, it is NCCL if all nodes have GPUs. `lanes` is the most GPUs of a node to use.
    """
    opened = await request(dict.fromkeys(domains, OpenProber()), _OPEN_TIMEOUT)
    probers = {name: prober for name in domains if (prober := opened.values.get(name))}
    gpus = min((prober.gpus for prober in probers.values()), default=0)
    chosen: Backend = "nccl" if gpus and backend != "gloo" else "gloo"
    lanes = min(gpus, lanes or gpus) if chosen == "nccl" else 1
    survey = LinkSurvey(list(probers), chosen, {name: domain for name, domain in domains.items() if domain})
    for pairs in survey.rounds():
        requests = {}
        for pair in pairs:
            meeting = secrets.token_hex(8)
            for side, name in enumerate(pair):
                probe = Probe(probers[pair[0]].store, meeting, side, chosen, lanes, survey.timeout)
                requests[name] = ProbeLink(probe)
        replies = await request(requests, survey.timeout + _TIME_TO_ANSWER)
        results = {name: _result_of(name, failure) for name, failure in replies.failures.items()} | replies.values
        for one, other in pairs:
            survey.record((one, other), join_sides(results[one], results[other]))
    return survey.report([f"{name} could not probe: {failure.message}" for name, failure in opened.failures.items()])


def _result_of(node: str, failure: Failure) -> ProbeResult:
    """Silence is what a dead link would bring. An error has crossed the network, and so is the node's own."""
    if failure.kind in (ErrorKind.LOST, ErrorKind.TIMEOUT):
        return ProbeResult(error=f"{node} has stopped answering")
    return ProbeResult(excuse=f"{node} could not probe: {failure.message}")
