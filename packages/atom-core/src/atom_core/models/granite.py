"""IBM's Granite 3, dense and with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.context import Context
from atom_core.layers.decoder import Multipliers
from atom_core.layers.moe.layer import MoE
from atom_core.models.llama import Llama


class Granite(Llama):
    """Llama with constant multipliers on embeddings, updates, scores and logits."""

    def multipliers(self, config: Config) -> Multipliers:
        return Multipliers(
            embeddings=config.number("embedding_multiplier", 1.0),
            updates=config.number("residual_multiplier", 1.0),
            logits=1 / config.number("logits_scaling", 1.0),
        )

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        scale = config.number("attention_multiplier", 1.0)
        return Attention(config, context, qkv_bias=bias, output_bias=bias, scale=scale)


class GraniteMoe(Granite):
    """Granite with experts, weighted by a softmax over the chosen ones."""

    defaults: ClassVar[Mapping[str, Any]] = {**Llama.defaults, "num_experts_per_tok": 2}
    renames: ClassVar[Mapping[str, str]] = {
        ".block_sparse_moe.": ".mlp.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
    }

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return MoE(config, context, Routing(), config.integer("intermediate_size"))


def _granite_config(keys: Keys) -> Values:
    keys.require("rope.scaling.finetuned", True)  # here false means no RoPE at all
    # A dense Granite 4 has the keys of its hybrid relatives, and none of their tensors.
    keys.ignore("expert_shared_feed_forward_length")
    keys.ignore("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")
    attention = settings.paired_channels(keys)
    if keys.integer("expert_count", 0):
        family = settings.model("GraniteMoe", "granitemoe") | settings.experts(keys, "num_local_experts")
    else:
        keys.require("expert_used_count", 0)
        family = settings.model("Granite", "granite")
    return settings.decoder(keys) | family | attention | gguf_multipliers(keys, attention["head_dim"])


def gguf_multipliers(keys: Keys, head_dim: int) -> Values:
    """Those of every Granite."""
    return {
        "attention_multiplier": keys.number("attention.scale", 0.0) or max(1, head_dim) ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": keys.number("logit_scale"),
    }


GGUF = GgufMapping(_granite_config)
