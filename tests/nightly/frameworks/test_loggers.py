"""After two kills, each logger's own reader finds one run."""

import json
import sys
from types import SimpleNamespace

import pytest

from goodput.harness.worker.startup.loggers import Loggers
from tests.platforms.test_adopting import run

JOB = """
import time, mlflow, torch, wandb, goodput
from torch.utils.tensorboard import SummaryWriter
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters())
run = goodput.attach({"model": model, "optimizer": optimizer})
if logs := torch.distributed.get_rank() == 0:
    wandb.init()
    mlflow.log_param("began", time.time())
    writers = SummaryWriter(), SummaryWriter(f"mine/attempt{run.attempt}")
for step in run.steps(12):
    if logs:
        wandb.log({"loss": step})
        mlflow.log_metric("loss", step, step=step)
        writers[0].add_scalar("loss", step, step)
        writers[0].flush()
    model(torch.ones(1)).backward()
    optimizer.step()
"""
READERS = """
import json, pathlib, mlflow
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
client, boards = mlflow.MlflowClient(), EventMultiplexer().AddRunsFromDirectory("runs").Reload()
runs = [each.info.run_id for each in client.search_runs("0")]
found = {
    "mlflow": [sorted({each.step for each in client.get_metric_history(name, "loss")}) for name in runs],
    "tensorboard": [sorted({each.step for each in boards.Scalars(name, "loss")}) for name in boards.Runs()],
}
pathlib.Path("found.json").write_text(json.dumps(found))
"""


@pytest.fixture
def offline(lab, use_extra):
    use_extra("loggers")
    lab.environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(lab.folder)}
    lab.environment |= {"MLFLOW_TRACKING_URI": (lab.folder / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    lab.environment["MLFLOW_DISABLE_TELEMETRY"] = "true"


def test_one_run_in_each(lab, offline):
    run(lab, JOB, [4, 4], "run")
    lab.start(sys.executable, "-c", READERS).wait()
    assert json.loads((lab.folder / "found.json").read_text()) == {
        "mlflow": [[*range(12)]],
        "tensorboard": [[*range(12)]],
    }
    # Offline, each start has a file, named after the run that `wandb sync` adds it to.
    files = list(lab.folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert (len(files), len({each.name for each in files})) == (3, 1)
    assert len(list((lab.folder / "mine").iterdir())) == 3


ROLLED_BACK = """
import sys, time, mlflow, torch, wandb, goodput
run = goodput.attach({"weight": torch.zeros(1)})
wandb.init(id=None, resume="allow")  # as Lightning calls it
if run.attempt:
    wandb.config.update({"folder": "first"})
    wandb.config.update({"folder": "second"})
    wandb.config.folder = "third"
for step in run.steps(int(sys.argv[1])):
    wandb.log({"loss": 100 * run.attempt + step}, step=step)
    mlflow.log_metric("loss", 100 * run.attempt + step, step=step)
"""
CURVES = """
import json, pathlib, struct, mlflow
from wandb.proto.wandb_internal_pb2 import Record

def history(path):
    # A short W&B file is a header, and records that each follow a checksum, a length and a type.
    data, at = path.read_bytes(), 7
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = Record.FromString(data[at + 7 : at + 7 + length]), at + 7 + length
        yield from (float(item.value_json) for item in record.history.item if "loss" in (item.key, *item.nested_key))

client = mlflow.MlflowClient()
files = sorted(pathlib.Path("wandb").glob("offline-run-*/run-*.wandb"), key=lambda path: path.stat().st_mtime)
found = {
    "wandb": [[path.name, list(history(path))] for path in files],
    "mlflow": [each.value for each in client.get_metric_history(client.search_runs("0")[0].info.run_id, "loss")],
}
pathlib.Path("found.json").write_text(json.dumps(found))
"""


def test_after_a_rollback_the_curve_has_the_steps_that_were_kept(lab, offline):
    script = lab.script(ROLLED_BACK)
    for steps in (3, 6):
        lab.run(script, steps, ranks=1).wait()
    lab.goodput("rollback", lab.run_dir, "--to-step=3").wait()
    lab.run(script, 6, ranks=1).wait()
    lab.start(sys.executable, "-c", CURVES).wait()
    found = json.loads((lab.folder / "found.json").read_text())
    (first, _), (second, _), (third, curve) = found["wandb"]
    assert first == second != third
    assert curve == found["mlflow"] == [0, 1, 2, 203, 204, 205]


def test_a_run_that_the_server_refuses_to_resume_is_begun_anew(monkeypatch):
    def init(**given):
        if "id" in given:
            raise RuntimeError("this run was deleted")
        return "a new run"

    monkeypatch.setitem(sys.modules, "wandb", wandb := SimpleNamespace(run=None, init=init))
    Loggers(
        SimpleNamespace(spec=SimpleNamespace(history="run-0", rollbacks=0, is_standby=False), obstacles=[])
    )._resume_wandb()
    assert wandb.init() == "a new run"
