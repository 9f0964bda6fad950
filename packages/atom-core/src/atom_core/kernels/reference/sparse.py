import torch
from torch import Tensor

from atom_core.kernels.interface import UNRANKED, Cached
from atom_core.kernels.reference.attention import ReferencePlan, attend, nan_unless_finite


def _plan(cached: Cached) -> ReferencePlan:
    assert isinstance(cached.plan, ReferencePlan)
    return cached.plan


def indexer_topk(selected: Tensor, queries: Tensor, weights: Tensor, keys: Cached) -> None:
    plan = _plan(keys)
    selected.fill_(-1)
    for token in range(len(plan.places)):
        rows = plan.read(keys.rows, token, plan.visible(keys.rows, token))
        scores = weights[token].float() @ nan_unless_finite(queries[token].float() @ rows.T).relu()
        if len(rows) > selected.shape[1] and not scores.isfinite().all():
            selected[token] = UNRANKED
            continue
        best = scores.argsort(descending=True, stable=True)[: selected.shape[1]]
        selected[token, : len(best)] = best.sort().values


def spoil_unranked(out: Tensor, selected: Tensor | None) -> None:
    if selected is not None:
        out[(selected == UNRANKED).any(1)] = torch.nan


def shared_key_attention(
    out: Tensor,
    queries: Tensor,
    recent: Cached,
    window: int,
    older: Cached | None,
    selected: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> None:
    out.zero_()
    for token in range(len(_plan(recent).places)):
        keys = _plan(recent).read(recent.rows, token, _plan(recent).visible(recent.rows, token)[-window:])
        if older:
            rows = _plan(older).visible(older.rows, token) if selected is None else selected[token]
            keys = torch.cat([keys, _plan(older).read(older.rows, token, rows)])
        visible = keys.new_ones(1, len(keys), dtype=torch.bool)
        out[token] = attend(queries[token, None], keys[:, None], keys[:, None], visible, scale, sinks)[0]
    spoil_unranked(out, selected)


def compress_tokens(out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
    plan = _plan(values)
    ratio = len(bias)
    width = out.shape[1]
    out.zero_()
    for token, (position, _) in enumerate(plan.places):
        if (position + 1) % ratio == 0:
            rows = plan.visible(gates, token)[-ratio * bias.shape[1] // width :]
            both = torch.stack(
                [plan.read(values.rows, token, rows), plan.read(gates, token, rows) + bias[rows % ratio]]
            )
            pooled, scores = torch.cat([both[:, :-ratio, :width], both[:, -ratio:, -width:]], dim=1)
            out[token] = (pooled * nan_unless_finite(scores).softmax(0)).sum(0)
