"""Kimi Linear (Kimi Team, 2025), and the language model of Kimi-K3."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.features import Feature
from atom_core.kernels.moe import SILU, Activation, Routing
from atom_core.layers.attention.mla import LatentAttention
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.mlp import GatedMLP, require_silu
from atom_core.layers.moe.latent import LatentMoE
from atom_core.layers.moe.layer import MoE
from atom_core.models.base.family import LANGUAGE_MODEL_RENAMES
from atom_core.models.kimi_linear.attention_residuals import BlendingDecoder, BlendingLayer
from atom_core.models.kimi_linear.delta_attention import KimiDeltaAttention
from atom_core.models.llama import Llama
from atom_core.models.mixtral import Mixtral

# The released keys, and those that transformers saves.
_SPELLINGS = {
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_group": "n_group",
    "moe_renormalize": "norm_topk_prob",
}


class KimiLinear(Llama):
    """Three layers of Kimi Delta Attention to one of MLA, with no RoPE at all. Kimi-K3's additions go by their keys."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1048576,
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.446,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        "mla_use_nope": [True],
        "moe_router_activation_func": ["sigmoid"],
        "moe_layer_freq": [1],
        "use_grouped_topk": [True],
        "dsa_config": [{}],
    }
    renames: ClassVar[Mapping[str, str]] = {
        **Mixtral.renames,
        ".gate.e_score_correction_bias": ".e_score_correction_bias",
        ".forget_gate.": ".",
        "_res_norm.weight": "_res.norm",
        "_res_proj.weight": "_res.proj",
    }
    head_renames: ClassVar[Mapping[str, str]] = {"^model.layers.{}.": "mtp.{}."}

    def with_defaults(self, config: Config) -> Config:
        respelled = {own: config.values[released] for released, own in _SPELLINGS.items() if config.has(released)}
        config.used_keys.update(_SPELLINGS)
        return super().with_defaults(config.with_values(respelled))

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)
        blends = config.has("attn_res_block_size")

        def new_layer(index: int) -> nn.Module:
            layer = BlendingLayer if blends else DecoderLayer
            return layer(new_norm, self.attention(config, context, index), self.mlp(config, context, index))

        if blends:
            return BlendingDecoder(config, context, new_layer, new_norm())
        return Decoder(config, context, None, new_layer, new_norm())

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        if _is_linear(config, layer):
            return KimiDeltaAttention(config, context)
        return LatentAttention(config, context, gated=config.flag("mla_use_output_gate", False))

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        activation = _activation(config, context)
        default = "dense" if layer < config.integer("first_k_dense_replace", minimum=0) else "sparse"
        if config.per_layer("mlp_layer_types", layer, ("dense", "sparse"), default) == "dense":
            return GatedMLP(config, context, config.integer("intermediate_size"), activation=activation)
        routing = Routing(
            "sigmoid",
            renormalize=config.flag("norm_topk_prob", True),
            scale=config.number("routed_scaling_factor"),
            num_groups=config.integer("n_group", 1),
            topk_groups=config.integer("topk_group", 1),
            best_per_group=2,
        )
        size = config.integer("moe_intermediate_size")
        shared_size = size * config.integer("n_shared_experts", 0, minimum=0)
        if config.has("routed_expert_hidden_size"):
            latent_size = config.integer("routed_expert_hidden_size")
            has_norm = config.flag("latent_moe_use_norm", False)
            return LatentMoE(config, context, routing, size, shared_size, activation, latent_size, has_norm)
        return MoE(
            config,
            context,
            routing,
            size,
            correction_bias=True,
            shared_intermediate_size=shared_size,
            activation=activation,
        )

    def draft_layers(self, config: Config) -> int:
        return config.integer("num_nextn_predict_layers", 0, minimum=0)


class KimiK3(KimiLinear):
    """Kimi-K3, stored beside a vision encoder that is not loaded."""

    renames: ClassVar[Mapping[str, str]] = {
        **LANGUAGE_MODEL_RENAMES,
        **KimiLinear.renames,
        "^vision_tower.": "vision_encoder.",
        "^mm_projector.": "vision_encoder.projector.",
    }
    lacks_vision_encoder = True


def _is_linear(config: Config, layer: int) -> bool:
    released = config.section("linear_attn_config")
    # The released lists count layers from 1.
    is_linear = (
        layer + 1 in released.integers("kda_layers") if released.has("kda_layers") else layer == 0 or layer % 4 > 0
    )
    kinds = ("full_attention", "linear_attention")
    return config.per_layer("layer_types", layer, kinds, kinds[is_linear]) == "linear_attention"


def _activation(config: Config, context: Context) -> Activation:
    if config.text("hidden_act", "silu") != "situ":
        require_silu(config)
        return SILU
    context.require(Feature.CAPPED_ACTIVATION, "the activation situ")
    gate_cap = config.number("activation_situ_beta", 1.0)
    return Activation(gate_cap=gate_cap, up_cap=config.number("activation_situ_linear_beta", 0.0))
