"""A script that knows nothing of goodput, and resumes from its own checkpoint."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--optimizer", default="Adam")
parser.add_argument("--kill-at", type=int)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--dcp", action="store_true")
args = parser.parse_args()
args.out.mkdir(exist_ok=True)

dist.init_process_group("gloo")
rank, path = dist.get_rank(), args.out / "checkpoint.pt"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = getattr(torch.optim, args.optimizer)(model.parameters(), lr=0.01)
critic = torch.nn.Linear(4, 1)
critic_optimizer = torch.optim.Adam(critic.parameters())
if args.dcp:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    get_state_dict(model, optimizer)  # takes a step of its own, to create the optimizer's state

start = 0
if path.exists():
    saved = torch.load(path)
    start = saved["step"]
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

for step in range(start, args.steps):
    if step == args.kill_at and rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    for _ in range(2):
        critic(torch.ones(4)).backward()
        critic_optimizer.step()
    time.sleep(0.01)
    if rank == 0 and (step + 1) % 10 == 0:
        torch.save({"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    with (args.out / f"rank-{rank}.jsonl").open("a") as events:
        events.write(json.dumps({"event": "step", "step": step, "time": time.monotonic()}) + "\n")
    dist.barrier()
dist.destroy_process_group()
