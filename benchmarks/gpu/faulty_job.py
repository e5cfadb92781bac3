"""Two ranks that meet an exception, a kill and a hang. On one card they are still two real NCCL ranks."""

import argparse
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

STEPS, SAVE_EVERY, ROWS = 40, 5, 16
FAULTS = {"exception": (12, 1), "kill": (22, 0), "hang": (32, 1)}
"""The step and the rank of each."""


def connect() -> torch.device:
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if gpus == 1:  # NCCL refuses two ranks on one card only if it takes them to be on one host
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus else "gloo")
    return device


def parallelise(network: nn.Sequential, layout: str, device: torch.device) -> Callable[[Tensor], object]:
    """Returns the forward and backward pass of a batch."""
    model: nn.Module = network
    if layout == "pipeline":
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        schedule = Schedule1F1B(PipelineStage(network, dist.get_rank(), 2, device), 4, nn.functional.mse_loss)
        return lambda batch: schedule.step(target=batch) if dist.get_rank() else schedule.step(batch)
    if layout == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (2,))
        for module in (*network, network):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(network)
    second = dist.new_group() if layout == "groups" else None

    def step(batch: Tensor) -> None:
        if second:  # DDP's kernels are then queued behind this group's
            dist.all_reduce(batch, group=second)
        nn.functional.mse_loss(model(batch), batch).backward()

    return step


class Job:
    """One rank. It writes the time of each step and of each fault to `folder`."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.device = connect()
        self.rank = dist.get_rank()
        self.free_at_first = 0
        self.width = 1024 if self.device.type == "cuda" else 32
        torch.manual_seed(self.rank if args.layout == "pipeline" else 0)
        blocks = [nn.Sequential(nn.Linear(self.width, self.width), nn.GELU(), nn.Dropout(0.1)) for _ in range(3)]
        self.network = nn.Sequential(*blocks).to(self.device)
        for block in blocks if args.compile else ():
            block.compile(backend="inductor" if self.device.type == "cuda" else "aot_eager")
        self.forward_and_backward = parallelise(self.network, args.layout, self.device)
        self.optimizer = torch.optim.AdamW(self.network.parameters())
        self.log = (args.folder / f"steps-{self.rank}").open("a", buffering=1)

    def train(self, step: int) -> None:
        generator = torch.Generator().manual_seed(2 * step + self.rank)
        self.forward_and_backward(torch.randn(ROWS, self.width, generator=generator).to(self.device))
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.ones((), device=self.device).item()  # as a loop that logs its loss waits for the step

    def disturb(self, step: int) -> None:
        if self.args.validate and (step, self.rank) == (STEPS // 2, 0):
            matrix, end = torch.ones(4 * self.width, 4 * self.width, device=self.device), time.monotonic()
            while time.monotonic() < end + self.args.validate:
                (matrix @ matrix)[0, 0].item()
        if (step, self.rank) == (1, FAULTS["kill"][1]):
            self.free_at_first = self.free_memory()
        for fault in () if self.args.faults is None else self.args.faults or FAULTS:
            if (step, self.rank) == FAULTS[fault] and not (note := self.args.folder / fault).exists():
                if self.args.awaits_standbys:
                    self.await_standbys()
                note.write_text(str(time.monotonic()))
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(3600 if fault == "hang" else 0)
                raise RuntimeError("an injected fault")

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0

    def await_standbys(self) -> None:
        """Until they have slept for two seconds, and so have rehearsed too. It notes what each holds of the GPU."""
        from goodput.store.run_dir import RunDir
        from goodput.store.status import read_cluster_status

        since = time.monotonic()
        while time.monotonic() < since + 2:
            time.sleep(0.1)
            if sum(map(len, read_cluster_status(RunDir(self.args.folder / "run")).standbys.values())) < 2:
                since = time.monotonic()
        if self.device.type == "cuda":
            on_this_gpu = 2 if torch.cuda.device_count() == 1 else 1
            (self.args.folder / "sleepers").write_text(str((self.free_at_first - self.free_memory()) // on_this_gpu))

    def with_goodput(self) -> None:
        import goodput

        name = self.rank if self.args.layout == "pipeline" else ""
        run = goodput.attach({f"model{name}": self.network, f"optimizer{name}": self.optimizer})
        for step in run.steps(STEPS):
            with run.recoverable():
                if not run.rehearsing:
                    self.disturb(step)
                self.train(step)
                if not run.rehearsing:
                    print(time.monotonic(), file=self.log)
        shards = [getattr(each, "to_local", each.detach)().cpu() for each in self.network.parameters()]
        torch.save(shards, self.args.folder / f"weights-{self.rank}")

    def with_own_checkpoints(self) -> None:
        checkpoint, first = self.args.folder / f"checkpoint-{self.rank}", 0
        if checkpoint.exists():
            first, weights, moments = torch.load(checkpoint, weights_only=False)
            self.network.load_state_dict(weights)
            self.optimizer.load_state_dict(moments)
        for step in range(first, STEPS):
            if step >= first + 3:  # by which it has compiled
                signal.alarm(self.args.timeout)  # sooner than NCCL's watchdog would end it
            self.disturb(step)
            self.train(step)
            print(time.monotonic(), file=self.log)
            if (step + 1) % SAVE_EVERY == 0:
                torch.save((step + 1, self.network.state_dict(), self.optimizer.state_dict()), checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--saving", choices=["own", "goodput"], required=True)
    parser.add_argument("--layout", default="ddp")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--faults", nargs="*", help=f"by default all: {', '.join(FAULTS)}")
    parser.add_argument("--awaits-standbys", action="store_true", help="before each fault")
    parser.add_argument("--timeout", type=int, help="of a step, with its own checkpoints")
    parser.add_argument("--validate", type=float, help="seconds for which rank 0 computes alone, once")
    job = Job(parser.parse_args())
    job.with_goodput() if job.args.saving == "goodput" else job.with_own_checkpoints()
    os._exit(0)  # which saves the interpreter's slow shutdown
