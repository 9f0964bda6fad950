"""ModernBERT (Warner et al., 2024)."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from gguf import PoolingType
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import encoders, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.attention.gqa import MergedAttention, head_dim_of, layer_kind
from atom_core.layers.attention.rope import CosSin, Rope, RopeNames, RopeSet
from atom_core.layers.context import Context
from atom_core.layers.encoder import Encoder, MergedGluMLP
from atom_core.layers.norm import LayerNorm
from atom_core.layers.pooling import Classifier, LinearClassifier
from atom_core.models.base.encoder_model import CLASSIFIER_RENAMES, EncoderModel
from atom_core.runtime.step import Step

_THETA_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


class PreNormLayer(nn.Module):
    """Attention and then an MLP, each behind a norm. It updates the residual [tokens, hidden_size] in place."""

    def __init__(self, new_norm: Callable[[], LayerNorm], attention: nn.Module, mlp: nn.Module, is_first: bool) -> None:
        super().__init__()
        self.attn_norm = None if is_first else new_norm()  # the embeddings have just been normalized
        self.self_attn = attention
        self.mlp_norm = new_norm()
        self.mlp = mlp

    def forward(self, residual: Tensor, cos_sin: CosSin, step: Step) -> None:
        context = self.mlp_norm.context
        normalized = context.buffers.normalized(*residual.shape)
        x = self.attn_norm(normalized, residual) if self.attn_norm else residual
        context.kernels.scale(residual, self.self_attn(x, cos_sin, step), addend=residual)
        context.kernels.scale(residual, self.mlp(self.mlp_norm(normalized, residual)), addend=residual)


class ModernBert(EncoderModel):
    """Pre-norm layers with RoPE and GeGLU, of which two in three have a window on both sides."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
    }
    renames: ClassVar[Mapping[str, str]] = {
        "^model.embeddings.": "embeddings.",
        "^embeddings.tok_embeddings.": "model.embed_tokens.",
        "^embeddings.": "model.",
        "^final_norm.": "model.final_norm.",
        ".attn.Wqkv.": ".self_attn.qkv_proj.",
        ".attn.Wo.": ".self_attn.o_proj.",
        ".mlp.Wi.": ".mlp.merged_proj.",
        ".mlp.Wo.": ".mlp.down_proj.",
        **CLASSIFIER_RENAMES,
        "^head.": "classifier.",
    }

    def build_decoder(self, config: Config, context: Context) -> Encoder:
        encoder = super().build_decoder(config.with_values({"type_vocab_size": 0}), context)
        encoder.final_norm = self.norms(config, context)()
        return encoder

    def build_classifier(self, config: Config, context: Context) -> Classifier:
        config.require({"classifier_activation": ["gelu", "silu", "tanh"], "classifier_pooling": ["cls", "mean"]})
        classifier = LinearClassifier(
            config,
            context,
            activation=config.text("classifier_activation", "gelu"),
            dense_bias=config.flag("classifier_bias", False),
            norm=self.norms(config, context)(),
        )
        classifier.mode = "mean" if config.text("classifier_pooling", "cls") == "mean" else "first"
        return classifier

    def layers(self, config: Config, context: Context) -> Callable[[int], nn.Module]:
        new_norm = self.norms(config, context)
        bias = config.flag("attention_bias", False)

        def new_layer(layer: int) -> nn.Module:
            slides = layer % config.integer("global_attn_every_n_layers") != 0
            kind = layer_kind(config, layer, slides_by_default=slides)
            attention = MergedAttention(config, context, qkv_bias=bias, output_bias=bias, rope=RopeNames(kind, kind))
            if kind == "sliding_attention":
                attention.two_sided_window = config.integer("local_attention") // 2 + 1
            return PreNormLayer(new_norm, attention, self.mlp(config, context), is_first=layer == 0)

        return new_layer

    def norms(self, config: Config, context: Context) -> Callable[[], LayerNorm]:
        return lambda: LayerNorm(context, self.hidden_size, config.number("norm_eps"), config.flag("norm_bias", False))

    def rope(self, config: Config, context: Context) -> nn.Module:
        """Here `rope_scaling` is for both kinds of layer."""
        ropes = RopeSet()
        for kind, theta_key in _THETA_KEYS.items():
            own = config.section("rope_parameters").section(kind)
            parameters = {**own.values, **config.section("rope_scaling").values}
            if "rope_theta" not in parameters:
                parameters["rope_theta"] = config.number(theta_key)
            of_kind = config.with_values({"rope_parameters": parameters, "rope_scaling": None})
            ropes[kind] = Rope(of_kind, context, head_dim_of(config))
        if others := config.section("rope_parameters").values.keys() - _THETA_KEYS.keys():
            raise config.invalid("rope_parameters", f"{min(others)} must lie under {' or '.join(_THETA_KEYS)}")
        return ropes

    def mlp(self, config: Config, context: Context) -> nn.Module:
        config.require({"hidden_activation": ["gelu", "silu"]})
        bias = config.flag("mlp_bias", False)
        activation = config.text("hidden_activation", "gelu")
        return MergedGluMLP(config, context, activation, gate_first=True, biases=(bias, bias))

    def unused_tensors(self, config: Config) -> list[str]:
        """The head of pretraining, whose first half a classifier has too."""
        return [r"decoder\..*"] if self.classifier else [r"decoder\..*", r"classifier\.(dense|norm)\..*"]


def _gguf_config(keys: Keys) -> Values:
    values = encoders.encoder(keys, "ModernBert", "modernbert")
    tensors = keys.header.tensors
    pattern = "attention.sliding_window_pattern"
    period = keys.integer(pattern) if keys.has_integer(pattern) else 3
    slides = [period <= 0 or layer % period != 0 for layer in range(keys.num_blocks)]
    if not keys.has_integer(pattern):
        slides = keys.per_layer(pattern, bool, slides)
    keys.require("classifier.pooling_type", PoolingType.MEAN, PoolingType.CLS)
    reads_first = keys.integer("classifier.pooling_type", PoolingType.MEAN.value) == PoolingType.CLS
    return values | {
        "norm_eps": values["layer_norm_eps"],
        "local_attention": keys.integer("attention.sliding_window"),
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "rope_parameters": settings.rope_by_layer_kind(keys, settings.rope(keys), sliding_base=10000.0),
        "hidden_activation": keys.text("hidden_activation", "gelu"),
        "classifier_pooling": "cls" if reads_first else "mean",
        "classifier_activation": keys.text("classifier.activation", "gelu"),
        "norm_bias": "output_norm.bias" in tensors,
        "attention_bias": "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "classifier_bias": "cls.bias" in tensors,
    }


GGUF = GgufMapping(
    _gguf_config,
    in_layers={
        "attn_norm": "attn_norm.{}",
        "attn_qkv": "self_attn.qkv_proj.{}",
        "ffn_norm": "mlp_norm.{}",
        "ffn_up": "mlp.merged_proj.{}",
    },
    outside_layers={**encoders.EMBEDDINGS, "output_norm": "model.final_norm.{}", "cls.norm": "classifier.norm.{}"},
)
