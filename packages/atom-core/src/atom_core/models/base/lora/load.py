"""Copies this rank's part of an adapter into memory."""

from pathlib import Path

import torch
from torch import Tensor, nn

from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.names import LORA_WEIGHTS
from atom_core.checkpoint.watch import FileWatch
from atom_core.layers.embedding import Embedding, LMHead
from atom_core.layers.linear import Linear
from atom_core.layers.norm import RMSNorm
from atom_core.models.base.family import Family
from atom_core.models.base.lora.experts import load_experts
from atom_core.models.base.lora.linears import load_linear
from atom_core.models.base.lora.merging import copy_of
from atom_core.models.base.lora.plan import adaptable_layers, plan_lora
from atom_core.models.base.lora.vocabulary import load_embeddings, load_output_layer
from atom_core.runtime.lora import Factors, Lora, Replacement


def load_lora(model: Family, folder: Path) -> Lora:
    """A copy in the model's dtype, so the files may go afterwards. For DoRA, all TP ranks must call it together."""
    plan = plan_lora(model, folder)
    watch = FileWatch({folder / LORA_WEIGHTS})
    view = MappedFiles(watch).view
    factors: dict[nn.Module, list[Factors]] = {
        experts: load_experts(experts, parts, view) for experts, parts in plan.experts.items()
    }
    replacements = {}
    latent_tables: dict[nn.Module, Tensor] = {}
    for layer, planned in plan.layers.items():
        if isinstance(layer, Embedding):
            own_factors, replacement, latent_table = load_embeddings(layer, planned, view)
            if latent_table is not None:
                latent_tables[layer] = latent_table
        elif isinstance(layer, LMHead):
            own_factors, replacement = load_output_layer(layer, planned, view)
        elif isinstance(layer, Linear):
            own_factors, replacement = load_linear(model.context, layer, planned, view)
        else:
            assert isinstance(layer, RMSNorm)
            assert planned.stored.weight
            own_factors = None
            replacement = Replacement(copy_of(view(planned.stored.weight), torch.float32) + layer.stored_less)
        if own_factors:
            factors[layer] = [own_factors]
        if replacement:
            replacements[layer] = replacement
    watch.check()
    return Lora(factors, replacements, latent_tables)


def spoiled_lora(model: Family) -> Lora:
    """Stands for one that failed to load in the middle of a step. Its tokens get NaN, so only their requests fail."""

    def spoiled(linear: Linear) -> Factors:
        return Factors(torch.ones(1, len(linear.columns)), torch.ones(1, linear.local_out_features), torch.nan)

    return Lora({layer: [spoiled(layer)] for layer in adaptable_layers(model).values() if isinstance(layer, Linear)})
