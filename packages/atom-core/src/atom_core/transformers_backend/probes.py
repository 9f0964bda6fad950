"""Learns what each layer's attention is, from one pass through a model that has no weights.

A config may hold keys that its model ignores, so only what the model does counts.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from atom_core.errors import UnsupportedError
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.context import Context
from atom_core.runtime.cache import CacheSpec
from atom_core.transformers_backend import attention

IMPLEMENTATION = "atom_probe"
"""ATOM's attention, with masks that tell the rule which they follow."""

_TOKENS = 13  # a prime, so that it is no other size in the model
_LONGEST_CONTEXT_BITS = 24


class AttentionLayer(NamedTuple):
    """What a layer's cache depends on."""

    num_heads: int
    num_kv_heads: int
    widths: tuple[int, int]
    """Of a key and of a value."""
    window: int | None

    def new_cache(self, context: Context) -> PagedCache:
        spec = CacheSpec("kv", self.num_kv_heads, self.widths, context.cache_dtype, self.window)
        return PagedCache(context, self.num_heads, spec)


class _MaskRule(NamedTuple):
    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """From the indexes of a batch, a head, a query and a key."""
    local_size: int | None


def register() -> None:
    """Makes IMPLEMENTATION known to transformers."""
    from transformers import AttentionMaskInterface

    attention.register(IMPLEMENTATION)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask_with_rule)


@torch.no_grad()
def attention_layers(outline: Any) -> list[AttentionLayer]:
    """Of a model on the meta device, built with IMPLEMENTATION. Raises for attention that ATOM would get wrong."""
    config = outline.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has layers of the kind {min(others)}")
    calls = []

    def note(call: attention.Call) -> Tensor:
        calls.append(call)
        return call.queries.new_empty(*call.queries.shape[:2], call.values.shape[2])

    zeros = torch.zeros(_TOKENS, dtype=torch.int64, device="meta")
    with attention.attending(note), _CountingWatch(outline) as watch:
        # Without a cache, transformers would read the positions to look for packed sequences.
        attention.run_decoder(outline, zeros, zeros, use_cache=True)
    if len(calls) != len(kinds):
        raise UnsupportedError(f"its {len(kinds)} layers call transformers' attention interface {len(calls)} times")
    if any(call.module in watch.counting for call in calls):
        raise UnsupportedError("its attention counts positions for itself")
    return [_layer(call) for call in calls]


def _layer(call: attention.Call) -> AttentionLayer:
    num_keys, num_kv_heads, key_width = call.keys.shape
    if num_keys != _TOKENS:
        raise UnsupportedError("its attention has other keys than one for each token")
    return AttentionLayer(call.queries.shape[1], num_kv_heads, (key_width, call.values.shape[2]), _window(call))


def _mask_with_rule(*, mask_function: Any, dtype: torch.dtype, local_size: int | None = None, **_: Any) -> Tensor:
    mask = torch.empty(1, 1, _TOKENS, _TOKENS, dtype=dtype, device="meta")
    vars(mask)["rule"] = _MaskRule(mask_function, local_size)
    return mask


def _window(call: attention.Call) -> int | None:
    """That of the layer's mask, whose rule is tried on pairs of positions far beyond any prompt of a check."""
    rule: _MaskRule | None = getattr(call.mask, "rule", None)
    if rule is None:
        raise UnsupportedError("its attention has a mask of its own")
    window = rule.local_size
    landmarks = [1 << bits for bits in range(_LONGEST_CONTEXT_BITS + 1)] + ([window, 2 * window] if window else [])
    positions = torch.tensor([mark + offset for mark, offset in itertools.product(landmarks, (-1, 0, 1))], device="cpu")
    queries = positions[:, None]
    distances = queries - positions
    expected = distances >= 0 if window is None else (distances >= 0) & (distances < window)
    heads = torch.arange(call.queries.shape[1], device="cpu")[:, None, None]
    if not (rule.sees(positions.new_zeros(()), heads, queries, positions) == expected).all():
        raise UnsupportedError("its attention has a mask that is neither causal nor a causal sliding window")
    return window


class _CountingWatch(TorchFunctionMode):
    """Notes the modules that number a step's tokens, whose places in the step are not their positions.

    Llama 4 scales its queries by such a number, which no prompt shorter than 8,192 tokens would show.
    """

    def __init__(self, model: nn.Module) -> None:
        self.counting: set[nn.Module] = set()
        self._running: list[nn.Module] = []
        for module in model.modules():
            module.register_forward_pre_hook(self._enter_module)
            module.register_forward_hook(self._leave_module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and len(result) == _TOKENS:
            self.counting.update(self._running)
        return result

    def _enter_module(self, module: nn.Module, inputs: object) -> None:
        self._running.append(module)

    def _leave_module(self, module: nn.Module, inputs: object, output: object) -> None:
        self._running.pop()
