"""A gloo job in which rank 1 fails in the way that the argument names."""

import os
import signal
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace
from torch.distributed.elastic.multiprocessing.errors import record


class BadShard(Exception):
    pass


def fail(fault):
    if fault == "raise":
        raise BadShard("shard 7 has no index")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "oom":
        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError:
            print("".join(f"[rank1]: {line}" for line in traceback.format_exc().splitlines(True)), file=sys.stderr)
    dump()
    threading.Event().wait()


def dump():
    Path(f"trace_{dist.get_rank()}").write_bytes(_dump_fr_trace(True, False, False))


@record
def main():
    dist.init_process_group("gloo")
    dist.barrier()
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
    if dist.get_rank() == 1:
        fail(sys.argv[1])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # both victims get to report
    try:
        dist.all_reduce(torch.ones(4))
    finally:
        dump()


main()
