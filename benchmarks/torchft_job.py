"""`ddp_job.py` for torchft: each rank is a replica group, and heals from the other's live state."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchft import Manager, ProcessGroupGloo

folder, timeout = Path(sys.argv[1]), timedelta(seconds=float(sys.argv[2]))
group, pipe = os.environ["REPLICA_GROUP_ID"], os.open(folder / "steps", os.O_WRONLY)
torch.manual_seed(0)
model = nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(256, 256), nn.GELU())))
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(768, 256)


def load(state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


manager = Manager(
    pg=ProcessGroupGloo(timeout=timeout),
    load_state_dict=load,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=1,
    replica_id=group,
    timeout=timeout,
)
# One buffer holds every gradient, so that a step has one all-reduce, as under DDP.
gradients = torch.zeros(sum(each.numel() for each in model.parameters()))
for each, part in zip(model.parameters(), gradients.split([p.numel() for p in model.parameters()]), strict=True):
    each.grad = part.view_as(each)
hang = folder / f"hang-{os.getpid()}"
while True:
    if hang.exists():
        time.sleep(3600)
    manager.start_quorum()
    gradients.zero_()
    model(batch).square().mean().backward()
    manager.allreduce(gradients).wait()
    if manager.should_commit():
        optimizer.step()
        os.write(pipe, f"{os.getpid()} {group} {manager.current_step() - 1}\n".encode())
