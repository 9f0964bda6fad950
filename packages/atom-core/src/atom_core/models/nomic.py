"""Nomic Embed's encoder (Nussbaum et al., 2024)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import encoders, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.attention.gqa import MergedAttention, head_dim_of
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.mlp import GatedMLP
from atom_core.models.base.encoder_model import CLASSIFIER_RENAMES, EMBEDDING_RENAMES, POOLER_RENAMES, EncoderModel

# The remote code has these switches. The released dense models leave them as transformers' own code has them.
_REMOTE_SWITCHES: Mapping[str, Sequence[Any]] = {
    "activation_function": ["swiglu"],
    "rotary_emb_fraction": [1.0],
    "rotary_emb_scale_base": [{}],
    "moe_every_n_layers": [0],
    "num_heads_kv": [{}],
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), (False,)),
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), (False,)),
}


class NomicBert(EncoderModel):
    """BERT with RoPE and SwiGLU, and with no bias in its layers' projections."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 2048,
        "type_vocab_size": 2,
        "rope_theta": 1000.0,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {**EncoderModel.fixed, **_REMOTE_SWITCHES}
    spellings: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "layer_norm_eps": "layer_norm_epsilon",
        "max_position_embeddings": "max_trained_positions",
        "rope_theta": "rotary_emb_base",
    }
    renames: ClassVar[Mapping[str, str]] = {
        "^nomic_bert.": "",
        "^bert.": "",
        "^emb_ln.": "model.norm.",
        **EMBEDDING_RENAMES,
        "^encoder.layers.": "model.layers.",
        ".attn.Wqkv.": ".self_attn.qkv_proj.",
        ".attn.out_proj.": ".self_attn.o_proj.",
        ".norm1.": ".attention_norm.",
        ".fc11.": ".up_proj.",
        ".fc12.": ".gate_proj.",
        ".fc2.": ".down_proj.",
        ".norm2.": ".mlp_norm.",
        **CLASSIFIER_RENAMES,
        **POOLER_RENAMES,
    }

    def rope(self, config: Config, context: Context) -> nn.Module:
        # That factor acts only beyond the trained length.
        trained = config.integer("max_trained_positions", 2048)
        if config.has("rotary_scaling_factor") and config.integer("max_position_embeddings") > trained:
            raise config.invalid("rotary_scaling_factor", f"ATOM takes it only for up to {trained} positions")
        return Rope(config, context, head_dim_of(config))

    def attention(self, config: Config, context: Context) -> nn.Module:
        return MergedAttention(config, context)

    def mlp(self, config: Config, context: Context) -> nn.Module:
        return GatedMLP(config, context, config.integer("intermediate_size"))


def _gguf_config(keys: Keys) -> Values:
    return encoders.encoder(keys, "NomicBert", "nomic_bert") | {"rope_parameters": settings.rope(keys)}


GGUF = GgufMapping(
    _gguf_config,
    {**encoders.POST_NORMS, "attn_qkv": "self_attn.qkv_proj.{}"},
    encoders.EMBEDDINGS,
    encoders.restore_token_types,
)
