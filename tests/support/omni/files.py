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


def flux2_as_released(width=32, text_width=96, channels=16, head_dim=16):
    """Random weights for the tiny FLUX.2, under its authors' names and with their fused matrices."""
    shapes = {
        "img_in": (width, channels),
        "txt_in": (width, text_width),
        "time_in.in_layer": (width, 256),
        "time_in.out_layer": (width, width),
        "single_stream_modulation.lin": (3 * width, width),
        "single_blocks.0.linear1": (9 * width, width),
        "single_blocks.0.linear2": (width, 4 * width),
        "final_layer.linear": (channels, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    normed = ["single_blocks.0"]
    for stream in ("img", "txt"):
        block = f"double_blocks.0.{stream}"
        normed.append(f"{block}_attn")
        shapes |= {
            f"double_stream_modulation_{stream}.lin": (6 * width, width),
            f"{block}_attn.qkv": (3 * width, width),
            f"{block}_attn.proj": (width, width),
            f"{block}_mlp.0": (6 * width, width),
            f"{block}_mlp.2": (width, 3 * width),
        }
    torch.manual_seed(0)
    matrices = {f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    norms = (f"{block}.norm.{kind}_norm.scale" for block in normed for kind in ("query", "key"))
    return matrices | {name: torch.rand(head_dim) + 0.5 for name in norms}
