"""Hugging Face's SmolLM3. The earlier SmolLMs are plain Llamas."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.attention.gqa import Attention, layer_window
from atom_core.layers.context import Context
from atom_core.models.llama import Llama


class SmolLM3(Llama):
    """Llama in which some layers have no RoPE. Those may have a window."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        rotates = has_rope(config, layer)
        window = None
        if config.flag("use_sliding_window", False):
            window = layer_window(config, layer, slides_by_default=not rotates)
        return Attention(config, context, qkv_bias=bias, output_bias=bias, window=window, rope=rotates)


def has_rope(config: Config, layer: int) -> bool:
    """Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE."""
    return config.layer_flag("no_rope_layers", layer, (layer + 1) % config.integer("no_rope_layer_interval", 4) != 0)


def _gguf_config(keys: Keys) -> Values:
    own = {"no_rope_layers": settings.rope_layers(keys, period=4), "pad_token_id": None}
    return settings.model("SmolLM3", "smollm3") | settings.decoder(keys) | settings.paired_channels(keys) | own


GGUF = GgufMapping(_gguf_config)
