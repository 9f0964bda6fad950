"""Random weights at DeepSeek-V2-Lite's shapes, with three layers. SmolLM2's tokenizer lets every peer read it."""

from pathlib import Path

from benchmarks import random_weights

CONFIG = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 10944,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "num_hidden_layers": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# The peers take a model with no query rank only if it has all 27 layers. This rank keeps the number of weights.
_SAVED_CONFIG = CONFIG | {"q_lora_rank": 1280}


def save(folder: Path) -> None:
    """Writes the checkpoint, with a tokenizer."""
    from transformers import AutoTokenizer

    random_weights.save(_SAVED_CONFIG, folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct").save_pretrained(folder)
