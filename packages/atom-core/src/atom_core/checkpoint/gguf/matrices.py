"""The matrices of a GGUF file that cannot be used as they lie."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch, Shape
from atom_core.checkpoint.formats.stored_matrix import StoredMatrix
from atom_core.checkpoint.gguf.blocks import BLOCK_TYPES, to_matrix
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor
from atom_core.kernels.features import Feature
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize


@dataclass(frozen=True)
class _Blocks(StoredMatrix):
    stored: BlockTensor

    @property
    def column_unit(self) -> int:
        return BLOCK_TYPES[self.stored.kind].block_columns

    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        rows = fetch(self.values)
        bias = fetch(self.bias) if self.bias else None
        return [LazyMatrix(lambda layout: _read(self.stored, rows, layout)._replace(bias=bias), sources=[rows])]


@dataclass(frozen=True)
class _KeysAndValues(StoredMatrix):
    """MLA's kv_b_proj, which llama.cpp cuts in two. It transposes the keys' half, so the whole is dequantized."""

    keys: StoredTensor
    """[heads, kv_lora_rank, qk_nope_head_dim]"""
    outputs: StoredTensor
    """[heads, v_head_dim, kv_lora_rank]"""
    outputs_name: str

    @property
    def column_unit(self) -> int:
        return 1

    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        sources = (fetch(self.values), fetch(self.outputs_name))
        return [LazyMatrix(functools.partial(self._join, *sources), sources)]

    def _join(self, keys: Tensor, outputs: Tensor, layout: MemoryLayout) -> Matrix:
        halves = [_floats(self.keys, keys, layout).mT, _floats(self.outputs, outputs, layout)]
        return Matrix(torch.cat(halves, dim=1).flatten(0, 1))


def _read(stored: BlockTensor, rows: Tensor, layout: MemoryLayout) -> Matrix:
    matrix = to_matrix(stored.kind, rows, stored.columns, layout)
    for restore in stored.matrix_restorers:
        matrix = restore(matrix)
    if stored.global_scale == 1:
        return matrix
    assert matrix.super_scales is None
    factors = rows.new_full((len(rows), 1), stored.global_scale, dtype=torch.float32)
    return matrix._replace(super_scales=factors, super_columns=matrix.columns)


def _floats(stored: StoredTensor, view: Tensor, layout: MemoryLayout) -> Tensor:
    if not isinstance(stored, BlockTensor):
        return view
    matrix = _read(stored, view.flatten(0, -2), layout)
    return dequantize(matrix).to(layout.dequantized_dtype).view(_shape_of(stored))


def _shape_of(stored: StoredTensor) -> Shape:
    return (*stored.shape[:-1], stored.columns) if isinstance(stored, BlockTensor) else stored.shape


def keys_name(stem: str) -> str:
    """What the keys' half of a kv_b_proj is called."""
    return f"{stem}_keys"


def holds(claims: Claims, stem: str) -> bool:
    """Whether a matrix is one of these."""
    return isinstance(claims.stored.get(stem), BlockTensor) or keys_name(stem) in claims.stored


def claim(claims: Claims, stem: str, shape: Shape, bias: str | None) -> StoredMatrix:
    """Takes a matrix's tensors."""
    claims.needs[Feature.CONVERTED_WEIGHTS] = "GGUF"
    stored = claims.stored.get(stem)
    if not isinstance(stored, BlockTensor):
        return _claim_keys_and_values(claims, stem, shape)
    claims.taken.add(stem)
    if _shape_of(stored) != shape:
        claims.report("Misshapen tensors", f"{stored.name} has shape {list(_shape_of(stored))}, expected {list(shape)}")
    return _Blocks(shape, stem, bias, stored)


def _claim_keys_and_values(claims: Claims, stem: str, shape: Shape) -> StoredMatrix:
    outputs_name = f"{stem}_values"
    keys = claims.stored[keys_name(stem)]
    outputs = claims.stored.get(outputs_name, keys)
    claims.taken |= {keys_name(stem), outputs_name} & claims.stored.keys()
    match _shape_of(keys), _shape_of(outputs):
        case _ if outputs is keys:
            claims.report("Missing tensors", keys.name.replace("k_b", "v_b"))
        case (heads, rank, key_dim), (value_heads, value_dim, value_rank) if (heads, rank) == (value_heads, value_rank):
            if (joined := (heads * (key_dim + value_dim), rank)) != shape:
                claims.report("Misshapen tensors", f"{keys.name} and its values make {joined}, expected {shape}")
        case _:
            claims.report("Misshapen tensors", f"{keys.name} does not fit {outputs.name}")
    return _KeysAndValues(shape, keys_name(stem), None, keys, outputs, outputs_name)
