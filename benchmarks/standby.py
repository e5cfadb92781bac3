"""`--standby` on the compiled transformer, Megatron-LM and a `Trainer`, beside torchrun and NVRx with an idle rank.

Targets, to the next step: after SIGKILL in place, 40 times faster than torchrun and twice as fast as NVRx; warm, 10
times faster than torchrun; after a lost node, less its detection, 25 times faster than torchrun's SIGKILL. With a kill
every 30 s, 97% of the time is in kept steps. With no faults the ranks use under 1% more CPU time than under torchrun,
and the first step is no later. A sleeping standby uses no CPU time, and has under 5% of the state's size in tensors.
"""

import argparse
import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import psutil

from benchmarks import stacks
from benchmarks.in_place import back_at_work, signal_a_rank, under_nvrx, with_spares
from benchmarks.launchers import Launch
from benchmarks.outside import TIMEOUT, Step, Steps, launcher_command, print_table, running
from benchmarks.peers import in_kept_steps
from benchmarks.turns import STEADY_HEAP, STEPS_IN_A_TURN, paused
from goodput.drill.faults import signal_tree
from goodput.store.run_dir import RunDir
from goodput.store.status import read_cluster_status

_SCRIPT = "compiled_job.py"
_MODES = ("in-place", "warm")
_KILL_EVERY = 30.0
_SETTLED = 1.5  # seconds, in which a standby that has yet to rehearse would have been woken for it
_TURNS = 40
_MEGATRON = "--use-distributed-optimizer --num-layers 4 --hidden-size 256 --eval-iters 0 --train-iters 20000"

Rows = Iterator[list[str]]


def until_covered(folder: Path, count: int, train: Callable[[], object]) -> None:
    """Until the job has this many standbys asleep. `train` lets it take a few steps."""
    began = since = time.monotonic()
    while time.monotonic() < since + _SETTLED:
        train()
        if sum(map(len, read_cluster_status(RunDir(folder / "run")).standbys.values())) < count:
            since = time.monotonic()
        if since > began + TIMEOUT or "given up" in (folder / "output").read_text():
            raise TimeoutError(f"no standbys:\n{(folder / 'output').read_text()}")


def used_standbys(folder: Path) -> None:
    incidents = [each for each in RunDir(folder / "run").read_accounting().incidents if each.restart]
    if not all(each.standby for each in incidents):
        raise RuntimeError(f"a restart had no standby:\n{(folder / 'output').read_text()}")


def kills(trials: int, mode: str | None, script: str = _SCRIPT) -> float:
    """Under torchrun if `mode` is None."""
    how = ("goodput", "goodput", "--standby", f"--restart={mode}") if mode else ("torchrun", "own")
    with running(*how, script=script) as job:
        times = []
        for trial in range(trials):
            job.run_for(60)
            if mode:
                until_covered(job.folder, 2, lambda: job.run_for(10))
            times.append(signal_a_rank(job, signal.SIGKILL, trial))
        if mode:
            job.run_for(60)
            used_standbys(job.folder)
    return median(times)


def nvrx(trials: int) -> float | None:
    """A kill uses up its spare rank, and rank 0 has its store. It cannot abort gloo, and may stay in a collective."""
    times = []
    for _ in range(2 * trials):
        with contextlib.suppress(TimeoutError), under_nvrx(spares=1) as job:
            times.append(signal_a_rank(job, signal.SIGKILL, 0, timeout=60))
        if len(times) == trials:
            break
    return median(times) if times else None


def lost_node() -> float:
    with with_spares("--standby") as (job, run_dir):
        until_covered(job.folder, 4, lambda: job.run_for(10))
        seconds, _ = back_at_work(job, lambda _: signal_tree(job.processes[1].pid, signal.SIGKILL))
        job.run_for(60)
        used_standbys(job.folder)
        return seconds - (run_dir.read_accounting().incidents[-1].seconds or {})["detection"]


def megatron(trials: int, *, has_standbys: bool) -> float:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, contextlib.closing(Launch(folder := Path(name))) as job:
        flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=99"]
        flags += ["--auto-attach", "--standby"] if has_standbys else ["--monitor-interval=0.1"]
        more = [*_MEGATRON.split(), "--save-interval", "100000" if has_standbys else "10"]
        launcher = launcher_command("goodput" if has_standbys else "torchrun", folder)
        job.start([*launcher, *flags, *stacks.COMMANDS["megatron"], *more], stacks.prepare("megatron", folder))

        def steps_of_a_new_process(old: set[int], count: int) -> list[dict[str, Any]]:
            deadline = time.monotonic() + 3 * TIMEOUT
            while time.monotonic() < deadline:
                with contextlib.suppress(ValueError):  # a line that is being written
                    notes = [each for each in stacks.notes(folder, "step") if each["rank"] and each["pid"] not in old]
                    if len(notes) >= count:
                        return notes
                time.sleep(0.5)
            raise TimeoutError(f"no step:\n{(folder / 'output').read_text()}")

        killed: set[int] = set()
        times: list[float] = []
        for _ in range(trials):
            pid = steps_of_a_new_process(killed, 14)[0]["pid"]
            if has_standbys:
                until_covered(folder, 2, lambda: time.sleep(0.2))
            began = time.time()
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
            times.append(steps_of_a_new_process(killed, 1)[0]["time"] - began)
        if has_standbys:
            used_standbys(folder)
    return median(times)


def _faster(ours: float, theirs: float | None) -> str:
    return "it never came back" if theirs is None else f"{theirs:.2f} s, {theirs / ours:.1f}x"


def after_a_kill(trials: int) -> Rows:
    torchrun = kills(trials, None)
    peer = nvrx(trials)
    in_place, warm = (kills(trials, mode) for mode in _MODES)
    yield ["SIGKILL, in place", f"{in_place:.3f} s", f"torchrun: {_faster(in_place, torchrun)}", "40x"]
    yield ["SIGKILL, in place", f"{in_place:.3f} s", f"NVRx: {_faster(in_place, peer)}", "2x"]
    yield ["SIGKILL, warm", f"{warm:.3f} s", f"torchrun: {_faster(warm, torchrun)}", "10x"]
    loss = median(lost_node() for _ in range(min(trials, 3)))
    yield ["A lost node, less its detection", f"{loss:.3f} s", f"torchrun's SIGKILL: {_faster(loss, torchrun)}", "25x"]


def on_megatron(trials: int) -> Rows:
    theirs, ours = (megatron(trials, has_standbys=each) for each in (False, True))
    yield ["SIGKILL, warm, Megatron-LM", f"{ours:.3f} s", f"torchrun: {_faster(ours, theirs)}", "10x"]


def on_a_trainer(trials: int) -> Rows:
    theirs, ours = (kills(trials, mode, "trl_job/sft.py") for mode in (None, "warm"))
    yield ["SIGKILL, warm, `Trainer`", f"{ours:.3f} s", f"torchrun: {_faster(ours, theirs)}", "10x"]


def share_in_kept_steps(job: Steps, count: int) -> float:
    steps: list[Step] = []
    times: list[float] = []
    began = time.monotonic()
    while (step := job.next_step()).at < began + count * _KILL_EVERY:
        steps.append(step)
        if step.at > began + (len(times) + 0.5) * _KILL_EVERY and step.rank == len(times) % 2:
            times.append(time.monotonic())
            os.kill(step.pid % 2**32, signal.SIGKILL)
    return in_kept_steps(steps, times)[1] / 2 / (count * _KILL_EVERY)


def under_kills(trials: int) -> Rows:
    with running("torchrun", "own", script=_SCRIPT) as job:
        job.run_for(60)
        theirs = share_in_kept_steps(job, trials)
    for mode in _MODES:
        with running("goodput", "goodput", "--standby", f"--restart={mode}", script=_SCRIPT) as job:
            until_covered(job.folder, 2, lambda: job.run_for(10))
            ours = share_in_kept_steps(job, trials)
        yield [f"A kill every 30 s, {mode}: time in kept steps", f"{ours:.1%}", f"torchrun: {theirs:.1%}", "97%"]


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


def one_launch(mode: str) -> tuple[float, list[float]]:
    """How much more CPU time our ranks take for a step; and the seconds to the first, under torchrun and under us."""
    with contextlib.ExitStack() as stack:
        starts = []
        jobs = []
        for how in (("torchrun", "none"), ("goodput", "goodput", "--standby", f"--restart={mode}")):
            job = stack.enter_context(running(*how, script=_SCRIPT))
            starts.append(job.next_step().at - job.began)
            if "--standby" in how:
                until_covered(job.folder, 2, lambda: job.run_for(10))  # noqa: B023 - it is called at once
            ranks = [psutil.Process(step.pid % 2**32) for step in job.run_for(10)]
            jobs.append((stack.enter_context(paused(job, [job.process.pid])), ranks))
        before = [sum(map(_cpu_seconds, ranks)) for _, ranks in jobs]
        for held, _ in jobs * _TURNS:
            held.take_a_turn()
        theirs, ours = (sum(map(_cpu_seconds, ranks)) - was for (_, ranks), was in zip(jobs, before, strict=True))
    return ours / theirs - 1, starts


def with_no_faults(trials: int) -> Rows:
    os.environ.update(STEADY_HEAP)
    for mode in _MODES:
        more, starts = zip(*(one_launch(mode) for _ in range(max(trials, 2))), strict=True)
        error = stdev(more) / len(more) ** 0.5
        name = f"No faults, {mode}: the ranks' CPU time in {len(more) * _TURNS * STEPS_IN_A_TURN:,} steps"
        yield [name, f"{mean(more):+.1%} ± {error:.1%}", "torchrun, saving nothing", "under +1%"]
        theirs, ours = map(median, zip(*starts, strict=True))
        yield [f"To the first step, {mode}", f"{ours:.1f} s", f"torchrun: {theirs:.1f} s", "no later"]


def with_a_core_to_spare(trials: int) -> Rows:
    def first_step(*how: str) -> float:
        with running(*how, "--nproc-per-node=1", script=_SCRIPT) as job:
            return job.next_step().at - job.began

    pairs = [(first_step("torchrun", "none"), first_step("goodput", "goodput", "--standby")) for _ in range(trials)]
    theirs, ours = map(median, zip(*pairs, strict=True))
    yield ["To the first step of one rank, warm", f"{ours:.1f} s", f"torchrun: {theirs:.1f} s", "no later"]


def asleep(_: int) -> Rows:
    for mode in _MODES:
        with running("goodput", "goodput", "--standby", f"--restart={mode}", script=_SCRIPT) as job:
            until_covered(job.folder, 2, lambda: job.run_for(10))
            everyone = psutil.Process(job.process.pid).children(recursive=True)
            sleeper = next(each for each in everyone if each.status() == psutil.STATUS_STOPPED)
            before = _cpu_seconds(sleeper)
            job.run_for(300)
            used = _cpu_seconds(sleeper) - before
            own = sleeper.memory_full_info().uss
            for number in (signal.SIGPROF, signal.SIGCONT):
                sleeper.send_signal(number)
            while not (job.folder / "tensors").exists():
                job.run_for(10)
            share = float((job.folder / "tensors").read_text())
        cell = f"{used * 1000:.0f} ms of CPU in 300 steps; {share:.1%} of the state; {own >> 20} MiB of its own"
        yield [f"A sleeping standby, {mode}", cell, "", "0 ms; under 5%"]


PARTS: dict[str, Callable[[int], Rows]] = {
    "kill": after_a_kill,
    "megatron": on_megatron,
    "trainer": on_a_trainer,
    "often": under_kills,
    "no-faults": with_no_faults,
    "first-step": with_a_core_to_spare,
    "asleep": asleep,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.standby", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--trials", type=int, default=5)
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    print_table([f"Median of {args.trials}", "With standbys", "Beside", "Target"])
    for name in args.parts or PARTS:
        for row in PARTS[name](args.trials):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
