"""The language model of Llama 4."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.arguments import Growth
from atom_core.layers.attention.gqa import head_dim_of
from atom_core.layers.attention.rope import Rope, RopeNames, RopeSet
from atom_core.layers.context import Context
from atom_core.layers.mlp import GatedMLP
from atom_core.models.base.family import LLAVA_RENAMES
from atom_core.models.llama import Llama
from atom_core.models.llama4.attention import Llama4Attention, QueryGrowth
from atom_core.models.llama4.moe import InputWeightedMoE
from atom_core.models.smollm import has_rope


class Llama4(Llama):
    """Layers with RoPE attend within chunks. The others see everything, with queries that grow with their position."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e5,
        "attention_chunk_size": 8192,
        "num_experts_per_tok": 1,
        "num_local_experts": 16,
    }
    renames: ClassVar[Mapping[str, str]] = {
        ".feed_forward.": ".mlp.",
        ".router.": ".gate.",
        ".shared_expert.": ".shared_experts.",
    }

    def rope(self, config: Config, context: Context) -> nn.Module:
        head_dim = head_dim_of(config)
        rope = Rope(config, context, head_dim)
        # Its norm follows the rotation, and only one that keeps lengths may change places with it.
        if rope.scale != 1 and config.flag("use_qk_norm", True):
            raise config.invalid("use_qk_norm", "ATOM does not support it with a RoPE that scales queries and keys")
        growth = Growth(config.number("attn_scale", 0.1, allow_zero=True), config.integer("floor_scale", 8192))
        return RopeSet({"rotating": rope, "growing": QueryGrowth(context, head_dim, growth)})

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        rotates = has_rope(config, layer)
        default = "chunked_attention" if rotates and config.has("attention_chunk_size") else "full_attention"
        chunked = (
            config.per_layer("layer_types", layer, ("full_attention", "chunked_attention"), default) != "full_attention"
        )
        return Llama4Attention(
            config,
            context,
            chunk_size=config.integer("attention_chunk_size") if chunked else None,
            rope=RopeNames("rotating", "rotating") if rotates else _grows(config) and RopeNames("growing", keys=None),
            has_qk_norm=rotates and config.flag("use_qk_norm", True),
        )

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        interval = config.integer("interleave_moe_layer_step", 1, minimum=0)  # 0 in a dense model
        by_interval = list(range(interval - 1, self.num_layers, interval)) if interval else []
        if layer in config.integers("moe_layers", by_interval):
            return InputWeightedMoE(config, context, config.integer("intermediate_size"))
        return GatedMLP(config, context, config.integer("intermediate_size_mlp", 16384))


class Llama4TextOnly(Llama4):
    """Llama 4, stored beside a vision encoder that is not loaded."""

    renames: ClassVar[Mapping[str, str]] = {**LLAVA_RENAMES, **Llama4.renames, "^vision_model.": "vision_encoder."}
    lacks_vision_encoder = True


def _grows(config: Config) -> bool:
    key = "attn_temperature_tuning"
    # The first releases turn it on with a 4.
    return bool(config.integer(key, minimum=0)) if type(config.values.get(key)) is int else config.flag(key, True)
