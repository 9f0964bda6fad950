"""Random weights at DeepSeek-V2-Lite's shapes, with three layers. SmolLM2's tokenizer lets every peer read it."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config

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

    torch.manual_seed(0)
    # Windows on one draw, since drawing every weight would take minutes.
    pool = (torch.randn(110_000_000) * 0.02).bfloat16()
    tensors: dict[str, torch.Tensor] = {}

    def draw(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(len(pool) - shape.numel(), ()))
        return pool[start : start + shape.numel()].view(shape).clone()

    for name, declared in Backbone().build(Config(_SAVED_CONFIG), torch.bfloat16).named_parameters():
        module, _, stack = name.rpartition(".")
        if declared.ndim == 3:
            for i, expert in enumerate(declared):
                parts = zip(("gate", "up"), expert.chunk(2), strict=True) if "gate" in stack else [("down", expert)]
                tensors |= {f"{module}.{i}.{part}_proj.weight": draw(like.shape) for part, like in parts}
        else:
            tensors[name] = draw(declared.shape) + (declared.ndim == 1)
    # Large embeddings keep tokens distinct, so that they choose different experts, as real ones do.
    tensors["model.embed_tokens.weight"] *= 50
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_SAVED_CONFIG))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
