"""How long it takes to name a culprit: from dumps, from a stderr tail, and from a long log.

python -m benchmarks.analysis [--ranks 16384] [--entries 2000] [--log-mib 512]
"""

import argparse
import json
import pickle
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from goodput.analysis.logs.job_files import JobFiles, LogScan
from goodput.monitors.flight_recorder import CollectiveRecord, Dump, parse_dump
from goodput.monitors.hangs.waits import analyse
from goodput.monitors.signatures import Signatures

T = TypeVar("T")

TENSOR = 8
OOM = "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def timed(label: str, work: Callable[[], T], repeats: int = 1) -> T:
    start = time.process_time()
    for _ in range(repeats):
        result = work()
    print(f"{label}: {(time.process_time() - start) / repeats * 1000:,.1f} ms of CPU")
    return result


def hung_job(ranks: int, entries: int, culprit: int) -> dict[int, Dump | None]:
    """The culprit holds up its tensor group, whose ranks hold up all the data-parallel groups."""
    dumps: dict[int, Dump | None] = {}
    for first in range(0, ranks, TENSOR):
        tensor = f"tensor{first}"
        # Shared within the group, so that the synthetic job fits in memory.
        history = [CollectiveRecord(tensor, seq, "all_gather", True, seq, 4096, "Float") for seq in range(1, entries)]
        for rank in range(first, first + TENSOR):
            data = f"data{rank % TENSOR}"
            groups = {"0": ((0, ranks, 1),), tensor: ((first, first + TENSOR, 1),)}
            groups[data] = ((rank % TENSOR, ranks, TENSOR),)
            group, seq = (tensor, entries) if first <= culprit < first + TENSOR else (data, 1)
            blocked = (
                [] if rank == culprit else [CollectiveRecord(group, seq, "all_reduce", False, entries, 4096, "Float")]
            )
            dumps[rank] = Dump(history + blocked, dict(groups))
    return dumps


def raw_dump(ranks: int, entries: int) -> dict[str, object]:
    def entry(seq: int) -> dict[str, object]:
        numbers = dict.fromkeys(["record_id", "collective_seq_id", "op_id", "time_created_ns"], seq)
        tensors = {"input_sizes": [[4096, 5120]], "output_sizes": [[4096, 5120]], "input_dtypes": ["Float"]}
        names = {"process_group": ("0", "default_pg"), "profiling_name": "nccl:all_reduce"}
        return {**numbers, **tensors, **names, "state": "completed", "retired": True}

    config = {"0": {"ranks": str(list(range(ranks)))}}
    return {"version": "2.10", "pg_config": config, "entries": [entry(seq) for seq in range(entries)]}


def training_log(size: int) -> str:
    lines = (
        f"{n % 64}: step {n} | loss {9 / (n + 1):.4f} | lr 3.0e-04 | {n * 7 % 9999} tokens/s\n"
        for n in range(size // 40)
    )
    return "".join(lines)[: size - 1] + "\n"


def scan_log(signatures: Signatures, mib: int, label: str, text: str) -> None:
    block = text.encode()
    scan = LogScan(signatures)
    with tempfile.NamedTemporaryFile() as file:
        file.writelines([*[block] * mib, OOM.encode()])
        file.flush()
        timed(f"scan {mib:,} MiB {label}", lambda: JobFiles(scan).read(Path(file.name), named=True))
    assert [mention.rank for mention in scan.mentions()] == [5]
    print(f"peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384, help=f"a multiple of {TENSOR}")
    parser.add_argument("--entries", type=int, default=2000)
    parser.add_argument("--log-mib", type=int, default=512)
    args = parser.parse_args()

    signatures = Signatures.load()
    tail, prose = training_log(64 << 10) + OOM, Path(argparse.__file__).read_text()[: 64 << 10] + OOM
    timed("classify 64 KiB of training output", lambda: signatures.classify(tail), repeats=200)
    timed("classify 64 KiB in which no line repeats", lambda: signatures.classify(prose), repeats=200)
    log = training_log(1 << 20)
    scan_log(signatures, args.log_mib, "of a log", log)
    scan_log(signatures, args.log_mib, "of that log without its line breaks", log.replace("\n", " "))
    scan_log(signatures, args.log_mib, "of one letter", "x" * (1 << 20))

    raw = raw_dump(args.ranks, args.entries)
    as_json, as_pickle = json.dumps(raw).encode(), pickle.dumps(raw, protocol=2)
    timed(f"parse a JSON dump of {args.entries:,} entries", lambda: parse_dump(as_json), repeats=20)
    timed(f"parse a pickled dump of {args.entries:,} entries", lambda: parse_dump(as_pickle), repeats=20)

    culprit = args.ranks // 3
    dumps = hung_job(args.ranks, args.entries, culprit)
    analysis = timed(f"analyse {args.ranks:,} dumps of {args.entries:,} entries", lambda: analyse(dumps))
    assert analysis.culprits == [culprit], analysis.evidence


if __name__ == "__main__":
    main()
