import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from goodput.cli.main import main

HERE = Path(__file__).parent
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def gloo_dumps(tmp_path_factory):
    """A folder for each scenario of gloo_scenarios.py, holding its four ranks' real dumps."""
    folder = tmp_path_factory.mktemp("gloo")
    subprocess.run([sys.executable, HERE / "gloo_scenarios.py", folder], env=LOOPBACK, check=True, timeout=120)
    return folder


@pytest.fixture
def nccl_dumps():
    folder = HERE.parents[3] / "shared/data/flight-recorder"
    if not folder.is_dir():
        pytest.skip("needs other people's data: the real NCCL dumps")
    return folder


@pytest.fixture
def torchrun(tmp_path):
    """Run failing_job.py on three ranks in `tmp_path`, and give the file that holds its output."""

    def run(fault, *flags):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *flags, HERE / "failing_job.py", fault]
        log = tmp_path / "job.out"
        with log.open("wb") as output:
            job = subprocess.run(command, env=LOOPBACK, cwd=tmp_path, stdout=output, stderr=output, check=False)
        assert job.returncode == 1, log.read_text()
        return log

    return run


@pytest.fixture
def diagnose(capsys):
    def run(*arguments):
        assert main(["diagnose", "--format", "json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)["incidents"]

    return run


@pytest.fixture
def read(tmp_path, diagnose):
    def run(*lines):
        (tmp_path / "job.out").write_text("\n".join(lines) + "\n")
        return diagnose(tmp_path / "job.out")

    return run
