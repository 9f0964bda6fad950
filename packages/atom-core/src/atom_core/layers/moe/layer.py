"""The MoE layer of every family."""

from collections.abc import Sequence

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.experts import ExpertLayout, Stacks
from atom_core.kernels.arguments import LowRank
from atom_core.kernels.moe import SILU, Activation, Mlp, Routing
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, project
from atom_core.layers.lora import low_rank_updates
from atom_core.layers.mlp import GatedMLP, require_silu
from atom_core.layers.moe.experts import Experts
from atom_core.parallel.choice import choose_exchange
from atom_core.parallel.exchange import Routed


class MoE(nn.Module):
    """Sends each token of [tokens, hidden_size] through its `top_k` experts, and through any shared ones.

    `correction_bias` is DeepSeek-V3's, which changes the choice and not the weights. `shared_gate` scales the shared
    experts by a sigmoid. `gpt_oss_layout` gives the router and the experts biases; see `ExpertLayout`.
    With no `activation`, the config's must be SiLU. `expert_size` is the experts' width, if not the hidden size.
    """

    def __init__(
        self,
        config: Config,
        context: Context,
        routing: Routing,
        intermediate_size: int,
        *,
        correction_bias: bool = False,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
        activation: Activation | None = None,
        gpt_oss_layout: bool = False,
        stacks: Stacks = "outputs first",
        expert_size: int = 0,
    ) -> None:
        super().__init__()
        if activation is None:
            require_silu(config)
            activation = SILU
        hidden_size = config.integer("hidden_size")
        num_experts = config.integer(config.first_of("n_routed_experts", "num_experts", "num_local_experts"))
        top_k = config.integer("num_experts_per_tok")
        if num_experts % routing.num_groups or routing.topk_groups > routing.num_groups:
            raise config.invalid("n_group", f"must divide the {num_experts} experts and be at least topk_group")
        if top_k > num_experts // routing.num_groups * routing.topk_groups:
            raise config.invalid("num_experts_per_tok", "there are fewer experts to choose from")

        self.context = context
        self.top_k = top_k
        self.routing = routing
        self.activation = activation
        self.gate = Linear(hidden_size, num_experts, bias=gpt_oss_layout, min_bits=16)
        self.e_score_correction_bias = declare_weight(num_experts) if correction_bias else None
        has_gate = not activation.squared_relu
        layout = ExpertLayout(
            num_experts, expert_size or hidden_size, intermediate_size, gpt_oss_layout, stacks, has_gate
        )
        self.experts = Experts(context, layout, activation)
        self.shared_expert_gate = Linear(hidden_size, 1, min_bits=16) if shared_gate else None
        self.exchange = choose_exchange(
            context.groups, context.device, num_experts, top_k, context.max_tokens, context.dtype
        )
        self.shared_experts: GatedMLP | None = None
        if shared_intermediate_size:
            bias = config.flag("mlp_bias", False)
            self.shared_experts = GatedMLP(config, context, shared_intermediate_size, bias, activation)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.route(x)
        shared = self.shared_experts
        if not shared or self.exchange or self.shared_expert_gate:
            return self.all_experts(tokens, self.shared_output(x))
        out = self.context.buffers.moe_out(*x.shape)
        if self.context.loras:
            self._with_loras(out, tokens, shared.weights, shared.lora_updates())
        else:
            table = self.experts.table_for(tokens.ids)
            self.context.kernels.moe_with_shared(
                out, x, tokens.ids, tokens.weights, table, self.activation, shared.weights, shared.workspace(x)
            )
        return self.context.sum_over_tp(out)

    def all_experts(self, tokens: Routed, shared_out: Tensor | None = None) -> Tensor:
        """The routed experts of every rank, added to `shared_out`."""
        out = self.context.buffers.moe_out(*tokens.x.shape)
        if self.exchange:
            self.context.kernels.call(lambda: self._experts_across_ranks(out, tokens, shared_out))
        elif self.context.loras:
            self._with_loras(out, tokens, shared_out)
        else:
            self._local_experts(out, tokens, shared_out)
        return self.context.sum_over_tp(out)

    def router_logits(self, x: Tensor) -> Tensor:
        """float32 [tokens, experts]."""
        return project(self.context, self.context.buffers.router_logits, x, self.gate)

    def route(self, x: Tensor) -> Routed:
        """Chooses each token's experts, and their weights."""
        context = self.context
        logits = self.router_logits(x)
        topk_ids = context.buffers.topk_ids(len(x), self.top_k)
        topk_weights = context.buffers.topk_weights(len(x), self.top_k)
        context.kernels.route(topk_ids, topk_weights, logits, self.e_score_correction_bias, self.routing)
        return Routed(x, topk_ids, topk_weights)

    def shared_output(self, x: Tensor) -> Tensor | None:
        """This rank's term of the shared experts' output."""
        if self.shared_experts is None:
            return None
        out = self.shared_experts.partial(x)
        if self.shared_expert_gate:
            gate = project(self.context, self.context.buffers.shared_expert_gate, x, self.shared_expert_gate)
            self.context.kernels.sigmoid_gate(out, gate)
        return out

    def _local_experts(self, out: Tensor, tokens: Routed, shared_out: Tensor | None = None) -> None:
        table = self.experts.table_for(tokens.ids)
        self.context.kernels.moe(out, tokens.x, tokens.ids, tokens.weights, table, self.activation, shared_out)

    def _with_loras(
        self, out: Tensor, tokens: Routed, shared: Tensor | Mlp | None, shared_updates: Sequence[LowRank] = ()
    ) -> None:
        context = self.context
        loras = (context.buffers.token_loras(len(out)), low_rank_updates(context, self.experts), shared_updates)
        table = self.experts.table_for(tokens.ids)
        context.kernels.moe_with_loras(
            out, tokens.x, tokens.ids, tokens.weights, table, self.activation, shared, *loras
        )

    def _experts_across_ranks(self, out: Tensor, tokens: Routed, shared_out: Tensor | None) -> None:
        assert self.exchange
        assert self.context.bounds
        if shared_out is None:
            out.zero_()
        else:
            out.copy_(shared_out)
        self.exchange.add_experts(out, tokens, self.context.bounds, self._local_experts)
