"""Liquid AI's LFM2, dense and with experts: mostly gated short convolutions, with some attention."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import recurrent, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear, MergedLinear, project, shifted
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import RMSNorm
from atom_core.layers.recurrent.layer import RecurrentLayer
from atom_core.layers.recurrent.short_conv import ShortConv
from atom_core.models.llama import Llama
from atom_core.runtime.step import Step


class _Inputs(NamedTuple):
    x: Tensor


class GatedConv(RecurrentLayer[_Inputs]):
    """C * conv(B * x), between two projections, from and to [tokens, hidden_size]."""

    def __init__(self, config: Config, context: Context) -> None:
        size = config.integer("hidden_size")
        kernel_size = config.integer("conv_L_cache", 3, minimum=2)
        bias = config.flag("conv_bias", False)
        local = context.groups.tp.channel_share(size, "channels of a convolution")
        super().__init__(context, (kernel_size - 1, len(local)))
        self.in_proj = MergedLinear(size, 3 * size, [shifted(local, part * size) for part in range(3)], bias)
        self.conv1d = ShortConv(context, size, kernel_size, [local], bias=bias, silu=False)
        self.o_proj = Linear(size, size, bias, columns=local)
        self._projected = context.buffers.named("conv_projected")

    def shard(self, materializer: Materializer) -> None:
        """It has no weights of its own."""

    def forward(self, x: Tensor, cos_sin: CosSin, step: Step) -> Tensor:
        context = self.context
        in_gates, out_gates, x = project(context, self._projected, x, self.in_proj).chunk(3, dim=1)
        context.kernels.multiply(x, in_gates)
        x = self.recur(_Inputs(x), step)
        context.kernels.multiply(x, out_gates)
        return context.sum_over_tp(project(context, context.buffers.update, x, self.o_proj))

    def run_segments(self, inputs: _Inputs, segments: Tensor) -> Tensor:
        self.conv1d(inputs.x, *self.cache.tensors, segments)
        return inputs.x


class Lfm2(Llama):
    """Llama with a norm for each query and key, and a convolution in place of most attention."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "block_ffn_dim_multiplier": 1.0,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"block_use_swiglu": [True], "hidden_act": ["silu"]}
    renames: ClassVar[Mapping[str, str]] = {
        ".conv.conv.": ".self_attn.conv1d.",
        ".conv.": ".self_attn.",
        ".out_proj.": ".o_proj.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".operator_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        "embedding_norm.": "norm.",
        ".feed_forward.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
        ".expert_bias": ".e_score_correction_bias",
    }

    def with_defaults(self, config: Config) -> Config:
        is_tied = config.flag(config.first_of("tie_embedding", "tie_word_embeddings"), True)
        values = {"rms_norm_eps": config.number("norm_eps", 1e-5), "tie_word_embeddings": is_tied}
        return super().with_defaults(config).with_values(values)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        default = "full_attention" if layer in config.integers("full_attn_idxs", [layer]) else "conv"
        if config.per_layer("layer_types", layer, ("full_attention", "conv"), default) == "conv":
            return GatedConv(config, context)
        return Attention(config, context, qk_norm=RMSNorm)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        size = config.integer(config.first_of("block_ff_dim", "intermediate_size"))
        if config.flag("block_auto_adjust_ff_dim", True):
            size = 2 * size // 3
            if config.has("block_ffn_dim_multiplier"):
                unit = config.integer("block_multiple_of", 256)
                size = -(-int(config.number("block_ffn_dim_multiplier") * size) // unit) * unit
        return GatedMLP(config, context, size)


class Lfm2Moe(Lfm2):
    """LFM2 with experts after its first layers, chosen by sigmoids."""

    defaults: ClassVar[Mapping[str, Any]] = {**Lfm2.defaults, "num_experts": 32, "num_experts_per_tok": 4}

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if layer < config.integer("num_dense_layers", 2, minimum=0):
            return GatedMLP(config, context, config.integer("intermediate_size"))
        routing = Routing("sigmoid", config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1.0))
        size = config.integer("moe_intermediate_size")
        return MoE(config, context, routing, size, correction_bias=config.flag("use_expert_bias", True))


def _common_config(keys: Keys) -> Values:
    values = settings.decoder(keys) | settings.grouped_query(keys)
    is_conv = recurrent.layers_with(keys, "shortconv.conv.weight")
    return values | {
        "norm_eps": values["rms_norm_eps"],
        "layer_types": ["conv" if one else "full_attention" for one in is_conv],
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "conv_bias": recurrent.has_tensor(keys, "shortconv.conv.bias"),
    }


def _lfm2_config(keys: Keys) -> Values:
    return settings.model("Lfm2", "lfm2") | _common_config(keys) | {"block_auto_adjust_ff_dim": False}


def _lfm2_moe_config(keys: Keys) -> Values:
    keys.require("expert_gating_func", 2)  # sigmoid
    return {
        **settings.model("Lfm2Moe", "lfm2_moe"),
        **_common_config(keys),
        **settings.experts(keys, "num_experts"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "num_dense_layers": keys.integer("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "use_expert_bias": recurrent.has_tensor(keys, "exp_probs_b.bias"),
    }


_IN_LAYERS = {
    "shortconv.conv": "self_attn.conv1d.{}",
    "shortconv.in_proj": "self_attn.in_proj.{}",
    "shortconv.out_proj": "self_attn.o_proj.{}",
}
_OUTSIDE_LAYERS = {"token_embd_norm": "model.norm.{}"}
GGUF = GgufMapping(_lfm2_config, _IN_LAYERS, _OUTSIDE_LAYERS, recurrent.restore_filters)
MOE_GGUF = GgufMapping(_lfm2_moe_config, _IN_LAYERS, _OUTSIDE_LAYERS, recurrent.restore_filters)
