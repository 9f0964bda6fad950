from collections.abc import Sequence

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.keeping import Keeper
from atom_core.checkpoint.matrices import claim_matrix, is_quantized
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight


class Linear(SelfLoading):
    """Declared whole. A rank keeps its `rows`, or its `columns`, whose products are partial sums.

    Quantizing on load leaves it at least `least_bits`.
    """

    matrix: Matrix

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        *,
        rows: range | None = None,
        columns: range | None = None,
        least_bits: int = 4,
    ) -> None:
        super().__init__()
        self.rows = range(outputs) if rows is None else rows
        self.columns = range(inputs) if columns is None else columns
        self.outputs, self.least_bits = len(self.rows), least_bits
        self.weight = declare_weight(outputs, inputs)
        self.bias = declare_weight(outputs) if bias else None
        self._quantized: Matrix | None = None

    @property
    def matrices(self) -> list[Matrix]:
        return [self.matrix]

    @property
    def share(self) -> float:
        """Of the stored bytes, that this rank keeps."""
        return self.outputs * len(self.columns) / self.weight.numel()

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if not is_quantized(claims, f"{path}.weight"):
            return None
        stored = claim_matrix(
            claims, f"{path}.weight", tuple(self.weight.shape), None if self.bias is None else f"{path}.bias"
        )
        claims.cuts[path] = stored.check_cut

        def bind(fetch: Fetch) -> None:
            (self._quantized,) = stored.bind(fetch)

        return bind

    def keep(self, keeper: Keeper) -> None:
        self.matrix = self._keep_rows(keeper, self.rows)
        del self.weight, self.bias, self._quantized

    def _keep_rows(self, keeper: Keeper, rows: range) -> Matrix:
        whole = self._quantized or Matrix(self.weight, self.bias)
        return keeper.matrix(
            whole.rows(rows.start, rows.stop).inputs(self.columns.start, self.columns.stop), self.least_bits
        )


class PartedLinear(Linear):
    """A rank keeps several runs of its rows."""

    def __init__(self, inputs: int, outputs: int, parts: Sequence[range]) -> None:
        super().__init__(inputs, outputs)
        self.parts, self.outputs = parts, sum(map(len, parts))

    @property
    def matrices(self) -> list[Matrix]:
        return self._matrices

    def keep(self, keeper: Keeper) -> None:
        self._matrices = [self._keep_rows(keeper, rows) for rows in self.parts]
        del self.weight, self.bias, self._quantized


def channels(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def project(context: Context, role: str, x: Tensor, *linears: Linear, dtype: torch.dtype | None = None) -> Tensor:
    """The outputs of all `linears` side by side, from one op. Their weights are never concatenated."""
    out = context.buffer(role, len(x), sum(linear.outputs for linear in linears), dtype=dtype)
    context.kernels.linear(out, x, [matrix for linear in linears for matrix in linear.matrices])
    return out
