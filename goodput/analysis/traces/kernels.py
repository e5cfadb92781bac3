"""Which events of a trace are the device's work, and of which class each one is.

A kernel may be classed by the operator that launched it. A kernel's `External id` is its operator's. Older profilers
put the `correlation` there instead, which leads only to the launch call on the host; the operator is then the innermost
one around that call on its thread.

The names for AMD's GPUs, and for NVIDIA's from Hopper on, come from public source code and profiles.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from goodput.analysis.traces.files import TraceEvent
from goodput.utils.log import ignoring

KernelClass = Literal["matmul", "attention", "other_compute", "communication", "memory"]
_Rules = list[tuple[KernelClass, re.Pattern[str]]]

# In lower case, with the names from before torch 1.13. ROCm's traces use CUDA's categories.
OPERATORS = {"cpu_op", "operator"}
_CALLS = {"cuda_runtime", "cuda_driver", "runtime"}

# In lower case, with the names from before torch 1.13. `nccl:*` annotations only repeat their kernels' time.
_COPIES = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_ANNOTATIONS = {"user_annotation", *OPERATORS}

_COMPILED = ("CompiledFunction", "Torch-Compiled Region")  # whose generated loops have no events of their own
_WAIT = "_c10d_functional::wait_tensor"


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# The first rule that matches wins. Names may be mangled, so most patterns are not anchored.
_KERNELS: _Rules = [
    (
        "other_compute",  # helpers whose names would match a later rule
        _any_of(
            r"^triton_(poi|red|per|for)_",  # Inductor names these for what they fuse, and they are never a product
            r"splitKreduce|_PostGSU|^Cijk_[A-Z]{1,4}(_|$)(?!B[ijkl]{3})",  # cuBLAS's and Tensile's epilogues
            r"elementwise_kernel|get_dispatch_layout|CUB_\d",
        ),
    ),
    (
        "communication",
        _any_of(
            r"^[nr]ccl|[nr]ccl(Dev|Generic|Symk?Dev)?Kernel|msccl",
            r"nvshmem|rocshmem|_on_stream_kernel",
            r"deep_ep(::|\d)|dpsk(::|2)ep|hybrid_ep(::|\d)",  # DeepEP
            r"(^|::|\d)(dispatch|combine)Kernel(<|I[A-Z]|$)|a2a_(dispatch|combine)",  # pplx
            r"Ep(Dispatch|Combine)\w*Kernel|moeA2A",  # MoRI, TensorRT-LLM
            r"userbuffers",  # Transformer Engine
            r"multimem_all|(one|two)_shot_all_reduce|cross_device_reduce|quick_?reduce",
        ),
    ),
    (
        "attention",
        _any_of(
            r"flash(_|::|Attn)|fmha|sdpa|attention|(^|_)attn_",
            r"^_?bwd_(kernel_(dk_?dv|dq|fuse)|preprocess|postprocess)",  # AOTriton
            r"aiter(::|\d+)(pa|mla|mha)_|(^|_)mla_|mqa_logits",  # AITER, FlashMLA, DeepGEMM
            r"(Prefill|Decode)With(Paged|Ragged)?KVCache",  # FlashInfer
        ),
    ),
    (
        "matmul",  # convolutions too, which are matrix products to the hardware
        _any_of(
            r"(?<!fb)(?<!deep_)gem[mv](?!a(_|\d|rms|fused))|matmul|^triton_tem_",  # not Gemma's norms
            r"nvjet|xmma|^bmm_|tensorop|mega_moe",  # cuBLAS, TensorRT-LLM on Blackwell, CUTLASS, DeepGEMM
            r"(^|_)Cijk_A|wvSplitK|(^|::|_|\d)fmoe_|ck_moe_stage|flatmm|_xdl|_wmma",  # Tensile, AITER, CK
            r"fused_moe_kernel|(^|_)(grouped|scaled)_mm",
            r"convolve|conv[123]d|conv_depthwise|fprop|[dw]grad|scudnn|\d{3}cudnn|winograd",
            r"naive_conv|grouped_conv|miopen\w*conv",  # MIOpen
        ),
    ),
    # After the products, since a kernel that fuses both keeps the tensor cores busy.
    ("communication", _any_of(r"(?<!sm)all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all")),
    ("memory", _any_of(r"^__amd_rocclr_(copy|fill)Buffer")),
    (
        "other_compute",
        _any_of(
            r"(^|\W)at::|^_ZN2at|cub::|thrust::|rocprim|cudnn|miopen|cublas|fbgemm|deep_gemm|epilogue::",
            r"norm|softmax|cross_entropy|embedding|dropout|multi_tensor_apply|adam|rope|rotary",
            r"silu|gelu|swiglu|act_and_mul|quant|cast_|transpose|permute|top_?k|sort",
        ),
    ),
]
_OPERATORS: _Rules = [
    ("attention", _any_of(r"scaled_dot_product|multi_head_attention|_(flash|efficient|cudnn)_attention")),
    (
        "matmul",
        _any_of(
            r"::_?((add|b|badd?b|addb|int_|grouped_|scaled_|scaled_grouped_)?mm|(add)?mv|matmul|linear|einsum)_?$",
            r"::_addmm_activation|conv(olution|\dd|_t)",
        ),
    ),
    ("memory", _any_of(r"::(copy_|_to_copy|to|clone|contiguous|fill_|zero_)$")),
]
_COLLECTIVES = ("nccl:", "c10d::", "_c10d_functional::", "symm_mem::", "record_param_comms")


def kernel_class(name: str) -> KernelClass | None:
    """None if the name is not known."""
    return _kernel_class(name.removeprefix("void "))


def operator_class(name: str) -> KernelClass:
    """Of an operator that runs on a CPU."""
    return _operator_class(name) or "other_compute"


def launched_class(operator: str) -> KernelClass | None:
    """Of a kernel that this operator launched. None if the operator does not tell."""
    if operator.startswith("aten::"):  # a copy that needs a kernel converts or gathers, which is compute
        return "other_compute" if (kind := operator_class(operator)) == "memory" else kind
    if operator.startswith(_COLLECTIVES):
        return kernel_class(operator.partition("::")[2]) or "communication"
    return kernel_class(operator)


@functools.lru_cache(maxsize=8192)
def _kernel_class(name: str) -> KernelClass | None:
    return next((kind for kind, pattern in _KERNELS if pattern.search(name)), None)


@functools.lru_cache(maxsize=8192)
def _operator_class(name: str) -> KernelClass | None:
    return next((kind for kind, pattern in _OPERATORS if pattern.search(name)), None)


class _Ids(msgspec.Struct):
    correlation: int | None = None
    external: int | None = msgspec.field(default=None, name="External id")


class _Index(NamedTuple):
    by_external: dict[int | None, str]
    by_correlation: dict[int | None, str | None]


_decoder = msgspec.json.Decoder(_Ids, strict=False)


class Launches:
    """The operators of one trace, by the kernels that they launched. The events are indexed at the first question."""

    def __init__(self, events: Sequence[TraceEvent]) -> None:
        self._events = events

    def operator_of(self, kernel: TraceEvent) -> str | None:
        ids = _ids(kernel)
        index = self._index
        if ids.correlation in index.by_correlation:
            return index.by_correlation[ids.correlation]
        return index.by_external.get(ids.external)

    @functools.cached_property
    def _index(self) -> _Index:
        threads = defaultdict(list)
        by_external = {}
        for event in self._events:
            if (category := event.cat.lower()) in _CALLS:
                threads[event.pid, event.tid].append(event)
            elif category in OPERATORS or (category == "user_annotation" and event.name.startswith("nccl:")):
                threads[event.pid, event.tid].append(event)
                by_external[_ids(event).external] = event.name
        calls = [(_ids(call), call, around) for thread in threads.values() for call, around in _calls(thread)]
        if calls and all(ids.external == ids.correlation for ids, _, _ in calls):  # an older profiler
            by_external = {}
        by_external.pop(None, None)
        by_correlation: dict[int | None, str | None] = {}
        for ids, call, around in calls:
            if "GraphLaunch" in call.name:  # a graph holds the kernels of many operators
                by_correlation[ids.correlation] = None
            elif operator := by_external.get(ids.external, around):
                by_correlation[ids.correlation] = operator
        by_correlation.pop(None, None)
        return _Index(by_external, by_correlation)


def _calls(thread: list[TraceEvent]) -> Iterator[tuple[TraceEvent, str | None]]:
    """Each call to the runtime, with the innermost operator that was running."""
    running: list[TraceEvent] = []
    for event in sorted(thread, key=lambda event: (event.ts, event.cat.lower() in _CALLS, -event.dur)):
        while running and running[-1].ts + running[-1].dur <= event.ts:
            running.pop()
        if event.cat.lower() in _CALLS:
            yield event, running[-1].name if running else None
        else:
            running.append(event)


def _ids(event: TraceEvent) -> _Ids:
    if event.args:
        with ignoring(msgspec.DecodeError, RecursionError):
            return _decoder.decode(event.args)
    return _Ids()


class Span(NamedTuple):
    """A stretch of the device's time that one kernel took."""

    start: float
    end: float
    name: str
    kind: KernelClass
    calls: int = 1
    """0 for the rest of an event that another has interrupted."""
    classified: bool = True
    """False for a kernel that counts as `other_compute` only because its class is not known."""


def gpu_spans(events: Sequence[TraceEvent], origin: float) -> dict[int | str, list[Span]]:
    """The kernels and copies of each GPU. Times count from `origin`, since those since 1970 leave few digits."""
    devices = defaultdict(list)
    launches = Launches(events)
    for event in events:
        category = event.cat.lower()
        if category == "kernel" or category in _COPIES:
            kind = _class_of(event, launches) if category == "kernel" else "memory"
            devices[event.pid].append(_span(event, origin, kind))
    return devices


def cpu_spans(events: Iterable[TraceEvent], origin: float) -> list[Span]:
    """For a job without a GPU: the outermost operators stand in for kernels, and gloo's threads for NCCL."""
    spans = []
    threads = defaultdict(list)
    for event in events:
        if event.cat.lower() not in _ANNOTATIONS:
            continue
        if event.name.startswith("gloo:"):
            spans.append(_span(event, origin, "communication"))
        elif event.name.startswith(("aten::", _WAIT, *_COMPILED)):
            threads[event.pid, event.tid].append(_span(event, origin, operator_class(event.name)))
    for thread in threads.values():
        spans += (span for span in _flatten(thread) if span.name != _WAIT)
    return spans


def step_spans(events: Iterable[TraceEvent], origin: float) -> list[Span]:
    steps = (event for event in events if event.name.startswith("ProfilerStep#") and event.cat.lower() in _ANNOTATIONS)
    return [_span(event, origin, "other_compute") for event in steps]


def _class_of(kernel: TraceEvent, launches: Launches) -> KernelClass | None:
    """The name comes first, because one operator launches kernels of several classes: `addmm` also copies its bias."""
    if kind := kernel_class(kernel.name):
        return kind
    operator = launches.operator_of(kernel)
    return launched_class(operator) if operator else None


def _span(event: TraceEvent, origin: float, kind: KernelClass | None) -> Span:
    start = event.ts - origin
    return Span(start, start + event.dur, event.name, kind or "other_compute", classified=kind is not None)


def _flatten(thread: list[Span]) -> Iterator[Span]:
    """One thread's nested events, end to end: an operator keeps all its time, and a compiled region what is left."""
    busy_until = float("-inf")
    region: Span | None = None
    for span in sorted(thread, key=lambda span: (span.start, -span.end)):
        if span.start < busy_until:
            continue
        compiled = span.name.startswith(_COMPILED)
        if region and span.start >= region.end:
            yield region
            region = None
        if compiled:
            region = region or span
            continue
        if region:
            yield region._replace(end=span.start)
            region = region._replace(start=min(span.end, region.end), calls=0)
        yield span
        busy_until = span.end
    if region:
        yield region
