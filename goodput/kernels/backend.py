"""Whether a device gets the Triton kernels."""

import functools
import importlib.util
import os
import shutil

import torch


@functools.cache
def triton_runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return False
    # Triton builds its launcher with the machine's C compiler, which slim images lack.
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    return has_compiler and torch.cuda.get_device_capability(device) >= (8, 0)
