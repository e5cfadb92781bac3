"""A restore pages in ahead of its copy, and only what it will read."""

import torch

from goodput.checkpoint.format.manifest import Chunk
from goodput.checkpoint.load.reader import dense_spans

MIB = 1 << 20


def wanted(name, start, size):
    return name, Chunk("U8", (size,), (0,), (size,), start), torch.empty(size, dtype=torch.uint8, device="meta")


def test_a_file_of_which_a_rank_needs_little_is_not_paged_in():
    whole = [wanted("whole", 64 + at * MIB, MIB) for at in reversed(range(100))]
    sparse = [wanted("sparse", at * 10 * MIB, MIB) for at in range(100)]
    small = [wanted("small", 0, MIB)]
    assert list(dense_spans([*sparse, *whole, *small])) == [("whole", 64, 64 + 100 * MIB)]
