"""The checks that need torch: the probes, and an all-reduce. Run as a child, which forks a process for each device."""

import functools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import TypeVar

import torch
import torch.distributed as dist

from goodput.kernels import probes
from goodput.kernels.backend import triton_runs_on
from goodput.kernels.checksum import triton_problem
from goodput.monitors.checks.children import emit
from goodput.monitors.checks.verdicts import Check, ProbeResults, judge_probes
from goodput.monitors.mfu.peak import peak_flops
from goodput.monitors.signatures import excerpt
from goodput.utils.console import plural

T = TypeVar("T")

_LEAST_FREE = 3 << 30  # the matmul probe's matrices, and their copies in float64
_MEMORY_SHARE = 0.8
_ROUNDS = 5


def probe_gpus(known_to_nvml: int) -> list[Check]:
    if not torch.backends.cuda.is_built():
        return [Check("probes", "skipped", "this torch is built without CUDA")]
    if not (count := count_gpus()):
        return [Check("probes", "fail", f"NVML has {plural(known_to_nvml, 'GPU')}, and torch finds none")]
    results = _in_forks(_probe, count)
    probed = [result for result in results.values() if isinstance(result, ProbeResults)]
    checks = []
    for index, result in sorted(results.items()):
        if isinstance(result, ProbeResults):
            checks.append(judge_probes(result, probed))
        elif result is None:
            checks.append(Check("probes", "skipped", f"cuda:{index} is in use by another process"))
        else:
            checks.append(Check("probes", "fail", f"cuda:{index}: {result}"))
    return checks


def count_gpus() -> int:
    """In a fork, since under MIG counting starts CUDA, which later forks could then not use."""
    count = _in_forks(lambda _: torch.cuda.device_count(), 1)[0]
    return count if isinstance(count, int) else 0


def _probe(index: int) -> ProbeResults | None:
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        free, total = torch.cuda.mem_get_info(device)
        if free < _LEAST_FREE:
            return None
        use_triton = triton_runs_on(device) and not triton_problem(device)  # which is no fault of the GPU's
        matmul = probes.matmul_probe(device, use_triton=use_triton)
        torch.cuda.empty_cache()
        memory = probes.memory_probe(
            device, int(_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]), use_triton=use_triton
        )
    except RuntimeError as error:
        if "out of memory" in str(error) or "busy or unavailable" in str(error):
            return None
        raise
    gpu = torch.cuda.get_device_properties(device)
    peak = peak_flops(gpu.name, "float16")
    return ProbeResults(
        label=str(device),
        uuid=f"GPU-{gpu.uuid}",
        name=gpu.name,
        wrong_rows=matmul.wrong_rows,
        wrong_words=memory.wrong_words,
        flops=matmul.flops,
        peak_flops=peak,
        read_rate=memory.read_rate,
        # The clock is in kHz, and moves a bus's width of bits on both its edges. A slice has only a part.
        peak_read_rate=2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8 if peak else None,
        shared=total - free > max(2 << 30, total // 10),
    )


def all_reduce(known_to_nvml: int) -> list[Check]:
    """Over NCCL between this node's GPUs, or else over gloo between two processes. Sockets stay on loopback."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    gpus = count_gpus() if known_to_nvml > 1 and dist.is_nccl_available() else 0
    backend, ranks, size = ("nccl", gpus, 256 << 20) if gpus > 1 else ("gloo", 2, 1 << 20)
    with tempfile.TemporaryDirectory(prefix="goodput-check-") as folder:
        work = functools.partial(_reduce, backend=backend, ranks=ranks, size=size, store=f"file://{folder}/store")
        results = _in_forks(work, ranks, together=True)
    if failures := [f"rank {rank}: {result}" for rank, result in results.items() if isinstance(result, str)]:
        return [Check("all_reduce", "fail", f"{backend}, {failures[0]}")]
    # As nccl-tests reports it, so that it can be compared with a link's rate at any number of ranks.
    rate = size * 2 * (ranks - 1) / ranks / max(map(float, results.values()))
    detail = f"{ranks} ranks over {backend}: exact; {rate / 1e9:,.1f} GB/s"
    return [Check("all_reduce", "pass", detail, figures={"bus_bytes_per_second": rate})]


def _reduce(rank: int, *, backend: str, ranks: int, size: int, store: str) -> float:
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)
    ramp = (torch.arange(size // 4, dtype=torch.int32, device=device) % 1021).float()
    times = []
    for _ in range(_ROUNDS):
        values = ramp * (rank + 1)
        times.append(probes.seconds(functools.partial(dist.all_reduce, values), device))
        if not torch.equal(values, ramp * (ranks * (ranks + 1) // 2)):
            raise ArithmeticError("the sum is wrong")
    dist.destroy_process_group()
    return min(times)


def _in_forks(work: Callable[[int], T], count: int, *, together: bool = False) -> dict[int, T | str]:
    """Each one's result, or the text of its error. If they work `together`, the first error ends them all."""

    def run(index: int, pipe: Connection) -> None:
        try:
            pipe.send(work(index))
        except Exception as error:
            pipe.send(excerpt(f"{type(error).__name__}: {error}".splitlines()[0]))

    context = multiprocessing.get_context("fork")  # this process has imported torch, and has not touched CUDA
    pending = {}
    processes = []
    for index in range(count):
        reader, writer = context.Pipe(duplex=False)
        processes.append(context.Process(target=run, args=(index, writer)))
        processes[-1].start()
        writer.close()
        pending[reader] = index
    results: dict[int, T | str] = {}
    while pending and not (together and any(isinstance(result, str) for result in results.values())):
        ready = wait(list(pending))
        for reader in [reader for reader in pending if reader in ready]:
            index = pending.pop(reader)
            try:
                results[index] = reader.recv()
            except EOFError:
                results[index] = "its process died"
    for process in processes:
        process.kill()
        process.join(10)  # so that its GPU's memory is free for whatever comes next
    return results


if __name__ == "__main__":
    for check in {"probes": probe_gpus, "all_reduce": all_reduce}[sys.argv[1]](int(sys.argv[2])):
        emit(check)
    os._exit(0)  # torch takes longer to shut down than the check did
