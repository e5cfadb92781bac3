"""Start the agent again in its pod after a stop or an outage, under `--rdzv-conf relaunch=1`.

A pod that ended would give up its GPUs, and its replacement would have to queue for others. One that ended with an
error would fail the whole Job.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from goodput.config.job import Job
from goodput.errors import EXIT_STOPPED
from goodput.harness.agent.launch import Outcome
from goodput.harness.control.retries import is_outage, relaunches
from goodput.utils.console import say


def exit_or_relaunch(job: Job, outcome: Outcome, argv: Sequence[str], environment: Mapping[str, str]) -> int:
    """The exit code, unless this process becomes a new `goodput run`. A drained node makes way for another."""
    if not relaunches(job) or not (outcome.exit_code == EXIT_STOPPED or is_outage(outcome.error)):
        return outcome.exit_code
    if outcome.is_leaving:
        return EXIT_STOPPED
    return _relaunch(argv, environment)


def _relaunch(argv: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    say("this node stays, and starts again")
    # c10d's sockets would be inherited, and accept connections for a leader that is gone.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.execve(sys.executable, [sys.executable, "-m", "goodput", "run", *argv], environment)
