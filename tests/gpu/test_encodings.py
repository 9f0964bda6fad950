"""Each back end decodes every entry of the table of weight encodings, and refuses what it does not know."""

import pytest
import torch

from atom_core.kernels.aiter.weights import WeightForm, weight_form
from atom_core.kernels.arguments import Capacity
from atom_core.kernels.encodings import Encoding, EncodingSpec
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.triton.backend import TritonKernels
from tests.support.kernels.tensors import QUANTIZED_ON_GPUS, REFERENCE

_UNKNOWN = len(Encoding)
_BYTES = [0x00, 0x38, 0xC1, 0x97]
# What those bytes stand for, worked out from each format's definition.
_VALUES = {
    Encoding.FP8: [0, 1, -2.25, -15 / 256],
    Encoding.INT8: [0, 56, -63, -105],
    Encoding.OFFSET_INT8: [-128, -72, 65, 23],
    Encoding.OFFSET_INT4: [-8, -8, 0, -5, -7, 4, -1, 1],
    Encoding.FP4: [0, 0, 0, 1.5, 0.5, -2, 6, -0.5],
    Encoding.UINT4: [0, 0, 8, 3, 1, 12, 7, 9],
    Encoding.UINT5: [0, 24, 1, 23],
    Encoding.OFFSET_INT5: [-16, 8, -15, 7],
    Encoding.OFFSET_INT6: [-32, 24, -31, -9],
    Encoding.NONLINEAR4: [-127, -127, 1, -65, -104, 53, -10, 13],
}


@pytest.fixture(params=["reference", "triton"])
def kernels(request, device):
    return REFERENCE if request.param == "reference" else TritonKernels(device, Capacity())


def one_row(encoding, columns):
    codes = torch.tensor([_BYTES], dtype=torch.uint8)
    return Matrix(codes, scales=torch.ones(1, 1), encoding=encoding, columns=columns, block_columns=columns)


def weights_of(kernels, matrix, device):
    """Read through a matmul with the identity."""
    out = torch.empty(matrix.columns, 1, device=device)
    kernels.linear(out, torch.eye(matrix.columns, device=device), [matrix.map(lambda tensor: tensor.to(device))])
    return out[:, 0].tolist()


def redefined(monkeypatch, spec):
    monkeypatch.setattr(Encoding.UINT4, "_value_", spec)
    return Encoding.UINT4


def test_every_encoding_on_gpus_has_its_values_worked_out():
    assert set(_VALUES) == set(QUANTIZED_ON_GPUS)


@pytest.mark.parametrize("encoding", _VALUES, ids=lambda one: one.name)
def test_each_encoding_is_decoded(kernels, device, encoding):
    matrix = one_row(encoding, len(_BYTES) * encoding.values_per_byte)
    assert weights_of(kernels, matrix, device) == _VALUES[encoding]


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (EncodingSpec("unsigned", bits=2, offset=2, on_gpus=True), [-2, -2, -2, 1, -1, -2, 1, -1]),
        (EncodingSpec("nonlinear", bits=4, levels=tuple(range(0, 48, 3)), on_gpus=True), [0, 0, 24, 9, 3, 36, 21, 27]),
    ],
    ids=["int2", "levels"],
)
def test_a_row_is_all_that_other_codes_need(kernels, device, monkeypatch, spec, values):
    assert weights_of(kernels, one_row(redefined(monkeypatch, spec), 8), device) == values


def test_triton_refuses_a_new_row_by_name(device, monkeypatch):
    encoding = redefined(monkeypatch, EncodingSpec("unsigned", bits=2))
    with pytest.raises(ValueError, match="does not take UINT4 weights"):
        weights_of(TritonKernels(device, Capacity()), one_row(encoding, 8), device)


def test_an_encoding_outside_the_table_is_refused(kernels, device):
    with pytest.raises(ValueError, match="not a known weight encoding"):
        weights_of(kernels, one_row(_UNKNOWN, 4), device)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (EncodingSpec("e5m2", bits=8, on_gpus=True), "e5m2|cannot decode this number format"),
        (EncodingSpec("unsigned", bits=12, on_gpus=True), "cannot unpack codes"),
        (EncodingSpec("signed", bits=4, on_gpus=True), "cannot read signed codes"),
    ],
    ids=["e5m2", "uint12", "int4"],
)
def test_a_new_entry_is_refused_until_it_is_implemented(kernels, device, monkeypatch, spec, message):
    encoding = redefined(monkeypatch, spec)
    with pytest.raises(Exception, match=message):  # Triton's compiler and its interpreter raise different classes
        weights_of(kernels, one_row(encoding, 4), device)


def test_triton_refuses_terms_that_it_would_leave_out(device):
    with pytest.raises(ValueError, match="does not take a matrix with mins"):
        weights_of(
            TritonKernels(device, Capacity()), one_row(Encoding.UINT4, 8)._replace(mins=torch.ones(1, 1)), device
        )


def in_square_blocks(encoding):
    codes = torch.zeros(128, 128, dtype=torch.uint8)
    return Matrix(codes, scales=torch.ones(1, 1), encoding=encoding, columns=128, block_rows=128, block_columns=128)


def test_aiter_takes_plain_and_fp8_and_leaves_the_rest_to_triton():
    forms = {encoding: weight_form(in_square_blocks(encoding)) for encoding in Encoding}
    assert forms == dict.fromkeys(Encoding) | {Encoding.PLAIN: WeightForm.PLAIN, Encoding.FP8: WeightForm.BLOCK_FP8}


def test_aiter_refuses_an_unknown_encoding(monkeypatch):
    with pytest.raises(ValueError, match="not a known weight encoding"):
        weight_form(in_square_blocks(_UNKNOWN))
    encoding = redefined(monkeypatch, EncodingSpec("e5m2", bits=8))
    with pytest.raises(AssertionError, match="e5m2"):
        weight_form(in_square_blocks(encoding))
