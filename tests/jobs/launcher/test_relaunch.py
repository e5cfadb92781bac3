"""A later launch of a run that the first release has stored."""

import json
import shutil
import sys

import torch

from tests.support.jobs import SCRIPTS


def test_a_run_of_format_1_reports_the_same_and_a_requeue_resumes_it(lab):
    sample = SCRIPTS.parent / "samples" / "run-format-1"
    lab.run_dir = shutil.copytree(sample / "slurm-7", lab.folder / "goodput-runs" / "slurm-7")
    shutil.copy(sample / "train.py", lab.folder)
    report = lab.report()
    since = ("attempt", "log", "restart", "start_seconds", "exact", "differs", "domains", "standby", "update")
    added = [tuple(map(each.pop, since)) for each in report["incidents"]]
    assert added == [(0, "logs/attempt-0/rank-0.log", "warm", None, None, [], [], False, None)]
    assert report.pop("actors") is None
    assert report == json.loads((sample / "report.json").read_text())

    requeued = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
    output = lab.goodput("run", "train.py", env=requeued | {"STEPS": "9", "OUT": "resumed.pt"}).wait()
    assert f"resumed at step 6 from {lab.run_dir}/checkpoints/step-6" in output
    assert "other arguments" not in output
    lab.start(sys.executable, "train.py", env={"STEPS": "9", "OUT": "unbroken.pt"}).wait()
    # Close, not equal: the first steps were taken on another processor.
    torch.testing.assert_close(*(torch.load(lab.folder / f"{name}.pt") for name in ("resumed", "unbroken")))
