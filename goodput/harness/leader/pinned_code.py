"""The leader's side of pinned code: take a copy at the launch, and say when the disk has moved on."""

import asyncio
import os
from collections.abc import Sequence

import msgspec

from goodput.config.source_tree import git_commit, source_tree
from goodput.errors import GoodputError
from goodput.harness.leader.context import LeaderContext
from goodput.harness.leader.monitors.resumes import EarlierSteps
from goodput.harness.protocol.commands import Code, FetchCode
from goodput.ledger.events import CodeVersion, Pinned
from goodput.scheduler import jobs
from goodput.store.code import (
    MOST_BYTES,
    EditWatch,
    SourceCopy,
    describe_changes,
    load_copy,
    name_some,
    store_copy,
)
from goodput.store.job_identity import timeless
from goodput.utils.aio import to_daemon_thread
from goodput.utils.console import say, valid_text, warn
from goodput.utils.log import ignoring
from goodput.utils.redaction import redact
from goodput.utils.values import format_size

_TIMEOUT = 60.0
_LOOK_EVERY = 5.0


class CodeVersions:
    """Makes versions from the disk, keeps them in the run, and hands them to the nodes."""

    def __init__(self, context: LeaderContext, earlier: EarlierSteps) -> None:
        self._context = context
        self._state = context.ledger.state.steering
        self._earlier = earlier
        self._copies: dict[str, SourceCopy] = {}
        self._home: str | None = None
        self._has_told: set[str] = set()
        """The versions of which it has been said that the disk differs."""

    @property
    def is_pinning(self) -> bool:
        job = self._context.job
        return job.settings.code == "pinned" and job.program is not None

    @property
    def current(self) -> Code | None:
        """What the job runs, but for a trial."""
        return self.for_nodes(self._state.code) if self._state.code and self._state.is_pinned else None

    def for_nodes(self, code: CodeVersion) -> Code:
        if code.sealed_arguments is None:
            return Code(code.version, code.commit)
        context = self._context
        try:
            stored = context.run_dir.unseal(context.job_key, code.sealed_arguments)
        except ValueError:
            raise GoodputError("the arguments of the last update cannot be read; launch the job by hand") from None
        return Code(code.version, code.commit, self.with_secrets(msgspec.msgpack.decode(stored, type=list[bytes])))

    def with_secrets(self, arguments: Sequence[bytes]) -> list[bytes]:
        """Where a digest stands for one of the launch's own arguments, that argument."""
        program = self._context.job.program
        own = list(map(os.fsdecode, program.args)) if program else []
        originals = dict(zip(redact(own), own, strict=True))
        return [os.fsencode(originals.get(word, word)) for word in map(os.fsdecode, arguments)]

    async def pin_launch(self) -> None:
        """Does nothing for a leader that takes over a launch which has its code."""
        before = self._state.code
        if self._state.is_pinned or not (self.is_pinning or before):
            return
        code = None
        if self.is_pinning and before and self._is_requeue():
            code = before
        elif self.is_pinning:
            code = await self._pin_disk(before)
        ledger = self._context.ledger
        ledger.record(Pinned(time=ledger.time(), code=code, job=jobs.job_name(os.environ)))
        self.send_to(list(self._context.agents.handles))

    def send_to(self, nodes: Sequence[str]) -> None:
        """Ahead of time, so that a spare needs no storage when it is called."""
        if code := self.current:
            self._context.agents.send(nodes, FetchCode(code))

    async def take_from_disk(self, arguments: list[bytes] | None) -> CodeVersion:
        """For an update, which keeps the present arguments unless it has its own. Raises OSError."""
        context = self._context
        code = await self._read_disk()
        await self._store(code)
        present = self._state.code
        if arguments is not None:
            shown = redact([valid_text(os.fsdecode(word)) for word in arguments])
            sealed = context.run_dir.seal(context.job_key, msgspec.msgpack.encode(arguments))
            return CodeVersion(code.version, code.commit, shown, sealed)
        return msgspec.structs.replace(present or code, version=code.version, commit=code.commit)

    async def changes(self, old: CodeVersion, new: CodeVersion) -> str:
        """Empty if the files are the same."""
        if old.version == new.version:
            return ""
        before = await self._copy_of(old.version)
        return describe_changes(before, self._copies[new.version]) if before else f"it was {old.version}"

    async def not_pinned(self) -> list[str]:
        """The user's modules that the workers have imported from the disk."""
        copy = await self._copy_of(self._state.code.version) if self._state.code else None
        pinned = {file.digest for file in copy.files.values()} if copy else set()
        return [module for module, digest in self._earlier.sources.items() if copy and digest not in pinned]

    def disk_differs(self) -> None:
        """The user knows, from an update that was turned back."""
        if self._state.code:
            self._has_told.add(self._state.code.version)

    async def watch_disk(self) -> None:
        watch = EditWatch()
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            code = self._state.code
            if code and code.version not in self._has_told and not self._state.update:
                with ignoring(OSError):
                    await self._look(watch, code.version)

    async def _look(self, watch: EditWatch, version: str) -> None:
        context = self._context
        if (copy := await self._copy_of(version)) is None:
            return
        if not copy.is_whole and (modules := await self.not_pinned()):
            context.incidents.warn(
                f"{name_some(modules)} could not be pinned, and a restart imports what is on the disk: the script's "
                f"project has too many files, or over {format_size(MOST_BYTES)} of source"
            )
        imported = set(self._earlier.sources.values())
        files = {
            path: file for path, file in copy.placed_at(await self._find_home()).items() if file.digest in imported
        }
        edited = await to_daemon_thread(lambda: watch.edited(files), _TIMEOUT)
        if edited and self._state.code and self._state.code.version == version and not self._state.update:
            self._has_told.add(version)
            job = context.job
            remedy = f"to move to the new code: goodput update {context.incidents.run_argument}"
            if job.role or job.settings.ray:
                remedy = "a launch by hand takes the new code"
            say(f"{name_some(edited)} changed on the disk; the job and its restarts keep their pinned code; {remedy}")

    def _is_requeue(self) -> bool:
        lineage = self._context.ledger.state.lineage
        commands = [
            list(map(timeless, each.arguments or [])) for each in (lineage.previous_launch, lineage.launch) if each
        ]
        is_same = len(commands) == 2 and commands[0] == commands[1] and not lineage.begins_anew
        return is_same and jobs.is_requeue_of(self._state.pinned_in, os.environ)

    async def _pin_disk(self, before: CodeVersion | None) -> CodeVersion | None:
        try:
            code = await self._read_disk()
        except OSError as error:
            warn(f"the code is not pinned ({error.strerror}), so each restart runs what is then on the disk")
            return None
        try:
            await self._store(code)
        except OSError as error:  # each node then takes its own copy, at once
            warn(f"cannot keep a copy of the code in the run directory ({error.strerror}); training goes on")
        if before and not self._context.ledger.state.lineage.begins_anew:
            if changes := await self.changes(before, code):
                say(f"the code has changed since the run last ran: {changes}")
            if before.arguments is not None:
                say("the script gets this command's arguments, and no longer those of `goodput update`")
        return code

    async def _read_disk(self) -> CodeVersion:
        job = self._context.job

        def read() -> tuple[SourceCopy, str | None]:
            assert job.program is not None
            tree = source_tree(job.program, os.environ | job.environment)
            return tree.read(), git_commit(tree)

        copy, commit = await to_daemon_thread(read, _TIMEOUT)
        present = self._state.code and self._state.code.version
        self._copies = {version: each for version, each in self._copies.items() if version == present}
        self._copies[version := copy.version] = copy
        return CodeVersion(version, commit)

    async def _find_home(self) -> str:
        if self._home is None:
            program = self._context.job.program
            assert program is not None
            self._home = (await to_daemon_thread(lambda: source_tree(program, {}), _TIMEOUT)).home
        return self._home

    async def _store(self, code: CodeVersion) -> None:
        context = self._context
        copy = self._copies[code.version]
        if not context.run_dir.is_on_leaders_disk:  # as a replica's is, which takes no code from other nodes
            await to_daemon_thread(lambda: store_copy(context.run_dir, context.job_key, copy), _TIMEOUT)

    async def _copy_of(self, version: str) -> SourceCopy | None:
        context = self._context
        if version not in self._copies:
            with ignoring(OSError):
                if copy := await to_daemon_thread(
                    lambda: load_copy(context.run_dir, context.job_key, version), _TIMEOUT
                ):
                    self._copies[version] = copy
        return self._copies.get(version)
