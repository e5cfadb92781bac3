"""Snapshots, restores and checkpoints, beside the bare operations that limit them and beside PyTorch's own ways.

Targets: a snapshot blocks at most 1.3 times a bare copy of the rank's share, and the first at most 3 times. A restore
from memory takes at most 1.5 times the copy back, and a checkpoint 1.3 times a write and fsync. Ten times the bytes or
the tensors cost at most ten times the time.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.checkpoint_ranks import Shape, Times, growth, measure
from benchmarks.outside import print_table
from goodput.utils.values import format_size, parse_size

SNAPSHOTS = 500
_LAYOUTS = {"plain": "1 rank", "ddp": "2 ranks, DDP", "fsdp": "2 ranks, FSDP2"}


def on_ranks(task: str, shape: Shape, storage: Path | None) -> Times:
    """In new processes, so that no shape inherits another's heap."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, tempfile.TemporaryDirectory(dir=storage) as disk:
        arguments = task, shape, Path(memory), Path(disk)
        torch.multiprocessing.start_processes(_rank, arguments, shape.ranks, start_method="forkserver")
        times: Times = torch.load(Path(memory, "times"))
        return times


def _rank(rank: int, task: str, shape: Shape, memory: Path, disk: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=shape.ranks, init_method=f"file://{memory}/store")
    tasks: dict[str, Callable[[], Times]] = {
        "all": lambda: measure(shape, memory, disk, peers=True),
        "ours": lambda: measure(shape, memory, disk, peers=False),
        "growth": lambda: growth(shape, memory, SNAPSHOTS),
    }
    times = tasks[task]()
    if rank == 0:
        torch.save(times, memory / "times")
    dist.destroy_process_group()


def _name(shape: Shape) -> str:
    return f"{shape.tensors:,} tensors{' with AdamW' if shape.adam else ''}, {_LAYOUTS[shape.layout]}"


def _show(title: str, results: dict[Shape, Times], limit: str, ours: dict[str, float], peers: list[str]) -> None:
    """Milliseconds of the limit, then each other column as a multiple of it."""
    heads = [f"{name} (target {target:g}x)" for name, target in ours.items()]
    rows = []
    for shape, times in results.items():
        cells = [f"{times[name] / times[limit]:.2f}x" if name in times else "-" for name in (*ours, *peers)]
        rows.append([_name(shape), f"{times[limit] * 1000:.1f} ms", *cells])
    print_table([title, limit, *heads, *(f"`{name}`" for name in peers)], *rows)
    print(flush=True)


def _show_scaling(large: Shape, times: Times, storage: Path | None) -> None:
    rows, columns = [], ["snapshot", "restore", "durable"]
    for name, small in {
        "Ten times the bytes": large._replace(size=large.size // 10),
        "Ten times the tensors": large._replace(tensors=large.tensors // 10),
        "Ten times both": large._replace(size=large.size // 10, tensors=large.tensors // 10),
    }.items():
        less = on_ranks("ours", small, storage)
        rows.append([name, *(f"{times[column] / less[column]:.1f}x" for column in (*columns, "copy out"))])
    print_table([f"Up to {_name(large)} (target 10x)", *columns, "bare copy"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1G", help="of the state (default: 1G)")
    parser.add_argument("--tensors", type=int, nargs="+", default=[200, 5000])
    parser.add_argument("--storage", type=Path, help="a folder on the disk to measure (default: the temporary one)")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch's ways, which take most of the time")
    args = parser.parse_args()

    torch.multiprocessing.set_forkserver_preload(["benchmarks.checkpoint_ranks", "torch._dynamo"])
    shapes = [Shape(args.size, n, layout, adam) for adam in (False, True) for layout in _LAYOUTS for n in args.tensors]
    results = {}
    for shape in shapes:
        print(f"measuring {_name(shape)}", file=sys.stderr)
        results[shape] = on_ranks("ours" if args.no_peers or shape.adam else "all", shape, args.storage)
    size, saves = format_size(args.size), ["torch.save", "dcp.save"]
    _show(f"Blocked, {size}", results, "copy out", {"snapshot": 1.3, "first snapshot": 3}, [*saves, "dcp.async_save"])
    _show(f"From memory, {size}", results, "copy in", {"restore": 1.5}, [])
    _show(f"Until durable, {size}", results, "write", {"durable": 1.3}, saves)
    largest = Shape(args.size, max(args.tensors), "plain")
    _show_scaling(largest, results[largest], args.storage)
    gained = on_ranks("growth", largest._replace(size=args.size // 10), None)
    print(f"\nOver {SNAPSHOTS} snapshots: {gained['bytes'] / 1024:+,.0f} KiB, {gained['descriptors']:+} descriptors\n")


if __name__ == "__main__":
    main()
