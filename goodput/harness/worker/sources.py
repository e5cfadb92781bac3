"""Which of the user's own source files this worker runs, and whether they have been edited since."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import xxhash

from goodput.harness.worker.pinned_code import PinnedCode
from goodput.utils.imports import namespace_of
from goodput.utils.log import ignoring

_NOT_THE_USERS = ("goodput", "torch")  # torch generates modules, in folders that differ between nodes


class _Source(NamedTuple):
    path: str
    stamp: tuple[int, int, int] | None
    """None if it is pinned, so that the disk does not matter."""
    digest: str


class Sources:
    """Each file is read just after its import, so that an edit cannot come between the two."""

    def __init__(self) -> None:
        self._read: dict[str, _Source] = {}
        self._importing: list[str] = []
        self._installed: list[str] = []
        self._pinned: PinnedCode | None = None

    def pin(self, file: str) -> None:
        """From now on, this process imports the copies in this file."""
        self._pinned = PinnedCode(file)
        self._pinned.install()

    def read(self, path: str) -> bytes:
        content = self._pinned.read(path) if self._pinned else None
        return Path(path).read_bytes() if content is None else content

    def importing(self, module: str) -> None:
        self._read_imported()
        if module.partition(".")[0] not in _NOT_THE_USERS:
            self._importing.append(module)

    def add(self, module: str, path: str) -> None:
        if self._pinned and (pinned := self._pinned.find(path)):
            self._read.setdefault(module, _Source(path, None, pinned.digest))
            return
        with ignoring(OSError):
            self._read.setdefault(module, _Source(path, _stamp(path), _digest(path)))

    def digests(self) -> dict[str, str]:
        """By module, since each node may have the files in another place."""
        self._read_imported()
        return {module: source.digest for module, source in self._read.items()}

    def patched_imports(self) -> dict[str, str]:
        """Installed modules that got a function of the user's by `from ... import`. Preloaded, they would not have."""
        self._read_imported()
        paths = {source.path for source in self._read.values()}
        found = {}
        for module in self._installed:
            for name, value in list(namespace_of(sys.modules.get(module)).items()):
                if type(value) is FunctionType and value.__code__.co_filename in paths:
                    holders = (each for each, it in list(sys.modules.items()) if namespace_of(it).get(name) is value)
                    first = next((each for each in holders if each not in self._read), module)
                    if first.partition(".")[0] != module.partition(".")[0]:
                        found[module] = f"{first}.{name}"
        return found

    def edited(self) -> str | None:
        """Why a new process would not run what this one does, if so."""
        self._read_imported()
        for path, stamp, digest in self._read.values():
            with ignoring(OSError):  # a file that cannot be read now is not known to differ
                if stamp and _stamp(path) != stamp and _digest(path) != digest:
                    return f"{path} has been edited"
        return None

    def _read_imported(self) -> None:
        names = self._importing
        self._importing = []
        for module in names:
            path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
            if isinstance(path, str) and _is_installed(path):
                self._installed.append(module)
            elif isinstance(path, str) and path.endswith(".py"):
                self.add(module, path)


def _is_installed(path: str) -> bool:
    if "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_standard_library()):
        return True
    return any(path.startswith(f"{folder}/") and _has_distributions(folder) for folder in map(str, sys.path[1:]))


@functools.cache
def _has_distributions(folder: str) -> bool:
    """As `pip install --target` leaves it."""
    return any(Path(folder).glob("*.dist-info"))


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def _stamp(path: str) -> tuple[int, int, int]:
    status = Path(path).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _digest(path: str) -> str:
    return xxhash.xxh3_64_hexdigest(Path(path).read_bytes())
