"""`goodput update`."""

import argparse

from goodput.cli.arguments import argument_type, location_argument
from goodput.errors import EXIT_FAILED
from goodput.store.requests import update
from goodput.store.run_dir import RunDir
from goodput.utils.console import printable, say
from goodput.utils.values import int_in_range

_TRIAL_STEPS = 50
_MOST_TRIAL_STEPS = 100_000


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="goodput update",
        usage="goodput update RUN_DIR [--trial STEPS] [-- ARGS]",
        description="Move a live job to the code that is now on its disk. The job runs some steps on the old code and "
        "again on the new, and goes back if the new code fails, has a clearly worse loss, or is clearly slower. "
        "ARGS take the place of all the script's arguments.",
        epilog="Exits with 0 if the update was kept, and with 1 if it was turned back.",
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", type=location_argument, help="the run directory of a live job")
    parser.add_argument(
        "--trial",
        metavar="STEPS",
        default=_TRIAL_STEPS,
        type=argument_type(int_in_range(0, _MOST_TRIAL_STEPS)),
        help=f"how many steps to compare; 0 only switches (default: {_TRIAL_STEPS})",
    )
    ours = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:ours])

    try:
        answer = update(RunDir(args.run_dir), args.trial, argv[ours + 1 :] if ours < len(argv) else None)
    except KeyboardInterrupt:
        say("an update that the job has begun goes on; `goodput report` will have its verdict")
        raise
    print(printable(answer.text))
    return 0 if answer.is_kept else EXIT_FAILED
