"""To be joined with torch_private."""

import torch
import torch.distributed as dist


def flight_recorder_dumps() -> list[bytes]:
    """As JSON, which needs no stack traces and so no GIL. NCCL has a recorder of its own, where it is built in."""
    c10d = torch._C._distributed_c10d
    dumpers = (getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    return [dump(True, False) for dump in dumpers if dump]


def process_groups() -> dict[str, list[int]]:
    """The members of each group that this rank is in, by the name that the flight recorder uses."""
    world = dist.distributed_c10d._world
    return {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}


def collective_timeout() -> float | None:
    """The default process group's own, in seconds."""
    if not dist.is_initialized():
        return None
    group = dist.distributed_c10d._get_default_group()
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return min((each._timeout.total_seconds() for each in options if each), default=None)
