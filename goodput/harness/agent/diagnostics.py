"""Gather the evidence on this node's ranks. It takes a bounded time, whatever they do."""

import asyncio
import contextlib
import itertools
import os
import shutil
import subprocess
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from goodput.harness.agent.usage import processes_by_rank, read_usage
from goodput.harness.agent.workers.handle import WorkerHandle
from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.commands import CollectDiagnostics, Diagnostics
from goodput.harness.protocol.worker import STACK_SIGNAL, DeviceResponse, DumpRequest, DumpResponse
from goodput.monitors.flight_recorder import CollectiveRecord, Dump, DumpError, parse_dump
from goodput.monitors.gpu.readings import GpuReading
from goodput.monitors.hangs.rank_status import Frame, RankStatus, parse_faulthandler, parse_py_spy
from goodput.monitors.kernel_log import KernelLog
from goodput.monitors.signatures import Signatures
from goodput.utils.aio import now, to_daemon_thread
from goodput.utils.log import ignoring, logger

T = TypeVar("T")

_TIMEOUT = 0.7
_STALE_AFTER = 10.0
_ENTRIES_KEPT = 32  # of each group's finished ones, for a hang

_numbers = itertools.count()


async def collect_diagnostics(
    workers: Sequence[WorkerHandle],
    request: CollectDiagnostics,
    signatures: Signatures,
    kernel_log: KernelLog,
    gpus: Mapping[int, GpuReading],
) -> Diagnostics:
    live = [(worker, pid) for worker in workers if (pid := worker.trainer_pid)]
    statuses = {worker.rank: _from_page(worker) for worker, _ in live}
    groups: dict[str, list[int]] = {}
    own_stacks: dict[int, list[Frame]] = {}
    for rank in statuses.keys() & gpus.keys():
        statuses[rank].gpu = gpus[rank].activity
    if request.dumps_since is None:
        await _bounded(lambda: read_usage(workers, processes_by_rank(workers), statuses, traffic=request.traffic))
    else:
        asked = now()
        spans = [(asked - began, asked - ended) for began, ended in request.steps]
        for worker, pid in live:
            worker.cpu_wait.sample(pid)
            statuses[worker.rank].cpu_waits = worker.cpu_wait.shares(spans)

    async def examine(worker: WorkerHandle, pid: int) -> None:
        status = statuses[worker.rank]
        number = next(_numbers)
        if not (request.dumps and status.state != "stopped" and _ask(worker, DumpRequest(number, request.device))):
            return
        if response := await _answer(worker.folder / f"{protocol.DUMP_RESPONSE}-{number}", DumpResponse):
            status.dump = await to_daemon_thread(
                lambda: _join(
                    response.dumps,
                    request.dumps_since,
                    status.dump_clock,
                    worker.began if worker.spec.handover else None,
                )
            )
            groups.update(response.groups)
            own_stacks[worker.rank] = [Frame(*frame) for frame in response.stack]
            path = worker.folder / f"{protocol.DEVICE_RESPONSE}-{number}"
            if response.has_device and (device := await _answer(path, DeviceResponse)):
                status.device_busy = device.busy
                status.allocations = device.allocations

    async def trace(worker: WorkerHandle, pid: int) -> None:
        status = statuses[worker.rank]
        if request.dumps_since is None:
            status.printed = signatures.classify(worker.recent_stderr(worker.moved_at))
        if request.stacks:
            status.stack = await to_daemon_thread(lambda: _py_spy(pid, worker.page.fields.thread))

    async def complete_stack(worker: WorkerHandle, pid: int) -> None:
        status = statuses[worker.rank]
        status.stack = status.stack or own_stacks.get(worker.rank) or await _faulthandler(worker, pid)

    await asyncio.gather(*(work(worker, pid) for worker, pid in live for work in (examine, trace)))
    if request.stacks and statuses:
        await asyncio.gather(*(complete_stack(worker, pid) for worker, pid in live))
        lines = kernel_log.since(min(worker.moved_at for worker, _ in live) - 1)
        _add_kernel_log(list(statuses.values()), signatures, lines)
    return Diagnostics(list(statuses.values()), groups)


def _add_kernel_log(statuses: list[RankStatus], signatures: Signatures, lines: list[str] | None) -> None:
    fault = signatures.classify("\n".join(line for line in lines or () if "NVRM" in line))
    for status in statuses:
        status.kernel_log_read = lines is not None
        status.kernel_fault = fault


def _from_page(worker: WorkerHandle) -> RankStatus:
    fields = worker.page.fields
    now = time.monotonic()
    phase = fields.phase
    return RankStatus(
        rank=worker.rank,
        step=worker.step,
        moved_at=fields.moved_at,
        phase=worker.page.phase_name(phase) if phase >= 0 else None,
        phase_age=now - fields.phase_began,
        phase_timeout=fields.phase_timeout or None,
        waits_for_agent=fields.waiting_for_agent,
        waits_for_role=fields.waits_for_input and worker.has_roles,
        imports_goodput=fields.imports_goodput,
        steps_hidden=fields.steps_hidden,
        script_ended=fields.script_ended,
        dump_clock=now - time.time(),
    )


def _ask(worker: WorkerHandle, request: DumpRequest) -> bool:
    with ignoring(OSError):
        for path in worker.folder.glob(f"{protocol.DUMP_RESPONSE}-*"):  # answers that came too late
            if time.time() - path.stat().st_mtime > _STALE_AFTER:
                path.unlink()
    return worker.ask(request)


async def _answer(path: Path, kind: type[T]) -> T | None:
    if await _appears(path.exists):
        with ignoring(OSError, msgspec.DecodeError):
            data = path.read_bytes()
            path.unlink()
            return msgspec.msgpack.decode(data, type=kind)
    return None


def _join(dumps: list[bytes], since: float | None, clock: float, began: float | None) -> Dump | None:
    """One rank's recorders as one, cut down to what the leader will look at.

    For a worker that was kept, `began` is when its attempt did. What came before was in other groups.
    """
    try:
        parsed = [parse_dump(data, since_ns=int((began - clock) * 1e9) if began else 0) for data in dumps]
    except DumpError as error:
        logger.debug("a rank's dump cannot be read: %s", error)
        return None
    entries = sorted({entry for dump in parsed for entry in dump.entries}, key=lambda entry: entry.time_created_ns)
    if since is not None:
        oldest = (time.monotonic() - since - clock) * 1e9
        return Dump([entry for entry in entries if entry.time_created_ns >= oldest])
    kept: list[CollectiveRecord] = []
    counts: dict[str, int] = defaultdict(int)
    for entry in reversed(entries):
        counts[entry.group] += 1
        if not entry.done or counts[entry.group] <= _ENTRIES_KEPT:
            kept.append(entry)
    return Dump(kept[::-1], {name: runs for dump in parsed for name, runs in dump.groups.items()})


def _py_spy(pid: int, thread: int) -> list[Frame]:
    program = shutil.which("py-spy", path=f"{os.environ.get('PATH', '')}:{sysconfig.get_path('scripts')}")
    if program is None:
        return []
    command = [program, "dump", "--nonblocking", "--full-filenames", "--json", "--pid", str(pid)]
    with ignoring(OSError, subprocess.TimeoutExpired):
        dump = subprocess.run(command, capture_output=True, timeout=2 * _TIMEOUT, check=False)
        return parse_py_spy(dump.stdout, thread)
    return []


async def _faulthandler(worker: WorkerHandle, pid: int) -> list[Frame]:
    """The last resort. It reads frames without the GIL, so a thread that is changing them could crash."""
    path = worker.folder / protocol.STACKS
    with ignoring(OSError, psutil.Error):
        os.truncate(path, 0)
        if not worker.alive or psutil.Process(pid).status() != psutil.STATUS_SLEEPING:
            return []
        os.kill(pid, STACK_SIGNAL)
        if await _appears(lambda: path.stat().st_size):
            await asyncio.sleep(0.02)  # it is written a word at a time
            return parse_faulthandler(path.read_text(errors="replace"))
    return []


async def _appears(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.01)
    return True


async def _bounded(work: Callable[[], None]) -> None:
    """Even /proc can block, on a process that is stuck in the kernel."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(to_daemon_thread(work), 3 * _TIMEOUT)
