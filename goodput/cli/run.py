"""`goodput run`."""

import argparse
import gc
import os
import sys
import time
from typing import Any

from goodput.config.settings import FIELDS, SWITCHES
from goodput.utils.gc import gc_disabled
from goodput.utils.values import flag_of

_TORCHRUN = """\
Every flag of torchrun works too, in both spellings, as do its PET_* variables. `torchrun --help` lists them:
--nnodes, --nproc-per-node, --standalone, --rdzv-*, --node-rank, --master-addr, -m, --no-python, --tee, ...
Each flag above is also a GOODPUT_* variable and a key of the config file; flag beats variable beats file.
A duration is 90, 90s, 10m or 2h."""


def main(argv: list[str]) -> int:
    began = time.monotonic()
    if not argv or argv[0] in ("-h", "--help"):
        _help().print_help(sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    # c10d prints a C++ stack for each connection that drops, which here is routine. The level is read on import.
    quieted = "TORCH_CPP_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with gc_disabled():
        from goodput.config import command_line
        from goodput.harness.agent.launch import launch
        from goodput.harness.agent.relaunch import exit_or_relaunch

        gc.freeze()  # or a later collection would hold up the agent to go through torch's modules
    if quieted:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    environment = dict(os.environ)  # before a configuration of Accelerate's adds to it
    job = command_line.parse(argv)
    return exit_or_relaunch(job, launch(job, began), argv, environment)


def _help() -> argparse.ArgumentParser:
    """The real parser is torchrun's, and importing torch takes seconds."""
    parser = argparse.ArgumentParser(
        prog="goodput run",
        usage="goodput run [flags] SCRIPT [args]\n       goodput run [flags] --config FILE_WITH_ROLES",
        description="Launch a job as torchrun would, and keep it going. Start one on each node.",
        epilog=_TORCHRUN,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", metavar="FILE", help="settings in YAML")
    for name, field in FIELDS.items():
        form: dict[str, Any] = {"action": "store_true"} if name in SWITCHES else {"metavar": field.metadata["metavar"]}
        parser.add_argument(flag_of(name), help=field.metadata["help"].replace("%", "%%"), **form)
    return parser
