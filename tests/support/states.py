"""A small awkward model in every parallel layout, and ways to compare states."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import goodput


class Net(nn.Module):
    """Its 7 and 10 rows shard unevenly, `gate` leaves some ranks an empty shard, and `head` is tied."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)) for _ in range(2))
        self.gate = nn.Linear(6, 1)
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(6))

    def forward(self, tokens):
        hidden = self.embed(tokens) * self.scale
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden * self.gate(hidden))


def build(layout, seed=0, optimizer=torch.optim.AdamW):
    """`layout` is words joined by "+": ddp, zero, fsdp, hsdp, tp, ac, compile; or "plain"."""
    words, size = layout.split("+"), dist.get_world_size() if dist.is_initialized() else 1
    torch.manual_seed(seed)
    model, mesh = Net(), None
    if "tp" in words:
        both = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        for block in model.blocks:
            parallelize_module(block, both["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = both["dp"]
    if "hsdp" in words:
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    if "ac" in words:
        model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    if "compile" in words:
        model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    if "fsdp" in words or "hsdp" in words:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh or init_device_mesh("cpu", (size,)))
    if "ddp" in words:
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=size > 2)
        model = torch.compile(model, backend="eager") if "compile" in words else model
    if "zero" in words:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(model.parameters(), optimizer, lr=0.01)
    return model, optimizer(model.parameters(), lr=0.01)


def train(layout, run_dir, steps, seed=0, optimizer=torch.optim.AdamW, **options):
    """Attach, train up to `steps`, and return the whole state by parameter name."""
    model, optimizer = build(layout, seed, optimizer)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    run = goodput.attach({"model": model, "optimizer": optimizer, "schedule": schedule}, run_dir=run_dir, **options)
    for _ in run.steps(steps):
        optimizer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            model(torch.randint(7, (5,))).square().mean().backward()
        optimizer.step()
        schedule.step()
    return whole_state(model, optimizer)


def whole_state(model, optimizer):
    """Gathered by torch's own collectives, and so independent of what is under test."""

    def plain(name):
        return ".".join(p for p in name.split(".") if p not in ("module", "_orig_mod", "_checkpoint_wrapped_module"))

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    inner = getattr(optimizer, "optim", optimizer)
    state = {
        plain(name): {field: whole(value) for field, value in sorted(inner.state[parameter].items())}
        for name, parameter in model.named_parameters()
        if parameter in inner.state
    }
    if inner is not optimizer:
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, state)
        state = {name: fields for part in parts for name, fields in part.items()}
    weights = {plain(name): whole(tensor) for name, tensor in model.state_dict().items()}
    return {"model": weights, "state": state, "lr": optimizer.param_groups[0]["lr"]}


def assert_same(found, expected, where="state"):
    """Equal in type and in every bit."""
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        one, other = (t.detach().clone(memory_format=torch.contiguous_format).reshape(-1) for t in (found, expected))
        assert not one.numel() or torch.equal(one.view(torch.uint8), other.view(torch.uint8)), where
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(found), len(found)) == (type(expected), len(expected)), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert (type(found), repr(found)) == (type(expected), repr(expected)), where
