"""A worker that sets up while the job trains, and sleeps until a restart calls it.

It runs the script with the rank that it will take, as far as `attach`. Under warm restarts all ranks' standbys do that
together, on process groups of their own. In place each does it alone, as a replacement would, and later rehearses.

files       ends it before it changes a file of the live job's
loggers     keeps it from the live job's curves
tensors     frees its state while it sleeps

It needs its rank from the start, since a rank ends up in seeds, samplers, meshes and compiled graphs. It is stopped
while it sleeps, since the threads of gloo and NCCL poll. It sets up at the usual priority, since a process without
privileges cannot raise its priority again.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from goodput.harness.protocol.status_page import WorkerState
from goodput.harness.protocol.worker import NotRecoverable, Parked
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.standby.files import FileGuard
from goodput.utils.imports import after_import
from goodput.utils.log import ignoring
from goodput.utils.threads import run_in_daemon_thread

if TYPE_CHECKING:
    from goodput.checkpoint.state.attached import AttachedState

_LONGEST_POLL = 0.05
_FIRST_TO_BE_KILLED = "1000"


def begin(client: AgentClient) -> None:
    """Call before the script's first line."""
    FileGuard(client, functools.partial(refuse, client)).watch()
    with ignoring(OSError):
        score = Path("/proc/self/oom_score_adj")
        usual = score.read_text()
        score.write_text(_FIRST_TO_BE_KILLED)
        client.when_called(lambda: run_in_daemon_thread(functools.partial(_set_oom_scores, usual)))
    if client.spec.gpu_room:
        after_import("torch", functools.partial(_limit_gpu_memory, client, *client.spec.gpu_room))


def sleep(client: AgentClient, state: "AttachedState") -> None:
    """Returns once the agent has given this process an attempt, or a snapshot to rehearse on.

    The attached tensors then hold nothing, so a restore must follow.
    """
    from goodput.harness.worker.standby.tensors import CannotSleepError, SleepingTensors

    fields = client.page.fields
    try:
        tensors = SleepingTensors(state)
    except CannotSleepError as error:
        refuse(client, str(error))
    tensors.release()
    fields.state = WorkerState.PARKED
    while True:
        client.send(Parked())
        _wait(lambda: fields.state != WorkerState.PARKED or fields.roused)
        tensors.allocate()
        _wait(lambda: fields.state != WorkerState.PARKED or not fields.roused)
        if fields.state != WorkerState.PARKED:
            break
        tensors.release()
    client.enter_next_attempt()


def sleep_in_attach(client: AgentClient, state: "AttachedState") -> None:
    sleep(client, state)
    if client.spec.is_rehearsal:
        client.page.fields.state = WorkerState.REHEARSING
        return
    for obstacle in client.obstacles:
        if reason := obstacle():
            refuse(client, reason)
    client.page.fields.state = WorkerState.TRAINING


def _wait(condition: Callable[[], object]) -> None:
    """The agent stops the process after a few rounds, so it is still polling fast when it is continued."""
    pause = 0.001
    while not condition():
        time.sleep(pause)
        pause = min(1.02 * pause, _LONGEST_POLL)


def refuse(client: AgentClient, reason: str) -> NoReturn:
    """The script must not be able to catch this."""
    client.send(NotRecoverable(reason, ends_attempt=True))
    os._exit(1)


def _set_oom_scores(score: str) -> None:
    """What it has started has inherited its score."""
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with ignoring(OSError):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text(score)


def _limit_gpu_memory(client: AgentClient, uuid: str, room: int) -> None:
    """So that the standby runs out of memory, and not the worker that has the same GPU."""
    from goodput import torch_private

    cuda = sys.modules["torch"].cuda

    def lift(device: int, fraction: float) -> None:
        if abs(cuda.get_per_process_memory_fraction(device) - fraction) < 1e-6:  # else the script has set its own
            cuda.set_per_process_memory_fraction(1.0, device)

    def limit() -> None:
        for device in range(cuda.device_count()):
            properties = cuda.get_device_properties(device)
            if client.spec.is_standby and f"GPU-{properties.uuid}" == uuid:
                fraction = min(room / properties.total_memory, 1.0)
                cuda.set_per_process_memory_fraction(fraction, device)
                client.when_called(functools.partial(lift, device, fraction))

    torch_private.when_cuda_starts(limit)
