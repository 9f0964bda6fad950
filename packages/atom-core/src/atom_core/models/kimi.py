"""Kimi-K2.5. Kimi-K2 itself is a DeepSeek-V3."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import replace_parts
from atom_core.layers.context import Context
from atom_core.layers.vision.encoder import NativeResolutionEncoder, VisionEncoder
from atom_core.layers.vision.vit import VisionShape
from atom_core.models.deepseek import DeepseekV3

# From transformers' own names for the vision encoder's blocks to the released ones, which count their parts from 0.
_BLOCK_RENAMES = {
    ".norm1.": ".norm0.",
    ".norm2.": ".norm1.",
    ".fc1.": ".fc0.",
    ".fc2.": ".fc1.",
    ".attn.proj.": ".wo.",
    ".attn.": ".wqkv.",
    "vision_tower.layers.": "vision_tower.blocks.",
}
_FIXED_IN_VISION: Mapping[str, Sequence[Any]] = {
    "merge_type": ["sd2_tpool"],
    "mm_projector_type": ["patchmerger"],
    "projector_hidden_act": ["gelu"],
    "pos_emb_type": ["divided_fixed"],
    "pos_emb_interpolation_mode": ["bicubic"],
    "norm_type": ["layernorm"],
    "mlp_type": ["mlp2"],
    "activation_func": ["gelu_pytorch_tanh"],
}


class KimiK25(DeepseekV3):
    """DeepSeek-V3 with the MoonViT vision encoder."""

    renames: ClassVar[Mapping[str, str]] = {
        **DeepseekV3.renames,
        "^model.language_model.": "model.",
        "^model.vision_tower.": "vision_tower.",
        "^model.mm_projector.": "mm_projector.",
        "^language_model.": "",
        "^model.blocks.": "model.layers.",
        "^blocks.": "model.layers.",
        "^vision_tower.": "vision_encoder.",
        "^vision_encoder.encoder.": "vision_encoder.",
        "^vision_encoder.final_layernorm.": "vision_encoder.norm.",
        ".patch_embed.proj.": ".patches.",
        ".patch_embed.pos_emb.weight": ".positions",
        ".patch_embed.pos_emb.position_embeddings": ".positions",
        ".norm0.": ".norm.",
        ".norm1.": ".mlp.norm.",
        ".wqkv.": ".qkv.",
        ".wo.": ".out.",
        ".fc0.": ".up.",
        ".fc1.": ".down.",
        "^mm_projector.": "vision_encoder.merger.",
        ".pre_norm.": ".norm.",
        ".proj.0.": ".up.",
        ".proj.2.": ".down.",
        ".merger.in_proj.": ".merger.up.",
        ".merger.out_proj.": ".merger.down.",
    }

    def own_name(self, stored_name: str) -> str:
        if "vision_tower." in stored_name and ".encoder." not in stored_name:
            stored_name = replace_parts(stored_name, _BLOCK_RENAMES)
        return super().own_name(stored_name)

    def build_vision_encoder(self, whole: Config, context: Context) -> VisionEncoder | None:
        if not whole.has("vision_config"):
            return None
        vision = whole.section("vision_config")
        vision.require(_FIXED_IN_VISION)

        def size(key: str) -> int:
            """As released, or as transformers spells it."""
            return vision.integer(vision.first_of(f"vt_{key}", f"init_{key}", key))

        merge = vision.integers("merge_kernel_size", [2, 2])
        if len(merge) != 2 or 0 in merge:
            raise vision.invalid("merge_kernel_size", "must be a height and a width")
        merge_height, merge_width = merge
        shape = VisionShape(
            hidden_size=size("hidden_size"),
            num_heads=size("num_attention_heads"),
            intermediate_size=size("intermediate_size"),
            num_layers=size("num_hidden_layers"),
            patch=(3, size("patch_size"), size("patch_size")),
            merge=(merge_height, merge_width),
            position_table=(size("pos_emb_height"), size("pos_emb_width")),
            epsilon=1e-5,
            merger_epsilon=vision.number("projector_ln_eps", whole.number("projection_layer_norm_eps", 1e-5)),
        )
        return NativeResolutionEncoder(vision, context, shape, self.hidden_size, style="rows")
