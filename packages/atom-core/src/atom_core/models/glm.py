"""GLM-4.5, GLM-4.7-Flash and GLM-5."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gguf import ExpertGatingFuncType
from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import omissions, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.attention.gqa import Attention, head_dim_of
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.norm import RMSNorm
from atom_core.models.deepseek import (
    GGUF_HEAD,
    GGUF_INDEXER,
    DeepseekMoe,
    DeepseekV3,
    DeepseekV32,
    gguf_moe,
    gguf_sparse_config,
)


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


def _glm4_moe_config(keys: Keys) -> Values:
    keys.require("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    values = settings.partly_rotated(keys, gguf_moe(keys, *omissions.stated_expert_groups(keys)))
    own = {
        "attention_bias": settings.has_query_bias(keys),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in keys.header.tensors,
    }
    return settings.model("Glm4Moe", "glm4_moe") | values | own


def _glm_dsa_config(keys: Keys) -> Values:
    values = gguf_sparse_config(keys) | settings.model("GlmMoeDsa", "glm_moe_dsa")
    # The first files of GLM-5.2, which its context tells from GLM-5, do not list the layers that share a selection.
    shares = values["max_position_embeddings"] >= 2**20
    released = [not shares or layer < 2 or layer % 4 == 2 for layer in range(values["num_hidden_layers"])]
    has_indexer = keys.per_layer("attention.indexer.types", bool, released)
    return values | {"indexer_types": ["full" if one else "shared" for one in has_indexer]}


GLM4_MOE_GGUF = GgufMapping(_glm4_moe_config, settings.POST_NORMS | GGUF_HEAD)
GLM_DSA_GGUF = GgufMapping(_glm_dsa_config, GGUF_HEAD | GGUF_INDEXER)
