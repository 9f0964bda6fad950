"""The language model of Gemma 4, from llama.cpp's files."""

from atom_core.checkpoint import stored_rope
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.models.gemma.gguf import SANDWICH_NORMS

_FULL = "full_attention"
_STILL = 1e20
"""The converter stops a pair of channels from turning by dividing its frequency by more than this."""


def _config(keys: Keys) -> Values:
    num_sharing = keys.integer("attention.shared_kv_layers", 0)
    mlp_sizes = keys.per_layer("feed_forward_length", int)
    values = settings.decoder(keys, intermediate_size=mlp_sizes[0])
    layer_types = settings.layer_types(keys, period=6)
    if layer_types[-1] != _FULL:
        raise corrupt(keys.header.path, "Gemma 4's last layer has a window")
    rope = values["rope_parameters"]
    keys.require("rope.scaling.factor", 1)
    rope |= {"rope_type": "proportional", "partial_rotary_factor": _turning_share(keys, values)}
    own = {
        "layer_types": layer_types,
        "sliding_window": keys.integer("attention.sliding_window"),
        "rope_parameters": settings.rope_by_layer_kind(keys, rope, sliding_base=10000.0),
        "num_kv_shared_layers": num_sharing,
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": values["vocab_size"],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }
    return settings.model("Gemma4", "gemma4_text") | values | own | _heads(keys, layer_types) | _experts(keys)


def _turning_share(keys: Keys, values: Values) -> float:
    """Of a full layer's channels. It takes the divisors of their frequencies out of `values`."""
    divisors = values.pop(stored_rope.DIVISORS_KEY, ())
    num_turning = divisors.count(1)
    if not num_turning or not all(divisor > _STILL for divisor in divisors[num_turning:]):
        raise corrupt(keys.header.path, f"{settings.ROPE_FACTORS} does not describe Gemma 4's RoPE")
    return settings.share(num_turning, len(divisors))


def _heads(keys: Keys, layer_types: list[str]) -> Values:
    widths = {}
    for name, suffix in (("global_head_dim", ""), ("head_dim", "_swa")):
        widths[name] = keys.integer(f"attention.key_length{suffix}")
        keys.require(f"attention.value_length{suffix}", widths[name])
        keys.require(f"rope.dimension_count{suffix}", widths[name])
    num_kv_heads = dict(zip(layer_types, keys.per_layer("attention.head_count_kv", int), strict=True))
    first_full = f"blk.{layer_types.index(_FULL)}"
    has_values = any(f"{first_full}.{module}.weight" in keys.header.tensors for module in ("attn_v", "attn_qkv"))
    return widths | {
        "num_key_value_heads": num_kv_heads.get("sliding_attention", num_kv_heads[_FULL]),
        "num_global_key_value_heads": num_kv_heads[_FULL],
        "attention_k_eq_v": not has_values,
        "attention_bias": settings.has_query_bias(keys),
    }


def _experts(keys: Keys) -> Values:
    keys.ignore("expert_count", "expert_used_count", "expert_feed_forward_length")
    if "blk.0.ffn_gate_inp.weight" not in keys.header.tensors:
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": keys.integer("expert_count"),
        "top_k_experts": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
    }


GGUF = GgufMapping(
    _config,
    in_layers={
        **SANDWICH_NORMS,
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2.{}",
        "post_ffw_norm_1": "post_feedforward_layernorm_1.{}",
        "post_ffw_norm_2": "post_feedforward_layernorm_2.{}",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate.{}",
        "proj": "per_layer_projection.{}",
        "post_norm": "post_per_layer_input_norm.{}",
        "ffn_gate_inp": "router.proj.{}",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **{f"ffn_{name}_exps": f"experts.*.{name}_proj.{{}}" for name in ("gate", "up", "down", "gate_up")},
    },
    outside_layers={
        "per_layer_token_embd": "model.embed_tokens_per_layer.{}",
        "per_layer_model_proj": "model.per_layer_model_projection.{}",
        "per_layer_proj_norm": "model.per_layer_projection_norm.{}",
    },
)
