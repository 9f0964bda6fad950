"""BERT (Devlin et al., 2019), and RoBERTa and XLM-RoBERTa (Liu et al., 2019; Conneau et al., 2020)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.encoder import Encoder
from atom_core.layers.pooling import Classifier
from atom_core.models.base.language_model import LanguageModel


class Bert(LanguageModel):
    """An encoder, whose classifier reads the first token."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        "hidden_act": ["gelu"],
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
        "is_causal": [False],
        "add_cross_attention": [False],
    }
    renames: ClassVar[Mapping[str, str]] = {
        "^bert.": "",
        "^roberta.": "",
        ".gamma$": ".weight",
        ".beta$": ".bias",
        "^embeddings.word_embeddings.": "model.embed_tokens.",
        "^embeddings.LayerNorm.": "model.norm.",
        "_embeddings.weight$": "_embeddings",
        "^embeddings.": "model.",
        "^encoder.layer.": "model.layers.",
        ".attention.self.query.": ".q_proj.",
        ".attention.self.key.": ".k_proj.",
        ".attention.self.value.": ".v_proj.",
        ".attention.output.dense.": ".o_proj.",
        ".attention.output.LayerNorm.": ".attention_norm.",
        ".intermediate.dense.": ".up_proj.",
        ".output.dense.": ".down_proj.",
        ".output.LayerNorm.": ".mlp_norm.",
        "^classifier.weight$": "classifier.out_proj.weight",
        "^classifier.bias$": "classifier.out_proj.bias",
        "^pooler.dense.": "classifier.dense.",
    }
    default_pooling = "first"

    def build_decoder(self, config: Config, context: Context) -> Encoder:
        return Encoder(config, context)

    def build_classifier(self, config: Config, context: Context) -> Classifier:
        return Classifier(config, context, has_dense=True)

    def unused_tensors(self, config: Config) -> list[str]:
        """Two constant buffers, the heads of pretraining, and the pooler where no classifier follows it."""
        unused = [r"model\.(position|token_type)_ids", r"cls\..*", r"pooler\..*"]
        return unused if self.classifier else [*unused, r"classifier\.dense\..*"]


class Roberta(Bert):
    """Positions start after the padding token's id, and the classifier has a dense layer of its own."""

    defaults: ClassVar[Mapping[str, Any]] = {**Bert.defaults, "pad_token_id": 1}
    renames: ClassVar[Mapping[str, str]] = {old: new for old, new in Bert.renames.items() if "pooler" not in old}

    def build_decoder(self, config: Config, context: Context) -> Encoder:
        return Encoder(config, context, padding_id=config.integer("pad_token_id", minimum=0))
