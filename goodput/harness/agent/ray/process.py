"""One process of a Ray job, as its agent follows it."""

import re

import psutil
from msgspec.structs import replace

from goodput.harness.agent.workers.failure_causes import ExitEvidence, FailureCause, find_cause
from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.protocol.actors import CallTable
from goodput.monitors.hangs.actors import DRIVER, Actor
from goodput.monitors.signatures import Finding, Signatures
from goodput.utils.aio import now

# Looks, and not seconds, so that the time for which the whole node was suspended does not count.
_LOOKS_TO_BE_STOPPED = 6
_ERROR_LINE = re.compile(r"^[\w.]+(?:Error|Exception)\b.{0,300}", re.MULTILINE)
_LOST_ACTOR = re.compile(r"\b(ActorDied|ActorUnavailable|RayActor|OwnerDied|NodeDied|LocalRayletDied)Error\b")


class RayProcess:
    """The driver, an actor, or a worker that has not become one."""

    def __init__(self, handle: WorkerHandle, actor: Actor) -> None:
        self.handle = handle
        self.actor = actor
        self.calls = CallTable(handle.folder)
        self.is_dismissed = False
        """The agent is ending it, so its death is no news."""
        self._stopped_looks = 0
        self._timed: dict[str, float] = {}

    @property
    def call(self) -> str | None:
        return next((call.name for call in self.calls.open_calls(now())), None)

    @property
    def is_stopped(self) -> bool:
        return self._stopped_looks >= _LOOKS_TO_BE_STOPPED

    def look(self) -> bool:
        """Returns whether it is stopped at this moment."""
        is_stopped = self.handle.alive and self.handle.os_status == psutil.STATUS_STOPPED
        self._stopped_looks = self._stopped_looks + 1 if is_stopped else 0
        return is_stopped

    def excuse(self) -> None:
        self._stopped_looks = 0

    def new_seconds(self) -> dict[str, float]:
        """In each method, since the last call."""
        before = self._timed
        self._timed = self.calls.seconds(now())
        return {name: new for name, seconds in self._timed.items() if (new := seconds - before.get(name, 0.0)) > 0}

    def cause(self, left: ExitEvidence, signatures: Signatures) -> FailureCause:
        if self.is_stopped:
            finding = Finding("stopped_process", "root", "retry", "hang", "its process is stopped")
            return FailureCause(finding, "hung (its process is stopped)", "stopped_process", [], False)
        if (raised := left.raised) and (found := _ERROR_LINE.findall(raised.traceback)) and "RayTask" in raised.name:
            # Its own first line has only ids, which differ each time. The actor's error is the last in its text.
            left = left._replace(raised=replace(raised, summary=found[-1]))
        cause = find_cause(left, signatures)
        printed = (left.raised.traceback if left.raised else "") or left.stderr
        if left.raised and self.actor.name == DRIVER and _LOST_ACTOR.search(printed):
            return cause._replace(finding=replace(cause.finding, causality="symptom", remedy="retry"))
        return cause
