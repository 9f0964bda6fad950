"""Mistral (Jiang et al., 2023)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention import Attention, layer_window
from atom_core.layers.context import Context
from atom_core.models.llama import Llama


class Mistral(Llama):
    """Llama with a sliding window."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return Attention(config, context, window=layer_window(config, layer, slides_by_default=True))
