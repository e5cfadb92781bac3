"""A deterministic job that runs until it is stopped, and notes a digest of its state after each step in `--out`."""

import argparse
import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import goodput

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--layout", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--counts-epochs", action="store_true")
parser.add_argument("--uses-epoch", action="store_true", help="for more than the sampler")
parser.add_argument("--pause", type=float, default=0.03, help="in each step")
parser.add_argument("--set-up", default="", help="code to run before attach")
parser.add_argument("--each-step", default="", help="code to run after each step")
args = parser.parse_args()
rank = int(os.environ["RANK"])
args.out.mkdir(exist_ok=True)
events = (args.out / f"rank-{rank}.jsonl").open("a", buffering=1)
faults = []
signal.signal(signal.SIGUSR2, lambda *_: faults.append(ValueError("injected")))


def note(event, **fields):
    common = {"event": event, "rank": rank, "pid": os.getpid(), "time": time.monotonic()}
    events.write(json.dumps(common | {"rehearsing": goodput.rehearsing()} | fields) + "\n")


def digest():
    weights = list(model.parameters())
    moments = [optimizer.state[weight][name] for weight in weights for name in ("step", "exp_avg", "exp_avg_sq")]
    into = hashlib.sha256()
    for each in (*weights, *moments):
        into.update(getattr(each, "_local_tensor", each).detach().clone().numpy())
    return into.hexdigest()[:16]


def epochs():
    for epoch in range(run.step // len(loader), 10**9):
        loader.sampler.set_epoch(epoch)
        yield from (batch + epoch % 3 * args.uses_epoch for batch in loader)


note("began")
print(f"rank {rank} sets up; rehearsing: {goodput.rehearsing()}", flush=True)
torch.set_num_threads(1)
dist.init_process_group("gloo")
torch.manual_seed(0)
width = args.width
model = nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.Dropout(0.2), nn.Linear(width, 2))
if args.layout == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module)
if args.compile:
    model.compile(backend="aot_eager")
samples = torch.rand(44, 16)
torch.manual_seed(1 + rank)
loader = torch.utils.data.DataLoader(samples, 5, sampler=torch.utils.data.DistributedSampler(samples))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
exec(args.set_up)
run = goodput.attach({"model": model, "optimizer": optimizer, "data": loader})

note("attached", step=run.step)
batches = epochs() if args.counts_epochs else run.batches(loader)
for step in run.steps(args.steps):
    with run.recoverable():
        loss = (model(next(batches)) - 1).square().mean()
        if faults:
            raise faults.pop()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.record(loss=loss)
        exec(args.each_step)
        if not run.rehearsing:
            note("step", step=step, attempt=run.attempt, digest=digest())
            time.sleep(args.pause)
