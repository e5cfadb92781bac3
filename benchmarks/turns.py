"""Compare the speed of two jobs on a machine that drifts by more than they differ.

Both are up at once, and take short turns: while one runs, all the other's processes are stopped.
"""

import contextlib
import signal
import time
from collections.abc import Iterator
from statistics import mean, stdev
from typing import NamedTuple

import psutil

from benchmarks.outside import Steps

STEPS_IN_A_TURN, _BLOCKS = 12, 12
# For both jobs. Otherwise glibc, by the luck of a heap's layout, returns pages and faults them in again at every step.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


class Paused:
    """A job that runs only for its turns."""

    def __init__(self, job: Steps, launchers: list[int]) -> None:
        self._job = job
        self._processes = [each for top in map(psutil.Process, launchers) for each in (top, *top.children(True))]

    def take_a_turn(self) -> float:
        """Seconds for each step."""
        began = time.monotonic()
        self.signal(signal.SIGCONT)
        self._job.run_for(STEPS_IN_A_TURN)
        self.signal(signal.SIGSTOP)
        return (time.monotonic() - began) / STEPS_IN_A_TURN

    def signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


@contextlib.contextmanager
def paused(job: Steps, launchers: list[int]) -> Iterator[Paused]:
    """Once it has warmed up."""
    job.run_for(100)
    held = Paused(job, launchers)
    held.signal(signal.SIGSTOP)
    try:
        yield held
    finally:
        held.signal(signal.SIGCONT)


class Comparison(NamedTuple):
    steps: int
    step_seconds: list[float]
    slower: str
    """The second than the first, with the standard error."""


def compare(first: Paused, second: Paused, turns_in_a_block: int) -> Comparison:
    blocks = [[(first.take_a_turn(), second.take_a_turn()) for _ in range(turns_in_a_block)] for _ in range(_BLOCKS)]
    steps = [[mean(times) for times in zip(*block, strict=True)] for block in blocks]
    slower = [other / one - 1 for one, other in steps]
    return Comparison(
        STEPS_IN_A_TURN * turns_in_a_block * _BLOCKS,
        [mean(times) for times in zip(*steps, strict=True)],
        f"{mean(slower):+.1%} ± {stdev(slower) / _BLOCKS**0.5:.1%}",
    )
