"""IBM's Granite 4: mostly Mamba-2, with some attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import recurrent, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.checkpoint.plan import replace_parts
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.context import Context
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.layer import MoE
from atom_core.layers.recurrent.mamba import Mamba2, MambaOptions
from atom_core.models.granite import Granite, GraniteMoe, gguf_multipliers

_MAMBA_KINDS = ("mamba", "linear_attention")
_IN_HALVES_KEY = "gguf_mlp_in_halves"
"""By which the GGUF reader says that the shared MLP's gate is stored apart."""


class GraniteHybrid(Granite):
    """Every layer has a shared MLP, and perhaps experts beside it. The hybrids have no RoPE, and the others have."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **GraniteMoe.defaults,
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
    }
    renames: ClassVar[Mapping[str, str]] = {
        ".mamba.": ".self_attn.",
        ".shared_mlp.input_linear.": ".shared_mlp.gate_up_proj.",
        ".shared_mlp.output_linear.": ".shared_mlp.down_proj.",
        **GraniteMoe.renames,
    }

    def own_name(self, stored_name: str) -> str:
        shared_mlp = ".mlp.shared_experts." if _has_experts(self._config) else ".mlp."
        return replace_parts(super().own_name(stored_name), {".shared_mlp.": shared_mlp})

    def rope(self, config: Config, context: Context) -> nn.Module | None:
        return super().rope(config, context) if _has_rope(config) else None

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        kinds = (*_MAMBA_KINDS, "attention", "full_attention")
        if config.per_layer("layer_types", layer, kinds, "mamba") in _MAMBA_KINDS:
            return Mamba2(config, context, config.integer("mamba_expand", 2) * self.hidden_size, MambaOptions())
        bias = config.flag("attention_bias", False)
        scale = config.number("attention_multiplier", 1.0)
        return Attention(config, context, qkv_bias=bias, output_bias=bias, scale=scale, rope=_has_rope(config))

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        merged = not config.flag(_IN_HALVES_KEY, False)
        shared = GatedMLP(config, context, config.integer("shared_intermediate_size"), merged=merged)
        if not _has_experts(config):
            return shared
        moe = MoE(config, context, Routing(), config.integer("intermediate_size"))
        moe.shared_experts = shared
        return moe


def _has_experts(config: Config) -> bool:
    return config.integer("num_local_experts", 0, minimum=0) > 0


def _has_rope(config: Config) -> bool:
    config.require({"position_embedding_type": ["rope", "nope"]})
    return config.text("position_embedding_type", "nope") == "rope"


def _granite_hybrid_config(keys: Keys) -> Values:
    attention = settings.paired_channels(keys)
    values = settings.decoder(keys) | attention | gguf_multipliers(keys, attention["head_dim"])
    return {
        **values,
        **settings.model("GraniteMoeHybrid", "granitemoehybrid"),
        **recurrent.mamba_sizes(keys),
        _IN_HALVES_KEY: True,
        "layer_types": ["mamba" if is_mamba else "attention" for is_mamba in recurrent.layers_with(keys, "ssm_a")],
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": keys.integer("expert_count", 0),
        "num_experts_per_tok": keys.integer("expert_used_count", 0),
        "shared_intermediate_size": keys.integer("expert_shared_feed_forward_length", values["intermediate_size"]),
    }


GGUF = GgufMapping(_granite_hybrid_config, recurrent.mamba_names("self_attn"), restore=recurrent.restore_mamba)
