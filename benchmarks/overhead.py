"""A job with no faults. Target: at most 2% slower than torchrun that saves nothing, our snapshots included.

A shared machine drifts by more than that from one run to the next. So both jobs are up at once, and take short
turns: while one runs, all the other's processes are stopped.
"""

import signal
import time
from statistics import mean, stdev

import psutil

from benchmarks.outside import Job, print_table, running

STEPS_IN_A_TURN, TURNS, BLOCKS = 12, 20, 12


class Turns:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.seconds_to_start = job.next_step().at - job.began
        job.run_for(100)
        launcher = psutil.Process(job.process.pid)
        self._processes = [launcher, *launcher.children(recursive=True)]
        self.signal(signal.SIGSTOP)

    def take(self) -> float:
        """Seconds for each step."""
        began = time.monotonic()
        self.signal(signal.SIGCONT)
        self._job.run_for(STEPS_IN_A_TURN)
        self.signal(signal.SIGSTOP)
        return (time.monotonic() - began) / STEPS_IN_A_TURN

    def signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)


def main() -> None:
    with running("torchrun", "none") as first:
        theirs = Turns(first)
        with running("goodput", "goodput") as second:
            ours = Turns(second)
            blocks = [[(theirs.take(), ours.take()) for _ in range(TURNS)] for _ in range(BLOCKS)]
            for each in (theirs, ours):
                each.signal(signal.SIGCONT)
    steps = [[mean(times) for times in zip(*block, strict=True)] for block in blocks]
    slower = [our / their - 1 for their, our in steps]
    print_table(
        ["", "torchrun", "goodput", "Slower by, with its standard error"],
        [
            f"A step, over {STEPS_IN_A_TURN * TURNS * BLOCKS:,}",
            *(f"{mean(times) * 1000:.1f} ms" for times in zip(*steps, strict=True)),
            f"{mean(slower):+.1%} ± {stdev(slower) / BLOCKS**0.5:.1%}",
        ],
        ["From the command to the first step", *(f"{each.seconds_to_start:.1f} s" for each in (theirs, ours)), ""],
    )


if __name__ == "__main__":
    main()
