"""Phi-3 (Abdin et al., 2024), whose architecture Phi-4 keeps."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import Attention, head_dim_of, layer_window
from atom_core.layers.attention.rope import Rope, rope_parameters, with_rope_values
from atom_core.layers.context import Context
from atom_core.layers.mlp import GatedMLP
from atom_core.models.llama import Llama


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
        return Attention(config, context, window=layer_window(config, layer, slides_by_default=True), merged=True)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), merged=True)
