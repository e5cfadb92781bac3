"""End a standby before it overwrites, renames or deletes a file that was there before it.

Python's audit events show what Python code does to files, and torch's and safetensors' writers are wrapped. A new
file, and a line that is appended, harm nothing.
"""

import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from goodput.harness.protocol.worker import INDUCTOR_CACHE, TRITON_CACHE
from goodput.harness.worker.agent_client import AgentClient
from goodput.utils.log import ignoring

# For each audit event: the arguments that name what it moves or deletes, each with the one that may name its folder.
_REMOVALS = {"os.remove": ((0, 1),), "os.rename": ((0, 2), (1, 3)), "shutil.rmtree": ((0, 1),)}
# What compilers and libraries keep for all their processes, and guard themselves.
_SHARED = re.compile(
    r"^/(proc|sys)/|^/dev/shm/(torch_|sem\.|psm_|nccl-)|\.lock$"
    r"|/(__pycache__|\.cache|\.triton|\.nv|torchinductor_[^/]*)(/|$)"
)
_CACHES = (INDUCTOR_CACHE, TRITON_CACHE, "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE")


class FileGuard:
    """It acts until the standby is called, in all its threads and forks."""

    def __init__(self, client: AgentClient, refuse: Callable[[str], None]) -> None:
        self._client = client
        self._refuse = refuse
        self._own: set[Path] = {client.folder.resolve()}
        """The files and folders that it has made."""
        self._scratch = re.compile(re.escape(tempfile.gettempdir()) + r"/(tmp\w{8}[^/]*$|pymp-)")

    def watch(self) -> None:
        sys.addaudithook(self._on_audit)
        self._client.before_save(self._writing)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if (flags := arguments[2]) & os.O_ACCMODE != os.O_RDONLY:
                self._writing(arguments[0], keeps=bool(flags & (os.O_APPEND | os.O_EXCL) and not flags & os.O_TRUNC))
        elif event == "os.truncate":
            self._writing(arguments[0])
        elif event == "os.mkdir":
            self._changing(_path(arguments[0], arguments[2]), keeps=True)
        elif event in _REMOVALS:
            for name, folder in _REMOVALS[event]:
                self._changing(_path(arguments[name], arguments[folder]))

    def _writing(self, file: object, *, keeps: bool = False) -> None:
        # A temporary file is opened by the name of its folder.
        if self._is_on and (path := _path(file)) and not os.path.isdir(path):  # noqa: PTH112 - which never raises
            self._changing(Path(os.path.realpath(path)), keeps=keeps)

    def _changing(self, path: Path | None, *, keeps: bool = False) -> None:
        """`keeps` says that what is there stays as it is."""
        if path is None or not self._is_on:
            return
        if not os.path.lexists(path):
            self._own.add(path)
        elif not keeps and self._is_the_jobs(path):
            self._refuse(f"the script would change {path}, which the live job may need; check goodput.rehearsing()")

    @property
    def _is_on(self) -> bool:
        """By the page, since a fork of the standby never hears that it has been called."""
        return not self._client.page.fields.is_called

    def _is_the_jobs(self, path: Path) -> bool:
        with ignoring(OSError):
            if not (stat.S_ISREG(mode := path.stat().st_mode) or stat.S_ISDIR(mode)):  # a pipe or a device
                return False
        caches = [Path(folder).resolve() for name in _CACHES if (folder := os.environ.get(name))]
        is_shared = _SHARED.search(str(path)) or self._scratch.match(str(path)) or any(map(path.is_relative_to, caches))
        return not is_shared and self._own.isdisjoint((path, *path.parents))


def _path(file: object, folder: int | None = None) -> Path | None:
    """None for a descriptor or a stream. `folder` is the descriptor that a relative name starts from, if any."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    start = Path() if folder is None or folder < 0 else Path(f"/proc/self/fd/{folder}")
    with ignoring(OSError, ValueError):
        path = start / os.fsdecode(file)
        return path.parent.resolve() / path.name
    return None
