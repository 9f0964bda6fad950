"""Qwen3-Next and Qwen3.5: hybrids in which most layers are a gated delta net."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.gqa import head_dim_of
from atom_core.layers.attention.rope import MultiAxisRope, Rope
from atom_core.layers.context import Context
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import OffsetRMSNorm
from atom_core.layers.vision.encoder import VisionEncoder
from atom_core.models.llama import Llama
from atom_core.models.qwen_next.attention import GatedAttention
from atom_core.models.qwen_next.delta_net import BY_HEAD_KEY, DeltaNet
from atom_core.models.qwen_vl.model import VISION_RENAMES, build_qwen_vision_encoder


class Qwen3Next(Llama):
    """Delta-net layers, and gated attention in every fourth. Experts have a gated shared one beside them."""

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
        return Rope(config, context, head_dim_of(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        is_full = (layer + 1) % config.integer("full_attention_interval", 4) == 0
        default = "full_attention" if is_full else "linear_attention"
        kind = config.per_layer("layer_types", layer, ("full_attention", "linear_attention"), default)
        if kind == "linear_attention":
            return DeltaNet(config, context, config.flag(BY_HEAD_KEY, self.stored_by_head))
        bias = config.flag("attention_bias", False)
        return GatedAttention(config, context, qkv_bias=bias, output_bias=bias, qk_norm=self.norm)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if layer in config.integers("mlp_only_layers", []) or (layer + 1) % config.integer("decoder_sparse_step", 1):
            return super().mlp(config, context, layer)
        return MoE(
            config,
            context,
            Routing(renormalize=config.flag("norm_topk_prob", True)),
            config.integer("moe_intermediate_size"),
            shared_intermediate_size=config.integer("shared_expert_intermediate_size"),
            shared_gate=True,
        )

    def draft_layers(self, config: Config) -> int:
        return config.integer(config.first_of("mtp_num_hidden_layers", "num_nextn_predict_layers"), 1, minimum=0)


class Qwen35Moe(Qwen3Next):
    """Qwen3-Next with a vision encoder, M-RoPE, and the delta net's projections stored apart."""

    renames: ClassVar[Mapping[str, str]] = {
        **Qwen3Next.renames,
        **VISION_RENAMES,
    }
    position_axes = (3,)
    stored_by_head = False

    def rope(self, config: Config, context: Context) -> Rope:
        return MultiAxisRope(config, context, head_dim_of(config), default_turns=[11, 11, 10])

    def build_vision_encoder(self, whole: Config, context: Context) -> VisionEncoder | None:
        whole.section("vision_config").require({"deepstack_visual_indexes": [[]]})
        return build_qwen_vision_encoder(whole, context, self.hidden_size, default_deepstack=[])


class Qwen35(Qwen35Moe):
    """The dense Qwen3.5."""

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return Llama.mlp(self, config, context, layer)
