"""The thread runtime: any count of threads, few phases, fused light work, and no Python in a replay."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.decoding.batches import Chunk
from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.standalone.pages import PagePool, page_size_for
from benchmarks import cores
from tests.support.kernels.tensors import REFERENCE
from tests.support.models import reference
from tests.support.models.checkpoints import TINY, prompt
from tests.support.strategies import seeds

_PAGES = range(12)
_TOKENS = prompt(60)


def prefill_and_decode(model):
    """Logits of a prompt, and then of single tokens, most of which are replayed."""
    pool = PagePool(model, len(_PAGES), page_size=8)
    bounds = [0, *range(55, len(_TOKENS) + 1)]
    chunks = (Chunk(_TOKENS[start:end], start, _PAGES) for start, end in itertools.pairwise(bounds))
    return torch.cat([model.logits(*pool.run([chunk])) for chunk in chunks])


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 67])
@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
def test_any_count_of_threads_is_right_and_repeats_its_bits(tiny, monkeypatch, build_of, name, threads):
    monkeypatch.setenv("ATOM_THREADS", str(threads))
    # The sanitized library, if there is one, must also make the tables of experts as they load.
    library = build_of(choose_kernels(torch.device("cpu"), torch.float32).isa)._library
    with monkeypatch.context() as loading:
        loading.setattr(native, "library", lambda isa: library)
        model = Runner(tiny(name), torch.float32).model
    assert model.kernels._library is library
    model.kernels.max_running = threads
    first = prefill_and_decode(model)
    torch.testing.assert_close(first, reference.logits(tiny(name), _TOKENS), atol=1e-4, rtol=0)
    for running in (threads, 1):
        model.kernels.max_running = running
        assert torch.equal(prefill_and_decode(model), first)


def phases_of_decode(shape, num_layers, requests):
    model = cores.random_model(shape, quantize="", num_layers=num_layers)
    model.kernels.threads = 16
    pool = PagePool(model, requests * 4, page_size=64)
    for cache in pool.tensors:
        cache.zero_()
    chunks = [Chunk([index], 200, range(4 * index, 4 * index + 4)) for index in range(requests)]
    for _ in range(2):
        pool.run(chunks)
    with model.kernels.tracing() as phases:
        pool.run(chunks)
    return len(phases)


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize(("name", "most"), [("Llama-3.1-8B", 5), ("Qwen3-30B-A3B", 7), ("DeepSeek-V2-Lite", 9)])
@torch.inference_mode()
def test_a_layer_decodes_in_few_phases(name, most, requests):
    narrow = {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 64, "vocab_size": 64}
    shape = cores.Shape(cores.SHAPES[name].config | narrow, 0)
    assert 4 <= phases_of_decode(shape, 2, requests) - phases_of_decode(shape, 1, requests) <= most


@pytest.mark.parametrize("name", TINY)
def test_a_replay_on_one_rank_runs_no_python(tiny, monkeypatch, name):
    monkeypatch.setattr(CpuKernels, "call", lambda *_: pytest.fail("a layer asked for Python"))
    runner = Runner(tiny(name))
    calls = []
    runner.model.model.register_forward_hook(lambda *_: calls.append(None))
    pool = PagePool(runner.model, 1, page_size=page_size_for(runner.model))
    for position in range(4):
        pool.run([Chunk([1], position, [0])])
    assert len(calls) == 2


@given(
    offsets=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=5),
    tokens=st.integers(1, 40),
    seed=seeds,
)
def test_fused_ops_see_each_others_results_whatever_rows_they_share(cpu, offsets, tokens, seed):
    """Each op reads one half of the memory and writes the other, from a row of its own choosing."""

    def program(kernels, memory):
        for index, (source, target) in enumerate(offsets):
            kernels.scale(memory[1 - index % 2, target:][:tokens], memory[index % 2, source:][:tokens], 2.0)

    torch.manual_seed(seed)
    expected = torch.randn(2, tokens + 3, 4096)
    actual = torch.zeros_like(expected)
    replay = cpu.recorder.record(lambda: program(cpu, actual))
    actual.copy_(expected)
    replay()
    program(REFERENCE, expected)
    assert torch.equal(actual, expected)


def test_held_threads_serve_any_count_of_ops_and_outlive_a_failure(cpu):
    table = torch.randn(50, 4096, generator=torch.manual_seed(0))
    ids = torch.arange(50).flip(0)
    out = torch.empty_like(table)
    with cpu.holding_threads():
        for factor in range(1, 4):
            with pytest.raises(ValueError, match="token"), cpu.holding_threads():
                cpu.embed(out, table, ids + 1)
            cpu.embed(out, table, ids)
            cpu.scale(out, out, factor)
            assert torch.equal(out, table[ids] * factor)
    cpu.scale(out, table)
    assert torch.equal(out, table)


@pytest.mark.parametrize(
    ("items", "threads", "seconds"),
    [([1] * 8, 4, 2), ([1] * 9, 4, 3), ([1] * 3, 8, 1), ([6, 1, 1, 1, 1, 1, 1, 1], 2, 7), ([], 4, 0)],
)
def test_the_model_of_many_cores_deals_out_and_steals(items, threads, seconds):
    assert cores.makespan(items, threads) == seconds
