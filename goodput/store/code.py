"""Copies of the user's Python source: read from this machine's disk, and kept under `code/` in the run directory."""

import hashlib
import itertools
import os
import time
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from goodput.store.run_dir import RunDir
from goodput.utils.log import ignoring

MOST_BYTES = 64 << 20
_MOST_SECONDS = 10.0
_MOST_NAMES = 100_000
_MOST_NAMES_IN_A_FOLDER = 5_000
_OWN_PACKAGE = str(Path(__file__).resolve().parent.parent)
# One of these names marks a folder as an environment, a run directory or a cache.
_NOT_SOURCE = {"pyvenv.cfg", "conda-meta", "epochs", "CACHEDIR.TAG"}
_PASSED_OVER = {"__pycache__", "site-packages", "dist-packages", "node_modules"}
_NAMES_SHOWN = 3


class SourceFile(NamedTuple):
    """One file of a copy."""

    digest: str
    compressed: bytes

    @classmethod
    def of(cls, content: bytes) -> "SourceFile":
        return cls(xxhash.xxh3_64_hexdigest(content), zlib.compress(content, 1))

    @property
    def content(self) -> bytes:
        return zlib.decompress(self.compressed)


class SourceCopy(msgspec.Struct, frozen=True):
    """The user's source files at one moment."""

    files: dict[str, SourceFile]
    """A path is relative to the script's folder if it is in the same project, which each node may have elsewhere."""
    is_whole: bool = True
    """False if a limit has left files out."""

    @property
    def version(self) -> str:
        digests = sorted((path, file.digest) for path, file in self.files.items())
        return hashlib.sha256(msgspec.json.encode(digests)).hexdigest()[:12]

    def placed_at(self, home: str) -> dict[str, SourceFile]:
        """By absolute path, on a node that has the script in this folder."""
        return {os.path.normpath(Path(home, path)): file for path, file in self.files.items()}


class SourceTree(NamedTuple):
    """Where a program's own source is on this machine."""

    home: str
    """The script's folder, or for a module the working directory."""
    script: str | None
    project: str
    """The git checkout that has `home`, or else `home` itself."""
    libraries: Sequence[str] = ()
    """Other folders that it can import from, and that hold no installed packages."""

    def read(self) -> SourceCopy:
        """Blocks. What cannot be read is left out, and so is imported from the disk."""
        files: dict[str, SourceFile] = {}
        room = MOST_BYTES
        walk = _Walk()
        found = (path for root in (self.home, self.project, *self.libraries) for path in walk.sources_in(root))
        for path in itertools.chain(filter(None, [self.script]), found):
            is_in_project = path.startswith(f"{self.project}/")
            name = os.path.relpath(path, self.home) if is_in_project else path
            with ignoring(OSError):
                if name in files or not name.isprintable():
                    continue
                if (size := Path(path).stat().st_size) > room:
                    walk.is_whole = False
                    continue
                files[name] = SourceFile.of(Path(path).read_bytes())
                room -= size
        return SourceCopy(files, walk.is_whole)


class _Walk:
    """Finds `.py` files, within a time and a number of names: a script may lie beside a data set."""

    def __init__(self) -> None:
        self.is_whole = True
        self._names_left = _MOST_NAMES
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._seen = {_OWN_PACKAGE}

    def sources_in(self, root: str) -> Iterator[str]:
        beside_source = deque([root])
        others: deque[str] = deque()
        while queue := beside_source or others:
            if self._names_left <= 0 or time.monotonic() > self._deadline:
                self.is_whole = False
                return
            folder = queue.popleft()
            with ignoring(OSError):
                sources, folders = self._list(folder, is_root=folder == root)
                (beside_source if sources else others).extend(folders)
                yield from sources

    def _list(self, folder: str, *, is_root: bool) -> tuple[list[str], list[str]]:
        if (real := os.path.realpath(folder)) in self._seen:
            return [], []
        self._seen.add(real)
        limit = _MOST_NAMES if is_root else _MOST_NAMES_IN_A_FOLDER
        with os.scandir(folder) as listing:
            entries = sorted(itertools.islice(listing, limit), key=lambda entry: entry.name)
        self._names_left -= len(entries)
        names = {entry.name for entry in entries}
        is_installed = any(name.endswith(".dist-info") for name in names)
        if not is_root and "__init__.py" not in names and (is_installed or names & _NOT_SOURCE):
            return [], []
        wanted = [entry for entry in entries if entry.name[0] != "." and entry.name not in _PASSED_OVER]
        sources = [entry.path for entry in wanted if entry.name.endswith(".py") and entry.is_file()]
        if len(entries) == limit:
            self.is_whole &= not sources
            return sources, []
        return sources, [entry.path for entry in wanted if entry.is_dir()]


def describe_changes(old: SourceCopy, new: SourceCopy) -> str:
    """Empty if there are none."""
    before = {path: file.digest for path, file in old.files.items()}
    after = {path: file.digest for path, file in new.files.items()}
    kinds = {
        "edited": [path for path in after if before.get(path, after[path]) != after[path]],
        "added": after.keys() - before.keys(),
        "removed": before.keys() - after.keys(),
    }
    return "; ".join(f"{name_some(paths)} {kind}" for kind, paths in kinds.items() if paths)


def name_some(names: Collection[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


class EditWatch:
    """Compares a copy with the disk again and again, and reads only the files that have been touched."""

    def __init__(self) -> None:
        self._unedited: set[tuple[str, str, int, int]] = set()

    def edited(self, files: Mapping[str, SourceFile]) -> list[str]:
        """`files` are by absolute path. Blocks."""
        return [path for path, file in files.items() if self._is_edited(path, file)]

    def _is_edited(self, path: str, file: SourceFile) -> bool:
        try:
            status = Path(path).stat()
            if (stamp := (path, file.digest, status.st_size, status.st_ctime_ns)) in self._unedited:
                return False
            if xxhash.xxh3_64_hexdigest(Path(path).read_bytes()) != file.digest:
                return True
        except OSError as error:  # one that cannot be read now is not known to differ
            return isinstance(error, FileNotFoundError)
        self._unedited.add(stamp)
        return False


def store_copy(run_dir: RunDir, job_key: bytes, copy: SourceCopy) -> None:
    run_dir.store.make_folder("code")
    run_dir.store.create(f"code/{copy.version}", run_dir.seal(job_key, msgspec.msgpack.encode(copy)), private=True)


def load_copy(run_dir: RunDir, job_key: bytes, version: str) -> SourceCopy | None:
    """None if the run has no such copy that its owner has made. Raises OSError if storage fails."""
    if version in run_dir.store.list("code"):
        sealed = run_dir.store.read(f"code/{version}")
        with ignoring(ValueError, msgspec.DecodeError):
            return msgspec.msgpack.decode(run_dir.unseal(job_key, sealed), type=SourceCopy)
    return None
