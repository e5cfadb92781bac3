"""Whether a device gets the Triton kernels."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch


@functools.cache
def triton_runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return False
    # Triton builds its launcher with the machine's C compiler and Python's headers, which slim images lack.
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_compiler and has_headers and torch.cuda.get_device_capability(device) >= (8, 0)
