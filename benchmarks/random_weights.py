"""Checkpoints of random weights at released widths. Hosts' own dummy loaders would each draw other ones."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.kernels.matrix import FP8_BLOCK

_SPREAD = 0.02
_FP8_SCALE = _SPREAD / 64
FP8_FORMAT = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}


def _shapes(config: dict[str, Any], with_head: bool) -> dict[str, torch.Size]:
    """By the name of each stored tensor."""
    shapes = {}
    backbone = Backbone(device=None, speculation="head" if with_head else None)
    for own_name, declared in backbone.build(Config(config), torch.bfloat16).named_parameters():
        name = own_name.replace("mtp.", "model.layers.")
        module, _, stack = name.rpartition(".")
        if declared.ndim < 3:
            shapes[name] = declared.shape
            continue
        for index, expert in enumerate(declared):
            parts = zip(("gate", "up"), expert.chunk(2), strict=True) if "gate" in stack else [("down", expert)]
            shapes |= {f"{module}.{index}.{part}_proj.weight": like.shape for part, like in parts}
    return shapes


def save(config: dict[str, Any], folder: Path, with_head: bool = False) -> None:
    """In bfloat16, or with projections in FP8 if the config has FP8_FORMAT. An MTP head is stored as DeepSeek's is."""
    shapes = _shapes(config, with_head)
    random = torch.Generator().manual_seed(0)
    # Windows on one draw, since drawing every weight would take minutes.
    pool_size = max(shape.numel() for shape in shapes.values()) * 9 // 8
    pool = (torch.randn(pool_size, generator=random) * _SPREAD).bfloat16()
    tensors: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        start = int(torch.randint(pool_size - shape.numel(), (), generator=random))
        drawn = pool[start : start + shape.numel()].view(shape)
        if "quantization_config" in config and name.endswith("_proj.weight"):
            tensors[name] = (drawn / _FP8_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // FP8_BLOCK for size in shape], _FP8_SCALE)
        else:
            is_norm = len(shape) == 1
            tensors[name] = drawn + is_norm
    # Large embeddings keep tokens distinct, so that they choose different experts, as real ones do.
    tensors["model.embed_tokens.weight"] *= 50
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
