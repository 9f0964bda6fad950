"""The kernel benchmark's cases at the shapes of Qwen3-Next and DeepSeek-V3.2."""

from collections.abc import Iterator
from functools import partial

import torch

from atom_core.kernels.interface import Cached, DeltaGates, Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from benchmarks.cases import DTYPE, PAGE_SIZE, Call, Case, noise, paged_batch, rotation

_SPARSE = LatentShape(128, 512, 128, 64, 128)
_SELECTS = 2048
_INDEX_HEADS = 64
_INDEX_WIDTH = 128
_ROW = _SPARSE.rank + _SPARSE.rope + _INDEX_WIDTH


def delta_net(requests: int, tokens: int) -> Case:
    heads = 16
    group = 2
    width = 128
    state = heads * group * width * width
    every = requests * tokens

    def calls(kernels: Kernels) -> list[Call]:
        runs = torch.tensor([[i * tokens, tokens, i, i] for i in range(requests)])
        out = noise(every, heads * group, width)
        values = noise(every, heads, group, width)
        queries, keys = noise(2, every, heads, width)
        gates = DeltaGates(*noise(2, every, heads, group), *noise(2, heads * group))
        layers = rotation(requests, heads * group, width, 2 * width).view(torch.float32)[: 4 if tokens > 1 else None]
        return [partial(kernels.delta_rule, out, queries, keys, values, gates, memory, runs) for memory in layers]

    work = f"prefill of {tokens}" if tokens > 1 else f"decode, batch {requests}"
    # Each element of the state decays, is read by the key, is written, and is read by the query.
    return Case(f"delta net, {work}", 4 * requests * state, 7 * every * state, calls)


def sparse_mla(requests: int, context: int) -> Case:
    heads, rank, nope, rope, value = _SPARSE
    weights = heads * (nope + value) * rank

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(_SPARSE, PAGE_SIZE, _SELECTS)
        plan.update(paged_batch(requests, 1, context))
        out = noise(requests, heads, value)
        q = noise(requests, heads, nope + rope)
        selected = torch.rand(requests, context).topk(_SELECTS).indices.sort().values.int()
        layers = (
            (layer[weights:].view(-1, PAGE_SIZE, 1, _ROW)[..., : rank + rope], Matrix(layer[:weights].view(-1, rank)))
            for layer in rotation(weights + requests * context * _ROW)
        )
        return [partial(kernels.latent_attention, out, q, cache, up, plan, 0.07, selected) for cache, up in layers]

    size = (weights + requests * _SELECTS * (rank + rope)) * DTYPE.itemsize
    flops = 2 * requests * (weights + heads * _SELECTS * (2 * rank + rope))
    return Case(f"sparse MLA, decode, {requests} x {context}", size, flops, calls)


def indexer(context: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(_SPARSE, PAGE_SIZE, _SELECTS)
        plan.update(paged_batch(1, 1, context))
        selected = torch.empty(1, _SELECTS, dtype=torch.int32)
        queries = noise(1, _INDEX_HEADS, _INDEX_WIDTH)
        select = partial(kernels.indexer_topk, selected, queries, torch.randn(1, _INDEX_HEADS))
        caches = rotation(context // PAGE_SIZE, PAGE_SIZE, 1, _ROW)
        return [partial(select, Cached(cache[..., -_INDEX_WIDTH:], plan)) for cache in caches]

    size = context * _INDEX_WIDTH
    return Case(f"indexer, decode, 1 x {context}", size * DTYPE.itemsize, 2 * _INDEX_HEADS * size, calls)


def frontier_cases() -> Iterator[Case]:
    yield from (delta_net(*batch) for batch in ((1, 1), (16, 1), (1, 512)))
    yield from (sparse_mla(*batch) for batch in ((1, 4096), (1, 65536), (8, 4096)))
    yield from map(indexer, (4096, 65536))
