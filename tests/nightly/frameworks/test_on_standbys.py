"""Loggers and frameworks under `--standby`."""

import json
import sys

import pytest

from tests.nightly.frameworks.test_loggers import offline  # noqa: F401
from tests.support.stacks import Stack
from tests.support.standbys import StandbyJob

MODES = pytest.mark.parametrize("mode", ["warm", "in-place"])
OPENING = """
import mlflow, wandb
if rank:
    logger = wandb.init()
    wandb.define_metric("pid", summary="max")
    mlflow.log_metric("set up by", os.getpid())
"""
LOGGING = "rank and (logger.log({'pid': os.getpid()}), mlflow.log_metric('pid', os.getpid(), step=step))"
READER = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs("0")
curves = [client.get_metric_history(run.info.run_id, name) for name in ("set up by", "pid")]
print(json.dumps([sorted({point.value for point in curve}) for curve in curves]))
"""


@MODES
def test_a_standby_writes_to_the_loggers_only_once_it_is_called(lab, offline, mode):  # noqa: F811
    def in_mlflow():
        return json.loads(lab.start(sys.executable, "-c", READER).wait().splitlines()[-1])

    job = StandbyJob(lab, f"--set-up={OPENING}", f"--each-step={LOGGING}", "--pause=0.2")
    job.start(f"--restart {mode}")
    job.until_asleep()
    first = job.worker(1)
    assert in_mlflow() == [[first.pid], [first.pid]]
    assert len(list(lab.folder.glob("wandb/offline-run-*"))) == 1
    first.kill()
    job.until_stepping(1)
    second = job.worker(1)
    job.stop()
    assert job.restarts() == [(mode.replace("-", "_"), True)]
    assert in_mlflow() == [[first.pid], sorted([first.pid, second.pid])]
    files = sorted(lab.folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert (len(files), len({each.name for each in files})) == (2, 1)
    assert str(second.pid).encode() in files[1].read_bytes()


@MODES
@pytest.mark.parametrize("name", ["megatron", "torchtitan", "olmo-core"])
def test_a_pretraining_framework_goes_on_exactly(lab, shared, name, mode):
    stack = Stack(name, lab, shared)
    if stack.variables is None:
        pytest.skip(f"needs {name}: make .venv/.stacks")
    output = stack.run(f"--auto-attach --standby --restart={mode} --hang-timeout=10m", FAULTS="standby@4,kill@4")
    found = [(each["restart"], each["standby"], each["exact"]) for each in lab.report()["incidents"] if each["restart"]]
    assert found == [(mode.replace("-", "_"), True, True)], output
    assert stack.digests() == stack.unbroken()


TRAINERS = {
    "transformers": """
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
set_seed(0)
class Model(nn.Sequential):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}
model = Model(nn.Linear(16, 64), nn.Dropout(0.1), nn.Linear(64, 1))
class Note(TrainerCallback):
    def on_step_end(self, _, state, *more, **named):
        note(state.global_step - 1)
options = dict(use_cpu=True, ddp_backend="gloo", report_to=["tensorboard"], logging_steps=1, save_steps=10)
data = [{"x": each, "labels": each[:1]} for each in torch.rand(44, 16)]
Trainer(model, TrainingArguments("own", max_steps=10**6, **options), train_dataset=data, callbacks=[Note()]).train()
""",
    "lightning": """
import lightning
lightning.seed_everything(0)
class Model(lightning.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(16, width), nn.Dropout(0.1), nn.Linear(width, 1))
    def training_step(self, batch):
        self.log("loss", loss := self.layers(batch).square().mean())
        return loss
    def on_train_batch_end(self, *_):
        note(self.global_step - 1)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
model = Model()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=10**6, enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.rand(44, 16), 5))
""",
}
NOTES = """
import argparse, hashlib, json, os, pathlib, time, torch, goodput
from torch import nn
parser = argparse.ArgumentParser()
for name, default in (("out", ""), ("steps", 10**9), ("pause", 0.1)):
    parser.add_argument(f"--{name}", type=type(default), default=default)
args, rank = parser.parse_args(), int(os.environ["RANK"])
os.makedirs(args.out, exist_ok=True)
def write(event, **fields):
    common = {"event": event, "rank": rank, "pid": os.getpid(), "time": time.monotonic()}
    common["rehearsing"] = goodput.rehearsing()
    with open(f"{args.out}/rank-{rank}.jsonl", "a") as file:
        file.write(json.dumps(common | fields) + "\\n")
def note(step):
    digest = hashlib.sha256(repr([each.tolist() for each in model.parameters()]).encode()).hexdigest()
    write("step", step=step, attempt=int(os.environ["TORCHELASTIC_RESTART_COUNT"]), digest=digest)
    time.sleep(args.pause)
    if step + 1 == args.steps:
        torch.distributed.barrier()
        os._exit(0)
write("began")
"""


@pytest.mark.parametrize(("name", "mode"), [("transformers", "warm"), ("lightning", "warm"), ("lightning", "in-place")])
def test_a_trainer_gets_the_standbys_of_a_warm_restart(lab, name, mode):
    job = StandbyJob(lab, script=lab.script(NOTES + TRAINERS[name]))
    job.start(f"--auto-attach --restart {mode}")
    for attempt in (1, 2):
        job.until_asleep()
        job.worker(attempt % 2).kill()
        job.until_stepping(attempt)
    job.stop()
    assert job.restarts() == [("warm", True)] * 2
    assert len({each.parent for each in lab.folder.rglob("events.out.tfevents.*")}) == 1
    job.assert_exact()
