"""Llama 1 to 3 (Touvron et al., 2023): the dense decoder that most other families are described against."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import omissions, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.attention.gqa import Attention, head_dim_of
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.draft import DraftHead, MtpHead
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.norm import RMSNorm
from atom_core.models.base.language_model import LanguageModel
from atom_core.models.pixtral.gguf import PIXTRAL_VISION
from atom_core.models.smolvlm.gguf import SMOLVLM_VISION


class Llama(LanguageModel):
    """Pre-norm layers of GQA and SwiGLU. Relatives override `rope`, `attention` or `mlp`."""

    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
    norm: ClassVar[type[RMSNorm]] = RMSNorm
    layer: ClassVar[type[nn.Module]] = DecoderLayer
    head_kinds: ClassVar[Mapping[str, str]] = {}
    """What a draft head would be in each of the config's lists of layers, which stop short of it."""

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)

        def new_layer(index: int) -> nn.Module:
            return self.layer(new_norm, self.attention(config, context, index), self.mlp(config, context, index))

        return Decoder(config, context, self.rope(config, context), new_layer, new_norm())

    def build_draft_head(self, config: Config, context: Context) -> DraftHead:
        layer = config.integer("num_hidden_layers")
        config = config.with_values({key: [kind] * (layer + 1) for key, kind in self.head_kinds.items()})
        attention = self.attention(config, context, layer)
        mlp = self.mlp(config, context, layer)
        return MtpHead(context, self.rope(config, context), self.norms(config, context), attention, mlp)

    def norms(self, config: Config, context: Context) -> Callable[[], RMSNorm]:
        epsilon = config.number("rms_norm_eps")
        scale = self.multipliers(config).updates
        return lambda: self.norm(context, self.hidden_size, epsilon, scale)

    def rope(self, config: Config, context: Context) -> nn.Module | None:
        return Rope(config, context, head_dim_of(config))

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        return Attention(config, context, qkv_bias=bias, output_bias=bias)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), bias=config.flag("mlp_bias", False))


def _llama_config(keys: Keys) -> Values:
    lost_window = omissions.lost_window(keys)
    window = keys.integer("attention.sliding_window", 0) or lost_window
    if keys.integer("expert_count", 0):
        family = (
            settings.model("Mixtral", "mixtral")
            | settings.experts(keys, "num_local_experts")
            | {"sliding_window": window}
        )
    else:
        keys.require("expert_used_count", 0)
        family = (
            settings.model("Mistral", "mistral") | {"sliding_window": window}
            if window
            else settings.model("Llama", "llama")
        )
    if lost_window:  # within it, the answer is the same whether or not the model had one
        family["max_position_embeddings"] = lost_window
    return settings.decoder(keys) | family | settings.paired_channels(keys)


GGUF = GgufMapping(_llama_config, vision=[SMOLVLM_VISION, PIXTRAL_VISION])
"""llama.cpp calls Mistral, Mixtral and the language model of SmolVLM by this name too."""
