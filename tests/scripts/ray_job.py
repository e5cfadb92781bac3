"""A small Ray job with no framework: ranks that train together, a sampler, and a driver that saves at every step.

A file in `out` that is named for a place and a way to fail, as in `sample.hang`, asks for that fault.
"""

import argparse
import json
import os
import signal
import socket
import time
from pathlib import Path

import ray
import torch
import torch.distributed as dist

OUT = Path("out").absolute()


def note(event, **facts):
    with (OUT / f"rank-{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), "pid": os.getpid(), **facts}) + "\n")


def fail_if_asked(place):
    for request in OUT.glob(f"{place}.*"):
        request.unlink()
        note("fault", place=place)
        if request.suffix == ".hang":
            time.sleep(3600)
        elif request.suffix == ".work":
            until = time.monotonic() + 10
            while time.monotonic() < until:
                torch.ones(100, 100).sum()
        else:
            os.kill(os.getpid(), signal.SIGSTOP if request.suffix == ".stop" else signal.SIGKILL)


@ray.remote(num_cpus=0)
class Tool:
    def use(self):
        fail_if_asked("tool")


@ray.remote(num_cpus=0)
class Sampler:
    def __init__(self, restarts):
        self.tool = Tool.options(max_restarts=restarts, max_task_retries=restarts).remote()

    def sample(self, step):
        fail_if_asked("sample")
        ray.get(self.tool.use.remote())
        time.sleep(0.05)
        return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


@ray.remote(num_cpus=1)
class Learner:
    def address(self):
        with socket.create_server(("", 0)) as free:
            return f"tcp://{ray.util.get_node_ip_address()}:{free.getsockname()[1]}"

    def set_up(self, rank, address, saved):
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
        torch.manual_seed(0)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        if saved:
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        note("learner", rank=rank, node=socket.gethostname())

    def update(self, batch):
        fail_if_asked(f"update-{dist.get_rank()}")
        self.optimizer.zero_grad()
        self.model(batch[dist.get_rank() :: 2]).square().mean().backward()
        self.optimizer.step()
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}


parser = argparse.ArgumentParser()
parser.add_argument("--tool-restarts", type=int, default=0)
args = parser.parse_args()
OUT.mkdir(exist_ok=True)
ray.init()
note("driver", variables={name: value for name, value in os.environ.items() if name.startswith(("RA", "TORCHEL"))})
state = torch.load("saved.pt") if Path("saved.pt").exists() else None
sampler = Sampler.options(name="sampler", lifetime="detached").remote(args.tool_restarts)
learners = [Learner.options(scheduling_strategy="SPREAD").remote() for _ in range(2)]
address = ray.get(learners[0].address.remote())
ray.get([each.set_up.remote(rank, address, state) for rank, each in enumerate(learners)])
ray.kill(helper := Tool.remote())
step = state["step"] if state else 0
while not (OUT / "end").exists():
    fail_if_asked("driver")
    batch = sampler.sample.remote(step)
    state = ray.get([each.update.remote(batch) for each in learners])[0]
    step += 1
    torch.save(state | {"step": step}, "saving.pt")
    Path("saving.pt").rename("saved.pt")
    note("step", step=step, weight=state["model"]["module.weight"].tolist())
