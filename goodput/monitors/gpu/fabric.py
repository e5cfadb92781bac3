"""The NVLink domain of this node, on systems such as NVL72 whose NVLinks reach other nodes."""

import ctypes
import uuid

import pynvml

from goodput.monitors.gpu.nvml import initialise
from goodput.utils.log import ignoring


def nvlink_domain() -> str | None:
    """As `CLUSTER.CLIQUE`, which is how Kubernetes' label `nvidia.com/gpu.clique` has it. May block for ever."""
    with ignoring(pynvml.NVMLError):
        for index in range(initialise()):
            if domain := _domain_of(index):
                return domain
    return None


def _domain_of(index: int) -> str | None:
    with ignoring(pynvml.NVMLError, AttributeError):  # a lost GPU, an older driver, or older bindings
        fabric = pynvml.c_nvmlGpuFabricInfo_t()
        pynvml.nvmlDeviceGetGpuFabricInfo(pynvml.nvmlDeviceGetHandleByIndex(index), ctypes.byref(fabric))
        has_joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == pynvml.NVML_SUCCESS
        if has_joined and any(fabric.clusterUuid):  # it is zero where the switches serve only this node
            return f"{uuid.UUID(bytes=bytes(fabric.clusterUuid))}.{fabric.cliqueId}"
    return None
