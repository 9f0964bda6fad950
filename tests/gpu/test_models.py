"""Whole models on the Triton kernels."""

import contextlib
from dataclasses import replace

import pytest
import torch

from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.kernels.arguments import Capacity
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher
from atom_core.runtime.step import PagedBatch
from tests.support.gpu.models import TRACED, Trace, load, logits
from tests.support.kernels.fp8 import assert_rounds_as_torch
from tests.support.marks import slow_except
from tests.support.models import checkpoints, fp8_cache, quantization, reference
from tests.support.models.rounding import save_rounded_copy

_FAMILIES = {
    entry.family: name for name, entry in checkpoints.TINY.items() if name not in checkpoints.CPU_ONLY
}.values()
_QUICK = ("gpt-oss", "glm-dsa")


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("ATOM_KERNELS", "triton")


@pytest.mark.parametrize("name", slow_except(_QUICK, _FAMILIES))
def test_each_family(tiny, device, name):
    ids = checkpoints.prompt(33)
    torch.testing.assert_close(
        logits(*load(tiny(name), device), ids), reference.logits(tiny(name), ids), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["llama4", "minimax-m3", "kimi-linear"])
def test_a_family_with_an_op_that_gpus_lack_is_refused(tiny, device, name):
    with pytest.raises(UnsupportedError, match="only on a CPU"):
        load(tiny(name), device)


@pytest.mark.slow
@pytest.mark.parametrize("weight_format", ["fp8 blocks", "compressed int4 asymmetric"])
def test_quantized_weights(tmp_path, device, weight_format):
    quantized, dequantized = quantization.save_pair("deepseek-v3", weight_format, tmp_path)
    ids = checkpoints.prompt(6)
    torch.testing.assert_close(
        logits(*load(quantized, device), ids), reference.logits(dequantized, ids), atol=1e-4, rtol=0
    )


def test_quantizing_on_load(tiny, tmp_path, device, monkeypatch):
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    model, pool = load(tiny("llama"), device)
    rounded = save_rounded_copy(model.kernels, tiny("llama"), tmp_path / "rounded", 4, device)
    ids = checkpoints.prompt(6)
    torch.testing.assert_close(logits(model, pool, ids), reference.logits(rounded, ids), atol=1e-4, rtol=0)


def test_rounding_to_fp8(device):
    assert_rounds_as_torch(TritonKernels(device, Capacity(512, 1, 1024)), device)


@pytest.mark.parametrize("name", ["llama", pytest.param("deepseek-v3", marks=pytest.mark.slow)])
def test_an_8_bit_cache(tmp_path, device, name):
    folder = fp8_cache.save_with_scales(name, tmp_path)
    ids = checkpoints.prompt(20)
    actual = logits(*load(folder, device, fp8_cache=True), ids)
    fp8_cache.assert_rounded_alike(actual, fp8_cache.logits(folder, ids), reference.logits(folder, ids))


_DECODES = [[([5], 0, [1]), ([6], 30, [2, 3, 4, 5])], [([9], 47, [6, 7, 8, 9, 10, 11]), ([1], 3, [0])]]
_MIXES = [
    [([5] * 20, 0, [1, 2, 3]), ([6], 30, [4, 5, 6, 7]), ([7] * 3, 0, [8])],
    [([9], 17, [6, 7, 8]), ([1] * 9, 3, [0, 1])],
    [([2], 0, [page % 12]) for page in range(24)],
]
_PADDED = 24
_LAUNCHES_IN_TORCH = {"mm", "addmm", "copy_", "__setitem__"}


def padded(step, batch):
    """To as many requests as tokens, as for a graph that takes any mix."""

    def extended(tensor, length, value):
        return torch.cat([tensor, tensor.new_full((length - len(tensor), *tensor.shape[1:]), value)])

    token_ids, positions = (extended(tensor, _PADDED, 0) for tensor in (step.token_ids, step.positions))
    return replace(step, token_ids=token_ids, positions=positions), PagedBatch(
        query_starts=extended(batch.query_starts, _PADDED + 1, len(step.token_ids)),
        context_lens=extended(batch.context_lens, _PADDED, 0),
        page_table=extended(batch.page_table, _PADDED, 0),
        slots=extended(batch.slots, _PADDED, -1),
    )


@torch.inference_mode()
def traces_of(model, pool, batches, monkeypatch, pad=lambda *both: both):
    """Of each batch's third step, by when kernels are chosen and buffers exist."""
    traces = []
    for turn in range(3):
        for chunks in batches:
            step, batch = pad(*pool.describe([Chunk(*chunk) for chunk in chunks]))
            trace = Trace()
            if turn or model.context.device.type == "cpu":  # a device's first steps check its kernels
                monkeypatch.setattr(Launcher, "launch", trace.launch)
            with trace if turn == 2 else contextlib.nullcontext():
                pool.plan(batch)
                trace.events.clear()
                model(step)
            traces.append(trace.events)
    return traces[-len(batches) :]


@pytest.mark.parametrize("name", TRACED)
def test_a_decode_step_reads_no_data_and_moves_no_buffer(tiny, device, monkeypatch, name):
    first, second = traces_of(*load(tiny(name), device), _DECODES, monkeypatch)
    assert len(first) > 100
    assert first == second


@pytest.mark.parametrize("name", TRACED)
def test_every_mix_of_one_padded_size_has_the_same_launches(tiny, device, monkeypatch, name):
    model, pool = load(tiny(name), device, max_requests=_PADDED, captures_prompts=True)
    first, *others = traces_of(model, pool, _MIXES, monkeypatch, padded)
    assert len(first) > 100
    assert others == [first, first]


@pytest.mark.parametrize(
    ("name", "most"), [("llama", 10), ("qwen3", 10), ("qwen3-moe", 13), ("gpt-oss", 13), ("deepseek-v3", 20)]
)
def test_launches_in_a_layer_of_decode(tmp_path, device, monkeypatch, name, most):
    counts = []
    for num_layers in (2, 4):
        folder = tmp_path / str(num_layers)
        checkpoints.random_model(name, num_hidden_layers=num_layers, layer_types=None).save_pretrained(folder)
        with monkeypatch.context() as patch:
            (events,) = traces_of(*load(folder, device), _DECODES[:1], patch)
        counts.append(sum(not isinstance(what, str) or what in _LAUNCHES_IN_TORCH for what, *_ in events))
    assert (counts[1] - counts[0]) / 2 == most


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "glm-dsa", "deepseek-v4", "qwen3.5-moe"])
@torch.inference_mode()
def test_a_captured_step_serves_another_batch(tiny, device, name):
    model, pool = load(tiny(name), device)
    graph = torch.cuda.CUDAGraph()
    ids = checkpoints.prompt(33)
    step, batch = pool.describe([Chunk([0], 0, [0])])
    pool.plan(batch)
    for _ in range(3):
        model(step)
    with torch.cuda.graph(graph):
        hidden = model(step)
    pool.run([Chunk(ids[:-1], 0, range(1, 6))])
    last, batch = pool.describe([Chunk(ids[-1:], 32, range(1, 6))])
    pool.plan(batch)
    step.token_ids.copy_(last.token_ids)
    step.positions.copy_(last.positions)
    graph.replay()
    torch.testing.assert_close(model.logits(hidden).cpu(), reference.logits(tiny(name), ids)[-1:], atol=1e-4, rtol=0)
