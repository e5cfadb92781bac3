"""The leader's side of `--on-checkpoint`: which checkpoint is next, and on which node the command runs."""

from collections.abc import Callable

from goodput.errors import GoodputError
from goodput.harness.leader.checkpoint_manager import CheckpointManager
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.node_pool import NodePool
from goodput.harness.protocol.commands import RunOnCheckpoint
from goodput.harness.protocol.reports import ErrorKind
from goodput.ledger.events import CommandEnded
from goodput.ledger.log_names import on_checkpoint_log
from goodput.utils.aio import now
from goodput.utils.console import plural, say, warn

MOST_WAITING = 8
_NO_LIMIT = 365 * 86400.0


class CheckpointCommands:
    """Runs the command for one checkpoint after another. The ledger has the queue, so each gets it at least once."""

    def __init__(
        self, context: LeaderContext, pool: NodePool, manager: CheckpointManager, has_workers: Callable[[], bool]
    ) -> None:
        self._context = context
        self._ledger = context.ledger
        self._state = context.ledger.state.steering
        self._pool = pool
        self._manager = manager
        self._has_workers = has_workers
        self._is_ending = False

    async def run(self) -> None:
        # Between attempts, a node that looks like a spare may be about to get work.
        while await self._context.agents.changes.until(
            lambda: self._state.commands_due and (self._has_workers() or self._is_ending)
        ):
            step = self._state.commands_due[0]
            try:
                await self._run_for(step)
            except GoodputError as error:
                self._pass_over(step, str(error))

    def tick(self) -> None:
        """Or a slow command would keep checkpoints until storage is full."""
        for step in self._state.commands_due[1:-MOST_WAITING]:
            self._pass_over(step, f"it is slower than the checkpoints come, and {MOST_WAITING} later ones wait for it")

    async def finish(self, timeout: float, is_interrupted: Callable[[], bool]) -> None:
        """The job has ended, and its last checkpoint may be the one that matters most."""
        self._is_ending = True
        changes = self._context.agents.changes
        changes.notify()
        if self._state.commands_due and timeout:
            say("waiting for the command of --on-checkpoint")
            await changes.until(lambda: not self._state.commands_due or is_interrupted(), timeout)
        if left := self._state.commands_due:
            warn(f"--on-checkpoint has yet to run for {plural(len(left), 'checkpoint')}, and does at the next launch")

    async def _run_for(self, step: int) -> None:
        context = self._context
        if (folder := await self._manager.folder_of(step)) is None:
            raise GoodputError("that checkpoint has been set aside")
        # The last spare is the last to be needed. None can open a path on the leader's disk.
        spares = [] if context.holds_run else self._pool.spares()
        node = spares[-1] if spares else context.agents.own_name
        began = now()
        replies = await context.agents.request({node: RunOnCheckpoint(step, str(folder), not spares)}, _NO_LIMIT)
        if (failure := replies.failures.get(node)) and failure.kind is not ErrorKind.LOST:
            raise GoodputError(f"on {node}: {failure.message}")
        if (code := replies.values.get(node)) is None:
            say(f"--on-checkpoint was cut short on {node}, and runs again for step {step}")
            return
        log = on_checkpoint_log(step, node)
        self._ledger.record(
            CommandEnded(time=self._ledger.time(), step=step, exit_code=code, node=node, seconds=now() - began, log=log)
        )
        context.agents.changes.notify()
        if code:
            warn(f"--on-checkpoint exited with {code} for step {step}; its output: {context.run_dir.path / log}")

    def _pass_over(self, step: int, reason: str) -> None:
        self._ledger.record(CommandEnded(time=self._ledger.time(), step=step, exit_code=None))
        self._context.incidents.warn(f"--on-checkpoint is not run for step {step}: {reason}")
        self._context.agents.changes.notify()
