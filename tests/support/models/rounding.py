"""Weights as quantizing on load leaves them."""

import shutil

import torch

from atom_core.kernels.encodings import encoding_spec
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize
from tests.support.models import checkpoints


def quantized(kernels, weight, encoding, scale_dtype=torch.float16, importance=None):
    rows, columns = weight.shape
    scales = weight.new_empty(rows, -(-columns // 32), dtype=scale_dtype)
    values = weight.new_empty(rows, scales.shape[1] * 4 * encoding_spec(encoding).bits, dtype=torch.uint8)
    kernels.quantize(values, scales, weight, encoding, importance)
    return Matrix(values, None, scales, None, encoding, columns, 1, 32)


def save_rounded_copy(kernels, source, folder, bits, device="cpu"):
    """The checkpoint with every projection rounded by itself, and the head in 8 bits."""

    def rounded(weight, bits):
        return dequantize(quantized(kernels, weight.contiguous().to(device), kernels.layout.encoding_for(bits))).cpu()

    def round_all(tensors):
        tensors["lm_head.weight"] = rounded(tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]), 8)
        for name, weight in tensors.items():
            if name.endswith(("_proj.weight", "_mqa.weight")):
                tensors[name] = rounded(weight, bits)
            elif name.endswith("_proj"):  # GPT-OSS's stacks: inputs first, with gate and up in alternate rows
                step = 2 if name.endswith("gate_up_proj") else 1
                for matrix in (expert[first::step] for expert in weight.mT for first in range(step)):
                    matrix.copy_(rounded(matrix, bits))

    checkpoints.edit_tensors(shutil.copytree(source, folder), round_all)
    checkpoints.edit_config(folder, tie_word_embeddings=False)
    return folder
