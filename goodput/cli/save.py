"""`goodput save`."""

import argparse

from goodput.cli.arguments import location_argument
from goodput.store.requests import save
from goodput.store.run_dir import RunDir
from goodput.utils.console import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="goodput save",
        description="Write a checkpoint of a live job now, and print its path. It is never pruned. Training goes on.",
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", type=location_argument, help="the run directory of a live job")
    args = parser.parse_args(argv)

    print(printable(save(RunDir(args.run_dir))))
    return 0
