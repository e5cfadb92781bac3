"""A real CUDA build of torch, with a stand-in driver. `make core-test` installs such a build."""

import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from goodput import torch_private
from goodput.monitors.flight_recorder import parse_dump
from tests.support.jobs import SCRIPTS
from tests.support.nvml import StandInNvml

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

SCRIPT = """
import os, sys
early = sorted({"asks", "starts_cuda", "torch._dynamo"} & sys.modules.keys())
import torch, torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp
import asks, starts_cuda
print("preloaded", early, flush=True)
if "asks" not in early:  # a restart does not wait for the fork server to finish
    os.kill(os.getpid(), 9)
print("parent", os.getppid(), flush=True)
"""


@pytest.fixture
def calls(lab, require):
    """The file that lists the processes which have called cuInit."""
    require("gcc", "gcc")
    source, library = SCRIPTS.parent / "support" / "libcuda.c", lab.folder / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    (log := lab.folder / "calls").touch()
    lab.environment |= StandInNvml(lab.folder).environment | {"STAND_IN_CUDA_LOG": str(log)}
    return log


def test_the_check_sees_when_the_cuda_runtime_starts_the_driver(lab, calls):
    code = (
        "import torch, goodput.attachment\n"
        "from goodput.harness.process.fork_server.fork_safety import has_touched_cuda\n"
        "before = has_touched_cuda()\n"
        "torch.cuda.is_available()\n"
        "print(before, has_touched_cuda(), torch.cuda.is_initialized())"
    )
    assert lab.start(sys.executable, "-c", code).wait().splitlines()[-1] == "False True False"
    assert calls.read_text()


def test_a_module_that_starts_cuda_is_left_out_of_the_fork_server_and_one_that_only_asks_is_not(lab, calls):
    lab.script("import torch; AVAILABLE = torch.cuda.is_available()", "site-packages/asks.py")
    lab.script("import torch; COUNT = torch._C._cuda_getDeviceCount()", "site-packages/starts_cuda.py")
    output = lab.run(
        "--max-restarts", 9, lab.script(SCRIPT), ranks=1, env={"PYTHONPATH": str(lab.folder / "site-packages")}
    ).wait()
    assert "starts_cuda and what imports it are imported again at each restart, because it initialises CUDA" in output
    assert "preloaded ['asks', 'torch._dynamo']" in output
    assert output.partition("parent ")[2].split()[0] not in calls.read_text().split()


def test_the_bindings_of_nccl_that_goodput_calls_are_there():
    # Those of gloo and NCCL, and later also of `nccl2` and `nccl-lazy`.
    recorders = 4 if torch.__version__ >= "2.15" else 2
    assert len([parse_dump(dump) for dump in torch_private.flight_recorder_dumps()]) == recorders
    assert hasattr(dist.ProcessGroupNCCL, "get_error")
    assert torch._C._distributed_c10d.ErrorType.SUCCESS.name == "SUCCESS"


def test_an_abort_calls_only_what_this_release_of_nccls_backend_has():
    backend = mock.Mock(dist.ProcessGroupNCCL)
    backend.name.return_value = "nccl2" if dist.ProcessGroupNCCL.__name__.endswith("2") else "nccl"
    torch_private.abort_groups([mock.Mock(_device_types=[torch.device("cuda")], _get_backend=lambda _: backend)])
    assert [call[0] for call in backend.method_calls] == ["name", "abort"]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_making_an_nccl_group_gets_as_far_as_looking_for_a_gpu():
    spec = torch_private.GroupSpec("0", "", 0, 1, [], {"cuda": "nccl"}, None, timedelta(seconds=99), None)
    with pytest.raises((RuntimeError, ValueError), match=r"no GPUs found|requires at least one CUDA device"):
        torch_private.new_real_group(spec, dist.HashStore())
