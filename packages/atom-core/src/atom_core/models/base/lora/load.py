"""Copies this rank's part of an adapter into memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from atom_core.checkpoint import peft
from atom_core.checkpoint.files import locate_lora
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.names import LORA_WEIGHTS
from atom_core.checkpoint.safetensors import read_header
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import cannot_load
from atom_core.layers.embedding import Embedding, LMHead
from atom_core.layers.linear import Linear
from atom_core.layers.norm import RMSNorm
from atom_core.models.base.family import Family
from atom_core.models.base.lora.experts import View, load_experts
from atom_core.models.base.lora.linears import load_linear
from atom_core.models.base.lora.merging import copy_of
from atom_core.models.base.lora.plan import LoraPlan, adaptable_layers, plan_lora
from atom_core.models.base.lora.vocabulary import load_embeddings, load_output_layer
from atom_core.parallel.groups import Group
from atom_core.runtime.lora import Factors, Lora, Replacement

_DIGEST_BYTES = 32


def load_lora(model: Family, name: str | Path) -> Lora:
    """From a folder or the hub. It is a copy in the model's dtype, so the files may go afterwards.

    All TP ranks must call it together, since DoRA sums over them. If it raises on one, it does on all.
    """
    tp = model.context.groups.tp
    with _agreeing(tp) as seen:
        folder = locate_lora(str(name))
        digest = peft.digest(folder)
        seen += bytes.fromhex(digest)
        plan = plan_lora(model, folder)
        watch = FileWatch({folder / LORA_WEIGHTS})
        files = MappedFiles(watch)
        files.view(next(iter(read_header(folder / LORA_WEIGHTS).values())))  # once mapped, it outlasts its deletion
    lora = _copy_parts(model, plan, files.view, digest)
    with _agreeing(tp):
        watch.check()
        if peft.digest(folder) != digest:
            raise cannot_load(f"{folder} changed while it was loading", "Load it again.")
    return lora


def spoiled_lora(model: Family) -> Lora:
    """Stands for one that failed to load in the middle of a step. Its tokens get NaN, so only their requests fail."""

    def spoiled(linear: Linear) -> Factors:
        return Factors(torch.ones(1, len(linear.columns)), torch.ones(1, linear.local_out_features), torch.nan)

    return Lora({layer: [spoiled(layer)] for layer in adaptable_layers(model).values() if isinstance(layer, Linear)})


@contextmanager
def _agreeing(tp: Group) -> Iterator[bytearray]:
    """Raises unless the body succeeds on every rank, and each adds the same bytes, if any, to those that it gets."""
    seen = bytearray()
    own = torch.zeros(1 + _DIGEST_BYTES, dtype=torch.float32)
    try:
        yield seen
        own[: 1 + len(seen)] = torch.tensor([1, *seen])
    finally:
        total = own.clone()
        tp.all_reduce(total)
    if not total.equal(own * tp.size):
        raise cannot_load(
            "another rank failed to read its adapter, or read other files",
            "Give every node the same files at the same path, and load it again.",
        )


def _copy_parts(model: Family, plan: LoraPlan, view: View, digest: str) -> Lora:
    factors: dict[nn.Module, list[Factors]] = {
        experts: load_experts(experts, parts, view) for experts, parts in plan.experts.items()
    }
    replacements: dict[nn.Module, Replacement] = {}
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
    return Lora(factors, replacements, latent_tables, digest)
