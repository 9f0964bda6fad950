"""Kimi Linear and the language model of Kimi-K3, from llama.cpp's files."""

import torch
from gguf import ExpertGatingFuncType

from atom_core.checkpoint.gguf import omissions, restoring, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values
from atom_core.checkpoint.safetensors import StoredTensor

_IN_LAYERS = {
    **{f"ssm_conv1d_{letter}": f"self_attn.{letter}_conv1d.{{}}" for letter in "qkv"},
    **{f"ssm_{name}": f"self_attn.{name}_proj.{{}}" for name in ("f_a", "f_b", "g_a", "g_b", "g")},
    "ssm_beta": "self_attn.b_proj.{}",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm.{}",
    "attn_gate": "self_attn.g_proj.{}",
    "attn_res_score.weight": "self_attention_res.norm",
    "ffn_res_score.weight": "mlp_res.norm",
    "ffn_routed_down": "mlp.routed_expert_down_proj.{}",
    "ffn_routed_up": "mlp.routed_expert_up_proj.{}",
    "ffn_routed_norm": "mlp.routed_expert_norm.{}",
}


def _has(keys: Keys, module: str) -> bool:
    return any(name.endswith(f".{module}.weight") for name in keys.header.tensors)


def _delta_attention(keys: Keys) -> Values:
    """A layer with no KV heads is of this kind. The lists count layers from 1."""
    kv_heads = keys.per_layer("attention.head_count_kv", int)
    head_dim = keys.integer("kda.head_dim")
    channels = (info.shape[-1] for name, info in keys.header.tensors.items() if name.endswith(".ssm_dt.bias"))
    values = {
        "kda_layers": [layer for layer, count in enumerate(kv_heads, start=1) if not count],
        "full_attn_layers": [layer for layer, count in enumerate(kv_heads, start=1) if count],
        "num_heads": next(channels, 0) // max(1, head_dim),
        "head_dim": head_dim,
        "short_conv_kernel_size": keys.integer("ssm.conv_kernel"),
        "use_full_rank_gate": _has(keys, "ssm_g"),
    }
    if keys.has("kda.gate_lower_bound"):
        values["gate_lower_bound"] = keys.number("kda.gate_lower_bound")
    return values


def _latent_attention(keys: Keys) -> Values:
    """The channels that other models rotate are only shared among the heads here."""
    keys.ignore("attention.key_length", "attention.value_length")
    shared_dim = keys.integer("rope.dimension_count")
    return {
        "mla_use_nope": True,
        "mla_use_output_gate": _has(keys, "attn_gate"),
        "num_key_value_heads": keys.integer("attention.head_count"),
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": shared_dim,
        "qk_nope_head_dim": keys.integer("attention.key_length_mla") - shared_dim,
        "v_head_dim": keys.integer("attention.value_length_mla"),
    }


def _experts(keys: Keys) -> Values:
    """Under the released keys, which the hosts' own config classes read."""
    keys.require("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    num_groups, topk_groups = omissions.stated_expert_groups(keys)
    return {
        "num_experts": keys.integer("expert_count"),
        "num_experts_per_token": keys.integer("expert_used_count"),
        "num_shared_experts": keys.integer("expert_shared_count"),
        "num_expert_group": num_groups,
        "topk_group": topk_groups,
        "moe_renormalize": keys.flag("expert_weights_norm", True),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
    }


def _kimi_linear(keys: Keys) -> Values:
    values = settings.model("KimiLinear", "kimi_linear") | settings.decoder(keys)
    return values | _latent_attention(keys) | _experts(keys) | {"linear_attn_config": _delta_attention(keys)}


def _kimi_k3(keys: Keys) -> Values:
    values = _kimi_linear(keys) | {
        "hidden_act": "situ",
        "activation_situ_beta": keys.number("activation.situ_beta"),
        "activation_situ_linear_beta": keys.number("activation.situ_linear_beta"),
        "attn_res_block_size": keys.integer("attn_res.block_size"),
    }
    if latent_size := keys.integer("expert_latent_length", 0):
        values |= {"routed_expert_hidden_size": latent_size, "latent_moe_use_norm": _has(keys, "ffn_routed_norm")}
    return values


def _restore(tensors: Tensors, config: Values) -> None:
    section = config["linear_attn_config"]
    filters = (section["num_heads"] * section["head_dim"], 1, section["short_conv_kernel_size"])
    restoring.change_each(tensors, r"_conv1d\.weight", lambda stored: restoring.reshaped(stored, filters))
    restoring.change_each(tensors, r"\.A_log", lambda rates: _logs_of_rates(rates, section["num_heads"]))
    # The file has the product of a blend's norm and its projection, which is all that is used of them.
    for name in restoring.matching(tensors, r"_res\.norm"):
        tensors[name.replace("_res.norm", "_res.proj")] = _row_of_ones(tensors[name])


def _logs_of_rates(rates: StoredTensor, num_heads: int) -> StoredTensor:
    """Kimi-K3 pads them, and the converter cuts them only to the number of MLA's heads."""
    if len(rates.shape) == 1 and rates.shape[0] > num_heads:
        rates, _ = restoring.split_rows(rates, [num_heads, rates.shape[0] - num_heads])
    return restoring.log_of_negative(rates)


def _row_of_ones(like: StoredTensor) -> StoredTensor:
    return restoring.derived((1, *like.shape), lambda values: torch.ones_like(values)[None], like)


KIMI_LINEAR = GgufMapping(_kimi_linear, _IN_LAYERS, restore=_restore)
KIMI_K3 = GgufMapping(_kimi_k3, _IN_LAYERS, {"output_res_score.weight": "model.output_attn_res.norm"}, _restore)
