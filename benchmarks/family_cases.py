"""The kernel benchmark's cases at the shapes of Qwen3-Next and DeepSeek-V3.2."""

from collections.abc import Iterator
from functools import partial

import torch

from atom_core.kernels.arguments import Cached, DeltaGates, LatentShape
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from benchmarks.cases import DTYPE, PAGE_SIZE, Call, Case, noise, paged_batch, rotation

_SPARSE = LatentShape(num_heads=128, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
_INDEX_TOPK = 2048
_INDEX_HEADS = 64
_INDEX_HEAD_DIM = 128
_ROW = _SPARSE.kv_lora_rank + _SPARSE.qk_rope_head_dim + _INDEX_HEAD_DIM


def delta_net(num_requests: int, query_len: int) -> Case:
    """The delta rule alone, from each request's stored state."""
    num_heads = 16
    group_size = 2
    head_dim = 128
    state = num_heads * group_size * head_dim * head_dim
    num_tokens = num_requests * query_len

    def calls(kernels: Kernels) -> list[Call]:
        segments = torch.tensor([[i * query_len, query_len, i, i] for i in range(num_requests)])
        out = noise(num_tokens, num_heads * group_size, head_dim)
        values = noise(num_tokens, num_heads, group_size, head_dim)
        queries, keys = noise(2, num_tokens, num_heads, head_dim)
        gates = DeltaGates(*noise(2, num_tokens, num_heads, group_size), *noise(2, num_heads * group_size))
        layers = rotation(num_requests, num_heads * group_size, head_dim, 2 * head_dim).view(torch.float32)[
            : 4 if query_len > 1 else None
        ]
        return [
            partial(kernels.delta_rule, out, queries, keys, values, gates, state_of_layer, segments)
            for state_of_layer in layers
        ]

    work = f"prefill of {query_len}" if query_len > 1 else f"decode, batch {num_requests}"
    # Each element of the state decays, is read by the key, is written, and is read by the query.
    return Case(f"delta net, {work}", 4 * num_requests * state, 7 * num_tokens * state, calls)


def sparse_mla(num_requests: int, context_len: int) -> Case:
    """MLA decode over selected rows, with both projections."""
    num_heads, kv_lora_rank, nope_dim, rope_dim, v_head_dim = _SPARSE
    weights = num_heads * (nope_dim + v_head_dim) * kv_lora_rank

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(_SPARSE, PAGE_SIZE, _INDEX_TOPK)
        plan.update(paged_batch(num_requests, 1, context_len))
        out = noise(num_requests, num_heads, v_head_dim)
        q = noise(num_requests, num_heads, nope_dim + rope_dim)
        topk_indices = torch.rand(num_requests, context_len).topk(_INDEX_TOPK).indices.sort().values.int()
        layers = (
            (
                layer[weights:].view(-1, PAGE_SIZE, 1, _ROW)[..., : kv_lora_rank + rope_dim],
                Matrix(layer[:weights].view(-1, kv_lora_rank)),
            )
            for layer in rotation(weights + num_requests * context_len * _ROW)
        )
        return [partial(kernels.latent_attention, out, q, cache, up, plan, 0.07, topk_indices) for cache, up in layers]

    size = (weights + num_requests * _INDEX_TOPK * (kv_lora_rank + rope_dim)) * DTYPE.itemsize
    flops = 2 * num_requests * (weights + num_heads * _INDEX_TOPK * (2 * kv_lora_rank + rope_dim))
    return Case(f"sparse MLA, decode, {num_requests} x {context_len}", size, flops, calls)


def indexer(context_len: int) -> Case:
    """One token's choice among all the rows of its context."""

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(_SPARSE, PAGE_SIZE, _INDEX_TOPK)
        plan.update(paged_batch(1, 1, context_len))
        topk_indices = torch.empty(1, _INDEX_TOPK, dtype=torch.int32)
        queries = noise(1, _INDEX_HEADS, _INDEX_HEAD_DIM)
        select = partial(kernels.indexer_topk, topk_indices, queries, torch.randn(1, _INDEX_HEADS))
        caches = rotation(context_len // PAGE_SIZE, PAGE_SIZE, 1, _ROW)
        return [partial(select, Cached(cache[..., -_INDEX_HEAD_DIM:], plan)) for cache in caches]

    size = context_len * _INDEX_HEAD_DIM
    return Case(f"indexer, decode, 1 x {context_len}", size * DTYPE.itemsize, 2 * _INDEX_HEADS * size, calls)


def family_cases() -> Iterator[Case]:
    """Every case, in the order of the table."""
    yield from (delta_net(*batch) for batch in ((1, 1), (16, 1), (1, 512)))
    yield from (sparse_mla(*batch) for batch in ((1, 4096), (1, 65536), (8, 4096)))
    yield from map(indexer, (4096, 65536))
