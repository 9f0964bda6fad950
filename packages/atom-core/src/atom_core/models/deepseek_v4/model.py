"""DeepSeek-V4."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.errors import NO_HEAD_REMEDY, CheckpointError, cannot_load
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.norm import RMSNorm
from atom_core.models.base.language_model import LanguageModel
from atom_core.models.deepseek_v4.attention import CompressedAttention, CompressedRope
from atom_core.models.deepseek_v4.draft_head import HyperDraftHead
from atom_core.models.deepseek_v4.hyper_connections import HyperDecoder, HyperLayer
from atom_core.models.deepseek_v4.moe import HashableMoE

_INDEXED = "compressed_sparse_attention"
_RATIOS = {"sliding_attention": 0, _INDEXED: 4, "heavily_compressed_attention": 128}


class DeepseekV4(LanguageModel):
    """Hyper-connections, attention to compressed blocks, and experts that the first layers choose by token id."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 1048576,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "compress_rope_theta": 160000.0,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        "norm_topk_prob": [True],
        "topk_method": ["noaux_tc"],
        "n_shared_experts": [1],
        "num_key_value_heads": [1],
        "index_topk_freq": [1],
        "index_topk_pattern": [],
    }
    # From the released names, and from those that transformers saves, which mix the two.
    renames: ClassVar[Mapping[str, str]] = {
        "^model.": "",
        "^": "model.",
        "^model.head.": "lm_head.",
        "^model.lm_head.": "lm_head.",
        "^model.embed.": "model.embed_tokens.",
        ".scale$": ".weight_scale",
        **{
            f".hc_{old}_{part}$": f".{new}.{part}"
            for old, new in (("attn", "attn_hc"), ("ffn", "ffn_hc"), ("head", "hc_head"))
            for part in ("fn", "base", "scale")
        },
        ".hc_head.hc_": ".hc_head.",
        "_hc.weight_scale$": "_hc.scale",
        ".attn.": ".self_attn.",
        ".ffn.": ".mlp.",
        ".attn_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".attn_sink$": ".sinks",
        ".compressor.indexer.scorer.": ".indexer.",
        ".compressor.indexer.q_b_proj.": ".indexer.q_b_proj.",
        ".compressor.indexer.": ".indexer.compressor.",
        ".self_attn.norm.": ".self_attn.kv_norm.",
        ".compressor.norm.": ".compressor.kv_norm.",
        ".q_norm.": ".q_a_norm.",
        ".ape$": ".position_bias",
        **{f".w{old}.": f".{old}_proj." for old in ("q_a", "q_b", "kv", "gate", "o_a", "o_b")},
        **{f".w{old}.": f".{new}_proj." for old, new in ((1, "gate"), (2, "down"), (3, "up"))},
        ".gate.bias$": ".e_score_correction_bias",
        ".gate.e_score_correction_bias$": ".e_score_correction_bias",
        ".gate.tid2eid$": ".hashed.ids",
    }
    head_renames: ClassVar[Mapping[str, str]] = {"^model.mtp.0.": "mtp.{}."}

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        kinds = [_attention_kind(config, i) for i in range(config.integer("num_hidden_layers"))]
        rates = config.section("compress_rates")
        ratios = {kind: usual and rates.integer(kind, usual) for kind, usual in _RATIOS.items() if kind in kinds}

        new_norm = partial(RMSNorm, context, self.hidden_size, config.number("rms_norm_eps"))

        def new_layer(index: int) -> nn.Module:
            kind = kinds[index]
            attention = CompressedAttention(config, context, ratios[kind], indexed=kind == _INDEXED)
            experts = HashableMoE(config, context, hashed=_routes_by_hash(config, index))
            return HyperLayer(config, context, new_norm, attention, experts)

        ropes = {ratio: CompressedRope(_rope(config, context, ratio > 0), ratio) for ratio in ratios.values()}
        return HyperDecoder(config, context, ropes, new_layer, new_norm())

    def build_draft_head(self, config: Config, context: Context) -> HyperDraftHead:
        new_norm = partial(RMSNorm, context, self.hidden_size, config.number("rms_norm_eps"))
        rope = CompressedRope(_rope(config, context, compressed=False), ratio=0)
        attention = CompressedAttention(config, context, ratio=0, indexed=False)
        return HyperDraftHead(config, context, rope, new_norm, attention, HashableMoE(config, context, hashed=False))

    def foreign_parts(self) -> Mapping[str, CheckpointError]:
        error = cannot_load("its draft head is a DSpark one, and ATOM drafts only with MTP heads", NO_HEAD_REMEDY)
        return {r"(model\.)?mtp\.\d+\.(main_proj|markov_head|confidence_head)\..*": error} if self.mtp else {}

    def draft_layers(self, config: Config) -> int:
        return config.integer("num_nextn_predict_layers", 1, minimum=0)


def _attention_kind(config: Config, layer: int) -> str:
    if config.has("layer_types"):
        return config.per_layer("layer_types", layer, list(_RATIOS), "")
    ratios = config.integers("compress_ratios")
    kinds = {ratio: kind for kind, ratio in _RATIOS.items()}
    if len(ratios) <= layer or ratios[layer] not in kinds:
        raise config.invalid("compress_ratios", "each layer must have 0, 4 or 128")
    return kinds[ratios[layer]]


def _rope(config: Config, context: Context, compressed: bool) -> Rope:
    """Only layers that compress stretch their positions, and YaRN does not sharpen them."""
    given = config.section("rope_parameters" if config.has("rope_parameters") else "rope_scaling")
    if given.has("compress"):
        parameters = dict(given.section("compress" if compressed else "main").values)
    elif compressed:
        parameters = {"attention_factor": 1.0, **given.values, "rope_theta": config.number("compress_rope_theta")}
    else:
        parameters = {"rope_theta": config.number("rope_theta", 10000.0)}
    rotary_dim = int(config.integer("head_dim") * config.number("partial_rotary_factor", 0.125))
    rope_config = {
        "rope_parameters": parameters | {"partial_rotary_factor": 1.0},
        "max_position_embeddings": config.integer("max_position_embeddings"),
    }
    return Rope(config.replaced(rope_config), context, config.integer("qk_rope_head_dim", rotary_dim))


def _routes_by_hash(config: Config, layer: int) -> bool:
    default = "hash_moe" if layer < config.integer("num_hash_layers", 3, minimum=0) else "moe"
    return config.per_layer("mlp_layer_types", layer, ("moe", "hash_moe"), default) == "hash_moe"
