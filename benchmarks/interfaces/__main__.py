"""Time the parts that are named, or all of them."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import interfaces
from benchmarks.interfaces import files, jobs
from benchmarks.interfaces.timing import Cost, Part, Row
from benchmarks.outside import print_table

_IN_ORDER: tuple[Part, ...] = (
    *(files.start, files.ledger, files.logs, files.trace),
    *(jobs.run, jobs.attach, jobs.frameworks, jobs.stores, jobs.live, jobs.tours),
)
PARTS = {part.__name__: part for part in _IN_ORDER}


def measure(part: Part, scale: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return list(part(Path(folder), scale))


def _time(cost: Cost) -> str:
    return f"{cost.seconds * 1000:.0f} ms" if cost.seconds < 0.1 else f"{cost.seconds:.2f} s"


def _cell(row: Row) -> str:
    memory = f", {row.cost.mib:,} MiB" if row.cost.mib else ""
    return _time(row.cost) + memory


def cells(usual: Row, large: Row) -> list[str]:
    """A row with no size has nothing to scale."""
    last = large if usual.size else usual
    beside = f"{last.beside}: {_time(last.theirs)}" if last.theirs else ""
    return [usual.interface, usual.size, _cell(usual), _cell(large) if usual.size else "", beside]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=interfaces.__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    print_table(["", "The usual input", "Time, memory", "On ten times that", "Beside, on the larger"])
    for name in args.parts or PARTS:
        for usual, large in zip(measure(PARTS[name], 1), measure(PARTS[name], 10), strict=True):
            print(f"| {' | '.join(cells(usual, large))} |", flush=True)


if __name__ == "__main__":
    main()
