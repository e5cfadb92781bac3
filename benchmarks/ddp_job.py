"""The job that the launchers are timed on: DDP on gloo, about 20 ms a step. It tells a pipe of each step."""

import argparse
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--saving", choices=["none", "own", "goodput"], required=True)
parser.add_argument("--steps", type=int, default=10**9)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, pipe = dist.get_rank(), os.open(args.folder / "steps", os.O_WRONLY)
torch.manual_seed(0)
layers = (module for _ in range(4) for module in (nn.Linear(256, 256), nn.GELU()))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(768, 256)


def with_own_checkpoints() -> Iterator[int]:
    """torch.save rather than DCP, whose import alone would add to each of torchrun's restarts."""
    path, start = args.folder / "checkpoint.pt", 0
    if path.exists():
        start, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(start, args.steps):
        yield step
        if rank == 0 and (step + 1) % 50 == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)


steps: Iterable[int] = with_own_checkpoints() if args.saving == "own" else range(args.steps)
if args.saving == "goodput":
    import goodput

    steps = goodput.attach({"model": model, "optimizer": optimizer}).steps(args.steps)

hang, slow, seconds = args.folder / f"hang-{os.getpid()}", args.folder / f"slow-{os.getpid()}", 0.0
for step in steps:
    began = time.monotonic()
    if hang.exists():
        time.sleep(3600)
    if slow.exists():
        time.sleep(0.3 * seconds)
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if not slow.exists():
        seconds += (time.monotonic() - began - seconds) / 8
    os.write(pipe, f"{os.getpid()} {rank} {step}\n".encode())
dist.destroy_process_group()
