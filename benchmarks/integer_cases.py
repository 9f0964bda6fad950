"""The kernel benchmark's cases in 8 and 4 bits, at the shapes of SmolLM2-1.7B and Granite 1B-A400M."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from atom_core.checkpoint.gguf.blocks import to_matrix
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from benchmarks.cases import Case, Weights, linear, moe, noise


class Integers(NamedTuple):
    """A format of weights."""

    bits: int
    group_size: int = 32
    has_zeros: bool = False

    @property
    def weights(self) -> Weights:
        name = f"int{self.bits}" + (f", groups of {self.group_size} with zeros" if self.has_zeros else "")
        return Weights(name, self.bits / 8 + (2 + self.has_zeros) / self.group_size, self._matrices)

    def _matrices(self, kernels: Kernels, count: int, rows: int, columns: int) -> list[Matrix]:
        """Random codes, bound as a model's are."""
        materializer = Materializer(torch.clone, kernels)
        scales = noise(rows, columns // self.group_size)
        stored = Matrix(
            weight=torch.randint(256, (rows, columns * self.bits // 8), dtype=torch.uint8),
            scales=scales / 128,
            zeros=torch.ones_like(scales, dtype=torch.int8) if self.has_zeros else None,
            encoding=Encoding.OFFSET_INT4 if self.bits == 4 else Encoding.OFFSET_INT8,
            columns=columns,
            block_columns=self.group_size,
        )
        return [materializer.matrix(stored.map(torch.clone)) for _ in range(count)]


def gguf_weights(kind: str) -> Weights:
    """One of GGUF's types, with random codes and scales."""
    block_columns, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]

    def matrices(kernels: Kernels, count: int, rows: int, columns: int) -> list[Matrix]:
        materializer = Materializer(torch.clone, kernels)
        # These bytes make every float16 a small, normal number.
        stored = torch.randint(4, 16, (rows, columns // block_columns * block_bytes), dtype=torch.uint8)
        matrix = to_matrix(kind, stored, columns, kernels.layout)
        return [materializer.matrix(matrix.map(torch.clone)) for _ in range(count)]

    return Weights(kind, block_bytes / block_columns, matrices)


def integer_cases() -> Iterator[Case]:
    """Every case, in the order of the table."""
    for integers in (Integers(8), Integers(4), Integers(4, 128, has_zeros=True)):
        for num_tokens in (1, 16, 512):
            yield linear(8192, 2048, num_tokens, integers.weights)
    for kind in ("Q4_K", "Q6_K"):
        for num_tokens in (1, 16, 512):
            yield linear(8192, 2048, num_tokens, gguf_weights(kind))
    for integers in (Integers(8), Integers(4)):
        for num_tokens in (1, 16, 512):
            yield moe("Granite", 32, 8, 1024, 512, num_tokens, integers.weights)
