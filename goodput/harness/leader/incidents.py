"""Report what has happened: to the ledger, and to the person at the terminal."""

import logging
import os
import shlex
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from goodput.config.job import Job
from goodput.harness.control.agents import AgentConnections
from goodput.harness.leader.ledger import Ledger
from goodput.harness.protocol.commands import Announce
from goodput.ledger.events import Action, Incident, IncidentKind, Stalled
from goodput.policy import Fault
from goodput.scheduler import pods
from goodput.store.run_dir import RunDir
from goodput.utils.console import say, show, warn
from goodput.utils.log import logger
from goodput.utils.values import format_duration

SWAP = "straggler"
SWAP_UNDONE = "swap_undone"
"""The causes of the planned stops in which a straggler changes places with a spare, and changes back."""
_REMEMBERED = 256


class IncidentReporter:
    """Records incidents, and prints each warning and each traceback only once."""

    def __init__(self, ledger: Ledger, agents: AgentConnections, job: Job, run_dir: RunDir) -> None:
        self._ledger = ledger
        self._agents = agents
        self._role = job.config.role
        self._replica = job.replica
        self._keeps_logs = not job.has_guests
        self.run_argument = shlex.quote(str(job.whole_run(run_dir).path))
        self._logs_command = f"goodput logs {self.run_argument}"
        if job.replica is not None:
            self._logs_command += f" --role {shlex.quote(self._role)} --replica {job.replica}"
        self._said: OrderedDict[str, None] = OrderedDict()

    def report_failure(self, fault: Fault, action: Action, outcome: str = "", noticed: float | None = None) -> None:
        """`noticed` is on the loop's clock, and by default now."""
        self._record(fault, action, noticed, planned=False)
        traceback = fault.traceback if fault.traceback and self._is_new(f"traceback {fault.signature}") else ""
        if traceback:
            show(traceback, logging.ERROR)
        level = logging.ERROR if action == "stop" else logging.WARNING
        message = f"{fault.headline}; {outcome}" if outcome else fault.headline
        say(message, level)
        for line in _how_to_replace(fault):
            say(line, level)
        state = self._ledger.state
        has_logs = self._keeps_logs and state.attempts > state.first_attempt
        if has_logs and fault.kind not in ("node_lost", "straggler", "loss_spike"):
            rank, whose = (fault.ranks[0], "its log") if fault.ranks else (0, "the log of rank 0")
            say(f"{whose}: {self._logs_command} --rank {rank} --attempt {state.attempts - 1}", level)
        self._announce(message, fault.nodes, traceback, to_all=action != "none")

    def report_stall(self, fault: Fault, seconds_left: float) -> None:
        """The job is idle, and `fault` is what it will be restarted for if that lasts."""
        time = self._ledger.time()
        self._ledger.record(
            Stalled(
                time=time,
                seconds=time - self._ledger.time(fault.began),
                step=fault.step,
                ranks=fault.ranks,
                nodes=fault.nodes,
                detail=fault.headline,
            )
        )
        message = f"{fault.headline}; it counts as hung in {format_duration(seconds_left)} (see --hang-timeout)"
        warn(message)
        for line in fault.evidence[1:]:
            logger.debug("%s", line)
        self._announce(message, fault.nodes, to_all=False)

    def report_stall_over(self, seconds: float) -> None:
        self._ledger.record(Stalled(time=self._ledger.time(), seconds=seconds, over=True))
        say(f"the job is making progress again, after {format_duration(seconds)}")

    def report_planned_stop(
        self,
        kind: IncidentKind,
        cause: str,
        action: Action,
        message: str,
        step: int | None,
        nodes: Sequence[str] = (),
        ranks: Sequence[int] = (),
    ) -> None:
        evidence = [message] if kind == "rollback" or cause in (SWAP, SWAP_UNDONE) else []
        fault = Fault(kind, cause, message, ranks=list(ranks), nodes=list(nodes), step=step, evidence=evidence)
        self._record(fault, action, planned=True)
        for line in (message, *_how_to_replace(fault)):
            say(line)
        self._announce(message, nodes, to_all=True)

    def spare_lost(self, node: str) -> None:
        for line in pods.how_to_replace([node], os.environ, are_lost=True):
            warn(f"the spare {node} stopped answering. {line}")

    def warn(self, text: str, *, node: str = "") -> None:
        """Ranks and attempts repeat a warning with other numbers in it. It is printed once, or once for each `node`."""
        if self._is_new(node + text.translate(dict.fromkeys(b"0123456789"))):
            warn(text)
        else:
            logger.debug("again: %s", text)

    def say_once(self, text: str) -> None:
        if self._is_new(text):
            say(text)

    def _announce(self, message: str, culprits: Sequence[str], traceback: str = "", *, to_all: bool) -> None:
        """Each node has a console of its own, on which someone may be looking for the reason."""
        for node in dict.fromkeys([*culprits, *(self._ledger.state.active_nodes if to_all else ())]):
            if node != self._agents.own_name and node in self._agents.handles:
                self._agents.send([node], Announce(message, node in culprits, traceback if node in culprits else ""))

    def _record(self, fault: Fault, action: Action, noticed: float | None = None, *, planned: bool) -> None:
        fault = replace(fault, evidence=[*fault.evidence, *_how_to_replace(fault)])
        time = self._ledger.time(noticed)
        self._ledger.record(
            Incident(
                time=time,
                undetected=max(time - self._ledger.time(fault.began), 0.0) if fault.began else 0.0,
                excess=fault.excess,
                kind=fault.kind,
                cause=fault.cause,
                action=action,
                planned=planned,
                step=fault.step,
                role=self._role,
                replica=self._replica,
                ranks=fault.ranks,
                nodes=fault.nodes,
                domains=fault.domains,
                evidence=fault.evidence,
            )
        )

    def _is_new(self, key: str) -> bool:
        is_new = key not in self._said
        self._said[key] = None
        if len(self._said) > _REMEMBERED:
            self._said.popitem(last=False)
        return is_new


def _how_to_replace(fault: Fault) -> list[str]:
    """For pods that the job has lost or drained."""
    is_out_of_use = fault.remedy == "replace_node" or (fault.kind, fault.cause) == ("drain", "requested")
    return pods.how_to_replace(fault.nodes, os.environ, are_lost=fault.kind == "node_lost") if is_out_of_use else []
