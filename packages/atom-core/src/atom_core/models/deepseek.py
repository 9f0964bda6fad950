"""DeepSeek-V2, V3 and V3.2."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gguf import ExpertGatingFuncType
from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import omissions, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.errors import UnsupportedError
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.mla import Indexer, LatentAttention
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.moe.layer import MoE
from atom_core.models.llama import Llama


class DeepseekMoe(Llama):
    """Dense layers first, then experts with shared ones beside them. GLM has this too."""

    renames: ClassVar[Mapping[str, str]] = {".gate.e_score_correction_bias": ".e_score_correction_bias"}
    head_renames: ClassVar[Mapping[str, str]] = {"^model.layers.{}.": "mtp.{}.", ".shared_head.norm.": ".norm."}
    head_kinds: ClassVar[Mapping[str, str]] = {"mlp_layer_types": "sparse", "indexer_types": "full"}

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        first_sparse = config.integer("first_k_dense_replace", minimum=0)
        is_sparse = layer >= first_sparse and layer % config.integer("moe_layer_freq", 1) == 0
        default = "sparse" if is_sparse else "dense"
        if config.per_layer("mlp_layer_types", layer, ("dense", "sparse"), default) == "dense":
            return super().mlp(config, context, layer)
        routing = self.routing(config)
        intermediate_size = config.integer("moe_intermediate_size")
        return MoE(
            config,
            context,
            routing,
            intermediate_size,
            correction_bias=routing.scoring == "sigmoid",
            shared_intermediate_size=intermediate_size * config.integer("n_shared_experts", 0, minimum=0),
        )

    def routing(self, config: Config) -> Routing:
        for key, supported in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
            if config.text(key, supported) != supported:
                raise config.invalid(key, f"ATOM supports only {supported} for this architecture")
        return Routing(
            "sigmoid",
            renormalize=config.flag("norm_topk_prob", False),
            scale=config.number("routed_scaling_factor"),
            num_groups=config.integer("n_group", 1),
            topk_groups=config.integer("topk_group", 1),
            best_per_group=2,
        )

    def draft_layers(self, config: Config) -> int:
        return config.integer(config.first_of("num_nextn_predict_layers", "num_mtp_layers"), 1, minimum=0)


class DeepseekV3(DeepseekMoe):
    """MLA, and experts chosen by sigmoid scores within the best groups."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }

    def rope(self, config: Config, context: Context) -> Rope:
        return Rope(config, context, config.integer("qk_rope_head_dim"))

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return LatentAttention(config, context)


class DeepseekV32(DeepseekV3):
    """V3 with sparse attention. A layer may reuse the choice of an earlier indexer."""

    defaults: ClassVar[Mapping[str, Any]] = {**DeepseekV3.defaults, "indexer_rope_interleave": False}

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        if not _shares_selection(config, layer):
            interleaved = config.flag("indexer_rope_interleave", self.defaults["indexer_rope_interleave"])
            return LatentAttention(config, context, sparse=True, indexer=Indexer(config, context, interleaved))
        if layer == context.groups.local_layers(config.integer("num_hidden_layers")).start:
            raise UnsupportedError(
                f"In ATOM, layer {layer} reuses an earlier layer's selection, so no pipeline stage can begin there. "
                "Divide the layers otherwise, or use TP."
            )
        return LatentAttention(config, context, sparse=True)

    def unused_tensors(self, config: Config) -> list[str]:
        """A checkpoint may store an indexer for every layer."""
        layers = range(config.integer("num_hidden_layers"))
        return [rf"model\.layers\.{i}\.self_attn\.indexer\..*" for i in layers if _shares_selection(config, i)]


def _shares_selection(config: Config, layer: int) -> bool:
    """Whether a layer attends to the rows that the last indexer before it chose."""
    if not config.has("indexer_types") and isinstance(config.values.get("index_topk_pattern"), str):
        return config.text("index_topk_pattern")[layer : layer + 1] == "S"
    since = max(layer + 1 - config.integer("index_skip_topk_offset", 2, minimum=0), 0)
    default = "shared" if since % max(config.integer("index_topk_freq", 1, minimum=0), 1) else "full"
    key = config.first_of("indexer_types", "index_topk_pattern")
    return config.per_layer(key, layer, ("full", "shared"), default) == "shared"


class DeepseekV2(DeepseekV3):
    """MLA, and experts chosen by softmax scores that are not renormalized."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
    }

    def routing(self, config: Config) -> Routing:
        method = config.text("topk_method", "greedy")
        if method not in ("greedy", "group_limited_greedy"):
            raise config.invalid("topk_method", "ATOM supports only greedy and group_limited_greedy")
        if config.text("scoring_func", "softmax") != "softmax":
            raise config.invalid("scoring_func", "ATOM supports only softmax for this architecture")
        if config.flag("norm_topk_prob", False):
            raise config.invalid(
                "norm_topk_prob", "DeepSeek's code, transformers and vLLM each give that another meaning"
            )
        is_grouped = method == "group_limited_greedy"
        return Routing(
            renormalize=False,
            scale=config.number("routed_scaling_factor"),
            num_groups=config.integer("n_group") if is_grouped else 1,
            topk_groups=config.integer("topk_group") if is_grouped else 1,
        )


def _latent_attention(keys: Keys) -> Values:
    """Newer files describe it as one shared head, and give the true widths apart."""
    keys.ignore("attention.head_count_kv")
    rope_dim = keys.integer("rope.dimension_count")
    rope = settings.rope(keys)
    # DeepSeek's configs give both of YaRN's gains one value, and the file holds a tenth of it.
    if (gain := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0.0), 6)) and rope["rope_type"] == "yarn":
        rope |= {"mscale": gain, "mscale_all_dim": gain}
    return {
        "rope_parameters": rope,
        "num_key_value_heads": keys.integer("attention.head_count"),
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.integer("attention.key_length_mla", keys.integer("attention.key_length")) - rope_dim,
        "v_head_dim": keys.integer("attention.value_length_mla", keys.integer("attention.value_length")),
    }


def gguf_moe(keys: Keys, num_groups: int, topk_groups: int) -> Values:
    """The keys of a `DeepseekMoe` in a GGUF file, with those of its MTP head."""
    own = {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_shared_experts": keys.integer("expert_shared_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "n_group": num_groups,
        "topk_group": topk_groups,
    }
    return settings.decoder(keys) | settings.draft_layers(keys) | settings.experts(keys, "n_routed_experts") | own


def _deepseek2_config(keys: Keys) -> Values:
    """V3, Kimi-K2 and GLM-4.7-Flash have V2's name, and sigmoid scores. If no key says so, a correction bias does."""
    keys.require("expert_gating_func", ExpertGatingFuncType.SOFTMAX, ExpertGatingFuncType.SIGMOID)
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in keys.header.tensors)
    usual = ExpertGatingFuncType.SIGMOID if has_bias else ExpertGatingFuncType.SOFTMAX
    is_sigmoid = keys.integer("expert_gating_func", usual.value) == ExpertGatingFuncType.SIGMOID
    values = gguf_moe(keys, *omissions.expert_groups(keys, is_sigmoid)) | _latent_attention(keys)
    if is_sigmoid:
        return settings.model("DeepseekV3", "deepseek_v3") | values
    method = "group_limited_greedy" if values["n_group"] > 1 else "greedy"
    return settings.model("DeepseekV2", "deepseek_v2") | values | {"topk_method": method}


def gguf_sparse_config(keys: Keys) -> Values:
    """The config of a `DeepseekV32` in a GGUF file."""
    keys.require("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    values = gguf_moe(keys, *omissions.stated_expert_groups(keys)) | _latent_attention(keys)
    return settings.model("DeepseekV32", "deepseek_v32") | values | settings.indexer(keys)


GGUF_HEAD = {
    **{f"nextn.{name}": f"{name}.{{}}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}.{{}}" for name in ("norm", "head")},
}
"""What an MTP head has beside its layer."""
GGUF_INDEXER = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b.{}",
    "indexer.attn_k": "self_attn.indexer.wk.{}",
    "indexer.k_norm": "self_attn.indexer.k_norm.{}",
    "indexer.proj": "self_attn.indexer.weights_proj.{}",
}
V2_GGUF = GgufMapping(_deepseek2_config, GGUF_HEAD)
V32_GGUF = GgufMapping(gguf_sparse_config, GGUF_HEAD | GGUF_INDEXER)
