"""A GGUF file's tensors in float32, as transformers names them. No family's mapping has a part in this.

The gguf package reads and decodes them, and knows most of their names.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from atom_core.checkpoint.gguf.header import parts_of

_INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3", "mistral3")
_WITH_CENTRED_NORMS = ("gemma2", "gemma3", "gemma-embedding", "minimax-m3")
_WITH_EXPERTS_TRANSPOSED = ("gpt-oss", "llama4")
# Architectures that the gguf package may not know yet, and one that has most of their names.
_KIN = {"deepseek32": "glm-dsa", "deepseek4": "deepseek2", "minimax-m3": "deepseek2"}
# What follows a layer's number, where the package has no name for it. The first pattern that matches counts.
_IN_LAYERS = {
    r"\w+\.(?:gate|router)\.weight": "ffn_gate_inp.weight",
    r".*\.e_score_correction_bias": "exp_probs_b.bias",
    r".*experts\.down_proj_bias": "ffn_down_exps.bias",
    r".*experts\.down_proj": "ffn_down_exps.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"layer_scalar": "layer_output_scale.weight",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"self_attn\.([qkv])_proj\.(\w+)": r"attn_\1.\2",
    r"self_attn\.([qk]|q_a)_norm\.weight": r"attn_\1_norm.weight",
    r"self_attn\.indexer\.([qk]_(?:proj|norm)\.\w+)": r"indexer.\1",
    # DeepSeek-V4
    r"mlp\.gate\.tid2eid": "ffn_gate_tid2eid.weight",
    r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2.weight",
    r"self_attn\.kv_proj\.weight": "attn_kv.weight",
    r"self_attn\.kv_norm\.weight": "attn_kv_a_norm.weight",
    r"self_attn\.o_([ab])_proj\.weight": r"attn_output_\1.weight",
    r".*\.indexer\.q_b_proj\.weight": "indexer.attn_q_b.weight",
    r".*\.indexer\..*weights_proj\.weight": "indexer.proj.weight",
    r".*(attn|indexer)(?:\.compressor)?\.position_bias": r"\1_compressor_ape.weight",
    r".*(attn|indexer)(?:\.compressor)?\.kv_norm\.weight": r"\1_compressor_norm.weight",
    r".*(attn|indexer)(?:\.compressor)?\.(kv|gate)_proj\.weight": r"\1_compressor_\2.weight",
}


class Piece(NamedTuple):
    """The part of a weight that one stored tensor holds."""

    name: str
    view: Tensor
    """Of the weight, with its values in the file's order."""
    shape: tuple[int, ...]
    """In the file."""
    offset: float = 0.0
    """What the converter adds to each value."""


class Layout:
    """Where llama.cpp's converter puts the weights of one of transformers' models."""

    def __init__(self, architecture: str, config: Any) -> None:
        members = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
        member = members.get(_KIN.get(architecture, architecture))
        if member is None:
            raise ValueError(f"the gguf package does not know the architecture {architecture}")
        self._names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
        self._architecture = architecture
        self._config = config

    def pieces(self, name: str, weight: Tensor) -> Iterator[Piece]:
        """Nothing for a weight that has no name in a file."""
        layer, _, rest = name.removeprefix("model.layers.").partition(".")
        if "experts." in rest and weight.ndim == 3 and self._architecture in _WITH_EXPERTS_TRANSPOSED:
            weight = weight.mT
        if "gate_up_proj" in rest and self._architecture != "phi3":
            yield from self._gate_and_up(layer, rest, weight)
        elif rest.endswith("kv_b_proj.weight"):
            by_head = weight.view(self._config.num_attention_heads, -1, self._config.kv_lora_rank)
            keys, values = by_head.tensor_split([self._config.qk_nope_head_dim], dim=1)
            yield _whole(f"blk.{layer}.attn_k_b.weight", keys.mT)
            yield _whole(f"blk.{layer}.attn_v_b.weight", values)
        elif stored_name := self._stored_name(name, layer, rest):
            yield self._piece(stored_name, weight)

    def _gate_and_up(self, layer: str, rest: str, weight: Tensor) -> Iterator[Piece]:
        is_stack = not rest.endswith(".weight")
        kind = "_exps" if is_stack else "_shexp" if "shared" in rest else ""
        part = "bias" if rest.endswith("_bias") else "weight"
        alternates = self._architecture == "gpt-oss"
        halves = (weight[:, ::2], weight[:, 1::2]) if alternates else weight.chunk(2, dim=int(is_stack))
        for half, view in zip(("gate", "up"), halves, strict=True):
            yield _whole(f"blk.{layer}.ffn_{half}{kind}.{part}", view)

    def _stored_name(self, name: str, layer: str, rest: str) -> str | None:
        if name.startswith("model.hc_head."):
            return f"output_{name.rpartition('.')[2]}.weight"
        for pattern, stored in _IN_LAYERS.items():
            if match := re.fullmatch(pattern, rest):
                return f"blk.{layer}.{match.expand(stored)}"
        return self._names.get_name(name, try_suffixes=(".weight", ".bias"))

    def _piece(self, name: str, weight: Tensor) -> Piece:
        if name.endswith("ffn_gate_inp_shexp.weight"):
            return _whole(name, weight[0])
        if re.search(r"attn_[qk]\.", name) and self._architecture in _INTERLEAVED:
            config = self._config
            head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            return Piece(name, weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2), tuple(weight.shape))
        is_centred = name.endswith("norm.weight") and self._architecture in _WITH_CENTRED_NORMS
        return _whole(name, weight)._replace(offset=float(is_centred))


def _whole(name: str, view: Tensor) -> Piece:
    return Piece(name, view, tuple(view.shape))


def read_tensors(file: Path, outline: Any) -> dict[str, Tensor]:
    """`outline` is transformers' model, with no weights."""
    readers = [gguf.GGUFReader(part) for part in parts_of(file)]
    stored = {tensor.name: _decoded(tensor) for reader in readers for tensor in reader.tensors}
    architecture = readers[0].fields["general.architecture"].contents()
    _apply_global_scales(stored, architecture)
    for layer in range(outline.config.num_hidden_layers):
        _split_fused(stored, f"blk.{layer}", outline.config)
    layout = Layout(architecture, outline.config)

    tensors = {}
    for name, declared in outline.state_dict().items():
        weight = torch.empty(declared.shape, dtype=torch.float32 if declared.is_floating_point() else declared.dtype)
        pieces = list(layout.pieces(name, weight))
        if pieces and all(piece.name in stored for piece in pieces):
            for piece in pieces:
                piece.view.copy_(stored.pop(piece.name).view(piece.view.shape) - piece.offset)
            tensors[name] = weight
    return tensors


def _decoded(tensor: gguf.ReaderTensor) -> Tensor:
    is_integer = tensor.tensor_type == gguf.GGMLQuantizationType.I32
    return torch.tensor(tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type))


def _apply_global_scales(stored: dict[str, Tensor], architecture: str) -> None:
    """NVFP4's, of which a stack has one for each expert. Two of Gemma 4's own weights have such names."""
    for name in [name for name in stored if name.endswith(".scale")]:
        if not (architecture == "gemma4" and name.endswith(("ffn_gate_inp.scale", "ffn_down_exps.scale"))):
            weight = stored[name.removesuffix("scale") + "weight"]
            weight *= stored.pop(name).view(-1, *[1] * (weight.ndim - 1))


def _split_fused(stored: dict[str, Tensor], layer: str, config: Any) -> None:
    """Some files join what `Layout` has in pieces."""
    if (fused := stored.pop(f"{layer}.ffn_gate_up_exps.weight", None)) is not None:
        stored[f"{layer}.ffn_gate_exps.weight"], stored[f"{layer}.ffn_up_exps.weight"] = fused.chunk(2, dim=1)
    if (fused := stored.pop(f"{layer}.attn_kv_b.weight", None)) is not None:
        by_head = fused.view(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = by_head.tensor_split([config.qk_nope_head_dim], dim=1)
        stored |= {f"{layer}.attn_k_b.weight": keys.mT, f"{layer}.attn_v_b.weight": values}
    for part in ("weight", "bias"):
        if (fused := stored.get(f"{layer}.attn_qkv.{part}")) is not None and f"{layer}.attn_output.weight" in stored:
            query_rows = stored[f"{layer}.attn_output.weight"].shape[1]
            thirds = (fused[:query_rows], *fused[query_rows:].chunk(2))
            stored |= {f"{layer}.attn_{letter}.{part}": rows for letter, rows in zip("qkv", thirds, strict=True)}
