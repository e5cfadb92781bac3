"""The places that one rank's stored files are read from, behind one interface, and a node's cache of them."""

import functools
import math
import mmap
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from goodput.checkpoint.format.codec import TORCH_DTYPES
from goodput.checkpoint.format.manifest import DTYPES, Chunk, StoredFile, Table, read_limited, shard_file
from goodput.checkpoint.format.tensorfile import describe
from goodput.checkpoint.snapshot.peer import Peer
from goodput.errors import CorruptCheckpointError
from goodput.utils.files import locked
from goodput.utils.log import ignoring
from goodput.utils.mounts import is_on_network
from goodput.utils.threads import run_in_daemon_thread

_QUICK_TO_UNMAP = 64 << 20
_FAULT_AROUND = 64 << 10  # what Linux maps at one fault
_TOUCH_SPAN = 1 << 30  # so few bytes of it are read that torch wakes no thread pool


class MappedFile:
    """A safetensors file as tensors, with no copy."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self.mapping = mapping
        self._bases: dict[str, Tensor] = {}

    def view(self, chunk: Chunk) -> Tensor:
        itemsize = DTYPES[chunk.dtype][1]
        if (base := self._bases.get(chunk.dtype)) is None:
            count = len(self.mapping) // itemsize
            base = torch.frombuffer(self.mapping, dtype=TORCH_DTYPES[chunk.dtype], count=count)
            self._bases[chunk.dtype] = base
        return base.as_strided(chunk.sizes, _strides(chunk.sizes), chunk.start // itemsize)

    def page_in(self, start: int, end: int) -> None:
        """Through torch, which lets other threads run meanwhile."""
        data = torch.frombuffer(self.mapping, dtype=torch.uint8)[start:end]
        for span in data.split(_TOUCH_SPAN):
            span[::_FAULT_AROUND].max()


@functools.lru_cache(maxsize=4096)
def _strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in sizes[dim + 1 :]) for dim in range(len(sizes)))


class Folder(Protocol):
    """The files of one rank, on this node or another."""

    def describe(self, name: str) -> StoredFile: ...

    def read(self, name: str) -> bytes: ...

    def view(self, name: str, chunk: Chunk) -> Tensor: ...


class LocalFolder:
    """Files that this node can open. They are mapped into memory, unless they are on a network file system."""

    def __init__(self, path: Path, table: Callable[[], Table] | None = None) -> None:
        """A checkpoint has a `table`. A snapshot's files describe themselves."""
        self._mapped: dict[str, MappedFile] = {}
        self._path = path
        self._table = functools.cache(table) if table else None
        self._is_on_network = is_on_network(path)

    def describe(self, name: str) -> StoredFile:
        return self._table()[name] if self._table else describe(self._path / name, checksums=False)

    def read(self, name: str) -> bytes:
        return read_limited(self._path / name)

    def view(self, name: str, chunk: Chunk) -> Tensor:
        if mapped := self.mapped(name):
            return mapped.view(chunk)
        with (self._path / name).open("rb") as file:
            file.seek(chunk.start)
            if file.readinto(data := bytearray(chunk.nbytes)) != len(data):
                raise CorruptCheckpointError(f"{name} is cut short")
            return _tensor_of(data, chunk)

    def mapped(self, name: str) -> MappedFile | None:
        """None on a network file system, where a failed read of a mapping would be a SIGBUS."""
        if name not in self._mapped and not self._is_on_network:
            with (self._path / name).open("rb") as file:
                self._mapped[name] = MappedFile(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return self._mapped.get(name)

    def __del__(self) -> None:
        # Unmapping takes a quarter as long as copying, and nothing needs to wait for it.
        mappings = [mapped.mapping for mapped in self._mapped.values()]
        self._mapped.clear()
        if sum(map(len, mappings)) > _QUICK_TO_UNMAP and not sys.is_finalizing():
            run_in_daemon_thread(mappings.clear)


class PeerFolder:
    """A snapshot in another node's memory. Only the chunks that are asked for cross the network."""

    def __init__(self, peer: Callable[[], Peer], folder: str) -> None:
        self._peer = peer
        self._folder = folder

    def describe(self, name: str) -> StoredFile:
        return self._peer().describe(self._folder, name)

    def read(self, name: str) -> bytes:
        return bytes(self._peer().read(self._folder, name))

    def view(self, name: str, chunk: Chunk) -> Tensor:
        return _tensor_of(self._peer().read(self._folder, name, chunk.start, chunk.nbytes), chunk)


def _tensor_of(data: bytearray, chunk: Chunk) -> Tensor:
    dtype = TORCH_DTYPES[chunk.dtype]
    return torch.frombuffer(data, dtype=dtype).view(chunk.sizes) if data else torch.empty(chunk.sizes, dtype=dtype)


class CachedFolder:
    """A snapshot in another node's memory, whose shard the first rank to need it copies to a folder on this node."""

    def __init__(self, peer: Callable[[], Peer], folder: str, rank: int, cache: Path, largest: int) -> None:
        """A shard of over `largest` bytes is not cached."""
        self._peer = peer
        self._folder = folder
        self._shard = shard_file(rank)
        self._cache = cache / str(rank)
        self._largest = largest
        self._remote = PeerFolder(peer, folder)

    def describe(self, name: str) -> StoredFile:
        return self._holder(name).describe(name)

    def read(self, name: str) -> bytes:
        return self._remote.read(name)

    def view(self, name: str, chunk: Chunk) -> Tensor:
        return self._holder(name).view(name, chunk)

    def _holder(self, name: str) -> Folder:
        return self._fetched if name == self._shard else self._remote

    @functools.cached_property
    def _fetched(self) -> Folder:
        draft = self._cache / "draft"
        target = self._cache / self._shard
        with ignoring(OSError):  # no room; an error of the peer's comes again at the next read
            self._cache.mkdir(parents=True, exist_ok=True)
            with locked(self._cache):
                if not target.exists():
                    if (size := self._peer().size(self._folder, self._shard)) > self._largest:
                        return self._remote
                    self._peer().copy_file(self._folder, self._shard, size, draft)
                    draft.rename(target)
            return LocalFolder(self._cache)
        return self._remote
