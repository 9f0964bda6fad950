"""IBM's Granite 3, dense and with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.context import Context
from atom_core.layers.decoder import Multipliers
from atom_core.layers.moe.layer import MoE
from atom_core.models.llama import Llama


class Granite(Llama):
    """Llama with constant multipliers on embeddings, updates, scores and logits."""

    def multipliers(self, config: Config) -> Multipliers:
        return Multipliers(
            embeddings=config.number("embedding_multiplier", 1.0),
            updates=config.number("residual_multiplier", 1.0),
            logits=1 / config.number("logits_scaling", 1.0),
        )

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        scale = config.number("attention_multiplier", 1.0)
        return Attention(config, context, qkv_bias=bias, output_bias=bias, scale=scale)


class GraniteMoe(Granite):
    """Granite with experts, weighted by a softmax over the chosen ones."""

    defaults: ClassVar[Mapping[str, Any]] = {**Llama.defaults, "num_experts_per_tok": 2}
    renames: ClassVar[Mapping[str, str]] = {
        ".block_sparse_moe.": ".mlp.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
    }

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return MoE(config, context, Routing(), config.integer("intermediate_size"))
