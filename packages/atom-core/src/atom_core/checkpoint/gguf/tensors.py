"""A GGUF file's tensors, under the names that ATOM's models give them."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

import torch

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf.blocks import BLOCK_TYPES
from atom_core.checkpoint.gguf.header import TensorInfo, corrupt, read_header
from atom_core.checkpoint.gguf.settings import ROPE_FACTORS
from atom_core.checkpoint.json_files import too_large
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor
from atom_core.errors import cannot_load

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IN_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<module>\w+)\.(?P<part>weight|bias)")
_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_MODULES = {
    "attn_norm": "input_layernorm.{}",
    "attn_q": "self_attn.q_proj.{}",
    "attn_k": "self_attn.k_proj.{}",
    "attn_v": "self_attn.v_proj.{}",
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
_STACKS = {f"ffn_{name}_exps": f"{name}_proj" for name in ("gate", "up", "down", "gate_up")}


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """Each expert gets tensors of its own. A name that ATOM does not know is kept, for the load plan to refuse."""
    infos = read_header(path).tensors
    tensors: dict[str, StoredTensor] = {}
    for name, info in infos.items():
        if name == ROPE_FACTORS or _repeats_kv_b(name, infos):
            continue
        tensors |= {own_name: _stored(name, piece) for own_name, piece in _pieces(name, info)}
        if len(tensors) > limits.TENSORS:
            raise too_large(str(path), len(tensors), "or more tensors", limits.TENSORS)
    if not tensors:
        raise cannot_load(f"{path} holds no weights")
    return tensors


def _repeats_kv_b(name: str, names: Container[str]) -> bool:
    """Some files hold MLA's projection both whole and in halves."""
    whole = re.sub(r"attn_[kv]_b\.", "attn_kv_b.", name)
    return whole != name and whole in names


def _pieces(name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    match = _IN_LAYER.fullmatch(name)
    if match is None or match["module"] not in (*_MODULES, *_STACKS):
        yield _OUTSIDE_LAYERS.get(name, name), info
        return
    layer = f"model.layers.{match['layer']}"
    if match["module"] in _MODULES:
        is_one_row = match["module"] == "ffn_gate_inp_shexp" and len(info.shape) == 1
        own_name = _MODULES[match["module"]].format(match["part"])
        yield f"{layer}.{own_name}", info._replace(shape=(1, *info.shape)) if is_one_row else info
        return
    if len(info.shape) != 3 or info.shape[0] > limits.HEADS_OR_EXPERTS:
        raise corrupt(info.file, f"{name} has the shape {list(info.shape)}, which is no stack of experts")
    first = info._replace(shape=info.shape[1:])
    for expert in range(info.shape[0]):
        own_name = f"{layer}.mlp.experts.{expert}.{_STACKS[match['module']]}.{match['part']}"
        yield own_name, first._replace(offset=first.offset + expert * first.bytes)


def _stored(name: str, info: TensorInfo) -> StoredTensor:
    if info.kind in _FLOAT_TYPES:
        return StoredTensor(name, info.file, info.offset, _FLOAT_TYPES[info.kind], info.shape)
    if info.kind not in BLOCK_TYPES:
        known = ", ".join([*_FLOAT_TYPES, *BLOCK_TYPES])
        raise cannot_load(
            f"{name} in {info.file} has the type {info.kind}, and ATOM reads {known}",
            "Use another file of this model, such as its Q4_K_M or Q8_0.",
        )
    shape = (*info.shape[:-1], info.row_bytes)
    return BlockTensor(name, info.file, info.offset, torch.uint8, shape, info.kind, columns=info.shape[-1])
