"""Import it into any script, to inject faults and to note each step. It needs nothing of goodput.

OUT      a folder, in which each rank notes the digest of its parameters after each step of its first optimizer
FAULTS   such as kill@8,raise@14,hang@20. Each strikes the last rank once, just before that update.
         standby@4 only waits there until goodput has its standbys
AWAIT    a pattern of files. The first update waits for one, which a job of such short steps could otherwise outrun
TIME_SNAPSHOTS   if set, each of goodput's snapshots is noted as a save
"""

import hashlib
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_first = []


def _local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().cpu()


def _is_watched(optimizer):
    is_wrapper = hasattr(optimizer, "optimizers") or hasattr(optimizer, "optimizer")
    if is_wrapper or not any(group["lr"] for group in optimizer.param_groups):
        return False
    _first[:] = _first or [optimizer]
    return _first[0] is optimizer and not ("goodput" in sys.modules and sys.modules["goodput"].rehearsing())


def _steps(optimizer):
    counters = [each["step"] for each in (*optimizer.state.values(), *optimizer.param_groups) if "step" in each]
    return max((int(_local(each)) if isinstance(each, torch.Tensor) else each or 0 for each in counters), default=0)


def _note(event, **values):
    Path(os.environ["OUT"]).mkdir(exist_ok=True)
    rank = int(os.environ["RANK"])
    with Path(os.environ["OUT"], f"rank-{rank}.jsonl").open("a") as file:
        print(json.dumps({"event": event, "rank": rank, "time": time.time(), "pid": os.getpid(), **values}), file=file)


def time_saves(owner, name):
    """Note how long each call of the framework's own function holds up training."""
    original = getattr(owner, name)

    def timed(*args, **kwargs):
        began = time.monotonic()
        if (result := original(*args, **kwargs)) is not False:
            _note("save", seconds=time.monotonic() - began)
        return result

    setattr(owner, name, timed)


def _await_standbys():
    """Until every rank's has slept for two seconds, and so has rehearsed too."""
    since = time.monotonic()
    while time.monotonic() < since + 2:
        time.sleep(0.1)
        ready = json.loads(Path("run/nodes.json").read_text())["standbys"]
        if sum(map(len, ready.values())) < int(os.environ["WORLD_SIZE"]):
            since = time.monotonic()


def _before(optimizer, *_):
    while "AWAIT" in os.environ and _is_watched(optimizer) and not any(Path().glob(os.environ["AWAIT"])):
        time.sleep(0.05)
    if not _is_watched(optimizer) or int(os.environ["RANK"]) != int(os.environ["WORLD_SIZE"]) - 1:
        return
    for fault in filter(None, os.environ.get("FAULTS", "").split(",")):
        kind, step = fault.split("@")
        if _steps(optimizer) + 1 == int(step) and not (mark := Path(os.environ["OUT"], fault)).exists():
            if kind == "standby":
                _await_standbys()
                mark.touch()
                continue
            _note("fault", kind=kind)
            mark.touch()
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "raise":
                raise RuntimeError("an injected fault")
            time.sleep(600)


def _after(optimizer, *_):
    if _is_watched(optimizer):
        digest = hashlib.sha1()
        for each in (each for group in optimizer.param_groups for each in group["params"]):
            digest.update(_local(each).flatten()[: 1 << 16].contiguous().view(torch.uint8).numpy().tobytes())
        _note("step", step=_steps(optimizer), digest=digest.hexdigest())


if torch.cuda.device_count() == 1:  # NCCL refuses two ranks on one card only if it takes them to be on one host
    os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", LOCAL_RANK="0", NCCL_SOCKET_IFNAME="lo")
if "TIME_SNAPSHOTS" in os.environ:
    time_saves(importlib.import_module("goodput").Run, "step_done")
register_optimizer_step_pre_hook(_before)
register_optimizer_step_post_hook(_after)
