"""Activation order: a quantizer has put the inputs into groups by their importance, wherever they lie."""

import torch
from torch import Tensor

from atom_core.errors import cannot_load
from atom_core.kernels.bits import BitSelection, bit_indices
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import GROUP, Matrix


def sort_by_group(matrix: Matrix, group_ids: Tensor, columns: range, layout: MemoryLayout) -> Matrix:
    """Some inputs of the matrix, with each group's side by side. A group that they hold only part of is padded."""
    assert matrix.scales is not None
    if torch.equal(group_ids.long(), torch.arange(matrix.columns) // matrix.block_columns):
        return matrix.inputs(columns.start, columns.stop)
    num_groups = matrix.scales.shape[1]
    if group_ids.min() < 0 or group_ids.max() >= num_groups:
        raise cannot_load(f"a g_idx names a group outside the {num_groups} that its matrix has scales for")

    groups, inputs = group_ids[columns.start : columns.stop].long().sort(stable=True)
    sizes = groups.bincount(minlength=num_groups)
    block_columns = GROUP if (sizes % matrix.block_columns).any() else matrix.block_columns
    padding = -sizes % block_columns
    places = torch.arange(len(inputs)) + (padding.cumsum(0) - padding)[groups]
    order = torch.full((int((sizes + padding).sum()),), -1).index_copy_(0, places, inputs)
    blocks = torch.repeat_interleave((sizes + padding) // block_columns)
    return matrix._replace(
        weight=_gather_codes(matrix, order.clamp(min=0) + columns.start, layout),
        bias=None if columns.start else matrix.bias,
        scales=matrix.scales[:, blocks],
        zeros=None if matrix.zeros is None else matrix.zeros[:, blocks],
        columns=len(columns),
        block_columns=block_columns,
        order=order.int(),
    )


def _gather_codes(matrix: Matrix, columns: Tensor, layout: MemoryLayout) -> Tensor:
    codes = bit_indices(matrix.weight.shape[1]).view(-1, 8 // matrix.encoding.values_per_byte)
    return layout.select_bits(matrix.weight, BitSelection.of(codes[columns]))
