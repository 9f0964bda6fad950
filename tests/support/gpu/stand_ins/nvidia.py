"""FlashInfer's and FlashAttention's arithmetic in torch. Each takes just the keywords that ATOM gives the real one."""

import functools
from itertools import pairwise

import torch
from torch.nn.functional import normalize, silu

from atom_core.runtime.cache import FP8
from tests.support.gpu.stand_ins.checks import calls, dense, weighted_sum

PROVIDED = {}
"""By its module, and the file of the installed package that defines it."""


def provided(module, file):
    def register(function):
        @functools.wraps(function)
        def counted(**arguments):
            calls[function.__name__] += 1
            return function(**arguments)

        PROVIDED[module, file, function.__name__] = counted
        return counted

    return register


def _attend(out, queries, query_starts, keys, values, scale, window=0, soft_cap=0, sinks=None):
    """`keys` and `values` have an entry for each sequence. What lies past the last is left as NaN."""
    out.fill_(torch.nan)
    for (start, stop), key, value in zip(pairwise(query_starts.tolist()), keys, values, strict=True):
        key, value = (part.float().repeat_interleave(out.shape[1] // part.shape[1], 1) for part in (key, value))
        scores = torch.einsum("qhd,khd->hqk", queries[start:stop].float(), key) * scale
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        distance = torch.arange(len(key) - (stop - start), len(key))[:, None] - torch.arange(len(key))
        hidden = (distance < 0) | (distance >= (window or len(key)))
        scores = scores.masked_fill(hidden, -torch.inf)
        sink = torch.full((out.shape[1],), -1e30) if sinks is None else sinks.float()
        probs = torch.cat([scores, sink[:, None, None].expand(-1, stop - start, 1)], -1).softmax(-1)
        out[start:stop] = weighted_sum(probs[..., :-1], value, hidden)


def _rows(cache, page_table, lengths):
    dense(torch.int32, page_table, lengths)
    return [cache[pages].flatten(0, 1)[:length] for pages, length in zip(page_table, lengths.tolist(), strict=True)]


@provided("vllm.vllm_flash_attn", "vllm/vllm_flash_attn/flash_attn_interface.py")
def flash_attn_varlen_func(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    fa_version,
    cu_seqlens_k=None,
    seqused_k=None,
    block_table=None,
    q_v=None,
    window_size=None,
    softcap=0.0,
    s_aux=None,
):
    dense(torch.int32, cu_seqlens_q)
    assert (fa_version, causal) == (3, True)
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    if q_v is not None:
        calls["q_v"] += 1
        q = torch.cat([q, q_v], -1)
        k = torch.cat([k, v], -1)
    if block_table is None:
        calls["unpaged"] += 1
        dense(torch.int32, cu_seqlens_k)
        keys, values = ([rows[start:stop] for start, stop in pairwise(cu_seqlens_k.tolist())] for rows in (k, v))
    else:
        keys, values = (_rows(cache, block_table, seqused_k) for cache in (k, v))
    assert max(map(len, keys)) <= max_seqlen_k
    _attend(out, q, cu_seqlens_q, keys, values, softmax_scale, window_size[0] + 1 if window_size else 0, softcap, s_aux)
    if block_table is None:
        spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        for (first, last), (start, stop) in spans:
            # The real one loads values in tiles of 128, and weighs the rows past a sequence's end by 0.
            out[first:last] += (0 * v[stop : stop + (start - stop) % 128]).sum(0)


@provided("flashinfer.decode", "flashinfer/decode.py")
def trtllm_batch_decode_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale, bmm2_scale, out, kv_layout
):
    dense(out.dtype, query, out)
    assert (kv_layout, bmm2_scale, workspace_buffer.dtype) == ("NHD", 1, torch.uint8)
    assert 0 < seq_lens.min() <= seq_lens.max() <= max_seq_len
    keys, values = (_rows(cache, block_tables, seq_lens) for cache in kv_cache)
    _attend(out, query, torch.arange(len(query) + 1), keys, values, bmm1_scale)


@provided("flashinfer.prefill", "flashinfer/prefill.py")
def trtllm_batch_context_with_kv_cache(
    query,
    kv_cache,
    workspace_buffer,
    block_tables,
    seq_lens,
    max_q_len,
    max_kv_len,
    bmm1_scale,
    bmm2_scale,
    batch_size,
    cum_seq_lens_q,
    cum_seq_lens_kv,
    out,
    kv_layout,
):
    dense(out.dtype, query, out)
    dense(torch.int32, cum_seq_lens_q, cum_seq_lens_kv)
    assert (kv_layout, bmm2_scale, batch_size) == ("NHD", 1, len(seq_lens))
    assert cum_seq_lens_kv.diff().equal(seq_lens)
    assert cum_seq_lens_q.diff().max() <= max_q_len
    assert seq_lens.max() <= max_kv_len
    _attend(out, query, cum_seq_lens_q, *(_rows(cache, block_tables, seq_lens) for cache in kv_cache), bmm1_scale)


@provided("flashinfer.mla", "flashinfer/mla/_core.py")
def trtllm_batch_decode_with_kv_cache_mla(
    query,
    kv_cache,
    workspace_buffer,
    qk_nope_head_dim,
    kv_lora_rank,
    qk_rope_head_dim,
    block_tables,
    seq_lens,
    max_seq_len,
    out,
    bmm1_scale,
):
    dense(torch.bfloat16, query, kv_cache, out)
    assert query.shape[-1] == kv_lora_rank + qk_rope_head_dim
    assert block_tables.shape[1] * kv_cache.shape[2] % 128 == 0
    keys = _rows(kv_cache.transpose(1, 2), block_tables, seq_lens)
    values = [key[..., :kv_lora_rank] for key in keys]
    _attend(out[:, 0], query[:, 0], torch.arange(len(query) + 1), keys, values, bmm1_scale)


@provided("flashinfer.gdn_prefill", "flashinfer/gdn_prefill.py")
def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state,
    output_final_state,
    cu_seqlens,
    use_qk_l2norm_in_kernel,
    output,
    output_state,
    use_cp,
    state_indices,
    output_state_indices,
):
    """A head's state is [v, k]."""
    dense(output.dtype, q, k, v, output)
    dense(torch.float32, g, beta, initial_state[0])
    dense(torch.int32, state_indices, output_state_indices)
    assert use_qk_l2norm_in_kernel
    assert output_final_state
    q, k = (normalize(x.float(), dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    for (start, stop), read, write in zip(
        pairwise(cu_seqlens.tolist()), state_indices, output_state_indices, strict=True
    ):
        state = initial_state[read] if read >= 0 else torch.zeros_like(initial_state[0])
        for token in range(start, stop):
            state = state * g[token, :, None, None]
            delta = beta[token, :, None] * (v[token] - torch.einsum("hvk,hk->hv", state, k[token]))
            state = state + delta[..., None] * k[token, :, None]
            output[token] = torch.einsum("hvk,hk->hv", state, q[token]) * q.shape[-1] ** -0.5
        if start < stop and write >= 0:
            output_state[write] = state


def _dequantized(weight, scales):
    dense(FP8, weight)
    dense(torch.float32, scales)
    return weight.float() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2)


@provided("flashinfer.gemm", "flashinfer/gemm/gemm_base.py")
def fp8_blockscale_gemm_sm90(input, weight, weight_scale, out):
    dense(torch.bfloat16, input)
    result = (input.float() @ _dequantized(weight, weight_scale).T).bfloat16()
    return result if out is None else out.copy_(result)


@provided("flashinfer.fused_moe", "flashinfer/fused_moe/core.py")
def cutlass_fused_moe(
    input,
    token_selected_experts,
    token_final_scales,
    fc1_expert_weights,
    fc2_expert_weights,
    output_dtype,
    quant_scales,
    output,
    use_deepseek_fp8_block_scale,
):
    dense(output_dtype, input, output)
    dense(torch.int32, token_selected_experts)
    dense(torch.float32, token_final_scales)
    assert use_deepseek_fp8_block_scale
    first, second = map(_dequantized, (fc1_expert_weights, fc2_expert_weights), quant_scales)
    up, gate = torch.einsum("td,tcfd->tcf", input.float(), first[token_selected_experts]).chunk(2, -1)
    results = torch.einsum("tcf,tcdf->tcd", silu(gate) * up, second[token_selected_experts])
    # On Hopper the real one gives NaN for an expert with a tiny scale.
    is_dead = torch.cat([scales.flatten(1) for scales in quant_scales], 1).abs().amin(1) < 1e-20
    results[is_dead[token_selected_experts]] = torch.nan
    output.copy_((results * token_final_scales[..., None]).sum(1))


def install(module):
    for (name, _, function_name), function in PROVIDED.items():
        if name.startswith("flashinfer"):
            setattr(module(name), function_name, function)
