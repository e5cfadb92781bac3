"""Call a function on each rank of a real gloo group. The ranks are forks of a server that has imported torch."""

import atexit
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from goodput.harness.worker import guest
from tests.support import zygote
from tests.support.jobs import TIMEOUT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.tensor.parallel",
        "goodput.attachment",
    ]
)


def on_ranks(count, function, *args, env=None):
    """What `function(*args)` returns on each rank. It must be a module's top-level function."""
    with TemporaryDirectory(dir="/dev/shm") as scratch:
        workers = [
            _CONTEXT.Process(
                target=_rank, args=(rank, count, Path(scratch), env or {}, zygote.address(), function, args)
            )
            for rank in range(count)
        ]
        try:
            for worker in workers:
                worker.start()
            while (running := [w.sentinel for w in workers if w.exitcode is None]) and not any(
                w.exitcode for w in workers
            ):
                assert wait(running, TIMEOUT), "the ranks hang"
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        said = "".join(path.read_text() for path in sorted(Path(scratch).glob("said-*")))
        codes = [worker.exitcode for worker in workers]
        assert codes == [0] * count, f"exit codes {codes}: {said}"
        sys.stderr.write(said)
        return [torch.load(Path(scratch, f"result-{rank}"), weights_only=False) for rank in range(count)]


def _rank(rank, count, scratch, env, agents, function, args):
    zygote.use(agents)
    guest.start_agent = zygote.start_agent
    os.dup2(os.open(scratch / f"said-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    for name in [name for name in os.environ if name.startswith("GOODPUT_")]:
        del os.environ[name]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    os.environ.update({"GOODPUT_SNAPSHOT_DIR": str(scratch)} | env)
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", rank=rank, world_size=count, store=dist.FileStore(f"{scratch}/store", count))
        torch.save(function(*args), scratch / f"result-{rank}")
        atexit._run_exitfuncs()
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
