"""Qwen2-VL (Wang et al., 2024), Qwen2.5-VL, and Qwen3-VL (Bai et al., 2025) with its MoE."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import head_dim_of
from atom_core.layers.attention.rope import MultiAxisRope, rope_parameters, with_rope_values
from atom_core.layers.context import Context
from atom_core.layers.vision.encoder import NativeResolutionEncoder, VisionEncoder
from atom_core.layers.vision.vit import VisionShape
from atom_core.models.base.family import LANGUAGE_MODEL_RENAMES
from atom_core.models.qwen import Qwen2, Qwen3, Qwen3Moe
from atom_core.models.qwen_vl.vision import Qwen2Encoder, WindowedEncoder

VISION_RENAMES = {
    **LANGUAGE_MODEL_RENAMES,
    "^visual.": "vision_encoder.",
    "^model.visual.": "vision_encoder.",
    ".patch_embed.proj.": ".patches.",
    ".pos_embed.weight": ".positions",
    ".norm1.": ".norm.",
    ".norm2.": ".mlp.norm.",
    ".attn.qkv.": ".qkv.",
    ".attn.proj.": ".out.",
    ".linear_fc1.": ".up.",
    ".linear_fc2.": ".down.",
}


def build_qwen_vision_encoder(
    whole: Config, context: Context, out_features: int, default_deepstack: list[int]
) -> VisionEncoder | None:
    """The vision encoder that Qwen3.5 has too."""
    if not whole.has("vision_config"):
        return None
    vision = whole.section("vision_config")
    patch_size = vision.integer("patch_size")
    merge_size = vision.integer("spatial_merge_size")
    shape = VisionShape(
        hidden_size=vision.integer("hidden_size"),
        num_heads=vision.integer("num_heads"),
        intermediate_size=vision.integer("intermediate_size"),
        num_layers=vision.integer("depth"),
        patch=(vision.integer("in_channels", 3), vision.integer("temporal_patch_size"), patch_size, patch_size),
        merge=(merge_size, merge_size),
        position_table=(vision.integer("num_position_embeddings"),),
        epsilon=1e-6,
        merger_epsilon=1e-6,
    )
    deepstack = vision.integers("deepstack_visual_indexes", default_deepstack)
    if len(set(deepstack)) < len(deepstack) or max(deepstack, default=0) >= shape.num_layers:
        raise vision.invalid("deepstack_visual_indexes", f"must be different ones of the {shape.num_layers} layers")
    return NativeResolutionEncoder(vision, context, shape, out_features, style="blocks", deepstack=deepstack)


class Qwen2VL(Qwen2):
    """Qwen2 with M-RoPE and a vision encoder."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen2.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
    }
    renames: ClassVar[Mapping[str, str]] = VISION_RENAMES
    vision_renames: ClassVar[Mapping[str, str]] = {
        ".merger.ln_q.": ".merger.norm.",
        ".merger.mlp.0.": ".merger.up.",
        ".merger.mlp.2.": ".merger.down.",
        ".fc1.": ".up.",
        ".fc2.": ".down.",
        **{f".mlp.{part}_proj.": f".mlp.{part}." for part in ("gate", "up", "down")},
    }
    position_axes = (3,)
    encoder: ClassVar[type[Qwen2Encoder | WindowedEncoder]] = Qwen2Encoder

    def rope(self, config: Config, context: Context) -> nn.Module:
        parameters = rope_parameters(config)
        if parameters.text(parameters.first_of("rope_type", "type"), "default") == "mrope":  # as it was released
            config = with_rope_values(config, {"rope_type": "default"})
        return MultiAxisRope(config, context, head_dim_of(config), default_turns=[16, 24, 24], interleaved=False)

    def build_vision_encoder(self, whole: Config, context: Context) -> VisionEncoder | None:
        if not whole.has("vision_config"):
            return None
        return self.encoder(whole.section("vision_config"), context, self.hidden_size)


class Qwen25VL(Qwen2VL):
    """The same with windows in its vision encoder."""

    encoder = WindowedEncoder


class Qwen3VL(Qwen3):
    """Qwen3 with M-RoPE, and a vision encoder that also feeds its first layers."""

    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5}
    renames: ClassVar[Mapping[str, str]] = VISION_RENAMES
    position_axes = (3,)

    def window(self, config: Config, layer: int) -> int | None:
        return None

    def rope(self, config: Config, context: Context) -> nn.Module:
        return MultiAxisRope(config, context, head_dim_of(config), default_turns=[24, 20, 20])

    def build_vision_encoder(self, whole: Config, context: Context) -> VisionEncoder | None:
        return build_qwen_vision_encoder(whole, context, self.hidden_size, default_deepstack=[8, 16, 24])


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    """The same with experts, whose weights always sum to 1."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"norm_topk_prob": [True]}
    # As released their inputs come first, and transformers can save them either way.
    stacks = "either"
