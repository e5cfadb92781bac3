"""The FLOPs that training costs for each token, from a model's shape alone. Nothing is run or hooked.

A weight that multiplies every token costs 2 FLOPs forward, 2 for the gradient of its input and 2 for its own:
6N. Attention multiplies activations instead. Each head takes a token's query against T keys, then its scores
against T values, and the backward pass doubles both: 6 T (key size + value size), which is PaLM's 12 L H Q T.
As there, causal masking is not discounted. Grouped-query attention shrinks N and leaves this term alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash
from torch import Tensor, nn

from goodput.utils.gc import gc_disabled

# What Hugging Face, nanoGPT, torchtitan, LitGPT and torch.nn call the same things.
_CONFIGS = ("config", "cfg", "model_args", "args", "params", "hparams")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head", "nhead")
_WIDTH = ("hidden_size", "embed_dim", "n_embd", "d_model", "dim")
_KEY_SIZE = ("qk_head_dim", "head_dim", "head_size", "d_kv")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "n_expert")
_CHOSEN = ("num_experts_per_tok", "top_k", "moe_top_k", "n_expert_per_token")
_LENGTH = ("seq_len", "sequence_length", "block_size", "context_length", "n_positions", "max_seq_len")
_LIMIT = ("max_position_embeddings",)
# A longer context than this is what the model could take, and says little about what it is being trained on.
_LONGEST_ASSUMED = 8192


class TokenFlops(msgspec.Struct, frozen=True, kw_only=True):
    """The FLOPs per token of the part of the model that one rank holds, at its global size."""

    weights: float
    attention: float | None
    """None if it is left out, because no attention layer or no sequence length was found."""
    sequence_length: int | None
    length_assumed: bool
    """The length is the model's declared context, not one that was given."""
    stage: str
    """Equal on the ranks that hold the same part, whether as replicas or as shards."""

    @property
    def total(self) -> float:
        return self.weights + (self.attention or 0.0)


class _Part(NamedTuple):
    name: str
    module: nn.Module
    scope: tuple[Any, ...]
    """Where its sizes may be written, nearest first: itself, its config, its parent, the parent's config..."""
    in_experts: bool
    share: float
    """Of the tokens, that pass through it."""


@gc_disabled()
def flops_per_token(modules: Iterable[nn.Module], sequence_length: int | None = None) -> TokenFlops | None:
    """None if nothing is trained. A module that is frozen throughout, such as an average of weights, is left out."""
    seen: set[nn.Module] = set()
    trained = [module for module in modules if any(weight.requires_grad for weight in module.parameters())]
    parts = [part for module in trained for part in _walk(_Part("", module, _scope(module), False, 1.0), seen)]
    costs = [(part.name, _weight_flops(part)) for part in parts]
    if not (weights := sum(cost for _, cost in costs)):
        return None
    length = sequence_length or _declared_length(parts)
    attention = _attention_flops(parts, length) if length else 0
    return TokenFlops(
        weights=weights,
        attention=float(attention) or None,
        sequence_length=length if attention else None,
        length_assumed=bool(attention) and not sequence_length,
        stage=xxhash.xxh3_64_hexdigest(msgspec.json.encode(costs)),
    )


def _walk(part: _Part, seen: set[nn.Module]) -> Iterator[_Part]:
    if part.module in seen:
        return
    seen.add(part.module)
    yield part
    for name, child in part.module.named_children():
        scope = (*_scope(child), *part.scope)
        routed = name == "experts" and not part.in_experts
        share = _routed_share(child, part.module, scope) if routed else part.share
        yield from _walk(_Part(f"{part.name}.{name}", child, scope, routed or part.in_experts, share), seen)


def _scope(module: nn.Module) -> tuple[Any, ...]:
    # Through `vars`, since wrappers pass other lookups on to the module inside them.
    configs = [vars(module)[name] for name in _CONFIGS if name in vars(module)]
    return vars(module), *configs


def _find(scope: Iterable[Any], names: Sequence[str]) -> int | None:
    for holder in scope:
        for name in names:
            value = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
            if type(value) is int and value > 0:
                return value
    return None


def _routed_share(experts: nn.Module, parent: nn.Module, scope: tuple[Any, ...]) -> float:
    """Of the experts that are here, so that it also holds where each rank keeps only some of them."""
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        count: int | None = sum(1 for _ in experts.children())
    else:
        stacked = (weight.shape[0] for weight in experts.parameters() if weight.ndim == 3)
        count = next(stacked, None) or _find(scope, _EXPERTS)
    siblings = map(vars, parent.children())  # in torchtitan only the router knows
    chosen = _find(siblings, _CHOSEN) or _find(scope, _CHOSEN)
    return chosen / count if chosen and count else 1.0


def _weight_flops(part: _Part) -> float:
    module = part.module
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return 0.0  # a lookup. An output layer that shares its weight is a module of its own, and counts
    # A DTensor's numel is global. FSDP1, ZeRO-3 and quantisation do change a weight's, but not its layer's sizes.
    weights: dict[str, tuple[int, Tensor]] = {
        name: (weight.numel(), weight) for name, weight in module.named_parameters(recurse=False)
    }
    own = [vars(module)]
    rows = _find(own, ("out_features", "nf"))
    columns = _find(own, ("in_features", "nx"))
    if rows and columns and not any(module.children()) and isinstance(matrix := getattr(module, "weight", 0), Tensor):
        weights["weight"] = (max(rows * columns, matrix.numel()), matrix)
    costs = (
        size * (6 if weight.requires_grad else 4)
        for name, (size, weight) in weights.items()
        if not name.endswith("flat_param")
    )
    return sum(costs) * part.share


def _declared_length(parts: Sequence[_Part]) -> int | None:
    holders = [holder for part in parts for holder in _scope(part.module)]
    length = _find(holders, _LENGTH) or _find(holders, _LIMIT)
    return length if length and length <= _LONGEST_ASSUMED else None


def _attention_flops(parts: Sequence[_Part], length: int) -> int:
    # The layers that are here, not those that the config lists: a pipeline stage has only some.
    if layers := [part for part in parts if _is_attention_layer(part.module)]:
        return sum(_layer_flops(layer.scope, length) for layer in layers)
    described = (part.scope for part in parts if _find(part.scope, _LAYERS) and _find(part.scope, _HEADS))
    scope = next(described, ())
    return (_find(scope, _LAYERS) or 0) * _layer_flops(scope, length)


def _is_attention_layer(module: nn.Module) -> bool:
    """The innermost module that is named for attention and has projections: BERT nests two, as do wrappers."""

    def qualifies(candidate: nn.Module) -> bool:
        named = type(candidate).__name__.lower().endswith(("attention", "attn"))
        return named and any(hasattr(inner, "weight") for inner in candidate.modules())

    return qualifies(module) and not any(qualifies(inner) for inner in module.modules() if inner is not module)


def _layer_flops(scope: tuple[Any, ...], length: int) -> int:
    if not (heads := _find(scope, _HEADS)):
        return 0
    key_size = _find(scope, _KEY_SIZE) or (_find(scope, _WIDTH) or 0) // heads
    value_size = _find(scope, ("v_head_dim",)) or key_size
    # A layer that has its own `sliding_window`, even None, overrides the config's.
    window = _find(scope[:1] if "sliding_window" in scope[0] else scope, ("sliding_window",))
    return 6 * heads * (key_size + value_size) * min(length, window or length)
