"""A job with no faults. Target: at most 2% slower than torchrun that saves nothing, our snapshots included."""

import time
from statistics import median

from benchmarks.outside import print_table, running

STEPS, ROUNDS = 600, 7


def measure(launcher: str, saving: str) -> tuple[float, float]:
    """Seconds for each step after the first, and for the whole command."""
    with running(launcher, saving, steps=STEPS) as job:
        times = [job.next_step().at for _ in range(2 * STEPS)]
        job.process.wait()
        return (times[-1] - times[1]) / (STEPS - 1), time.monotonic() - job.began


def main() -> None:
    rounds = []
    for number in range(ROUNDS):  # in turns, and in both orders, so that drift in the machine hits both alike
        pair = [("torchrun", "none"), ("goodput", "goodput")][:: -1 if number % 2 else 1]
        rounds.append({launcher: measure(launcher, saving) for launcher, saving in pair})
    rows = []
    for index, (name, unit, scale) in enumerate([("A step", "ms", 1000), (f"The whole job of {STEPS} steps", "s", 1)]):
        theirs, ours = ([each[launcher][index] for each in rounds] for launcher in ("torchrun", "goodput"))
        slower = [our / their - 1 for our, their in zip(ours, theirs, strict=True)]
        medians = [f"{median(times) * scale:.2f} {unit}" for times in (theirs, ours)]
        rows.append([name, *medians, f"{median(slower):+.1%}", f"{min(slower):+.1%} to {max(slower):+.1%}"])
    print_table([f"Median of {ROUNDS} pairs", "torchrun", "goodput", "Slower by", "Range"], *rows)


if __name__ == "__main__":
    main()
