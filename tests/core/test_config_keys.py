"""A key that changes the arithmetic is honoured or refused."""

import json

import pytest
import torch

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from tests.support.models import checkpoints


def build_with(folder, key, value):
    values = json.loads((folder / "config.json").read_text())
    *sections, name = key.split(".")
    holder = values
    for section in sections:
        holder = holder[section]
    holder[name] = value
    return Backbone().build(Config(values), torch.float32)


@pytest.mark.parametrize(
    ("name", "key", "changing", "neutral"),
    [
        ("qwen2", "is_causal", False, True),
        ("qwen3.5", "is_causal", False, True),
        ("qwen3.5", "text_config.is_causal", False, True),
        ("llama", "logit_scale", 0.5, 1),
        ("llama", "rope_is_neox_style", False, True),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}, {}),
        ("llama", "rope_parameters.rope_dim", 4, 12),
        ("mistral", "llama_4_scaling", {"beta": 0.1, "original_max_position_embeddings": 8}, None),
        ("mistral", "rope_parameters.llama_4_scaling_beta", 0.1, 0),
        ("rope-dynamic", "rope_parameters.alpha", 1000.0, None),
        ("phi3-longrope", "rope_parameters.long_mscale", 1.2, None),
        ("mistral3", "text_config.model_type", "mistral4", "mistral"),
        ("gemma3", "use_bidirectional_attention", True, False),
        ("gemma3", "attn_logit_softcapping", 50.0, None),
        ("gemma3-with-vision", "text_config.final_logit_softcapping", 30.0, None),
        ("mixtral", "hidden_act", "gelu_pytorch_tanh", "swish"),
        ("deepseek-v3", "llama_4_scaling", {"beta": 0.1, "original_max_position_embeddings": 8}, None),
        ("deepseek-v3", "rope_parameters.apply_yarn_scaling", False, True),
        ("deepseek-v4", "index_topk_freq", 2, 1),
        ("deepseek-v4", "norm_topk_prob", False, True),
        ("qwen3-next", "output_gate_type", "sigmoid", "swish"),
        ("qwen3-next", "attn_output_gate", False, True),
        ("qwen3.5-moe", "text_config.linear_allow_neg_eigval", True, False),
        ("kimi-k2.5", "vision_config.pos_emb_interpolation_mode", "bilinear", "bicubic"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_unless_it_changes_nothing(tiny, name, key, changing, neutral):
    with pytest.raises(CheckpointError, match=f"ATOM.*{key} is"):
        build_with(tiny(name), key, changing)
    build_with(tiny(name), key, neutral)


def test_deepseek_v32_shares_selections_as_glm_does(tmp_path):
    """transformers ignores these keys for DeepSeek, so GLM, which they make of it, is the reference."""
    every_indexer = checkpoints.random_model("glm-dsa", indexer_types=["full"] * 3)
    every_indexer.save_pretrained(tmp_path)
    checkpoints.edit_config(
        tmp_path,
        ["indexer_types"],
        architectures=["DeepseekV32ForCausalLM"],
        index_topk_freq=2,
        indexer_rope_interleave=True,
    )
    shared = checkpoints.random_model("glm-dsa", indexer_types=["full", "full", "shared"])
    shared.load_state_dict(every_indexer.state_dict(), strict=False)
    tokens = checkpoints.prompt(60)
    with torch.inference_mode():
        expected = shared(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(Runner(tmp_path).logits(tokens), expected, atol=1e-4, rtol=0)
