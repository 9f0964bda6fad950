"""Compares each op of a 16-bit run with the float32 kernels, on that op's own inputs.

No error carries over from one op to the next, and none can change a choice of experts. So the bound is that of a few
roundings, whatever the model's depth.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atom_core.comparison import relative_error
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.verification.steps import LARGEST_ERROR

_NOT_MEASURED = {"quantize", "all_reduce", "all_gather"}
# An op returns nothing. One that the CPU makes of other ops is measured through those.
_OPS = [
    name
    for name, method in inspect.getmembers(Kernels, inspect.isfunction)
    if name in vars(CpuKernels).keys() - _NOT_MEASURED and inspect.signature(method).return_annotation is None
]


class Measures(NamedTuple):
    """Of the differences between an op's outputs and their references, each as a share of a token's length."""

    median: float
    worst: float
    bias: float
    """The median of the part that lies along the true output. Rounding has next to none, and a wrong scale is all."""


# One rounding to 8 bits moves a matmul by about 0.7%, and an MLP has two. A token with an outlier moves by far more.
_INTEGER_BOUNDS = Measures(median=0.04, worst=0.3, bias=0.01)


def bounds_of(dtype: torch.dtype, is_integer: bool) -> Measures:
    """One rounding to `dtype` moves a value by at most half of its epsilon."""
    epsilon = torch.finfo(dtype).eps
    return _INTEGER_BOUNDS if is_integer else Measures(median=epsilon, worst=4 * epsilon, bias=epsilon / 2)


class _Kind(NamedTuple):
    """Calls that are measured together. Another shape may take another kernel, whose fault a median would hide."""

    op: str
    is_integer: bool
    """Whether it multiplies integer weights with rounded activations."""
    shape: torch.Size


class _ExactTable(NamedTuple):
    table: ExpertTable
    is_integer: bool


class OpWatch:
    """Takes over `kernels` before any weight is bound. From then on each call of an op is measured."""

    def __init__(self, kernels: CpuKernels, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._differences: dict[_Kind, list[Tensor]] = {}
        self._exact = CpuKernels(torch.device("cpu"), kernels.isa, kernels.threads)
        self._unpacked: dict[int, Matrix] = {}
        self._tables: dict[ExpertTable, _ExactTable] = {}
        wrappers = {name: partial(self._compare, name, getattr(kernels, name)) for name in _OPS}
        vars(kernels).update(
            wrappers,
            expert_table=partial(self._expert_table, kernels.expert_table),
            layout=copy.copy(kernels.layout),
        )
        vars(kernels.layout).update(repack=partial(self._repack, kernels.layout.repack))
        vars(kernels.recorder).update(record=_run_unrecorded)

    def report(self) -> list[dict[str, Any]]:
        """For each op in the order of its first call, its `Measures` in its worst shape, and their bounds."""
        by_op: dict[tuple[str, bool], list[Measures]] = {}
        for kind, differences in self._differences.items():
            errors, biases = torch.cat(differences).unbind(1)
            measures = Measures(float(errors.median()), float(errors.max()), float(biases.quantile(0.5).abs()))
            by_op.setdefault((kind.op, kind.is_integer), []).append(measures)
        return [
            {
                "op": f"{op} on integers" if is_integer else op,
                **Measures(*map(max, zip(*by_shape, strict=True)))._asdict(),
                "bounds": bounds_of(self._dtype, is_integer)._asdict(),
            }
            for (op, is_integer), by_shape in by_op.items()
        ]

    def _repack(self, repack: Callable[[Matrix], None], matrix: Matrix) -> None:
        """A repacked matrix gives up its rows, which the reference computes from."""
        assert matrix.packed is not None
        self._unpacked[matrix.packed.data_ptr()] = matrix._replace(packed=None).map(torch.clone)
        repack(matrix)

    def _expert_table(
        self,
        make_table: Callable[..., ExpertTable],
        experts: Sequence[Expert],
        expert_map: Tensor,
        activation: Activation | None = None,
    ) -> ExpertTable:
        arguments = _ReferenceArguments(self._unpacked, self._tables)
        exact_table = self._exact.expert_table(arguments.of(experts), expert_map, activation)
        table = make_table(experts, expert_map, activation)
        self._tables[table] = _ExactTable(exact_table, arguments.is_integer)
        return table

    def _compare(self, name: str, op: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = _ReferenceArguments(self._unpacked, self._tables)
        getattr(self._exact, name)(*arguments.of(args), **{key: arguments.of(value) for key, value in kwargs.items()})
        # An op's outputs are whatever its reference has written, which in a cache is only a few rows.
        outputs = [
            (own, reference, _changed(own.to(reference.dtype), reference))
            for own, reference in arguments.tensors.values()
        ]
        op(*args, **kwargs)
        for own, reference, is_written in outputs:
            if is_written.any():
                kind = _Kind(args[0].__name__ if name == "custom" else name, arguments.is_integer, own.shape)
                self._differences.setdefault(kind, []).append(_differences(own, reference, is_written))


class _ReferenceArguments:
    """The arguments of one call, as the float32 kernels take them."""

    def __init__(self, unpacked: dict[int, Matrix], tables: dict[ExpertTable, _ExactTable]) -> None:
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        """Each tensor that the op may write, and its copy."""
        self.is_integer = False
        self._unpacked = unpacked
        self._tables = tables

    def of(self, value: Any) -> Any:
        if isinstance(value, Matrix):
            if value.packed is None:
                return value
            self.is_integer |= value.encoding is not Encoding.PLAIN
            return self._unpacked[value.packed.data_ptr()]._replace(bias=value.bias)
        if isinstance(value, ExpertTable):
            table, is_integer = self._tables[value]
            self.is_integer |= is_integer
            return table
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if id(value) not in self.tensors:
                dtype = torch.float32 if value.is_floating_point() else value.dtype
                self.tensors[id(value)] = (value, value.to(dtype, copy=True))
            return self.tensors[id(value)][1]
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(self.of, value))
        return value


def _run_unrecorded(ops: Callable[[], object]) -> None:
    """A replay would pass the wrappers by."""
    ops()


def _changed(first: Tensor, second: Tensor) -> Tensor:
    """Memory that nothing has written yet may hold NaN."""
    return (first != second) & ~(first.isnan() & second.isnan())


def _differences(actual: Tensor, expected: Tensor, is_written: Tensor) -> Tensor:
    """[rows, 2], for each row that was written: the length of its difference, and the part along the expected row."""
    is_written = is_written.reshape(len(expected), -1)
    rows = is_written.any(1)
    # Below this, the dtype has fewer digits.
    shortest = torch.finfo(actual.dtype if actual.is_floating_point() else torch.float32).smallest_normal
    actual, expected = (
        values.reshape(is_written.shape)[rows].double().where(is_written[rows], 0) for values in (actual, expected)
    )
    min_norm = shortest * expected.shape[1] ** 0.5
    errors = relative_error(actual, expected, dim=1, min_norm=min_norm)
    biases = ((actual - expected) * expected).sum(1) / expected.norm(dim=1).clamp(min=min_norm) ** 2
    shares = torch.stack([errors, biases], dim=1)
    return shares.nan_to_num(LARGEST_ERROR).clamp(-LARGEST_ERROR, LARGEST_ERROR)
