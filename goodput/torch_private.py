"""Every use of a private name of torch or torchdata. When a release moves one, this is the file to mend."""

import contextlib
import functools
import importlib
import inspect
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import islice, repeat
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import dataloader

from goodput.utils.imports import replace_everywhere
from goodput.utils.log import ignoring
from goodput.utils.threads import run_in_daemon_thread

if TYPE_CHECKING:
    from torch.distributed.launcher.api import LaunchConfig
    from torch.distributed.tensor import DeviceMesh, Placement

TESTED = (2, 11), (2, 16)
# The attributes under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# Activation checkpointing's hooks only rename keys, and FSDP2's only matter if a load replaces the parameters.
_WRAPPER_HOOKS = ("torch.distributed.algorithms._checkpoint.", "torch.distributed.fsdp._fully_shard.")
# The function in torch.distributed.checkpoint that takes a step with lr=0, only to make optimizer state.
PRIMING_FUNCTION = "_init_optim_state"
# What a learning-rate scheduler sets on its optimizer at the first step.
STEPPED_FLAG = "_opt_called"
# The older names of `all_gather_single` and `reduce_scatter_single`.
FLAT_COLLECTIVES = ("_allgather_base", "_reduce_scatter_base")
# From torch 2.15, "nccl" gives a backend that has the first of these names.
_NEWER_NCCL_BACKENDS = ("nccl2", "nccl-lazy")
# The events and partial sums that a group of FSDP2's parameters holds within a step.
_FSDP_LEFT_BY_A_PASS = (
    "_post_reduce_event",
    "_reshard_after_forward_event",
    "_all_reduce_state",
    "_partial_reduce_output",
)
# What the metadata of a DCP folder may refer to, beyond the classes in its own `metadata` module.
DCP_PICKLE_GLOBALS = frozenset(
    {("torch.distributed.checkpoint.filesystem", "_StorageInfo"), ("torch.serialization", "_get_layout")}
)


def untested_version(version: str = torch.__version__) -> str | None:
    """A warning, if the tests of this file have not been run on this release of torch."""
    oldest, newest = TESTED
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return None
    return (
        f"torch {version} is outside the releases that goodput is tested with, {oldest[0]}.{oldest[1]} to "
        f"{newest[0]}.{newest[1]}; `goodput drill` shows whether your job recovers on it"
    )


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False) -> None:
    """`copy_` for each pair, without Python's cost for each."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=non_blocking)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """All their elements in one flat tensor, by one kernel."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that rise with each change in place that autograd sees, which one through `.data` is not."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def watch_changes(tensor: Tensor) -> Callable[[], bool]:
    """Tells whether a dense tensor has been changed in place since, without keeping its memory alive."""
    twin = tensor.detach() if type(tensor) is Tensor and not tensor.is_sparse else torch.empty(0)
    twin.data = twin.new_empty(0)  # it keeps the version counter that the two share
    before = twin._version
    return lambda: twin._version != before


def allow_foreach(subclass: type[Tensor]) -> type[Tensor]:
    """Have torch's utilities give a subclass the same kernels as a plain tensor. The others may round differently."""
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(subclass)
    return subclass


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values as they are. Coalescing would change the order of later sums."""
    return tensor._indices(), tensor._values()


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's `to_local()`, without the autograd function that makes it cost microseconds. Others as they are."""
    return getattr(tensor, "_local_tensor", tensor)


def set_local_shard(tensor: Tensor, part: Tensor) -> None:
    """Have `local_shard` give this part of a plain tensor."""
    vars(tensor)["_local_tensor"] = part


def local_shards(tensors: Collection[Tensor]) -> list[Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def shard_offsets(shape: torch.Size, mesh: "DeviceMesh", placements: "Sequence[Placement]") -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def shards_are_boxes(mesh: "DeviceMesh", placements: "Sequence[Placement]") -> bool:
    """False if a rank's rows are interleaved with others'. FSDP over TP is strided too, but its strides cancel."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    for index, placement in enumerate(placements):
        if isinstance(placement, _StridedShard):
            later = [(at, p) for at, p in enumerate(placements) if at > index and isinstance(p, Shard | _StridedShard)]
            if placement.split_factor != math.prod(mesh.size(at) for at, p in later if p.dim == placement.dim):
                return False
    return True


def synchronised_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters that DDP keeps equal on all ranks of its group."""
    hooks = {getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks}
    if hooks & {"post_localSGD_hook", "noop_hook"}:
        return []
    return [*ddp._module_parameters, *ddp._delay_all_reduce_params]


def joins(ddp: DistributedDataParallel) -> bool:
    """Whether the latest `Join` that was made for it lets ranks go on without those that have run out."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


module_tables: Callable[[nn.Module], tuple[dict[str, Any], ...]] = attrgetter("_parameters", "_buffers", "_modules")


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def wrapped_attribute(module: nn.Module) -> str | None:
    return next((name for name in WRAPPER_ATTRIBUTES if name in module._modules), None)


class FlatShard(NamedTuple):
    """This rank's part of the parameters that FSDP1 has flattened into one."""

    flat: Tensor
    data: Tensor
    """The shard, with any padding. While the parameters are gathered, `flat` itself holds all of them."""
    start: int
    total: int
    replicas: dist.ProcessGroup | None
    members: list[tuple[list[str], torch.Size, int, slice, Tensor | None]]
    """Each one's names, its shape, which element the shard begins with and where, and the original if it is in use."""


def is_fsdp1(module: object) -> bool:
    return type(module).__name__ == "FullyShardedDataParallel"


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def flat_shard(wrapper: Any) -> FlatShard | None:
    if (handle := wrapper._handle) is None:
        return None
    flat = handle.flat_param
    data = getattr(flat, "_local_shard", flat.data)
    tied = defaultdict(list)
    for each in flat._shared_param_infos:
        primary = f"{each.prim_module_name}.{each.prim_param_name}".lstrip(".")
        tied[primary].append(f"{each.module_name}.{each.param_name}".lstrip("."))
    members = []
    for index, (name, place) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
        at = place.offset_in_shard or 0
        original = flat._params[index] if flat._params else None
        span = slice(at, at + (place.numel_in_shard or 0))
        members.append(([name, *tied[name]], flat._shapes[index], place.intra_param_start_idx or 0, span, original))
    total = flat._unpadded_unsharded_size.numel()
    if not handle.uses_sharded_strategy:
        return FlatShard(flat, data, 0, total, handle.process_group, members)
    return FlatShard(flat, data, handle.rank * len(data), total, getattr(wrapper, "_inter_node_pg", None), members)


def entry_point_of(launch: Any) -> object:
    """Of an `elastic_launch`: a program's name, or a function."""
    return launch._entrypoint


def skip_barriers_after_init() -> None:
    """With TORCH_DIST_INIT_BARRIER, each new group waits in the store until all its ranks have made it."""
    vars(dist.distributed_c10d)["_is_barrier_after_init"] = lambda: 0


def forget_cached_save_plans() -> None:
    """DCP's ranks send no plan that they have sent before."""
    planner = getattr(sys.modules.get("torch.distributed.checkpoint.planner"), "SavePlanner", object)
    for name, cache in vars(planner).items():
        if name.startswith("_cached_"):
            cache.clear()


def state_dict_pre_hooks(module: nn.Module) -> Iterable[Callable[..., object]]:
    return module._state_dict_pre_hooks.values()


def module_saves_plainly(module: nn.Module) -> bool:
    """Whether `state_dict` would list this module's tensors, go on to its children, and do nothing else."""
    cls = type(module)
    return (
        cls.state_dict is nn.Module.state_dict
        and cls._save_to_state_dict is nn.Module._save_to_state_dict
        and cls.get_extra_state is nn.Module.get_extra_state
        and type(module._parameters) is dict  # not TorchScript's
        and "state_dict" not in vars(module)
        and _are_wrappers_hooks(module._state_dict_hooks)
    )


def module_loads_plainly(module: nn.Module) -> bool:
    """Whether `load_state_dict` would do nothing but copy into this module's own tensors."""
    cls = type(module)
    return (
        cls._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        and cls.load_state_dict is nn.Module.load_state_dict
        and cls.set_extra_state is nn.Module.set_extra_state
        and _are_wrappers_hooks(module._load_state_dict_pre_hooks)
        and _are_wrappers_hooks(module._load_state_dict_post_hooks)
    )


def _are_wrappers_hooks(hooks: dict[int, Any]) -> bool:
    return not hooks or all(str(getattr(hook, "__module__", "")).startswith(_WRAPPER_HOOKS) for hook in hooks.values())


def optimizer_loads_plainly(optimizer: Optimizer) -> bool:
    """Whether `load_state_dict` would do nothing with the state but cast it and keep it."""
    return type(optimizer).load_state_dict is Optimizer.load_state_dict and not (
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )


def is_stateful_loader(value: object) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, module.StatefulDataLoader)


def loader_has_started(loader: Any) -> bool:
    return loader._iterator is not None


def is_iterator_of(value: object, loader: Any) -> bool:
    is_iterator = issubclass(type(value), dataloader._BaseDataLoaderIter)
    return is_iterator and vars(value).get("_index_sampler") is loader._index_sampler


def batches_yielded(iterator: Any) -> int:
    return int(iterator._num_yielded)


def loader_state(loader: Any) -> dict[str, Any]:
    """`state_dict()`, except that an idle loader is not made to start its workers and to draw a seed."""
    is_stock = type(loader).state_dict.__module__.startswith("torchdata.")
    state: dict[str, Any] = (
        loader.state_dict() if loader_has_started(loader) or not is_stock else loader.next_iter_state or {}
    )
    return state


def take_loader_state(loader: Any) -> Any:
    """What `load_state_dict` has left for a StatefulDataLoader's next iterator."""
    state = loader.next_iter_state
    loader.next_iter_state = None
    return state


def load_loader_state(loader: Any, state: Any) -> Any:
    """Returns the part that is for an iterator."""
    loader.load_state_dict(state)
    return take_loader_state(loader)


def has_stream_state(state: Any) -> bool:
    """Whether the state of a StatefulDataLoader's iterator has any from its dataset."""
    items = state.items() if isinstance(state, dict) else ()
    is_own = ("dataset_state", "dataset_iter_state").__contains__
    return any(value is not None if is_own(key) else has_stream_state(value) for key, value in items)


def has_ended_stream(state: Any) -> bool:
    """Whether, in such a state, some worker's stream has come to its end."""
    workers = state["_snapshot"]["_worker_snapshots"].values()
    return any((each.get("fetcher_state") or {}).get("fetcher_ended") for each in workers)


def has_finished(iterator: Any) -> bool:
    """For an iterator of a StatefulDataLoader."""
    return bool(iterator._finished)


def forget_iterator(loader: Any) -> None:
    """Drop the one that a loader keeps for its workers, or has made only because it was asked for its state."""
    loader._iterator = None
    if is_stateful_loader(loader):
        loader._initial_iter_for_state_dict = False


class LoaderIterator:
    """The base of an iterator that a loader takes for its own."""

    _finished = False

    def restart(self) -> None:
        """Begin a new pass. A loader with persistent workers asks that in place of a new iterator."""
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.restart()


def make_iterators_with(loader: Any, make: Callable[[], LoaderIterator]) -> None:
    vars(loader)["_get_iterator"] = make


def own_iterators(loader: Any) -> Callable[[], Any]:
    """What makes a loader's iterators by default."""
    return functools.partial(type(loader)._get_iterator, loader)


def make_current(loader: Any, iterator: LoaderIterator) -> None:
    """Undo `load_state_dict`'s dropping of the iterator."""
    if is_stateful_loader(loader):
        loader._iterator = iterator


def loader_twin(loader: Any, state: Any, **changes: Any) -> Any:
    """A copy that makes torch's own iterators. A StatefulDataLoader's next one starts from `state`."""
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), _iterator=None, next_iter_state=state, **changes)
    vars(twin).pop("_get_iterator", None)
    return twin


def new_iterator(loader: Any) -> Any:
    return loader._get_iterator()


def restart_iterator(iterator: Any, loader: Any) -> None:
    iterator._reset(loader)


@contextlib.contextmanager
def prefetch_held_back(loader: Any) -> Iterator[None]:
    """An iterator of this loader that is made or restarted meanwhile gives its workers nothing to do."""
    kind: Any = dataloader._MultiProcessingDataLoaderIter
    if is_stateful_loader(loader):
        kind = sys.modules["torchdata.stateful_dataloader.stateful_dataloader"]._StatefulMultiProcessingDataLoaderIter
    put = kind._try_put_index
    kind._try_put_index = lambda iterator: None if iterator._collate_fn is loader.collate_fn else put(iterator)
    try:
        yield
    finally:
        kind._try_put_index = put


def skip_and_prefetch(iterator: Any, batches: int) -> None:
    """For an iterator that was held back. The batches are not loaded."""
    indices = iterator._sampler_iter
    shuffled: Any = getattr(indices, "sampler_iter", None)
    if type(shuffled).__name__ == "_StatefulRandomSamplerIterator" and batches * indices.batch_size <= len(
        shuffled.perm
    ):
        # torchdata's would take a call for each sample.
        count = min(batches * indices.batch_size, shuffled.num_samples)
        indices.samples_yielded = shuffled.yielded = shuffled.perm_index = count
    else:
        next(islice(indices, batches, batches), None)
    iterator._num_yielded = iterator._sampler_iter_yielded = batches
    for _ in range(iterator._num_workers and iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


def numa_cpus(config: "LaunchConfig", local_rank: int) -> set[int]:
    """The CPUs that `--numa-binding` gives a worker."""
    from torch.numa.binding import _get_validated_logical_cpus_to_bind_to

    assert config.numa_options is not None
    return _get_validated_logical_cpus_to_bind_to(gpu_index=local_rank, numa_options=config.numa_options)


def flight_recorder_dumps() -> list[bytes]:
    """As JSON, which needs no stack traces and so no GIL. Each backend has a recorder of its own."""
    c10d: Any = torch._C._distributed_c10d
    dumpers = (getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    dumps = [dump(True, False) for dump in dumpers if dump]
    if "backend:" in (c10d._dump_fr_trace_json.__doc__ or ""):  # a binding has its signature only there
        dumps += [c10d._dump_fr_trace_json(True, False, name) for name in _NEWER_NCCL_BACKENDS]
    return dumps


def process_groups() -> dict[str, list[int]]:
    """The members of each group that this rank is in, by the name that the flight recorder uses."""
    world = dist.distributed_c10d._world
    return {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}


def collective_timeout() -> float | None:
    """The default process group's own, in seconds."""
    if not dist.is_initialized():
        return None
    if isinstance(group := dist.distributed_c10d._get_default_group(), ForwardingGroup):
        return group.spec.timeout.total_seconds()
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return min((each._timeout.total_seconds() for each in options if each), default=None)


def has_aborted_collectives() -> bool:
    """Whether NCCL's watchdog has found an error. It then aborts the collectives, which end as if they had worked."""
    groups = list(dist.distributed_c10d._world.pg_names) if dist.is_initialized() else []
    if any(getattr(group, "is_aborted", False) for group in groups):
        return True
    backends = (group._get_backend(d) for group in groups for d in group._device_types if d.type == "cuda")
    return any(_is_nccl(each) and each.get_error().name != "SUCCESS" for each in backends)


def _is_nccl(backend: Any) -> bool:
    return backend.name() in ("nccl", *_NEWER_NCCL_BACKENDS)


def is_profiling() -> bool:
    """A second `torch.profiler` would end the first."""
    return torch.autograd._profiler_enabled()


def input_dtypes(profile: torch.autograd.profiler.profile) -> dict[int, list[str]]:
    """By the `id` of each operator's event, which in torch 2.11 does not carry them."""
    events = profile.kineto_results.events() if profile.kineto_results else ()
    return {event.correlation_id(): dtypes for event in events if (dtypes := event.dtypes())}


def warm_up_compiler() -> None:
    """Fill the memos of torch.compile that depend only on what is installed. None of them starts CUDA."""
    memos = [("torch._inductor.codecache", "torch_key"), ("torch._inductor.runtime.triton_compat", "triton_key")]
    if torch.version.cuda is None:  # it runs a C++ compiler, which a job on GPUs does not need
        memos.append(("torch._inductor.cpu_vec_isa", "valid_vec_isa_list"))
    for module, function in memos:
        with ignoring(Exception):  # a worker that needs it will meet the same error
            getattr(importlib.import_module(module), function)()


class GroupSpec(NamedTuple):
    """All that torch makes a process group from."""

    name: str
    description: str
    rank: int
    size: int
    ranks: list[int]
    """Global ones. Empty for the default group."""
    backends: dict[str, str]
    """By the type of device."""
    options: Any
    timeout: timedelta
    device: torch.device | None


class ForwardingGroup(dist.ProcessGroup):
    """The base of a group that stands for a `real` one. It forwards what is not a collective."""

    def __init__(self, spec: GroupSpec) -> None:
        super().__init__(spec.rank, spec.size)  # type: ignore[call-arg]
        self.spec = spec
        self.is_aborted = False
        self.real: dist.ProcessGroup | None = None
        self._open_batches: list[torch.device] = []

    def name(self) -> str:
        return "nccl" if "nccl" in self.spec.backends.values() else "gloo"

    def getBackendName(self) -> str:
        return "goodput"  # told "gloo", DDP's logger would look for gloo's own object in this one

    def getGroupName(self) -> str:
        return self.spec.name

    def getGroupDesc(self) -> str:
        return self.spec.description

    def _set_group_name(self, name: str) -> None:
        """It is in the spec."""

    _set_group_desc = _set_group_name  # type: ignore[assignment]

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in self.spec.backends]

    def _get_backend(self, device: torch.device) -> Any:
        if self.real is not None:
            return self.real._get_backend(device)
        if device.type not in self.spec.backends:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        # Inductor asks for one at each hit in its cache, and passes over any that is not NCCL's.
        name = self.spec.backends[device.type]
        return SimpleNamespace(name=lambda: name, supports_splitting=False, supports_coalescing=False)

    def _start_coalescing(self, device: torch.device) -> None:
        if self.real and not self._open_batches:
            self.real._start_coalescing(device)
        self._open_batches.append(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        self._open_batches.pop()
        return self.real._end_coalescing(device) if self.real and not self._open_batches else finished_work([])

    def drop_open_batch(self) -> None:
        """After an exception among coalesced calls, torch and NCCL would hold back every later one of this thread."""
        dist.distributed_c10d._world.pg_coalesce_state.pop(self, None)
        while self._open_batches:
            with ignoring(Exception):  # it is aborted
                self._end_coalescing(self._open_batches[-1])

    def _has_hooks(self) -> bool:
        return False

    def abort(self) -> None:
        abort_groups([self.real] if self.real else [])


def hide_from_compiler(cls: type, *, with_callees: bool = True) -> None:
    """Keep Dynamo from tracing these methods, which DDP calls between the graphs of a compiled forward pass.

    `torch.compiler.disable` would import Dynamo.
    """
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    skip = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
    for _, method in inspect.getmembers(cls, inspect.isfunction):
        frames.set_code_exec_strategy(method.__code__, skip)


def replace_new_groups(
    make: Callable[[GroupSpec, dist.Store | None], ForwardingGroup | None], store: dist.Store
) -> None:
    """Have torch ask `make` for each new group that this rank is in, and give the script `store` as the default one.

    For the default group, `make` gets the store that torch has connected to. If it gives None, torch makes its own.
    """
    c10d = dist.distributed_c10d
    made = list[ForwardingGroup]()
    plain: Any = c10d._new_process_group_helper
    dist.Backend.register_backend("goodput", lambda *_: made.pop(), extended_api=True, devices=["cpu"])
    getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("goodput")  # the real group gets the recorder's hook

    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(plain).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        is_default = not call.arguments["global_ranks_in_group"]
        config = c10d.BackendConfig(backend := given["backend"])
        ranks = given["global_ranks_in_group"]
        is_known = given["pg_tag"] and c10d._find_pg_by_ranks_and_tag(given["pg_tag"], ranks)
        if is_known or not (is_default or isinstance(dist.group.WORLD, ForwardingGroup)):
            return plain(*args, **kwargs)
        if not (is_default or dist.get_rank() in ranks):  # torch would join a split that the members do not make
            return dist.GroupMember.NON_GROUP_MEMBER, None
        names = given["group_name"], given["group_desc"] or "undefined"
        rest: tuple[Any, Any, Any, Any] = (
            config.get_device_backend_map(),
            given["backend_options"],
            given["timeout"],
            given["device_id"],
        )
        spec = GroupSpec(*names, given["group_rank"], given["group_size"], ranks, *rest)
        if (group := make(spec, given["store"] if is_default else None)) is None:
            return plain(*args, **kwargs)
        made.append(group)
        group.bound_device_id = spec.device
        given.update(
            backend="goodput", backend_options=None, device_id=None, store=store if is_default else given["store"]
        )
        _, prefixed = plain(**given)
        # So that `get_backend` still says what the script asked for.
        c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, prefixed), str(config)
        return group, prefixed

    c10d._new_process_group_helper = new_group
    replace_everywhere(dist.batch_isend_irecv, _coalescing(dist.batch_isend_irecv))
    replace_everywhere(c10d.split_group, _splitting(c10d.split_group))
    for device in ("CPU", "CUDA"):
        _functional_collectives().impl("all_gather_into_tensor_out", _all_gather_into, device)


@functools.cache
def _functional_collectives() -> torch.library.Library:
    """A kernel lasts only as long as the library that it is in."""
    return torch.library.Library("_c10d_functional", "IMPL")


def _coalescing(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Before torch 2.16 a subclass of `ProcessGroup` gets no batch, so two ranks that both send first deadlock NCCL."""

    @functools.wraps(plain)
    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> Any:
        dist.distributed_c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group or dist.group.WORLD
        device = p2p_op_list[0].tensor.device
        if not (isinstance(group, ForwardingGroup) and group._get_backend(device).supports_coalescing):
            return plain(p2p_op_list)
        group._start_coalescing(device)
        plain(p2p_op_list)
        return list(filter(None, [group._end_coalescing(device)]))

    return batch_isend_irecv


def _splitting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """A group that is split from another could not be connected again by itself, so this makes a new one."""

    @functools.wraps(plain)
    def split_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        parent = given.get("parent_pg") or dist.group.WORLD
        if not (isinstance(parent, ForwardingGroup) and given.get("split_ranks")):
            return plain(*args, **kwargs)
        members = dist.get_process_group_ranks(parent)
        own = next((ranks for ranks in given["split_ranks"] if parent.rank() in ranks), None)
        return own and dist.new_group(
            [members[rank] for rank in own],
            timeout=given.get("timeout"),
            backend=given.get("backend") or dist.get_backend(parent),
            pg_options=given.get("pg_options"),
            use_local_synchronization=True,
            group_desc=given.get("group_desc"),
        )

    return split_group


def _all_gather_into(tensor: Tensor, group_size: int, group: Any, *, out: Tensor) -> Tensor:
    """Inductor's buckets of all-gathers call this. torch's own looks for a C++ backend, and passes over Python."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_work(out, group._allgather_base(out, tensor))
    return out


def before_symmetric_memory(call: Callable[[], object]) -> None:
    """Have this called before any is allocated."""
    if memory := getattr(torch._C._distributed_c10d, "_SymmetricMemory", None):
        allocate = memory.empty_strided_p2p

        def empty_strided_p2p(*args: Any, **kwargs: Any) -> Any:
            call()
            return allocate(*args, **kwargs)

        memory.empty_strided_p2p = staticmethod(empty_strided_p2p)


def is_agents_store(store: dist.Store) -> bool:
    """Whether the launcher hosts it, so that a rank can connect without the others."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    is_ours = isinstance(store, dist.TCPStore) and str(store.port) == os.environ.get("MASTER_PORT")
    return is_ours and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def new_real_group(spec: GroupSpec, store: dist.Store) -> dist.ProcessGroup:
    """As torch makes one, but without entering it in torch's tables."""
    c10d: Any = torch._C._distributed_c10d
    group = c10d.ProcessGroup(store, spec.rank, spec.size)
    kinds = c10d.ProcessGroup.BackendType
    # Making this also has torch register the backends.
    config = dist.BackendConfig(dist.Backend(",".join(f"{device}:{name}" for device, name in spec.backends.items())))
    group._set_default_backend(kinds.NCCL if "nccl" in spec.backends.values() else kinds.GLOO)
    if spec.device:
        group.bound_device_id = spec.device
    for name in dict.fromkeys(spec.backends.values()):
        place = dist.PrefixStore(name, store), spec.rank, spec.size
        if name == "gloo":
            options = (backend := c10d.ProcessGroupGloo(*place, timeout=spec.timeout)).options
            options.global_ranks_in_group = spec.ranks
            options.group_name = spec.name
        elif registered := dist.Backend._plugins.get("NCCL"):  # from torch 2.14, which has more than one NCCL backend
            options = c10d._DistributedBackendOptions()
            options.store, options.group_rank, options.group_size = place
            options.global_ranks_in_group = spec.ranks
            options.group_id = spec.name
            options.timeout = spec.timeout
            options.process_group = group
            backend = registered.creator_fn(options, spec.options)
        else:
            options = spec.options or c10d.ProcessGroupNCCL.Options()
            options.global_ranks_in_group = spec.ranks
            options.group_name = spec.name
            options._timeout = spec.timeout
            backend = c10d.ProcessGroupNCCL(*place, options)
        for device in (kind for kind, its in spec.backends.items() if its == name):
            group._register_backend(torch.device(device), getattr(kinds, name.upper()), backend)
    group._set_group_name(spec.name)
    group._set_group_desc(spec.description)
    if attach := getattr(dist.distributed_c10d, "_maybe_attach_flight_recorder", None):
        attach(group, config, spec.ranks or list(range(spec.size)))
    if spec.device and spec.backends.get(spec.device.type) == "nccl":
        group._get_backend(spec.device).eager_connect_single_device(spec.device)
    made: dist.ProcessGroup = group
    return made


def stop_recording(group: dist.ProcessGroup) -> None:
    """From torch 2.15 the flight recorder may be a hook, which keeps its group alive."""
    if hook := getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", {}).pop(group, None):
        hook.remove()


def abort_groups(groups: Sequence[dist.ProcessGroup]) -> None:
    """NCCL's, all at once: an abort waits for its group's kernels, which may be queued behind another group's."""
    cuda = torch.device("cuda")
    backends: list[Any] = [group._get_backend(cuda) for group in groups if cuda in group._device_types]
    for aborting in [run_in_daemon_thread(backend.abort) for backend in backends if _is_nccl(backend)]:
        aborting.result()


def finished_work(results: list[Tensor]) -> Any:
    future = torch.futures.Future[list[Tensor]]()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _fsdp_state(module: nn.Module) -> Any:
    return getattr(type(module), "_get_fsdp_state", lambda _: None)(module)


def _fsdp_param_groups(state: Any) -> list[Any]:
    """In torch 2.11 a module has at most one."""
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def reset_iteration(module: nn.Module) -> None:
    """Have a DDP or FSDP2 module forget a forward or backward pass that did not end. The device must be idle."""
    if isinstance(module, DistributedDataParallel):
        module.reducer._reset_state()
        module.require_forward_param_sync = True
        module._has_rebuilt_buckets = False
        type(module)._active_ddp_module = None
    elif (state := _fsdp_state(module)) and state._is_root:
        for group in (group for each in state._state_ctx.all_states for group in _fsdp_param_groups(each)):
            group._all_gather_result = None  # the reset would wait for it, and get its error
            for each in group.fsdp_params:  # and it leaves the gradients that were not reduced yet
                vars(each)["unsharded_accumulated_grad"] = None  # in torch 2.16 a property, which ignores this
                if hasattr(each, "_unsharded_param"):
                    each._unsharded_param.grad = None
        if hasattr(module, "reset_iter_state"):
            module.reset_iter_state()  # type: ignore[operator]
        else:
            _reset_fsdp_iteration(state)


def _reset_fsdp_iteration(root: Any) -> None:
    """For torch 2.11 and 2.12, which have no call for it."""
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
    vars(root._comm_ctx).update(
        all_gather_state=None, reduce_scatter_state=None, reduce_scatter_states=[], post_forward_order=[]
    )
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = type(state._training_state).IDLE
        for group in _fsdp_param_groups(state):
            for name in _FSDP_LEFT_BY_A_PASS:
                setattr(group, name, None)
            group._post_forward_indices.clear()
            group._training_state = state._training_state
            group._to_sharded()


def pipeline_types() -> tuple[type, ...]:
    """Those of torch's schedules and stages, if the script has imported them."""
    module = sys.modules.get("torch.distributed.pipelining")
    return (module.schedules._PipelineSchedule, module.stage._PipelineStageBase) if module else ()


def around_shape_inference(context: Callable[[nn.Module], contextlib.AbstractContextManager[None]]) -> None:
    """Enter this, with the stage's module, while a pipeline stage runs on made-up inputs to learn its shapes."""

    def wrap(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def prepare(stage: Any, *args: Any, **kwargs: Any) -> Any:
            with context(stage.submod):
                return plain(stage, *args, **kwargs)

        return prepare

    kind = sys.modules["torch.distributed.pipelining"].PipelineStage
    kind._prepare_forward_infra = wrap(kind._prepare_forward_infra)
    kind._prepare_backward_infra = wrap(kind._prepare_backward_infra)


def bucket_layout(ddp: DistributedDataParallel) -> str:
    """Which gradients DDP sums together, by the parameters' positions."""
    positions = {parameter.data_ptr(): at for at, parameter in enumerate(ddp.parameters())}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return repr([[positions.get(each.data_ptr()) for each in bucket.parameters()] for bucket in buckets])


def bucket_buffers(ddp: DistributedDataParallel) -> list[Tensor]:
    """The tensors in which DDP sums the gradients. It shows them only as the arguments of `zeros_like`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    found = []

    class Watch(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # which would import it
            return False

        def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is not torch.ops.aten.zeros_like.default:
                return func(*args, **kwargs or {})
            found.append(args[0])
            return args[0]

    with Watch():  # type: ignore[no-untyped-call]
        ddp.reducer._get_zeros_like_grad_buckets()
    return found


def when_cuda_starts(action: Callable[[], None]) -> None:
    """Call `action` once the script has initialised CUDA, before it allocates."""
    torch.cuda._lazy_call(action)


def has_unreduced_gradients(module: nn.Module) -> bool:
    """Whether FSDP2 has kept this module's gradients whole, as after `set_requires_gradient_sync(False)`."""
    for group in _fsdp_param_groups(_fsdp_state(module)):
        if group._partial_reduce_output is not None:
            return True
        for each in group.fsdp_params:
            whole = getattr(each, "_unsharded_param", None)
            if each.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None):
                return True
    return False


def is_fsdp(module: nn.Module) -> bool:
    return _fsdp_state(module) is not None


def regroups_buckets(ddp: DistributedDataParallel) -> bool:
    """Whether DDP will put its gradients in other buckets after its first step, by the order in which they came."""
    is_special = ddp.static_graph or ddp._use_python_reducer or ddp._delay_all_reduce_params
    is_sparse = any(getattr(module, "sparse", False) is True for module in ddp.modules())
    steps_in_backward = any(hasattr(each, "_in_backward_optimizers") for each in ddp.parameters())
    return not (ddp.find_unused_parameters or is_special or is_sparse or steps_in_backward)


def regroup_buckets(ddp: DistributedDataParallel, order: Sequence[nn.Parameter]) -> None:
    """Have DDP do so now, by a backward pass of zeros that the script's hooks do not see. It is a collective."""
    if ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets():
        return
    tables = [table for each in order for table in (each._backward_hooks, each._post_accumulate_grad_hooks) if table]
    hooks = [dict(table) for table in tables]
    gradients = [each.grad for each in order]
    for table in tables:
        table.clear()
    ddp.reducer.prepare_for_backward([])
    for parameter in order:
        parameter.grad = None
        torch.autograd.backward(parameter, torch.zeros_like(parameter))
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    for parameter, gradient in zip(order, gradients, strict=True):
        parameter.grad = gradient
    for table, its_hooks in zip(tables, hooks, strict=True):
        table.update(its_hooks)


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether it is dense and has elements of its own, which under `vmap` or on the meta device it has not."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.layout is not torch.strided
    return type(tensor) is Tensor and not (is_special or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling it runs."""
    call: Callable[..., Any] = vars(module).get("_compiled_call_impl") or module._call_impl
    return call


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Unlike a hook, this reaches neither a copy of the module nor TorchScript."""
    vars(module)["_compiled_call_impl"] = call


def reset_scaler(scaler: torch.amp.GradScaler) -> None:
    """Have it forget an `unscale_` or a `step` that no `update` followed."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
