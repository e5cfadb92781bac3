"""A compiled transformer with 3 s of set-up, under DDP. It tells a pipe of each step, and raises at SIGUSR2."""

import argparse
import gc
import os
import signal
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

WIDTH, LENGTH, WORDS = 64, 32, 256

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--saving", choices=["none", "own", "goodput", "nvrx"], required=True)
parser.add_argument("--steps", type=int, default=10**9)
args = parser.parse_args()
faults: list[int] = []
for number in (signal.SIGUSR2, signal.SIGWINCH):  # an exception, and weights that are no longer finite
    signal.signal(number, lambda number, _: faults.append(number))
pipe, checkpoint = os.open(args.folder / "steps", os.O_WRONLY), args.folder / "checkpoint.pt"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        result: Tensor = x + self.mlp(x)
        return result


set_up_until = time.thread_time() + 3
while time.thread_time() < set_up_until:
    sum(range(10_000))
torch.manual_seed(0)
network = nn.Sequential(nn.Embedding(WORDS, WIDTH), *(Block() for _ in range(4)), nn.Linear(WIDTH, WORDS))
network.compile()
optimizer = torch.optim.AdamW(network.parameters())


def train(model: nn.Module) -> Tensor:
    tokens = torch.randint(WORDS, (8, LENGTH))
    if faults and faults[-1] == signal.SIGWINCH:
        faults.pop()
        next(network.parameters()).detach().fill_(float("nan"))
    loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    if faults and faults.pop():
        raise RuntimeError(f"injected at {time.monotonic()}")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def tell(step: int, start: int) -> None:
    """The benchmark tells a restart by the first number, for which a process that is kept gives its attempt too."""
    os.write(pipe, f"{os.getpid() + (start << 32)} {dist.get_rank()} {step}\n".encode())


def with_own_checkpoints(start: int = 0) -> None:
    model, first = nn.parallel.DistributedDataParallel(network), 0
    optimizer.zero_grad()
    if checkpoint.exists():
        first, weights, moments = torch.load(checkpoint)
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(first, args.steps):
        train(model)
        tell(step, start)
        if args.saving != "none" and dist.get_rank() == 0 and (step + 1) % 50 == 0:
            torch.save((step + 1, network.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").rename(checkpoint)


def note_tensors(model: nn.parallel.DistributedDataParallel) -> None:
    """The bytes of all this process's tensors, as a share of those of the weights and AdamW's two moments."""
    from goodput import torch_private

    tensors = [each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter) and not each.is_meta]
    storages = [each.untyped_storage() for each in (*tensors, *torch_private.bucket_buffers(model))]
    held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    (note := args.folder / "tensors.tmp").write_text(str(held / (3 * sum(p.nbytes for p in network.parameters()))))
    note.rename(args.folder / "tensors")


def with_goodput() -> None:
    import goodput

    model = nn.parallel.DistributedDataParallel(network)
    signal.signal(signal.SIGPROF, lambda *_: note_tensors(model))
    run = goodput.attach({"model": model, "optimizer": optimizer})
    for step in run.steps(args.steps):
        with run.recoverable():
            run.record(loss=train(model))
            if not run.rehearsing:
                tell(step, run.attempt)


def with_nvrx() -> None:
    """At its best: short intervals, no garbage to collect, and help in closing gloo's sockets."""
    from nvidia_resiliency_ext import inprocess  # type: ignore[import-not-found]

    rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
    store = dist.TCPStore("127.0.0.1", port + 2, None, rank == 0, multi_tenant=True)

    def attempt(wrapper: Any = None) -> None:
        own = dist.PrefixStore(str(wrapper.iteration), store)
        dist.init_process_group("gloo", store=own, rank=int(os.environ["RANK"]), world_size=2)
        try:
            with_own_checkpoints(wrapper.iteration)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            gc.freeze()
            raise

    attempt.__annotations__["wrapper"] = inprocess.CallWrapper
    polls = {
        f"{name}_interval": timedelta(seconds=0.02)
        for name in ("monitor_thread", "monitor_process", "progress_watchdog")
    }
    options: dict[str, Any] = {"store_kwargs": {"port": port + 1}, "last_call_wait": timedelta(seconds=0.001), **polls}
    if os.environ["WORLD_SIZE"] != "2":  # the others have set up, and are idle until a rank dies
        ranks = inprocess.rank_assignment
        options["rank_assignment"] = inprocess.Compose(ranks.MaxActiveWorldSize(2), ranks.ShiftRanks())
    gc.collect()
    gc.freeze()
    inprocess.Wrapper(**options)(attempt)()


if args.saving == "nvrx":
    with_nvrx()
else:
    dist.init_process_group("gloo")
    with_goodput() if args.saving == "goodput" else with_own_checkpoints()
