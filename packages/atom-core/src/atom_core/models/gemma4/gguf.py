"""Gemma 4 and its vision encoder, from llama.cpp's files."""

import math

from atom_core.checkpoint import stored_rope
from atom_core.checkpoint.gguf import restoring, settings
from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values, VisionMapping, WithImages
from atom_core.checkpoint.gguf.mmproj import encoder_sizes, id_of_mark
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.models.gemma.gguf import SANDWICH_NORMS

_FULL = "full_attention"
_STILL = 1e20
"""The converter stops a pair of channels from turning by dividing its frequency by more than this."""
_MARKS = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
}
_IMAGE_TOKENS = 280
"""The most that the released processors make of an image."""
_CLIPPED = {
    **{f"attn_{letter}": f"qkv.{letter}_proj" for letter in "qkv"},
    "attn_out": "out",
    **{f"ffn_{part}": f"mlp.{part}" for part in ("gate", "up", "down")},
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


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


def _describe_vision(keys: Keys, vocabulary: Vocabulary) -> WithImages:
    keys.ignore("image_size", "image_mean", "image_std")  # the encoder has no one size, and scales pixels itself
    tensors = keys.header.tensors
    positions = tensors.get("v.position_embd.weight")
    if positions is None or len(positions.shape) != 3:
        raise corrupt(keys.header.path, "it has no table of positions for each axis")
    sizes = encoder_sizes(keys)
    pooling = {"patch_size": sizes["patch_size"], "pooling_kernel_size": keys.integer("projector.scale_factor", 3)}
    vision = {
        **sizes,
        **pooling,
        "num_key_value_heads": sizes["num_attention_heads"],
        "head_dim": sizes["hidden_size"] // max(1, sizes["num_attention_heads"]),
        "rms_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "position_embedding_size": positions.shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_scale" in tensors,
        "default_output_length": _IMAGE_TOKENS,
    }
    # No key says so, but of the released models those with per-layer embeddings are causal within an image.
    is_causal = vocabulary.keys.header.get("gemma4.embedding_length_per_layer_input", int) > 0
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": {
            "use_bidirectional_attention": None if is_causal else "vision",
            "pad_token_id": vocabulary.id_of("padding"),
        },
        "vision_config": vision,
        **{f"{role}_id": id_of_mark(vocabulary, token) for role, token in _MARKS.items()},
    }
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": pooling | {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": _IMAGE_TOKENS},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    return WithImages(config, {"processor_config.json": processor}, _MARKS)


def _restore_vision(tensors: Tensors) -> None:
    """The converter gives each bound an axis, and makes the patches' projection a convolution."""
    restoring.change_each(tensors, "|".join(_BOUNDS), lambda bound: restoring.reshaped(bound, ()))
    if (filters := tensors.get("patches.weight")) and len(filters.shape) == 4:
        shape = (filters.shape[0], math.prod(filters.shape[1:]))
        tensors["patches.weight"] = restoring.derived(shape, lambda weight: weight.movedim(1, 3).flatten(1), filters)


_VISION = VisionMapping(
    "gemma4v",
    _describe_vision,
    {"v.std_bias": "std_bias", "v.std_scale": "std_scale", "mm.input_projection": "projector.{}"},
    _restore_vision,
    in_blocks={
        "attn_q_norm": "qkv.q_norm.{}",
        "attn_k_norm": "qkv.k_norm.{}",
        "attn_post_norm": "post_attention_layernorm.{}",
        "ffn_post_norm": "post_feedforward_layernorm.{}",
        **{f"{stored}.{bound}": f"{own}.{bound}" for stored, own in _CLIPPED.items() for bound in _BOUNDS},
    },
)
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
    vision=[_VISION],
)
