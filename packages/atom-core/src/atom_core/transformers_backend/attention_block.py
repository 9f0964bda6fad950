"""Runs an attention module that has Llama's code as one op. Dozens of families have a copy of that code."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.buffers import Buffer
from atom_core.runtime.step import Step
from atom_core.transformers_backend import attention
from atom_core.transformers_backend.modules import has_code_of, is_linear

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_PROBE_TOKENS = 4

Embeddings = tuple[Tensor, Tensor]
"""transformers' cosines and sines. Each is [1, tokens, 2 * pairs], with the same values in both halves."""


class Angles:
    """Converts a step's embeddings to what `Kernels.rope` takes, once for all the layers that share them."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._embeddings: Embeddings | None = None
        self._cos_sin = torch.empty(0)

    def __call__(self, embeddings: Embeddings) -> Tensor:
        if embeddings is not self._embeddings:
            halves = _first_halves(embeddings)
            self._cos_sin = self._buffer(*halves.shape).copy_(halves)
            self._embeddings = embeddings
        return self._cos_sin


@dataclass(frozen=True)
class Block:
    """A module's projections, RoPE and attention."""

    module: nn.Module
    interleaved: bool
    scale: float
    soft_cap: float

    @property
    def output_projection(self) -> nn.Module:
        return self.module.get_submodule(_PROJECTIONS[-1])

    def run(
        self,
        matrices: Mapping[nn.Module, Matrix],
        cache: PagedCache,
        step: Step,
        cos_sin: Tensor,
        out: Tensor,
        x: Tensor,
    ) -> None:
        """From x to out, both [tokens, hidden_size]."""
        *inputs, output = (matrices[getattr(self.module, name)] for name in _PROJECTIONS)
        context = cache.context
        kernels = context.kernels
        num_kv_heads = cache.spec.num_kv_heads
        qkv = context.buffers.qkv(len(x), cache.query_heads + 2 * num_kv_heads, cache.spec.widths[0])
        queries, keys, values = qkv.split([cache.query_heads, num_kv_heads, num_kv_heads], dim=1)
        kernels.linear(qkv.flatten(1), x, inputs)
        kernels.rope(qkv[:, :-num_kv_heads], cos_sin, self.interleaved)
        plan = cache.write(step, keys, values)
        key_cache, value_cache = cache.tensors
        attended = context.buffers.attention_out(*queries.shape)
        kernels.attention(attended, queries, key_cache, value_cache, plan, self.scale, None, self.soft_cap)
        kernels.linear(out, attended.flatten(1), [output])


@torch.no_grad()
def find_blocks(model: Any, kernels: Kernels) -> list[Block]:
    """One for each layer, in their order. If any layer's attention is of another kind, there are none."""
    from transformers.models.llama.modeling_llama import LlamaAttention

    given: dict[nn.Module, Embeddings | None] = {}
    calls = []

    def note_embeddings(module: nn.Module, args: Any, kwargs: Any) -> None:
        is_plain_call = not args and "hidden_states" in kwargs
        given[module] = kwargs.get("position_embeddings") if is_plain_call else None

    def note_call(call: attention.Call) -> Tensor:
        calls.append(call)
        return call.queries.new_zeros(*call.queries.shape[:2], call.values.shape[2])

    modules = [module for module in model.modules() if has_code_of(module, LlamaAttention)]
    if not modules:
        return []
    hooks = [module.register_forward_pre_hook(note_embeddings, with_kwargs=True) for module in modules]
    with attention.attending(note_call):
        attention.run_decoder(model, torch.arange(_PROBE_TOKENS), torch.arange(_PROBE_TOKENS))
    for hook in hooks:
        hook.remove()
    if len(given) != len(calls):
        return []

    blocks = []
    for (module, embeddings), call in zip(given.items(), calls, strict=True):
        projections = [getattr(module, name) for name in _PROJECTIONS]
        if embeddings is None or call.sinks is not None or not all(map(is_linear, projections)):
            return []
        interleaved = _pairing(module, embeddings, call.queries.shape[2], kernels)
        if interleaved is None:
            return []
        blocks.append(Block(module, interleaved, call.scale, call.soft_cap))
    return blocks


def _first_halves(embeddings: Embeddings) -> Tensor:
    """[tokens, 2, pairs]."""
    return torch.stack([part[0, :, : part.shape[-1] // 2] for part in embeddings], dim=1)


def _pairing(module: nn.Module, embeddings: Embeddings, head_dim: int, kernels: Kernels) -> bool | None:
    """The `interleaved` with which `Kernels.rope` does what the family's own function does, or None."""
    if not all(part.shape[:-1] == (1, _PROBE_TOKENS) and torch.equal(*part.chunk(2, -1)) for part in embeddings):
        return None
    generator = torch.Generator().manual_seed(0)
    heads = torch.randn(_PROBE_TOKENS, 1, head_dim, generator=generator, dtype=torch.float32)
    # Real angles are too small in most channels to show a wrong pairing.
    cos_sin = torch.randn(_first_halves(embeddings).shape, generator=generator, dtype=torch.float32)
    cos, sin = cos_sin.repeat(1, 1, 2)[None].unbind(2)
    rotate = inspect.unwrap(type(module).forward).__globals__["apply_rotary_pos_emb"]
    by_head = heads.transpose(0, 1)[None]
    expected = rotate(by_head, by_head, cos, sin)
    for interleaved in (False, True):
        actual = heads.clone()
        kernels.rope(actual, cos_sin, interleaved)
        if all(torch.allclose(actual[:, 0], part[0, 0], atol=1e-5) for part in expected):
            return interleaved
    return None
