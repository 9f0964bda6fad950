"""The AITER paths, against stand-ins. AITER_SOURCE names a checkout of AITER to check those against."""

import ast
import inspect
import math
import os
from pathlib import Path

import pytest
import torch

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_core.kernels.aiter import backend, library
from atom_core.kernels.aiter.weights import native_fp8
from atom_core.kernels.arguments import Capacity
from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Routing
from atom_core.kernels.triton.backend import TritonKernels
from tests.support.gpu import stand_ins
from tests.support.gpu.half_precision import HEADS, IDS, WIDTHS, assert_tokens_within, save
from tests.support.gpu.models import load, logits
from tests.support.gpu.stand_ins import aiter as stand_in
from tests.support.kernels import batches
from tests.support.kernels.tensors import REFERENCE
from tests.support.models import quantization

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins run on a CPU")

_CPU = torch.device("cpu")
_EVERY_EXPERT = {**HEADS, "num_experts": 4, "num_experts_per_tok": 4}
_LATENT = {
    **WIDTHS,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "num_hidden_layers": 2,
}


@pytest.mark.parametrize(
    ("name", "sizes", "page_size", "used"),
    [
        (
            "llama",
            HEADS,
            16,
            "mm rmsnorm2d_fwd rmsnorm2d_fwd_with_add unified_attention",
        ),
        ("qwen3-moe", _EVERY_EXPERT, 128, "flash_attn_varlen_func paged_attention_v1 topk_softmax fused_moe"),
        pytest.param(
            "deepseek-v3",
            _LATENT,
            16,
            "mla_decode_fwd biased_grouped_topk",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "deepseek-v3",
            _LATENT | {"num_attention_heads": 8, "num_key_value_heads": 8},
            16,
            "mla_decode_fwd",
            marks=pytest.mark.slow,
        ),
        pytest.param("deepseek-v2", _LATENT | {"kv_lora_rank": 32}, 16, "grouped_topk", marks=pytest.mark.slow),
    ],
)
def test_models(on_amd, tmp_path, caplog, name, sizes, page_size, used):
    on_amd()
    model, pool = load(save(name, tmp_path, sizes), _CPU, torch.bfloat16, page_size)
    logits(model, pool, IDS)
    stand_ins.calls.clear()  # of the self-check
    assert_tokens_within(0.04, logits(model, pool, IDS), tmp_path)
    assert set(used.split()) <= set(stand_ins.calls)
    assert "masked" not in stand_ins.calls
    assert "not using" not in caplog.text


def test_a_large_batch_shares_a_bounded_workspace(on_amd, monkeypatch):
    on_amd()
    monkeypatch.setattr(backend, "_WORKSPACE_BYTES", 1200)
    aiter = backend.AiterKernels(TritonKernels(_CPU, Capacity()), torch.bfloat16)
    batch, num_pages, _ = batches.ragged_batch([(1, 5 * request) for request in range(5)], 16, None, padding=0)
    keys, values = torch.randn(2, num_pages, 16, 1, 64).bfloat16()
    queries, *results = torch.randn(3, 5, 4, 64).bfloat16()
    for kernels, out in zip((aiter, REFERENCE), results, strict=True):
        plan = kernels.attention_plan(4, 1, 16, None)
        plan.update(batch)
        kernels.attention(out, queries, keys, values, plan, 0.1)
    torch.testing.assert_close(*results)
    assert stand_ins.calls["paged_attention_v1"] == 3


@pytest.mark.parametrize("target", library.TARGETS)
def test_fp8(on_amd, tmp_path, caplog, target):
    on_amd(target)
    quantized, dequantized = quantization.save_pair("qwen3-moe", "fp8 blocks", tmp_path, **_EVERY_EXPERT)
    model, pool = load(quantized, _CPU, torch.bfloat16, 16)
    logits(model, pool, IDS)
    stand_ins.calls.clear()
    assert_tokens_within(0.15, logits(model, pool, IDS), dequantized)  # its activations are rounded to FP8 too
    assert {"gemm_a8w8_blockscale", "fused_moe"} <= set(stand_ins.calls)
    assert "shuffle_weight" not in stand_ins.calls
    assert "not using" not in caplog.text


def test_triton_takes_over_from_a_wrong_kernel(on_amd, monkeypatch, caplog):
    on_amd()
    kernels = choose_kernels(_CPU, torch.bfloat16)
    out, expected, x = torch.randn(3, 5, 64).bfloat16()
    weight = torch.rand(64).bfloat16()
    monkeypatch.setattr("aiter.rmsnorm2d_fwd", lambda x, weight, epsilon: x * weight)
    kernels.rms_norm(out, x, weight, 1.0)
    REFERENCE.rms_norm(expected, x, weight, 1.0)
    torch.testing.assert_close(out, expected)
    assert [choice.decode.name for choice in kernels.chosen.values()] == ["triton"]
    assert "not using aiter's rms_norm" in caplog.text


def _weighs_hidden_values_by_zero(monkeypatch):
    monkeypatch.setattr(stand_in, "weighted_sum", lambda probs, values, _: torch.einsum("hqk,khd->qhd", probs, values))


def _reads_whole_pages(monkeypatch):
    attend = stand_in._attend_paged

    def leaking(out, q, k, v, starts, lengths, table, *others):
        attend(out, q, k, v, starts, lengths, table, *others)
        last_pages = table.gather(1, (lengths[:, None].long() - 1) // v.shape[1])[:, 0]
        out[: starts[-1]] += 0 * v[last_pages].flatten(1).sum(1).repeat_interleave(starts.diff())[:, None, None]

    monkeypatch.setattr(stand_in, "_attend_paged", leaking)


def _hides_nan(monkeypatch):
    attend = stand_in._attend
    monkeypatch.setattr(stand_in, "_attend", lambda *arguments: attend(*arguments).nan_to_num())


@pytest.mark.parametrize("spoil", [_weighs_hidden_values_by_zero, _reads_whole_pages, _hides_nan])
def test_attention_that_does_not_contain_a_nan_is_not_used(on_amd, monkeypatch, caplog, spoil):
    on_amd()
    spoil(monkeypatch)
    kernels = choose_kernels(_CPU, torch.bfloat16)
    batch, num_pages, _ = batches.ragged_batch([(3, 0), (1, 5)], 16, None, padding=0)
    keys, values = torch.randn(2, num_pages, 16, 1, 64).bfloat16()
    out, queries = torch.randn(2, 4, 2, 64).bfloat16()
    values.flatten(0, 1)[batch.slots[2]] = torch.nan
    plan = kernels.attention_plan(2, 1, 16, None)
    plan.update(batch)
    kernels.attention(out, queries, keys, values, plan, 0.1)
    assert out.isnan().flatten(1).any(1).tolist() == [False, False, True, False]
    assert [(choice.decode.name, choice.prefill.name) for choice in kernels.chosen.values()] == [("triton", "triton")]
    assert "not using aiter's attention, which spreads" in caplog.text


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
@pytest.mark.parametrize("routing", [Routing(), Routing("sigmoid", True, 2.5, 4, 2, 2)], ids=["softmax", "biased"])
def test_routing_spoils_just_the_token_whose_scores_are_not_finite(on_amd, routing, poison):
    on_amd()
    kernels = choose_kernels(_CPU, torch.bfloat16)
    torch.manual_seed(0)
    scores = torch.randn(5, 16)
    scores[2, 7] = poison
    bias = torch.randn(16) if routing.scoring == "sigmoid" else None

    def weights_by_expert(backend):
        ids = torch.empty(5, 3, dtype=torch.int32)
        weights = torch.empty(5, 3)
        backend.route(ids, weights, scores, bias, routing)
        assert weights[2].isnan().all()
        return torch.zeros(5, 16).scatter(1, ids.long(), weights)[[0, 1, 3, 4]]

    torch.testing.assert_close(weights_by_expert(kernels), weights_by_expert(REFERENCE))
    assert [choice.decode.name for choice in kernels.chosen.values()] == ["aiter"]


@pytest.mark.parametrize("target", library.TARGETS)
def test_a_nan_in_fp8_stays_nan(on_amd, target):
    on_amd(target)
    codes = torch.ones(16, 128, dtype=torch.uint8)
    codes[3, 5] = 0x7F
    matrix = Matrix(codes, None, torch.ones(1, 1), None, Encoding.FP8, columns=128, block_rows=128, block_columns=128)
    values, scales = native_fp8(library.load(target), matrix)
    assert (values.float() * scales)[3, 5].isnan()


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(on_amd, interleaved):
    """Most layers rotate in a fused Triton kernel, so no model above reaches this one."""
    on_amd()
    kernels = choose_kernels(_CPU, torch.bfloat16)
    angles = torch.randn(9, 32)
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1)
    actual = torch.randn(9, 2, 64).bfloat16()
    expected = actual.clone()
    kernels.rope(actual, cos_sin, interleaved)
    REFERENCE.rope(expected, cos_sin, interleaved)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert [choice.decode.name for choice in kernels.chosen.values()] == ["aiter"]


def test_full_attention(on_amd):
    on_amd()
    kernels = choose_kernels(_CPU, torch.bfloat16)
    out, expected, *inputs = torch.randn(5, 9, 2, 72).bfloat16()
    kernels.full_attention(out, *inputs, 0.1)
    REFERENCE.full_attention(expected, *inputs, 0.1)
    torch.testing.assert_close(out, expected)
    assert [choice.decode.name for choice in kernels.chosen.values()] == ["aiter"]


@pytest.mark.parametrize(
    ("installed", "message"),
    [({"aiter": "0.13"}, "amd-aiter is not installed"), ({"aiter": "0.13", "amd-aiter": "0.1"}, "unrelated package")],
)
def test_the_unrelated_aiter_is_never_imported(monkeypatch, installed, message):
    monkeypatch.setattr(machine, "version_of", installed.get)
    with pytest.raises(UnavailableError, match=message):
        library.load("gfx942")


@pytest.mark.skipif("AITER_SOURCE" not in os.environ, reason="AITER_SOURCE is not set")
@pytest.mark.parametrize(("file", "name"), stand_ins.PROVIDED)
def test_signatures_are_aiters(file, name):
    tree = ast.parse(Path(os.environ["AITER_SOURCE"], "aiter", f"{file}.py").read_text())
    if name == "__init__":
        (tree,) = (node for node in tree.body if getattr(node, "name", "") == "CustomAllreduce")
    (real,) = (node.args for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name)
    theirs = [argument.arg for argument in real.args]
    ours = inspect.signature(stand_ins.PROVIDED[file, name]).parameters
    positional = [key for key, parameter in ours.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert positional == theirs[: len(positional)]
    assert len(positional) >= len(theirs) - len(real.defaults)
    assert set(ours) <= {*theirs, *(argument.arg for argument in real.kwonlyargs)}
