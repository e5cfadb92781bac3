"""Where something is stored: a path on a file system, or a URL."""

import contextlib
import errno
import io
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from goodput.errors import UsageError
from goodput.store import leader_disk, pacing
from goodput.store.base import Store
from goodput.store.filesystem import FileStore
from goodput.utils.files import replacing
from goodput.utils.threads import map_in_threads
from goodput.utils.values import is_url

BUCKET_SCHEMES = ("s3", "gs", "az")
RANGE = 8 << 20
"""The bytes that one request reads."""


class _Status(NamedTuple):
    st_size: int


@dataclass(frozen=True, order=True)
class RemotePath:
    """A file or a folder that is not mounted, with the methods of `Path` that reading needs. Most of them block."""

    root: str
    """The URL of `store`."""
    key: str
    store: Store = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.root}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.root, f"{self.key}/{name}".strip("/"), self.store)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.root, self.key.rpartition("/")[0], self.store)

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.key) and self.stat().st_size >= 0
        return False

    def is_dir(self) -> bool:
        return bool(self.store.list(self.key))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self.store.list(self.key))

    def stat(self) -> _Status:
        return _Status(self.store.size(self.key))

    def read_bytes(self) -> bytes:
        return self.store.read(self.key)

    def write_bytes(self, data: bytes) -> None:
        self.store.write(self.key, data)

    def unlink(self) -> None:
        self.store.delete(self.key)

    def open(self, _mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(_Download(self), 64 << 10)

    def remove_all(self, but: str = "") -> None:
        """Delete what is in this folder."""
        for _ in map_in_threads(lambda key: (self / key).unlink(), set(self.store.keys(self.key)) - {but}):
            pass


Location = Path | RemotePath


class _Download(io.RawIOBase):
    """A remote file, read from its start with several requests under way."""

    def __init__(self, path: RemotePath) -> None:
        starts = range(0, path.stat().st_size, RANGE)
        self._ranges = map_in_threads(lambda start: path.store.read_range(path.key, start, RANGE), starts, 4)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or next(self._ranges, self._rest)
        count = min(len(rest), len(buffer))
        buffer[:count] = rest[:count]
        self._rest = rest[count:]
        return count


def locate(text: str) -> Location:
    """Raises ValueError for a URL that goodput cannot use."""
    if not is_url(text):
        return Path(text)
    url = re.fullmatch(r"(\w+)://([\w.:\[\]-]+)(/.*)?", text, re.DOTALL)
    if not url or (scheme := url[1].lower()) not in (*BUCKET_SCHEMES, leader_disk.SCHEME):
        raise ValueError("expected a path, or s3://BUCKET/FOLDER, gs://BUCKET/FOLDER or az://CONTAINER/FOLDER")
    root = f"{scheme}://{url[2]}"
    parts = [part for part in (url[3] or "").split("/") if part]
    if scheme == leader_disk.SCHEME:
        return RemotePath(root, "/".join(parts), leader_disk.LeaderDisk(root))
    if ":" in url[2]:  # as in KEY:SECRET@BUCKET, where the secret has a slash
        raise ValueError("expected a bucket's name without a key or a port; those come from variables")
    if any(part in (".", "..") or not part.isprintable() for part in parts):
        raise ValueError("expected a URL without `.`, `..` or control characters")
    try:
        from goodput.store.bucket import Bucket
    except ImportError:
        raise ValueError("a bucket needs an extra: pip install 'goodput[object-store]'") from None
    return RemotePath(root, "/".join(parts), Bucket(root))


def store_at(folder: Location) -> Store:
    return FileStore(folder) if isinstance(folder, Path) else folder.store.under(folder.key)


def is_in_bucket(path: Location) -> bool:
    return isinstance(path, RemotePath) and path.root.partition(":")[0] in BUCKET_SCHEMES


def write_interval(path: Location) -> float:
    """The least time between two writes of one key there. A write that comes sooner waits."""
    return pacing.INTERVAL if is_in_bucket(path) else 0.0


def absolute_location(text: str) -> Location:
    return locate(os.path.expanduser(text)).absolute()  # noqa: PTH111 - Path.expanduser raises for `~nobody`


def file_size(path: Location) -> int | None:
    """None if there is no such file. From Python 3.14, `Path.is_file` takes an error of storage for that too."""
    try:
        status = path.stat()
    except OSError as error:
        if isinstance(error, FileNotFoundError) or (
            isinstance(path, Path) and error.errno in (errno.ENOTDIR, errno.ELOOP)
        ):
            return None
        raise
    return status.st_size if isinstance(status, _Status) or stat.S_ISREG(status.st_mode) else None


def subfolders(folder: Location) -> list[Location]:
    """By name. Where telling a folder from a file costs a request, files are among them."""
    children = [folder / name for name in sorted(each.name for each in folder.iterdir())]
    # Path.is_dir raises for a link that we may not follow.
    return [child for child in children if isinstance(child, RemotePath) or os.path.isdir(child)]  # noqa: PTH112


def remove_folder(folder: Location) -> None:
    if isinstance(folder, RemotePath):
        folder.remove_all()
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """A file or a folder itself, or else a temporary copy of it, for code that needs real files."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="goodput-") as scratch:
        copy = Path(scratch, path.name)
        try:
            for key in path.store.keys(path.key) or [""]:
                if ".." not in key.split("/"):
                    download(path / key, copy / key)
        except OSError as error:
            raise UsageError(f"cannot read {path} ({error.strerror})") from error
        yield copy


def download(source: RemotePath, target: Path) -> None:
    """The file appears whole, and only its owner can read or write it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target, 0o600) as draft, source.open("rb") as reading, draft.open("wb") as writing:
        shutil.copyfileobj(reading, writing, RANGE)
