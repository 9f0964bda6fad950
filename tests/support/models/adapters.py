"""LoRA adapters that PEFT writes, and the base model with each merged in."""

import copy
from pathlib import Path
from typing import NamedTuple

import peft
import torch

from tests.support.models import reference

KINDS = {
    "plain": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "varied": {
        "r": 6,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": "all-linear",
        "rank_pattern": {"down_proj": 17, "layers.1.self_attn.k_proj": 1},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 7, "up_proj": 5},
    },
}


class Saved(NamedTuple):
    adapter: Path
    merged: Path


def save(base, folder, kind, seed=0, **options):
    """`base` is the folder of an unquantized model."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(copy.deepcopy(reference.load(base)), peft.LoraConfig(**KINDS[kind] | options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    saved = Saved(folder / "adapter", folder / "merged")
    model.save_pretrained(saved.adapter, save_embedding_layers=False)
    model.merge_and_unload().save_pretrained(saved.merged)
    return saved
