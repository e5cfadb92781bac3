"""The agent's hold on its processes, all of which descend from its keeper."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence

from goodput.harness.spawn import roles, wire
from goodput.harness.spawn.descendants import adopt_orphans, kill_descendants, reap_silently
from goodput.harness.spawn.helper import Helper, HelperGoneError


def spawn_request(
    argv: Sequence[str], environment: Mapping[str, str], fds: Sequence[int], cpus: set[int] | None = None
) -> wire.Spawn:
    encoded = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
    return wire.Spawn([os.fsencode(word) for word in argv], encoded, list(fds), sorted(cpus) if cpus else None)


_keepers: set[int] = set()  # an agent has one for its job, and one for each replica that it hosts


class Processes:
    def __init__(self) -> None:
        adopt_orphans()  # should the keeper itself be killed, what it kept falls to us
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._start_keeper()

    async def spawn(
        self,
        request: wire.Spawn,
        fds: Sequence[int],
        on_exit: Callable[[int], None],
        by: Helper | None = None,
    ) -> int:
        """Start a process through the keeper, or `by` the fork server. Raises OSError if it cannot be run."""
        answer = await (by or self._keeper).ask(request, fds)
        assert isinstance(answer, wire.Spawned)
        if answer.error:
            raise OSError(answer.error)
        self._watchers[answer.pid] = on_exit
        return answer.pid

    def signal(self, pid: int, number: int) -> None:
        """Signal a process that we started and have not seen end, with its process group."""
        if pid in self._watchers:
            try:
                os.killpg(pid, number)
            except ProcessLookupError:  # a fork that has not yet made its own session
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def kill(self, pid: int) -> None:
        """Kill that process alone. What it started is for `sweep`, which knows what to leave for last."""
        if pid in self._watchers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    async def sweep(self, spared: Sequence[int]) -> list[int]:
        """Kill all but `spared`, and return those that will not die."""
        with contextlib.suppress(HelperGoneError):
            answer = await self._keeper.ask(wire.Sweep(list(spared)))
            assert isinstance(answer, wire.Swept)
            return answer.survivors
        return []

    def reaped(self, reaped: wire.Reaped) -> None:
        if on_exit := self._watchers.pop(reaped.pid, None):
            on_exit(reaped.code)

    def close(self) -> None:
        """Returns when every descendant has gone."""
        self._keeper.gone.remove_done_callback(self._replace_keeper)
        self._keeper.close()
        self._kill_strays(patience=20.0)

    def _start_keeper(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = roles.command("keeper", str(theirs.fileno()))
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        _keepers.add(self._process.pid)
        self._keeper = Helper(ours, self.reaped)
        self._keeper.gone.add_done_callback(self._replace_keeper)

    def _replace_keeper(self, _: asyncio.Future[None]) -> None:
        self._kill_strays(patience=2.0)
        self._start_keeper()
        for pid in list(self._watchers):
            self.reaped(wire.Reaped(pid, -signal.SIGKILL))

    def _kill_strays(self, patience: float) -> None:
        _keepers.discard(self._process.pid)
        kill_descendants(_keepers, reap_silently, patience, with_their_own=True)
