"""This node's copies of the user's code, for its workers."""

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from goodput.config.program import Program
from goodput.config.source_tree import source_tree
from goodput.harness.control.context import RunContext
from goodput.harness.control.retries import STALL_TIMEOUT, retry
from goodput.harness.protocol.commands import Code
from goodput.store.code import SourceCopy, load_copy
from goodput.utils.aio import to_daemon_thread
from goodput.utils.files import atomic_write

_VERSIONS_KEPT = 3  # the job's, the one on trial, and one that a worker on its way out may still have


class NodeCode:
    """Gets each version once, and keeps it in a file from which workers import."""

    def __init__(
        self, run: RunContext, environment: Mapping[str, str], folder: Path, warn: Callable[[str], None]
    ) -> None:
        self._run = run
        self._environment = environment
        self._folder = folder
        self._warn = warn
        self._versions: dict[str, bytes] = {}
        """Most recently used last."""
        self._turn = asyncio.Lock()

    def file(self, code: Code | None) -> str | None:
        """For a version that has been prepared."""
        return str(self._folder / f"code-{code.version}") if code else None

    async def prepare(self, code: Code | None) -> None:
        """Raises OSError if it is neither on this node's disk, nor to be read from the run."""
        if code is None:
            return
        async with self._turn:
            content = self._versions.pop(code.version, None)
            if content is None:
                content = await self._fetch(code.version)
            self._versions[code.version] = content
            if not (file := self._folder / f"code-{code.version}").exists():  # in memory, so this does not block
                self._folder.mkdir(parents=True, exist_ok=True)
                atomic_write(file, content, mode=0o600)
            for old in list(self._versions)[:-_VERSIONS_KEPT]:
                del self._versions[old]
                (self._folder / f"code-{old}").unlink(missing_ok=True)

    async def _fetch(self, version: str) -> bytes:
        run = self._run
        program = run.job.program
        assert program is not None
        tree = await to_daemon_thread(lambda: source_tree(program, self._environment), STALL_TIMEOUT)
        copy: SourceCopy | None = None
        error: OSError | None = None
        try:
            if not run.run_dir.is_on_leaders_disk:  # which serves no code
                copy = await retry(
                    lambda: to_daemon_thread(lambda: load_copy(run.run_dir, run.job_key.value, version), STALL_TIMEOUT)
                )
        except OSError as failure:
            error = failure
        if copy is None:
            copy = await to_daemon_thread(tree.read, STALL_TIMEOUT)
            if copy.version != version and error:
                raise error
            if copy.version != version and not run.run_dir.is_on_leaders_disk:
                self._warn(f"the run has no copy of the code {version}, so {run.node} runs what is on its own disk")
        return msgspec.msgpack.encode(copy.placed_at(tree.home))


def program_with(program: Program | None, code: Code | None) -> Program | None:
    """With the arguments that an update has given it."""
    if program is None or code is None or code.arguments is None:
        return program
    return msgspec.structs.replace(program, args=code.arguments)


def command_with(command: list[str], program: Program | None, code: Code | None) -> list[str]:
    """As `program_with`, for the command line that `ps` shows."""
    if program is None or code is None or code.arguments is None:
        return command
    return [*command[: len(command) - len(program.args)], *map(os.fsdecode, code.arguments)]
