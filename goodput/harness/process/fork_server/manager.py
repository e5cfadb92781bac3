"""Keep fork servers in step with what this node's workers import, and say when restarts must be cold.

A server that is in use never imports. A fork of it does, and takes its place if all went well. So a restart always
finds a server idle, and an import that went wrong costs only the imports since the last good one.
"""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from goodput.config.program import Program, script_argv, script_path_entry
from goodput.harness.process import helper_command, wire
from goodput.harness.process.fork_server.plan import PER_RANK, WorkerImports, combine, extend, without_values
from goodput.harness.process.processes import HelperClient, HelperGoneError, Processes, spawn_request
from goodput.harness.protocol.imports import EnvironmentChanges, ImportRecord, PreloadPlan, UnsafeImport
from goodput.utils.aio import Condition as Waiters
from goodput.utils.aio import create_task
from goodput.utils.files import atomic_write, is_own
from goodput.utils.log import ignoring, logger
from goodput.utils.threads import run_in_daemon_thread
from goodput.utils.values import format_duration

_MAX_DEATHS = 3


class PreloadCache:
    """The stored plan. Its name is a digest of the script and the interpreter, so a change to either starts cold."""

    def __init__(self, folder: Path, program: Program, role: str, workers: int, environment: Mapping[str, str]) -> None:
        search = [(name, environment.get(name)) for name in ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")]
        basis = sys.executable, search, script_path_entry(program), program.target, role, workers
        name = xxhash.xxh3_128(ascii(basis).encode())
        with ignoring(OSError):  # a module or a folder
            name.update(Path(program.target).read_bytes())
        self._path = folder / f"{name.hexdigest()}.json"
        self._kept: PreloadPlan | None = None

    def read(self) -> PreloadPlan | None:
        """Only this user's, since a preload plan says which code to run."""
        with ignoring(OSError, ValueError, msgspec.DecodeError), self._path.open("rb") as file:
            if is_own(self._path):
                self._kept = msgspec.json.decode(file.read(), type=PreloadPlan)
        return self._kept

    def write(self, plan: PreloadPlan) -> None:
        if (stored := without_values(plan)) != self._kept:
            self._kept = stored
            with ignoring(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                atomic_write(self._path, msgspec.json.encode(stored), mode=0o600)


class ForkServers:
    """This node's live fork servers."""

    def __init__(self, processes: Processes, program: Program, environment: Mapping[str, str]) -> None:
        self._processes = processes
        self._program = program
        self._environment = environment
        self._pids: dict[HelperClient, int] = {}
        self._starting = asyncio.Lock()

    async def start(self, parent: HelperClient | None) -> HelperClient:
        """A fork of `parent`, with all that it has imported, or else a new interpreter."""
        ours, theirs = socket.socketpair()
        server = HelperClient(ours, self._processes.reaped)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as stack:
            on_failure.callback(server.close)
            request = spawn_request([], {}, [wire.SERVER_FD])
            fds = [stack.enter_context(theirs).fileno()]
            if parent is None:
                # The script's name is there for `ps`, since the workers inherit this command line.
                command = helper_command("fork-server", self._program.target, *script_argv(self._program)[1:])
                # Not /dev/null: workers inherit the server's sys.stdout, which would then believe that it can seek.
                heard, output = socket.socketpair()
                run_in_daemon_thread(lambda: _discard(heard))
                request = spawn_request(command, self._environment, [1, 2, wire.SERVER_FD])
                fds = [stack.enter_context(output).fileno(), output.fileno(), *fds]
            async with self._starting:
                self._pids[server] = await self._processes.spawn(request, fds, lambda _: server.close(), parent)
            on_failure.pop_all()
        return server

    def keep_only(self, needed: Collection[HelperClient | None]) -> None:
        for server in self._pids.keys() - needed:
            self._processes.kill(self._pids.pop(server))

    async def sweep(self, spared: Collection[int]) -> list[int]:
        """Kill every process but the servers and the `spared`, and return those that will not die."""
        async with self._starting:  # or a new server, whose pid is not yet known, would be killed too
            return await self._processes.sweep([*self._pids.values(), *spared])


def _discard(output: socket.socket) -> None:
    with output:
        while output.recv(1 << 16):
            pass


@dataclass(eq=False)
class _Pool:
    """The workers that one server is for: all of the node's, or the one whose variables are `fixed`."""

    fixed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, UnsafeImport] = field(default_factory=dict)
    server: HelperClient | None = None
    successor: HelperClient | None = None
    loaded: PreloadPlan | None = None


class ForkServerManager:
    """Learns what this node's workers import, keeps fork servers for it, and assigns one to each worker."""

    def __init__(
        self,
        servers: ForkServers,
        program: Program,
        workers: int,
        varying: Iterable[str],
        timeout: float,
        warn: Callable[[str], None],
        on_ready: Callable[[PreloadPlan], None],
    ) -> None:
        """`on_ready` is given each preload plan that the servers have followed as far as the script's first step."""
        self.servers = servers
        self._program = program
        self._timeout = timeout
        self._warn = warn
        self._on_ready = on_ready
        self._imports = [WorkerImports() for _ in range(workers)]
        self._varying = set(varying)
        self._given = PreloadPlan()
        self._shared = _Pool()
        self._ranks: list[_Pool] = []  # for the modules that read RANK or the like, and all that import them
        self._in_use: list[HelperClient | None] = []
        self._named: set[str] = set()
        self._deaths = 0
        self._behind = False
        self._catching_up: asyncio.Task[None] | None = None
        self._passes = Waiters()
        self._worth_waiting = False

    @property
    def plan(self) -> PreloadPlan:
        return replace(extend(self._given, combine(self._imports, self._varying)), skipped=self._shared.skipped)

    def learn(self, local_rank: int, lines: list[ImportRecord]) -> None:
        if lines:
            self._imports[local_rank].read(lines)
            patched = {module: name for line in lines for module, name in line.patched.items()}
            if new := patched.keys() - self._shared.skipped.keys():
                reasons = {module: f"takes the script's replacement for {patched[module]}" for module in new}
                self._skip(self._shared, {module: UnsafeImport(module, why) for module, why in reasons.items()})
                self._drop_servers()
            self._catch_up()

    def adopt(self, plan: PreloadPlan) -> None:
        """Warm up from the preload plan of another node, as a spare must, or of an earlier launch."""
        if self._given.stages and without_values(self._given).when_ready != without_values(plan).when_ready:
            self.forget()  # what the server has was imported under other settings
        self._given = plan
        self._worth_waiting = True
        self._skip(self._shared, plan.skipped)
        self._catch_up()

    def vary(self, variables: Iterable[str]) -> None:
        """These have turned out to differ between workers. A server that has read one is replaced."""
        self._varying.update(variables)

    def expected_environment(self, local_rank: int) -> EnvironmentChanges | None:
        given = self._given.when_ready  # first, since it is what the server's imports were made for
        expected = given[local_rank] if local_rank < len(given) else self._imports[local_rank].when_ready
        return None if expected is None else {n: v for n, v in expected.items() if n not in self._varying}

    def forget(self, varying: str | None = None) -> None:
        """Start over from the next cold attempt. `varying` is a variable that has changed since the last."""
        if varying and any(rank.when_ready is not None for rank in self._imports):  # else it differed elsewhere
            self._varying.add(varying)
        self._imports, self._given = [WorkerImports() for _ in self._imports], PreloadPlan()
        self._drop_servers()

    async def caught_up(self) -> bool:
        """Wait for the imports to end, and say whether there is a server."""
        while self._catching_up and not self._catching_up.done():
            await asyncio.wait([self._catching_up])
        return self._shared.server is not None

    async def first_pass(self) -> None:
        """Wait for one pass over an adopted plan, which is no slower than each worker's making the same imports."""
        await self._passes.until(lambda: not self._worth_waiting)

    def stop_waiting(self) -> None:
        self._worth_waiting = False
        self._passes.notify()

    async def assign(self, environments: Sequence[Mapping[str, str]], *, cold: bool) -> list[HelperClient | None]:
        """For each worker, the server that has the most for it at this moment. None means a cold start."""
        fixed = [{name: each[name] for name in PER_RANK & each.keys()} for each in environments]
        if fixed != [pool.fixed for pool in self._ranks]:
            self._ranks = [_Pool(each) for each in fixed]
        self._in_use = chosen = [None if cold else pool.server or self._shared.server for pool in self._ranks]
        check = wire.Preload(self._program, PreloadPlan(varying=self.plan.varying))
        try:
            answers = [await server.ask(check) for server in set(chosen) if server]
        except HelperGoneError:
            logger.debug("a fork server has died, so this start is cold")
            answers = [wire.Preloaded(outdated=True)]
        if any(answer != wire.Preloaded() for answer in answers):
            self._in_use = chosen = [None] * len(chosen)
            self._drop_servers()
        self._end_unneeded()
        self._catch_up()
        return chosen

    @property
    def _pools(self) -> list[_Pool]:
        return [self._shared, *self._ranks]

    def _catch_up(self) -> None:
        self._behind = True
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = create_task(self._preload())

    def _drop_servers(self) -> None:
        self._shared, self._ranks = _Pool(skipped=self._shared.skipped), [_Pool(pool.fixed) for pool in self._ranks]
        self._end_unneeded()

    def _end_unneeded(self) -> None:
        held = [server for pool in self._pools for server in (pool.server, pool.successor)]
        self.servers.keep_only([*held, *self._in_use])

    async def _preload(self) -> None:
        while self._behind and self._deaths < _MAX_DEATHS:
            self._behind, plan = False, self.plan
            if plan.blocker:
                self._warn(
                    f"restarts are cold: the script sets {plan.blocker} differently for each worker before "
                    "importing a library that reads it as it loads"
                )
                self._drop_servers()
            elif plan.stages and await self._advance(self._shared, plan) and plan.when_ready:
                await self._advance_ranks(plan)
                if not self._behind:
                    self._on_ready(plan)
            self.stop_waiting()
        self.stop_waiting()

    async def _advance_ranks(self, plan: PreloadPlan) -> None:
        incurable = {name: unsafe for name, unsafe in plan.skipped.items() if unsafe.variable not in PER_RANK}
        if incurable != plan.skipped and all(pool.fixed for pool in self._ranks):
            for pool in self._ranks:
                pool.skipped = incurable | pool.skipped
            await asyncio.gather(*(self._advance(pool, plan) for pool in self._ranks))

    async def _advance(self, pool: _Pool, plan: PreloadPlan) -> bool:
        """Whether the pool's server now has all that it can have. If not, there is another round."""
        if pool.loaded == (plan := replace(plan, skipped=pool.skipped)):
            return True
        parent = pool.server or self._shared.server
        answer = None
        try:
            pool.successor = await self.servers.start(parent)
            async with asyncio.timeout(self._timeout):
                answer = await pool.successor.ask(wire.Preload(self._program, plan, pool.fixed))
        except TimeoutError:
            self._give_up(f"did not end in {format_duration(self._timeout)}")
        except (HelperGoneError, OSError) as error:
            logger.debug("a fork server has not finished its imports: %r", error)
            if parent and parent.gone.done():
                answer = wire.Preloaded(outdated=True)
            elif pool in self._pools:  # else it was dropped, and we ended its server
                self._count_failure("make it crash")
        if succeeded := pool in self._pools and answer == wire.Preloaded():
            pool.server = pool.successor
            pool.loaded = plan
        elif pool in self._pools and isinstance(answer, wire.Preloaded):
            # With nothing new to skip, the fault lies in what the parent has imported.
            outdated = answer.outdated or answer.found.keys() <= pool.skipped.keys()
            self._skip(pool, answer.found)
            if outdated:
                if not answer.outdated:  # so that this cannot go on for ever
                    self._count_failure("keep leaving it unsafe to fork")
                self._drop_servers()
        pool.successor = None
        self._behind = self._behind or not succeeded
        self._end_unneeded()
        return succeeded

    def _count_failure(self, reason: str) -> None:
        self._deaths += 1
        if self._deaths == _MAX_DEATHS:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self._deaths = _MAX_DEATHS
        self._warn(f"restarts will be slower, because the fork server's imports {reason}")

    def _skip(self, pool: _Pool, found: dict[str, UnsafeImport]) -> None:
        pool.skipped = found | pool.skipped
        for unsafe in found.values():
            if unsafe.variable not in PER_RANK and (package := unsafe.module.partition(".")[0]) not in self._named:
                self._named.add(package)
                self._warn(
                    f"{unsafe.module} and what imports it are imported again at each restart, "
                    f"because it {unsafe.reason}"
                )
