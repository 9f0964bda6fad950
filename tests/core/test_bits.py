"""Rearranging the bits of rows, and the threads on which loading does so."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.kernels import bits
from atom_core.kernels.bits import ZERO, BitSelection, bit_indices
from atom_core.kernels.cpu import native
from tests.support.kernels.tensors import REFERENCE
from tests.support.models.gguf_files import save_pair
from tests.support.strategies import seeds


@given(
    num_rows=st.sampled_from([0, 1, 7, 8, 9, 24, 25, 3000]),
    in_bytes=st.integers(1, 70),
    num_runs=st.integers(1, 70),
    run=st.sampled_from([1, 3, 4, 8]),
    seed=seeds,
)
def test_each_bit_comes_from_where_its_index_says(cpu, num_rows, in_bytes, num_runs, run, seed):
    torch.manual_seed(seed)
    rows = torch.randint(256, (num_rows, in_bytes + 3), dtype=torch.uint8)[:, 3:]
    indices = (torch.randint(8 * in_bytes - run + 1, (num_runs, 1)) + torch.arange(run)).flatten()
    indices[torch.rand(len(indices)) < 0.1] = ZERO
    chosen = np.unpackbits(rows.numpy(), axis=1, bitorder="little")[:, indices.numpy()] * (indices != ZERO).numpy()
    expected = torch.tensor(np.packbits(chosen, axis=1, bitorder="little"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bits, "_BYTES_AT_A_TIME", 1000)
        for kernels in (REFERENCE, cpu):
            assert torch.equal(kernels.layout.select_bits(rows, BitSelection.of(indices)), expected)


@pytest.mark.parametrize("width", [1, 7, 8, 37])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2, 1:], lambda x: x.T, lambda x: x[0]])
def test_a_copy_fills_its_tensor_and_nothing_after_it(cpu, width, view):
    weight = view(torch.randn(64, width).bfloat16())
    memory = torch.zeros(weight.numel() + 16, dtype=torch.bfloat16)
    out = memory[:-16].view(weight.shape)
    cpu.layout.copy(out, weight)
    assert torch.equal(out, weight)
    assert not memory[-16:].any()


@pytest.mark.parametrize(
    ("rows", "moves", "message"),
    [
        (torch.ones(2, 4).byte(), BitSelection.of(bit_indices(5)).moves, "reads byte 4 of a row of 4"),
        (torch.ones(2, 4).byte(), torch.tensor([[[-1, 0, 1]]]).int(), "reads byte -1"),
        (torch.ones(2, 4).byte(), torch.tensor([[[0, 8, 1]]]).int(), "shift a byte by 8"),
        (torch.ones(2, 4).byte(), torch.tensor([[[0, 0, 1]]]), "moves must be int32"),
        (torch.ones(2, 4).byte(), torch.ones(1, 0, 3).int(), "at least one byte"),
        (torch.ones(4, 2).byte().T, torch.ones(1, 1, 3).int(), "consecutive bytes"),
        (torch.ones(2, 4), torch.ones(1, 1, 3).int(), "consecutive bytes"),
    ],
)
def test_bad_selection(cpu, rows, moves, message):
    with pytest.raises(ValueError, match=message):
        cpu.layout.select_bits(rows, BitSelection(moves))


@pytest.fixture
def native_calls(monkeypatch):
    """The name of each, in order."""
    names = []
    call = native.Library.call

    def noting(library, name, *arguments):
        names.append(name)
        return call(library, name, *arguments)

    monkeypatch.setattr(native.Library, "call", noting)
    return names


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize(("kind", "quantize"), [("Q4_K", None), ("BF16", "int4")])
def test_a_load_gathers_its_threads_once(tmp_path, monkeypatch, native_calls, kind, quantize):
    """Each gathering waits for any thread that a busy machine is not running."""
    file, _ = save_pair("llama-tied-biased", [kind], tmp_path)
    if quantize:
        monkeypatch.setenv("ATOM_QUANTIZE", quantize)
    Runner(file, torch.bfloat16)
    assert native_calls.count("hold_threads") == 1
    assert native_calls.index("hold_threads") < native_calls.index("quantize" if quantize else "select_bits")


@pytest.mark.usefixtures("own_cache")
def test_a_model_on_another_device_is_unpacked_by_the_cpu_kernels(tmp_path, monkeypatch, native_calls):
    monkeypatch.setenv("ATOM_KERNELS", "reference")
    file, _ = save_pair("llama-tied-biased", ["Q4_K"], tmp_path)
    folder = locate(file)
    model = Backbone().build(Config.read(folder), torch.bfloat16)
    plan_load(model, folder).bind(torch.device("meta"))
    assert "select_bits" in native_calls
