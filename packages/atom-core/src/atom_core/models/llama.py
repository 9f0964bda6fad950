from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention import Attention, head_width
from atom_core.layers.causal_lm import CausalLM
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.norm import RMSNorm
from atom_core.layers.rope import Rope


class Llama(CausalLM):
    """Relatives override `rope`, `attention` or `mlp`."""

    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
    norm: ClassVar[type[RMSNorm]] = RMSNorm

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        def norm() -> RMSNorm:
            return self.norm(context, self.hidden_size, config.number("rms_norm_eps"), self.multipliers(config).updates)

        def layer(i: int) -> nn.Module:
            return DecoderLayer(norm, self.attention(config, context, i), self.mlp(config, context, i))

        return Decoder(config, context, self.rope(config, context), layer, norm())

    def rope(self, config: Config, context: Context) -> Rope:
        return Rope(config, context, head_width(config))

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        return Attention(config, context, qkv_bias=bias, output_bias=bias)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), bias=config.flag("mlp_bias", False))
