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
MXFP4_FORMAT = {"quant_method": "mxfp4"}
_MX_BLOCK = 32
_MX_SCALE = 127 - 7  # E8M0 for 1/128, which gives FP4's levels about that spread


def _shapes(config: dict[str, Any], with_head: bool) -> dict[str, torch.Size]:
    """By the name of each stored tensor."""
    shapes = {}
    backbone = Backbone(device=None, speculation="head" if with_head else None)
    for own_name, declared in backbone.build(Config(config), torch.bfloat16).named_parameters():
        name = own_name.replace("mtp.", "model.layers.")
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts"):
            shapes[name] = declared.shape
            continue
        if config["architectures"] == ["GptOssForCausalLM"]:
            shapes[name] = declared.shape if declared.ndim == 2 else declared.mT.shape
            continue
        for index, expert in enumerate(declared):
            parts = zip(("gate", "up"), expert.chunk(2), strict=True) if "gate" in stack else [("down", expert)]
            shapes |= {f"{module}.{index}.{part}_proj.weight": like.shape for part, like in parts}
    return shapes


def _mxfp4(name: str, drawn: Tensor) -> dict[str, Tensor]:
    """In place of a stack of [experts, inputs, outputs]. The codes are the low bytes of its draws."""
    num_experts, num_inputs, num_outputs = drawn.shape
    blocks = (num_experts, num_outputs, num_inputs // _MX_BLOCK)
    codes = drawn.flatten().view(torch.uint8)[: drawn.numel() : 2].reshape(*blocks, _MX_BLOCK // 2).contiguous()
    return {f"{name}_blocks": codes, f"{name}_scales": torch.full(blocks, _MX_SCALE, dtype=torch.uint8)}


def save(
    config: dict[str, Any], folder: Path, with_head: bool = False, shapes: dict[str, torch.Size] | None = None
) -> None:
    """In bfloat16, but for the projections under FP8_FORMAT, and GPT-OSS's experts under MXFP4_FORMAT.

    An MTP head is stored as DeepSeek's is. A family whose stored names are not ATOM's own gives their `shapes`.
    """
    weight_format = config.get("quantization_config")
    shapes = shapes or _shapes(config, with_head)
    random = torch.Generator().manual_seed(0)
    # Windows on one draw, since drawing every weight would take minutes.
    pool_size = max(shape.numel() for shape in shapes.values()) * 9 // 8
    pool = (torch.randn(pool_size, generator=random) * _SPREAD).bfloat16()
    tensors: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        start = int(torch.randint(pool_size - shape.numel(), (), generator=random))
        drawn = pool[start : start + shape.numel()].view(shape)
        if weight_format == FP8_FORMAT and name.endswith("_proj.weight"):
            tensors[name] = (drawn / _FP8_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // FP8_BLOCK for size in shape], _FP8_SCALE)
        elif weight_format == MXFP4_FORMAT and len(shape) == 3:
            tensors |= _mxfp4(name, drawn)
        else:
            is_norm = len(shape) == 1
            tensors[name] = drawn + is_norm
    # Large embeddings keep tokens distinct, so that they choose different experts, as real ones do.
    tensors["model.embed_tokens.weight"] *= 50
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
