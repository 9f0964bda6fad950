"""Gemma 2 (Gemma Team, 2024) and Gemma 3, with EmbeddingGemma."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Activation
from atom_core.layers.attention.gqa import Attention, head_dim_of, layer_kind, layer_window
from atom_core.layers.attention.rope import RopeNames, rope_by_layer_kind
from atom_core.layers.context import Context
from atom_core.layers.decoder import Multipliers, SandwichLayer
from atom_core.layers.embedding import rounded_root
from atom_core.layers.mlp import GatedMLP, activation_of
from atom_core.layers.norm import OffsetRMSNorm, RMSNorm
from atom_core.layers.vision.siglip import SIGLIP_DEFAULTS, SIGLIP_RENAMES, patches_a_side
from atom_core.models.base.family import LLAVA_RENAMES
from atom_core.models.gemma.vision import AveragingEncoder
from atom_core.models.llama import Llama

_BIDIRECTIONAL = "use_bidirectional_attention"
_VISION_RENAMES = {
    "^vision_encoder.vision_tower.": "vision_encoder.",
    "^vision_encoder.vision_model.": "vision_encoder.",
    "^vision_encoder.multi_modal_projector.mm_input_projection_weight": "vision_encoder.projector",
    "^vision_encoder.multi_modal_projector.mm_soft_emb_norm.": "vision_encoder.projector_norm.",
    **SIGLIP_RENAMES,
}


class CappedAttention(Attention):
    """Gemma 2's, whose scores have a soft cap."""

    def __init__(self, config: Config, context: Context, window: int | None) -> None:
        bias = config.flag("attention_bias", False)
        scale = config.number("query_pre_attn_scalar") ** -0.5
        super().__init__(config, context, qkv_bias=bias, output_bias=bias, window=window, scale=scale)
        self.soft_cap = config.number("attn_logit_softcapping", 0.0)
        if self.soft_cap:
            self.require_causal(config)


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
        "pad_token_id": 0,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {_BIDIRECTIONAL: [False]}
    norm: ClassVar[type[RMSNorm]] = OffsetRMSNorm
    layer = SandwichLayer

    def multipliers(self, config: Config) -> Multipliers:
        return Multipliers(table=rounded_root(self.hidden_size, self.context.dtype))

    def logit_cap(self, config: Config) -> float:
        return config.number("final_logit_softcapping", 0.0)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return CappedAttention(config, context, layer_window(config, layer, slides_by_default=layer % 2 == 0))

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"), activation=self.activation(config))

    def activation(self, config: Config) -> Activation:
        if not config.has("hidden_activation"):
            raise config.invalid("hidden_activation", "must name the MLP's activation")
        return activation_of(config, "hidden_activation")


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
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"attn_logit_softcapping": [{}]}

    def __init__(self, whole: Config, context: Context) -> None:
        if context.task == "generate":
            whole.language_model.require({_BIDIRECTIONAL: [False]})
        super().__init__(whole, context)

    def with_defaults(self, config: Config) -> Config:
        """EmbeddingGemma is one that attends in both directions."""
        config = super().with_defaults(config)
        return config.with_values({"is_causal": False}) if config.flag(_BIDIRECTIONAL, False) else config

    def unused_tensors(self, config: Config) -> list[str]:
        """In a GGUF file, the Dense modules, which are loaded apart."""
        return [r"\d_Dense\.linear\.weight"]

    def rope(self, config: Config, context: Context) -> nn.Module:
        return rope_by_layer_kind(config, context, head_dim_of(config), sliding_theta_key="rope_local_base_freq")

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        slides = (layer + 1) % config.integer("sliding_window_pattern", 6) != 0
        kind = layer_kind(config, layer, slides_by_default=slides)
        window = layer_window(config, layer, slides_by_default=slides)
        is_two_sided = config.flag(_BIDIRECTIONAL, False)
        attention = Attention(
            config,
            context,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=self.norm,
            window=None if is_two_sided else window,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            rope=RopeNames(kind, kind),
        )
        if is_two_sided and window:
            attention.two_sided_window = window // 2 + 1
        return attention


class Gemma3WithVision(Gemma3):
    """Gemma 3 with SigLIP."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {**Gemma2.fixed, **Gemma3.fixed, "final_logit_softcapping": [{}]}
    renames: ClassVar[Mapping[str, str]] = LLAVA_RENAMES
    vision_renames: ClassVar[Mapping[str, str]] = _VISION_RENAMES
    images_see_ahead = True

    def unused_tensors(self, config: Config) -> list[str]:
        """SigLIP's own pooling."""
        return [r"vision_encoder\.head\..*"]

    def build_vision_encoder(self, whole: Config, context: Context) -> AveragingEncoder | None:
        if not whole.has("vision_config"):
            return None
        vision = whole.section("vision_config").with_defaults(SIGLIP_DEFAULTS)
        side = patches_a_side(vision)
        num_tokens = whole.integer("mm_tokens_per_image", 256)
        merge = side // math.isqrt(num_tokens)
        if merge * merge * num_tokens != side * side:
            raise whole.invalid("mm_tokens_per_image", f"must divide a square of {side} patches a side into squares")
        return AveragingEncoder(vision, context, merge, self.hidden_size)
