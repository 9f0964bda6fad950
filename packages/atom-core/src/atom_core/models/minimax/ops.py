"""The custom ops of MiniMax-M3's sparse attention, defined in torch for one KV head of one token at a time."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.interface import UNRANKED
from atom_core.kernels.reference.attention import ReferencePlan, attend, nan_unless_finite
from atom_core.runtime.step import CachePlan


class KeyBlocks(NamedTuple):
    """How a request's keys are grouped for block-sparse attention."""

    size: int
    num_local: int
    """A token always chooses this many of the latest blocks, its own included."""


def block_topk(topk_blocks: Tensor, queries: Tensor, keys: Tensor, plan: CachePlan, blocks: KeyBlocks) -> None:
    """int32 topk_blocks [num_tokens, num_kv_heads, top_k] get the best blocks by rising number, then -1.

    A block's score is the greatest dot product of queries [num_tokens, num_kv_heads, dim] with a key of it that the
    token sees. A head that must choose by scores that are not all finite gets UNRANKED throughout.
    """
    assert isinstance(plan, ReferencePlan)
    _, num_kv_heads, top_k = topk_blocks.shape
    topk_blocks.fill_(-1)
    for token, head in product(range(len(plan.tokens)), range(num_kv_heads)):
        rows = plan.read(keys, token, plan.visible_rows(keys, token), head)
        key_scores = nan_unless_finite(rows @ queries[token, head].float())
        scores = torch.stack([block.max() for block in torch.split(key_scores, blocks.size)])
        scores[max(0, len(scores) - blocks.num_local) :] = torch.inf
        if len(scores) > top_k and scores.isnan().any():
            topk_blocks[token, head] = UNRANKED
            continue
        best = scores.argsort(descending=True, stable=True)[:top_k]
        topk_blocks[token, head, : len(best)] = best.sort().values


def block_attention(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: CachePlan,
    scale: float,
    topk_blocks: Tensor,
    block_size: int,
) -> None:
    """`Kernels.attention` over the blocks that `block_topk` chose. A head that has none gets NaN."""
    assert isinstance(plan, ReferencePlan)
    num_kv_heads = keys.shape[2]
    grouped_queries = queries.unflatten(1, (num_kv_heads, -1))
    grouped_out = out.zero_().unflatten(1, (num_kv_heads, -1))
    for token, head in product(range(len(plan.tokens)), range(num_kv_heads)):
        rows = plan.visible_rows(keys, token)
        rows = rows[torch.isin(rows // block_size, topk_blocks[token, head])]
        if not len(rows):
            grouped_out[token, head] = torch.nan
            continue
        own_keys = plan.read(keys, token, rows, head)[:, None]
        own_values = plan.read(values, token, rows, head)[:, None]
        visible = rows.new_ones(1, len(rows), dtype=torch.bool)
        grouped_out[token, head] = attend(grouped_queries[token, None, head], own_keys, own_values, visible, scale)[0]
