"""Tiny random checkpoints, written by transformers, and ways to alter them."""

import json
import re
import shutil
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 199
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": None,
}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}, "head_dim": 32}


_YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts_per_tok": 3, "num_local_experts": 8}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.7,
}
_GROUPED = {
    "num_experts_per_tok": 3,
    "n_routed_experts": 12,
    "moe_intermediate_size": 40,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "num_hidden_layers": 3,
}
_MLA = {
    **_GROUPED,
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
}
_QWEN_MOE = {"num_experts_per_tok": 3, "num_experts": 8, "moe_intermediate_size": 40, "head_dim": 16}
# Square experts, so that only the format can tell which way they lie.
_GPT_OSS = {**_EXPERTS, "hidden_size": 96, "intermediate_size": 96, "sliding_window": 11, "swiglu_limit": 1.5}
# Few heads would leave the indexer's scores tied at zero.
_INDEXER = {"index_topk": 20, "index_n_heads": 32, "index_head_dim": 24}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
_SHARED = {**_QWEN_MOE, "shared_expert_intermediate_size": 24}
_AXES = {"rope_parameters": {**_HYBRID["rope_parameters"], "mrope_section": [3, 2, 1], "mrope_interleaved": True}}
IMAGE, VIDEO, IMAGE_START, IMAGE_END = range(VOCABULARY, VOCABULARY + 4)
_MARKS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
_VIT = {"hidden_size": 48, "intermediate_size": 40, "patch_size": 4}
_VISION = {
    "Qwen3_5": {
        "vision_config": {**_VIT, "depth": 2, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 25}
    },
    "Kimi_K25": {
        "vision_config": {
            **_VIT,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "pos_emb_height": 5,
            "pos_emb_width": 5,
        },
        "projection_hidden_size": 48,
        "tie_word_embeddings": False,
    },
}
_SMALL_VIT = {**_VIT, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_VISION["Qwen3_5Moe"] = _VISION["Qwen3_5"]
_VISION["Qwen3VL"] = _VISION["Qwen3VLMoe"] = {
    "vision_config": {**_VISION["Qwen3_5"]["vision_config"], "depth": 3, "deepstack_visual_indexes": [0, 2]}
}
# An image has more tokens than the window.
GEMMA_IMAGE_TOKENS = 16
_VISION["Gemma3"] = {
    "vision_config": {**_SMALL_VIT, "num_hidden_layers": 2, "image_size": 32, "vision_use_head": False},
    "mm_tokens_per_image": GEMMA_IMAGE_TOKENS,
    "tie_word_embeddings": False,
}
_GEMMA_MARKS = {"image_token_index": IMAGE, "boi_token_index": IMAGE_START, "eoi_token_index": IMAGE_END}
# Families whose vision encoder ATOM leaves in the file.
_UNSEEN = {
    "Gemma4": {
        "vision_config": {
            **_VIT,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "position_embedding_size": 8,
        },
        "tie_word_embeddings": False,
    },
    "Gemma4Unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 24, "mm_posemb_size": 8, "output_proj_dims": 24},
        "audio_config": {"audio_embed_dim": 8},
        "tie_word_embeddings": False,
    },
    "Llama4": {
        "vision_config": {
            **_SMALL_VIT,
            "projector_input_dim": 24,
            "projector_output_dim": 24,
            "vision_output_dim": 24,
        }
    },
    "MiniMaxM3VL": {"vision_config": _SMALL_VIT, "projector_hidden_size": 24},
    "Mistral3": {"vision_config": {**_SMALL_VIT, "head_dim": 24}, "tie_word_embeddings": False},
}
_GEMMA4_VIT = {
    **_UNSEEN["Gemma4"]["vision_config"],
    "num_hidden_layers": 2,
    "head_dim": 24,
    "position_embedding_size": 128,
    "default_output_length": 70,
}
_GEMMA4_MARKS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "boi_token_id": IMAGE_START,
    "eoi_token_id": IMAGE_END,
}
# By the tiny model's name: all but the `text_config` of those whose prompts their own processor in transformers writes.
WITH_PROCESSOR = {
    "smolvlm": {
        # As in the larger released models, a tile ends in part of a patch, and its side is no power of two.
        "vision_config": {**_SMALL_VIT, "num_hidden_layers": 2, "patch_size": 2, "image_size": 55},
        "scale_factor": 9,
        "image_token_id": IMAGE,
        "pad_token_id": None,
    },
    "qwen2-vl": {
        "vision_config": {
            "patch_size": 4,
            "embed_dim": 48,
            "mlp_ratio": 2,
            "depth": 3,
            "num_heads": 2,
            "hidden_size": 72,
        },
        **_MARKS,
    },
    "qwen2.5-vl": {
        "vision_config": {
            **_VIT,
            "depth": 4,
            "num_heads": 2,
            "out_hidden_size": 72,
            "window_size": 16,
            "fullatt_block_indexes": [1, 3],
        },
        **_MARKS,
    },
    "mistral3-with-vision": {
        "vision_config": {**_SMALL_VIT, "num_hidden_layers": 3, "image_size": 32, "head_dim": 24, "hidden_act": "gelu"},
        "image_token_index": IMAGE,
        "tie_word_embeddings": False,
    },
    "gemma4-with-vision": {
        "vision_config": {**_GEMMA4_VIT, "use_clipped_linears": True},
        "tie_word_embeddings": False,
        **_GEMMA4_MARKS,
    },
    "gemma4-moe-with-vision": {
        "vision_config": {**_GEMMA4_VIT, "standardize": True},
        "tie_word_embeddings": False,
        **_GEMMA4_MARKS,
    },
}
_TWO_KINDS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
_GEMMA = {**_TWO_KINDS, "query_pre_attn_scalar": 20, "tie_word_embeddings": False}


def _rope_by_kind(sliding_theta, **full):
    sliding = {"rope_type": "default", "rope_theta": sliding_theta}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": {"rope_theta": 500.0, **full}}}


_GEMMA3 = {**_GEMMA, **_rope_by_kind(40.0, rope_type="linear", factor=8.0)}
_MINISTRAL3 = _rope("yarn", factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.3)
_MINISTRAL3_AS_RELEASED = _rope("yarn", **_MINISTRAL3["rope_parameters"], mscale=1.0, mscale_all_dim=1.0)
_LONGROPE = {
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "short_factor": [1.0, 1.2, 1.7],
        "long_factor": [1.1, 3.0, 9.0],
    },
}
_V4 = {
    **_INDEXER,
    "index_topk": 6,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 11,
    "hc_mult": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "intermediate_size": 40,
    "swiglu_limit": 0.6,
    "rope_parameters": {"rope_type": "yarn", **_YARN},
    "compress_rope_theta": 2000.0,
}


_VL = _rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True) | {"num_hidden_layers": 4}
_QWEN2_VL = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_parameters": _rope("default", mrope_section=[4, 8, 6])["rope_parameters"],
}
_GEMMA4 = {
    **_TWO_KINDS,
    **_rope_by_kind(40.0, rope_type="proportional", partial_rotary_factor=0.25),
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
}
_GEMMA4_SMALL = {
    **_GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4_MOE = {
    **_GEMMA4,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
# Square stacks of experts, as in GPT-OSS.
_LLAMA4 = {
    **_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_YARN),
    "num_hidden_layers": 3,
    "no_rope_layers": [1, 0, 1],
    "attention_chunk_size": 11,
    "floor_scale": 7,
    "attn_scale": 0.4,
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "intermediate_size": 72,
    "intermediate_size_mlp": 100,
}
_M3 = {
    **_EXPERTS,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "rotary_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "intermediate_size": 40,
    "dense_intermediate_size": 100,
    "shared_intermediate_size": 24,
    "swiglu_limit": 1.5,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
    "index_n_heads": 2,
    "index_head_dim": 12,
    "index_block_size": 5,
    "index_topk_blocks": 3,
}
KIMI_LINEAR = {
    **_MLA,
    "n_group": 1,
    "topk_group": 1,
    "num_local_experts": 12,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2],
        "num_heads": 4,
        "head_dim": 12,
        "short_conv_kernel_size": 4,
    },
}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}
_GRANITE4 = {
    **_MAMBA,
    **_MULTIPLIERS,
    "num_hidden_layers": 4,
    "layer_types": ["mamba", "attention", "mamba", "mamba"],
    "shared_intermediate_size": 48,
}
_FALCON_H1 = {
    **_MAMBA,
    "head_dim": 16,
    "mamba_d_ssm": 96,
    "mamba_n_groups": 2,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.7,
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.8,
    "ssm_in_multiplier": 1.3,
    "ssm_out_multiplier": 0.5,
    "ssm_multipliers": [0.9, 0.8, 0.7, 1.1, 0.6],
    "mlp_multipliers": [0.75, 0.4],
}
_LFM2 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
    "norm_eps": 1e-3,
    "tie_word_embeddings": False,
}
_MAMBA2 = {"n_groups": 2, "chunk_size": 16, "layer_norm_epsilon": 1e-3}
_PURE_MAMBA2 = {**_MAMBA2, "num_heads": 8, "head_dim": 18, "state_size": 10, "intermediate_size": 144}
_NEMOTRON_H = {**_MAMBA2, "head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 10}
_NEMOTRON3 = {
    **_NEMOTRON_H,
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}


def _mla_yarn(all_channels):
    yarn = {"factor": 40.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": all_channels}
    return {**_MLA, "max_position_embeddings": 2560, "rope_parameters": _rope("yarn", **yarn)["rope_parameters"]}


class Tiny(NamedTuple):
    """An entry in `TINY` is all that a model needs to be compared with transformers, on each back end and layout."""

    family: str
    """As in the name of transformers' config class."""
    options: dict
    """What differs from `COMMON`."""
    cpu_only: bool = False
    """It has an op that the GPU kernels lack."""
    one_stage: bool = False
    """Its layers pass on more than the residual, so PP cannot split it."""


TINY = {
    "llama": Tiny("Llama", {}),
    "llama-tied-biased": Tiny("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-one-head-each": Tiny("Llama", {"num_key_value_heads": 6, "head_dim": 20}),
    "rope-theta": Tiny("Llama", _rope("default", rope_theta=500000.0)),
    "rope-linear": Tiny("Llama", _rope("linear", factor=4.0)),
    "rope-llama3": Tiny("Llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_YARN)),
    "rope-yarn": Tiny("Qwen3", _rope("yarn", **_YARN)),
    "rope-yarn-fractional": Tiny("Llama", _rope("yarn", truncate=False, beta_fast=4.0, beta_slow=0.5, **_YARN)),
    "rope-yarn-equal-mscales": Tiny("Llama", _rope("yarn", mscale=1.0, mscale_all_dim=1.0, **_YARN)),
    "rope-yarn-unequal-mscales": Tiny("Llama", _rope("yarn", mscale=1.0, mscale_all_dim=0.707, **_YARN)),
    "rope-yarn-given-factor": Tiny("Qwen2", _rope("yarn", attention_factor=1.4, **_YARN)),
    "rope-dynamic": Tiny("Llama", _rope("dynamic", factor=4.0)),
    "mistral": Tiny("Mistral", {"sliding_window": 11}),
    "mistral-no-window": Tiny("Mistral", {"sliding_window": None}),
    "ministral": Tiny("Ministral", _TWO_KINDS),
    "ministral3": Tiny("Ministral3", _MINISTRAL3),
    "mistral3": Tiny("Mistral3", {"model_type": "mistral", "sliding_window": None}),
    "mistral3-of-ministral3": Tiny("Mistral3", {"model_type": "ministral3", **_MINISTRAL3}),
    "mistral3-with-vision": Tiny("Mistral3", {"model_type": "ministral3", **_MINISTRAL3_AS_RELEASED}),
    "smolvlm": Tiny("Idefics3", {}),
    "smollm3": Tiny("SmolLM3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False}),
    "smollm3-windows": Tiny("SmolLM3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 11}),
    "phi3": Tiny("Phi3", {"sliding_window": 11, "num_hidden_layers": 3}),
    "phi3-longrope": Tiny("Phi3", {**_LONGROPE, "tie_word_embeddings": True}),
    "olmo2": Tiny("Olmo2", {}),
    "olmo3": Tiny("Olmo3", {**_TWO_KINDS, **_rope_by_kind(500.0, rope_type="yarn", **_YARN)}),
    "gemma2": Tiny("Gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": Tiny("Gemma3Text", _GEMMA3),
    "gemma3-tied": Tiny("Gemma3Text", {**_GEMMA3, "tie_word_embeddings": True}),
    "gemma3-with-vision": Tiny("Gemma3", _GEMMA3),
    "gemma4": Tiny("Gemma4Text", _GEMMA4_SMALL, one_stage=True),
    "gemma4-moe": Tiny("Gemma4", _GEMMA4_MOE),
    "gemma4-with-vision": Tiny(
        "Gemma4", {**_GEMMA4_SMALL, "vocab_size_per_layer_input": VOCABULARY + 4, "pad_token_id": VIDEO}, one_stage=True
    ),
    "gemma4-moe-with-vision": Tiny("Gemma4", {**_GEMMA4_MOE, "use_bidirectional_attention": "vision"}),
    "gemma4-unified": Tiny(
        "Gemma4Unified", {**_GEMMA4, "pad_token_id": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    ),
    "llama4": Tiny("Llama4Text", _LLAMA4, cpu_only=True),
    "llama4-text-only": Tiny(
        "Llama4", {**_LLAMA4, "use_qk_norm": False, "interleave_moe_layer_step": 2}, cpu_only=True
    ),
    "qwen2-vl": Tiny("Qwen2VL", _QWEN2_VL),
    "qwen2.5-vl": Tiny("Qwen2_5_VL", _QWEN2_VL),
    "qwen3-vl": Tiny("Qwen3VL", _VL),
    "qwen3-vl-moe": Tiny("Qwen3VLMoe", {**_QWEN_MOE, **_VL}),
    "minimax-m3": Tiny("MiniMaxM3VLText", _M3, cpu_only=True),
    "minimax-m3-text-only": Tiny("MiniMaxM3VL", {**_M3, "index_local_blocks": 2}, cpu_only=True),
    "kimi-linear": Tiny("KimiLinear", KIMI_LINEAR, cpu_only=True),
    "qwen2": Tiny("Qwen2", {"sliding_window": 11, "use_sliding_window": False, "max_window_layers": 0}),
    "qwen2-mixed-windows": Tiny("Qwen2", {"sliding_window": 11, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": Tiny("Qwen3", {"head_dim": 16}),
    "qwen3-biased": Tiny("Qwen3", {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True}),
    "mixtral": Tiny("Mixtral", {**_EXPERTS, "sliding_window": 30}),
    "qwen3-moe": Tiny("Qwen3Moe", {**_QWEN_MOE, "norm_topk_prob": True}),
    "qwen3-moe-some-dense": Tiny(
        "Qwen3Moe",
        {**_QWEN_MOE, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen2-moe": Tiny("Qwen2Moe", _SHARED),
    "granite": Tiny("Granite", _MULTIPLIERS),
    "granite-moe": Tiny("GraniteMoe", {**_EXPERTS, **_MULTIPLIERS}),
    "gpt-oss": Tiny("GptOss", {**_GPT_OSS, **_rope("yarn", truncate=False, **_YARN)}),
    "glm4-moe": Tiny("Glm4Moe", {**_GROUPED, "head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "minimax-m2": Tiny("MiniMaxM2", {**_EXPERTS, "head_dim": 16, "partial_rotary_factor": 0.5}),
    "deepseek-v3": Tiny("DeepseekV3", _mla_yarn(1.0)),
    "deepseek-v3-unequal-mscales": Tiny("DeepseekV3", _mla_yarn(0.707)),
    "deepseek-v3-split-rope": Tiny(
        "DeepseekV3",
        {**_MLA, "rope_interleave": False, "attention_bias": True, "n_group": 1, "topk_group": 1},
    ),
    "deepseek-v2": Tiny("DeepseekV2", {**_mla_yarn(0.707), "topk_method": "group_limited_greedy", "mlp_bias": True}),
    "deepseek-v2-lite": Tiny(
        "DeepseekV2",
        {**_MLA, "q_lora_rank": None, "n_shared_experts": 2, "routed_scaling_factor": 1.0},
    ),
    "glm4-moe-lite": Tiny("Glm4MoeLite", {**_MLA, "n_group": 1, "topk_group": 1}),
    "deepseek-v32": Tiny("DeepseekV32", {**_mla_yarn(1.0), **_INDEXER}),
    "glm-dsa": Tiny("GlmMoeDsa", {**_MLA, **_INDEXER, "indexer_types": ["full", "full", "shared"]}),
    "deepseek-v4": Tiny("DeepseekV4", _V4, one_stage=True),
    "qwen3-next": Tiny("Qwen3Next", {**_SHARED, **_HYBRID}),
    "qwen3.5": Tiny("Qwen3_5", {**_HYBRID, **_AXES}),
    "qwen3.5-moe": Tiny("Qwen3_5Moe", {**_SHARED, **_HYBRID, **_AXES}),
    "kimi-k2.5": Tiny("Kimi_K25", _mla_yarn(1.0)),
}
WITH_MAMBA_OR_CONVOLUTIONS = {
    "mamba2": ("Mamba2", {**_PURE_MAMBA2, "n_groups": 1}),
    # transformers leaves these limits out when it decodes, and its older releases normalize across the groups.
    "mamba2-grouped": ("Mamba2", {**_PURE_MAMBA2, "time_step_limit": [0.3, 1.5]}),
    "granite4": ("GraniteMoeHybrid", {**_GRANITE4, **_EXPERTS, "position_embedding_type": "nope"}),
    "granite4-dense": (
        "GraniteMoeHybrid",
        {**_GRANITE4, "num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "falcon-h1": ("FalconH1", _FALCON_H1),
    "falcon-h1-no-norm": ("FalconH1", {**_FALCON_H1, "mamba_rms_norm": False, "mamba_conv_bias": False}),
    "falcon-h1-early-norm": ("FalconH1", {**_FALCON_H1, "mamba_norm_before_gate": True, "projectors_bias": True}),
    "lfm2": ("Lfm2", {**_LFM2, "block_multiple_of": 32, "conv_bias": True}),
    "lfm2-moe": ("Lfm2Moe", {**_LFM2, **_QWEN_MOE, "head_dim": 12, "num_dense_layers": 1}),
    "nemotron3": ("NemotronH", {**_NEMOTRON3, "moe_latent_size": 32}),
    "nemotron3-nano": ("NemotronH", _NEMOTRON3),
    "nemotron-h": ("NemotronH", {**_NEMOTRON_H, "num_hidden_layers": 6, "hybrid_override_pattern": "M-M*-M"}),
}
TINY |= {name: Tiny(*entry, cpu_only=True) for name, entry in WITH_MAMBA_OR_CONVOLUTIONS.items()}
# These have no row, and run on the Transformers back end.
WITHOUT_ROW = {
    "gpt2": Tiny("GPT2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": Tiny("GPTNeoX", {"hidden_size": 96}),
    "gemma": Tiny("Gemma", {"head_dim": 16}),
    "cohere2": Tiny("Cohere2", {**_TWO_KINDS, "head_dim": 12, "logit_scale": 0.7}),
    "starcoder2": Tiny("Starcoder2", {"sliding_window": 11}),
    "phi": Tiny("Phi", {}),
    "opt": Tiny("OPT", {"ffn_dim": 100, "word_embed_proj_dim": 40}),
    "glm4": Tiny("Glm4", {"head_dim": 16}),
    "olmoe": Tiny("Olmoe", {"num_experts": 8, "num_experts_per_tok": 3}),
    "ernie-moe": Tiny("Ernie4_5_Moe", {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 40}),
}
ONE_OF_EACH_FAMILY = list({tiny.family: name for name, tiny in reversed(TINY.items())}.values())
HYBRIDS = [name for name, tiny in TINY.items() if tiny.options.keys() & {"linear_num_key_heads", "linear_attn_config"}]
HYBRIDS += WITH_MAMBA_OR_CONVOLUTIONS
ONE_STAGE = [name for name, tiny in TINY.items() if tiny.one_stage]
CPU_ONLY = [name for name, tiny in TINY.items() if tiny.cpu_only]
SEEING = [name for name, tiny in TINY.items() if tiny.family in _VISION or name in WITH_PROCESSOR]
# These need no other kind of cache, but hosts go by an architecture's name too.
SLOW_IN_HOSTS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in (
        "gemma3",
        "gemma4",
        "gemma4-moe",
        "gemma4-unified",
        "llama4",
        "llama4-text-only",
        "minimax-m3",
        "minimax-m3-text-only",
        "mistral3-of-ministral3",
        "glm4-moe-lite",
        "gemma2",
        "olmo3",
        "smollm3",
        "olmo2",
        "ministral",
    )
]


def save(name, folder):
    if name == "kimi-k3":
        from tests.support.models import kimi_k3

        kimi_k3.save(folder)
        return
    if name == "llama-nemotron":
        from tests.support.models import llama_nemotron

        llama_nemotron.save(folder)
        return
    random_model(name).save_pretrained(folder)


def count_hash_layers(folder):
    """As DeepSeek-V4 was released. vLLM 0.30's config class rejects the list that transformers saves."""
    if "hash_moe" in json.loads((folder / "config.json").read_text()).get("mlp_layer_types", ()):
        edit_config(folder, ["mlp_layer_types"], num_hash_layers=1)
    return folder


def respell_layers(folder):
    """As Granite 4 and Nemotron-H were released, which is all that llama.cpp's converter reads."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        edit_config(folder, layer_types=["attention" if "full" in kind else "mamba" for kind in config["layer_types"]])
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in config["layers_block_type"])
        saved = ["layers_block_type", "mtp_layers_block_type", *["num_experts_per_tok"] * ("E" not in pattern)]
        released = {"hybrid_override_pattern": pattern, "mtp_hybrid_override_pattern": "*E"}
        edit_config(folder, saved, num_hidden_layers=len(pattern), **released)
    return folder


def _is_stored_less_one(family, norm):
    if family.startswith(("Qwen3Next", "Qwen3_5")):
        return not re.search("linear_attn|visual", norm)
    return family.startswith(("Gemma", "MiniMaxM3")) and not family.startswith("Gemma4") and "vision" not in norm


def random_model(name, **changes):
    family, options, *_ = (TINY | WITHOUT_ROW)[name]
    torch.manual_seed(0)
    values = {**COMMON, **json.loads(json.dumps(options)), **changes}
    auto = transformers.AutoModelForCausalLM
    if name in WITH_PROCESSOR:
        values = {
            "text_config": values | {"vocab_size": VOCABULARY + 4},
            **json.loads(json.dumps(WITH_PROCESSOR[name])),
        }
        auto = transformers.AutoModelForImageTextToText
    elif family in _VISION:
        values = {
            "text_config": values | {"vocab_size": VOCABULARY + 4},
            **json.loads(json.dumps(_VISION[family])),
            **(_GEMMA_MARKS if family == "Gemma3" else _MARKS),
        }
        auto = transformers.AutoModelForImageTextToText
    elif family in _UNSEEN:
        values = {"text_config": values, **json.loads(json.dumps(_UNSEEN[family]))}
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(getattr(transformers, f"{family}Config")(**values))
    # The defaults (unit norms, zero biases, weights so small that attention is uniform) would hide most faults.
    for parameter_name, parameter in model.state_dict().items():
        if not parameter.is_floating_point():
            parameter.copy_(torch.rand(len(parameter), options["n_routed_experts"]).topk(parameter.shape[1]).indices)
        elif parameter_name.endswith(("put_min", "put_max")):  # bounds that bind
            parameter.uniform_(1, 2).mul_(-1 if parameter_name.endswith("min") else 1)
        elif re.search(r"norm|\.ln_|scalar|scale$", parameter_name):
            parameter.uniform_(0.5, 1.5).sub_(int(_is_stored_less_one(family, parameter_name)))
            if family.startswith("Gemma4") and "k_norm" in parameter_name:
                parameter.mul_(0.2)  # it stands in for the scale of the scores
        else:
            parameter.normal_(0, 0.3 if parameter.ndim == 1 else 0.12)
    if name in SEEING:
        # An answer with an image's mark in it would be read back as having an image.
        model.lm_head.weight.data[VOCABULARY:] = 0
    return model.eval()


def prompt(length, seed=0):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_config(folder, drop=(), **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | values))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    weight_map = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "model.safetensors").unlink()


def drop_vision_encoder(folder):
    def drop(tensors):
        for key in [
            key for key in tensors if any(part in key for part in ("visual", "vision", "_projector", "connector"))
        ]:
            del tensors[key]

    edit_tensors(folder, drop)


def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "checkpoint")
