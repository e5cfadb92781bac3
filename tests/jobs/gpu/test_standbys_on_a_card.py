"""A standby that shares a real GPU with its worker."""

import subprocess

import pytest

from tests.support.jobs import GOODPUT

pytestmark = pytest.mark.gpu

SCRIPT = """
import pathlib, time, torch, goodput
model = torch.nn.Linear(1024, 1024).cuda()
if goodput.rehearsing():  # more than a standby may have, and less than is free
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (512 << 20), dtype=torch.uint8, device="cuda")
run = goodput.attach({"model": model})
for step in run.steps(600):
    torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    time.sleep(0.02)
"""


def test_a_standby_runs_out_of_memory_before_its_worker_does(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    words = [*GOODPUT, "run", "--standby", "--snapshot-every=5", "--max-restarts=0", "--run-dir=run", "job.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == 0 and "will be tried again: rank 0 raised torch.OutOfMemoryError" in done.stderr, (
        done.stderr
    )
