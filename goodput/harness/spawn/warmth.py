"""Keep a fork server in step with what this node's workers import, and say when restarts must be cold."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from goodput.background import in_background
from goodput.harness.loop import spawn
from goodput.harness.spawn import roles, wire
from goodput.harness.spawn.helper import Helper, HelperGoneError
from goodput.harness.spawn.processes import Processes, spawn_request
from goodput.harness.spawn.recipe import Imports, Recipe, combine, extend
from goodput.harness.worker.boot import script_argv
from goodput.harness.worker.journal import Changes, Line
from goodput.harness.worker.protocol import Program
from goodput.units import format_duration

_MAX_REBUILDS = 12  # each rules out more modules, and costs one round of imports


class Warmth:
    def __init__(
        self,
        processes: Processes,
        program: Program,
        environment: Mapping[str, str],
        workers: int,
        varying: Iterable[str],
        warn: Callable[[str], None],
        on_ready: Callable[[Recipe], None],
    ) -> None:
        """`on_ready` is given each recipe that the server has followed as far as the script's first step."""
        self._on_ready = on_ready
        self._processes, self._program, self._environment, self._warn = processes, program, environment, warn
        self._imports = [Imports() for _ in range(workers)]
        self._varying = set(varying)
        self._skipped: dict[str, str] = {}
        self._given = Recipe()
        self._server: Helper | None = None
        self._pid: int | None = None
        self._rebuilds = 0
        self._behind = False
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def pids(self) -> list[int]:
        return [] if self._pid is None else [self._pid]

    @property
    def recipe(self) -> Recipe:
        return replace(extend(self._given, combine(self._imports, self._varying)), skipped=self._skipped)

    def learn(self, local_rank: int, lines: list[Line]) -> None:
        if lines:
            self._imports[local_rank].read(lines)
            self._catch_up()

    def adopt(self, recipe: Recipe) -> None:
        """Warm up from the recipe of another node, as a spare must, or of an earlier launch."""
        if self._given.stages and self._given.when_ready != recipe.when_ready:
            self.forget()  # what the server has was imported under other settings
        self._given, self._skipped = recipe, self._skipped | recipe.skipped
        self._catch_up()

    def expected_environment(self, local_rank: int) -> Changes | None:
        given = self._given.when_ready  # first, since it is what the server's imports were made for
        expected = given[local_rank] if local_rank < len(given) else self._imports[local_rank].when_ready
        return None if expected is None else {n: v for n, v in expected.items() if n not in self._varying}

    def forget(self, varying: str | None = None) -> None:
        """Start over from the next cold attempt. `varying` is a variable that has changed since the last."""
        if varying and any(rank.when_ready is not None for rank in self._imports):  # else it differed elsewhere
            self._varying.add(varying)
        self._imports, self._given = [Imports() for _ in self._imports], Recipe()
        if self._catching_up:
            self._catching_up.cancel()
        self._catching_up = None
        self._retire()

    async def server(self, patience: float) -> Helper | None:
        """The fork server, once it has caught up, which is never slower than importing again in each worker."""
        if self._catching_up and not (self._catching_up.done() and await self._is_sound()):
            self._catch_up()
            if not (await asyncio.wait([self._catching_up], timeout=patience))[0]:
                self._warn(f"restarts are cold: the fork server's imports did not end in {format_duration(patience)}")
                self._rebuilds = _MAX_REBUILDS + 1
                self.forget()
        return self._server

    async def _is_sound(self) -> bool:
        """Whether the server is there, and its packages are still the installed ones."""
        with contextlib.suppress(HelperGoneError):
            answer = await self._server.ask(wire.Preload(self._program, Recipe())) if self._server else None
            return isinstance(answer, wire.Preloaded) and not answer.outdated
        return False

    def _catch_up(self) -> None:
        self._behind = True
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = spawn(self._preload())

    async def _preload(self) -> None:
        while self._behind and self._rebuilds <= _MAX_REBUILDS:
            self._behind, recipe = False, self.recipe
            if recipe.blocker:
                self._warn(
                    f"restarts are cold: the script sets {recipe.blocker} differently for each worker before "
                    "importing a library that reads it as it loads"
                )
                self._retire()
                return
            if not recipe.stages:
                return
            try:
                answer = await (self._server or await self._start()).ask(wire.Preload(self._program, recipe))
            except (HelperGoneError, OSError):
                answer = wire.Preloaded(self._skipped, "it died")
            assert isinstance(answer, wire.Preloaded)
            self._note_skipped(answer.skipped)
            if answer.outdated:
                self._retire()
                self._behind, self._rebuilds = True, self._rebuilds + 1
                if self._rebuilds > _MAX_REBUILDS:
                    self._warn(f"restarts are cold: the fork server cannot be made ready ({answer.outdated})")
            elif recipe.when_ready and not self._behind:
                self._on_ready(replace(recipe, skipped=self._skipped))

    def _note_skipped(self, skipped: dict[str, str]) -> None:
        # One line for each package, about its innermost module, which is the one at fault.
        known = {name.partition(".")[0] for name in self._skipped}
        for name, reason in skipped.items():
            if (package := name.partition(".")[0]) not in known:
                known.add(package)
                self._warn(f"{name} is imported afresh at each restart, because it {reason} at import")
        self._skipped = skipped

    async def _start(self) -> Helper:
        ours, theirs = socket.socketpair()
        # The script's name is there for `ps`, since the workers inherit this command line.
        command = roles.command("fork-server", self._program.target, *script_argv(self._program)[1:])
        request = spawn_request(command, self._environment, [1, 2, wire.SERVER_FD])
        server = Helper(ours, self._processes.reaped)
        # Not /dev/null: workers inherit the server's sys.stdout, which would then believe that it can seek.
        heard, output = socket.socketpair()
        in_background(lambda: _discard(heard))
        with theirs, output:
            fds = [output.fileno(), output.fileno(), theirs.fileno()]
            self._pid = await self._processes.spawn(request, fds, lambda _: server.close())
        self._server = server
        return server

    def _retire(self) -> None:
        """Its workers, if it has any, go on as the keeper's children."""
        if self._pid is not None:
            self._processes.kill(self._pid)
        self._server = self._pid = None


def _discard(output: socket.socket) -> None:
    with output:
        while output.recv(1 << 16):
            pass
