"""The MoE router, and experts that run one after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from atom_core.kernels.arguments import LowRank
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing, Scoring
from atom_core.kernels.reference.dequantize import matmul
from atom_core.kernels.reference.low_rank import add_low_rank

_SCORINGS: dict[Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`Activation`, in float32."""
    if activation.squared_relu:
        return up.relu() * up  # which is NaN for minus infinity
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    slope = activation.alpha + activation.cubic * gate * gate
    opened = _soft_capped(gate, activation.gate_cap) * torch.sigmoid(slope * gate)
    return opened * (_soft_capped(up, activation.up_cap) + activation.up_offset)


def run_mlp(
    x: Tensor, mlp: Expert, activation: Activation, token_loras: Tensor | None, updates: Sequence[LowRank]
) -> Tensor:
    """In float32, with any updates of `Kernels.gated_mlp_with_loras`."""
    gate_up = torch.cat([matmul(x, mlp.gate), matmul(x, mlp.up)], dim=1)
    first_down = gate_up.shape[1]
    if token_loras is not None:
        add_low_rank(gate_up, x, token_loras, (one for one in updates if one.first_output < first_down))
    gate, up = gate_up.chunk(2, dim=1)
    activated = activate(gate, up, activation)
    out = matmul(activated, mlp.down)
    if token_loras is not None:
        of_down = (one._replace(first_output=0) for one in updates if one.first_output == first_down)
        add_low_rank(out, activated, token_loras, of_down)
    return out


def _soft_capped(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


def route(topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
    """`Kernels.route`."""
    scores = _SCORINGS[routing.scoring](logits.float())
    if routing.preset:
        ids = topk_ids.long()
    else:
        choice_scores = scores if bias is None else scores + bias.float()
        ids = _top_indices(_keep_best_groups(choice_scores, routing), topk_ids.shape[1])
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = (weights * routing.scale).where(is_routable(logits, bias), torch.nan)
    topk_ids.copy_(ids)
    topk_weights.copy_(weights)


def is_routable(logits: Tensor, bias: Tensor | None) -> Tensor:
    """[num_tokens, 1]: whether all that decides a token's experts is finite."""
    finite = logits.isfinite().all(-1, keepdim=True)
    return finite if bias is None else finite & bias.isfinite().all()


def _keep_best_groups(choice_scores: Tensor, routing: Routing) -> Tensor:
    """choice_scores [num_tokens, num_experts], with minus infinity outside each token's best groups."""
    grouped: Tensor = choice_scores.unflatten(1, (routing.num_groups, -1))
    group_scores = grouped.topk(min(routing.best_per_group, grouped.shape[-1])).values.sum(-1)
    best_groups = _top_indices(group_scores, routing.topk_groups)
    is_kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best_groups, True)
    return grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


def _top_indices(scores: Tensor, count: int) -> Tensor:
    """Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


@dataclass(frozen=True)
class ReferenceExperts(ExpertTable):
    """The experts as they were given."""

    experts: Sequence[Expert]
    expert_map: Tensor

    def weighted_sum(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        activation: Activation,
        token_loras: Tensor | None = None,
        updates: Sequence[LowRank] = (),
    ) -> Tensor:
        """Of each token's local experts, as float32 [num_tokens, hidden_size]."""
        total = torch.zeros_like(x, dtype=torch.float32)
        local_ids = self.expert_map[topk_ids]
        for local_id in local_ids[local_ids >= 0].unique().tolist():
            tokens, choices = torch.where(local_ids == local_id)
            own_loras = None if token_loras is None else token_loras[tokens]
            own_updates = [one._replace(down=one.down[local_id], up=one.up[local_id]) for one in updates]
            outputs = run_mlp(x[tokens], self.experts[local_id], activation, own_loras, own_updates)
            total.index_add_(0, tokens, outputs * topk_weights[tokens, choices, None])
        return total
