"""What a sleeping standby holds of a GPU, how long it takes to wake, and what a kill costs with one."""

import sys
import time
from pathlib import Path

import torch

from benchmarks.gpu.faulty_job import FAULTS, SAVE_EVERY
from benchmarks.gpu.jobs import JobFailedError, run_job, show_output, step_times
from benchmarks.gpu.table import Options, row
from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.sharding import World
from goodput.harness.worker.standby.tensors import SleepingTensors
from goodput.store.run_dir import RunDir
from goodput.utils.values import format_size

_SCRIPT = "faulty_job.py"


def sleep_and_wake(*, has_gpu: bool) -> None:
    """Of weights and AdamW's moments, 3 GiB on a GPU."""
    width = 4096 if has_gpu else 256
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16))).to("cuda" if has_gpu else "cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    model(next(model.parameters()).detach()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = AttachedState({"model": model, "optimizer": optimizer}, World.current())
    size = format_size(sum(each.nbytes for each in state.capture().tensors.values()))
    tensors = SleepingTensors(state)
    tensors.release()
    held = f"{format_size(torch.cuda.memory_reserved())} in torch's allocator" if has_gpu else "no GPU"
    row(f"A sleeper's GPU memory, of a state of {size}", held, "", "under 5%")
    began = time.monotonic()
    tensors.allocate()
    if has_gpu:
        torch.cuda.synchronize()
    row("Its time to wake, before the restore", f"{(time.monotonic() - began) * 1000:.0f} ms")


def _after_the_kill(folder: Path) -> float:
    began = float((folder / "kill").read_text())
    return min(at for at in step_times(folder, FAULTS["kill"][1]) if at > began) - began


def _kill_with_one(mode: str, beside: str, unbroken: Path) -> bool:
    flags = ["--standby", f"--restart={mode}", f"--snapshot-every={SAVE_EVERY}"]
    try:
        folder = run_job("goodput", flags, _SCRIPT, ["--saving=goodput", "--faults", "kill", "--awaits-standbys"])
    except JobFailedError as error:
        row(f"A kill with a standby, {mode}", str(error), beside)
        return False
    weights = [[torch.load(each / f"weights-{rank}") for each in (folder, unbroken)] for rank in (0, 1)]
    checks = {
        "NOT bit-identical": all(torch.equal(*pair) for both in weights for pair in zip(*both, strict=True)),
        "NO standby was used": [each.standby for each in RunDir(folder / "run").read_accounting().incidents] == [True],
    }
    if wrongs := [wrong for wrong, holds in checks.items() if not holds]:
        show_output(folder)
    cell = f"{_after_the_kill(folder):.2f} s; {'; '.join(wrongs) or 'bit-identical'}"
    row(f"A kill with a standby, {mode}", cell, beside, "faster")
    if (noted := folder / "sleepers").exists():
        row(
            f"A sleeper's GPU memory with its context, {mode}", format_size(max(int(noted.read_text()), 0)), "", "2 GiB"
        )
    return not wrongs


def standbys(options: Options) -> None:
    sleep_and_wake(has_gpu=options.has_gpu)
    if options.has_gpu:
        torch.cuda.empty_cache()
    unbroken = run_job("goodput", [], _SCRIPT, ["--saving=goodput"])
    theirs = run_job("torchrun", [], _SCRIPT, ["--saving=own", "--timeout=60", "--faults", "kill"])
    beside = f"torchrun: {_after_the_kill(theirs):.2f} s"
    sys.exit(not all([_kill_with_one(mode, beside, unbroken) for mode in ("in-place", "warm")]))  # noqa: C419
