"""Ask a server whether it is ready, and then whether it is well and what it has generated."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from goodput.harness.agent.workers.generation_watch import GenerationWatch
from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.agent.workers.server_client import ServerClient
from goodput.harness.control.context import RunContext
from goodput.harness.process.processes import HelperGoneError
from goodput.harness.protocol.reports import Progress, Report, WorkerEventReport, WorkerFailed
from goodput.harness.protocol.steps import StepRecord
from goodput.harness.protocol.worker import Restored, RoleContext, Warned, WorkerEvent
from goodput.ledger.accounting.roles import UNMEASURED
from goodput.monitors.generation import GenerationTracker, Interval
from goodput.monitors.signatures import Finding
from goodput.store import service_registry
from goodput.store.location import locate
from goodput.store.run_dir import RunDir
from goodput.utils.aio import create_task, to_daemon_thread
from goodput.utils.log import ignoring

_UNTIL_READY = 0.2
_WHILE_WELL = 0.5
_ANNOUNCE_AGAIN = 30.0


class HttpHealthCheck:
    """Watches a replica that is a server. A good answer is its heartbeat, and only its tokens are its work."""

    def __init__(
        self,
        run: RunContext,
        role_context: RoleContext,
        worker: WorkerHandle,
        attempt: int,
        report: Callable[[Report], None],
        run_on_ready: Callable[[], Awaitable[int]],
    ) -> None:
        assert run.job.role and run.job.role.health
        self._timeout = run.job.role.health_timeout
        self._startup = run.job.settings.startup_timeout
        self._node = run.node
        self._role_context = role_context
        self._worker = worker
        self._attempt = attempt
        self._report = report
        self._run_on_ready = run_on_ready if run.job.role.on_ready else None
        self._client = ServerClient(run.job.role.health, self._timeout)
        self._generation = GenerationWatch(
            self._client, run.job.role.probe, self._timeout, self._book, lambda text: self._send(Warned(text))
        )
        self._intervals = 0
        self._is_well = True
        self._answered_at = time.monotonic()

    async def run(self) -> None:
        """Returns when the server has failed, and that has been reported."""
        if problem := await self._until_ready():
            return self._fail("not_ready", problem, self._answered_at)
        self._answered()
        tracker = await self._generation.begin()
        if self._worker.step is None:
            self._send(Restored(None, "script", tracker.alive_at))
        self._answered()
        watches = [create_task(self._watch_health()), create_task(self._watch_generation(tracker))]
        announcing = create_task(self._keep_announced())
        try:
            await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*watches, announcing):
                task.cancel()

    async def _until_ready(self) -> str:
        """Returns what went wrong, if anything."""
        while problem := (await self._client.health()).problem:
            if time.monotonic() - self._answered_at >= self._startup:
                return f"was not ready in {self._startup:g} s ({problem})"
            await asyncio.sleep(_UNTIL_READY)
        return await self._prepare()

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 4, _WHILE_WELL))
            problem = (await self._client.health()).problem
            self._is_well = not problem
            if not problem:
                self._answered()
            elif time.monotonic() - self._answered_at >= self._timeout:
                what = f"failed its health check for {self._timeout:g} s ({problem})"
                return self._fail("unhealthy", what, self._answered_at)

    async def _watch_generation(self, tracker: GenerationTracker) -> None:
        frozen = await self._generation.until_frozen(tracker)
        self._fail("not_generating", frozen.what, frozen.since)

    async def _prepare(self) -> str:
        """Run the role's `on_ready`. Returns what went wrong, if anything."""
        if self._run_on_ready is None:
            return ""
        try:
            async with asyncio.timeout(self._startup):
                code = await self._run_on_ready()
        except TimeoutError:
            return f"was not ready: its on_ready did not end in {self._startup:g} s"
        except (OSError, HelperGoneError) as error:
            return f"was not ready: its on_ready could not be started ({error})"
        return f"was not ready: its on_ready exited with {code}" if code else ""

    def _fail(self, cause: str, what: str, since: float) -> None:
        finding = Finding(cause, "root", "retry", "hang", what)
        self._report(WorkerFailed(self._attempt, self._worker.rank, since, None, finding, what, cause))

    def _send(self, event: WorkerEvent) -> None:
        self._report(WorkerEventReport(self._attempt, self._worker.rank, event))

    def _answered(self) -> None:
        self._answered_at = time.monotonic()
        if self._worker.step is None:  # else it has attached, and speaks for itself
            self._worker.page.fields.moved_at = self._answered_at

    def _book(self, interval: Interval) -> None:
        """Each interval is one step, and the part of it in which the server did not work is its wait for input."""
        if self._worker.step is not None or not (self._is_well or interval.busy or interval.tokens):
            return
        self._intervals += 1
        row = StepRecord(self._intervals, 1, time.monotonic(), interval.seconds, tokens=interval.tokens)
        if interval.busy is None:
            row.phases = {UNMEASURED: interval.seconds}
        else:
            row.data = interval.seconds - interval.busy
        self._report(Progress(self._attempt, [row]))

    async def _keep_announced(self) -> None:
        """The job's leader removes the address when it loses this node, which may come back with the server alive."""
        role_context = self._role_context
        run_dir = RunDir(locate(role_context.job_dir))
        address = service_registry.Address(
            role_context.replica or 0, 0, self._node, role_context.host, self._client.port
        )
        with ignoring(OSError):
            await to_daemon_thread(lambda: service_registry.register(run_dir, role_context.role, address))
        while True:
            await asyncio.sleep(_ANNOUNCE_AGAIN)
            with ignoring(OSError):
                await to_daemon_thread(lambda: service_registry.register_if_absent(run_dir, role_context.role, address))
