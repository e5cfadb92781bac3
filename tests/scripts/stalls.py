"""Jobs that stall in ways that the trainer's flags cannot express. The first argument picks one."""

import os
import random
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import goodput

kind, rank = sys.argv[1], int(os.environ["RANK"])
faulty = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
dist.init_process_group("gloo", timeout=timedelta(minutes=20))
pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])] if kind == "subgroup" else []
model = torch.nn.Linear(8, 8)
if kind == "compile":
    model = torch.compile(model)


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if faulty and rank == 1 and index == 5:
            time.sleep(3600)
        return index


def wait_for_a_file_that_never_comes():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    while not Path("never").exists():
        time.sleep(0.05)


def cut_the_network():
    """Drop the packets of the connections that exist now. The test runs in a network namespace of its own."""
    if rank == 0:
        ports = ",".join(str(connection.laddr.port) for connection in psutil.Process().net_connections())
        chain = "add table ip cut; add chain ip cut out { type filter hook output priority 0; }"
        subprocess.run(["nft", f"{chain}; add rule ip cut out tcp sport {{{ports}}} drop"], check=True)
        Path("cut").touch()
    while not Path("cut").exists():
        time.sleep(0.01)


def pipeline_step():
    activations = torch.zeros(4)
    if rank:
        dist.recv(activations, rank - 1)
    time.sleep(1.2)
    if rank < dist.get_world_size() - 1:
        dist.send(activations, rank + 1)


batches = iter(torch.utils.data.DataLoader(Shards(), num_workers=1)) if kind == "loader" else None
run = goodput.attach({"model": model})
for step in run.steps({"pipeline": 3, "uneven": 30}.get(kind, 10)):
    model(torch.ones(8))
    now = faulty and step == 5
    if kind == "loader":
        next(batches)
    elif kind == "subgroup":
        if now and rank == 3:
            time.sleep(3600)
        dist.all_reduce(torch.zeros(1), group=pairs[rank // 2])
    elif kind == "mismatch" and now and rank == 2:
        dist.all_gather([torch.zeros(1) for _ in range(3)], torch.zeros(1))
    elif kind == "poll" and now:
        wait_for_a_file_that_never_comes()
    elif kind == "network" and now:
        cut_the_network()
    elif kind == "pipeline":
        pipeline_step()
    elif kind == "uneven":
        time.sleep(random.Random(step).choice([0.1, 0.1, 0.1, 0.1, 2.0]))
    elif kind == "declared" and step in (3, 5) and rank == 0:
        with run.phase("save", timeout="1h" if step == 3 else 2):
            time.sleep(5 if step == 3 and faulty else 3600 if now else 0)
    dist.all_reduce(torch.zeros(1))

if kind == "exit" and rank == 1:
    threading.Thread(target=threading.Event().wait).start()  # not a daemon, so the interpreter waits for it
dist.destroy_process_group()
