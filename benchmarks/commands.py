"""How long the commands that people wait for take. Target: under half a second."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.outside import print_table

_RUN = Path(__file__).parent.parent / "tests" / "samples" / "ledger-format-1"


def seconds(*words: str) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", *words], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    commands = {
        "torchrun --help": ["torch.distributed.run", "--help"],
        "goodput --help": ["goodput", "--help"],
        "goodput run --help": ["goodput", "run", "--help"],
        "goodput report": ["goodput", "report", str(_RUN)],
    }
    rows = [[f"`{name}`", f"{median(seconds(*words) for _ in range(5)):.2f} s"] for name, words in commands.items()]
    print_table(["", "Median of 5"], *rows)


if __name__ == "__main__":
    main()
