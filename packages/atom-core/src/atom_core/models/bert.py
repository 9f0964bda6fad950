"""BERT (Devlin et al., 2019), RoBERTa and XLM-RoBERTa (Liu et al., 2019), and DistilBERT (Sanh et al., 2019)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import encoders
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.checkpoint.gguf.pooling import CLASSIFIER
from atom_core.errors import cannot_load
from atom_core.models.base.encoder_model import CLASSIFIER_RENAMES, EMBEDDING_RENAMES, POOLER_RENAMES, EncoderModel

LAYER_RENAMES = {
    "^encoder.layer.": "model.layers.",
    ".attention.self.query.": ".self_attn.q_proj.",
    ".attention.self.key.": ".self_attn.k_proj.",
    ".attention.self.value.": ".self_attn.v_proj.",
    ".attention.output.dense.": ".self_attn.o_proj.",
    ".attention.output.LayerNorm.": ".attention_norm.",
    ".intermediate.dense.": ".mlp.up_proj.",
    ".output.dense.": ".mlp.down_proj.",
    ".output.LayerNorm.": ".mlp_norm.",
}
_RENAMES = {"^bert.": "", "^roberta.": "", **EMBEDDING_RENAMES, **LAYER_RENAMES, **CLASSIFIER_RENAMES}


class Bert(EncoderModel):
    """Learned positions, two types of token, and a classifier that reads the pooler."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        **EncoderModel.fixed,
        "hidden_act": ["gelu"],
        "position_embedding_type": ["absolute"],
    }
    renames: ClassVar[Mapping[str, str]] = _RENAMES | POOLER_RENAMES


class Roberta(Bert):
    """Positions start after the padding token's id, and the classifier has a dense layer of its own."""

    defaults: ClassVar[Mapping[str, Any]] = {**Bert.defaults, "pad_token_id": 1}
    renames: ClassVar[Mapping[str, str]] = _RENAMES

    def padding_id(self, config: Config) -> int:
        return config.integer("pad_token_id", minimum=0)


class DistilBert(EncoderModel):
    """BERT under other names, with no types of token, and with a ReLU in its classifier."""

    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 512}
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {**EncoderModel.fixed, "activation": ["gelu"]}
    spellings: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    renames: ClassVar[Mapping[str, str]] = {
        "^distilbert.": "",
        **EMBEDDING_RENAMES,
        "^transformer.layer.": "model.layers.",
        ".attention.out_lin.": ".self_attn.o_proj.",
        **{f".attention.{letter}_lin.": f".self_attn.{letter}_proj." for letter in "qkv"},
        ".sa_layer_norm.": ".attention_norm.",
        ".ffn.lin1.": ".mlp.up_proj.",
        ".ffn.lin2.": ".mlp.down_proj.",
        ".output_layer_norm.": ".mlp_norm.",
        **CLASSIFIER_RENAMES,
        "^pre_classifier.": "classifier.dense.",
    }
    head_activation = "relu"

    def with_defaults(self, config: Config) -> Config:
        """transformers reads neither of these two from the config."""
        return super().with_defaults(config).with_values({"layer_norm_eps": 1e-12, "type_vocab_size": 0})

    def unused_tensors(self, config: Config) -> list[str]:
        return [*super().unused_tensors(config), r"vocab_(transform|layer_norm|projector)\..*"]


def _bert_config(keys: Keys) -> Values:
    """The converter cuts off the positions before RoBERTa's first, which leaves a BERT."""
    tensors = keys.header.tensors
    if CLASSIFIER in tensors and "cls.weight" not in tensors:
        raise cannot_load(
            f"{keys.header.path} lacks the pooler that its classifier reads: llama.cpp's converter drops BERT's",
            "Use the model's safetensors checkpoint.",
        )
    if encoders.TOKEN_TYPES in tensors:
        return encoders.encoder(keys, "Bert", "bert")
    values = encoders.encoder(keys, "DistilBert", "distilbert")
    return values | {key: values[usual] for usual, key in DistilBert.spellings.items()}


GGUF = GgufMapping(_bert_config, encoders.POST_NORMS, encoders.EMBEDDINGS, encoders.restore_token_types)
"""llama.cpp calls RoBERTa, XLM-RoBERTa and DistilBERT by this name too."""
