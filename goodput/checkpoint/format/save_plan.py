"""Where each of a rank's tensors goes in its two files. Worked out once, and again only if the state changes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
import xxhash
from msgspec.structs import replace
from torch import Tensor

from goodput import torch_private
from goodput.checkpoint.format.codec import DTYPE_CODES
from goodput.checkpoint.format.index import Shares
from goodput.checkpoint.format.manifest import COPY, DTYPES, Chunk
from goodput.checkpoint.format.tensorfile import lay_out
from goodput.checkpoint.state.attached import FlatStateDict
from goodput.checkpoint.state.sharding import Ranks, World, place_of, share_rows
from goodput.errors import StateError
from goodput.utils.gc import gc_disabled

# Every holder of replicated tensors reads from each rank that stores a share of them. So among many ranks the shares
# are not made smaller than this, and of tensors that come to less, such as step counters, each holder keeps a copy.
_LEAST_SHARE = 1 << 20
_FEW_WRITERS = 8
_TINY_SHARE = 1 << 10


class WriteItem(NamedTuple):
    """What this rank copies of one tensor."""

    source: int
    """Its position among the captured tensors."""
    rows: range | None
    """None for all of them."""
    chunk: Chunk
    deferrable: bool


class FilePlan(NamedTuple):
    """The header, the size and the tensors of one safetensors file."""

    header: bytes
    size: int
    pieces: list[WriteItem]


class SavePlan:
    """The layout of one rank's two tensor files, for one shape of the state."""

    @gc_disabled()
    def __init__(self, capture: FlatStateDict, world: World) -> None:
        held = torch_private.local_shards(capture.tensors.values())
        self._outline = _outline(capture, held)
        own: dict[str, WriteItem] = {}
        replicated: dict[Ranks, dict[str, WriteItem]] = defaultdict(dict)
        for index, (entry, key, tensor) in enumerate(capture.items()):
            sharding = entry.sharding(key, tensor)
            is_local = sharding is not None and len(sharding.group) < world.size
            sizes = tuple(held[index].shape)
            code = _dtype_code(key, held[index])
            shape, offsets = place_of(tensor)
            if len(offsets) != len(shape):  # this rank is outside the tensor's mesh
                offsets = sizes = (0,) * len(shape)
            chunk = Chunk(code, tuple(shape), offsets, sizes, 0, "", is_local)
            piece = WriteItem(index, None, chunk, entry.changes_only_in_step(key, tensor))
            if sharding is None:
                own[key] = piece
            elif 0 not in sizes:
                replicated[sharding.replicas][key] = piece
            elif 0 in chunk.shape and world.rank == sharding.group[0]:  # an empty shard of it says nothing
                whole = replace(chunk, offsets=(0,) * len(sizes), sizes=chunk.shape)
                replicated[(world.rank,)][key] = piece._replace(chunk=whole)
            else:
                own[COPY + key] = piece._replace(chunk=replace(chunk, offsets=(0,) * len(sizes)))

        shared: dict[str, WriteItem] = {}
        partners: set[int] = set()
        for replicas, pieces in replicated.items():
            size = sum(piece.chunk.nbytes for piece in pieces.values())
            writers = replicas[:: max(len(replicas) // max(size // _LEAST_SHARE, _FEW_WRITERS), 1)]
            if world.rank in writers:
                shared |= _share(pieces, writers.index(world.rank), len(writers))
            if len(replicas) > 1 and size <= min(len(replicas) * _TINY_SHARE, _LEAST_SHARE):
                own |= {COPY + key: piece for key, piece in pieces.items()}
            else:
                partners.update(writers)
        self.partners = sorted(partners - {world.rank})
        self.shares = _digests(replicated)
        self.files = _plan(shared), _plan(own)
        self.size = sum(file.size for file in self.files)
        self.pieces = [piece for file in self.files for piece in file.pieces if 0 not in piece.chunk.sizes]
        self._order = [piece.source for piece in self.pieces]
        self._split = [(at, piece.rows) for at, piece in enumerate(self.pieces) if piece.rows]

    def sources(self, capture: FlatStateDict) -> list[Tensor] | None:
        """What to copy for each of `pieces`; None if the state no longer has this layout."""
        held = torch_private.local_shards(capture.tensors.values())
        if _outline(capture, held) != self._outline:
            return None
        sources = [held[index] for index in self._order]
        for at, rows in self._split:
            sources[at] = sources[at].detach()[rows.start : rows.stop]
        return sources


def _digests(replicated: Mapping[Ranks, Mapping[str, WriteItem]]) -> Shares:
    listed: dict[str, list[object]] = defaultdict(list)
    counts = {}
    for replicas, pieces in replicated.items():
        group = xxhash.xxh3_64_hexdigest(repr(replicas).encode())
        for key in sorted(pieces) if len(replicas) > 1 else ():
            label = f"{key.partition('.')[0]}:{group}"
            listed[label].append((key, pieces[key].chunk.dtype, pieces[key].chunk.sizes))
            counts[label] = len(replicas)
    return {f"{label}-{xxhash.xxh3_64_hexdigest(repr(each).encode())}": counts[label] for label, each in listed.items()}


def _outline(capture: FlatStateDict, held: list[Tensor]) -> tuple[object, ...]:
    # A shard can keep its shape while the whole changes, and then it moves.
    wholes = [whole.shape for whole, part in zip(capture.tensors.values(), held, strict=True) if whole is not part]
    return list(capture.tensors), wholes, [(t.shape, t.dtype, t.is_cpu, t.requires_grad) for t in held]


def _dtype_code(key: str, tensor: Tensor) -> str:
    is_lone_pair = DTYPE_CODES.get(tensor.dtype) == "F4" and not tensor.dim()  # pairs are stored along a dimension
    if tensor.layout != torch.strided or tensor.is_meta or tensor.dtype not in DTYPE_CODES or is_lone_pair:
        what = "on the meta device" if tensor.is_meta else f"a {tensor.layout} tensor of {tensor.dtype}"
        raise StateError(f"{key} is {what}, which safetensors cannot hold; make it dense, of a common dtype")
    return DTYPE_CODES[tensor.dtype]


def _share(pieces: dict[str, WriteItem], index: int, count: int) -> dict[str, WriteItem]:
    """This replica's part of tensors that `count` ranks all hold."""
    if count == 1:
        return pieces
    keys = sorted(pieces)  # optimizer state need not appear in the same order on every rank
    chunks = [pieces[key].chunk for key in keys]
    shares = share_rows([(chunk.sizes, DTYPES[chunk.dtype][1]) for chunk in chunks], index, count)
    mine = {}
    for key, chunk, rows in zip(keys, chunks, shares, strict=True):
        if rows and (not chunk.sizes or len(rows) == chunk.sizes[0]):
            mine[key] = pieces[key]
        elif rows:
            offsets = (chunk.offsets[0] + rows.start, *chunk.offsets[1:])
            part = replace(chunk, offsets=offsets, sizes=(len(rows), *chunk.sizes[1:]))
            mine[key] = pieces[key]._replace(rows=rows, chunk=part)
    return mine


def _plan(pieces: dict[str, WriteItem]) -> FilePlan:
    header, starts, size = lay_out({key: piece.chunk for key, piece in pieces.items()})
    placed = []
    for key, start in starts.items():
        source, rows, chunk, deferrable = pieces[key]
        placed.append(WriteItem(source, rows, replace(chunk, start=start), deferrable))
    return FilePlan(header, size, placed)
