"""MFU, the kernels, what goodput's settings and profiles cost a step, and the tests that need a card."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from benchmarks import kernels
from benchmarks.gpu.jobs import run_job, step_times
from benchmarks.gpu.table import Options, row
from benchmarks.gpu.transformer_job import ON_A_CPU, ON_A_GPU
from goodput.store.run_dir import RunDir


def mfu(options: Options) -> None:
    sizes = ON_A_GPU if options.has_gpu else ON_A_CPU
    folder = run_job("goodput", [], "transformer_job.py", [], ranks=1)
    accounting = RunDir(folder / "run").read_accounting()
    flops, reported = accounting.work.flops(), accounting.goodput().program
    assert flops and flops.peak and reported, "the report has no MFU"
    # A layer has 12 square matrices' worth of weights. Attention adds two products over the sequence.
    weights = sizes.layers * 12 * sizes.width**2 + sizes.width * sizes.words
    per_step = (6 * weights + 12 * sizes.layers * sizes.width * sizes.length) * sizes.length * sizes.batch
    times = step_times(folder, 0)
    by_hand = per_step * (len(times) - 1) / (times[-1] - times[0]) / flops.peak
    row("MFU of a transformer", f"{reported:.1%}", f"by hand, on the script's clock: {by_hand:.1%}", "within 2%")
    row("Its FLOPs a step", f"{flops.total / sizes.steps:.4g}", f"by hand: {per_step:.4g}", "within 2%")


def kernel_rates(options: Options) -> None:
    if options.has_gpu:
        rows = kernels.triton_rows(torch.device("cuda", 0), 4 << 30, 8192)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        rows = kernels.triton_rows(torch.device("cpu"), 2 << 20, 256)
    for name, rate, beside, ratio in rows:
        row(name, f"{rate}, {ratio}", beside, "85%")


def _small_kernels(options: Options) -> tuple[nn.Module, Callable[[Callable[..., torch.Tensor]], float]]:
    """A model whose step is all launches, and what times that step."""
    device = torch.device("cuda" if options.has_gpu else "cpu")
    layers = [nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(20 if options.has_gpu else 1)]
    batch = torch.ones(64, 512, device=device)
    return nn.Sequential(*layers).to(device), lambda call: kernels.seconds(lambda: call(batch).sum().backward(), device)


def launcher(options: Options) -> None:
    model, step_seconds = _small_kernels(options)
    default, ours = (
        step_seconds(torch.compile(model, options={"use_static_cuda_launcher": is_static}))
        for is_static in (True, False)
    )
    name = "Compiled steps of small kernels with Triton's launcher, as in place"
    row(name, f"{ours / default - 1:+.0%}", f"with Inductor's: {default * 1000:.2f} ms a step")


def profile(options: Options) -> None:
    model, step_seconds = _small_kernels(options)
    before = step_seconds(model)
    with torch.profiler.profile():
        during = step_seconds(model)
    after = step_seconds(model)
    beside = f"before: {before * 1000:.2f} ms a step"
    row("Steps of small kernels during a profile", f"{during / before - 1:+.0%}", beside)
    row("Those steps after it has ended", f"{after / before - 1:+.1%}", beside, "none")


_ON_A_CARD = ("tests/jobs/gpu/test_on_a_card.py", "tests/jobs/gpu/test_standbys_on_a_card.py")


def tests(_: Options) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *_ON_A_CARD]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[2])
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    row("The tests that need a card", done.stdout.strip().rpartition("\n")[2], "", "all pass")
    sys.exit(done.returncode)
