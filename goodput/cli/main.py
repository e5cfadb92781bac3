"""Pick the command, run it, and turn errors into one line and an exit code."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from goodput.errors import GoodputError
from goodput.utils.console import say
from goodput.utils.log import ignoring

# Each is a module here with `main(argv) -> int`, imported only when chosen, so that help stays instant.
COMMANDS = {
    "run": "launch a job, in place of torchrun",
    "demo": "train a small model, break it, recover, and print the report",
    "drill": "run your own job under each kind of fault, and say whether it recovers",
    "submit": "submit a job and its spares to Slurm or Kubernetes",
    "status": "show a run's step, goodput, nodes and last incidents",
    "logs": "print a rank's stdout and stderr; by default, the one at fault",
    "drain": "move a node's work to a spare at the next step",
    "rollback": "go back to an earlier step, and skip some batches",
    "update": "move a live job to the code on disk, or go back if that is worse",
    "save": "write a checkpoint of a live job now, and keep it for good",
    "stop": "save and end a live job, now or at a step",
    "profile": "capture a few steps of a live job with torch.profiler",
    "report": "show where a run's time went, and its incidents",
    "diagnose": "name the cause and the culprit from any job's logs or dumps",
    "checkpoint": "list, verify or export stored checkpoints",
    "trace": "break PyTorch profiler traces down by kernel",
    "check": "test this node's GPUs, network, memory and storage",
    "dashboards": "export or push Grafana dashboards and Prometheus rules",
    "fleet": "score a cluster's reliability across runs",
    "plan": "simulate a planned run: goodput, intervals and spares",
}


def run() -> NoReturn:
    """The command's entry point.

    It skips the interpreter's shutdown, which with torch loaded takes longer than a restart, and which aborts
    if a thread is still waiting on a store. Commands close what they write.
    """
    code = main()
    with ignoring(OSError):
        sys.stdout.flush()
    os._exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = _parser().parse_args(words[:1]).command
    try:
        code: int = importlib.import_module(f"goodput.cli.{command}").main(words[1:])
        sys.stdout.flush()
    except GoodputError as error:
        say(str(error), logging.ERROR)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `goodput report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # slow to import, and every command comes through here

        print(f"goodput {version('goodput')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput",
        description="Keep a training job making progress through failures, and account for every second.",
        epilog="Exit codes: 0 done, 1 the job or check failed, 2 bad usage, 75 stopped with state saved.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
