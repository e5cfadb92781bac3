"""Read a snapshot or a checkpoint, here or by ranges, and no more of its metadata than the reading rank needs."""

import concurrent.futures
import functools
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec
import torch
import xxhash
from torch import Tensor

from goodput import torch_private
from goodput.checkpoint.format import manifest
from goodput.checkpoint.format.codec import TORCH_DTYPES
from goodput.checkpoint.format.contents import Contents, index_snapshot
from goodput.checkpoint.format.index import Index
from goodput.checkpoint.format.manifest import COPY, PARTNERS, Chunk, StoredFile, Table, read_limited
from goodput.checkpoint.load.folders import Folder, LocalFolder
from goodput.checkpoint.snapshot.records import RankValues
from goodput.errors import CorruptCheckpointError
from goodput.store.location import RANGE, Location, RemotePath
from goodput.utils.gc import gc_disabled
from goodput.utils.threads import map_in_threads, run_in_daemon_thread

Located = list[tuple[str, Chunk]]
"""Chunks of one tensor, each with the name of its file."""
Wanted = Sequence[tuple[str, Chunk, Tensor]]
"""Whole chunks, each with the name of its file and a tensor of its shape and dtype to put it in."""

_BATCH = 64 << 20  # bounds the memory taken by chunks that come from a peer or a DCP folder
_OPEN_FOLDERS = 64  # each mapped file takes a descriptor

_RANGES_AT_ONCE = 12


class CheckpointReader(Protocol):
    """The interface for reading a snapshot, a checkpoint or a DCP folder."""

    step: int
    world_size: int

    @property
    def index(self) -> Index:
        """Of all ranks. A rank that holds what it held before never needs it."""

    def held_by(self, rank: int) -> dict[str, Located] | None:
        """The chunks that make up what this rank held of the global tensors. None if that was not recorded."""

    def shard(self, rank: int) -> Mapping[str, Chunk]: ...

    def own(self, rank: int) -> Mapping[str, Chunk]: ...

    def values(self, rank: int) -> Mapping[str, Any]: ...

    def locate(self, key: str, rank: int, chunk: Chunk) -> tuple[str, Chunk]:
        """Find a chunk of the index in its file."""

    def view(self, name: str, chunk: Chunk) -> Tensor:
        """The chunk's elements, valid only while the reader is held. Copy them; never keep them."""

    def fill(self, wanted: Wanted) -> None:
        """Copy chunks in bulk."""
        targets = []
        sources = []
        size = 0
        for name, chunk, target in wanted:
            targets.append(target)
            sources.append(self.view(name, chunk))
            if (size := size + target.nbytes) > _BATCH:
                torch_private.copy_all(targets, sources)
                targets = []
                sources = []
                size = 0
        torch_private.copy_all(targets, sources)


class SafetensorsReader(CheckpointReader):
    """Reads goodput's own format, in any tier."""

    def __init__(self, step: int, world_size: int, folder: Callable[[int], Folder], index: Callable[[], Index]) -> None:
        self.step = step
        self.world_size = world_size
        self.folder = functools.lru_cache(_OPEN_FOLDERS)(folder)
        self._read_index = index
        self._ranks: dict[str, int] = {}
        self._chunks: dict[str, dict[str, Chunk]] = {}
        self._own: dict[int, Mapping[str, Chunk]] = {}
        self._values: dict[int, Mapping[str, Any]] = {}

    @classmethod
    def of_checkpoint(cls, path: Path) -> "SafetensorsReader":
        contents = Contents(path)

        def folder(rank: int) -> Folder:
            return LocalFolder(path, lambda: contents.table(rank))

        return cls(contents.manifest.step, contents.manifest.world_size, folder, contents.index)

    @classmethod
    def of_snapshot(cls, step: int, paths: Mapping[int, Path]) -> "SafetensorsReader":
        """One that is all on this node."""
        return cls(step, len(paths), lambda rank: LocalFolder(paths[rank]), lambda: index_snapshot(paths))

    @functools.cached_property
    def index(self) -> Index:
        return self._read_index()

    @gc_disabled()
    def held_by(self, rank: int) -> dict[str, Located] | None:
        if (listed := self.values(rank).get(PARTNERS)) is None:
            return None
        try:
            partners = msgspec.convert(listed, set[Annotated[int, msgspec.Meta(ge=0, lt=self.world_size)]])
        except msgspec.ValidationError as error:
            raise CorruptCheckpointError(f"{PARTNERS} of rank {rank} is malformed ({error})") from error
        held = defaultdict(list)
        # Each rank in an order of its own, so that they do not all queue at one node.
        for each in random.Random(rank).sample(ranks := sorted(partners | {rank}), len(ranks)):
            name = manifest.shard_file(each)
            for key, chunk in self.shard(each).items():
                held[key].append((name, chunk))
        own = self._file(rank, name := manifest.own_file(rank))
        return {**held, **{key.removeprefix(COPY): [(name, c)] for key, c in own.items() if key.startswith(COPY)}}

    def shard(self, rank: int) -> Mapping[str, Chunk]:
        return self._file(rank, manifest.shard_file(rank))

    def own(self, rank: int) -> Mapping[str, Chunk]:
        if rank not in self._own:
            chunks = self._file(rank, manifest.own_file(rank))
            self._own[rank] = {key: chunk for key, chunk in chunks.items() if not key.startswith(COPY)}
        return self._own[rank]

    def values(self, rank: int) -> Mapping[str, Any]:
        if rank not in self._values:
            name = manifest.values_file(rank)
            try:
                self._values[rank] = msgspec.json.decode(self.folder(rank).read(name), type=RankValues).values
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise CorruptCheckpointError(f"{name} cannot be read ({error})") from error
        return self._values[rank]

    def locate(self, key: str, rank: int, chunk: Chunk) -> tuple[str, Chunk]:
        name = manifest.shard_file(rank)
        found = self.shard(rank).get(key)
        if found is None or msgspec.structs.replace(found, start=0, checksum="") != chunk:
            raise CorruptCheckpointError(f"{name} does not have the part of {key} that the index lists")
        return name, found

    def view(self, name: str, chunk: Chunk) -> Tensor:
        return self.folder(self._ranks[name]).view(name, chunk)

    def fill(self, wanted: Wanted) -> None:
        """To page a mapped file in takes as long as to copy it, so another thread runs ahead of the copy."""
        paging = []
        for name, start, end in dense_spans(wanted):
            if isinstance(folder := self.folder(self._ranks[name]), LocalFolder) and (mapped := folder.mapped(name)):
                paging.append(run_in_daemon_thread(functools.partial(mapped.page_in, start, end)))
        try:
            super().fill(wanted)
        finally:
            concurrent.futures.wait(paging)

    def _file(self, rank: int, name: str) -> dict[str, Chunk]:
        if name not in self._chunks:
            self._ranks[name], self._chunks[name] = rank, self.folder(rank).describe(name).chunks
        return self._chunks[name]


class RemoteCheckpointReader(SafetensorsReader):
    """Raises CorruptCheckpointError for any byte that is not as it was written."""

    def __init__(self, path: RemotePath) -> None:
        contents = Contents(path)
        self._path = path

        def folder(rank: int) -> _Folder:
            return _Folder(path, lambda: contents.table(rank))

        super().__init__(contents.manifest.step, contents.manifest.world_size, folder, contents.index)

    def fill(self, wanted: Wanted) -> None:
        _fill(self._path, wanted)


def open_checkpoint(folder: Location) -> SafetensorsReader:
    return RemoteCheckpointReader(folder) if isinstance(folder, RemotePath) else SafetensorsReader.of_checkpoint(folder)


class _Folder:
    def __init__(self, path: RemotePath, table: Callable[[], Table]) -> None:
        self._path = path
        self._table = functools.cache(table)

    def describe(self, name: str) -> StoredFile:
        return self._table()[name]

    def read(self, name: str) -> bytes:
        if xxhash.xxh3_64_hexdigest(data := read_limited(self._path / name)) != self.describe(name).checksum:
            raise CorruptCheckpointError(f"{name} does not match its checksum")
        return data

    def view(self, name: str, chunk: Chunk) -> Tensor:
        _fill(self._path, [(name, chunk, tensor := torch.empty(chunk.sizes, dtype=TORCH_DTYPES[chunk.dtype]))])
        return tensor


def dense_spans(wanted: Wanted) -> Iterator[tuple[str, int, int]]:
    """The file, the start and the end of each long stretch of which most bytes are wanted."""
    by_file = defaultdict(list)
    for name, chunk, target in wanted:
        by_file[name].append((chunk.start, target.nbytes))
    for name, parts in by_file.items():
        start = min(parts)[0]
        end = sum(max(parts))
        if _BATCH < end - start < 2 * sum(size for _, size in parts):
            yield name, start, end


def ranges(chunks: Sequence[tuple[str, Chunk]]) -> Iterator[tuple[str, int, int]]:
    """The file, the start and the length of each request. Together they give the chunks' bytes, in order."""
    name = ""
    start = 0
    end = 0
    for its_name, chunk in chunks:
        if (its_name, chunk.start) != (name, end):
            yield from [(name, start, end - start)] * (end > start)
            name = its_name
            start = chunk.start
        end = chunk.start + chunk.nbytes
        while end - start >= RANGE:
            yield name, start, RANGE
            start += RANGE
    yield from [(name, start, end - start)] * (end > start)


def _fill(folder: RemotePath, wanted: Wanted) -> None:
    def fetch(request: tuple[str, int, int]) -> memoryview:
        name, start, length = request
        if len(data := folder.store.read_range((folder / name).key, start, length)) != length:
            raise CorruptCheckpointError(f"{name} is cut short")
        return data

    wanted = sorted((each for each in wanted if each[1].nbytes), key=lambda each: (each[0], each[1].start))
    arriving = map_in_threads(fetch, ranges([each[:2] for each in wanted]), _RANGES_AT_ONCE)
    rest = memoryview(b"")
    for name, chunk, target in wanted:
        is_plain = type(target) in (Tensor, torch.nn.Parameter) and target.is_contiguous() and not target.is_conj()
        dense = target.detach() if is_plain else torch.empty(chunk.sizes, dtype=target.dtype)
        into = dense.reshape(-1).view(torch.uint8)
        digest = xxhash.xxh3_64()
        done = 0
        while done < chunk.nbytes:
            rest = rest or next(arriving)
            piece = rest[: chunk.nbytes - done]
            rest = rest[chunk.nbytes - done :]
            digest.update(piece)
            into[done : done + len(piece)].copy_(_as_tensor(piece))
            done += len(piece)
        if digest.hexdigest() != chunk.checksum:
            raise CorruptCheckpointError(f"a tensor at byte {chunk.start} of {name} does not match its checksum")
        if not is_plain:
            target.copy_(dense)


def _as_tensor(data: memoryview) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        return torch.frombuffer(data, dtype=torch.uint8)
