"""The kernel benchmark's cases, at the shapes of SmolLM2-360M and Llama-3.1-8B."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.runtime.step import PagedBatch

DTYPE = torch.bfloat16
Call = Callable[[], None]

_ROTATION_BYTES = 512 << 20  # far more than any cache holds
_PAGE_SIZE = 64


@dataclass(frozen=True)
class Case:
    name: str
    bytes: float
    flops: float
    calls: Callable[[Kernels], list[Call]]
    """The same op on one set of data after another."""


def noise(*shape: int) -> Tensor:
    """Drawing every value afresh would take longer than the benchmark."""
    count = torch.Size(shape).numel()
    pattern = (torch.randn(min(count, 1_000_003)) * 0.1).to(DTYPE)
    return pattern.repeat(-(-count // len(pattern)))[:count].view(shape)


def rotation(*shape: int) -> Tensor:
    return noise(-(-_ROTATION_BYTES // (torch.Size(shape).numel() * DTYPE.itemsize)), *shape)


def linear(outputs: int, inputs: int, tokens: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        out, x = noise(tokens, outputs), noise(tokens, inputs)
        return [partial(kernels.linear, out, x, [Matrix(weight)]) for weight in rotation(outputs, inputs)]

    return Case(
        f"linear {outputs} x {inputs}, {tokens} tokens", 2 * outputs * inputs, 2 * outputs * inputs * tokens, calls
    )


def paged_batch(requests: int, queries: int, context: int) -> PagedBatch:
    table = torch.randperm(requests * context // _PAGE_SIZE).view(requests, -1)
    positions = torch.arange(context - queries, context)
    slots = table[:, positions // _PAGE_SIZE] * _PAGE_SIZE + positions % _PAGE_SIZE
    return PagedBatch(torch.arange(requests + 1) * queries, torch.full((requests,), context), table, slots.flatten())


def attention(heads: int, kv_heads: int, width: int, requests: int, queries: int, context: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(heads, kv_heads, _PAGE_SIZE, None)
        plan.update(paged_batch(requests, queries, context))
        out, q = noise(2, requests * queries, heads, width)
        # Heads outside tokens, as ATOM asks of vLLM. Prefill has only just written its cache, so it needs no rotation.
        caches = rotation(requests * context // _PAGE_SIZE, kv_heads, _PAGE_SIZE, 2 * width).transpose(2, 3)
        return [
            partial(kernels.attention, out, q, cache[..., :width], cache[..., width:], plan, width**-0.5)
            for cache in caches[: 4 if queries > 1 else None]
        ]

    pairs = requests * queries * (context - (queries - 1) / 2)
    work = f"prefill of {queries}" if queries > 1 else f"decode, {requests} x {context}"
    return Case(
        f"attention {heads}/{kv_heads} x {width}, {work}",
        4 * requests * context * kv_heads * width,
        4 * pairs * heads * width,
        calls,
    )


def row_ops(tokens: int, hidden: int, width: int) -> Iterator[Case]:
    size = tokens * hidden * DTYPE.itemsize

    def norm(kernels: Kernels) -> list[Call]:
        weight = noise(hidden)
        return [partial(kernels.rms_norm, x, x, weight, 1e-5, residual) for x, residual in rotation(2, tokens, hidden)]

    def activation(kernels: Kernels) -> list[Call]:
        return [partial(kernels.gated_silu, out, gate, up) for out, gate, up in rotation(3, tokens, hidden)]

    def rope(kernels: Kernels) -> list[Call]:
        angles = torch.empty(tokens, 2, width // 2)
        kernels.rope_angles(angles, torch.arange(tokens), torch.rand(width // 2), 1.0)
        return [partial(kernels.rope, x, angles) for x in rotation(tokens, hidden // width, width)]

    def write(kernels: Kernels) -> list[Call]:
        heads = hidden // width
        plan = kernels.attention_plan(heads, heads, _PAGE_SIZE, None)
        plan.update(paged_batch(1, tokens, tokens))
        pairs = rotation(2, tokens, heads, width)
        return [partial(kernels.write_cache, cache.unflatten(0, (-1, _PAGE_SIZE)), rows, plan) for cache, rows in pairs]

    # Bytes are those read, as the limit's are. A written line is read first.
    for name, tensors, calls in (
        ("norm with residual", 2, norm),
        ("gated SiLU", 3, activation),
        ("RoPE", 1, rope),
        ("cache write", 2, write),
    ):
        yield Case(f"{name}, {tokens} x {hidden}", tensors * size, 0, calls)


def cases() -> Iterator[Case]:
    for outputs, inputs in ((2560, 960), (14336, 4096)):
        for tokens in (1, 4, 16, 512):
            yield linear(outputs, inputs, tokens)
    for heads in ((15, 5, 64), (32, 8, 128)):
        for requests, queries, context in ((16, 1, 512), (1, 1, 8192), (1, 2048, 2048)):
            yield attention(*heads, requests, queries, context)
    yield from row_ops(512, 4096, 128)
