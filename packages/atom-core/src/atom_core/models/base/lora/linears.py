"""This rank's part of what an adapter does to a linear layer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.kernels.matrix import Matrix
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear
from atom_core.models.base.lora.experts import View
from atom_core.models.base.lora.merging import copy_of, merged_rows
from atom_core.models.base.lora.plan import PlannedLayer
from atom_core.runtime.lora import Factors, Replacement


def load_linear(
    context: Context, linear: Linear, planned: PlannedLayer, view: View
) -> tuple[Factors | None, Replacement | None]:
    """It has one or the other."""
    stored = planned.stored
    columns = slice(linear.columns.start, linear.columns.stop)

    def local_rows(tensor: StoredTensor) -> Tensor:
        outputs = _in_stored_order(planned, linear, view(tensor))
        return torch.cat([outputs[rows.start : rows.stop] for rows in linear.row_ranges])

    if stored.weight:
        # Of the ranks that divide the inputs, only the first adds the bias.
        bias = copy_of(local_rows(stored.bias), torch.float32) if stored.bias and not columns.start else None
        return None, Replacement(copy_of(local_rows(stored.weight)[:, columns], context.dtype), bias)

    assert stored.lora_a
    assert stored.lora_b
    lora_a = view(stored.lora_a)[:, columns]
    lora_b = local_rows(stored.lora_b)
    factors = Factors(copy_of(lora_a, context.dtype), copy_of(lora_b.T, context.dtype), planned.scale)

    def merged() -> Iterable[Tensor]:
        return merged_rows(context, linear.matrices, lora_b, lora_a.float() * planned.scale)

    if stored.magnitudes:
        squares = torch.cat([block.square().sum(1) for block in merged()])
        if len(linear.columns) < linear.in_features:
            context.groups.tp.all_reduce(squares)
        gains = local_rows(stored.magnitudes).float() / squares.sqrt()
        # DoRA does not scale the bias.
        factors = factors._replace(gains=gains, offsets=torch.cat(list(map(_bias_of, linear.matrices))) * (1 - gains))
    if linear.keep_rows:  # an op reads it transposed, and so needs the sum
        weight = torch.cat(list(merged()))
        scaled = weight if factors.gains is None else weight * factors.gains[:, None]
        return None, Replacement(scaled.to(context.dtype))
    return factors, None


def _bias_of(matrix: Matrix) -> Tensor:
    return torch.zeros(len(matrix.weight), dtype=torch.float32) if matrix.bias is None else matrix.bias.float()


def _in_stored_order(planned: PlannedLayer, linear: Linear, outputs: Tensor) -> Tensor:
    """Some GGUF files interleave the two halves of each query and key, and an adapter has transformers' order."""
    parent = planned.parent
    if not (isinstance(parent, Attention) and parent.has_interleaved_rows and linear in (parent.q_proj, parent.k_proj)):
        return outputs
    halves: Tensor = outputs.unflatten(0, (-1, 2, parent.head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)
