"""Random weights at Granite 4.0 H Small's shapes. SmolLM2's tokenizer and vocabulary let every peer read it.

It has two layers of Mamba-2 and one of attention. The released model has 36 and 4.
"""

from pathlib import Path

import torch

from atom_core.checkpoint.plan import replace_parts
from benchmarks import random_weights

CONFIG = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "position_embedding_type": "nope",
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "intermediate_size": 768,
    "shared_intermediate_size": 1536,
    "num_local_experts": 72,
    "num_experts_per_tok": 10,
    "attention_multiplier": 0.0078125,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 16.0,
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "vocab_size": 49152,
    "tie_word_embeddings": False,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_RELEASED_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


def save(folder: Path) -> None:
    """Writes the checkpoint, with a tokenizer."""
    from transformers import AutoTokenizer, GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

    with torch.device("meta"):
        outline = GraniteMoeHybridForCausalLM(GraniteMoeHybridConfig.from_dict(dict(CONFIG)))
    shapes = {replace_parts(name, _RELEASED_NAMES): weight.shape for name, weight in outline.named_parameters()}
    random_weights.save(CONFIG, folder, shapes=shapes)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct").save_pretrained(folder)
