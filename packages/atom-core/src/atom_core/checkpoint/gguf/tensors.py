"""A GGUF file's tensors, under the names that ATOM's models give them."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf.blocks import BLOCK_TYPES
from atom_core.checkpoint.gguf.header import Header, TensorInfo, corrupt, read_header
from atom_core.checkpoint.gguf.mappings import Tensors, VisionMapping, mapping_of, model_config
from atom_core.checkpoint.gguf.pooling import answers_yes_or_no
from atom_core.checkpoint.gguf.restoring import (
    as_floats,
    change_each,
    derived,
    matching,
    reshaped,
    split_rows,
)
from atom_core.checkpoint.gguf.settings import ROPE_FACTORS
from atom_core.checkpoint.json_files import too_large
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor
from atom_core.errors import cannot_load

_PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}
_IN_LAYER = re.compile(r"(?:v\.)?blk\.(?P<layer>\d+)\.(?P<rest>.+)")
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens.{}",
    "output_norm": "model.norm.{}",
    "output": "lm_head.{}",
    "cls": "classifier.dense.{}",
    "cls.output": "classifier.out_proj.{}",
}
_MODULES = {
    "attn_norm": "input_layernorm.{}",
    "attn_q": "self_attn.q_proj.{}",
    "attn_k": "self_attn.k_proj.{}",
    "attn_v": "self_attn.v_proj.{}",
    "attn_k.k_scale": "self_attn.k_scale",
    "attn_v.v_scale": "self_attn.v_scale",
    "attn_qkv": "self_attn.fused_qkv.{}",
    "attn_output": "self_attn.o_proj.{}",
    "attn_q_norm": "self_attn.q_norm.{}",
    "attn_k_norm": "self_attn.k_norm.{}",
    "attn_q_a": "self_attn.q_a_proj.{}",
    "attn_q_a_norm": "self_attn.q_a_layernorm.{}",
    "attn_q_b": "self_attn.q_b_proj.{}",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa.{}",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm.{}",
    "attn_kv_b": "self_attn.kv_b_proj.{}",
    "attn_k_b": "self_attn.kv_b_proj.{}_keys",
    "attn_v_b": "self_attn.kv_b_proj.{}_values",
    "ffn_norm": "post_attention_layernorm.{}",
    "ffn_gate": "mlp.gate_proj.{}",
    "ffn_up": "mlp.up_proj.{}",
    "ffn_down": "mlp.down_proj.{}",
    "ffn_gate_inp": "mlp.gate.{}",
    "exp_probs_b": "mlp.e_score_correction_{}",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate.{}",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj.{}",
    "ffn_up_shexp": "mlp.shared_experts.up_proj.{}",
    "ffn_down_shexp": "mlp.shared_experts.down_proj.{}",
}
_STACKS = {f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj.{{}}" for name in ("gate", "up", "down", "gate_up")}
"""A * stands for the number of each expert in the stack."""
_VISION_MODULES = {
    "ln1": "norm.{}",
    "attn_qkv": "qkv.{}",
    **{f"attn_{letter}": f"qkv.{letter}_proj.{{}}" for letter in "qkv"},
    "attn_out": "out.{}",
    "ln2": "mlp.norm.{}",
    "ffn_gate": "mlp.gate.{}",
    "ffn_up": "mlp.up.{}",
    "ffn_down": "mlp.down.{}",
}
_OUTSIDE_BLOCKS = {"v.patch_embd": "patches.{}", "v.position_embd.weight": "positions"}
_OF_AUDIO = ("a.", "mm.a.")


def read_tensors(path: Path, mmproj: Path | None = None) -> Tensors:
    """Each expert gets tensors of its own. A name that ATOM does not know is kept, for the load plan to refuse."""
    header = read_header(path)
    mapping = mapping_of(header)
    in_layers = _spelled_out(_MODULES | _STACKS) | _spelled_out(mapping.in_layers)
    outside_layers = _spelled_out(_OUTSIDE_LAYERS) | _spelled_out(mapping.outside_layers)
    own_names = {name: _own_name(name, "model.layers", in_layers, outside_layers) for name in header.tensors}
    # Gemma 4 has weights of its own that are called scales.
    nvfp4_scales = {name for name in header.tensors if own_names[name] == name and _belongs_to_nvfp4(name, header)}
    tensors: Tensors = {}
    for name, info in header.tensors.items():
        if name == ROPE_FACTORS or name in nvfp4_scales or _repeats_kv_b(name, header.tensors):
            continue
        pieces = {piece_name: stored_tensor(name, piece) for piece_name, piece in _pieces(own_names[name], name, info)}
        if (scale_name := re.sub(r"\.weight$", ".scale", name)) in nvfp4_scales:
            _set_global_scales(pieces, header, scale_name)
        for piece_name, piece in pieces.items():
            if tensors.setdefault(piece_name, piece) is not piece:
                raise corrupt(path, f"{name} holds the same weight as {tensors[piece_name].name}")
        if len(tensors) > limits.TENSORS:
            raise too_large(str(path), len(tensors), "or more tensors", limits.TENSORS)
    if not tensors:
        raise cannot_load(f"{path} holds no weights")
    _split_qkv(tensors)
    config = model_config(header)
    change_each(tensors, r"shared_expert_gate\.weight", _one_or_more_rows)
    change_each(
        tensors, r"classifier\.out_proj\.weight", _yes_less_no if answers_yes_or_no(header) else _one_or_more_rows
    )
    mapping.restore(tensors, config)
    if mmproj:
        mmproj_header = read_header(mmproj)
        tensors |= _vision_tensors(mmproj_header, mapping.vision_of(mmproj_header))
    return tensors


def _vision_tensors(mmproj: Header, vision: VisionMapping) -> Tensors:
    """ATOM's vision encoders take only floats, so a quantized one is dequantized."""
    in_blocks = _spelled_out({**_VISION_MODULES, **vision.in_blocks})
    outside_blocks = _spelled_out({**_OUTSIDE_BLOCKS, **vision.outside_blocks})
    tensors = {
        _own_name(name, "blocks", in_blocks, outside_blocks): as_floats(stored_tensor(name, info), torch.float16)
        for name, info in mmproj.tensors.items()
        if not name.startswith(_OF_AUDIO)
    }
    _unswap_mlps(tensors)
    vision.restore(tensors)
    return {f"vision_encoder.{name}": tensor for name, tensor in tensors.items()}


def _unswap_mlps(tensors: Tensors) -> None:
    """The converter once gave the two layers of a vision encoder's MLP each other's names."""
    up, norm = (tensors.get(f"blocks.0.mlp.{name}.weight") for name in ("up", "norm"))
    if up and norm and up.shape[-1:] != norm.shape:
        swapped = {"up": "down", "down": "up"}
        renamed = {
            re.sub(r"(?<=\.mlp\.)(up|down)", lambda match: swapped[match[0]], name): tensor
            for name, tensor in tensors.items()
        }
        tensors.clear()
        tensors |= renamed


def _spelled_out(names: Mapping[str, str]) -> dict[str, str]:
    whole = {stored: own for stored, own in names.items() if "{}" not in own}
    modules = names.keys() - whole.keys()
    return {f"{module}.{part}": names[module].format(part) for module in modules for part in ("weight", "bias")} | whole


def _own_name(name: str, layers: str, in_layers: Mapping[str, str], outside_layers: Mapping[str, str]) -> str:
    match = _IN_LAYER.fullmatch(name)
    if match and match["rest"] in in_layers:
        return f"{layers}.{match['layer']}.{in_layers[match['rest']]}"
    return outside_layers.get(name, name)


def _belongs_to_nvfp4(name: str, header: Header) -> bool:
    """A matrix's global scale, or its `input_scale`, which only a kernel that rounds inputs to FP4 would need."""
    module, _, part = name.rpartition(".")
    weight = header.tensors.get(f"{module}.weight")
    return part in ("scale", "input_scale") and weight is not None and weight.kind == "NVFP4"


def _set_global_scales(matrices: Tensors, header: Header, name: str) -> None:
    """A stack has one for each expert."""
    scales = header.floats(name, limits.HEADS_OR_EXPERTS)
    if len(scales) != len(matrices) or not math.isfinite(sum(scales)):
        raise corrupt(header.path, f"{name} is not one finite number for each of {len(matrices)} matrices")
    for matrix, scale in zip(matrices.values(), scales, strict=True):
        assert isinstance(matrix, BlockTensor)
        matrix.global_scale = scale


def _repeats_kv_b(name: str, names: Container[str]) -> bool:
    """Some files hold MLA's projection both whole and in halves."""
    whole = re.sub(r"attn_[kv]_b\.", "attn_kv_b.", name)
    return whole != name and whole in names


def _pieces(own_name: str, name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    if "*" not in own_name or own_name == name:
        yield own_name, info
        return
    if len(info.shape) != (2 if own_name.endswith(".bias") else 3) or info.shape[0] > limits.HEADS_OR_EXPERTS:
        raise corrupt(info.file, f"{name} has the shape {list(info.shape)}, which is no stack of experts")
    first = info._replace(shape=info.shape[1:])
    for expert in range(info.shape[0]):
        yield own_name.replace("*", str(expert)), first._replace(offset=first.offset + expert * first.bytes)


def _split_qkv(tensors: Tensors) -> None:
    """Undoes the converter's --fuse-qkv. The queries are as wide as the output projection's input."""
    for name in matching(tensors, r"\.fused_qkv\.(weight|bias)"):
        attention, _, part = name.partition(".fused_qkv.")
        output = tensors.get(f"{attention}.o_proj.weight")
        if output is None or not output.shape or not tensors[name].shape:
            continue  # the load plan refuses it
        fused = tensors.pop(name)
        query_rows = output.columns if isinstance(output, BlockTensor) else output.shape[-1]
        key_rows = (fused.shape[0] - query_rows) // 2
        for letter, rows in zip("qkv", split_rows(fused, [query_rows, key_rows, key_rows]), strict=True):
            if tensors.setdefault(f"{attention}.{letter}_proj.{part}", rows) is not rows:
                raise corrupt(fused.file, f"{fused.name} is also stored in parts")


def _one_or_more_rows(tensor: StoredTensor) -> StoredTensor:
    """llama.cpp's quantizer drops an axis of size 1."""
    return reshaped(tensor, (1, *tensor.shape[-1:]))


def _yes_less_no(rows: StoredTensor) -> StoredTensor:
    if len(rows.shape) != 2:
        raise corrupt(rows.file, f"{rows.name} is no matrix")
    rows = as_floats(rows)
    difference = derived((1, rows.shape[1]), lambda both: both[:1].float() - both[1:].float(), rows)
    return replace(difference, dtype=torch.float32)


def stored_tensor(name: str, info: TensorInfo) -> StoredTensor:
    """An entry of a header, if ATOM reads its type."""
    if info.kind in _PLAIN_TYPES:
        return StoredTensor(name, info.file, info.offset, _PLAIN_TYPES[info.kind], info.shape)
    if info.kind not in BLOCK_TYPES:
        known = ", ".join([*_PLAIN_TYPES, *BLOCK_TYPES])
        raise cannot_load(
            f"{name} in {info.file} has the type {info.kind}, and ATOM reads {known}",
            "Use another file of this model, such as its Q4_K_M or Q8_0.",
        )
    shape = (*info.shape[:-1], info.row_bytes)
    return BlockTensor(name, info.file, info.offset, torch.uint8, shape, info.kind, columns=info.shape[-1])
