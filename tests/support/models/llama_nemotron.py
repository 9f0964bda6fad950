"""A tiny Llama-Nemotron. transformers lacks it, so this is transformers' Llama with halves resized or left out."""

import copy
import json

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.support.models import checkpoints

# For each layer: its heads in a group, and its MLP's ffn_mult with the width that this gives.
_LAYERS = [(3, 2.625, 256), (None, 5.5, 512), (3, None, None), (None, None, None), (3, 1.0, 256)]


class _NoAttention(nn.Module):
    def forward(self, hidden_states, **unused):
        return torch.zeros_like(hidden_states), None


class _NoMlp(nn.Module):
    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


def random_model():
    model = checkpoints.random_model("rope-llama3", num_hidden_layers=len(_LAYERS), head_dim=12)
    for layer, (group_size, _, width) in zip(model.model.layers, _LAYERS, strict=True):
        if not group_size:
            layer.input_layernorm = nn.Identity()
            layer.self_attn = _NoAttention()
        if width:
            config = copy.copy(model.config)
            config.intermediate_size = width
            layer.mlp = LlamaMLP(config)
        else:
            layer.post_attention_layernorm = nn.Identity()
            layer.mlp = _NoMlp()
    model.generation_config.use_cache = False
    return model


def save(folder):
    """With the keys of the released config, which names remote code that is not there."""
    random_model().save_pretrained(folder)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    blocks = [
        {
            "attention": {"no_op": not group_size, "n_heads_in_group": group_size, "replace_with_linear": False},
            "ffn": {"no_op": not multiplier, "ffn_mult": multiplier, "replace_with_linear": False},
        }
        for group_size, multiplier, _ in _LAYERS
    ]
    checkpoints.edit_config(
        folder,
        ["rope_parameters", "head_dim"],
        architectures=["DeciLMForCausalLM"],
        model_type="nemotron-nas",
        auto_map={"AutoConfig": "configuration_decilm.DeciLMConfig"},
        block_configs=blocks,
        intermediate_size=None,
        num_key_value_heads=None,
        rope_theta=rope.pop("rope_theta"),
        rope_scaling=rope,
    )
