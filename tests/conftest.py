import functools
import os
import shutil

import pytest
from hypothesis import settings

from benchmarks import ONLINE
from tests.support.jobs import PATIENCE, Lab

# Importing the benchmarks has cut this process off from the name server, which pip and the model hub need.
os.environ["RES_OPTIONS"] = ONLINE.get("RES_OPTIONS", "")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """`unbroken(steps, ranks)` is each rank's digest after a run of the trainer that nothing disturbed."""

    @functools.cache
    def digests(steps, ranks=2, flags=""):
        lab = Lab(tmp_path_factory.mktemp("unbroken"))
        try:
            lab.train("--restart cold --snapshot-every 1000000", f"--steps {steps} {flags}", ranks=ranks).wait(
                patience=PATIENCE + steps / 50
            )
            return lab.digests()
        finally:
            lab.close()

    return digests


@pytest.fixture(scope="session")
def require():
    """`require(program, package)` skips a test whose real component is missing. In CI it fails instead."""

    def check(program, package, *, root=False):
        problem = None
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            problem = f"needs {program}: apt-get install {package}"
        elif root and os.geteuid() != 0:
            problem = f"needs root, to run {program}"
        if problem:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)

    return check


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
