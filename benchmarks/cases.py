"""The kernel benchmark's cases, at the shapes of SmolLM2-360M, Llama-3.1-8B, Granite 1B-A400M and DeepSeek-V2-Lite."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.arguments import LatentShape
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.runtime.cache import FP8
from atom_core.runtime.step import PagedBatch

DTYPE = torch.bfloat16
Call = Callable[[], None]

_ROTATION_BYTES = 512 << 20  # far more than any cache holds
PAGE_SIZE = 64


@dataclass(frozen=True)
class Case:
    """One op at one shape, with the bytes that it must read and the operations that it must do."""

    name: str
    bytes: float
    flops: float
    calls: Callable[[Kernels], list[Call]]
    """The same op on one set of data after another."""


def run_all(calls: Sequence[Call]) -> Callable[[], object]:
    """A function that makes all the calls."""
    return lambda: [call() for call in calls]


def noise(*shape: int) -> Tensor:
    """Drawing every value afresh would take longer than the benchmark."""
    count = torch.Size(shape).numel()
    pattern = (torch.randn(min(count, 1_000_003)) * 0.1).to(DTYPE)
    return pattern.repeat(-(-count // len(pattern)))[:count].view(shape)


def rotation(*shape: int) -> Tensor:
    """Enough tensors of this shape, stacked, that none stays in a cache between its turns."""
    return noise(-(-_ROTATION_BYTES // (torch.Size(shape).numel() * DTYPE.itemsize)), *shape)


class Weights(NamedTuple):
    """How the weights of a case are stored."""

    name: str
    bytes_each: float
    matrices: Callable[[Kernels, int, int, int], list[Matrix]]
    """So many of them, of so many rows and columns."""

    def copies(self, num_weights: int) -> int:
        """How many sets of this size make a rotation."""
        return math.ceil(_ROTATION_BYTES / (num_weights * self.bytes_each))

    def label(self, name: str) -> str:
        return f"{name}, {self.name}" if self.name else name


PLAIN = Weights("", DTYPE.itemsize, lambda _, *shape: [Matrix(weight) for weight in noise(*shape)])


def linear(out_features: int, in_features: int, num_tokens: int, weights: Weights = PLAIN) -> Case:
    """One matrix."""
    size = out_features * in_features

    def calls(kernels: Kernels) -> list[Call]:
        out = noise(num_tokens, out_features)
        x = noise(num_tokens, in_features)
        matrices = weights.matrices(kernels, weights.copies(size), out_features, in_features)
        return [partial(kernels.linear, out, x, [matrix]) for matrix in matrices]

    name = weights.label(f"linear {out_features} x {in_features}")
    return Case(f"{name}, batch {num_tokens}", size * weights.bytes_each, 2 * size * num_tokens, calls)


def paged_batch(num_requests: int, query_len: int, context_len: int) -> PagedBatch:
    """Requests of `context_len` tokens, of which the last `query_len` are new, on shuffled pages."""
    table = torch.randperm(num_requests * context_len // PAGE_SIZE).view(num_requests, -1)
    positions = torch.arange(context_len - query_len, context_len)
    slots = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    return PagedBatch(
        torch.arange(num_requests + 1) * query_len, torch.full((num_requests,), context_len), table, slots.flatten()
    )


def attention(
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    num_requests: int,
    query_len: int,
    context_len: int,
    cache_dtype: torch.dtype = DTYPE,
) -> Case:
    """GQA over a paged cache."""

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(num_heads, num_kv_heads, PAGE_SIZE, None)
        plan.update(paged_batch(num_requests, query_len, context_len))
        out, q = noise(2, num_requests * query_len, num_heads, head_dim)
        # Heads outside tokens, as ATOM asks of vLLM. Prefill has only just written its cache, so it needs no rotation.
        shape = (num_requests * context_len // PAGE_SIZE, num_kv_heads, PAGE_SIZE, 2 * head_dim)
        caches = rotation(*shape).to(cache_dtype).transpose(2, 3)
        return [
            partial(kernels.attention, out, q, cache[..., :head_dim], cache[..., head_dim:], plan, head_dim**-0.5)
            for cache in caches[: 4 if query_len > 1 else None]
        ]

    pairs = num_requests * query_len * (context_len - (query_len - 1) / 2)
    work = f"prefill of {query_len}" if query_len > 1 else f"decode, {num_requests} x {context_len}"
    return Case(
        f"attention {num_heads}/{num_kv_heads} x {head_dim}, {work}" + (", 8-bit cache" if cache_dtype == FP8 else ""),
        2 * cache_dtype.itemsize * num_requests * context_len * num_kv_heads * head_dim,
        4 * pairs * num_heads * head_dim,
        calls,
    )


def moe(
    name: str,
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    num_tokens: int,
    weights: Weights = PLAIN,
) -> Case:
    """Routing and experts together. Only the experts that some token chose count as read."""
    size = 3 * hidden_size * intermediate_size
    layers = weights.copies(num_experts * size)
    # Enough different routings to read the whole rotation, even one token at a time.
    steps = layers * -(-num_experts // (num_tokens * top_k))
    logits = torch.randn(steps, num_tokens, num_experts, generator=torch.Generator().manual_seed(0))
    touched = sum(len(step.topk(top_k).indices.unique()) for step in logits) / steps

    def calls(kernels: Kernels) -> list[Call]:
        inward = weights.matrices(kernels, 2 * layers * num_experts, intermediate_size, hidden_size)
        downs = weights.matrices(kernels, layers * num_experts, hidden_size, intermediate_size)
        experts = list(map(Expert, inward[::2], inward[1::2], downs))
        tables = [
            kernels.expert_table(experts[first : first + num_experts], torch.arange(num_experts))
            for first in range(0, len(experts), num_experts)
        ]
        out, x = noise(2, num_tokens, hidden_size)
        topk_ids = torch.empty(num_tokens, top_k, dtype=torch.int32)
        topk_weights = torch.empty(num_tokens, top_k)

        def layer(scores: Tensor, table: ExpertTable) -> None:
            kernels.route(topk_ids, topk_weights, scores, None, Routing())
            kernels.moe(out, x, topk_ids, topk_weights, table, Activation())

        return [partial(layer, scores, tables[step % layers]) for step, scores in enumerate(logits.to(x.device))]

    return Case(
        f"MoE {weights.label(name)}, batch {num_tokens}",
        touched * size * weights.bytes_each,
        2 * num_tokens * top_k * size,
        calls,
    )


def mla(num_requests: int, query_len: int, context_len: int) -> Case:
    """The whole op, with both halves of the up-projection."""
    shape = LatentShape(num_heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    num_heads, kv_lora_rank, nope_dim, rope_dim, v_head_dim = shape
    weights = num_heads * (nope_dim + v_head_dim) * kv_lora_rank
    latents = num_requests * context_len * (kv_lora_rank + rope_dim)

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(shape, PAGE_SIZE)
        plan.update(paged_batch(num_requests, query_len, context_len))
        out = noise(num_requests * query_len, num_heads, v_head_dim)
        q = noise(num_requests * query_len, num_heads, nope_dim + rope_dim)
        layers = (
            (
                layer[weights:].view(-1, PAGE_SIZE, 1, kv_lora_rank + rope_dim),
                Matrix(layer[:weights].view(-1, kv_lora_rank)),
            )
            for layer in rotation(weights + latents)[: 4 if query_len > 1 else None]
        )
        return [partial(kernels.latent_attention, out, q, cache, up, plan, 0.07) for cache, up in layers]

    pairs = num_heads * num_requests * query_len * (context_len - (query_len - 1) / 2)
    absorbed = pairs * (2 * kv_lora_rank + rope_dim) + num_requests * query_len * weights
    expanded = pairs * (nope_dim + rope_dim + v_head_dim) + num_requests * context_len * weights
    work = f"prefill of {query_len}" if query_len > 1 else f"decode, {num_requests} x {context_len}"
    return Case(f"MLA V2-Lite, {work}", (weights + latents) * DTYPE.itemsize, 2 * min(absorbed, expanded), calls)


def latent_core(context_len: int) -> Case:
    """One request's absorbed attention alone, without the projections. Published MLA decode kernels measure this."""
    num_heads = 16
    kv_lora_rank = 512
    latent_dim = 576

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(num_heads, 1, PAGE_SIZE, None)
        plan.update(paged_batch(1, 1, context_len))
        out = noise(1, num_heads, kv_lora_rank)
        q = noise(1, num_heads, latent_dim)
        caches = rotation(context_len // PAGE_SIZE, PAGE_SIZE, 1, latent_dim)
        return [partial(kernels.attention, out, q, cache, cache[..., :kv_lora_rank], plan, 0.07) for cache in caches]

    name = f"MLA V2-Lite, decode without projections, 1 x {context_len}"
    return Case(
        name,
        context_len * latent_dim * DTYPE.itemsize,
        2 * num_heads * context_len * (latent_dim + kv_lora_rank),
        calls,
    )


def row_ops(num_tokens: int, hidden_size: int, head_dim: int) -> Iterator[Case]:
    """The ops that are bound by memory at any size."""
    size = num_tokens * hidden_size * DTYPE.itemsize

    def norm(kernels: Kernels) -> list[Call]:
        weight = noise(hidden_size)
        return [
            partial(kernels.rms_norm, x, x, weight, 1e-5, residual)
            for x, residual in rotation(2, num_tokens, hidden_size)
        ]

    def activation(kernels: Kernels) -> list[Call]:
        return [
            partial(kernels.gated_activation, out, gate, up, Activation())
            for out, gate, up in rotation(3, num_tokens, hidden_size)
        ]

    def rope(kernels: Kernels) -> list[Call]:
        cos_sin = torch.empty(num_tokens, 2, head_dim // 2)
        kernels.rope_angles(cos_sin, torch.arange(num_tokens), torch.rand(head_dim // 2), 1.0)
        return [partial(kernels.rope, x, cos_sin) for x in rotation(num_tokens, hidden_size // head_dim, head_dim)]

    def write(kernels: Kernels) -> list[Call]:
        num_heads = hidden_size // head_dim
        plan = kernels.attention_plan(num_heads, num_heads, PAGE_SIZE, None)
        plan.update(paged_batch(1, num_tokens, num_tokens))
        pairs = rotation(2, num_tokens, num_heads, head_dim)
        return [partial(kernels.write_cache, cache.unflatten(0, (-1, PAGE_SIZE)), rows, plan) for cache, rows in pairs]

    # Bytes are those read, as the limit's are. A written line is read first.
    for name, tensors, calls in (
        ("norm with residual", 2, norm),
        ("gated SiLU", 3, activation),
        ("RoPE", 1, rope),
        ("cache write", 2, write),
    ):
        yield Case(f"{name}, {num_tokens} x {hidden_size}", tensors * size, 0, calls)


def cases() -> Iterator[Case]:
    """Every case, in the order of the table."""
    for out_features, in_features in ((2560, 960), (14336, 4096)):
        for num_tokens in (1, 4, 16, 512):
            yield linear(out_features, in_features, num_tokens)
    for head_shape in ((15, 5, 64), (32, 8, 128)):
        for num_requests, query_len, context_len in ((16, 1, 512), (1, 1, 8192), (1, 2048, 2048)):
            yield attention(*head_shape, num_requests, query_len, context_len)
    for cache_dtype in (DTYPE, FP8):
        yield attention(32, 32, 64, 1, 1, 8192, cache_dtype)
    for experts in (("Granite", 32, 8, 1024, 512), ("V2-Lite", 64, 6, 2048, 1408)):
        for num_tokens in (1, 16, 512):
            yield moe(*experts, num_tokens)
    for num_requests, context_len in ((1, 1024), (16, 1024), (1, 16384), (16, 16384)):
        yield mla(num_requests, 1, context_len)
    yield from map(latent_core, (1024, 16384))
    yield mla(1, 2048, 2048)
    yield from row_ops(512, 4096, 128)
