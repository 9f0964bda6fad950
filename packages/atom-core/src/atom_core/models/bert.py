"""BERT (Devlin et al., 2019), and RoBERTa and XLM-RoBERTa (Liu et al., 2019; Conneau et al., 2020)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values
from atom_core.checkpoint.gguf.pooling import CLASSIFIER
from atom_core.checkpoint.gguf.restoring import change_each, matching, reshaped
from atom_core.errors import cannot_load
from atom_core.layers.context import Context
from atom_core.layers.encoder import Encoder
from atom_core.layers.pooling import Classifier, LinearClassifier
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
        return LinearClassifier(config, context, has_dense=True)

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


def _bert_config(keys: Keys) -> Values:
    """The converter cuts off the positions before RoBERTa's first, which leaves a BERT."""
    tensors = keys.header.tensors
    if missing := [name for name in ("token_embd.weight", "token_types.weight") if name not in tensors]:
        raise cannot_load(f"{keys.header.path} lacks {missing[0]}, so it is neither a BERT nor a RoBERTa")
    if CLASSIFIER in tensors and "cls.weight" not in tensors:
        raise cannot_load(
            f"{keys.header.path} lacks the pooler that its classifier reads: llama.cpp's converter drops BERT's",
            "Use the model's safetensors checkpoint.",
        )
    num_heads = keys.integer("attention.head_count")
    keys.require("attention.head_count_kv", num_heads)
    keys.require("attention.causal", False)
    token_types = tensors["token_types.weight"].shape
    return {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "type_vocab_size": token_types[0] if len(token_types) > 1 else 1,
        "num_hidden_layers": keys.integer("block_count"),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_attention_heads": num_heads,
        "max_position_embeddings": keys.integer("context_length"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }


def _restore_bert(tensors: Tensors, config: Values) -> None:
    shape = (config["type_vocab_size"], config["hidden_size"])  # llama.cpp's quantizer drops an axis of size 1
    change_each(tensors, "token_type_embeddings", lambda table: reshaped(table, shape))
    for name in matching(tensors, r"\.self_attn\..*"):
        tensors[name.replace(".self_attn.", ".")] = tensors.pop(name)


GGUF = GgufMapping(
    _bert_config,
    in_layers={
        "attn_output_norm": "attention_norm.{}",
        "ffn_up": "up_proj.{}",
        "ffn_down": "down_proj.{}",
        "layer_output_norm": "mlp_norm.{}",
    },
    outside_layers={
        "token_embd_norm": "model.norm.{}",
        "token_types.weight": "model.token_type_embeddings",
        "position_embd.weight": "model.position_embeddings",
    },
    restore=_restore_bert,
)
"""llama.cpp calls RoBERTa and XLM-RoBERTa by this name too."""
