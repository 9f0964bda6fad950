"""OpenAI's GPT-OSS."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.attention.gqa import Attention, layer_window
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.mlp import require_silu
from atom_core.layers.moe.layer import MoE
from atom_core.models.llama import Llama

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class SinkAttention(Attention):
    """Each head's softmax also has a learned score, which brings no value."""

    def __init__(self, config: Config, context: Context, bias: bool, window: int | None) -> None:
        super().__init__(config, context, qkv_bias=bias, output_bias=bias, window=window)
        self.require_causal(config)
        self.sinks = declare_weight(self.num_heads)

    def shard(self, materializer: Materializer) -> None:
        super().shard(materializer)
        shard_parameter(self, "sinks", materializer, self.local_heads)


class GptOss(Llama):
    """Attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "num_experts_per_tok": 4,
    }
    renames: ClassVar[Mapping[str, str]] = {".router.": ".gate."}

    def rope(self, config: Config, context: Context) -> nn.Module | None:
        if not config.has("rope_parameters") and not config.has("rope_scaling"):
            config = config.with_values({"rope_parameters": _DEFAULT_ROPE})
        return super().rope(config, context)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", True)
        window = layer_window(config, layer, slides_by_default=layer % 2 == 0)
        return SinkAttention(config, context, bias, window)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        require_silu(config)
        alpha = config.number(config.first_of("swiglu_alpha", "hidden_act_alpha"), 1.702)
        activation = Activation(alpha, config.number("swiglu_limit", 7.0), up_offset=1.0)
        intermediate_size = config.integer("intermediate_size")
        return MoE(
            config,
            context,
            Routing(),
            intermediate_size,
            activation=activation,
            gpt_oss_layout=True,
            stacks="inputs first",
        )


def _gguf_config(keys: Keys) -> Values:
    values = settings.model("GptOss", "gpt_oss") | settings.decoder(keys) | settings.grouped_query(keys)
    if values["rope_parameters"]["rope_type"] == "yarn":  # the first files lack the key
        values["rope_parameters"]["truncate"] = keys.flag("rope.scaling.yarn_truncate", False)
    own = {
        "intermediate_size": keys.integer("expert_feed_forward_length"),
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": settings.layer_types(keys, period=2),
        "attention_bias": settings.has_query_bias(keys),
    }
    return values | settings.experts(keys, "num_local_experts") | own


GGUF = GgufMapping(_gguf_config, {**settings.POST_NORMS, "attn_sinks.weight": "self_attn.sinks"})
