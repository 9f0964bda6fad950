"""The config.json that a GGUF file's metadata stands for."""

import math
import struct
from collections.abc import Callable
from typing import Any

from gguf import ExpertGatingFuncType

from atom_core.checkpoint import limits, stored_rope
from atom_core.checkpoint.gguf import omissions
from atom_core.checkpoint.gguf.header import Header, corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.errors import cannot_load

ROPE_FACTORS = "rope_freqs.weight"
"""The tensor that Llama 3's RoPE scaling is stored as."""

_Values = dict[str, Any]
_REMEDY = "Use the model's safetensors checkpoint."


def _model(class_name: str, model_type: str) -> _Values:
    return {"architectures": [f"{class_name}ForCausalLM"], "model_type": model_type}


def _decoder(keys: Keys) -> _Values:
    tensors = keys.header.tensors
    if "token_embd.weight" not in tensors:
        raise cannot_load(f"{keys.header.path} lacks token_embd.weight")
    keys.ignore("vocab_size", "attention.layer_norm_epsilon")
    keys.require("attention.causal", True)
    keys.require("pooling_type", 0)
    return {
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": keys.integer("block_count"),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
    } | _rope_factors(keys.header)


def _rope(keys: Keys) -> _Values:
    keys.require("rope.scaling.type", "none", "linear", "yarn")
    keys.require("rope.scaling.attn_factor", 1)
    keys.require("rope.scaling.yarn_ext_factor", 1)
    keys.ignore("rope.scaling.finetuned")
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)) or 1.0
    original = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    parameters: _Values = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    if kind == "linear" and factor != 1:
        parameters |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        parameters |= {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        }
        # The converter writes this from either of two keys, of which one replaces YaRN's gain and one multiplies it.
        usual_gain = 1 + 0.1 * math.log(max(factor, 1))
        if not math.isclose(keys.number("rope.scaling.yarn_attn_factor", usual_gain), usual_gain, rel_tol=1e-6):
            keys.require("rope.scaling.yarn_attn_factor")
    return parameters


def _rope_factors(header: Header) -> _Values:
    stored = header.tensors.get(ROPE_FACTORS)
    if stored is None:
        return {}
    if stored.kind != "F32" or len(stored.shape) != 1 or stored.shape[0] > limits.HEAD_DIM_OR_RANK:
        raise corrupt(stored.file, f"{ROPE_FACTORS} is not a short list of float32")
    with stored.file.open("rb") as file:
        file.seek(stored.offset)
        return {stored_rope.DIVISORS_KEY: struct.unpack(f"<{stored.shape[0]}f", file.read(stored.bytes))}


def _grouped_query(keys: Keys) -> _Values:
    num_heads = keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", keys.integer("embedding_length") // max(1, num_heads))
    keys.require("attention.value_length", head_dim)
    keys.require("rope.dimension_count", head_dim)
    return {"head_dim": head_dim, "num_key_value_heads": keys.integer("attention.head_count_kv", num_heads)}


def _paired_channels(keys: Keys) -> _Values:
    """The converter reorders the rows of these models' queries and keys, so that RoPE pairs up neighbours."""
    tensors = keys.header.tensors
    return _grouped_query(keys) | {
        stored_rope.INTERLEAVED_KEY: True,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _experts(keys: Keys, count_key: str) -> _Values:
    return {count_key: keys.integer("expert_count"), "num_experts_per_tok": keys.integer("expert_used_count")}


def _llama(keys: Keys) -> _Values:
    lost_window = omissions.lost_window(keys)
    window = keys.integer("attention.sliding_window", 0) or lost_window
    if keys.integer("expert_count", 0):
        family = _model("Mixtral", "mixtral") | _experts(keys, "num_local_experts") | {"sliding_window": window}
    else:
        keys.require("expert_used_count", 0)
        family = _model("Mistral", "mistral") | {"sliding_window": window} if window else _model("Llama", "llama")
    if lost_window:  # within it, the answer is the same whether or not the model had one
        family["max_position_embeddings"] = lost_window
    return family | _paired_channels(keys)


def _granite(keys: Keys) -> _Values:
    keys.require("rope.scaling.finetuned", True)  # here false means no RoPE at all
    # A dense Granite 4 has the keys of its hybrid relatives, and none of their tensors.
    keys.ignore("expert_shared_feed_forward_length")
    keys.ignore("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")
    attention = _paired_channels(keys)
    if keys.integer("expert_count", 0):
        family = _model("GraniteMoe", "granitemoe") | _experts(keys, "num_local_experts")
    else:
        keys.require("expert_used_count", 0)
        family = _model("Granite", "granite")
    multipliers = {
        "attention_multiplier": keys.number("attention.scale", 0.0) or max(1, attention["head_dim"]) ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": keys.number("logit_scale"),
    }
    return family | attention | multipliers


def _qwen2(keys: Keys) -> _Values:
    return _model("Qwen2", "qwen2") | _grouped_query(keys)


def _qwen3(keys: Keys) -> _Values:
    has_bias = "blk.0.attn_q.bias" in keys.header.tensors
    return _model("Qwen3", "qwen3") | _grouped_query(keys) | {"attention_bias": has_bias}


def _qwen_experts(keys: Keys) -> _Values:
    layers = range(min(keys.integer("block_count"), limits.LAYERS))
    in_older_files = keys.integer("feed_forward_length") // max(1, keys.integer("expert_used_count"))
    return _experts(keys, "num_experts") | {
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", in_older_files),
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_up.weight" in keys.header.tensors],
    }


def _qwen2_moe(keys: Keys) -> _Values:
    shared_size = keys.integer("expert_shared_feed_forward_length", keys.integer("feed_forward_length"))
    routing = {"norm_topk_prob": False, "shared_expert_intermediate_size": shared_size}
    return _qwen2(keys) | _model("Qwen2Moe", "qwen2_moe") | _qwen_experts(keys) | routing


def _qwen3_moe(keys: Keys) -> _Values:
    keys.require("expert_shared_feed_forward_length", 0)
    return _qwen3(keys) | _model("Qwen3Moe", "qwen3_moe") | _qwen_experts(keys) | {"norm_topk_prob": True}


def _latent_attention(keys: Keys) -> _Values:
    """Newer files describe it as one shared head, and give the true widths apart."""
    keys.ignore("attention.head_count_kv")
    rope_dim = keys.integer("rope.dimension_count")
    rope = _rope(keys)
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


def _deepseek(keys: Keys) -> _Values:
    """V3 has the same architecture's name as V2, and sigmoid scores."""
    keys.require("expert_gating_func", ExpertGatingFuncType.SOFTMAX, ExpertGatingFuncType.SIGMOID)
    keys.require("nextn_predict_layers", 0)
    is_sigmoid = keys.integer("expert_gating_func", 0) == ExpertGatingFuncType.SIGMOID
    num_groups, topk_groups = omissions.expert_groups(keys, is_sigmoid)
    if is_sigmoid:
        family = _model("DeepseekV3", "deepseek_v3") | {"num_nextn_predict_layers": 0}
    else:
        method = "group_limited_greedy" if num_groups > 1 else "greedy"
        family = _model("DeepseekV2", "deepseek_v2") | {"topk_method": method}
    moe = {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_shared_experts": keys.integer("expert_shared_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "n_group": num_groups,
        "topk_group": topk_groups,
    }
    return family | _latent_attention(keys) | _experts(keys, "n_routed_experts") | moe


_ARCHITECTURES: dict[str, Callable[[Keys], _Values]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "granite": _granite,
    "granitemoe": _granite,
    "deepseek2": _deepseek,
}


def model_config(header: Header) -> _Values:
    """Raises CheckpointError for an architecture, or a key of it, that ATOM does not know."""
    if (kind := header.get("general.type", str, "model")) != "model":
        raise cannot_load(f"{header.path} holds no model, but a GGUF {kind}", "Give the model's own file.")
    architecture = header.get("general.architecture", str)
    if architecture not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise cannot_load(f"{header.path} has the GGUF architecture {architecture}, and ATOM reads {known}", _REMEDY)
    keys = Keys(header, architecture, _REMEDY)
    # A rotation that was folded into the weights would have to be applied to the activations too.
    if rotated := [key for key in header.metadata if "hadamard" in key]:
        raise keys.unsupported(rotated)
    values = _decoder(keys) | _ARCHITECTURES[architecture](keys)
    keys.refuse_unread()
    return values
