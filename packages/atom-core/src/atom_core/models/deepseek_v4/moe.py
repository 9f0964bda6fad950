"""DeepSeek-V4's MoE, whose first layers choose experts by token id."""

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.mlp import require_silu
from atom_core.layers.moe.layer import MoE
from atom_core.parallel.exchange import Routed


class HashRouter(SelfLoading):
    """Each token's experts by its id alone, from a table of [vocab_size, top_k]."""

    def __init__(self, context: Context, vocab_size: int, top_k: int) -> None:
        super().__init__()
        self.context = context
        self.ids = declare_weight(vocab_size, top_k)

    def claim(self, claims: Claims, path: str) -> Binder:
        claims.take(f"{path}.ids", (torch.int64, torch.int32), tuple(self.ids.shape))

        def bind(fetch: Fetch) -> None:
            self.ids = nn.Parameter(fetch(f"{path}.ids"), requires_grad=False)

        return bind

    def shard(self, materializer: Materializer) -> None:
        self.ids = nn.Parameter(materializer.tensor(self.ids).int(), requires_grad=False)

    def forward(self, topk_ids: Tensor) -> None:
        token_ids = self.context.buffers.token_ids(len(topk_ids))
        self.context.kernels.embed(topk_ids, self.ids, token_ids)


class HashableMoE(MoE):
    """If it is `hashed`, a table chooses the experts, and the router only weights them."""

    def __init__(self, config: Config, context: Context, hashed: bool) -> None:
        if config.text("scoring_func", "sqrtsoftplus") != "sqrtsoftplus":
            raise config.invalid("scoring_func", "ATOM supports only sqrtsoftplus for this architecture")
        require_silu(config)
        routing = Routing("sqrtsoftplus", scale=config.number("routed_scaling_factor", 1.5), preset=hashed)
        intermediate_size = config.integer("moe_intermediate_size")
        super().__init__(
            config,
            context,
            routing,
            intermediate_size,
            correction_bias=not hashed,
            shared_intermediate_size=intermediate_size,
            activation=Activation(limit=config.number("swiglu_limit", 10.0)),
        )
        self.hashed = HashRouter(context, config.integer("vocab_size"), self.top_k) if hashed else None

    def route(self, x: Tensor) -> Routed:
        if self.hashed:
            self.hashed(self.context.buffers.topk_ids(len(x), self.top_k))
        return super().route(x)
