"""GLM-4.5, GLM-4.7-Flash and GLM-5."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import Attention, head_dim_of
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.norm import RMSNorm
from atom_core.models.deepseek import DeepseekMoe, DeepseekV3, DeepseekV32


class Glm4Moe(DeepseekMoe):
    """DeepSeek-V3's experts behind ordinary attention with partial RoPE."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }

    def rope(self, config: Config, context: Context) -> Rope:
        return Rope(config, context, head_dim_of(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        qk_norm = RMSNorm if config.flag("use_qk_norm", False) else None
        return Attention(config, context, qkv_bias=config.flag("attention_bias", False), qk_norm=qk_norm)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash: DeepSeek-V3 with one group of experts."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV3.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    }


class GlmMoeDsa(DeepseekV32):
    """GLM-5: DeepSeek-V3.2 whose indexer rotates interleaved pairs."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV32.defaults,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "n_group": 1,
        "topk_group": 1,
        "indexer_rope_interleave": True,
    }
