"""MiniMax's sparse attention, one KV head of one token at a time."""

from itertools import product

import torch
from torch import Tensor

from atom_core.kernels.arguments import KeyBlocks
from atom_core.kernels.interface import UNRANKED
from atom_core.kernels.reference.attention import ReferencePlan, attend, nan_unless_finite


def block_topk(topk_blocks: Tensor, queries: Tensor, keys: Tensor, plan: ReferencePlan, blocks: KeyBlocks) -> None:
    """`Kernels.block_topk`."""
    _, num_kv_heads, top_k = topk_blocks.shape
    topk_blocks.fill_(-1)
    for token, head in product(range(len(plan.tokens)), range(num_kv_heads)):
        rows = plan.read(keys, token, plan.visible_rows(keys, token), head)
        products = nan_unless_finite(rows @ queries[token, head].float())
        scores = torch.stack([block.max() for block in torch.split(products, blocks.size)])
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
    plan: ReferencePlan,
    scale: float,
    topk_blocks: Tensor,
    block_size: int,
) -> None:
    """`Kernels.block_attention`."""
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
