# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
# ruff: noqa: ANN001, ANN201, ANN202
"""The kernels of `probes`. Triton reads annotations as its own types, so kernels have none."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from goodput.kernels import probes

_SCRAMBLE = tl.constexpr(probes.SCRAMBLE)

# Three stages of the large tile take 144 KiB of shared memory, which data-centre parts have and others lack.
LARGE_TILE = {"HEIGHT": 128, "WIDTH": 256, "DEPTH": 64}, {"num_warps": 8, "num_stages": 3}
SMALL_TILE = {"HEIGHT": 128, "WIDTH": 128, "DEPTH": 32}, {"num_warps": 4, "num_stages": 4}
PATTERN = {"BLOCK": probes.BLOCK_WORDS}, {"num_warps": 8}


def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    roomy = left.is_cuda and torch.cuda.get_device_properties(left.device).shared_memory_per_multiprocessor > 160 << 10
    tile, options = LARGE_TILE if roomy else SMALL_TILE
    size = len(left)
    with torch.cuda.device_of(out):
        matmul_kernel[(size * size // (tile["HEIGHT"] * tile["WIDTH"]),)](left, right, out, size, **tile, **options)


def write_pattern(memory: Tensor, key: int) -> None:
    with torch.cuda.device_of(memory):
        write_kernel[(len(memory) // probes.BLOCK_WORDS,)](memory, key, **PATTERN[0], **PATTERN[1])


def count_wrong(memory: Tensor, key: int, wrong: Tensor) -> None:
    with torch.cuda.device_of(memory):
        verify_kernel[(len(memory) // probes.BLOCK_WORDS,)](memory, key, wrong, **PATTERN[0], **PATTERN[1])


@triton.jit
def matmul_kernel(left, right, out, SIZE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """out = left @ right.T, so that both are read along their rows, as tensor cores want them."""
    # Programs run down a band of 8 tiles before they move right, so those that run together share operands in L2.
    per_band = 8 * (SIZE // WIDTH)
    top = tl.program_id(0) // per_band * 8
    within = tl.program_id(0) % per_band
    band = tl.minimum(SIZE // HEIGHT - top, 8)
    rows = (top + within % band) * HEIGHT + tl.arange(0, HEIGHT)
    columns = within // band * WIDTH + tl.arange(0, WIDTH)

    depth = tl.arange(0, DEPTH)
    lefts = left + (rows[:, None] * SIZE + depth[None, :])
    rights = right + (columns[None, :] * SIZE + depth[:, None])
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for _ in range(SIZE // DEPTH):
        total = tl.dot(tl.load(lefts), tl.load(rights), total)
        lefts += DEPTH
        rights += DEPTH
    tl.store(out + (rows[:, None] * SIZE + columns[None, :]), total)


@triton.jit
def _block(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["key"])
def write_kernel(memory, key, BLOCK: tl.constexpr):
    at = _block(BLOCK)
    tl.store(memory + at, (at * _SCRAMBLE) ^ key)


@triton.jit(do_not_specialize=["key"])
def verify_kernel(memory, key, wrong, BLOCK: tl.constexpr):
    at = _block(BLOCK)
    count = tl.sum((tl.load(memory + at) != ((at * _SCRAMBLE) ^ key)).to(tl.int32), 0)
    tl.atomic_add(wrong, count.to(tl.int64), mask=count > 0, sem="relaxed")
