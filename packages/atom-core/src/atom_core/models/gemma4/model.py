"""Gemma 4."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import Attention, head_dim_of, layer_kind
from atom_core.layers.attention.rope import RopeNames, rope_by_layer_kind
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.norm import RMSNorm
from atom_core.models.base.family import LANGUAGE_MODEL_RENAMES
from atom_core.models.gemma.model import Gemma2
from atom_core.models.gemma4.attention import NormedAttention, SharedCacheAttention
from atom_core.models.gemma4.moe import SelfNormingMoE
from atom_core.models.gemma4.stack import LayerInput, LayerInputDecoder, ScaledSandwichLayer
from atom_core.models.gemma4.vision import VISION_RENAMES, Gemma4Encoder

_FULL = "full_attention"
_HEAD_KEYS = ("head_dim", "num_key_value_heads")


class Gemma4(Gemma2):
    """Full layers have wider heads than sliding ones. By its size, a model has experts, or per-layer embeddings and
    last layers that share a cache."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"use_bidirectional_attention": ["vision"]}
    not_implemented: ClassVar[Mapping[str, Sequence[Any]]] = {
        key: values for key, values in Gemma2.not_implemented.items() if key != "per_layer_config"
    }
    renames: ClassVar[Mapping[str, str]] = {
        **LANGUAGE_MODEL_RENAMES,
        ".moe.experts.": ".experts.",
        ".experts.": ".moe.experts.",
        ".router.proj.": ".moe.gate.",
        ".router.scale$": ".moe.router_norm.weight",
        ".router.per_expert_scale$": ".moe.expert_scales",
        ".pre_feedforward_layernorm_2.": ".moe.experts_norm.",
        ".per_layer_input_gate.": ".layer_input.gate.",
        ".per_layer_projection.": ".layer_input.projection.",
        ".post_per_layer_input_norm.": ".layer_input.norm.",
        "^embed_tokens_per_layer.": "model.embed_tokens_per_layer.",
        "^per_layer_": "model.per_layer_",
    }
    norm = RMSNorm

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)
        activation = self.activation(config)
        has_inputs = config.integer("hidden_size_per_layer_input", 0, minimum=0) > 0
        sources: dict[str, Attention] = {}

        def new_layer(index: int) -> nn.Module:
            attention = _attention(config, context, index, sources)
            layer_input = LayerInput(config, context, index, activation) if has_inputs else None
            mlp = self.mlp(config, context, index)
            return ScaledSandwichLayer(new_norm, attention, mlp, self._moe(config, context), layer_input)

        decoder = LayerInputDecoder if has_inputs else Decoder
        return decoder(config, context, self.rope(config, context), new_layer, new_norm())

    def rope(self, config: Config, context: Context) -> nn.Module:
        full_head_dim = head_dim_of(_of_kind(config, _FULL))
        return rope_by_layer_kind(config, context, head_dim_of(config), full_head_dim=full_head_dim)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        is_wide = config.flag("use_double_wide_mlp", False) and layer >= _first_sharing_layer(config)
        intermediate_size = config.integer("intermediate_size") * (2 if is_wide else 1)
        return GatedMLP(config, context, intermediate_size, activation=self.activation(config))

    def unused_tensors(self, config: Config) -> list[str]:
        """A checkpoint may store keys and values for the layers that share another's."""
        sharing = range(_first_sharing_layer(config), self.num_layers)
        return [rf"model\.layers\.{layer}\.self_attn\.[kv]_(proj|norm)\..*" for layer in sharing]

    def _moe(self, config: Config, context: Context) -> nn.Module | None:
        if not config.flag("enable_moe_block", False):
            return None
        config = config.with_values({"num_experts_per_tok": config.integer("top_k_experts")})
        return SelfNormingMoE(config, context, config.integer("moe_intermediate_size"), self.activation(config))


class Gemma4WithVision(Gemma4):
    """Gemma 4 with its vision encoder. The one for sound is not loaded."""

    renames: ClassVar[Mapping[str, str]] = {
        **Gemma4.renames,
        **{f"^{stem}vision_tower.": "vision_encoder." for stem in ("", "model.")},
        **{f"^{stem}embed_vision.embedding_projection.": "vision_encoder.projector." for stem in ("", "model.")},
    }
    vision_renames: ClassVar[Mapping[str, str]] = VISION_RENAMES

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        self.images_see_ahead = config.has("use_bidirectional_attention")
        if config.integer("hidden_size_per_layer_input", 0, minimum=0):
            self.token_under_images = config.integer("pad_token_id", 0, minimum=0)
        return super().build_decoder(config, context)

    def unused_tensors(self, config: Config) -> list[str]:
        return [*super().unused_tensors(config), r"(model\.)?(audio_tower|embed_audio)\..*"]

    def build_vision_encoder(self, whole: Config, context: Context) -> Gemma4Encoder | None:
        if not whole.has("vision_config"):
            return None
        return Gemma4Encoder(whole.section("vision_config"), context, self.hidden_size)


class Gemma4Unified(Gemma4):
    """The language model of the sizes that take images and sound without an encoder. It has only dense layers."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        **Gemma4.fixed,
        "hidden_size_per_layer_input": [0],
        "enable_moe_block": [False],
    }


class Gemma4UnifiedTextOnly(Gemma4Unified):
    """The same, stored beside projections of images and sound that are not loaded."""

    lacks_vision_encoder = True

    def unused_tensors(self, config: Config) -> list[str]:
        return [*super().unused_tensors(config), r"(model\.)?(vision_embedder|embed_vision|embed_audio)\..*"]


def _attention(config: Config, context: Context, layer: int, sources: dict[str, Attention]) -> nn.Module:
    """`sources` keeps the latest layer of each kind that has a cache."""
    kind = _kind(config, layer)
    if layer >= _first_sharing_layer(config):
        context.require_one_stage("layers that share a cache")
        if kind not in sources:
            raise config.invalid("num_kv_shared_layers", f"no earlier layer of {kind} has a cache to share")
        return SharedCacheAttention(config, context, sources[kind])
    window = None if kind == _FULL else config.integer("sliding_window")
    values_from_keys = kind == _FULL and config.flag("attention_k_eq_v", False)
    sources[kind] = NormedAttention(_of_kind(config, kind), context, window, RopeNames(kind, kind), values_from_keys)
    return sources[kind]


def _kind(config: Config, layer: int) -> str:
    """The last layer is a full one, whatever the list says."""
    kind = layer_kind(config, layer, slides_by_default=(layer + 1) % 6 != 0)
    return _FULL if layer + 1 == config.integer("num_hidden_layers") else kind


def _first_sharing_layer(config: Config) -> int:
    return config.integer("num_hidden_layers") - config.integer("num_kv_shared_layers", 0, minimum=0)


def _of_kind(config: Config, kind: str) -> Config:
    """The config with the heads of this kind of layer."""
    if kind != _FULL:
        return config
    if config.has("per_layer_config"):
        return config.with_values(_saved_heads(config))
    heads = {"head_dim": config.integer("global_head_dim")}
    if config.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
        heads["num_key_value_heads"] = config.integer("num_global_key_value_heads")
    return config.with_values(heads)


def _saved_heads(config: Config) -> dict[str, int]:
    """transformers saves the full layers' heads once for each of them."""
    section = config.section("per_layer_config")
    by_layer = {str(key).lstrip("0") or "0": dict(section.section(key).values) for key in section.values}
    heads = next(iter(by_layer.values()), {})
    full_layers = (layer for layer in range(config.integer("num_hidden_layers")) if _kind(config, layer) == _FULL)
    if heads and (by_layer != {str(layer): heads for layer in full_layers} or not set(heads) <= set(_HEAD_KEYS)):
        raise config.invalid(
            "per_layer_config", f"ATOM supports only one {' and '.join(_HEAD_KEYS)} for all full layers"
        )
    return heads
