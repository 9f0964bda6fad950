"""Phi-3 (Abdin et al., 2024), whose architecture Phi-4 keeps."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values
from atom_core.layers.attention.gqa import MergedAttention, head_dim_of, layer_window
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
        return MergedAttention(config, context, window=layer_window(config, layer, slides_by_default=True))

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), merged=True)


_LONGROPE_TENSORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def _gguf_config(keys: Keys) -> Values:
    context = keys.integer("context_length")
    original = keys.integer("rope.scaling.original_context_length", context)
    values = settings.partly_rotated(keys, settings.decoder(keys, rope_parameters=_gguf_longrope(keys, original)))
    # The first files lack the key. Of the models of that time, those with this context have this window.
    window = keys.integer("attention.sliding_window", 2047 if context == 4096 else 0)
    own = {
        "original_max_position_embeddings": original,
        "sliding_window": window if 0 < window < context else None,
        "pad_token_id": None,
    }
    return settings.model("Phi3", "phi3") | values | own


def _gguf_longrope(keys: Keys, original: int) -> Values | None:
    if keys.header.tensors.keys().isdisjoint(_LONGROPE_TENSORS.values()):
        return None
    keys.require("rope.scaling.type", "longrope")
    return {
        "rope_type": "longrope",
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "original_max_position_embeddings": original,
        "attention_factor": keys.number("rope.scaling.attn_factor"),
        **{key: settings.short_list(keys.header, name) for key, name in _LONGROPE_TENSORS.items()},
    }


def _drop_longrope(tensors: Tensors, config: Values) -> None:
    for name in _LONGROPE_TENSORS.values():
        tensors.pop(name, None)


GGUF = GgufMapping(
    _gguf_config, {"attn_qkv": "self_attn.qkv_proj.{}", "ffn_up": "mlp.gate_up_proj.{}"}, restore=_drop_longrope
)
