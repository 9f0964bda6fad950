"""FP8 weights whose scales no config declares."""

import shutil

import pytest
import torch
from safetensors.torch import load, save_file


def test_scales_that_would_be_dropped_stop_the_start(pipeline, tmp_path):
    from vllm_omni import Omni

    folder = shutil.copytree(pipeline("klein"), tmp_path / "klein")
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    tensors = load(file.read_bytes())
    name = next(name for name, weight in tensors.items() if weight.ndim == 2 and "blocks" in name)
    scale = tensors[name].abs().max() / 448
    tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    save_file(tensors, file)
    with pytest.raises(Exception, match=f"has scales, such as {name}_scale"):
        Omni(model=str(folder)).close()
