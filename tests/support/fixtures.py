"""Fixtures that tests in several tiers use. What needs more than torch is imported when it is used."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from goodput.store.location import locate
from tests.support.in_place import InPlaceJob
from tests.support.machines import Machines
from tests.support.saving import Bench
from tests.support.slurm import Slurm


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def assert_resumes(alone, tmp_path, monkeypatch):
    """`assert_resumes(script, *faults)` calls `script(folder)` unbroken, and again with an exception in each of these
    optimizer steps, counted in each launch. It returns the same in both cases."""
    from goodput import attachment
    from tests.support.states import assert_same

    monkeypatch.setenv("GOODPUT_SNAPSHOT_EVERY", "1")

    def launch(script, name, fault=0):
        def count(*_):
            steps.append(0)
            if len(steps) == fault:
                raise MemoryError

        steps = []
        monkeypatch.setenv("GOODPUT_RUN_DIR", str(tmp_path / name / "run"))
        with contextlib.ExitStack() as stack:
            stack.callback(attachment._closing.close)
            stack.callback(register_optimizer_step_post_hook(count).remove)
            return script(tmp_path / name), len(steps)

    def check(script, *faults):
        unbroken, steps = launch(script, "unbroken")
        for fault in faults:
            with pytest.raises(MemoryError):
                launch(script, "broken", fault)
        broken, rest = launch(script, "broken")
        assert_same(broken, unbroken)
        assert rest <= steps - sum(faults) + 2 * len(faults)
        again, none = launch(script, "broken")
        assert_same(again, unbroken)
        assert none == 0

    return check


@pytest.fixture
def job(lab):
    return InPlaceJob(lab)


@pytest.fixture
def driver(lab, require):
    from tests.support.double import Driver

    require("gcc", "gcc")

    def start(**options):
        driver = stack.enter_context(contextlib.closing(Driver(lab.folder / "driver", **options)))
        lab.environment |= driver.environment
        return driver

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def tiny(lab):
    """In the lab's folder, as `tiny`."""
    from tests.support.tiny_llama import write_tiny_llama

    lab.environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(lab.folder / "cache")}
    return write_tiny_llama(lab.folder / "tiny")


@pytest.fixture
def stack(lab, shared):
    """`stack(name)` is that framework's job."""
    from tests.support.stacks import Stack

    def make(name):
        if (made := Stack(name, lab, shared)).variables is None:
            pytest.skip(f"needs {name}: make .venv/.stacks")
        return made

    return make


@pytest.fixture
def machines(lab, require):
    require("ip", "iproute2", root=True)
    require("nft", "nftables", root=True)
    machines = Machines(lab)
    yield machines
    machines.close()


@pytest.fixture
def slurm(lab, require):
    require("slurmctld", "slurm-wlm munge iproute2", root=True)
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, because it holds unix sockets
    slurm = Slurm(lab, folder)
    try:
        slurm("up", 4)
        yield slurm
    finally:
        slurm("down")
        shutil.move(folder, lab.folder / "slurm")  # for its logs


@pytest.fixture
def run_in_a_bucket(bucket, s3, lab):
    lab.run_dir = locate(bucket) / "run"
    lab.environment |= s3.environment
