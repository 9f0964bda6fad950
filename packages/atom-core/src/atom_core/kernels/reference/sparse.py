"""DeepSeek-V3.2's indexer, and DeepSeek-V4's attention and compressor, one token at a time."""

import torch
from torch import Tensor

from atom_core.kernels.arguments import Cached
from atom_core.kernels.interface import UNRANKED
from atom_core.kernels.reference.attention import ReferencePlan, attend, nan_unless_finite


def _plan_of(cached: Cached) -> ReferencePlan:
    assert isinstance(cached.plan, ReferencePlan)
    return cached.plan


def indexer_topk(topk_indices: Tensor, queries: Tensor, head_weights: Tensor, keys: Cached) -> None:
    """`Kernels.indexer_topk`."""
    plan = _plan_of(keys)
    index_topk = topk_indices.shape[1]
    topk_indices.fill_(-1)
    for token in range(len(plan.tokens)):
        rows = plan.read(keys.rows, token, plan.visible_rows(keys.rows, token))
        head_scores = nan_unless_finite(queries[token].float() @ rows.T).relu()
        scores = head_weights[token].float() @ head_scores
        if len(rows) > index_topk and not scores.isfinite().all():
            topk_indices[token] = UNRANKED
            continue
        best = scores.argsort(descending=True, stable=True)[:index_topk]
        topk_indices[token, : len(best)] = best.sort().values


def fill_unranked_with_nan(out: Tensor, topk_indices: Tensor | None) -> None:
    """A token whose rows the indexer could not rank gets NaN from attention."""
    if topk_indices is not None:
        out[(topk_indices == UNRANKED).any(1)] = torch.nan


def shared_key_attention(
    out: Tensor,
    queries: Tensor,
    recent: Cached,
    window: int,
    compressed: Cached | None,
    topk_indices: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> None:
    """`Kernels.shared_key_attention`."""
    recent_plan = _plan_of(recent)
    out.zero_()
    for token in range(len(recent_plan.tokens)):
        window_rows = recent_plan.visible_rows(recent.rows, token)[-window:]
        keys = recent_plan.read(recent.rows, token, window_rows)
        if compressed:
            plan = _plan_of(compressed)
            rows = plan.visible_rows(compressed.rows, token) if topk_indices is None else topk_indices[token]
            keys = torch.cat([keys, plan.read(compressed.rows, token, rows)])
        visible = keys.new_ones(1, len(keys), dtype=torch.bool)
        out[token] = attend(queries[token, None], keys[:, None], keys[:, None], visible, scale, sinks)[0]
    fill_unranked_with_nan(out, topk_indices)


def compress_tokens(out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
    """`Kernels.compress_tokens`."""
    plan = _plan_of(values)
    ratio, cache_dim = bias.shape
    head_dim = out.shape[1]
    num_pooled = ratio * cache_dim // head_dim

    def pooled_channels(rows: Tensor) -> Tensor:
        """The first channels of any earlier block, and the last of this one."""
        return torch.cat([rows[:-ratio, :head_dim], rows[-ratio:, -head_dim:]])

    out.zero_()
    for token in range(len(plan.tokens)):
        if (plan.tokens[token].position + 1) % ratio == 0:
            rows = plan.visible_rows(gates, token)[-num_pooled:]
            scores = pooled_channels(plan.read(gates, token, rows) + bias[rows % ratio])
            probs = nan_unless_finite(scores).softmax(0)
            out[token] = (pooled_channels(plan.read(values.rows, token, rows)) * probs).sum(0)
