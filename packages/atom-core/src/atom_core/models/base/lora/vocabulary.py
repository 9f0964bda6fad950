"""This rank's part of what an adapter does to the embeddings and the output layer.

Training may have resized them, so an adapter's tensors may end before a rank's share of the vocabulary does.
"""

import torch
from torch import Tensor

from atom_core.checkpoint.peft import StoredLayer
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.layers.embedding import ABSENT_LOGIT, Embedding, LMHead
from atom_core.models.base.lora.experts import View
from atom_core.models.base.lora.merging import ROWS_AT_ONCE, copy_of, merged_rows
from atom_core.models.base.lora.plan import PlannedLayer
from atom_core.runtime.lora import Factors, Replacement


def load_embeddings(
    layer: Embedding, planned: PlannedLayer, view: View
) -> tuple[Factors | None, Replacement | None, Tensor | None]:
    """The last is the table of the factors' inputs."""
    stored = planned.stored
    context = layer.context
    base = layer.quantized or Matrix(layer.weight)
    replacement = None
    if rows := _changed_rows(layer, base, stored, view):
        places = sorted(rows)
        row_of_token = torch.full((layer.vocab_size, 1), -1, dtype=torch.int32)
        row_of_token[layer.tokens.start + torch.tensor(places), 0] = torch.arange(len(places), dtype=torch.int32)
        replacement = Replacement(_rows_at(layer, places, stored, view), row_of_token=row_of_token)
    if not (stored.lora_a and stored.lora_b):
        return None, replacement, None

    latents = _local(layer, view(stored.lora_a).T)
    up = view(stored.lora_b).T
    factors = Factors(torch.eye(len(up), dtype=context.dtype), copy_of(up, context.dtype), planned.scale)
    if stored.magnitudes:
        squares = torch.zeros(len(layer.columns), dtype=torch.float32)
        for block in merged_rows(context, [_trained(layer, base, stored, view)], latents, up.float() * planned.scale):
            squares += torch.from_numpy(block.square().numpy().sum(0))  # torch's order would follow its threads
        if context.groups.tp.size > 1:
            context.groups.tp.all_reduce(squares)
        gains = view(stored.magnitudes).float() / squares.sqrt()
        factors = factors._replace(gains=gains, offsets=torch.zeros_like(gains))
    return factors, replacement, copy_of(latents, context.dtype)


def load_output_layer(layer: LMHead, planned: PlannedLayer, view: View) -> tuple[Factors | None, Replacement | None]:
    """The tokens that the adapter's vocabulary lacks are never chosen."""
    stored = planned.stored
    context = layer.context
    whole = stored.weight or stored.lora_b
    size = whole.shape[0] if whole else layer.out_features
    dropped = set(range(max(size - layer.tokens.start, 0), len(layer.rows))) - _trained_places(layer, stored).keys()
    replacement = None
    if rows := _changed_rows(layer, layer.matrix, stored, view) | dropped:
        places = sorted(rows)
        bias = torch.tensor([ABSENT_LOGIT if place in dropped else 0.0 for place in places], dtype=torch.float32)
        outputs = None if len(places) == len(layer.tokens) else torch.tensor(places)
        replacement = Replacement(_rows_at(layer, places, stored, view), bias, outputs)
    if not (stored.lora_a and stored.lora_b):
        return None, replacement

    lora_a = view(stored.lora_a)
    lora_b = _local(layer, view(stored.lora_b))
    factors = Factors(copy_of(lora_a, context.dtype), copy_of(lora_b.T, context.dtype), planned.scale)
    if stored.magnitudes:
        trained = _trained(layer, layer.matrix, stored, view)
        blocks = merged_rows(context, [trained], lora_b, lora_a.float() * planned.scale)
        norms = torch.cat([block.square().sum(1) for block in blocks]).sqrt()
        gains = _local(layer, view(stored.magnitudes)).float() / norms
        factors = factors._replace(gains=gains, offsets=torch.zeros_like(gains))
    return factors, replacement


def _local(layer: Embedding | LMHead, by_token: Tensor) -> Tensor:
    return by_token[layer.tokens.start : layer.tokens.stop]


def _trained(layer: Embedding | LMHead, base: Matrix, stored: StoredLayer, view: View) -> Matrix:
    """The rows that the factors were trained on."""
    return Matrix(_local(layer, view(stored.weight))) if stored.weight else base


def _trained_places(layer: Embedding | LMHead, stored: StoredLayer) -> dict[int, int]:
    """The row of `token_rows` for each place among this rank's tokens that has one."""
    return {token - layer.tokens.start: row for row, token in enumerate(stored.token_ids) if token in layer.tokens}


def _changed_rows(layer: Embedding | LMHead, base: Matrix, stored: StoredLayer, view: View) -> set[int]:
    """Their places among this rank's tokens. PEFT often saves a whole table of which few rows or none have changed."""
    changed = set(_trained_places(layer, stored))
    if not stored.weight:
        return changed
    saved = _local(layer, view(stored.weight))
    is_changed = torch.ones(len(saved), dtype=torch.bool)
    num_comparable = min(len(saved), len(layer.rows)) if base.encoding is Encoding.PLAIN else 0
    dtype = layer.context.dtype
    for start in range(0, num_comparable, ROWS_AT_ONCE):
        block = slice(start, min(start + ROWS_AT_ONCE, num_comparable))
        is_changed[block] = (saved[block].to(dtype) != base.weight[block].to(dtype)).any(1)
    if 2 * is_changed.sum() > len(saved):  # whole rows of logits are copied faster than scattered ones
        return changed | set(range(len(saved)))
    return changed | set(is_changed.nonzero()[:, 0].tolist())


def _rows_at(layer: Embedding | LMHead, places: list[int], stored: StoredLayer, view: View) -> Tensor:
    """The adapter's rows for these rising places. Those that it lacks are zeros."""
    rows = torch.zeros(len(places), len(layer.columns), dtype=layer.context.dtype)
    if stored.weight:
        saved = _local(layer, view(stored.weight))
        present = torch.tensor([place for place in places if place < len(saved)], dtype=torch.int64)
        for out, own in zip(rows[: len(present)].split(ROWS_AT_ONCE), present.split(ROWS_AT_ONCE), strict=True):
            out.copy_(saved[own])
    if stored.token_rows and (trained := _trained_places(layer, stored)):
        own = torch.searchsorted(torch.tensor(places), torch.tensor(list(trained)))
        rows[own] = view(stored.token_rows)[list(trained.values())].to(rows.dtype)
    return rows
