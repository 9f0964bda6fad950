from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.kernels.reference.dequantize import product

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: softplus(x).sqrt(),
}


def route(logits: Tensor, bias: Tensor | None, routing: Routing, given: Tensor) -> tuple[Tensor, Tensor]:
    scores = _SCORES[routing.scoring](logits.float())
    ranks = (scores if bias is None else scores + bias.float()).unflatten(1, (routing.num_groups, -1))
    merits = ranks.topk(min(routing.best_per_group, ranks.shape[-1])).values.sum(-1)
    kept = torch.zeros_like(merits, dtype=torch.bool).scatter(1, _best(merits, routing.topk_groups), True)
    allowed = ranks.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    ids = given.long() if routing.preset else _best(allowed, given.shape[1])
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, (weights * routing.scale).where(is_routable(logits, bias), torch.nan)


def is_routable(logits: Tensor, bias: Tensor | None) -> Tensor:
    """[tokens, 1]: whether all that decides a token's experts is finite."""
    finite = logits.isfinite().all(-1, keepdim=True)
    return finite if bias is None else finite & bias.isfinite().all()


def _best(ranks: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return ranks.argsort(dim=-1, descending=True, stable=True)[:, :count]


@dataclass(frozen=True)
class ReferenceExperts(ExpertTable):
    experts: Sequence[Expert]
    expert_map: Tensor

    def weighted_sum(self, x: Tensor, ids: Tensor, weights: Tensor, activation: Activation) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        local = self.expert_map[ids]
        for index in local[local >= 0].unique().tolist():
            expert = self.experts[index]
            tokens, choices = torch.where(local == index)
            gate = product(x[tokens], expert.gate).clamp(max=activation.limit)
            up = product(x[tokens], expert.up).clamp(-activation.limit, activation.limit)
            activated = gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
            total.index_add_(0, tokens, product(activated, expert.down) * weights[tokens, choices, None])
        return total
