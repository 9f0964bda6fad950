"""Phi-3 (Abdin et al., 2024), whose architecture Phi-4 keeps."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import Attention, head_dim_of, layer_window
from atom_core.layers.attention.rope import Rope, rope_parameters, with_rope_values
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, MergedLinear, channels, shifted
from atom_core.layers.mlp import GatedMLP
from atom_core.models.llama import Llama


class MergedAttention(Attention):
    """Its three projections are stored as one weight."""

    def build_inputs(self, in_features: int, bias: bool) -> tuple[Linear, ...]:
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        q_channels = channels(self.local_heads, self.head_dim)
        kv_channels = channels(self.local_kv_heads, self.head_dim)
        parts = [q_channels, shifted(kv_channels, q_size), shifted(kv_channels, q_size + kv_size)]
        self.qkv_proj = MergedLinear(in_features, q_size + 2 * kv_size, parts, bias)
        return (self.qkv_proj,)


class Phi3(Llama):
    """Llama with its projections stored merged, and with LongRoPE, which may rotate only part of a head."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }

    def rope(self, config: Config, context: Context) -> nn.Module:
        # Here the key beside the section outranks the one inside it.
        own: dict[str, Any] = {"original_max_position_embeddings": config.integer("original_max_position_embeddings")}
        parameters = rope_parameters(config)
        if parameters.text(parameters.first_of("rope_type", "type"), "default") in ("su", "yarn"):  # its early names
            own["rope_type"] = "longrope"
        return Rope(with_rope_values(config, own), context, head_dim_of(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return MergedAttention(config, context, window=layer_window(config, layer, slides_by_default=True))

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), merged=True)
