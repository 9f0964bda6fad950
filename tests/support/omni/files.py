"""Rewrites a tiny pipeline's networks as the quantized files that people download."""

import json

import gguf
import torch
from safetensors.torch import load, save_file

WEIGHTS = "diffusion_pytorch_model.safetensors"


def read(file):
    return load(file.read_bytes())


def to_fp8(file, scale_name="weight_scale", declare=False, skip=".to_k."):
    """Returns the tensors that the file then stands for. A matrix of a fused projection is left unquantized."""
    tensors = read(file)
    values = dict(tensors)
    for name, weight in values.items():
        if weight.ndim == 2 and ("blocks" in name or "layers" in name) and skip not in name:
            scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[name.removesuffix("weight") + scale_name] = scale
            tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(())
            values[name] = tensors[name].float() * scale
    file.unlink()
    save_file(tensors, file)
    if declare:
        config = file.with_name("config.json")
        declared = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": declared}))
    return values


def write_gguf(path, tensors, kind=gguf.GGMLQuantizationType.Q4_0):
    """Returns the tensors that the file stands for."""
    writer = gguf.GGUFWriter(path, "flux")
    values = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and weight.shape[1] % 32 == 0:
            blocks = gguf.quants.quantize(weight.numpy(), kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
            values[name] = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
