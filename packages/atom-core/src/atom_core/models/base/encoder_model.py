"""What all families of encoders share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context
from atom_core.layers.encoder import BertAttention, Encoder, EncoderLayer, GeluMLP
from atom_core.layers.norm import LayerNorm
from atom_core.layers.pooling import Classifier, LinearClassifier
from atom_core.models.base.language_model import LanguageModel

EMBEDDING_RENAMES = {
    ".gamma$": ".weight",
    ".beta$": ".bias",
    "^embeddings.word_embeddings.": "model.embed_tokens.",
    "^embeddings.LayerNorm.": "model.norm.",
    "_embeddings.weight$": "_embeddings",
    "^embeddings.": "model.",
}
"""For embeddings that have BERT's names."""
CLASSIFIER_RENAMES = {
    "^classifier.weight$": "classifier.out_proj.weight",
    "^classifier.bias$": "classifier.out_proj.bias",
}
POOLER_RENAMES = {"^pooler.dense.": "classifier.dense."}
"""For a family whose classifier reads its pooler."""


class EncoderModel(LanguageModel):
    """BERT's layers, and a classifier that reads the first token. Relatives override `rope`, `attention` or `mlp`."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        "is_decoder": [False],
        "is_causal": [False],
        "add_cross_attention": [False],
    }
    spellings: ClassVar[Mapping[str, str]] = {}
    """The usual keys of a config, each with the family's own, which counts where the usual one is absent."""
    head_activation: ClassVar[str] = "tanh"
    """After the dense layer of a classifier of whole inputs."""
    default_pooling = "first"

    def with_defaults(self, config: Config) -> Config:
        own = {usual: key for usual, key in self.spellings.items() if config.has(key) and not config.has(usual)}
        config.used_keys.update(own.values())
        values = {usual: config.values[key] for usual, key in own.items()}
        if not config.has("is_causal"):
            values["is_causal"] = False
        return super().with_defaults(config.with_values(values))

    def build_decoder(self, config: Config, context: Context) -> Encoder:
        norm = self.norms(config, context)()
        rope = self.rope(config, context)
        return Encoder(config, context, rope, self.layers(config, context), norm, self.padding_id(config))

    def build_classifier(self, config: Config, context: Context) -> Classifier:
        return LinearClassifier(
            config, context, activation=self.head_activation if context.task == "classify" else None
        )

    def layers(self, config: Config, context: Context) -> Callable[[int], nn.Module]:
        new_norm = self.norms(config, context)
        return lambda layer: EncoderLayer(new_norm, self.attention(config, context), self.mlp(config, context))

    def norms(self, config: Config, context: Context) -> Callable[[], LayerNorm]:
        return lambda: LayerNorm(context, self.hidden_size, config.number("layer_norm_eps"))

    def rope(self, config: Config, context: Context) -> nn.Module | None:
        """None gives it a table of positions."""
        return None

    def padding_id(self, config: Config) -> int | None:
        """The one that positions start after, if they do."""
        return None

    def attention(self, config: Config, context: Context) -> nn.Module:
        return BertAttention(config, context)

    def mlp(self, config: Config, context: Context) -> nn.Module:
        return GeluMLP(config, context)

    def unused_tensors(self, config: Config) -> list[str]:
        """Two constant buffers, the heads of pretraining, and the pooler where no classifier follows it."""
        unused = [r"model\.(position|token_type)_ids", r"cls\..*", r"pooler\..*"]
        return unused if self.context.task == "classify" else [*unused, r"classifier\.dense\..*"]
