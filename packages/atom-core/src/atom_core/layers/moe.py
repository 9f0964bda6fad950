"""The mixture-of-experts layer of every family."""

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.keeping import Keeper
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.experts import Experts
from atom_core.layers.linear import Linear, project
from atom_core.layers.mlp import GatedMLP, require_silu
from atom_core.parallel.exchange import Routed, choose_exchange

_SILU = Activation()


class TokenTable(SelfLoading):
    """Each token's experts, by its id alone."""

    def __init__(self, context: Context, vocabulary: int, chosen: int) -> None:
        super().__init__()
        self.context = context
        self.ids = declare_weight(vocabulary, chosen)

    def claim(self, claims: Claims, path: str) -> Binder:
        claims.take(f"{path}.ids", (torch.int64, torch.int32), tuple(self.ids.shape))
        return lambda fetch: setattr(self, "ids", nn.Parameter(fetch(f"{path}.ids"), requires_grad=False))

    def keep(self, keeper: Keeper) -> None:
        self.ids = nn.Parameter(keeper.tensor(self.ids).int(), requires_grad=False)

    def forward(self, out: Tensor) -> None:
        token_ids = self.context.buffer("token_ids", len(out), dtype=torch.int64)
        self.context.kernels.call(lambda: torch.index_select(self.ids, 0, token_ids, out=out))


class MoE(nn.Module):
    def __init__(
        self,
        config: Config,
        context: Context,
        routing: Routing,
        width: int,
        *,
        correction_bias: bool = False,
        shared_width: int = 0,
        shared_gate: bool = False,
        activation: Activation = _SILU,
        gpt_oss_layout: bool = False,
    ) -> None:
        super().__init__()
        require_silu(config)
        hidden = config.integer("hidden_size")
        count = config.integer(config.first_of("n_routed_experts", "num_experts", "num_local_experts"))
        self.chosen = config.integer("num_experts_per_tok")
        if count % routing.groups or routing.top_groups > routing.groups:
            raise config.invalid("n_group", f"must divide the {count} experts and be at least topk_group")
        if self.chosen > count // routing.groups * routing.top_groups:
            raise config.invalid("num_experts_per_tok", "there are fewer experts to choose from")
        self.context = context
        self.routing = routing
        self.activation = activation
        self.gate = Linear(hidden, count, bias=gpt_oss_layout, least_bits=16)
        self.e_score_correction_bias = declare_weight(count) if correction_bias else None
        self.experts = Experts(context, count, hidden, width, activation, gpt_oss_layout)
        self.shared_expert_gate = Linear(hidden, 1, least_bits=16) if shared_gate else None
        self.hashed = TokenTable(context, config.integer("vocab_size"), self.chosen) if routing.preset else None
        self.exchange = choose_exchange(context.groups, context.device, count, self.chosen, context.max_tokens)
        self.shared_experts = (
            GatedMLP(config, context, shared_width, config.flag("mlp_bias", False), activation.limit)
            if shared_width
            else None
        )

    def forward(self, x: Tensor) -> Tensor:
        context = self.context
        # In float32 whatever the dtype: rounded scores would tie, and choose other experts.
        logits = project(context, "router_logits", x, self.gate, dtype=torch.float32)
        ids = context.buffer("expert_ids", len(x), self.chosen, dtype=torch.int32)
        weights = context.buffer("expert_weights", len(x), self.chosen, dtype=torch.float32)
        if self.hashed:
            self.hashed(ids)
        context.kernels.route(ids, weights, logits, self.e_score_correction_bias, self.routing)
        shared = self.shared_experts.partial(x) if self.shared_experts else None
        if shared is not None and self.shared_expert_gate:
            context.kernels.sigmoid_gate(shared, project(context, "shared_gate", x, self.shared_expert_gate))
        out, tokens = context.buffer("mixed", *x.shape), Routed(x, ids, weights)
        if self.exchange is None:
            self._compute(out, tokens, shared)
        else:
            context.kernels.call(lambda: self._compute_elsewhere(out, tokens, shared))
        return context.sum_over_tp(out)

    def _compute(self, out: Tensor, tokens: Routed, shared: Tensor | None = None) -> None:
        self.context.kernels.moe(out, *tokens, self.experts.table, self.activation, shared)

    def _compute_elsewhere(self, out: Tensor, tokens: Routed, shared: Tensor | None) -> None:
        assert self.exchange
        assert self.context.bounds
        start = out.zero_() if shared is None else out.copy_(shared)
        self.exchange.add_experts(start, tokens, self.context.bounds, self._compute)
