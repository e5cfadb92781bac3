"""Run the Triton kernels on a device and compare them with the PyTorch paths on the CPU.

A script, because Triton chooses between its interpreter and its compiler when it is imported.
"""

import sys

import torch

from goodput.kernels import probes
from goodput.kernels.checksum import checksums

device, cpu = torch.device(sys.argv[1]), torch.device("cpu")
torch.manual_seed(0)

block = 128 << 10
noise = torch.randint(256, (3 * block,), dtype=torch.uint8)
sizes = [0, 1, 2, 3, 4, 0, 0, 4095, 4096, 4097, block - 1, block, block + 1, 2 * block + 4102, 0]


def views(data):
    floats = data.view(torch.float32)
    odd = [data[1:70], data.view(torch.bfloat16)[3:900], floats[:600].view(20, 30).T, floats[5], data[:9] > 9]
    return [*(data[:size] for size in sizes), *odd, data.new_full((block,), 128), data.new_full((block,), 255)]


expected = checksums(views(noise)).tolist()
for use_triton in (True, False):
    assert checksums(views(noise.to(device)), use_triton=use_triton).tolist() == expected
    assert checksums([noise[:0].to(device)], use_triton=use_triton).tolist() == [0]

    size = 256 if device == cpu else 2304  # the latter ends in a short band of tiles
    left, right = probes.operands(device, size)
    out = torch.empty(size, size, device=device)
    probes.multiplier(device, use_triton)(left, right, out)
    assert torch.equal(out.cpu(), left.cpu().float() @ right.cpu().float().T)
    assert probes.matmul_probe(device, size, 1, use_triton=use_triton).wrong_rows == 0

    memory, wrong = torch.zeros(2 * probes.BLOCK_WORDS, dtype=torch.int64, device=device), torch.tensor([0]).to(device)
    reference = torch.zeros_like(memory, device=cpu)
    probes.write_pattern(memory, -1, use_triton=use_triton)
    probes.write_pattern(reference, -1, use_triton=False)
    assert torch.equal(memory.cpu(), reference)
    memory[[0, 7, -1]] ^= 1 << 40
    probes.count_wrong(memory, -1, wrong, use_triton=use_triton)
    assert int(wrong) == 3
    result = probes.memory_probe(device, 1 << 16, use_triton=use_triton)
    assert result.wrong_words == 0 and (result.read_rate is not None) == use_triton
