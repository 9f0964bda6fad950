"""The MoE router: scores, DeepSeek-V3's limit on groups of experts, and top-k by repeated argmax."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.moe import Routing
from atom_core.kernels.triton.common import NEG_INF, cdiv, is_finite, load_float, next_power_of_2, softplus
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.views import RowView, row_ptr, view

_TILE_ELEMENTS = 256


class Grouping(NamedTuple):
    """How the experts are grouped, as in Routing. It is compiled into the kernel."""

    group_size: int
    num_groups: int
    topk_groups: int
    best_per_group: int


@triton.jit
def _keep_best_groups(choice_scores: tl.tensor, expert: tl.tensor, GROUPING: tl.constexpr) -> tl.tensor:
    """choice_scores [tokens, experts], with minus infinity outside each token's best groups."""
    BEST_PER_GROUP: tl.constexpr = GROUPING.best_per_group  # Triton 3.7's static_range takes no field of a tuple
    group_of_expert = expert // GROUPING.group_size
    group_scores = tl.full(choice_scores.shape, NEG_INF, tl.float32)  # each expert holds that of its group
    for group in range(GROUPING.num_groups):
        remaining = tl.where(group_of_expert == group, choice_scores, NEG_INF)
        group_score = 0.0
        for _ in tl.static_range(BEST_PER_GROUP):
            best_score, best_expert = tl.max(remaining, axis=1, return_indices=True, keep_dims=True)
            remaining = tl.where(expert == best_expert, NEG_INF, remaining)
            group_score = group_score + best_score
        group_scores = tl.where(group_of_expert == group, group_score, group_scores)

    kept = tl.full(choice_scores.shape, NEG_INF, tl.float32)
    for _ in range(GROUPING.topk_groups):
        best_group = tl.argmax(group_scores, axis=1, keep_dims=True) // GROUPING.group_size
        in_best_group = group_of_expert == best_group
        kept = tl.where(in_best_group, choice_scores, kept)
        group_scores = tl.where(in_best_group, NEG_INF, group_scores)
    return kept


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    topk_ids: RowView,
    topk_weights: RowView,
    logits: RowView,
    bias: tl.tensor | None,
    scale: tl.tensor,
    num_tokens: tl.tensor,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PRESET: tl.constexpr,
    GROUPING: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """Grid: (blocks of tokens,). A tile holds all the experts. They are chosen by score plus bias."""
    token = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    expert = tl.arange(0, BLOCK_EXPERTS)[None, :]
    choice = tl.arange(0, BLOCK_TOP_K)[None, :]
    logit = load_float(row_ptr(logits, token) + expert, (token < num_tokens) & (expert < NUM_EXPERTS))
    expert_mask = expert < NUM_EXPERTS
    expert_bias = tl.zeros((1, BLOCK_EXPERTS), tl.float32) if bias is None else load_float(bias + expert, expert_mask)
    routable = tl.min((is_finite(logit) & is_finite(expert_bias)).to(tl.int32), axis=1, keep_dims=True) > 0
    # Any other token still needs valid and distinct ids, which a NaN among its scores would not give.
    logit = tl.where(expert_mask, tl.where(routable, logit, 0.0), NEG_INF)

    if SCORING == "softmax":
        scores = tl.exp(logit - tl.max(logit, axis=1, keep_dims=True))
        scores /= tl.sum(scores, axis=1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logit)
    else:
        tl.static_assert(SCORING == "sqrtsoftplus", "Triton does not know this scoring.")
        scores = tl.sqrt(softplus(logit))
    choice_scores = tl.where(expert_mask, scores + tl.where(routable, expert_bias, 0.0), NEG_INF)
    if GROUPING.num_groups > 1:
        choice_scores = _keep_best_groups(choice_scores, expert, GROUPING)

    ids = tl.zeros((BLOCK_TOKENS, BLOCK_TOP_K), tl.int32)
    weights = tl.zeros((BLOCK_TOKENS, BLOCK_TOP_K), tl.float32)
    for k in range(TOP_K):
        if PRESET:
            chosen = tl.load(row_ptr(topk_ids, token) + k, token < num_tokens, other=0)
        else:
            chosen = tl.argmax(choice_scores, axis=1, keep_dims=True)
        choice_scores = tl.where(expert == chosen, NEG_INF, choice_scores)
        ids = tl.where(choice == k, chosen, ids)
        chosen_score = tl.sum(tl.where(expert == chosen, scores, 0.0), axis=1, keep_dims=True)
        weights = tl.where(choice == k, chosen_score, weights)
    if RENORMALIZE:
        weights /= tl.sum(weights, axis=1, keep_dims=True) + 1e-20
    weights = tl.where(routable, weights, float("nan"))

    mask = (token < num_tokens) & (choice < TOP_K)
    tl.store(row_ptr(topk_ids, token) + choice, ids, mask)
    tl.store(row_ptr(topk_weights, token) + choice, weights * scale, mask)


def route(
    launch: Launcher, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
) -> None:
    """`Kernels.route`."""
    num_tokens, num_experts = logits.shape
    top_k = topk_ids.shape[1]
    group_size = num_experts // routing.num_groups
    block_experts = next_power_of_2(num_experts)
    block_tokens = max(1, _TILE_ELEMENTS // block_experts)
    launch(
        _route,
        grid=(cdiv(num_tokens, block_tokens),),
        num_warps=1,
        topk_ids=view(RowView, topk_ids),
        topk_weights=view(RowView, topk_weights),
        logits=view(RowView, logits),
        bias=bias,
        scale=float(routing.scale),
        num_tokens=num_tokens,
        SCORING=routing.scoring,
        RENORMALIZE=routing.renormalize,
        PRESET=routing.preset,
        GROUPING=Grouping(
            group_size=group_size,
            num_groups=routing.num_groups,
            topk_groups=routing.topk_groups,
            best_per_group=min(routing.best_per_group, group_size),
        ),
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        BLOCK_TOKENS=block_tokens,
        BLOCK_EXPERTS=block_experts,
        BLOCK_TOP_K=next_power_of_2(top_k),
    )
