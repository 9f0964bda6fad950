"""DeepSeek-V4, from llama.cpp's files. They keep the MTP head in a file of its own."""

from atom_core.checkpoint.gguf import restoring, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values

_SQRT_SOFTPLUS = 4
"""As an `expert_gating_func`."""
_HYPER_PARTS = ("fn", "base", "scale")
_COMPRESSOR_PARTS = {"kv": "kv_proj.weight", "gate": "gate_proj.weight", "norm": "kv_norm.weight", "ape": "ape"}


def _config(keys: Keys) -> Values:
    values = settings.decoder(keys, intermediate_size=keys.integer("expert_feed_forward_length"))
    values |= settings.draft_layers(keys)
    keys.ignore("feed_forward_length", "embedding_length_out")
    keys.require("nextn_predict_layers", 0)
    values["moe_intermediate_size"] = values.pop("intermediate_size")
    scaling = values.pop("rope_parameters")
    own = {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling,
        "hc_mult": keys.integer("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.integer("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
    }
    return settings.model("DeepseekV4", "deepseek_v4") | values | own | _attention(keys) | _experts(keys)


def _attention(keys: Keys) -> Values:
    head_dim = keys.integer("attention.key_length")
    keys.require("attention.value_length", head_dim)
    return settings.indexer(keys) | {
        "head_dim": head_dim,
        "num_key_value_heads": keys.integer("attention.head_count_kv", 1),
        "qk_rope_head_dim": keys.integer("rope.dimension_count"),
        "q_lora_rank": keys.integer("attention.q_lora_rank"),
        "o_groups": keys.integer("attention.output_group_count"),
        "o_lora_rank": keys.integer("attention.output_lora_rank"),
        "sliding_window": keys.integer("attention.sliding_window"),
        "compress_ratios": keys.per_layer("attention.compress_ratios", int),
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
    }


def _experts(keys: Keys) -> Values:
    keys.require("expert_gating_func", _SQRT_SOFTPLUS)
    limit = keys.per_layer("swiglu_clamp_exp", float)[0]
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        keys.require(key, limit, [limit] * keys.num_blocks)
    return settings.experts(keys, "n_routed_experts") | {
        "n_shared_experts": keys.integer("expert_shared_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
        "num_hash_layers": keys.integer("hash_layer_count"),
        "swiglu_limit": limit,
    }


def _restore(tensors: Tensors, config: Values) -> None:
    """llama.cpp's quantizer takes these small tables for matrices."""
    restoring.change_each(tensors, r"\.hc_\w+_fn|\.ape", restoring.as_floats)


GGUF = GgufMapping(
    _config,
    in_layers={
        "attn_sinks.weight": "self_attn.sinks",
        "attn_q_a_norm": "self_attn.q_a_norm.{}",
        "attn_kv": "self_attn.kv_proj.{}",
        "attn_kv_a_norm": "self_attn.kv_norm.{}",
        "attn_output_a": "self_attn.o_a_proj.{}",
        "attn_output_b": "self_attn.o_b_proj.{}",
        "indexer.proj": "self_attn.indexer.weights_proj.{}",
        "indexer.attn_q_b": "self_attn.indexer.q_b_proj.{}",
        "ffn_gate_tid2eid.weight": "mlp.hashed.ids",
        **{f"hc_{of}_{part}.weight": f"hc_{of}_{part}" for of in ("attn", "ffn") for part in _HYPER_PARTS},
        **{
            f"{stored}_compressor_{part}.weight": f"{own}.compressor.{name}"
            for stored, own in (("attn", "self_attn"), ("indexer", "self_attn.indexer"))
            for part, name in _COMPRESSOR_PARTS.items()
        },
    },
    outside_layers={f"output_hc_{part}.weight": f"model.hc_head_{part}" for part in _HYPER_PARTS},
    restore=_restore,
)
