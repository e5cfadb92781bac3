"""`goodput stop`."""

import argparse

from goodput.cli.arguments import argument_type, location_argument
from goodput.errors import GoodputError
from goodput.store.requests import stop
from goodput.store.run_dir import RunDir
from goodput.utils.values import int_in_range


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="goodput stop",
        description="Save a live job and end it, and wait until that is done. It exits with 75, and is not requeued.",
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", type=location_argument, help="the run directory of a live job")
    parser.add_argument(
        "--at-step",
        metavar="N",
        type=argument_type(int_in_range(1)),
        help="stop when N steps are done; the command returns at once, and a later one takes its place",
    )
    args = parser.parse_args(argv)

    run_dir = RunDir(args.run_dir)
    stop(run_dir, args.at_step)
    if args.at_step:
        print(f"The job will stop at step {args.at_step}")
        return 0
    state = run_dir.read_state()
    if state.status not in ("stopped", "succeeded"):
        raise GoodputError("the job has failed as it stopped, so its newest state may not be saved; see its output")
    saved = "" if state.lineage.checkpoint is None else f", with step {state.lineage.checkpoint} saved"
    print(f"The job has {'stopped' if state.status == 'stopped' else 'finished'}{saved}")
    return 0
