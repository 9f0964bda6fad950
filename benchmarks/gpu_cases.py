"""With the CPU's cases, these launch every Triton kernel at a released model's shapes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from atom_core.kernels.interface import Cached, HyperConnectionWeights, Kernels, LatentShape
from atom_core.kernels.matrix import Encoding, Matrix
from atom_core.kernels.moe import Activation, Expert, Routing
from benchmarks.cases import DTYPE, PAGE_SIZE, Call, Case, attention, cases, noise, paged_batch, rotation
from benchmarks.frontier_cases import frontier_cases

_FORMATS = {
    "FP8": (Encoding.FP8, 128, 128, torch.float32),
    "MXFP4": (Encoding.FP4, 1, 32, torch.uint8),
    "INT4": (Encoding.OFFSET_INT4, 1, 32, torch.bfloat16),
    "INT8": (Encoding.OFFSET_INT8, 1, 32, torch.float16),
}
_GPT_OSS = Activation(1.702, 7.0, 1.0)


def _quantized(kind: str, rows: int, columns: int, bias: bool = False) -> Matrix:
    encoding, down, across, dtype = _FORMATS[kind]
    values = torch.randint(0x70, (rows, columns // encoding.values_per_byte), dtype=torch.uint8)
    scales = torch.full((-(-rows // down), -(-columns // across)), 120 if dtype == torch.uint8 else 1e-3, dtype=dtype)
    return Matrix(values, noise(rows) if bias else None, scales, None, encoding, columns, down, across)


def _product(kind: str, tokens: int, rows: int = 18432, columns: int = 7168) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        out = noise(tokens, rows)
        x = noise(tokens, columns)
        return [partial(kernels.linear, out, x, [_quantized(kind, rows, columns)]) for _ in range(6)]

    size = rows * columns // _FORMATS[kind][0].values_per_byte
    return Case(f"linear {rows} x {columns}, {kind}, batch {tokens}", size, 2 * tokens * rows * columns, calls)


def _experts(kind: str, routing: Routing, count: int, chosen: int, hidden: int, width: int, tokens: int) -> Case:
    """One rank's 32 experts, all of which are chosen."""
    biased = kind == "MXFP4"

    def calls(kernels: Kernels) -> list[Call]:
        sides = (width, hidden), (width, hidden), (hidden, width)
        experts = [Expert(*(_quantized(kind, *side, biased) for side in sides)) for _ in range(32)]
        activation = _GPT_OSS if biased else Activation()
        out, x = noise(2, tokens, hidden)
        table = kernels.expert_table(experts, torch.arange(32), activation)
        ids = torch.empty(tokens, chosen, dtype=torch.int32)
        weights = torch.empty(tokens, chosen)
        even = (torch.arange(tokens * chosen, dtype=torch.int32) % 32).view(tokens, chosen)
        logits = torch.randn(tokens, count)
        bias = None if routing.scoring == "softmax" else torch.zeros(count)

        def layer() -> None:
            kernels.route(ids, weights, logits, bias, routing)
            kernels.moe(out, x, even, weights, table, activation, x)

        return [layer]

    size = 3 * hidden * width
    return Case(
        f"MoE {width} x {hidden}, {kind}, batch {tokens}",
        32 * size / _FORMATS[kind][0].values_per_byte,
        2 * tokens * chosen * size,
        calls,
    )


def _latent(requests: int, queries: int, context: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(LatentShape(128, 512, 128, 64, 128), PAGE_SIZE)
        up = _quantized("FP8", 128 * 256, 512)
        plan.update(paged_batch(requests, queries, context))
        out = noise(requests * queries, 128, 128)
        q = noise(requests * queries, 128, 192)
        caches = rotation(requests * context // PAGE_SIZE, PAGE_SIZE, 1, 576)[:8]
        return [partial(kernels.latent_attention, out, q, cache, up, plan, 0.07) for cache in caches]

    pairs = 128 * requests * queries * (context - (queries - 1) / 2)
    return Case(
        f"MLA V3, FP8, {requests} x {queries} after {context}",
        requests * context * 576 * DTYPE.itemsize,
        2 * 1088 * pairs,
        calls,
    )


def _windowed(requests: int, queries: int) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(64, 8, PAGE_SIZE, 128)
        plan.update(paged_batch(requests, queries, 1024))
        out, q = noise(2, requests * queries, 64, 64)
        keys, values = noise(2, requests * 16, PAGE_SIZE, 8, 64)
        return [partial(kernels.attention, out, q, keys, values, plan, 0.125, noise(64))]

    name = f"attention with a window and sinks, {requests} x {queries}"
    return Case(name, requests * (127 + queries) * 2048, 4 * requests * queries * 128 * 4096, calls)


def _others(tokens: int = 64) -> Iterator[Case]:
    """DeepSeek-V4's, Qwen3-Next's and a vision tower's."""

    def cache(kernels: Kernels, width: int, ratio: int = 1) -> Cached:
        plan = kernels.attention_plan(1, 1, PAGE_SIZE, None)
        plan.update(paged_batch(tokens, 1, 4096))
        return Cached(noise(tokens * 4096 // PAGE_SIZE, PAGE_SIZE // ratio, 1, width), plan)

    def shared(kernels: Kernels) -> Call:
        selected = torch.arange(0, 1024, 2, dtype=torch.int32).repeat(tokens, 1)
        sources = (cache(kernels, 512), 128, cache(kernels, 512, 4), selected)
        out, q = noise(2, tokens, 64, 512)
        return partial(kernels.shared_key_attention, out, q, *sources, 0.04, noise(64))

    def pooling(ratio: int, width: int, kernels: Kernels) -> Call:
        values = cache(kernels, width)
        return partial(kernels.compress_tokens, noise(tokens, 512), values, values.rows, noise(ratio, width))

    def read(kernels: Kernels) -> Call:
        weights = HyperConnectionWeights(torch.zeros(24), torch.ones(3), 1e-6, 1e-6, 20)
        scores = torch.randn(tokens, 24)
        return partial(
            kernels.hc_pre, noise(tokens, 4096), torch.empty(tokens, 20), noise(tokens, 4, 4096), scores, weights
        )

    def convolution(kernels: Kernels) -> Call:
        runs = torch.tensor([[i, 1, i, i] for i in range(tokens)])
        history = torch.zeros(tokens, 3, 16, 256)
        return partial(kernels.causal_conv, noise(tokens, 16, 256), noise(4, 16, 256), history, runs)

    def tower(kernels: Kernels) -> Call:
        out, queries, keys, values = noise(4, 4096, 16, 72)
        return partial(kernels.full_attention, out, queries, keys, values, 0.1)

    def logits(kernels: Kernels) -> Call:
        return partial(kernels.linear, torch.empty(16, 129280), noise(16, 7168), [Matrix(noise(129280, 7168))])

    ops: dict[str, tuple[float, float, Callable[[Kernels], Call]]] = {
        "attention to shared keys": (tokens * 640 * 1024, tokens * 640 * 64 * 2048, shared),
        "pooling runs of 4": (tokens * 8 * 2048, 0, partial(pooling, 4, 1024)),
        "pooling runs of 128": (tokens * 128 * 2048, 0, partial(pooling, 128, 512)),
        "reading streams": (tokens * 32768, 0, read),
        "updating streams": (
            tokens * 40960,
            0,
            lambda k: partial(k.hc_post, noise(tokens, 4, 4096), noise(tokens, 4096), torch.rand(tokens, 20) / 5),
        ),
        "convolution": (tokens * 57344, 0, convolution),
        "output gate": (tokens * 16384, 0, lambda k: partial(k.sigmoid_gate, *noise(2, tokens, 16, 256))),
        "norm of 7168": (
            tokens * 14336,
            0,
            lambda k: partial(k.rms_norm, noise(tokens, 7168), noise(tokens, 7168), noise(7168), 1e-6),
        ),
        "layer norm": (
            4096 * 2304,
            0,
            lambda k: partial(k.layer_norm, noise(4096, 1152), noise(4096, 1152), noise(1152), noise(1152), 1e-6),
        ),
        "attention in a tower": (
            0,
            4 * 4096**2 * 1152,
            tower,
        ),
        "logits, batch 16": (129280 * 14336, 32 * 129280 * 7168, logits),
    }
    for name, (size, flops, call) in ops.items():
        yield Case(name, size, flops, partial(_alone, call))


def _alone(call: Callable[[Kernels], Call], kernels: Kernels) -> list[Call]:
    return [call(kernels)]


def gpu_cases() -> Iterator[Case]:
    yield from (case for case in cases() if "without projections" not in case.name)
    yield from frontier_cases()
    yield from (_product(kind, tokens) for kind in _FORMATS for tokens in (1, 512))
    for tokens in (8, 512):
        yield _experts("FP8", Routing("sigmoid", True, 2.5, 8, 4, 2), 256, 8, 7168, 2048, tokens)
        yield _experts("INT4", Routing("sqrtsoftplus"), 384, 8, 7168, 2048, tokens)
        yield _experts("MXFP4", Routing(), 32, 4, 2880, 2880, tokens)
    for requests, queries in ((64, 1), (1, 1024)):
        yield from (_latent(requests, queries, 4096), _windowed(requests, queries))
        yield attention(16, 2, 256, requests, queries, 4096)
    yield from _others()
