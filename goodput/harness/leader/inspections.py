"""Have nodes run `goodput check`: spares while they wait, suspects before they work again, and all if asked."""

import time
from collections.abc import Callable, Iterable

from goodput.harness import messages as m
from goodput.harness.leader.cluster import Cluster
from goodput.harness.loop import spawn
from goodput.policy import Fault
from goodput.settings import Settings

_SPARES_EVERY = 3600.0


class Inspections:
    def __init__(self, settings: Settings, cluster: Cluster, on_failed: Callable[[Fault], None]) -> None:
        self._settings, self._cluster, self._on_failed = settings, cluster, on_failed
        self._checked_at: dict[str, float] = {}
        self._suspects: set[str] = set()

    def suspect(self, nodes: Iterable[str]) -> None:
        self._suspects.update(filter(self._is_worth_it, nodes))

    def forget(self, node: str) -> None:
        self._checked_at.pop(node, None)

    def tend(self, spares: Iterable[str]) -> None:
        long_ago = time.monotonic() - _SPARES_EVERY
        due = [name for name in spares if name in self._suspects or self._checked_at.get(name, long_ago) <= long_ago]
        if due := list(filter(self._is_worth_it, due)):
            self._note(due)
            spawn(self._check(due))

    async def before_attempt(self, seats: list[str]) -> list[Fault]:
        """The faults found among those who are about to work."""
        everyone = self._settings.check == "first"
        due = [name for name in seats if name in self._suspects or (everyone and name not in self._checked_at)]
        self._note(due)
        return await self._check(due)

    def _is_worth_it(self, node: str) -> bool:
        """Without a GPU or a check of the user's, there is nothing to find that the job has not tried already."""
        member, when = self._cluster.members.get(node), self._settings.check
        return member is not None and when != "never" and bool(member.gpus or self._settings.check_command)

    def _note(self, nodes: list[str]) -> None:
        self._checked_at.update(dict.fromkeys(nodes, time.monotonic()))
        self._suspects.difference_update(nodes)

    async def _check(self, nodes: list[str]) -> list[Fault]:
        faults = []
        for node, reply in (await self._cluster.ask(dict.fromkeys(nodes, m.Check()))).items():
            if problems := reply.value:
                headline = f"{node} failed its check ({problems[0]})"
                evidence = [headline, *problems[1:]]
                faults.append(
                    Fault("gpu_fault", "check_failed", headline, "replace_node", [], [node], evidence=evidence)
                )
                self._on_failed(faults[-1])
        return faults
