"""The kernel benchmark's cases, at the shapes of SmolLM2-360M, Llama-3.1-8B, Granite 1B-A400M and DeepSeek-V2-Lite."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from atom_core.kernels.interface import Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.runtime.step import PagedBatch

DTYPE = torch.bfloat16
Call = Callable[[], None]

_ROTATION_BYTES = 512 << 20  # far more than any cache holds
PAGE_SIZE = 64


@dataclass(frozen=True)
class Case:
    name: str
    bytes: float
    flops: float
    calls: Callable[[Kernels], list[Call]]
    """The same op on one set of data after another."""


def run_all(calls: Sequence[Call]) -> Callable[[], object]:
    return lambda: [call() for call in calls]


def noise(*shape: int) -> Tensor:
    """Drawing every value afresh would take longer than the benchmark."""
    count = torch.Size(shape).numel()
    pattern = (torch.randn(min(count, 1_000_003)) * 0.1).to(DTYPE)
    return pattern.repeat(-(-count // len(pattern)))[:count].view(shape)


def rotation(*shape: int) -> Tensor:
    return noise(-(-_ROTATION_BYTES // (torch.Size(shape).numel() * DTYPE.itemsize)), *shape)


def linear(outputs: int, inputs: int, tokens: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        out = noise(tokens, outputs)
        x = noise(tokens, inputs)
        return [partial(kernels.linear, out, x, [Matrix(weight)]) for weight in rotation(outputs, inputs)]

    return Case(
        f"linear {outputs} x {inputs}, batch {tokens}", 2 * outputs * inputs, 2 * outputs * inputs * tokens, calls
    )


def paged_batch(requests: int, queries: int, context: int) -> PagedBatch:
    table = torch.randperm(requests * context // PAGE_SIZE).view(requests, -1)
    positions = torch.arange(context - queries, context)
    slots = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    return PagedBatch(torch.arange(requests + 1) * queries, torch.full((requests,), context), table, slots.flatten())


def attention(heads: int, kv_heads: int, width: int, requests: int, queries: int, context: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(heads, kv_heads, PAGE_SIZE, None)
        plan.update(paged_batch(requests, queries, context))
        out, q = noise(2, requests * queries, heads, width)
        # Heads outside tokens, as ATOM asks of vLLM. Prefill has only just written its cache, so it needs no rotation.
        caches = rotation(requests * context // PAGE_SIZE, kv_heads, PAGE_SIZE, 2 * width).transpose(2, 3)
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


def moe(name: str, count: int, chosen: int, hidden: int, width: int, tokens: int) -> Case:
    """Routing and experts together. Only the experts that some token chose count as read."""
    size = 3 * hidden * width
    layers = -(-_ROTATION_BYTES // (count * size * DTYPE.itemsize))
    # Enough different routings to read the whole rotation, even one token at a time.
    steps = layers * -(-count // (tokens * chosen))
    logits = torch.randn(steps, tokens, count, generator=torch.Generator().manual_seed(0))
    touched = sum(len(step.topk(chosen).indices.unique()) for step in logits) / steps

    def calls(kernels: Kernels) -> list[Call]:
        tables = [
            kernels.expert_table(
                [Expert(Matrix(gate), Matrix(up), Matrix(down.view(hidden, width))) for gate, up, down in layer],
                torch.arange(count),
            )
            for layer in rotation(count, 3, width, hidden)
        ]
        out, x = noise(2, tokens, hidden)
        ids = torch.empty(tokens, chosen, dtype=torch.int32)
        weights = torch.empty(tokens, chosen)

        def layer(scores: Tensor, table: ExpertTable) -> None:
            kernels.route(ids, weights, scores, None, Routing())
            kernels.moe(out, x, ids, weights, table, Activation())

        return [partial(layer, scores, tables[step % layers]) for step, scores in enumerate(logits.to(x.device))]

    return Case(f"MoE {name}, batch {tokens}", touched * size * DTYPE.itemsize, 2 * tokens * chosen * size, calls)


def mla(requests: int, queries: int, context: int) -> Case:
    """The whole op, with both halves of the up-projection."""
    shape = heads, rank, nope, rope, value = LatentShape(16, 512, 128, 64, 128)
    weights = heads * (nope + value) * rank
    latents = requests * context * (rank + rope)

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(shape, PAGE_SIZE)
        plan.update(paged_batch(requests, queries, context))
        out = noise(requests * queries, heads, value)
        q = noise(requests * queries, heads, nope + rope)
        layers = (
            (layer[weights:].view(-1, PAGE_SIZE, 1, rank + rope), Matrix(layer[:weights].view(-1, rank)))
            for layer in rotation(weights + latents)[: 4 if queries > 1 else None]
        )
        return [partial(kernels.latent_attention, out, q, cache, up, plan, 0.07) for cache, up in layers]

    pairs = heads * requests * queries * (context - (queries - 1) / 2)
    absorbed = pairs * (2 * rank + rope) + requests * queries * weights
    expanded = pairs * (nope + rope + value) + requests * context * weights
    work = f"prefill of {queries}" if queries > 1 else f"decode, {requests} x {context}"
    return Case(f"MLA V2-Lite, {work}", (weights + latents) * DTYPE.itemsize, 2 * min(absorbed, expanded), calls)


def latent_core(context: int) -> Case:
    """One request's absorbed attention alone, without the projections. Published MLA decode kernels measure this."""
    heads = 16
    rank = 512
    width = 576

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(heads, 1, PAGE_SIZE, None)
        plan.update(paged_batch(1, 1, context))
        out = noise(1, heads, rank)
        q = noise(1, heads, width)
        caches = rotation(context // PAGE_SIZE, PAGE_SIZE, 1, width)
        return [partial(kernels.attention, out, q, cache, cache[..., :rank], plan, 0.07) for cache in caches]

    name = f"MLA V2-Lite, decode without projections, 1 x {context}"
    return Case(name, context * width * DTYPE.itemsize, 2 * heads * context * (width + rank), calls)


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
        plan = kernels.attention_plan(heads, heads, PAGE_SIZE, None)
        plan.update(paged_batch(1, tokens, tokens))
        pairs = rotation(2, tokens, heads, width)
        return [partial(kernels.write_cache, cache.unflatten(0, (-1, PAGE_SIZE)), rows, plan) for cache, rows in pairs]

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
    for experts in (("Granite", 32, 8, 1024, 512), ("V2-Lite", 64, 6, 2048, 1408)):
        for tokens in (1, 16, 512):
            yield moe(*experts, tokens)
    for requests, context in ((1, 1024), (16, 1024), (1, 16384), (16, 16384)):
        yield mla(requests, 1, context)
    yield from map(latent_core, (1024, 16384))
    yield mla(1, 2048, 2048)
    yield from row_ops(512, 4096, 128)
