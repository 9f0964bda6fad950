from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.errors import UnsupportedError
from atom_core.layers.attention import Attention, head_width
from atom_core.layers.context import Context
from atom_core.layers.mla import Indexer, LatentAttention
from atom_core.layers.rope import Rope
from atom_core.models.deepseek import DeepseekMoe, DeepseekV3


class Glm4Moe(DeepseekMoe):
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
        return Rope(config, context, head_width(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        norm = config.flag("use_qk_norm", False)
        return Attention(
            config, context, qkv_bias=config.flag("attention_bias", False), qk_norm="head" if norm else None
        )


class GlmMoeDsa(DeepseekV3):
    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV3.defaults,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "n_group": 1,
        "topk_group": 1,
    }

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        if not _shares_selection(config, layer):
            indexer = Indexer(config, context, config.flag("indexer_rope_interleave", True))
            return LatentAttention(config, context, sparse=True, indexer=indexer)
        if layer == context.groups.own_layers(config.integer("num_hidden_layers")).start:
            raise UnsupportedError(
                f"Layer {layer} reuses an earlier layer's selection, so no pipeline stage can begin there."
            )
        return LatentAttention(config, context, sparse=True)


def _shares_selection(config: Config, layer: int) -> bool:
    if not config.has("indexer_types") and isinstance(pattern := config.values.get("index_topk_pattern"), str):
        return pattern[layer : layer + 1] == "S"
    since = max(layer + 1 - config.integer("index_skip_topk_offset", 2, minimum=0), 0)
    default = "shared" if since % max(config.integer("index_topk_freq", 1, minimum=0), 1) else "full"
    return (
        config.per_layer(config.first_of("indexer_types", "index_topk_pattern"), layer, ("full", "shared"), default)
        == "shared"
    )
