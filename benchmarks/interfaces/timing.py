"""What a part of this benchmark yields, and how it times a command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    mib: int | None = None
    """The peak resident memory of its largest process."""


class Row(NamedTuple):
    interface: str
    size: str
    cost: Cost
    beside: str = ""
    """The bare operation that limits it, or the peer."""
    theirs: Cost | None = None


Part = Callable[[Path, int], Iterator[Row]]
"""It is given an empty folder, and the factor by which to scale its inputs."""


def timed(*words: object, cwd: Path, variables: Mapping[str, str] | None = None, code: int = 0) -> Cost:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | dict(variables or {})
    with tempfile.TemporaryFile() as errors, tempfile.NamedTemporaryFile("r") as peak:
        # A child of this process would count this process's memory as its own peak.
        command = [sys.executable, "-S", "-c", _MEASURE, peak.name, *map(str, words)]
        done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.DEVNULL, stderr=errors, check=False)
        if done.returncode != code:
            errors.seek(0)
            raise RuntimeError(f"{words} exited with {done.returncode}:\n{errors.read()[-3000:].decode()}")
        seconds, kib = peak.read().split()
    return Cost(float(seconds), int(kib) >> 10)


_MEASURE = """
import os, sys, time
began = time.monotonic()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.monotonic() - began, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def goodput(*words: object, cwd: Path, variables: Mapping[str, str] | None = None, code: int = 0) -> Cost:
    return timed(sys.executable, "-m", "goodput", *words, cwd=cwd, variables=variables, code=code)


def python(source: str, *arguments: object, cwd: Path) -> Cost:
    return timed(sys.executable, "-c", source, *arguments, cwd=cwd)


def median_of(count: int, measure: Callable[[], Cost]) -> Cost:
    return sorted(measure() for _ in range(count))[count // 2]


def called(work: Callable[[], object]) -> Cost:
    began = time.monotonic()
    work()
    return Cost(time.monotonic() - began)
