"""With the CPU's cases, these launch every Triton kernel at a released model's shapes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from atom_core.kernels.arguments import Cached, HeadNorms, HyperConnectionWeights, LatentShape
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, Routing
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.library_plan import LibraryPlan
from benchmarks.cases import DTYPE, PAGE_SIZE, Call, Case, attention, cases, noise, paged_batch, rotation
from benchmarks.family_cases import family_cases


class _Format(NamedTuple):
    encoding: Encoding
    block_rows: int
    block_columns: int
    scale_dtype: torch.dtype


_FORMATS = {
    "FP8": _Format(Encoding.FP8, block_rows=128, block_columns=128, scale_dtype=torch.float32),
    "MXFP4": _Format(Encoding.FP4, block_rows=1, block_columns=32, scale_dtype=torch.uint8),
    "INT4": _Format(Encoding.OFFSET_INT4, block_rows=1, block_columns=32, scale_dtype=torch.bfloat16),
    "INT8": _Format(Encoding.OFFSET_INT8, block_rows=1, block_columns=32, scale_dtype=torch.float16),
}
_GPT_OSS_ACTIVATION = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
_DEEPSEEK_V3_ROUTING = Routing("sigmoid", scale=2.5, num_groups=8, topk_groups=4, best_per_group=2)
_DEEPSEEK_V3_MLA = LatentShape(
    num_heads=128, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
_LOCAL_EXPERTS = 32


def _quantized(format_name: str, rows: int, columns: int, bias: bool = False) -> Matrix:
    stored = _FORMATS[format_name]
    num_blocks = (math.ceil(rows / stored.block_rows), math.ceil(columns / stored.block_columns))
    scale = 120 if stored.scale_dtype == torch.uint8 else 1e-3
    return Matrix(
        weight=torch.randint(0x70, (rows, columns // stored.encoding.values_per_byte), dtype=torch.uint8),
        bias=noise(rows) if bias else None,
        scales=torch.full(num_blocks, scale, dtype=stored.scale_dtype),
        encoding=stored.encoding,
        columns=columns,
        block_rows=stored.block_rows,
        block_columns=stored.block_columns,
    )


def _matmul(format_name: str, num_tokens: int, rows: int = 18432, columns: int = 7168) -> Case:
    def calls(kernels: Kernels) -> list[Call]:
        out = noise(num_tokens, rows)
        x = noise(num_tokens, columns)
        return [partial(kernels.linear, out, x, [_quantized(format_name, rows, columns)]) for _ in range(6)]

    return Case(
        name=f"linear {rows} x {columns}, {format_name}, batch {num_tokens}",
        bytes=rows * columns // _FORMATS[format_name].encoding.values_per_byte,
        flops=2 * num_tokens * rows * columns,
        calls=calls,
    )


def _experts(
    format_name: str,
    routing: Routing,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
) -> Case:
    """One rank's experts, all of which are chosen."""
    is_gpt_oss = format_name == "MXFP4"

    def expert() -> Expert:
        return Expert(
            gate=_quantized(format_name, intermediate_size, hidden_size, bias=is_gpt_oss),
            up=_quantized(format_name, intermediate_size, hidden_size, bias=is_gpt_oss),
            down=_quantized(format_name, hidden_size, intermediate_size, bias=is_gpt_oss),
        )

    def calls(kernels: Kernels) -> list[Call]:
        experts = [expert() for _ in range(_LOCAL_EXPERTS)]
        activation = _GPT_OSS_ACTIVATION if is_gpt_oss else Activation()
        out, x = noise(2, num_tokens, hidden_size)
        table = kernels.expert_table(experts, torch.arange(_LOCAL_EXPERTS), activation)
        topk_ids = torch.empty(num_tokens, top_k, dtype=torch.int32)
        topk_weights = torch.empty(num_tokens, top_k)
        balanced_ids = (torch.arange(num_tokens * top_k, dtype=torch.int32) % _LOCAL_EXPERTS).view(num_tokens, top_k)
        logits = torch.randn(num_tokens, num_experts)
        bias = None if routing.scoring == "softmax" else torch.zeros(num_experts)

        def layer() -> None:
            kernels.route(topk_ids, topk_weights, logits, bias, routing)
            kernels.moe(out, x, balanced_ids, topk_weights, table, activation, shared=x)

        return [layer]

    weights_per_expert = 3 * hidden_size * intermediate_size
    return Case(
        name=f"MoE {intermediate_size} x {hidden_size}, {format_name}, batch {num_tokens}",
        bytes=_LOCAL_EXPERTS * weights_per_expert / _FORMATS[format_name].encoding.values_per_byte,
        flops=2 * num_tokens * top_k * weights_per_expert,
        calls=calls,
    )


def _latent(num_requests: int, query_len: int, context_len: int) -> Case:
    shape = _DEEPSEEK_V3_MLA
    cache_dim = shape.kv_lora_rank + shape.qk_rope_head_dim
    num_tokens = num_requests * query_len

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.latent_plan(shape, PAGE_SIZE)
        kv_b_proj = _quantized("FP8", shape.num_heads * (shape.qk_nope_head_dim + shape.v_head_dim), shape.kv_lora_rank)
        plan.update(paged_batch(num_requests, query_len, context_len))
        out = noise(num_tokens, shape.num_heads, shape.v_head_dim)
        queries = noise(num_tokens, shape.num_heads, shape.qk_nope_head_dim + shape.qk_rope_head_dim)
        caches = rotation(num_requests * context_len // PAGE_SIZE, PAGE_SIZE, 1, cache_dim)[:8]
        return [partial(kernels.latent_attention, out, queries, cache, kv_b_proj, plan, 0.07) for cache in caches]

    num_scores = shape.num_heads * num_tokens * (context_len - (query_len - 1) / 2)
    return Case(
        name=f"MLA V3, FP8, {num_requests} x {query_len} after {context_len}",
        bytes=num_requests * context_len * cache_dim * DTYPE.itemsize,
        flops=2 * (cache_dim + shape.kv_lora_rank) * num_scores,
        calls=calls,
    )


def _windowed(num_requests: int, query_len: int) -> Case:
    """GPT-OSS's."""

    def calls(kernels: Kernels) -> list[Call]:
        plan = kernels.attention_plan(num_heads=64, num_kv_heads=8, page_size=PAGE_SIZE, window=128)
        plan.update(paged_batch(num_requests, query_len, 1024))
        out, queries = noise(2, num_requests * query_len, 64, 64)
        keys, values = noise(2, num_requests * 16, PAGE_SIZE, 8, 64)
        return [partial(kernels.attention, out, queries, keys, values, plan, scale=0.125, sinks=noise(64))]

    return Case(
        name=f"attention with a window and sinks, {num_requests} x {query_len}",
        bytes=num_requests * (127 + query_len) * 2048,
        flops=4 * num_requests * query_len * 128 * 4096,
        calls=calls,
    )


def _one_call(name: str, make_call: Callable[[Kernels], Call], bytes: float = 0, flops: float = 0) -> Case:
    return Case(name, bytes, flops, calls=lambda kernels: [make_call(kernels)])


def _others(num_tokens: int = 64) -> Iterator[Case]:
    """DeepSeek-V4's, Qwen3-Next's and a vision encoder's."""

    def cache(kernels: Kernels, head_dim: int, tokens_per_row: int = 1) -> Cached:
        plan = kernels.attention_plan(num_heads=1, num_kv_heads=1, page_size=PAGE_SIZE, window=None)
        plan.update(paged_batch(num_tokens, 1, 4096))
        return Cached(noise(num_tokens * 4096 // PAGE_SIZE, PAGE_SIZE // tokens_per_row, 1, head_dim), plan)

    def shared_keys(kernels: Kernels) -> Call:
        out, queries = noise(2, num_tokens, 64, 512)
        return partial(
            kernels.shared_key_attention,
            out,
            queries,
            recent=cache(kernels, 512),
            window=128,
            compressed=cache(kernels, 512, tokens_per_row=4),
            topk_indices=torch.arange(0, 1024, 2, dtype=torch.int32).repeat(num_tokens, 1),
            scale=0.04,
            sinks=noise(64),
        )

    def pooling(kernels: Kernels, ratio: int, cache_dim: int) -> Call:
        values = cache(kernels, cache_dim)
        out = noise(num_tokens, 512)
        return partial(kernels.compress_tokens, out, values, gates=values.rows, bias=noise(ratio, cache_dim))

    def hc_pre(kernels: Kernels) -> Call:
        weights = HyperConnectionWeights(
            base=torch.zeros(24), scales=torch.ones(3), norm_epsilon=1e-6, epsilon=1e-6, sinkhorn_iters=20
        )
        return partial(
            kernels.hc_pre,
            out=noise(num_tokens, 4096),
            mixing=torch.empty(num_tokens, 20),
            residual=noise(num_tokens, 4, 4096),
            logits=torch.randn(num_tokens, 24),
            weights=weights,
        )

    def hc_post(kernels: Kernels) -> Call:
        residual = noise(num_tokens, 4, 4096)
        return partial(kernels.hc_post, residual, update=noise(num_tokens, 4096), mixing=torch.rand(num_tokens, 20) / 5)

    def convolution(kernels: Kernels) -> Call:
        return partial(
            kernels.causal_conv,
            x=noise(num_tokens, 16, 256),
            filters=noise(4, 16, 256),
            conv_state=torch.zeros(num_tokens, 3, 16, 256),
            segments=torch.tensor([[request, 1, request, request] for request in range(num_tokens)]),
        )

    def attention_inputs(kernels: Kernels) -> Call:
        plan = kernels.attention_plan(num_heads=32, num_kv_heads=4, page_size=PAGE_SIZE, window=None)
        plan.update(paged_batch(num_tokens, 1, PAGE_SIZE))
        queries, keys, values = noise(num_tokens, 40, 128).tensor_split([32, 36], dim=1)
        norms = HeadNorms(noise(128), noise(128), epsilon=1e-6)
        key_cache, value_cache = noise(2, num_tokens, PAGE_SIZE, 4, 128)
        cos_sin = torch.rand(num_tokens, 2, 64)
        return partial(
            kernels.rope_and_cache, queries, keys, values, norms, cos_sin, False, key_cache, value_cache, plan
        )

    def latent_inputs(kernels: Kernels) -> Call:
        plan = kernels.latent_plan(_DEEPSEEK_V3_MLA, PAGE_SIZE)
        plan.update(paged_batch(num_tokens, 1, PAGE_SIZE))
        return partial(
            kernels.rope_and_cache_latents,
            queries=noise(num_tokens, 128, 192)[..., 128:],
            rows=noise(num_tokens, 1, 576),
            weight=noise(512),
            epsilon=1e-6,
            cos_sin=torch.rand(num_tokens, 2, 32),
            interleaved=True,
            cache=noise(num_tokens, PAGE_SIZE, 1, 576),
            plan=plan,
        )

    def plans(kernels: Kernels) -> Call:
        assert isinstance(kernels, TritonKernels)
        paged = LibraryPlan(kernels.launch, kernels.capacity, 32, 8, PAGE_SIZE, window=None)
        recurrent = kernels.state_plan(num_tokens, PAGE_SIZE, kernels.launch.device)
        batch = paged_batch(num_tokens, 1, 4096)

        def update() -> None:
            paged.update(batch)
            recurrent.update(batch)

        return update

    def output_gate(kernels: Kernels) -> Call:
        x, gate = noise(2, num_tokens, 16, 256)
        return partial(kernels.sigmoid_gate, x, gate)

    def rms_norm(kernels: Kernels) -> Call:
        return partial(kernels.rms_norm, noise(num_tokens, 7168), noise(num_tokens, 7168), noise(7168), 1e-6)

    def layer_norm(kernels: Kernels) -> Call:
        return partial(kernels.layer_norm, noise(4096, 1152), noise(4096, 1152), noise(1152), noise(1152), 1e-6)

    def vision_encoder(kernels: Kernels) -> Call:
        out, queries, keys, values = noise(4, 4096, 16, 72)
        return partial(kernels.full_attention, out, queries, keys, values, 0.1)

    def logits(kernels: Kernels) -> Call:
        return partial(kernels.linear, torch.empty(16, 129280), noise(16, 7168), [Matrix(noise(129280, 7168))])

    num_keys = num_tokens * 640
    yield _one_call("attention to shared keys", shared_keys, bytes=num_keys * 1024, flops=num_keys * 64 * 2048)
    yield _one_call("pooling blocks of 4", partial(pooling, ratio=4, cache_dim=1024), bytes=num_tokens * 8 * 2048)
    yield _one_call("pooling blocks of 128", partial(pooling, ratio=128, cache_dim=512), bytes=num_tokens * 128 * 2048)
    yield _one_call("hyper-connections, pre", hc_pre, bytes=num_tokens * 32768)
    yield _one_call("hyper-connections, post", hc_post, bytes=num_tokens * 40960)
    yield _one_call("convolution", convolution, bytes=num_tokens * 57344)
    yield _one_call("QK norm, RoPE and cache write", attention_inputs, bytes=num_tokens * 10240)
    yield _one_call("MLA's norm, RoPE and cache write", latent_inputs, bytes=num_tokens * 17536)
    yield _one_call("a hybrid's plans", plans, bytes=num_tokens * 512)
    yield _one_call("output gate", output_gate, bytes=num_tokens * 16384)
    yield _one_call("norm of 7168", rms_norm, bytes=num_tokens * 14336)
    yield _one_call("layer norm", layer_norm, bytes=4096 * 2304)
    yield _one_call("attention in a vision encoder", vision_encoder, flops=4 * 4096**2 * 1152)
    yield _one_call("logits, batch 16", logits, bytes=129280 * 14336, flops=32 * 129280 * 7168)


def gpu_cases() -> Iterator[Case]:
    """Every case that `benchmarks.gpu_kernels` times, and that the tests compile."""
    yield from (case for case in cases() if "without projections" not in case.name)
    yield from family_cases()
    yield from (_matmul(format_name, num_tokens) for format_name in _FORMATS for num_tokens in (1, 512))
    yield _matmul("INT4", num_tokens=1, rows=4096, columns=14336)
    for num_tokens in (8, 512):
        wide_experts = partial(_experts, num_tokens=num_tokens, top_k=8, hidden_size=7168, intermediate_size=2048)
        yield wide_experts("FP8", _DEEPSEEK_V3_ROUTING, num_experts=256)
        yield wide_experts("INT4", Routing("sqrtsoftplus"), num_experts=384)
        yield _experts(
            "MXFP4", Routing(), num_tokens, num_experts=32, top_k=4, hidden_size=2880, intermediate_size=2880
        )
    for num_requests, query_len in ((64, 1), (1, 1024)):
        yield _latent(num_requests, query_len, context_len=4096)
        yield _windowed(num_requests, query_len)
        yield attention(16, 2, 256, num_requests, query_len, 4096)
    yield from _others()
