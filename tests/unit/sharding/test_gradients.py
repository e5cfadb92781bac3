"""A step that uses the last step's `DTensor` gradients, and then drops them, finds them after a resume."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import goodput
from tests.support.ranks import on_ranks
from tests.support.saving import stored_files
from tests.support.states import assert_same

STEPS = 6
READS = {
    "method": lambda gradients: sum(each.full_tensor().abs().sum() for each in gradients),
    "function": lambda gradients: sum(torch.sum(input=each).full_tensor() for each in gradients),
    "operator": lambda gradients: sum((each * each).sum().full_tensor() for each in gradients),
    "shard": lambda gradients: sum(each.to_local().abs().sum() for each in gradients),
    "list": lambda gradients: nn.utils.get_total_norm(gradients).full_tensor(),
    "compiled": lambda gradients: torch.compile(total, backend="aot_eager")(gradients).full_tensor(),
}


def total(gradients):
    return sum(each.abs().sum() for each in gradients)


def train(run_dir, layout, use, steps):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    if layout == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = goodput.attach({"model": model, "optimizer": optimizer}, run_dir=run_dir)
    for _ in run.steps(steps):
        last = [each.grad for each in model.parameters() if each.grad is not None]
        scale = 1 + READS[use](last) if last and use in READS else 1
        if use == "added to":
            model(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()
        optimizer.zero_grad()
        (scale * model(torch.randn(3, 4)).square().mean()).backward()
        optimizer.step()
    assert {type(each) for each in last} == {DTensor}
    return [each.detach().full_tensor() for each in model.parameters()]


def each_use(folder):
    found = {}
    for layout in "fsdp", "tensor":
        for use in *READS, "added to", "dropped":
            unbroken = train(folder / f"{layout} {use} unbroken", layout, use, STEPS)
            train(folder / f"{layout} {use}", layout, use, 3)
            found[layout, use] = unbroken, train(folder / f"{layout} {use}", layout, use, STEPS)
    return found


def test_they_are_saved_only_if_the_next_step_uses_them(tmp_path):
    found, _ = on_ranks(2, each_use, tmp_path)
    for (layout, use), (unbroken, resumed) in found.items():
        files = stored_files(tmp_path / f"{layout} {use}/checkpoints/step-{STEPS}").values()
        is_stored = any(key.startswith("goodput:gradients.") for file in files for key in file.chunks)
        assert is_stored == (use != "dropped"), (layout, use)
        assert_same(resumed, unbroken)


def test_watched_gradients_get_the_same_kernels_as_others(alone, monkeypatch):
    """Otherwise a norm would round differently in the second step of a process, on a GPU."""
    calls = []
    norms = torch._foreach_norm
    monkeypatch.setattr(torch, "_foreach_norm", lambda *args: calls.append(args) or norms(*args))
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in goodput.attach({"model": model, "optimizer": optimizer}).steps(3):
        if step:
            nn.utils.get_total_norm([each.grad for each in model.parameters()])
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    assert len(calls) == 2
