"""A GGUF file's tensors in float32, as transformers names them. The gguf package reads, decodes and names them."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from atom_core.checkpoint.gguf.header import parts_of


def read_tensors(file: Path, outline: Any) -> dict[str, Tensor]:
    """`outline` is transformers' model, with no weights."""
    readers = [gguf.GGUFReader(part) for part in parts_of(file)]
    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for reader in readers
        for tensor in reader.tensors
    }
    config = outline.config
    for layer in range(config.num_hidden_layers):
        _join_halves(stored, f"blk.{layer}")
    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = architectures[readers[0].fields["general.architecture"].contents()]
    name_map = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)

    tensors = {}
    for name, declared in outline.state_dict().items():
        stored_name = _stored_name(name, name_map)
        if stored_name in stored:
            tensor = stored[stored_name].view(declared.shape)
            is_reordered = getattr(config, "gguf_interleaved_rope", False) and (
                ".q_proj." in name or ".k_proj." in name
            )
            tensors[name] = _pairs_to_halves(tensor, config.head_dim) if is_reordered else tensor
    return tensors


def _stored_name(name: str, name_map: gguf.TensorNameMap) -> str | None:
    layer, _, rest = name.removeprefix("model.layers.").partition(".")
    own = {
        ".experts.gate_up_proj": "ffn_gate_up_exps.weight",
        ".experts.down_proj": "ffn_down_exps.weight",
        ".gate.weight": "ffn_gate_inp.weight",
        ".router.weight": "ffn_gate_inp.weight",
        ".e_score_correction_bias": "exp_probs_b.bias",
    }
    found = next((f"blk.{layer}.{stored}" for ending, stored in own.items() if rest.endswith(ending)), None)
    return found or name_map.get_name(name, try_suffixes=(".weight", ".bias"))


def _join_halves(stored: dict[str, Tensor], layer: str) -> None:
    if f"{layer}.ffn_gate_exps.weight" in stored:
        halves = [stored.pop(f"{layer}.ffn_{half}_exps.weight") for half in ("gate", "up")]
        stored[f"{layer}.ffn_gate_up_exps.weight"] = torch.cat(halves, dim=1)
    if f"{layer}.attn_kv_b.weight" not in stored and f"{layer}.attn_k_b.weight" in stored:
        halves = [stored[f"{layer}.attn_k_b.weight"].mT, stored[f"{layer}.attn_v_b.weight"]]
        stored[f"{layer}.attn_kv_b.weight"] = torch.cat(halves, dim=1)


def _pairs_to_halves(rows: Tensor, head_dim: int) -> Tensor:
    pairs: Tensor = rows.unflatten(0, (-1, head_dim // 2, 2))
    return pairs.transpose(1, 2).flatten(0, 2)
