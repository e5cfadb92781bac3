"""The commands that read or write files, and need no live job."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.analysis import OOM, training_log
from benchmarks.interfaces.timing import Cost, Row, goodput, median_of, python, timed
from benchmarks.reports import long_run
from goodput.ledger.log import ledger_key
from goodput.ledger.log_names import rank_log

_PARSE_LINES = "import msgspec, sys\nfor line in open(sys.argv[1], 'rb'): msgspec.json.decode(line)"
_KERNELS = ("sm90_xmma_gemm_bf16bf16_tn", "vectorized_elementwise_kernel", "ncclDevKernel_AllGather_RING_LL")


def start(folder: Path, scale: int) -> Iterator[Row]:
    def quick(*words: object) -> Cost:
        return median_of(5, lambda: goodput(*words, cwd=folder))

    nothing = "Python's start", median_of(5, lambda: python("", cwd=folder))
    yield Row("`import goodput`", "", median_of(5, lambda: python("import goodput", cwd=folder)), *nothing)
    torchrun = timed(sys.executable, "-m", "torch.distributed.run", "--help", cwd=folder)
    yield Row("`run --help`", "", quick("run", "--help"), "torchrun's", torchrun)
    yield Row("`dashboards export`", "", quick("dashboards", "export", "--force", "out"), *nothing)
    yield Row("`check`, with no GPU", "", goodput("check", cwd=folder))
    (folder / "train.py").touch()
    nodes = 100 * scale
    for scheduler in ("slurm", "kubernetes"):
        flags = [f"--scheduler={scheduler}", f"--nodes={nodes}", "--run-dir=s3://test/run", "--dry-run"]
        flags += ["--image=train"] * (scheduler == "kubernetes")
        cost = goodput("submit", *flags, "train.py", cwd=folder)
        yield Row(f"`submit --dry-run`, {scheduler}", f"{nodes:,} nodes", cost, *nothing)
    yield Row("`plan`", f"{nodes * 2:,} nodes", goodput("plan", f"--nodes={nodes * 2}", cwd=folder))


def ledger(folder: Path, scale: int) -> Iterator[Row]:
    path = folder / ledger_key(1)
    path.parent.mkdir()
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(event) + b"\n" for event in long_run(6 * scale, 512, 30 * scale))
    size = f"{6 * scale} days of 512 nodes"
    limit = "Parsing the ledger", python(_PARSE_LINES, path, cwd=folder)
    for words in (["status"], ["report"], ["report", "--format=html", "--output=report.html"], ["fleet"]):
        name = " ".join(words[:2])
        yield Row(f"`{name}`", size, goodput(*words, folder, cwd=folder), *limit)


def logs(folder: Path, scale: int) -> Iterator[Row]:
    ledger_file = folder / ledger_key(1)
    ledger_file.parent.mkdir()
    ledger_file.write_bytes(b"".join(msgspec.json.encode(event) + b"\n" for event in long_run(0.001, 1, 0)))
    path = folder / rank_log(0, 0)
    path.parent.mkdir(parents=True)
    with path.open("w") as file:
        file.writelines([*[training_log(1 << 20)] * 10 * scale, OOM])
    size = f"{10 * scale} MiB"
    printed = goodput("logs", folder, "--rank=0", "--attempt=0", cwd=folder)
    yield Row("`logs`", size, printed, "`cat`", timed("cat", path, cwd=folder))
    grep = timed("grep", "-ciE", "error|killed|timeout", path, cwd=folder)
    yield Row("`diagnose`", size, goodput("diagnose", path, cwd=folder), "`grep` for three words", grep)


def trace(folder: Path, scale: int) -> Iterator[Row]:
    chance = random.Random(0)
    count = 50_000 * scale
    same = {"ph": "X", "cat": "kernel", "pid": 0, "args": {"grid": [132, 1, 1], "registers per thread": 168}}
    events = [
        same | {"name": chance.choice(_KERNELS), "tid": index % 3, "ts": 30 * index, "dur": chance.uniform(5, 80)}
        for index in range(count)
    ]
    (folder / "trace.json").write_text(json.dumps({"traceEvents": events}))
    limit = python("import json; json.load(open('trace.json'))", cwd=folder)
    yield Row("`trace`", f"{count:,} kernels", goodput("trace", "trace.json", cwd=folder), "`json.load`", limit)
