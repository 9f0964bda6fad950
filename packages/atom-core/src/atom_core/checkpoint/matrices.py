"""Finds the tensors that make up one matrix, or a stack of them, in whichever layout they are stored."""

from atom_core.checkpoint.claims import Claims, Shape
from atom_core.checkpoint.formats import gptq_awq, row_major
from atom_core.checkpoint.formats.stored_matrix import StoredMatrix
from atom_core.checkpoint.gguf import matrices as gguf
from atom_core.kernels.interface import FLOAT_DTYPES


def stored_name(claims: Claims, stem: str) -> str | None:
    """The name of a matrix's values, if the checkpoint has them."""
    names = (*row_major.value_names(stem), gptq_awq.value_name(stem), gguf.keys_name(stem))
    return next((name for name in names if name in claims.stored), None)


def is_quantized(claims: Claims, stem: str) -> bool:
    """Whether a matrix is stored, and otherwise than as one tensor of floats of 16 or 32 bits."""
    values = stored_name(claims, stem)
    return values is not None and (values == gguf.keys_name(stem) or claims.stored[values].dtype not in FLOAT_DTYPES)


def claim_matrix(claims: Claims, stem: str, shape: Shape, bias: str | None, transposed: bool = False) -> StoredMatrix:
    """`stem` is the unquantized weight's name. If it is `transposed`, it is stored with its inputs first."""
    if bias:
        claims.take(bias, FLOAT_DTYPES, shape[:-1])
    values = stored_name(claims, stem) or stem
    if values == gptq_awq.value_name(stem) and claims.weight_format.packing and len(shape) == 2:
        return gptq_awq.claim(claims, stem, shape, bias)
    if gguf.holds(claims, stem):
        return gguf.claim(claims, stem, shape, bias)
    return row_major.claim(claims, stem, values, shape, bias, transposed)
