"""A small job whose code a test edits while it runs."""

import json

from tests.support.jobs import TORCHRUN

SCRIPT = """
import argparse, hashlib, json, os, pathlib, time
import torch
import goodput
import recipe

parser = argparse.ArgumentParser()
parser.add_argument("--decay", type=float, default=0.0)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--token")
args = parser.parse_args()
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
torch.manual_seed(1 + rank)
run = goodput.attach({"model": model, "optimizer": optimizer})
os.makedirs(out := os.environ.get("OUT", "out"), exist_ok=True)
done = 0
for step in run.steps(args.steps):
    with run.recoverable():
        x = torch.randn(64, 16)
        loss = (model(x) - x[:, :1] - torch.randn(64, 1)).square().mean()
        (loss + args.decay * model.module.weight.square().sum()).backward()
        recipe.before_update(model, done)
        optimizer.step()
        optimizer.zero_grad()
        run.record(loss=loss)
        done += 1
        time.sleep(recipe.SECONDS * (out == "out"))
        if not run.rehearsing:
            state = [each.tolist() for each in (*model.parameters(), torch.rand(1))]
            digest = hashlib.sha256(repr(state).encode()).hexdigest()
            note = dict(event="step", step=step, rank=rank, time=time.time(), attempt=run.attempt, pid=os.getpid())
            with open(f"{out}/rank-{rank}.jsonl", "a") as file:
                print(json.dumps(note | dict(digest=digest, name=recipe.NAME, token=args.token)), file=file)
"""


def write_recipe(lab, name="first", before_update="pass", seconds=0.04, at_import=""):
    text = f"import os, time\nNAME = {name!r}\nSECONDS = {seconds}\n{at_import}\n"
    lab.script(f"{text}def before_update(model, done):\n    {before_update}\n", "job/recipe.py")


def write_job(lab, **recipe):
    write_recipe(lab, **recipe)
    return lab.script(SCRIPT, "job/train.py")


def trains_on(lab, job, name=None):
    """Waits for a few more steps, and returns the note of the last."""
    seen = len(lab.events("step", rank=0))
    note = job.until(lambda: lab.events("step", rank=0)[seen + 2 :], "more steps")[-1]
    assert name in (None, note["name"]), job.output
    return note


def update(lab, *words, code=0, run_dir=None):
    return lab.goodput("update", run_dir or lab.run_dir, *words).wait(code)


def last_digests(notes):
    """Of each step and rank, as that was last done."""
    return {(note["step"], note["rank"]): note["digest"] for note in notes}


def assert_as_if_unbroken(lab, name="first", ranks=2):
    """Each step that this code has done, the last among them, has the bits that it has under torchrun."""
    assert lab.events("step")[-1]["name"] == name
    ours = last_digests(lab.events("step", name=name))
    steps = max(step for step, _ in ours) + 1
    write_recipe(lab)
    command = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", "job/train.py", f"--steps={steps}"]
    lab.start(*command, env={"OUT": "unbroken", "GOODPUT_RUN_DIR": str(lab.folder / "unbroken-run")}).wait()
    lines = [line for path in lab.folder.glob("unbroken/rank-*") for line in path.read_text().splitlines()]
    theirs = last_digests(map(json.loads, lines))
    assert len(ours) > 10 and ours == {key: theirs[key] for key in ours}
