from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Routing
from atom_core.layers.attention import Attention, head_width
from atom_core.layers.context import Context
from atom_core.layers.delta_net import DeltaNet
from atom_core.layers.moe import MoE
from atom_core.layers.norm import OffsetRMSNorm
from atom_core.layers.rope import MultiAxisRope, Rope
from atom_core.layers.vision import Tower, TowerShape
from atom_core.models.llama import Llama


class Qwen3Next(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        "attn_output_gate": [True],
        "output_gate_type": ["silu", "swish"],
        "linear_allow_neg_eigval": [False],
    }
    renames: ClassVar[Mapping[str, str]] = {".linear_attn.": ".self_attn.", ".shared_expert.": ".shared_experts."}
    head_renames: ClassVar[Mapping[str, str]] = {
        "^mtp.layers.0.": "mtp.",
        "^mtp.": "mtp.{}.",
        ".fc.": ".eh_proj.",
        ".pre_fc_norm_embedding.": ".enorm.",
        ".pre_fc_norm_hidden.": ".hnorm.",
    }
    head_kinds: ClassVar[Mapping[str, str]] = {"layer_types": "full_attention"}
    norm = OffsetRMSNorm
    stored_by_head = True

    def rope(self, config: Config, context: Context) -> Rope:
        return Rope(config, context, head_width(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        kinds, recurs = (
            ("full_attention", "linear_attention"),
            (layer + 1) % config.integer("full_attention_interval", 4) > 0,
        )
        if config.per_layer("layer_types", layer, kinds, kinds[recurs]) == "linear_attention":
            return DeltaNet(config, context, self.stored_by_head)
        bias = config.flag("attention_bias", False)
        return Attention(config, context, qkv_bias=bias, output_bias=bias, qk_norm="head", gated=True, norm=self.norm)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if layer in config.integers("mlp_only_layers", []) or (layer + 1) % config.integer("decoder_sparse_step", 1):
            return super().mlp(config, context, layer)
        routing, shared = (
            Routing(renormalize=config.flag("norm_topk_prob", True)),
            config.integer("shared_expert_intermediate_size"),
        )
        return MoE(
            config, context, routing, config.integer("moe_intermediate_size"), shared_width=shared, shared_gate=True
        )

    def draft_layers(self, config: Config) -> int:
        return config.integer(config.first_of("mtp_num_hidden_layers", "num_nextn_predict_layers"), 1, minimum=0)


class Qwen35Moe(Qwen3Next):
    renames: ClassVar[Mapping[str, str]] = {
        **Qwen3Next.renames,
        "^language_model.model.": "model.",
        "^language_model.": "",
        ".language_model.": ".",
        "^visual.": "tower.",
        "^model.visual.": "tower.",
        ".patch_embed.proj.": ".patches.",
        ".pos_embed.weight": ".positions",
        ".norm1.": ".norm.",
        ".norm2.": ".mlp.norm.",
        ".attn.qkv.": ".qkv.",
        ".attn.proj.": ".out.",
        ".linear_fc1.": ".up.",
        ".linear_fc2.": ".down.",
    }
    position_axes = (3,)
    stored_by_head = False

    def rope(self, config: Config, context: Context) -> Rope:
        return MultiAxisRope(config, context, head_width(config))

    def build_tower(self, whole: Config, context: Context) -> Tower | None:
        if not whole.has("vision_config"):
            return None
        vision = whole.section("vision_config")
        if vision.integers("deepstack_visual_indexes", []):
            raise vision.invalid("deepstack_visual_indexes", "this architecture feeds images only to its first layer")
        width, heads, inner, layers = map(vision.integer, ("hidden_size", "num_heads", "intermediate_size", "depth"))
        side, merge = vision.integer("patch_size"), vision.integer("spatial_merge_size")
        patch = (vision.integer("in_channels", 3), vision.integer("temporal_patch_size"), side, side)
        shape = TowerShape(width, heads, inner, layers, patch, (merge, merge), 1e-6, 1e-6)
        return Tower(vision, context, shape, self.hidden_size, [vision.integer("num_position_embeddings")], "blocks")


class Qwen35(Qwen35Moe):
    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return Llama.mlp(self, config, context, layer)
