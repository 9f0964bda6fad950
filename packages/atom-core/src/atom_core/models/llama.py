from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention import Attention, head_width
from atom_core.layers.causal_lm import CausalLM
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.rope import Rope


class Llama(CausalLM):
    """Relatives override `attention` or `mlp`."""

    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        layers = (
            DecoderLayer(config, context, self.attention(config, context, layer), self.mlp(config, context, layer))
            for layer in range(config.integer("num_hidden_layers"))
        )
        return Decoder(config, context, Rope(config, context, head_width(config)), layers)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        return Attention(config, context, qkv_bias=bias, output_bias=bias)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), bias=config.flag("mlp_bias", False))
