"""AITER's arithmetic in torch, behind its own signatures, layouts and types."""

import contextlib
import enum
import functools
import os
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import distributed
from torch.nn.functional import silu

from tests.support.gpu.stand_ins.checks import calls, dense, weighted_sum

PROVIDED = {}
"""By the file that defines it in AITER, and its name."""
dtypes = SimpleNamespace(fp8=None)
QuantType = enum.Enum("QuantType", "No per_1x128")
ActivationType = enum.Enum("ActivationType", "Silu")
_HALVES = (torch.bfloat16, torch.float16)


def provided(file):
    def register(function):
        @functools.wraps(function)
        def counted(*args, **kwargs):
            calls[function.__name__] += 1
            return function(*args, **kwargs)

        PROVIDED[file, function.__name__] = counted
        return counted

    return register


def _normalized(x, weight, epsilon):
    assert x.ndim == 2
    return (x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(weight.dtype)


@provided("ops/rmsnorm")
def rmsnorm2d_fwd(input, weight, epsilon):
    dense(weight.dtype, input, weight)
    return _normalized(input.float(), weight, epsilon)


@provided("ops/rmsnorm")
def rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon):
    dense(weight.dtype, out, input, residual_in, residual_out, weight)
    total = input.float() + residual_in
    residual_out.copy_(total)
    out.copy_(_normalized(total, weight, epsilon))


@provided("ops/rope")
def rope_cached_positions_fwd_inplace(input, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first):
    dense(input.dtype, cos, sin)
    dense(torch.int64, positions)
    assert (cos.shape[1:], positions.shape, reuse_freqs_front_part) == (
        (1, 1, input.shape[3] // 2),
        input.shape[:2],
        True,
    )
    cos = cos[positions[0], 0].float()
    sin = sin[positions[0], 0].float()
    first, second = [input.chunk(2, -1), (input[..., ::2], input[..., 1::2])][rotate_style]
    for half, turned in zip((first, second), (first * cos - second * sin, second * cos + first * sin), strict=True):
        half.copy_(turned)


@provided("tuned_gemm")
def mm(self, inp, weights, bias=None, otype=None):
    dense(otype, inp, weights)
    return (inp.float() @ weights.float().T + (0 if bias is None else bias.float())).to(otype)


@provided("ops/quant")
def per_group_quant_hip(x, *, quant_dtype, transpose_scale):
    dense(_HALVES, x)
    assert (quant_dtype, transpose_scale) == (dtypes.fp8, False)
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / torch.finfo(quant_dtype).max
    return (groups / scales[..., None]).flatten(1).to(quant_dtype), scales


@provided("ops/quant")
def get_hip_quant(qType):
    return {QuantType.per_1x128: per_group_quant_hip}[qType]


def _scaled(values, scales, rows):
    dense(dtypes.fp8, values)
    dense(torch.float32, scales)
    assert scales.shape == (-(-len(values) // rows), values.shape[1] // 128)
    return values.float() * scales.repeat_interleave(rows, 0)[: len(values)].repeat_interleave(128, 1)


@provided("ops/gemm_op_a8w8")
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    assert dtype in _HALVES
    assert not hasattr(WQ, "is_shuffled")
    return (_scaled(XQ, x_scale, 1) @ _scaled(WQ, w_scale, 128).T).to(dtype)


def _attend(q, k, v, scale, causal=True):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1) & causal
    scores = (torch.einsum("qhd,khd->hqk", q.float(), k) * scale).masked_fill(hidden, -torch.inf)
    assert len(k) or not len(q)
    return weighted_sum(scores.softmax(-1), v, hidden)


def _attend_paged(out, q, k, v, starts, lengths, table, scale, longest):
    dense(torch.int32, starts, lengths, table)
    dense(_HALVES, out)
    assert (k.stride(), len(table), len(starts) - 1) == (v.stride(), len(lengths), len(lengths))
    assert lengths.max() <= longest <= table.shape[1] * k.shape[1]
    assert table.min() >= 0
    for (first, end), length, pages in zip(pairwise(starts.tolist()), lengths, table, strict=True):
        out[first:end] = _attend(q[first:end], *(cache[pages].flatten(0, 1)[:length] for cache in (k, v)), scale)


@provided("ops/attention")
def paged_attention_v1(
    out,
    workspace_buffer,
    query,
    key_cache,
    value_cache,
    scale,
    block_tables,
    cu_query_lens,
    context_lens,
    max_context_len,
    alibi_slopes,
    kv_cache_dtype,
    kv_cache_layout,
    logits_soft_cap,
    k_scale,
    v_scale,
):
    assert (alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap, k_scale, v_scale) == (
        None,
        "auto",
        "NHD",
        0,
        1,
        1,
    )
    requests, heads, width = query.shape
    assert workspace_buffer.nbytes >= requests * heads * -(-max_context_len // 256) * (2 * width + 8)
    assert cu_query_lens.diff().eq(1).all()
    _attend_paged(out, query, key_cache, value_cache, cu_query_lens, context_lens, block_tables, scale, max_context_len)


@provided("ops/mha")
def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale,
    causal=False,
    block_table=None,
    out=None,
):
    dense(torch.int32, cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    if block_table is None:
        assert (cu_seqlens_q.tolist(), cu_seqlens_k.tolist()) == ([0, len(q)], [0, len(k)])
        return _attend(q, k, v, softmax_scale, causal).to(q.dtype)
    assert (k.shape[1] % 128, causal) == (0, True)
    _attend_paged(out, q, k, v, cu_seqlens_q, cu_seqlens_k.diff(), block_table, softmax_scale, max_seqlen_k)
    return out


@provided("ops/triton/attention/unified_attention")
def unified_attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    max_seqlen_q,
    seqused_k,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    block_table,
    softcap,
    q_descale,
    k_descale,
    v_descale,
):
    assert (causal, window_size, softcap, q_descale, k_descale, v_descale) == (True, (-1, -1), 0, None, None, None)
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    _attend_paged(out, q, k, v, cu_seqlens_q, seqused_k, block_table, softmax_scale, max_seqlen_k)


@provided("ops/attention")
def get_mla_metadata_info_v1(
    batch_size, max_seqlen_qo, num_head_qo, q_dtype, kv_dtype, is_sparse, fast_mode=True, *, max_split_per_batch
):
    calls["splits"] = max_split_per_batch
    assert num_head_qo in range(16, 129, 16)
    shapes = [batch_size + 1, (batch_size, 8), batch_size + 2, (batch_size, 2), batch_size]
    return [(2, torch.uint64), *((shape, torch.int32) for shape in shapes)]


@provided("ops/attention")
def get_mla_metadata_v1(
    seqlens_qo_indptr,
    seqlens_kv_indptr,
    kv_last_page_lens,
    num_heads_per_head_k,
    num_heads_k,
    is_causal,
    work_metadata_ptrs,
    work_info_set,
    work_indptr,
    reduce_indptr,
    reduce_final_map,
    reduce_partial_map,
    page_size=1,
    kv_granularity=16,
    max_seqlen_qo=-1,
    uni_seqlen_qo=-1,
    fast_mode=True,
    *,
    max_split_per_batch,
    dtype_q,
    dtype_kv,
):
    dense(torch.int32, seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens)
    assert (work_info_set.shape[1], reduce_final_map.shape[1], num_heads_k, page_size) == (8, 2, 1, 1)
    assert max_split_per_batch == calls.get("splits", max_split_per_batch), "the buffers were sized for another"
    work_metadata_ptrs.view(torch.int64).copy_(torch.tensor([work_indptr.data_ptr(), work_info_set.data_ptr()]))
    work_indptr[: len(seqlens_kv_indptr)] = seqlens_kv_indptr


@provided("mla")
def mla_decode_fwd(
    q,
    kv_buffer,
    o,
    qo_indptr,
    kv_indptr,
    kv_indices,
    kv_last_page_lens,
    max_seqlen_q,
    page_size=1,
    nhead_kv=1,
    sm_scale=None,
    *,
    work_meta_data,
    work_indptr,
    work_info_set,
    reduce_indptr,
    reduce_final_map,
    reduce_partial_map,
):
    dense(torch.bfloat16, q, kv_buffer, o)
    dense(torch.int32, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)
    assert (kv_buffer.shape[1:], q.shape[2], o.shape[2], max_seqlen_q) == ((page_size, 1, 576), 576, 512, 1)
    assert os.environ["AITER_MLA_DECODE_PERSISTENT_MAX_BATCH"] == "0", "a large batch would go to another kernel"
    assert work_meta_data.view(torch.int64).tolist() == [work_indptr.data_ptr(), work_info_set.data_ptr()]
    assert work_indptr[: len(kv_indptr)].equal(kv_indptr), "the metadata is from another step"
    for token, (first, end) in enumerate(pairwise(kv_indptr.tolist())):
        rows = kv_buffer[kv_indices[first:end], 0]
        o[token] = _attend(q[token, None], rows, rows[..., :512], sm_scale or 576**-0.5)[0]


def _choose(weights, ids, scores, ranks, groups, topk_groups, best, renormalize, scale):
    dense(torch.float32, weights)
    dense(torch.int32, ids)
    assert groups in (1, 2, 4, 8)
    ranks = ranks.unflatten(1, (groups, -1))
    losers = ranks.topk(best).values.sum(-1).topk(groups - topk_groups, largest=False).indices
    ids.copy_(
        ranks.scatter(1, losers[..., None].expand(-1, -1, ranks.shape[2]), -torch.inf)
        .flatten(1)
        .topk(ids.shape[1])
        .indices
    )
    chosen = scores.gather(1, ids.long())
    weights.copy_(chosen / (chosen.sum(1, keepdim=True) if renormalize else 1) * scale)


@provided("ops/moe_op")
def topk_softmax(topk_weights, topk_indices, token_expert_indices, gating_output, need_renorm):
    dense(torch.int32, token_expert_indices)
    _choose(topk_weights, topk_indices, *[gating_output.softmax(1)] * 2, 1, 1, 1, need_renorm, 1)


@provided("ops/topk")
def grouped_topk(
    gating_output,
    topk_weights,
    topk_ids,
    num_expert_group,
    topk_group,
    need_renorm,
    is_softmax=True,
    routed_scaling_factor=1.0,
):
    scores = gating_output.softmax(1) if is_softmax else gating_output.sigmoid()
    _choose(topk_weights, topk_ids, scores, scores, num_expert_group, topk_group, 1, need_renorm, routed_scaling_factor)


@provided("ops/topk")
def biased_grouped_topk(
    gating_output,
    correction_bias,
    topk_weights,
    topk_ids,
    num_expert_group,
    topk_group,
    need_renorm,
    routed_scaling_factor=1.0,
):
    dense(gating_output.dtype, gating_output, correction_bias)
    scores = gating_output.sigmoid()
    grouping = (num_expert_group, topk_group, 2)
    _choose(topk_weights, topk_ids, scores, scores + correction_bias, *grouping, need_renorm, routed_scaling_factor)


def _flipped(x):
    return x.view(torch.uint8).flip(-2).view(x.dtype)


@provided("ops/shuffle")
def shuffle_weight(x, layout=(16, 16)):
    """Not AITER's order, but as unreadable to anything that does not expect it."""
    assert (layout, x.shape[-2] % 16, x.shape[-1] % 32) == ((16, 16), 0, 0)
    shuffled = _flipped(x)
    shuffled.is_shuffled = True
    return shuffled


@provided("fused_moe")
def fused_moe(
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    expert_mask=None,
    activation=ActivationType.Silu,
    quant_type=QuantType.No,
    *,
    w1_scale,
    w2_scale,
):
    dense(_HALVES, hidden_states)
    dense(torch.float32, topk_weight)
    if expert_mask is None:
        assert topk_ids.max() < len(w1)
        expert_mask = torch.ones(len(w1), dtype=torch.int32)
    else:
        calls["masked"] += 1
        assert not expert_mask[topk_ids[:, -1]].any(), "the last choice must be a masked one"
    dense(torch.int32, topk_ids, expert_mask)
    assert (w1.is_shuffled, w2.is_shuffled, w1.shape[1], int(expert_mask.sum())) == (
        True,
        True,
        2 * w2.shape[2],
        len(w1),
    )
    assert set(expert_mask.tolist()) <= {0, 1}

    def matmul(x, stack, scales, expert):
        if quant_type is QuantType.No:
            dense(hidden_states.dtype, stack)
            return x.float() @ _flipped(stack[expert]).float().T
        rounded = per_group_quant_hip(x.to(hidden_states.dtype), quant_dtype=dtypes.fp8, transpose_scale=False)
        return _scaled(*rounded, 1) @ _scaled(_flipped(stack[expert]), scales[expert], 128).T

    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for local, expert in enumerate(expert_mask.nonzero()[:, 0]):
        tokens, choices = torch.where(topk_ids == expert)
        if len(tokens):
            gate, up = matmul(hidden_states[tokens], w1, w1_scale, local).chunk(2, 1)
            total.index_add_(
                0, tokens, matmul(silu(gate) * up, w2, w2_scale, local) * topk_weight[tokens, choices, None]
            )
    return total.to(hidden_states.dtype)


class CustomAllreduce:
    @provided("dist/device_communicators/custom_all_reduce")
    def __init__(self, group, device, max_size=1 << 30):
        assert distributed.get_backend(group) != "nccl"
        store = distributed.distributed_c10d._get_default_store()
        while isinstance(store, distributed.PrefixStore):
            store = store.underlying_store
        assert isinstance(store, distributed.TCPStore)
        calls["pool bytes"] = 3 * max_size
        self.group = group
        self.disabled = False
        self.capturing = False

    @provided("dist/device_communicators/custom_all_reduce")
    def custom_all_reduce(self, input):
        if input.nbytes % 16 or input.nbytes > 2048 or not input.is_contiguous():
            calls["declined"] += 1
            return None
        distributed.all_reduce(total := input.clone(), group=self.group)
        return total

    @provided("dist/device_communicators/custom_all_reduce")
    def should_custom_ar(self, inp):
        return inp.nbytes % 16 == 0 and inp.nbytes <= 2048 and inp.is_contiguous()

    @provided("dist/device_communicators/custom_all_reduce")
    def fused_ar_rms(self, inp, res_inp, *, res_out, out, w, eps, registered, use_1stage):
        dense(w.dtype, inp, res_inp, res_out, out)
        distributed.all_reduce(total := inp.float(), group=self.group)
        total += res_inp
        res_out.copy_(total)
        out.copy_(_normalized(total, w, eps))

    @provided("dist/device_communicators/custom_all_reduce")
    @contextlib.contextmanager
    def capture(self):
        assert not self.capturing
        self.capturing = True
        yield
        self.capturing = False


def install(module, target):
    dtypes.fp8 = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    vars(module("aiter")).update(dtypes=dtypes, QuantType=QuantType, ActivationType=ActivationType)
    for (file, name), function in PROVIDED.items():
        exported = file.startswith("ops/") and "shuffle" not in file and "triton" not in file
        setattr(module("aiter" if exported else f"aiter.{file.replace('/', '.')}"), name, function)
    module("aiter.tuned_gemm").tgemm = SimpleNamespace(mm=functools.partial(mm, None))
    module("aiter.dist.device_communicators.custom_all_reduce").CustomAllreduce = CustomAllreduce
