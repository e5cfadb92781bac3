"""Recovery of a compiled transformer with 3 s of set-up, beside torchrun and NVRx's restart in process.

Targets: an exception or a rollback in under 1 s, 20 times faster than torchrun and ahead of NVRx. A drain pauses for
under 1 s, and loses no step. SIGKILL is 3 times faster than torchrun. A lost node, less its detection, takes at most
1.3 times a SIGKILL, although its spare has no compiler cache. With no faults, in place costs under 1% more than warm.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks import ONLINE
from benchmarks.launchers import Launch
from benchmarks.outside import TIMEOUT, Step, Steps, command, print_table, running
from benchmarks.turns import compare, paused
from goodput.drill.faults import signal_tree
from goodput.harness.agent.compiler_caches import default_folders
from goodput.store.run_dir import RunDir
from goodput.store.status import read_cluster_status

_SCRIPT, _TRIALS = "compiled_job.py", 5
_NVRX = Path(__file__).parent.parent / ".peers" / "NVRx"
_FAULTS = {"exception": signal.SIGUSR2, "rollback": signal.SIGWINCH, "SIGKILL": signal.SIGKILL}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def back_at_work(job: Steps, fault: Callable[[list[Step]], object], timeout: float = TIMEOUT) -> tuple[float, int]:
    """The seconds until both ranks have finished a step of a later attempt, and the steps lost."""
    before, began = job.run_for(60), time.monotonic()
    fault(before)
    old, reached, new = {step.pid for step in before}, before[0].number, dict[int, Step]()
    while len(new) < 2:
        if (step := job.next_step(timeout)).pid in old:
            reached = max(reached, step.number)
        else:
            new.setdefault(step.rank, step)
    return step.at - began, reached + 1 - new[0].number


def signal_a_rank(job: Steps, number: int, trial: int, timeout: float = TIMEOUT) -> float:
    """The ranks take turns, since a node that fails three times in a row is replaced."""
    return back_at_work(job, lambda ranks: os.kill(ranks[1 - trial % 2].pid % 2**32, number), timeout)[0]


def strike(job: Steps, number: int) -> float:
    return median(signal_a_rank(job, number, trial) for trial in range(_TRIALS))


def on_one_node(launcher: str, saving: str, faults: list[str], *flags: str) -> dict[str, float]:
    with running(launcher, saving, *flags, script=_SCRIPT) as job:
        job.run_for(300)  # by which the fork server has caught up
        return {fault: strike(job, _FAULTS[fault]) for fault in faults}


@contextlib.contextmanager
def under_nvrx(spares: int = 0) -> Iterator[Launch]:
    """Its wheel is for Python 3.12, but all that is used here is plain Python."""
    if not (_NVRX / "nvidia_resiliency_ext").exists():
        pip = [sys.executable, "-m", "pip", "--quiet"]
        wheel = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_39_x86_64"]
        subprocess.run([*pip, "install", f"--target={_NVRX}", "defusedxml", "httpx"], check=True, env=ONLINE)
        subprocess.run(
            [*pip, "download", *wheel, f"--dest={_NVRX}", "nvidia-resiliency-ext==0.7.0"], check=True, env=ONLINE
        )
        with zipfile.ZipFile(next(_NVRX.glob("*.whl"))) as packed:
            packed.extractall(_NVRX)
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Launch(Path(name))) as job:
        common = {
            "WORLD_SIZE": str(2 + spares),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "PYTHONPATH": str(_NVRX),
        }
        for rank in map(str, range(2 + spares)):
            job.start(
                [sys.executable, Path(__file__).with_name(_SCRIPT), name, "--saving=nvrx"], common | {"RANK": rank}
            )
        yield job


def nvrx() -> float:
    """It has no way to abort a gloo collective, so a rank may stay in one. Such a trial is not held against it."""
    times: list[float] = []
    for _ in range(_TRIALS):
        try:
            with under_nvrx() as job:
                while len(times) < _TRIALS:
                    times.append(signal_a_rank(job, signal.SIGUSR2, len(times), timeout=10))
            break
        except TimeoutError:
            print(f"NVRx did not come back from trial {len(times) + 1}, and is launched again", flush=True)
    return median(times)


@contextlib.contextmanager
def with_spares(*more: str) -> Iterator[tuple[Launch, RunDir]]:
    """Two nodes of one rank, and two spares whose compiler caches are empty file systems of their own."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Launch(folder := Path(name))) as job:
        flags = ["--restart=in-place", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        flags += more
        cache = default_folders({})["TORCHINDUCTOR_CACHE_DIR"]
        empty_cache = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o mode=700 none "$0" && exec "$@"', cache]
        for node in range(4):
            words = command(
                "goodput", folder, [*flags, f"--node-rank={node}", f"--node-name=n{node}"], "goodput", script=_SCRIPT
            )
            job.start([*empty_cache * (node >= 2), *words], {"GOODPUT_SNAPSHOT_DIR": f"/dev/shm/{folder.name}"})
        run_dir = RunDir(folder / "run")
        while job.run_for(100) and len(read_cluster_status(run_dir).warm) < 2:
            pass
        job.run_for(500)
        yield job, run_dir
    shutil.rmtree(f"/dev/shm/{folder.name}", ignore_errors=True)


def on_several_nodes() -> list[list[str]]:
    with with_spares() as (job, run_dir):
        kill = strike(job, signal.SIGKILL)
        loss, _ = back_at_work(job, lambda _: signal_tree(job.processes[1].pid, signal.SIGKILL))
        job.run_for(60)
        loss -= (run_dir.read_accounting().incidents[-1].seconds or {})["detection"]
        last = job.run_for(60)
        job.start([sys.executable, "-m", "goodput", "drain", run_dir.path, "n2"])
        while (step := job.next_step()).pid in {each.pid for each in last}:
            last[step.rank] = step
    pause, lost = step.at - max(each.at for each in last), last[0].number + 1 - step.number
    return [
        ["A drain: the pause", "", "", "", f"{pause:.2f} s, {lost} steps lost"],
        ["SIGKILL, on two nodes", "", "", "", f"{kill:.2f} s"],
        ["A lost node, less its detection", "", "", "", f"{loss:.2f} s, {loss / kill:.2f}x that"],
    ]


def with_no_faults() -> str:
    with contextlib.ExitStack() as stack:
        jobs = []
        for mode in ("warm", "in-place"):
            job = stack.enter_context(running("goodput", "goodput", f"--restart={mode}", script=_SCRIPT))
            job.run_for(300)
            jobs.append(stack.enter_context(paused(job, [job.process.pid])))
        return compare(jobs[0], jobs[1], turns_in_a_block=10).slower


def main() -> None:
    torchrun = on_one_node("torchrun", "own", ["exception", "SIGKILL"])
    torchrun["rollback"] = torchrun["exception"]  # a script that sees a NaN can only raise
    peer = {"exception": nvrx()}
    warm, in_place = (
        on_one_node("goodput", "goodput", list(_FAULTS), f"--restart={mode}") for mode in ("warm", "in-place")
    )

    def cell(times: dict[str, float], fault: str) -> str:
        return f"{times[fault]:.2f} s, {torchrun[fault] / times[fault]:.1f}x" if fault in times else ""

    print_table(
        [f"To the next step, median of {_TRIALS}", "torchrun", "NVRx", "goodput, warm", "goodput, in place"],
        *(
            [fault, f"{torchrun[fault]:.2f} s", *(cell(each, fault) for each in (peer, warm, in_place))]
            for fault in _FAULTS
        ),
        *on_several_nodes(),
        ["No faults: slower than warm", "", "", "", with_no_faults()],
    )


if __name__ == "__main__":
    main()
