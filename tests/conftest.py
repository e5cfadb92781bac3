import atexit
import contextlib
import fcntl
import os
import re
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from benchmarks import ONLINE
from benchmarks.s3 import TOOLS, s3_server
from tests.support import zygote
from tests.support.jobs import TIMEOUT, Lab
from tests.support.mounts import Mounts

pytest_plugins = ["tests.support.fixtures", "tests.support.ray"]

# All that a test may skip for in CI.
_NOT_IN_CI = re.compile(r"needs a CUDA|needs other people's data")

# Importing the benchmarks has cut this process off from the name server, which pip and the model hub need.
os.environ["RES_OPTIONS"] = ONLINE.get("RES_OPTIONS", "")

with contextlib.suppress(ImportError):  # the tests that need a card run with pytest alone
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder for all the processes of this test run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture
def lab(tmp_path, shared):
    lab = Lab(tmp_path)
    # Imports are most of a short job's time. So a script that several tests run starts cold only once.
    lab.environment["GOODPUT_IMPORTS_DIR"] = str(shared / "imports")
    yield lab
    lab.close()


@pytest.fixture
def mounts(lab, require):
    """`mounts(count, shared_locks=...)` moves the lab's run directory to a shared file system."""
    require("bindfs", "bindfs fuse3", root=True)
    with contextlib.ExitStack() as stack:
        yield lambda count, **options: stack.enter_context(contextlib.closing(Mounts(lab, count, **options)))


@pytest.fixture(scope="session")
def unbroken(shared):
    """`unbroken(steps, ranks)` is each rank's digest after a cold run of the trainer that nothing disturbed."""

    def digests(steps, ranks=2, flags=""):
        lab = Lab(shared / f"unbroken {steps} {ranks} {flags}")
        lab.folder.mkdir(exist_ok=True)
        with (lab.folder / "turn").open("w") as turn, contextlib.closing(lab):
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not lab.digests():
                job = lab.train("--restart cold --snapshot-every 1000000", f"--steps {steps} {flags}", ranks=ranks)
                job.wait(timeout=TIMEOUT + steps / 50)
            return lab.digests()

    return digests


@pytest.fixture(scope="session")
def require():
    """`require(program, package)` skips a test whose real component is missing."""

    def check(program, package, *, root=False):
        problem = None
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            problem = f"needs {program}: apt-get install {package}"
        elif root and os.geteuid() != 0:
            problem = f"needs root, to run {program}"
        if problem:
            pytest.skip(problem)

    return check


@pytest.fixture(scope="session")
def platform_tools():
    if not (TOOLS / "conda/bin/weed").exists():
        pytest.skip("needs servers: tests/platforms/kube-cluster install")


@pytest.fixture(scope="session")
def s3(platform_tools):
    """A real server. Every client that this process makes or starts from now on is pointed at it."""
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3):
    """The URL of an empty folder."""
    return f"s3://test/{uuid.uuid4().hex}"


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """Lets `goodput.attach` run in this process, as under plain `python`. The value is the checkpoint directory."""
    from goodput import attachment
    from goodput.harness.worker import exit_status, guest

    for name in list(os.environ):
        if name.startswith("GOODPUT_") or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GOODPUT_RUN_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("GOODPUT_SNAPSHOT_DIR", str(tmp_path / "memory"))
    # Earlier tests may have failed, or called `sys.exit`, in this same process.
    monkeypatch.delattr("sys.last_value", raising=False)
    monkeypatch.setattr(exit_status, "_last_code", None)
    monkeypatch.setattr(guest, "start_agent", zygote.start_agent)
    yield tmp_path / "run" / "checkpoints"
    attachment._closing.close()
    atexit.unregister(attachment._closing.close)


@pytest.fixture
def use_extra(lab):
    """`use_extra(name)` gives the lab's jobs the packages that `make nightly` has put in that folder."""

    def use(name):
        if not (folder := Path(sys.prefix, "extras", name)).exists():
            pytest.skip(f"needs {name}: make .venv/.extras")
        lab.environment["PYTHONPATH"] = ":".join(filter(None, [str(folder), lab.environment.get("PYTHONPATH")]))
        lab.environment["PATH"] = f"{folder}/bin:{lab.environment['PATH']}"

    return use


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """In CI, a test that skips has failed."""
    report = yield
    if report.skipped and os.environ.get("CI") and not _NOT_IN_CI.match(reason := str(call.excinfo.value)):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {reason}"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
