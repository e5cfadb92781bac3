"""A job whose state grows with `--layers`, as a plain loop or under a framework. It saves for itself under torchrun."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import goodput

parser = argparse.ArgumentParser()
parser.add_argument("framework", choices=["plain", "trainer", "lightning"])
parser.add_argument("--layers", type=int, required=True)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--attach", action="store_true")
args = parser.parse_args()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(args.width, args.width) for _ in range(args.layers))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.stack([layer(x) for layer in self.layers]).square().mean()}


def plain(model: nn.Module) -> None:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    began = time.monotonic()
    steps = goodput.attach(state).steps(args.steps) if args.attach else range(args.steps)
    Path("attached").write_text(str(time.monotonic() - began))
    for _ in steps:
        model(torch.randn(4, args.width))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    if not args.attach and dist.get_rank() == 0:
        with Path("own.pt").open("wb") as file:
            torch.save({name: each.state_dict() for name, each in state.items()}, file)
            os.fsync(file.fileno())
    dist.destroy_process_group()


def trainer(model: nn.Module) -> None:
    from transformers import Trainer, TrainingArguments

    from goodput.integrations.huggingface import attach

    saving = "no" if args.attach else "steps"
    settings = TrainingArguments("own", max_steps=args.steps, save_strategy=saving, use_cpu=True, ddp_backend="gloo")
    its: Any = Trainer(model, settings, train_dataset=[{"x": row} for row in torch.randn(512, args.width)])
    (attach(its) if args.attach else its).train()


def lightning(model: nn.Module) -> None:
    from lightning.pytorch import LightningModule, Trainer

    from goodput.integrations.lightning import Goodput

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: torch.Tensor) -> Any:
            return self.model(batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), foreach=True)

    rows: Any = torch.randn(512, args.width)
    its = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=args.steps,
        logger=False,
        enable_checkpointing=not args.attach,
        callbacks=[Goodput()] if args.attach else [],
    )
    its.fit(Module(), torch.utils.data.DataLoader(rows, batch_size=4))


torch.manual_seed(0)
{"plain": plain, "trainer": trainer, "lightning": lightning}[args.framework](Model())
