"""The roles of a small RL job. The model's weight is the number of steps that made it, and rollouts are files."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch

import goodput
from goodput import rl

parser = argparse.ArgumentParser()
parser.add_argument("role")
parser.add_argument("--rollout-seconds", type=float, default=0.02)
args, rest = parser.parse_known_args()
out, rank = Path("out"), int(os.environ["RANK"])
(out / "rollouts").mkdir(parents=True, exist_ok=True)
model = torch.nn.Linear(1, 8, bias=False)
torch.nn.init.zeros_(model.weight)


def note(event, **fields):
    fields |= {"event": event, "role": run.role, "replica": run.replica, "attempt": run.attempt, "rank": rank}
    with (out / f"rank-{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps(fields | {"pid": os.getpid(), "time": time.monotonic()}) + "\n")


def next_rollout(weights):
    while True:
        for path in sorted((out / "rollouts").glob("*.json")):
            version = json.loads(path.read_text())
            path.unlink()
            if weights.accept(version):
                return version
            note("dropped", version=version)
        time.sleep(0.005)


if args.role == "train":
    if int(os.environ["WORLD_SIZE"]) > 1:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),)))
    run = goodput.attach({"model": model})
    weights = rl.Publisher(run, model)
    rl.announce(1000 + run.attempt)
    note("attached", step=run.step, argv=rest, gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    for step in run.steps(10**6):
        with run.phase("wait_for_rollouts", wait=True):
            version = next_rollout(weights) if rank == 0 else None
            done = torch.tensor(int((out / "done").exists()))
            if torch.distributed.is_initialized():
                torch.distributed.broadcast(done, 0)
        with torch.no_grad():
            model.weight += 1
        weights.publish()
        run.record(reward=step)
        rl.record_logprob_gap(run, torch.tensor([-1.0, -9.0]), torch.tensor([-1.5, 0.0]), torch.tensor([1, 0]))
        note("step", step=step, version=version, found=[[a.replica, a.node] for a in rl.find("rollout")])
        if done:
            break
else:
    run = goodput.attach({})
    weights = rl.Follower(run, model)
    rl.announce(2000 + run.replica)
    note("attached", argv=rest, world=os.environ["WORLD_SIZE"], gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    while True:
        version = weights.fetch()
        if model.weight.unique().tolist() != [version.step + bool(version.number)]:
            sys.exit(f"{version} came with the weights {model.weight.tolist()}")
        with run.phase("rollout"):
            time.sleep(args.rollout_seconds)
        draft = out / "rollouts" / f"{time.monotonic_ns():020d}-{os.getpid()}"
        draft.write_text(json.dumps(version))
        draft.rename(f"{draft}.json")
        note("rollout", version=version, trainer=[address.port for address in rl.find("trainer")])
        run.record(rollouts=1)
        run.heartbeat()
