"""A job with no faults. Target: at most 2% slower than torchrun that saves nothing, our snapshots included."""

import contextlib
import os
from unittest import mock

from benchmarks.outside import print_table, running
from benchmarks.turns import STEADY_HEAP, compare, paused


def main() -> None:
    with mock.patch.dict(os.environ, STEADY_HEAP), contextlib.ExitStack() as stack:
        starts, jobs = [], []
        for launcher, saving in (("torchrun", "none"), ("goodput", "goodput")):
            job = stack.enter_context(running(launcher, saving))
            starts.append(job.next_step().at - job.began)
            jobs.append(stack.enter_context(paused(job, [job.process.pid])))
        steps, step_seconds, slower = compare(jobs[0], jobs[1], turns_in_a_block=20)
    print_table(
        ["", "torchrun", "goodput", "Slower by, with its standard error"],
        [f"A step, over {steps:,}", *(f"{seconds * 1000:.1f} ms" for seconds in step_seconds), slower],
        ["From the command to the first step", *(f"{seconds:.1f} s" for seconds in starts), ""],
    )


if __name__ == "__main__":
    main()
