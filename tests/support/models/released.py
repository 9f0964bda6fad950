"""The shapes of released models, in the spellings that their makers use. Other keys are left to their defaults."""


def _decoder(architecture, layers, hidden, heads, kv_heads, vocabulary, **others):
    return {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        **others,
    }


def _with_vision_encoder(architecture, text, **vision):
    encoder = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    encoder |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3, "hidden_act": "gelu_pytorch_tanh"}
    encoder |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 2304, **vision}
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {
        "architectures": [architecture],
        "text_config": text,
        "vision_config": encoder,
        "tie_word_embeddings": False,
    }


def _yarn(factor, original=4096, **others):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": original, **others}


_QWEN3_MOE = {
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_DELTA_NET = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SMALL_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_QWEN35 = {
    **_DELTA_NET,
    "attn_output_gate": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_V3 = {
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_nextn_predict_layers": 1,
}
_V3_ROPE = {"rope_theta": 10_000, "rope_scaling": _yarn(40, mscale=1.0, mscale_all_dim=1.0)}
_UNGROUPED = {"n_group": 1, "topk_group": 1}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

SHAPES = {
    "Llama-3.1-8B": _decoder(
        "LlamaForCausalLM",
        32,
        4096,
        32,
        8,
        128256,
        intermediate_size=14336,
        max_position_embeddings=131072,
        rope_theta=500_000.0,
        rope_scaling=_LLAMA3_ROPE,
    ),
    "Mixtral-8x7B": _decoder(
        "MixtralForCausalLM",
        32,
        4096,
        32,
        8,
        32000,
        intermediate_size=14336,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=None,
    ),
    "Qwen3-0.6B": _decoder(
        "Qwen3ForCausalLM", 28, 1024, 16, 8, 151936, intermediate_size=3072, head_dim=128, tie_word_embeddings=True
    ),
    "Qwen3-30B-A3B-FP8": _decoder(
        "Qwen3MoeForCausalLM", 48, 2048, 32, 4, 151936, **_QWEN3_MOE, quantization_config=_FP8
    ),
    "Qwen3-VL-30B-A3B": _with_vision_encoder(
        "Qwen3VLMoeForConditionalGeneration",
        _decoder(None, 48, 2048, 32, 4, 151936, **_QWEN3_MOE, rope_theta=5_000_000),
        deepstack_visual_indexes=[8, 16, 24],
    ),
    "Qwen3-Next-80B-A3B": _decoder(
        "Qwen3NextForCausalLM",
        48,
        2048,
        16,
        2,
        151936,
        **_DELTA_NET,
        **_SMALL_EXPERTS,
        intermediate_size=5120,
        num_experts=512,
        num_experts_per_tok=10,
        partial_rotary_factor=0.25,
    ),
    "Qwen3.5-27B": _with_vision_encoder(
        "Qwen3_5ForConditionalGeneration",
        _decoder(None, 64, 5120, 24, 4, 248320, **_QWEN35 | {"linear_num_value_heads": 48}, intermediate_size=17408),
    ),
    "Qwen3.5-35B-A3B": _with_vision_encoder(
        "Qwen3_5MoeForConditionalGeneration",
        _decoder(None, 40, 2048, 16, 2, 248320, **_QWEN35, **_SMALL_EXPERTS, num_experts=256, num_experts_per_tok=8),
    ),
    "gpt-oss-20b": _decoder(
        "GptOssForCausalLM",
        24,
        2880,
        64,
        8,
        201088,
        head_dim=64,
        intermediate_size=2880,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 12,
        rope_theta=150_000,
        rope_scaling=_yarn(32.0, truncate=False),
        quantization_config={"quant_method": "mxfp4"},
    ),
    "MiniMax-M2.5": _decoder(
        "MiniMaxM2ForCausalLM",
        62,
        3072,
        48,
        8,
        200064,
        head_dim=128,
        rotary_dim=64,
        intermediate_size=1536,
        num_local_experts=256,
        num_experts_per_tok=8,
        qk_norm_type="per_layer",
    ),
    "DeepSeek-V3": _decoder(
        "DeepseekV3ForCausalLM", 61, 7168, 128, 128, 129280, **_V3, **_V3_ROPE, quantization_config=_FP8
    ),
    "DeepSeek-V3.2": _decoder("DeepseekV32ForCausalLM", 61, 7168, 128, 128, 129280, **_V3, **_V3_ROPE, **_INDEXER),
    "Kimi-K2": _decoder(
        "DeepseekV3ForCausalLM",
        61,
        7168,
        64,
        64,
        163840,
        **_V3 | _UNGROUPED | {"n_routed_experts": 384, "first_k_dense_replace": 1},
        model_type="kimi_k2",
    ),
    "GLM-5": _decoder(
        "GlmMoeDsaForCausalLM",
        78,
        6144,
        64,
        64,
        154880,
        **_V3
        | _UNGROUPED
        | _INDEXER
        | {
            "intermediate_size": 12288,
            "q_lora_rank": 2048,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "index_n_heads": 32,
        },
    ),
    "DeepSeek-V4-Flash": _decoder(
        "DeepseekV4ForCausalLM",
        43,
        4096,
        64,
        1,
        129280,
        **_INDEXER | {"index_topk": 512},
        head_dim=512,
        qk_rope_head_dim=64,
        q_lora_rank=1024,
        o_groups=8,
        o_lora_rank=1024,
        hc_mult=4,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=6,
        num_hash_layers=3,
        sliding_window=128,
        compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
        rope_scaling=_yarn(16, 65536),
    ),
}
"""transformers builds these too."""

_M3_LAYERS = [0] * 3 + [1] * 57
_K3_FULL_ATTENTION = [*range(4, 93, 4), 93]
LANGUAGE_MODELS = {
    "google--gemma-4-26B-A4B": _decoder(
        "Gemma4ForCausalLM",
        30,
        2816,
        16,
        8,
        262144,
        tie_word_embeddings=True,
        head_dim=256,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        layer_types=[*["sliding_attention"] * 5, "full_attention"] * 5,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        intermediate_size=2112,
        enable_moe_block=True,
        moe_intermediate_size=704,
        num_experts=128,
        top_k_experts=8,
    ),
    "MiniMaxAI--MiniMax-M3": _decoder(
        "MiniMaxM3ForCausalLM",
        60,
        6144,
        64,
        4,
        200064,
        head_dim=128,
        rotary_dim=64,
        hidden_act="swigluoai",
        intermediate_size=3072,
        dense_intermediate_size=12288,
        shared_intermediate_size=3072,
        num_local_experts=128,
        num_experts_per_tok=4,
        moe_layer_freq=_M3_LAYERS,
        sparse_attention_config={
            "sparse_attention_freq": _M3_LAYERS,
            "sparse_num_index_heads": 4,
            "sparse_index_dim": 128,
            "sparse_block_size": 128,
            "sparse_topk_blocks": 16,
        },
    ),
    "moonshotai--Kimi-K3": {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "text_config": _decoder(
            "KimiLinearForCausalLM",
            93,
            7168,
            96,
            96,
            163840,
            **{
                key: _V3[key]
                for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
            },
            mla_use_nope=True,
            mla_use_output_gate=True,
            attn_res_block_size=12,
            hidden_act="situ",
            activation_situ_beta=4.0,
            activation_situ_linear_beta=25.0,
            intermediate_size=33792,
            first_k_dense_replace=1,
            moe_intermediate_size=3072,
            routed_expert_hidden_size=3584,
            latent_moe_use_norm=True,
            num_experts=896,
            num_experts_per_token=16,
            num_shared_experts=2,
            linear_attn_config={
                "full_attn_layers": _K3_FULL_ATTENTION,
                "kda_layers": [layer for layer in range(1, 94) if layer not in _K3_FULL_ATTENTION],
                "num_heads": 96,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "use_full_rank_gate": True,
                "gate_lower_bound": -5.0,
            },
        ),
    },
}
"""ATOM builds only the language model of these, or transformers lacks them."""
