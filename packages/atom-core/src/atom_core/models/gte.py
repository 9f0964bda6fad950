"""The encoder of GTE v1.5 and mGTE (Zhang et al., 2024), which its remote code calls NewModel."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import MergedAttention, head_dim_of
from atom_core.layers.attention.rope import Rope, rope_parameters
from atom_core.layers.context import Context
from atom_core.layers.encoder import MergedGluMLP
from atom_core.models.base.encoder_model import CLASSIFIER_RENAMES, EMBEDDING_RENAMES, POOLER_RENAMES, EncoderModel


class Gte(EncoderModel):
    """BERT with RoPE and GeGLU."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 8192,
        "type_vocab_size": 1,
        "rope_theta": 160000.0,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        **EncoderModel.fixed,
        "hidden_act": ["gelu"],
        "position_embedding_type": ["rope"],
        "layer_norm_type": ["layer_norm"],
        "logn_attention_scale": [False],
        "pack_qkv": [True],
    }
    renames: ClassVar[Mapping[str, str]] = {
        "^gte.": "",
        "^new.": "",
        **EMBEDDING_RENAMES,
        "^encoder.layer.": "model.layers.",
        ".attention.": ".self_attn.",
        ".attn_ln.": ".attention_norm.",
        ".up_gate_proj.": ".merged_proj.",
        ".mlp_ln.": ".mlp_norm.",
        **CLASSIFIER_RENAMES,
        **POOLER_RENAMES,
    }

    def rope(self, config: Config, context: Context) -> nn.Module:
        """The remote code's type "ntk" multiplies the base by its factor, and also slows all frequencies alike."""
        head_dim = head_dim_of(config)
        parameters = rope_parameters(config)
        if parameters.text(parameters.first_of("rope_type", "type"), "default") == "ntk":
            parameters.require({"mixed_b": [{}]})
            factor = parameters.number("factor")
            theta = parameters.number("rope_theta") * factor
            linear = {"rope_type": "linear", "rope_theta": theta, "factor": factor ** (2 / head_dim)}
            config = config.with_values({"rope_parameters": linear, "rope_scaling": None})
        return Rope(config, context, head_dim)

    def attention(self, config: Config, context: Context) -> nn.Module:
        return MergedAttention(config, context, qkv_bias=True, output_bias=True)

    def mlp(self, config: Config, context: Context) -> nn.Module:
        return MergedGluMLP(config, context, "gelu", gate_first=False, biases=(False, True))

    def unused_tensors(self, config: Config) -> list[str]:
        """mGTE's embedder also stores the head that weighs tokens for its sparse embeddings."""
        unused = super().unused_tensors(config)
        return unused if self.classifier else [*unused, r"classifier\.out_proj\..*"]
