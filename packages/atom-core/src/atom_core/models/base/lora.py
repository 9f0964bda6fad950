"""Pairs a LoRA adapter with a model's linear layers, and takes this rank's part of it."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.peft import MERGE, StoredFactors, read_lora
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import UnsupportedError, cannot_load
from atom_core.kernels.features import Feature
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.mla import LatentAttention
from atom_core.layers.encoder import EncoderLayer
from atom_core.layers.linear import Linear
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.layer import MoE
from atom_core.models.base.family import Family
from atom_core.runtime.lora import Factors, Lora

_ADAPTABLE = (Attention, LatentAttention, GatedMLP, EncoderLayer)
"""Layers that compute their linear parts through `project`."""


def plan_lora(model: Family, folder: Path) -> dict[str, StoredFactors]:
    """By the path of each linear layer. It reads no weights, and raises CheckpointError for what does not fit."""
    model.context.require(Feature.LORA, "LoRA")
    if model.context.groups.pcp.size > 1:
        raise UnsupportedError("ATOM does not run LoRA under PCP. Use TP instead.")
    linears = _adaptable_linears(model)
    skipped = re.compile("|".join(model.skipped))
    planned = {}
    for module, factors in read_lora(folder).items():
        weight_name = model.own_name(f"{module}.weight")
        path = weight_name.removesuffix(".weight")
        if path in linears:
            _check_shapes(module, factors, linears[path])
            planned[path] = factors
        elif not skipped.fullmatch(weight_name):
            raise cannot_load(
                f"its adapter changes {module:.200}, which is not one of this model's projections that ATOM adapts: "
                "those of attention, but for kv_b_proj, and those of dense MLPs",
                f"Check that it was trained on this model. {MERGE}",
            )
    return planned


def load_lora(model: Family, folder: Path) -> Lora:
    """A copy in the model's dtype, so the files may go afterwards."""
    planned = plan_lora(model, folder)
    watch = FileWatch({factors.lora_a.file for factors in planned.values()})
    files = MappedFiles(watch)
    linears = _adaptable_linears(model)
    loaded: dict[nn.Module, Factors] = {}
    for path, stored in planned.items():
        linear = linears[path]
        down = files.view(stored.lora_a)[:, linear.columns.start : linear.columns.stop]
        outputs = _in_stored_order(model, path, files.view(stored.lora_b))
        up = torch.cat([outputs[rows.start : rows.stop] for rows in linear.row_ranges]).T
        loaded[linear] = Factors(_copy(model, down), _copy(model, up), stored.scale)
    watch.check()
    return Lora(loaded)


def spoiled_lora(model: Family) -> Lora:
    """Stands for one that failed to load in the middle of a step. Its tokens get NaN, so only their requests fail."""

    def spoiled(linear: Linear) -> Factors:
        return Factors(torch.ones(1, len(linear.columns)), torch.ones(1, linear.local_out_features), torch.nan)

    return Lora({linear: spoiled(linear) for linear in _adaptable_linears(model).values()})


def _adaptable_linears(model: nn.Module) -> Mapping[str, Linear]:
    # An MoE computes its shared experts along with the others.
    shared_experts = {module.shared_experts for module in model.modules() if isinstance(module, MoE)}
    return {
        f"{path}.{name}": child
        for path, module in model.named_modules()
        if isinstance(module, _ADAPTABLE) and module not in shared_experts
        for name, child in module.named_children()
        if isinstance(child, Linear) and not child.keep_rows
    }


def _check_shapes(module: str, factors: StoredFactors, linear: Linear) -> None:
    shape = [factors.lora_b.shape[0], factors.lora_a.shape[1]]
    if shape != (expected := [linear.out_features, linear.in_features]):
        raise cannot_load(
            f"its adapter makes {module} a matrix of {shape}, where the model has {expected}",
            "Serve it on the model that it was trained on.",
        )


def _in_stored_order(model: nn.Module, path: str, outputs: Tensor) -> Tensor:
    """Some GGUF files interleave the two halves of each query and key, and an adapter has transformers' order."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    if not (isinstance(parent, Attention) and parent.has_interleaved_rows and name in ("q_proj", "k_proj")):
        return outputs
    halves: Tensor = outputs.unflatten(0, (-1, 2, parent.head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def _copy(model: Family, factor: Tensor) -> Tensor:
    return torch.empty(factor.shape, dtype=model.context.dtype).copy_(factor)
