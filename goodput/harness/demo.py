"""`goodput demo`: a real job on two nodes and a spare, all on this machine, which loses a worker and then a node."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from goodput.checkpoint.memory import SHARED_MEMORY
from goodput.console import say
from goodput.harness.spawn.descendants import die_with_parent
from goodput.rundir import RunDir
from goodput.status import read_roster

_SCRIPT = Path(__file__).parent.parent / "examples" / "byte_gpt.py"
_NODES = 2


def run_demo(run_dir: RunDir, steps: int, data: Path | None, spares: int) -> int:
    """Returns the job's exit code."""
    script = [str(_SCRIPT), f"--steps={steps}", *([f"--data={data}"] if data else [])]
    with contextlib.ExitStack() as stack:
        where = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
        memory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="goodput-demo-", dir=where)))
        # Ctrl-C reaches the agents by itself, and they save and stop.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
        port = _free_port()
        agents = {
            f"n{seat + 1}": stack.enter_context(_start_agent(seat, port, run_dir, memory, script))
            for seat in range(_NODES + spares)
        }
        leader, victim = agents["n1"], agents["n2"]

        def when(condition: Callable[[], object]) -> bool:
            while leader.poll() is None and not condition():
                time.sleep(0.1)
            return leader.poll() is None

        def past(step: int) -> bool:
            books = run_dir.read_books()
            return books.status == "running" and books.step >= max(step, 1) and len(read_roster(run_dir).nodes) > 1

        if when(lambda: past(steps // 3)) and (worker := _cold_worker(victim)):
            say(f"demo: killing the worker on n2 (pid {worker.pid})")
            worker.kill()
        if spares and when(lambda: past(2 * steps // 3) and run_dir.read_books().attempts > 1):
            say("demo: cutting n2's power: its agent, its worker and its memory all go")
            victim.kill()
            victim.wait()
            shutil.rmtree(memory / "n2", ignore_errors=True)
        return leader.wait()


def _start_agent(seat: int, port: int, run_dir: RunDir, memory: Path, script: list[str]) -> subprocess.Popen[bytes]:
    name = f"n{seat + 1}"
    flags = {
        "nnodes": _NODES,
        "node-rank": seat,
        "node-name": name,
        "master-port": port,
        "run-dir": run_dir.path,
        "snapshot-dir": memory / name,
    }
    # The user's own settings are for their own jobs.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GOODPUT_", "PET_", "SLURM"))}
    environment = inherited | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONWARNINGS": "ignore:Failed to initialize NumPy",  # which torch can do without, and so can we
    }
    command = [sys.executable, "-m", "goodput", "run", *(f"--{flag}={value}" for flag, value in flags.items())]
    return subprocess.Popen([*command, *script], env=environment, preexec_fn=die_with_parent)  # noqa: PLW1509


def _cold_worker(agent: subprocess.Popen[bytes]) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return next((p for p in psutil.Process(agent.pid).children(recursive=True) if "worker" in p.cmdline()), None)
    return None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    return port
