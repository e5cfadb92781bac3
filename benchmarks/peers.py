"""The same job and the same faults under each launcher, timed from outside.

Targets: with a kill every 8 s, 95% of the time goes into kept steps, and our report agrees within one point.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import mean, median
from unittest import mock

from benchmarks import failover
from benchmarks.launchers import PACKAGES, Launch, install, launched
from benchmarks.outside import TIMEOUT, Step, print_table
from benchmarks.turns import STEADY_HEAP, compare, paused
from goodput.drill.faults import signal_tree
from goodput.store.run_dir import RunDir

PEERS = ["torchrun + DCP", "DLRover", "torchft", "goodput"]
KILLS, KILL_EVERY, HANG_TIMEOUT, BALLAST = 9, 8.0, 10.0, 256
_GIVE_UP = 45.0
# Peers listen on every address, and some export telemetry. Nor must they find each other's shared memory.
# `ip netns` needs a /run that it may write to.
_ISOLATED = 'ip link set lo up; hostname localhost; mount -t tmpfs none /dev/shm; mount -t tmpfs none /run; exec "$@"'

Cells = dict[str, str]


def at_full_strength(job: Launch, steps: int) -> list[Step]:
    """The newest step of each rank, once both have taken this many."""
    seen: dict[int, list[Step]] = {0: [], 1: []}
    while min(map(len, seen.values())) < steps:
        step = job.next_step()
        seen[step.rank].append(step)
    return [seen[0][-1], seen[1][-1]]


def under_kills(peer: str) -> Cells:
    rng, steps, kills = random.Random(0), list[Step](), list[tuple[float, int]]()
    with launched(peer, HANG_TIMEOUT) as job:
        newest = at_full_strength(job, 1)
        began = time.monotonic()
        due = began + KILL_EVERY / 2
        while (step := job.next_step()).at < began + KILLS * KILL_EVERY:
            steps.append(step)
            newest[step.rank] = step
            if step.at > due and step.rank == len(kills) % 2:
                time.sleep(rng.uniform(0, 0.02))  # anywhere in the next step
                kills.append((time.monotonic(), step.pid))
                os.kill(step.pid, signal.SIGKILL)
                due += KILL_EVERY
        own = ""
        if peer == "goodput":
            job.processes[0].terminate()
            job.processes[0].wait()
            seconds = RunDir(job.folder / "run").read_accounting().seconds()
            training = sum(seconds.values()) - seconds["startup"] - seconds["waiting"] - seconds["other"]
            # From outside, a kept step's length includes all that it waited for.
            in_steps = sum(seconds[category] for category in ("productive", "data", "checkpoint", "straggler"))
            own = f" (its report: {in_steps / training:.1%}, or {seconds['productive'] / training:.1%} productive)"
    recoveries, lost = [], []
    for at, pid in kills:
        before = [step for step in steps if step.at < at]
        if back := next((s for s in steps if s.at > at and s.pid not in {each.pid for each in before} | {pid}), None):
            recoveries.append(back.at - at)
            lost.append(max(before[-1].number + 1 - back.number, 0))
    kept, seconds_kept = in_kept_steps(steps, [at for at, _ in kills])
    return {
        "SIGKILL to the next step at full strength": f"{median(recoveries):.2f} s",
        "Steps lost in a crash": f"{mean(lost):.1f}",
        "A kill every 8 s: time in kept steps": f"{seconds_kept / 2 / (KILLS * KILL_EVERY):.1%}{own}",
        "A kill every 8 s: kept steps a second": f"{kept / 2 / (KILLS * KILL_EVERY):.1f}",
    }


def in_kept_steps(steps: Sequence[Step], kills: Sequence[float]) -> tuple[int, float]:
    """Over both ranks. A step that follows a start, or spans a kill, counts for a usual one's time."""
    lengths: dict[int, dict[int, float | None]] = defaultdict(dict)
    for rank in (0, 1):
        for before, step in pairwise(each for each in steps if each.rank == rank):
            if step.pid != before.pid:
                lengths[rank] = {number: each for number, each in lengths[rank].items() if number < step.number}
            plain = step.pid == before.pid and not any(before.at < at < step.at for at in kills)
            lengths[rank][step.number] = step.at - before.at if plain else None
    every = [each for by_number in lengths.values() for each in by_number.values()]
    usual = median(each for each in every if each is not None)
    return len(every), sum(usual if each is None else each for each in every)


def after_a_hang(peer: str) -> Cells:
    with launched(peer, HANG_TIMEOUT) as job:
        ranks, began = at_full_strength(job, 100), time.monotonic()
        (job.folder / f"hang-{ranks[1].pid}").touch()
        cell = f"none in {_GIVE_UP:.0f} s"
        with contextlib.suppress(TimeoutError):
            while (step := job.next_step(_GIVE_UP)).at < began + _GIVE_UP:
                if step.pid not in (ranks[0].pid, ranks[1].pid) and step.rank == 1:
                    cell = f"{step.at - began:.1f} s"
                    break
                if step.at > began + 1 and "half" not in cell:
                    cell = f"{step.at - began:.1f} s, at half strength"
    return {f"A rank hangs, with timeouts of {HANG_TIMEOUT:.0f} s: to the next step": cell}


def after_a_node_is_lost(peer: str) -> Cells:
    title = "A node loses power: to the next step"
    if peer != "torchft":
        cost = failover.measure(peer.split()[0], lambda cluster: cluster.power_off("n2"))
        return {title: f"{cost[0]:.1f} s" if cost else f"none in {TIMEOUT} s"}
    with launched(peer, HANG_TIMEOUT) as job:  # it needs no new node to go on
        at_full_strength(job, 100)
        began = time.monotonic()
        signal_tree(job.processes[-1].pid, signal.SIGSTOP)  # as without power, no connection closes
        while (step := job.next_step()).at < began + 0.5:
            pass
        return {title: f"{step.at - began:.1f} s, at half strength"}


def saving(peer: str) -> Cells:
    title = f"Saving {BALLAST} MiB stalls a step by"
    if peer == "torchft":
        return {title: "saves nothing"}
    with launched(peer, 1800, BALLAST) as job:
        at_full_strength(job, 160)
        steps = [step for step in (job.next_step() for _ in range(2 * 350)) if step.rank == 0]
    lengths = {after.number: after.at - before.at for before, after in pairwise(steps)}
    stall = median(seconds for number, seconds in lengths.items() if number % 50 == 0) - median(lengths.values())
    return {title: f"{stall * 1000:.0f} ms"}


def without_faults(peer: str) -> Cells:
    with mock.patch.dict(os.environ, STEADY_HEAP), contextlib.ExitStack() as stack:
        jobs = []
        for name in ("torchrun", peer):  # in this order, as torchft's heartbeats would not outlast a start
            job = stack.enter_context(launched(name, 1800))
            jobs.append(stack.enter_context(paused(job, [process.pid for process in job.processes])))
        return {"No faults: slower than torchrun without saves": compare(jobs[0], jobs[1], turns_in_a_block=10).slower}


def measure(peers: list[str]) -> None:
    columns: dict[str, Cells] = {peer: {} for peer in PEERS}
    tasks: list[Callable[[str], Cells]] = [under_kills, after_a_hang, after_a_node_is_lost, saving, without_faults]
    for peer in peers:
        try:
            for task in tasks:
                print(f"{peer}: {task.__name__}", file=sys.stderr)
                columns[peer] |= task(peer)
        except TimeoutError as error:
            print(f"{peer} did not run: {str(error)[-3000:]}", file=sys.stderr)
    titles = list({title: None for cells in reversed(columns.values()) for title in cells})
    print_table(["", *PEERS], *([title, *(columns[p].get(title, "did not run") for p in PEERS)] for title in titles))


def main() -> None:
    if peers := sys.argv[1:]:
        return measure(peers)
    for peer in PEERS:
        try:
            if peer in PACKAGES:
                install(peer)
            peers.append(peer)
        except subprocess.CalledProcessError as error:
            print(f"{peer} cannot be installed: {(error.stderr or b'').decode()[-1000:]}", file=sys.stderr)
    isolate = ["unshare", "--map-root-user", "--net", "--uts", "--mount", "sh", "-ec", _ISOLATED, "-"]
    subprocess.run([*isolate, sys.executable, "-m", "benchmarks.peers", *peers], check=True)
    return None


if __name__ == "__main__":
    main()
