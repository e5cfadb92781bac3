"""Exchange messages with another node, over the job's own backend.

This process imports torch once, and forks for each probe: a collective on a dead link ends only with its process.
It takes a `Probe` on each line of its socket, and answers with a `ProbeResult`.
"""

import datetime
import functools
import multiprocessing
import os
import socket
import struct
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace

from goodput.kernels import probes
from goodput.monitors.checks.burn_in import count_gpus
from goodput.monitors.checks.links import PROFILES, Probe, ProbeResult, Timing
from goodput.utils.log import ignoring

_REPEATS = 3
_ALWAYS_SENT = 3  # sizes, by which every kind of packet has been tried
_ERROR_LENGTH = 160
_FEWEST_RESENT = 32  # segments; TCP sends a few again whenever its peer is slow to acknowledge
# Of tcp_info: the segments sent again, all that were sent, and those sent again that turned out to have arrived.
_TCP_INFO = struct.Struct("=100xI32xI76xI")

Emit = Callable[[ProbeResult], None]


def serve(line: socket.socket, before_each: Callable[[], None]) -> None:
    """Until the line is closed. The first thing sent is how many GPUs NCCL could use. Each fork calls `before_each`."""
    with ignoring(ConnectionError), line.makefile("rb") as requests:
        line.sendall(b"%d\n" % (count_gpus() if dist.is_nccl_available() else 0))
        for request in requests:
            result = _probe(msgspec.json.decode(request, type=Probe), before_each)
            line.sendall(msgspec.json.encode(result) + b"\n")


def _probe(probe: Probe, before_each: Callable[[], None]) -> ProbeResult:
    def run(lane: int, pipe: Connection) -> None:
        before_each()
        _run_lane(probe, lane, pipe.send)
        pipe.close()
        time.sleep(probe.timeout)  # so that its waits for a core can still be read

    context = multiprocessing.get_context("fork")  # this process has no threads, and has not touched CUDA
    deadline = time.monotonic() + probe.timeout
    own_wait = _cpu_wait(os.getpid())
    results: dict[Connection, ProbeResult] = {}
    processes = []
    for lane in range(probe.lanes):
        reader, writer = context.Pipe(duplex=False)
        processes.append(context.Process(target=run, args=(lane, writer)))
        processes[-1].start()
        writer.close()
        results[reader] = ProbeResult()

    def waited() -> float:
        return _cpu_wait(os.getpid()) - own_wait + max(_cpu_wait(process.pid or 0) for process in processes)

    running = list(results)
    heard_at = 0.0  # on a clock that stands still while the probe waits for a core
    while running and (ready := wait(running, max(deadline - time.monotonic(), 0))):
        for reader in [reader for reader in running if reader in ready]:
            try:
                results[reader] = reader.recv()
                heard_at = heard_at if results[reader].error else time.monotonic() - waited()
            except EOFError:
                running.remove(reader)
    was_busy = waited() > probe.timeout / 2
    idle = time.monotonic() - waited() - heard_at
    for process in processes:
        process.kill()
        process.join(10)
    result = _worst(list(results.values()))
    # Before the first message, a side may be idle only because the other is late.
    has_stalled = result.timings and idle > probe.timeout / 3
    if was_busy and not (result.is_finished or has_stalled):
        return replace(result, excuse=result.excuse or "a node was too busy to finish the probe")
    return result


def _worst(lanes: Sequence[ProbeResult]) -> ProbeResult:
    timings = zip(*(lane.timings for lane in lanes), strict=False)
    return ProbeResult(
        timings=[max(each, key=lambda timing: timing.unexcused) for each in timings],
        is_finished=all(lane.is_finished for lane in lanes),
        is_garbled=any(lane.is_garbled for lane in lanes),
        resent=max(lane.resent for lane in lanes),
        error=max(lane.error for lane in lanes),
        excuse=max(lane.excuse for lane in lanes),
    )


def _run_lane(probe: Probe, lane: int, emit: Emit) -> None:
    """Emits all that it knows after each exchange, since the next may never end."""
    result = ProbeResult(excuse="the probe did not start in time")

    def update(**changes: object) -> None:
        nonlocal result
        emit(result := replace(result, **changes))

    update()
    device = torch.device("cuda", lane) if probe.backend == "nccl" else torch.device("cpu")
    try:
        torch.set_num_threads(1)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        length = PROFILES[probe.backend].sizes[-1] // 4
        ramp = torch.arange(length, dtype=torch.int32, device=device)
        buffers = [ramp, ramp + probe.side, torch.zeros_like(ramp), torch.zeros_like(ramp)]
    except (RuntimeError, AssertionError) as error:
        update(excuse=f"the probe could not start ({_brief(error)})")
        return
    update(excuse="")
    try:
        _connect(probe, lane)
        _exchange_each_size(probe, buffers, update)
    except (RuntimeError, ValueError) as error:
        is_local = "out of memory" in str(error) or "Unable to find address" in str(error)
        update(error=_brief(error), excuse=f"the probe could not run ({_brief(error)})" if is_local else "")


def _connect(probe: Probe, lane: int) -> None:
    timeout = datetime.timedelta(seconds=2 * probe.timeout)  # the parent ends it sooner
    store = dist.TCPStore(*probe.store, timeout=timeout, wait_for_workers=False)
    dist.init_process_group(
        probe.backend,
        store=dist.PrefixStore(f"{probe.name}/{lane}", store),
        rank=probe.side,
        world_size=2,
        timeout=timeout,
    )


def _exchange_each_size(probe: Probe, buffers: list[torch.Tensor], update: Callable[..., None]) -> None:
    sizes = PROFILES[probe.backend].sizes
    timings: list[Timing] = []
    _share([0.0], buffers[0].device)  # NCCL connects in its first collective
    for number, size in enumerate(sizes):
        ramp, sent, *received = (each[: size // 4] for each in buffers)
        tries = []
        for _ in range(_REPEATS):
            received[1 - probe.side].zero_()
            waited = _cpu_wait(os.getpid())
            seconds = probes.seconds(functools.partial(dist.all_gather, received, sent), ramp.device)
            is_garbled = not torch.equal(received[1 - probe.side], ramp + (1 - probe.side))
            # Each side leaves this at its own time, so a wait for a core in it delays the next exchange too.
            shared = _share([seconds, _cpu_wait(os.getpid()) - waited, is_garbled, _resent()], ramp.device)
            longest, _, any_garbled, resent = shared.max(dim=0).values.tolist()
            tries.append(Timing(longest, longest - shared[:, 1].sum().item()))
            best = Timing(round(min(t.seconds for t in tries), 6), round(min(t.unexcused for t in tries), 6))
            update(timings=[*timings, best], resent=round(resent, 3), is_garbled=bool(any_garbled))
            if any_garbled:
                return
            if best.unexcused > probe.timeout / 8:
                break
        timings.append(best)
        next_seconds = best.unexcused * sizes[min(number + 1, len(sizes) - 1)] / size
        if len(timings) >= _ALWAYS_SENT and next_seconds > probe.timeout / 4:  # slow is not to be taken for lossy
            break
    update(is_finished=True)


def _share(values: list[float], device: torch.device) -> torch.Tensor:
    """A row for each side."""
    own = torch.tensor(values, dtype=torch.float64, device=device)
    both = [torch.empty_like(own), torch.empty_like(own)]
    dist.all_gather(both, own)
    return torch.stack(both).cpu()


def _cpu_wait(pid: int) -> float:
    """Seconds for which this process's threads have been ready to run, and have had no core."""
    nanoseconds = 0
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with ignoring(OSError):
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


def _resent() -> float:
    """The largest share of its segments that any of this process's TCP connections has lost."""
    shares = [0.0]
    for entry in Path("/proc/self/fd").iterdir():
        with ignoring(OSError, struct.error):  # such as a Unix socket, or an older kernel
            if str(entry.readlink()).startswith("socket:"):
                with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                resent, sent, needless = _TCP_INFO.unpack(info)
                shares.append((resent - needless) / sent if resent - needless >= _FEWEST_RESENT else 0.0)
    return max(shares)


def _brief(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][-_ERROR_LENGTH:]
