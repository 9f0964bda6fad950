"""Bad arguments raise, and nothing is written."""

import dataclasses
import logging
import subprocess
import sys

import pytest
import torch

from atom_core.errors import UnavailableError
from atom_core.kernels import choice
from atom_core.kernels.cpu import native, self_check
from atom_core.kernels.matrix import Matrix
from atom_core.runtime.step import PagedBatch
from tests.support.kernels.tensors import REFERENCE

T = torch.tensor
BATCH = PagedBatch(query_starts=T([0, 2]), context_lens=T([6]), page_table=T([[0, 1]]), slots=T([4, 5]))


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [
        (torch.ones(2, 7), torch.ones(4, 8), "weight has size 8 in dimension 1, expected 7"),
        (torch.ones(2, 8), torch.ones(5, 8), "out has size 4 in dimension 1, expected 5"),
        (torch.ones(3, 8), torch.ones(4, 8), "out has size 2 in dimension 0, expected 3"),
        (torch.ones(8), torch.ones(4, 8), "x has 1 dimensions"),
        (torch.ones(2, 8), torch.ones(8, 4).T, "weight has innermost stride 4"),
        (torch.ones(2, 8, dtype=torch.int32), torch.ones(4, 8), "x must be float32"),
        (torch.ones(2, 8, dtype=torch.float64), torch.ones(4, 8), "float64"),
        (torch.ones(2, 8), torch.ones(4, 8, device="meta"), "on meta"),
    ],
)
def test_bad_linear(cpu, x, weight, message):
    out = torch.zeros(2, 4)
    with pytest.raises(ValueError, match=message):
        cpu.linear(out, x, [Matrix(weight)])
    assert not out.any()


@pytest.mark.parametrize("token", [-1, 3])
def test_bad_token_id(cpu, token):
    out = torch.zeros(2, 4)
    with pytest.raises(ValueError, match=f"token id {token} is outside"):
        cpu.embed(out, torch.ones(3, 4), T([0, token]))
    assert not out.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": T([4, 8])}, "uses page 2, but the cache has 2 pages"),
        ({"slots": T([4, -2])}, "slot -2"),
        ({"slots": T([4, 5, 6])}, "has 2 tokens, but its plan has 3"),
        ({"slots": T([4.0, 5.0])}, "slots must be int32 or int64"),
        ({"page_table": T([[9, 1]])}, "uses page 9"),
        ({"page_table": T([[-1, 1]])}, "reads page -1"),
        ({"context_lens": T([9])}, "page table holds 8"),
        ({"context_lens": T([1])}, "2 query tokens but a context of 1"),
        ({"query_starts": T([0, 3])}, "query_starts must rise"),
        ({"query_starts": T([1, 2])}, "must begin at 0"),
    ],
)
def test_bad_batch(cpu, change, message):
    cache = torch.zeros(2, 4, 1, 8)
    rows = torch.ones(2, 1, 8)
    out = torch.ones(2, 1, 8)
    plan = cpu.attention_plan(1, 1, 4, None)
    plan.update(BATCH)

    def step():
        plan.update(dataclasses.replace(BATCH, **change))
        cpu.write_cache(cache, rows, plan)

    with pytest.raises(ValueError, match=message):
        step()
    # A plan whose update failed must not run as the step before it.
    with pytest.raises(ValueError, match=r"plan|page"):
        cpu.attention(out, rows, cache, cache, plan, 1.0)
    assert not cache.any()
    assert out.all()


def test_plan_of_another_back_end(cpu):
    with pytest.raises(ValueError, match="another back end"):
        cpu.write_cache(torch.zeros(2, 4, 1, 8), torch.ones(2, 1, 8), REFERENCE.attention_plan(1, 1, 4, None))


def test_fallback_warns_and_a_forced_back_end_raises(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING):
        assert choice.choose_kernels(torch.device("meta"), torch.float32).name == "reference"
    assert "do not run on meta" in caplog.text
    monkeypatch.setenv("ATOM_KERNELS", "cpu")
    with pytest.raises(UnavailableError, match="do not run on meta"):
        choice.choose_kernels(torch.device("meta"), torch.float32)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(native, "runnable_isas", lambda: ["portable"])
    monkeypatch.setenv("ATOM_CPU_ISA", "avx2")
    with pytest.raises(UnavailableError, match="does not run avx2"):
        choice.choose_kernels(torch.device("cpu"), torch.float32)


def test_a_build_that_fails_its_self_check_is_left_out_or_refused(monkeypatch, caplog):
    best, *others = native.runnable_isas()
    if not others:
        pytest.skip("this CPU runs one build")
    monkeypatch.setattr(self_check, "fault_of_build", {best: "it adds wrongly"}.get)
    assert choice.choose_kernels(torch.device("cpu"), torch.bfloat16).isa == others[0]
    assert f"leaving out its {best} kernels, which failed their self-check: it adds wrongly" in caplog.text
    monkeypatch.setenv("ATOM_CPU_ISA", best)
    with pytest.raises(UnavailableError, match="it adds wrongly"):
        choice.choose_kernels(torch.device("cpu"), torch.bfloat16)


def test_one_openmp_runtime_that_survives_a_fork():
    script = """
import os, signal, torch
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.matrix import Matrix

kernels, out = CpuKernels(torch.device("cpu"), threads=2), torch.empty(1, 500)
multiply = lambda value: kernels.linear(out, torch.full((1, 8), value), [Matrix(torch.ones(500, 8))])
multiply(1.0)
assert len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}) == 1
if (child := os.fork()) == 0:
    signal.alarm(30)
    multiply(2.0)
    os._exit(int(out.min() != 16))
assert os.waitpid(child, 0)[1] == 0
multiply(3.0)
assert out.min() == 24
"""
    subprocess.run([sys.executable, "-c", script], check=True)
