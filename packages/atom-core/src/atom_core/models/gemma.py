"""Gemma 2 (Gemma Team, 2024), and the language model of Gemma 3."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention import Attention, head_dim_of, layer_kind, layer_window
from atom_core.layers.context import Context
from atom_core.layers.decoder import Multipliers, SandwichLayer
from atom_core.layers.family import LLAVA_RENAMES
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.norm import OffsetRMSNorm
from atom_core.layers.rope import RopeNames, rope_by_layer_kind
from atom_core.models.llama import Llama


class Gemma2(Llama):
    """Sandwich norms, GeGLU, a window in every other layer, and soft caps on scores and on logits."""

    # Released configs leave out whatever has its default.
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 8192,
        "vocab_size": 256000,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"use_bidirectional_attention": [False]}
    norm = OffsetRMSNorm
    layer = SandwichLayer

    def multipliers(self, config: Config) -> Multipliers:
        # The makers round it to the activations' type, and trained with it so.
        return Multipliers(table=torch.tensor(self.hidden_size**0.5, dtype=self.context.dtype, device="cpu").item())

    def logit_cap(self, config: Config) -> float:
        return config.number("final_logit_softcapping", 0.0)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        return Attention(
            config,
            context,
            qkv_bias=bias,
            output_bias=bias,
            window=layer_window(config, layer, slides_by_default=layer % 2 == 0),
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            soft_cap=config.number("attn_logit_softcapping", 0.0),
        )

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if not config.has("hidden_activation"):
            raise config.invalid("hidden_activation", "must name the MLP's activation")
        return GatedMLP(config, context, config.integer("intermediate_size"), activation_key="hidden_activation")


class Gemma3(Gemma2):
    """Gemma 2 with norms on queries and keys in place of the caps, and five sliding layers to a full one."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma2.defaults,
        "max_position_embeddings": 131072,
        "vocab_size": 262208,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    # transformers ignores that cap here, and vLLM applies it.
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {**Gemma2.fixed, "attn_logit_softcapping": [{}]}

    def rope(self, config: Config, context: Context) -> nn.Module:
        return rope_by_layer_kind(config, context, head_dim_of(config), sliding_theta_key="rope_local_base_freq")

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        slides = (layer + 1) % config.integer("sliding_window_pattern", 6) != 0
        kind = layer_kind(config, layer, slides_by_default=slides)
        return Attention(
            config,
            context,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm="head",
            norm=self.norm,
            window=layer_window(config, layer, slides_by_default=slides),
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            rope=RopeNames(kind, kind),
        )


class Gemma3BesideTower(Gemma3):
    """Gemma 3, stored beside a vision tower that is not loaded."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {**Gemma3.fixed, "final_logit_softcapping": [{}]}
    renames: ClassVar[Mapping[str, str]] = LLAVA_RENAMES
    lacks_tower = True
