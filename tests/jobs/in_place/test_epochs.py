"""A loader's epoch, after restores at and across the end of a pass."""

import json

import pytest

SCRIPT = """
import json, os, sys, torch, goodput
samples = torch.arange(6)
loader = torch.utils.data.DataLoader(samples, 2, sampler=torch.utils.data.DistributedSampler(samples, 1, 0))
run = goodput.attach({"data": loader})
def epochs():
    for epoch in range(first // 3, 100):
        loader.sampler.set_epoch(epoch)
        yield from loader
first, seen = run.step, open("seen", "a", buffering=1)
batches = run.batches(loader) if sys.argv[1] == "run.batches" else epochs()
for step in run.steps(20):
    with run.recoverable():
        next(batches)
        print(json.dumps([step, loader.sampler.epoch]), file=seen)
        if [str(step)] == sys.argv[2 + run.attempt :][:1]:
            raise ValueError
os._exit(0)
"""


@pytest.mark.parametrize(
    ("mode", "loop", "faults"), [("warm", "run.batches", [6]), ("in-place", "generator", [3, 5, 9, 13])]
)
def test_each_step_has_its_own_epoch(lab, mode, loop, faults):
    lab.run(
        f"--restart={mode}", "--snapshot-every=2", "--max-restarts=9", lab.script(SCRIPT), loop, *faults, ranks=1
    ).wait()
    seen = [json.loads(line) for line in (lab.folder / "seen").read_text().splitlines()]
    assert len(seen) >= 20 + len(faults) and seen == [[step, step // 3] for step, _ in seen]
