"""OLMo 2 (OLMo Team, 2025) and OLMo 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.attention.gqa import WholeNormAttention, head_dim_of, layer_kind, layer_window
from atom_core.layers.attention.rope import RopeNames, rope_by_layer_kind
from atom_core.layers.context import Context
from atom_core.layers.decoder import PostNormLayer
from atom_core.models.llama import Llama


class Olmo2(Llama):
    """Llama with its norms after attention and the MLP, and a norm over all heads of queries and of keys."""

    defaults: ClassVar[Mapping[str, Any]] = {**Llama.defaults, "rms_norm_eps": 1e-5}
    layer = PostNormLayer

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        return WholeNormAttention(config, context, bias=bias)


class Olmo3(Olmo2):
    """OLMo 2 with a window in three layers of four. Only the fourth's RoPE is scaled."""

    defaults: ClassVar[Mapping[str, Any]] = {**Olmo2.defaults, "sliding_window": 4096, "rope_theta": 5e5}

    def rope(self, config: Config, context: Context) -> nn.Module:
        return rope_by_layer_kind(config, context, head_dim_of(config))

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        slides = (layer + 1) % 4 != 0
        kind = layer_kind(config, layer, slides_by_default=slides)
        window = layer_window(config, layer, slides_by_default=slides)
        return WholeNormAttention(config, context, bias=bias, window=window, rope=RopeNames(kind, kind))


def _gguf_config(keys: Keys) -> Values:
    values = settings.decoder(keys) | settings.grouped_query(keys)
    values["attention_bias"] = settings.has_query_bias(keys)
    window = keys.integer("attention.sliding_window", 0)
    if not window:
        return settings.model("Olmo2", "olmo2") | values
    rope = values["rope_parameters"]
    own = {
        "sliding_window": window,
        "layer_types": settings.layer_types(keys, period=4),
        "rope_parameters": settings.rope_by_layer_kind(keys, rope, sliding_base=rope["rope_theta"]),
    }
    return settings.model("Olmo3", "olmo3") | values | own


GGUF = GgufMapping(_gguf_config, settings.POST_NORMS)
"""llama.cpp calls OLMo 3 by OLMo 2's name."""
