"""Whole short jobs, from the command to its exit, and the commands that steer a live one."""

import contextlib
import os
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import stacks
from benchmarks.interfaces.timing import Cost, Row, called, goodput, median_of, python, timed
from benchmarks.launchers import Launch
from benchmarks.outside import TIMEOUT, launcher_command
from benchmarks.s3 import s3_server
from goodput.errors import GoodputError
from goodput.store.run_dir import RunDir
from goodput.store.status import RunStatus, read_status

_JOB = Path(__file__).with_name("job.py")
_ONE_NODE = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
_WRITE = "import os, sys\nwith open('bare', 'wb') as file: file.write(bytes(int(sys.argv[1]))); os.fsync(file.fileno())"
_CONVERT = """
import pathlib, sys, safetensors.torch, torch
files = pathlib.Path(sys.argv[1]).glob("*.safetensors")
torch.save([safetensors.torch.load_file(each) for each in files], "bare.pt")
"""


def launch(launcher: str, folder: Path, words: Sequence[object], variables: Mapping[str, str] | None = None) -> Cost:
    folder.mkdir(exist_ok=True)
    return timed(*launcher_command(launcher, folder), *_ONE_NODE, *words, cwd=folder, variables=variables)


def _state(scale: int) -> tuple[str, list[object]]:
    return f"{100 * scale:,} MiB", [_JOB, "plain", "--width=512", f"--layers={33 * scale}"]


def run(folder: Path, scale: int) -> Iterator[Row]:
    (folder / "empty.py").touch()
    words = [f"--nproc-per-node={2 * scale}", folder / "empty.py"]
    ours, theirs = (launch(launcher, folder, words) for launcher in ("goodput", "torchrun"))
    yield Row("`run`, of an empty script", f"{2 * scale} workers", ours, "torchrun", theirs)


def attach(folder: Path, scale: int) -> Iterator[Row]:
    size = f"{1000 * scale:,} parameters"
    for framework, name in (("plain", "A plain loop"), ("trainer", "`Trainer`"), ("lightning", "Lightning")):
        words = [_JOB, framework, f"--layers={500 * scale}", "--width=16"]
        theirs = launch("torchrun", folder / f"own-{framework}", words)
        ours = launch("goodput", folder / framework, [*words, "--attach"])
        yield Row(f"{name}: a job of 20 steps", size, ours, "torchrun, and one save", theirs)
    yield Row("`attach`", size, Cost(float((folder / "plain/attached").read_text())))
    launch("goodput", folder / "plain", [_JOB, "plain", f"--layers={500 * scale}", "--width=16", "--attach"])
    yield Row("`attach`, from a checkpoint", size, Cost(float((folder / "plain/attached").read_text())))


def frameworks(folder: Path, scale: int) -> Iterator[Row]:
    steps = 12 * scale
    for name in stacks.COMMANDS:
        more = ["--train-iters", steps, "--save-interval", steps, "--eval-iters", 0] if name == "megatron" else []
        costs = []
        for launcher, flags in (("goodput", ["--auto-attach"]), ("torchrun", [])):
            (own := folder / f"{name}-{launcher}").mkdir()
            variables = (stacks.prepare(name, own) or {}) | {"STEPS": str(steps), "EVERY": str(steps)}
            costs.append(launch(launcher, own, [*flags, *stacks.COMMANDS[name], *more], variables))
        yield Row(f"`--auto-attach`: a job on {name}", f"{steps} steps", costs[0], "torchrun", costs[1])


def stores(folder: Path, scale: int) -> Iterator[Row]:
    size, job = _state(scale)
    job += ["--steps=2"]
    peer = "torchrun, and `torch.save`", launch("torchrun", folder, job)
    yield Row("A job of 2 steps, in a folder", size, launch("goodput", folder, [*job, "--attach"]), *peer)
    with s3_server() as server:
        # The server takes many seconds over its first write.
        goodput("run", "--run-dir=s3://test/first", "--no-python", "true", cwd=folder, variables=server.environment)
        cost = launch("goodput", folder, ["--run-dir=s3://test/run", *job, "--attach"], server.environment)
        yield Row("A job of 2 steps, in a bucket", size, cost, *peer)
        cost = goodput("report", "s3://test/run", cwd=folder, variables=server.environment)
        yield Row("`report`, in a bucket", size, cost, "In a folder", goodput("report", "run", cwd=folder))

    stored = folder / "run/checkpoints/step-2"
    yield Row("`checkpoint list`", size, goodput("checkpoint", "list", "run", cwd=folder))
    limit = timed("cksum", *stored.glob("*.safetensors"), cwd=folder)
    yield Row("`checkpoint verify`", size, goodput("checkpoint", "verify", stored, cwd=folder), "`cksum`", limit)
    convert = "Loading its files, and `torch.save`", python(_CONVERT, stored, cwd=folder)
    for form in ("torch", "dcp", "hf"):
        cost = goodput("checkpoint", "export", stored, f"--to={form}", f"--output={form}", cwd=folder)
        yield Row(f"`checkpoint export --to {form}`", size, cost, *convert)


def live(folder: Path, scale: int) -> Iterator[Row]:
    def until(condition: Callable[[RunStatus], object]) -> RunStatus:
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            with contextlib.suppress(GoodputError):  # it has yet to begin
                if condition(status := read_status(RunDir(folder / "run"))):
                    return status
            time.sleep(0.2)
        raise TimeoutError((folder / "output").read_text())

    def command(name: str, *flags: object) -> Cost:
        step = until(lambda status: status.activity == "training").step
        until(lambda status: status.step > step + 3)
        return goodput(name, "run", *flags, cwd=folder)

    size, words = _state(scale)
    write = "A write and fsync", python(_WRITE, 100 * scale << 20, cwd=folder)
    with contextlib.closing(Launch(folder)) as job:
        for node in ("n1", "n2"):
            flags = ["--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{_port()}"]
            flags += [f"--node-name={node}", "--local-addr=127.0.0.1"]
            job.start([*launcher_command("goodput", folder), *flags, *words, "--steps=1000000", "--attach"])
            until(lambda status: status.activity == "training")
        url = until(lambda status: status.warm_spares).metrics_url or ""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield Row("A scrape", size, median_of(21, lambda: called(lambda: opener.open(url).read())))
        yield Row("`status`, of a live job", size, command("status"))
        yield Row("`save`", size, command("save"), *write)
        saved = until(lambda status: status.checkpoint_step).checkpoint_step
        yield Row("`profile`, of 3 steps", size, command("profile"))
        yield Row("`rollback`, to a checkpoint", size, command("rollback", f"--to-step={saved}"))
        yield Row(
            "`update --trial 0`", size, command("update", "--trial=0", "--", *words[1:], "--steps=99999", "--attach")
        )
        yield Row("`drain`", size, command("drain", "n1"))
        yield Row("`stop`", size, command("stop"), *write)


def _port() -> int:
    """One for this process, below those that Linux hands out."""
    return 20000 + os.getpid() % 9000


def tours(folder: Path, scale: int) -> Iterator[Row]:
    words = ["--nproc-per-node=2", _JOB, "plain", f"--layers={4 * scale}", "--steps=400", "--attach"]
    yield Row("`drill`", f"{4 * scale} layers", goodput("drill", *words, cwd=folder))
    yield Row("`demo`", "", goodput("demo", cwd=folder))
