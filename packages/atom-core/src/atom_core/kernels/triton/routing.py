from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.moe import Routing
from atom_core.kernels.triton.common import at, blocks, is_finite, load, padded, softplus, view
from atom_core.kernels.triton.launching import Launcher

_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _within_best_groups(
    ranks: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr, BEST: tl.constexpr
) -> Any:
    merits = tl.full(ranks.shape, _NEVER, tl.float32)
    for group in range(GROUPS):
        left = tl.where(expert // SIZE == group, ranks, _NEVER)
        merit = 0.0
        for _ in tl.static_range(BEST):
            best, index = tl.max(left, 1, return_indices=True, keep_dims=True)
            left = tl.where(expert == index, _NEVER, left)
            merit = merit + best
        merits = tl.where(expert // SIZE == group, merit, merits)
    kept = tl.full(ranks.shape, _NEVER, tl.float32)
    for _ in range(TOP):
        won = expert // SIZE == tl.argmax(merits, 1, keep_dims=True) // SIZE
        kept = tl.where(won, ranks, kept)
        merits = tl.where(won, _NEVER, merits)
    return kept


@triton.jit(do_not_specialize=["tokens"])
def _route(
    ids: tl.tuple,
    weights: tl.tuple,
    logits: tl.tuple,
    bias: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PRESET: tl.constexpr,
    GROUPING: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    TOKENS: tl.constexpr,
    ALL: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert = tl.arange(0, ALL)[None, :]
    choice = tl.arange(0, CHOICES)[None, :]
    scores = load(at(logits, token) + expert, (token < tokens) & (expert < EXPERTS))
    offsets = tl.zeros((1, ALL), tl.float32) if bias is None else load(bias + expert, expert < EXPERTS)
    routable = tl.min((is_finite(scores) & is_finite(offsets)).to(tl.int32), 1, keep_dims=True) > 0
    # Any other token still needs valid and distinct ids, which a NaN among its ranks would not give.
    scores = tl.where(expert < EXPERTS, tl.where(routable, scores, 0.0), _NEVER)
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        scores = tl.sqrt(softplus(scores))
    ranks = tl.where(expert < EXPERTS, scores + tl.where(routable, offsets, 0.0), _NEVER)
    if GROUPING[1] > 1:
        ranks = _within_best_groups(ranks, expert, GROUPING[0], GROUPING[1], GROUPING[2], GROUPING[3])

    picks = tl.zeros((TOKENS, CHOICES), tl.int32)
    shares = tl.zeros((TOKENS, CHOICES), tl.float32)
    for turn in range(CHOSEN):
        if PRESET:
            pick = tl.load(at(ids, token) + turn, token < tokens, other=0)
        else:
            pick = tl.argmax(ranks, 1, keep_dims=True)
        ranks = tl.where(expert == pick, _NEVER, ranks)
        picks = tl.where(choice == turn, pick, picks)
        shares = tl.where(choice == turn, tl.sum(tl.where(expert == pick, scores, 0.0), 1, keep_dims=True), shares)
    if RENORMALIZE:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    shares = tl.where(routable, shares, float("nan"))
    tl.store(at(ids, token) + choice, picks, (token < tokens) & (choice < CHOSEN))
    tl.store(at(weights, token) + choice, shares * scale, (token < tokens) & (choice < CHOSEN))


def route(
    launch: Launcher, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
) -> None:
    tokens, experts = logits.shape
    chosen = ids.shape[1]
    each = max(1, 256 // padded(experts))
    size = experts // routing.num_groups
    grouping = size, routing.num_groups, routing.topk_groups, min(routing.best_per_group, size)
    options = routing.scoring, routing.renormalize, routing.preset, grouping
    sizes = experts, chosen, each, padded(experts), padded(chosen)
    views = map(view, (ids, weights, logits))
    launch(_route, (blocks(tokens, each),), *views, bias, float(routing.scale), tokens, *options, *sizes, warps=1)
