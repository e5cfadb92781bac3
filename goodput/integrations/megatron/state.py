"""Megatron's state as boxes of whole tensors, so that it can be exported, and resumed at another data-parallel size."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values

from goodput.attachment import sharded
from goodput.checkpoint.state.modules import Stages, Weights
from goodput.checkpoint.state.objects import Shards
from goodput.errors import StateError
from goodput.integrations.adapters import Stateful, refuse_if

FLOPS = "num_floating_point_operations_so_far"
_COUNTERS = ("iteration", "consumed_train_samples", "skipped_train_samples", "consumed_valid_samples", FLOPS)
_OPTIMIZERS = {"DistributedOptimizer", "Float16OptimizerWithFloat16Params", "FP32Optimizer", "ChainedOptimizer"}


def require_known(config: Any, model: list[Any], optimizer: Any) -> None:
    kinds = {type(each).__name__ for each in (optimizer, *parts_of(optimizer), *model)}
    for kind in kinds - _OPTIMIZERS - {"DistributedDataParallel"}:
        refuse_if(True, f"Megatron's {kind}")
    refuse_if(config.ddp.fp8_param_gather or config.ddp.fp4_param_gather, "quantized parameters")
    refuse_if(config.model.transformer.gtp_weight_remat_size > 1, "weights that are sharded for rematerialization")
    refuse_if(config.data.dataloader.dataloader_type == "external", "the place of an external data loader")


def parts_of(optimizer: Any) -> list[Any]:
    return [each for each in getattr(optimizer, "chained_optimizers", [optimizer]) if not each.is_stub_optimizer]


def describe(
    chunks: list[Any], optimizer: Any, scheduler: Any, counters: Any, has_stale_weights: Callable[[], bool]
) -> dict[str, Any]:
    """The dict to attach."""
    weights, copies, trained = _weights(chunks, copies_trained=not has_stale_weights())
    parts = parts_of(optimizer)
    return {
        "model": Stages(chunks, lambda: Weights(weights, trained if has_stale_weights() else ())),
        "copies": Shards(copies),
        "masters": Shards(dict(_masters(chunks, parts))),
        # Its own `load_state_dict` adds to the steps that it has.
        "scheduler": Stateful(lambda: scheduler.num_steps, lambda steps: scheduler.step(steps - scheduler.num_steps)),
        "counters": Stateful(lambda: {name: getattr(counters, name) for name in _COUNTERS}, vars(counters).update),
        "tracker": Stateful(lambda: {"place": _place(), "states": _tracked()}, _set_tracked),
        **{f"optimizer{index}": each.optimizer for index, each in enumerate(parts)},
        **{
            f"scaler{index}": each.grad_scaler for index, each in enumerate(parts) if getattr(each, "grad_scaler", None)
        },
    }


def _place(*, is_expert: bool = False) -> str:
    """This rank's part of the model. The ranks of one data-parallel group have the same."""
    stage = f"pp{mpu.get_pipeline_model_parallel_rank()}of{mpu.get_pipeline_model_parallel_world_size()}"
    if is_expert:
        experts = f"ep{mpu.get_expert_model_parallel_rank()}of{mpu.get_expert_model_parallel_world_size()}"
        return f"{stage}-{experts}-tp{mpu.get_expert_tensor_parallel_rank()}"
    return f"{stage}-tp{mpu.get_tensor_model_parallel_rank()}of{mpu.get_tensor_model_parallel_world_size()}"


def _is_expert(tensor: torch.Tensor) -> bool:
    return not getattr(tensor, "allreduce", True)


@functools.cache
def _replicas(is_expert: bool) -> list[int]:
    group = mpu.get_expert_data_parallel_group() if is_expert else mpu.get_data_parallel_group(True)
    return list(dist.get_process_group_ranks(group))


def _weights(
    chunks: list[Any], *, copies_trained: bool
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor], set[str]]:
    """The boxes of Megatron's own checkpoints; those that another part of the model has too; and the trained ones."""
    layout = {
        "singleton_local_shards": True,
        "non_homogeneous_layers": True,
        "dp_cp_group": mpu.get_data_parallel_group(True),
    }
    weights, copies, trained = {}, {}, set()
    for described in (each for chunk in chunks for each in nested_values(chunk.sharded_state_dict(metadata=layout))):
        if not isinstance(held := getattr(described, "data", None), torch.Tensor) or "_extra_state" in described.key:
            continue
        replicas = _replicas(_is_expert(held))
        for piece in nested_values(described.build()) if hasattr(described, "build") else [described]:
            axes = piece.prepend_axis_num
            key = ".".join([piece.key, *map(str, piece.global_offset[:axes])])
            data = piece.data.detach()
            refuse_if(data.untyped_storage().data_ptr() != held.untyped_storage().data_ptr(), f"{key}, which is a copy")
            if any(piece.replica_id[:-1]) and held.requires_grad and not copies_trained:
                continue
            if any(piece.replica_id[:-1]):
                copies[f"{_place(is_expert=_is_expert(held))}.{key}"] = sharded(
                    data, data.shape, [0] * data.dim(), replicas=replicas
                )
            else:
                weights[key] = sharded(data, piece.global_shape[axes:], piece.global_offset[axes:], replicas=replicas)
                trained |= {key} if held.requires_grad else set()
    return weights, copies, trained


def _masters(chunks: list[Any], optimizers: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """What the torch optimizers step. Under the distributed optimizer, each is a stretch of a flattened parameter."""
    names = {each: f"{index}.{name}" for index, chunk in enumerate(chunks) for name, each in chunk.named_parameters()}
    keys = {each: f"{_place(is_expert=_is_expert(each))}.{name}" for each, name in names.items()}
    if not hasattr(optimizers[0], "model_param_group_index_map"):
        for each in filter(lambda each: each.requires_grad, names):
            master = getattr(each, "main_param", each)
            yield keys[each], sharded(master, master.shape, [0] * master.dim(), replicas=_replicas(_is_expert(each)))
    for optimizer in optimizers:
        for each, (group, index) in getattr(optimizer, "model_param_group_index_map", {}).items():
            master = optimizer.optimizer.param_groups[group]["params"][index]
            start = optimizer._get_model_param_range_map(each)["param"].start
            is_alone = optimizer.ddp_config.num_distributed_optimizer_instances == 1
            yield keys[each], sharded(master, [each.numel()], [start], replicas=[dist.get_rank()] if is_alone else None)


def _tracked() -> dict[str, torch.Tensor]:
    states = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {name: each.get_state() if isinstance(each, torch.Generator) else each for name, each in states.items()}


def _set_tracked(stored: dict[str, Any]) -> None:
    tracker = tensor_parallel.get_cuda_rng_tracker()
    states = tracker.get_states()
    for name, state in stored["states"].items():  # a CUDA graph has captured the generator itself
        states[name] = states[name].set_state(state) if isinstance(states.get(name), torch.Generator) else state
    tracker.set_states(states)


def on_resize(key: str, old: list[Any]) -> Any:
    if key == "tracker" and (alike := [each for each in old if each["place"] == _place()]):
        return alike[mpu.get_data_parallel_rank(True) % len(alike)]
    if key.startswith("optimizer") and "." not in key:  # a fused optimizer counts no steps for a group that is empty
        versions = [each for each in old if each]
        groups = zip(*(each["param_groups"] for each in versions), strict=True)
        return versions[0] | {"param_groups": [max(each, key=lambda group: group.get("step", 0)) for each in groups]}
    raise StateError(
        f"{key} cannot be divided anew: only the data-parallel size may change, or use Megatron's checkpoint"
    )


def newest_step(checkpoint: Any) -> int:
    if checkpoint.finetune or not checkpoint.load:
        return 0
    tracker = Path(checkpoint.load, "latest_checkpointed_iteration.txt")
    return int(text) if tracker.is_file() and (text := tracker.read_text().strip()).isdecimal() else 0
