"""Llama 4's MoE."""

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Routing
from atom_core.layers.context import Context
from atom_core.layers.moe.layer import MoE


class InputWeightedMoE(MoE):
    """The router's weight scales what a token's one expert takes, and not what it gives."""

    def __init__(self, config: Config, context: Context, intermediate_size: int) -> None:
        config.require({"num_experts_per_tok": [1]})
        super().__init__(
            config,
            context,
            Routing("sigmoid", renormalize=False),
            intermediate_size,
            shared_intermediate_size=intermediate_size,
            stacks="inputs first",
        )
        self._ones = torch.ones(context.max_tokens, 1, dtype=torch.float32, device=context.device)
        self._expert_input = context.buffers.named("expert_input")

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.context.kernels
        tokens = self.route(x)
        weighted = self._expert_input(*x.shape)
        kernels.scale(weighted, x)
        kernels.multiply(weighted, tokens.weights)
        return self.all_experts(tokens._replace(x=weighted, weights=self._ones[: len(x)]), self.shared_output(x))
