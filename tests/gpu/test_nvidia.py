"""FlashInfer and a host's FlashAttention, against stand-ins whose signatures the installed packages bear out."""

import ast
import inspect
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import torch

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_core.kernels.arguments import Capacity, DeltaGates, LatentShape, LentAttention
from atom_core.kernels.checked.tuner import REFERENCE
from atom_core.kernels.choice import _for_gpu, choose_kernels
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import SILU, Expert
from atom_core.kernels.nvidia.flash_attention import FlashAttentionKernels
from atom_core.kernels.nvidia.flashinfer import FlashInferKernels
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.runtime.cache import FP8
from atom_core.settings import Settings
from tests.support.gpu import stand_ins
from tests.support.gpu.half_precision import HEADS, IDS, assert_tokens_within, save
from tests.support.gpu.models import load, logits
from tests.support.gpu.stand_ins import nvidia
from tests.support.gpu.steps import DECODE, PREFILL, cached
from tests.support.kernels.tensors import random_matrix
from tests.support.models import quantization

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins run on a CPU")

_CPU = torch.device("cpu")
_HALF = torch.bfloat16
_LENT = LentAttention(partial(nvidia.flash_attn_varlen_func, fa_version=3), "a stand-in")
_LIBRARIES = {
    "flashinfer": lambda triton: FlashInferKernels(triton, _HALF),
    "flash-attention": lambda triton: FlashAttentionKernels(triton, _LENT),
}


@pytest.fixture
def compare(on_nvidia):
    """`case(kernels)` gives an op, its arguments, and its results. Returns the library's functions that ran."""

    def run(library, case, target="sm_100"):
        on_nvidia(target)
        results = []
        for kernels in (_LIBRARIES[library](TritonKernels(_CPU, Capacity())), REFERENCE):
            torch.manual_seed(0)
            op, arguments, written = case(kernels)
            assert kernels.takes(op, *arguments)
            getattr(kernels, op)(*arguments)
            results.append(written)
        for actual, expected in zip(*results, strict=True):
            torch.testing.assert_close(actual, expected, atol=0.02 * float(expected.abs().max()), rtol=0)
        return set(stand_ins.calls)

    return run


def attention(kernels, requests, window=None, soft_cap=0.0):
    plan = kernels.attention_plan(4, 2, 16, window)
    tokens, *caches = cached(kernels, requests, plan, 16, 2, 64, _HALF, count=2)
    out, queries = torch.randn(2, tokens, 4, 64, dtype=_HALF)
    sinks = torch.randn(4, dtype=_HALF) if window else None
    return "attention", (out, queries, *(cache.nan_to_num() for cache in caches), plan, 0.2, sinks, soft_cap), [out]


@pytest.mark.parametrize(
    ("target", "requests", "used"),
    [
        ("sm_90", DECODE, {"trtllm_batch_decode_with_kv_cache"}),
        ("sm_90", PREFILL, set()),
        ("sm_100", PREFILL, {"trtllm_batch_context_with_kv_cache"}),
    ],
)
def test_flashinfers_attention(compare, target, requests, used):
    assert compare("flashinfer", partial(attention, requests=requests), target) == used


@pytest.mark.parametrize("options", [{}, {"window": 11, "soft_cap": 2.0}], ids=str)
@pytest.mark.parametrize("requests", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_the_hosts_attention(compare, requests, options):
    assert compare("flash-attention", partial(attention, requests=requests, **options)) == {"flash_attn_varlen_func"}


@pytest.mark.parametrize(
    ("library", "requests", "used"),
    [
        ("flashinfer", DECODE, {"trtllm_batch_decode_with_kv_cache_mla"}),
        ("flash-attention", DECODE, {"flash_attn_varlen_func", "q_v"}),
        ("flash-attention", [(1, 9), *PREFILL, (7, 0)], {"flash_attn_varlen_func", "q_v", "unpaged"}),
    ],
)
def test_latent_attention(compare, library, requests, used):
    def case(kernels):
        if kernels is not REFERENCE:
            kernels.launch.scratch("expanded", 4 << 20, dtype=_HALF).fill_(torch.nan)
        plan = kernels.latent_plan(LatentShape(2, 512, 128, 64, 128), 32)
        tokens, cache = cached(kernels, requests, plan, 32, 1, 576, _HALF)
        out = torch.randn(tokens, 2, 128, dtype=_HALF)
        queries = torch.randn(tokens, 2, 192, dtype=_HALF)
        kv_b_proj = random_matrix(512, 512, _HALF)
        return "latent_attention", (out, queries, cache.nan_to_num().contiguous(), kv_b_proj, plan, 0.07, None), [out]

    assert compare(library, case) == used


@pytest.mark.parametrize(("length", "used"), [(3, set()), (20, {"chunk_gated_delta_rule"})])
def test_the_delta_rule(compare, length, used):
    def case(kernels):
        tokens = length + 3
        segments = torch.tensor([[0, length, -1, 0], [length, 1, 1, 1], [length + 1, 2, 2, 3], [0, 0, 0, 0]])
        queries, keys = torch.randn(2, tokens, 1, 128, dtype=_HALF)
        out, values = torch.randn(2, tokens, 2, 128, dtype=_HALF)
        gates = DeltaGates(*torch.randn(2, tokens, 1, 2, dtype=_HALF), torch.randn(2) - 2, torch.randn(2))
        state = torch.randn(4, 2, 128, 128).mT
        return "delta_rule", (out, queries, keys, values[:, None], gates, state, segments), [out, state]

    assert compare("flashinfer", case) == used


@pytest.mark.parametrize(("num_tokens", "used"), [(31, {"fp8_blockscale_gemm_sm90"}), (32, set())])
def test_flashinfers_fp8_matmul_takes_only_few_tokens(on_nvidia, num_tokens, used):
    on_nvidia()
    weight = torch.randn(128, 128).to(FP8)
    blocks = {"columns": 128, "block_rows": 128, "block_columns": 128}
    matrix = Matrix(weight.view(torch.uint8), scales=torch.ones(1, 1), encoding=Encoding.FP8, **blocks)
    out, x = torch.randn(2, num_tokens, 128, dtype=_HALF)
    FlashInferKernels(TritonKernels(_CPU, Capacity()), _HALF).linear(out, x, [matrix])
    expected = x.float() @ weight.float().T
    assert torch.dist(out.float(), expected) < 0.05 * expected.norm()
    assert set(stand_ins.calls) == used


def test_dead_fp8_experts_give_no_nan(on_nvidia):
    on_nvidia()
    blocks = {"encoding": Encoding.FP8, "columns": 128, "block_rows": 128, "block_columns": 128}

    def matrix(scale):
        return Matrix(torch.randn(128, 128).to(FP8).view(torch.uint8), scales=torch.full((1, 1), scale), **blocks)

    experts = [Expert(*(matrix(scale) for _ in range(3))) for scale in (0.1, 1e-23)]
    x, *results = torch.randn(3, 2, 128, dtype=_HALF)
    topk_ids = torch.tensor([[0, 1], [1, 0]], dtype=torch.int32)
    for kernels, out in zip(
        (_LIBRARIES["flashinfer"](TritonKernels(_CPU, Capacity())), REFERENCE), results, strict=True
    ):
        kernels.moe(out, x, topk_ids, torch.ones(2, 2), kernels.expert_table(experts, torch.arange(2), SILU), SILU)
    assert torch.dist(*results) < 0.02 * results[1].norm()
    assert experts[1].down.scales.item() < 1e-20


def test_an_fp8_moe(on_nvidia, tmp_path, caplog):
    on_nvidia()
    sizes = HEADS | {"num_experts": 4, "num_experts_per_tok": 4, "num_hidden_layers": 1}
    quantized, dequantized = quantization.save_pair("qwen3-moe", "fp8 blocks", tmp_path, **sizes)
    model, pool = load(quantized, _CPU, _HALF, 16)
    logits(model, pool, IDS)
    stand_ins.calls.clear()  # of the self-check
    assert_tokens_within(0.04, logits(model, pool, IDS), dequantized)
    assert set(stand_ins.calls) == {
        "fp8_blockscale_gemm_sm90",
        "cutlass_fused_moe",
        "trtllm_batch_decode_with_kv_cache",
    }
    assert "not using" not in caplog.text


@pytest.mark.slow
def test_a_hybrid(on_nvidia, tmp_path, caplog):
    on_nvidia()
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    sizes |= {"linear_num_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 4}
    model, pool = load(save("qwen3-next", tmp_path, sizes), _CPU, _HALF, 16)
    logits(model, pool, IDS)
    stand_ins.calls.clear()
    assert_tokens_within(0.08, logits(model, pool, IDS), tmp_path)
    assert "chunk_gated_delta_rule" in stand_ins.calls
    assert "not using" not in caplog.text


def test_the_order_of_the_back_ends(on_nvidia, monkeypatch):
    on_nvidia()
    first, second, third = _for_gpu(_CPU, _HALF, Capacity(), Settings(), _LENT).describe().split(", then ")
    assert (first, second) == ("FlashAttention 3 (a stand-in)", "flashinfer stand-in")
    assert third.startswith("triton")


def test_flashinfer_is_given_nothing_that_it_would_download_or_round(on_nvidia, monkeypatch):
    on_nvidia("sm_100")
    monkeypatch.setattr(machine, "version_of", {"flashinfer-python": "stand-in"}.get)
    assert list(FlashInferKernels(TritonKernels(_CPU, Capacity()), _HALF)._rules) == ["delta_rule"]
    on_nvidia("sm_90")
    assert list(FlashInferKernels(TritonKernels(_CPU, Capacity()), _HALF)._rules) == ["attention", "delta_rule"]
    on_nvidia("sm_80")
    with pytest.raises(UnavailableError, match="not on sm_80"):
        choose_kernels(_CPU, _HALF)


def installed_keywords(file, name):
    """Those that a function takes and those that it needs, from its source, which imports only beside a GPU."""
    tree = ast.parse(Path(sysconfig.get_path("purelib"), file).read_text())
    *_, real = (node.args for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name)
    names = [argument.arg for argument in real.args]
    return {*names, *(argument.arg for argument in real.kwonlyargs)}, set(names[: len(names) - len(real.defaults)])


@pytest.mark.parametrize(("module", "file", "name"), nvidia.PROVIDED)
def test_signatures_are_the_installed_packages(module, file, name):
    taken, needed = installed_keywords(file, name)
    assert needed <= set(inspect.signature(nvidia.PROVIDED[module, file, name]).parameters) <= taken
