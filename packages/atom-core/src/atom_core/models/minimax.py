"""MiniMax-M2."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Routing
from atom_core.layers.attention import Attention, head_dim_of
from atom_core.layers.context import Context
from atom_core.layers.moe import MoE
from atom_core.layers.rope import Rope
from atom_core.models.llama import Llama
from atom_core.models.mixtral import Mixtral


class MiniMaxM2(Llama):
    """Sigmoid routing, partial RoPE, and one norm over all heads of queries or of keys."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_experts_per_tok": 8,
    }
    renames: ClassVar[Mapping[str, str]] = Mixtral.renames

    def rope(self, config: Config, context: Context) -> Rope:
        return Rope(config, context, head_dim_of(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        if config.text("qk_norm_type", "per_layer") != "per_layer":
            raise config.invalid("qk_norm_type", "ATOM supports only per_layer")
        return Attention(config, context, qk_norm="whole")

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if config.text("scoring_func", "sigmoid") != "sigmoid":
            raise config.invalid("scoring_func", "ATOM supports only sigmoid")
        bias = config.flag("use_routing_bias", True)
        return MoE(config, context, Routing("sigmoid"), config.integer("intermediate_size"), correction_bias=bias)

    def draft_layers(self, config: Config) -> int:
        return config.integer("num_mtp_modules", 0, minimum=0)
