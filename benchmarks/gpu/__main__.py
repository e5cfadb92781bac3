"""Run the parts, each in a process of its own with a time limit, so that one which fails costs only its own rows."""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import gpu
from benchmarks.gpu import compute, faults, frameworks, snapshots, standbys
from benchmarks.gpu.table import Options, row
from benchmarks.outside import print_table
from goodput.drill.faults import signal_tree

_SECONDS = 570
_ROOT = Path(__file__).parents[2]
# With each part's share of the time. What one leaves over goes to those after it.
_PARTS: dict[str, tuple[Callable[[Options], None], int]] = {
    "recovery": (faults.recovery, 280),
    "validation": (faults.validation, 35),
    "bandwidth": (snapshots.bandwidth, 20),
    "overlap": (snapshots.overlap, 30),
    "kill": (snapshots.kill, 35),
    "standbys": (standbys.standbys, 70),
    "mfu": (compute.mfu, 30),
    "kernels": (compute.kernel_rates, 25),
    "launcher": (compute.launcher, 25),
    "profile": (compute.profile, 15),
    "tests": (compute.tests, 75),
    "frameworks": (frameworks.faults, 90),
}


def run_part(name: str, options: Options, limit: float) -> bool:
    """Returns whether it ran to its end, and all that it checked was right."""
    process = multiprocessing.get_context("spawn").Process(target=_PARTS[name][0], args=(options,))
    process.start()
    process.join(limit)
    if process.exitcode is None and process.pid:
        signal_tree(process.pid, signal.SIGKILL)
        process.join(5)
        row(f"`{name}`", f"did not end within {limit:.0f} s")
    elif process.exitcode:
        row(f"`{name}`", "failed")
    return process.exitcode == 0


def main() -> int:
    deadline = time.monotonic() + _SECONDS
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=gpu.__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(_PARTS)}")
    parser.add_argument("--layout", action="append", choices=faults.LAYOUTS, help="for recovery; by default all")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in _PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(_PARTS)}")
    options = Options(torch.cuda.is_available(), args.layout or list(faults.LAYOUTS))
    title = torch.cuda.get_device_name() if options.has_gpu else "No GPU: on gloo and a simulation"
    print_table([f"{title}, torch {torch.__version__}", "goodput", "Beside", "Target"])
    sys.stdout.flush()
    names, passed = args.parts or list(_PARTS), []
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
            TMPDIR=scratch,
            GOODPUT_SNAPSHOT_DIR=memory,
            GLOO_SOCKET_IFNAME="lo",
        )
        for index, name in enumerate(names):
            share = _PARTS[name][1] / sum(_PARTS[later][1] for later in names[index:])
            passed.append(run_part(name, options, share * (deadline - time.monotonic())))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
