"""Ways to undo what llama.cpp's converter did to a tensor. None of them reads a weight before it is bound."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import gguf
import torch
from torch import Tensor

from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.mappings import Tensors, Values
from atom_core.checkpoint.safetensors import BlockTensor, DerivedTensor, StoredTensor
from atom_core.errors import cannot_load
from atom_core.kernels.matrix import Matrix


def change_each(tensors: Tensors, pattern: str, change: Callable[[StoredTensor], StoredTensor]) -> None:
    """Replaces the tensors whose names end in this regular expression."""
    for name in matching(tensors, pattern):
        tensors[name] = change(tensors[name])


def matching(tensors: Tensors, pattern: str) -> list[str]:
    """The names that end in this regular expression."""
    return list(filter(re.compile(f"(?:{pattern})$").search, tensors))


def split_rows(tensor: StoredTensor, sizes: Sequence[int]) -> list[StoredTensor]:
    """Views of the tensors that were joined along the first axis."""
    if (
        min(sizes) < 1
        or tensor.shape[:1] != (sum(sizes),)
        or (isinstance(tensor, BlockTensor) and tensor.shape[1:] == ())
    ):
        raise corrupt(tensor.file, f"{tensor.name} cannot be cut into {list(sizes)} rows")
    assert not tensor.restorers
    row_bytes = tensor.bytes // tensor.shape[0]
    return [
        replace(tensor, offset=tensor.offset + start * row_bytes, shape=(size, *tensor.shape[1:]))
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]


def reshaped(tensor: StoredTensor, shape: Sequence[int]) -> StoredTensor:
    """A view of floats. One of another size is left as it is, for the load plan to refuse."""
    if isinstance(tensor, BlockTensor) or math.prod(shape) != math.prod(tensor.shape):
        return tensor
    assert not tensor.restorers
    return replace(tensor, shape=tuple(shape))


def computed(tensor: StoredTensor, restorer: Callable[[Tensor], Tensor]) -> StoredTensor:
    """Floats that pass through `restorer` when they are bound. It keeps their shape, and never writes to them."""
    if isinstance(tensor, BlockTensor):
        raise cannot_load(f"{tensor.name} in {tensor.file} is {tensor.kind}, and ATOM reads it only unquantized")
    return replace(tensor, restorers=(*tensor.restorers, restorer))


def derived(shape: Sequence[int], derive: Callable[..., Tensor], *sources: StoredTensor) -> StoredTensor:
    """What `derive` makes of these floats, in the type of the first. The caller has checked their shapes."""
    first = sources[0]
    return DerivedTensor(first.name, first.file, first.offset, first.dtype, tuple(shape), sources, derive)


def as_floats(tensor: StoredTensor, dtype: torch.dtype = torch.float32) -> StoredTensor:
    """A quantized tensor is dequantized to `dtype` when it is bound. Any other stays as it is."""
    if not isinstance(tensor, BlockTensor):
        return tensor
    assert not tensor.matrix_restorers
    kind = gguf.GGMLQuantizationType[tensor.kind]

    def dequantize(rows: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(rows.numpy(), kind) * tensor.global_scale).to(dtype)

    return replace(derived((*tensor.shape[:-1], tensor.columns), dequantize, tensor), dtype=dtype)


def log_of_negative(tensor: StoredTensor) -> StoredTensor:
    """A delta net's A_log, for which the converter stores -exp(A_log)."""
    return computed(tensor, lambda rates: rates.float().neg().log())


def less_one(tensor: StoredTensor) -> StoredTensor:
    """A zero-centred norm's weight, to which the converter has added 1."""
    return computed(tensor, lambda weight: weight.float() - 1)


def centre_norms(tensors: Tensors, config: Values) -> None:
    """A mapping's `restore`, for a family whose every norm is zero-centred."""
    change_each(tensors, r"norm\.weight", less_one)


def reordered_rows(tensor: StoredTensor, order: Sequence[int]) -> StoredTensor:
    """The first axis is cut into `len(order)` equal parts, and part i becomes the stored part `order[i]`."""
    if not tensor.shape or not order or tensor.shape[0] % len(order):
        raise corrupt(tensor.file, f"{tensor.name} does not divide into {len(order)} groups of rows")
    reorder = functools.partial(_reorder, axis=0, order=order)
    if not isinstance(tensor, BlockTensor):
        return computed(tensor, reorder)
    reorder_matrix = functools.partial(_map_rows, change=reorder)
    return replace(tensor, matrix_restorers=(*tensor.matrix_restorers, reorder_matrix))


def reordered_columns(tensor: StoredTensor, order: Sequence[int]) -> StoredTensor:
    """The same for the inputs of a matrix."""
    columns = tensor.columns if isinstance(tensor, BlockTensor) else math.prod(tensor.shape[1:])
    if len(tensor.shape) != 2 or not order or columns % len(order):
        raise corrupt(tensor.file, f"{tensor.name} does not divide into {len(order)} groups of columns")
    if not isinstance(tensor, BlockTensor):
        return computed(tensor, functools.partial(_reorder, axis=1, order=order))
    if (width := columns // len(order)) % 32:
        raise cannot_load(
            f"{tensor.name} in {tensor.file} is quantized across heads of {width} columns, which ATOM must reorder",
            "Use an unquantized file of this model.",
        )
    reorder = functools.partial(_reorder_inputs, order=order)
    return replace(tensor, matrix_restorers=(*tensor.matrix_restorers, reorder))


def _reorder(values: Tensor, axis: int, order: Sequence[int]) -> Tensor:
    parts: Tensor = values.unflatten(axis, (len(order), -1))
    return parts.index_select(axis, torch.tensor(order, device=values.device)).flatten(axis, axis + 1)


def _map_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Changes each tensor that has a row for each output, which a codebook has not."""
    return matrix._replace(codebook=None).map(change)._replace(codebook=matrix.codebook)


def _reorder_inputs(matrix: Matrix, order: Sequence[int]) -> Matrix:
    """A scale that several parts share is repeated for each."""

    def reorder(terms: Tensor) -> Tensor:
        repeats = math.lcm(terms.shape[1], len(order)) // terms.shape[1]
        return _reorder(terms.repeat_interleave(repeats, dim=1), 1, order)

    width = matrix.columns // len(order)
    return _map_rows(matrix, reorder)._replace(
        block_columns=math.gcd(matrix.block_columns, width),
        super_columns=matrix.super_columns and math.gcd(matrix.super_columns, width),
    )
