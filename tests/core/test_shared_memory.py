"""The native collectives, between real processes."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import distributed

from atom_core.decoding.batches import Chunk
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.parallel import shared_memory
from benchmarks.ranks import Layout, Rank, on_ranks
from tests.support.kernels.tensors import assert_margins_intact, strided

# The last takes several rounds, and its rows cross from one to the next.
_SHAPES = [(0, 8), (1, 1), (3, 2049), (16, 1024), (301, 2500)]


def connect(ranks):
    kernels = CpuKernels(torch.device("cpu"), threads=2)
    groups = shared_memory.with_channel(Layout(tp=ranks).groups(), kernels.channel_bytes(ranks))
    return kernels, groups.tp


@pytest.mark.parametrize("ranks", [2, 3])
def test_collectives(ranks):
    @torch.inference_mode(False)  # so that views know their margins
    def work():
        kernels, tp = connect(ranks)
        for dtype in FLOAT_DTYPES:
            for shape in _SHAPES:
                torch.manual_seed(0)
                terms = [strided(*shape, dtype=dtype) for _ in range(ranks)]
                expected = sum(term.float() for term in terms).to(dtype)
                gathered = strided(ranks, *shape, dtype=dtype)
                kernels.all_gather(gathered, terms[tp.rank], tp.channel)
                assert torch.equal(gathered, torch.stack(terms))
                kernels.all_reduce(terms[tp.rank], tp.channel)
                assert torch.equal(terms[tp.rank], expected)
                assert_margins_intact(terms[tp.rank])
        return tp.traffic.bytes

    assert min(on_ranks(ranks, work)) > 0


def test_ranks_that_are_out_of_step_both_fail():
    def work():
        kernels, tp = connect(2)
        with pytest.raises(ValueError, match="out of step"):
            kernels.all_reduce(torch.ones(1 + tp.rank, 8), tp.channel)

    on_ranks(2, work)


def test_a_killed_rank_fails_the_other_and_leaves_no_memory_behind():
    def work():
        kernels, tp = connect(2)
        assert os.fstat(tp.channel.descriptor).st_nlink == 0
        distributed.barrier()
        if tp.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        kernels.all_reduce(torch.ones(1, 8), tp.channel)

    with pytest.raises(RuntimeError, match="rank 0 has ended"):
        on_ranks(2, work)


def test_a_rank_that_cannot_reach_the_memory_puts_all_on_gloo(monkeypatch):
    """The number of the first rank's process means another one here, as it does on another machine."""
    monkeypatch.setattr(shared_memory._Address, "path", "/proc/self/fd/0")

    def work():
        _, tp = connect(2)
        links = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
        return tp.channel, [link for link in links if "memfd:atom" in link]

    assert on_ranks(2, work) == [(None, [])] * 2


def test_a_step_under_tp_makes_no_call_to_gloo(tiny, monkeypatch):
    def work():
        rank = Rank(tiny("deepseek-v3"), Layout(tp=2).groups(), torch.float32, 1, 8)
        monkeypatch.setattr(CpuKernels, "call", None)
        monkeypatch.setattr(type(rank.groups.tp), "sending", None)
        return torch.cat([rank.model.logits(rank.run([Chunk([5], position, [0])])) for position in range(4)])

    tiny("deepseek-v3")
    assert torch.equal(*on_ranks(2, work))
