"""Encoders, and decoders that embed or classify, against transformers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.errors import UnsupportedError
from atom_core.parallel.groups import Groups
from atom_core.standalone.pooled import PooledRunner
from benchmarks.ranks import Layout, on_ranks
from tests.support.cli import run
from tests.support.kernels.tensors import REFERENCE, assert_margins_intact, assert_matches, strided
from tests.support.models import checkpoints, pooling
from tests.support.models.pooling import INPUTS, assert_close
from tests.support.strategies import dtypes, seeds


@pytest.mark.parametrize("by_tanh", [False, True])
@given(tokens=st.integers(1, 20), width=st.integers(1, 200), scale=st.sampled_from([1, 30]), dtype=dtypes, seed=seeds)
def test_gelu(cpu, by_tanh, tokens, width, scale, dtype, seed):
    torch.manual_seed(seed)
    x = strided(tokens, width, dtype=dtype, scale=scale)
    expected = x.clone()
    cpu.gelu(x, by_tanh)
    REFERENCE.gelu(expected, by_tanh)
    assert_matches(x, expected)
    assert_margins_intact(x)


@pytest.mark.parametrize("by_tanh", [False, True])
def test_gelu_makes_no_number_of_what_is_not_finite(cpu, by_tanh):
    x = torch.tensor([[torch.nan, torch.inf, -torch.inf]])
    cpu.gelu(x, by_tanh)
    assert not x.isfinite().any()


@given(
    lengths=st.lists(st.sampled_from([0, 1, 3, 17, 70, 300]), min_size=1, max_size=4),
    group=st.integers(1, 3),
    head_dim=st.sampled_from([12, 32]),
    window=st.sampled_from([None, 1, 5, 65, 130]),
    reach=st.sampled_from([None, 0, 9, 128]),
    dtype=dtypes,
    seed=seeds,
)
def test_packed_attention(cpu, lengths, group, head_dim, window, reach, dtype, seed):
    torch.manual_seed(seed)
    tokens = sum(lengths) + 2
    queries = strided(tokens, 2 * group, head_dim, dtype=dtype)
    keys, values = (strided(tokens, 2, head_dim, dtype=dtype) for _ in range(2))
    values[-2:] = torch.nan  # padding, which no sequence may see
    actual, expected = (strided(*queries.shape, dtype=dtype) for _ in range(2))
    bias = None if reach is None else strided(2 * group, 2 * reach + 1, dtype=dtype)
    for kernels, out in ((cpu, actual), (REFERENCE, expected)):
        kernels.packed_attention(out, queries, keys, values, torch.tensor(lengths).cumsum(0), 0.2, window, bias)
    assert_matches(actual, expected)


@pytest.mark.parametrize(("window", "shape"), [(-1, (1, 3)), (0, (2, 3)), (0, (1, 4)), (0, (1, 0))])
def test_a_bad_window_or_bias_is_refused(cpu, window, shape):
    with pytest.raises(ValueError, match=r"window|distance_bias"):
        cpu.packed_attention(*torch.ones(4, 4, 1, 8), torch.tensor([4]), 1.0, window, torch.ones(shape))


@pytest.mark.parametrize("ends", [[3, 2], [2, 5], [-1]])
def test_bad_sequence_ends_write_nothing(cpu, ends):
    out = torch.zeros(4, 1, 8)
    with pytest.raises(ValueError, match="sequence_ends must rise"):
        cpu.packed_attention(out, *torch.ones(3, 4, 1, 8), torch.tensor(ends), 1.0)
    assert not out.any()


@pytest.mark.parametrize("name", pooling.TINY)
def test_like_transformers(tmp_path, name):
    runner = PooledRunner(pooling.save(name, tmp_path), torch.float32)
    expected = pooling.expected(name, tmp_path)
    # A step that is not causal is recorded the second time, and replayed on other boundaries the third.
    for _ in range(2):
        assert_close(runner(INPUTS), expected)
    assert_close(runner(INPUTS[::-1]), expected.flip(0))
    assert_close(runner(INPUTS[:1]), expected[:1])


@pytest.mark.parametrize("name", ["qwen3-reranker", "qwen2-classifier-both-ways", "gemma2-classifier"])
def test_a_decoders_classifier_passes_over_padding(tmp_path, name):
    expected = pooling.expected(name, pooling.save(name, tmp_path), pooling.PADDED)
    if name == "gemma2-classifier":  # whose padding is token 0 by default
        checkpoints.edit_config(tmp_path, ["pad_token_id"])
    assert_close(PooledRunner(tmp_path, torch.float32)(pooling.PADDED), expected)


def test_a_pair_has_two_types_of_token(tmp_path):
    runner = PooledRunner(pooling.save("bert-classifier", tmp_path), torch.float32)
    types = [[int(2 * i >= len(ids)) for i in range(len(ids))] for ids in INPUTS]
    assert_close(runner(INPUTS, types), pooling.expected("bert-classifier", tmp_path, token_types=types))
    assert_close(runner(INPUTS), pooling.expected("bert-classifier", tmp_path))


def test_old_names_of_norms(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)
        tensors["embeddings.position_ids"] = torch.arange(130)[None]

    expected = pooling.expected("bert", pooling.save("bert", tmp_path))
    checkpoints.edit_tensors(tmp_path, rename)
    assert_close(PooledRunner(tmp_path, torch.float32)(INPUTS), expected)


def test_a_nan_stays_with_its_input(tmp_path):
    expected = pooling.expected("bert", pooling.save("bert", tmp_path), [[2, 3], [6]])
    pooling.spoil_token(tmp_path, 4)
    actual = PooledRunner(tmp_path, torch.float32)([[2, 3], [4, 5], [6]])
    assert actual[1].isnan().all()
    assert_close(actual[::2], expected)


def test_tp(tmp_path):
    names = ["bert", "xlm-roberta-reranker", "gte-qwen2"]
    folders = [pooling.save(name, tmp_path / name) for name in names]

    def work():
        backbone = Backbone(groups=Layout(tp=2).groups())
        return [PooledRunner(folder, torch.float32, backbone)(INPUTS) for folder in folders]

    for results in on_ranks(2, work):
        for name, folder, actual in zip(names, folders, results, strict=True):
            assert_close(actual, pooling.expected(name, folder))


@pytest.mark.parametrize("name", ["bert", "xlm-roberta-reranker", "gte-qwen2", "e5-mistral", "llama-classifier"])
def test_the_commands(tmp_path, monkeypatch, name):
    report = run("inspect", pooling.save(name, tmp_path), "--json")
    assert report["task"] == ("classify" if pooling.classifies(name) else "embed")
    assert "ATOM matches transformers" in run("verify", tmp_path)
    monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    assert "ATOM matches transformers" in run("verify", tmp_path)


def test_what_cannot_be_done_is_named(tmp_path, tiny):
    bert = pooling.save("bert", tmp_path / "bert")
    with pytest.raises(CheckpointError, match="BertModel embeds or classifies"):
        Runner(bert)
    with pytest.raises(UnsupportedError, match="in both directions under PP or PCP"):
        PooledRunner(bert, torch.float32, Backbone(groups=Groups.planned(pcp=2)))
    with pytest.raises(UnsupportedError, match="does not pool the hidden states of Qwen3Next"):
        PooledRunner(tiny("qwen3-next"), torch.float32)
    for name in ("deepseek-v3", "mistral"):
        checkpoints.edit_config(folder := checkpoints.copy(tiny(name), tmp_path / name), is_causal=False)
        with pytest.raises(CheckpointError, match="is_causal is False"):
            PooledRunner(folder, torch.float32)
    checkpoints.edit_config(bert, position_embedding_type="relative_key")
    with pytest.raises(CheckpointError, match="position_embedding_type is 'relative_key'"):
        PooledRunner(bert, torch.float32)
