"""The families of encoders beyond BERT, classifiers of tokens, reward models, and encoders that have no row."""

import pytest
import torch
import transformers

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.models.base.lora.merging import merged_rows
from atom_core.standalone.pooled import PooledRunner
from benchmarks.ranks import Layout, on_ranks
from tests.support.cli import run
from tests.support.marks import slow_except
from tests.support.models import checkpoints, pooling, reference
from tests.support.models.pooling import INPUTS, assert_close

_OF_EACH_KIND = [
    "mpnet",
    "distilbert-classifier",
    "modernbert-classifier",
    "nomic",
    "gte-reranker",
    "embedding-gemma",
    "bert-tokens",
    "deberta-classifier",
]


def save(name, folder):
    if not hasattr(transformers, pooling.FAMILIES[name][0]):
        pytest.skip("this release of transformers lacks the reference")
    return pooling.save(name, folder)


@pytest.mark.parametrize("name", pooling.FAMILIES)
def test_like_transformers_and_the_same_in_any_batch(tmp_path, name):
    runner = PooledRunner(save(name, tmp_path), torch.float32)
    expected = pooling.expected(name, tmp_path)
    # A step is recorded the second time, and replayed on other boundaries the third.
    for _ in range(2):
        assert_close(runner(INPUTS), expected)
    assert_close(runner(INPUTS[::-1]), pooling.expected(name, tmp_path, INPUTS[::-1]))
    for own in (runner, PooledRunner(tmp_path, torch.bfloat16)):
        assert torch.equal(own(INPUTS), torch.cat([own([ids]) for ids in INPUTS]))


@pytest.mark.parametrize("name", ["mpnet", "nomic"])
def test_repacked_floats_err_about_as_float16_does(tmp_path, monkeypatch, name):
    runner = PooledRunner(save(name, tmp_path), torch.float16)
    down = runner.model.model.layers["0"].mlp.down_proj.matrix
    assert (down.packed is None) == (runner.model.kernels.isa in ("portable", "dotprod", "i8mm"))
    assert torch.equal(runner(INPUTS), torch.cat([runner([ids]) for ids in INPUTS]))
    monkeypatch.setenv("ATOM_EXACT_ACTIVATIONS", "1")
    exact = PooledRunner(tmp_path, torch.float16)
    stored = exact.model.model.layers["0"].mlp.down_proj.matrix
    assert stored.packed is None
    no_update = (torch.zeros(len(stored.weight), 1), torch.zeros(1, stored.weight.shape[1]))
    (rows,) = merged_rows(runner.model.context, [down], *no_update)  # as DoRA reads them
    assert (rows - stored.weight).norm() < 2**-11 * stored.weight.norm()
    expected = pooling.expected(name, tmp_path)
    assert (runner(INPUTS) - expected).norm() < 2 * (exact(INPUTS) - expected).norm()


def test_mpnet_beyond_its_last_bucket(tmp_path):
    inputs = [checkpoints.prompt(298)]
    runner = PooledRunner(save("mpnet", tmp_path), torch.float32)
    assert runner.model.max_length == 298
    assert_close(runner(inputs), pooling.expected("mpnet", tmp_path, inputs))


def test_nomic_under_the_keys_of_its_remote_code(tmp_path):
    expected = pooling.expected("nomic", save("nomic", tmp_path))
    pooling.as_remote_nomic(tmp_path)
    assert_close(PooledRunner(tmp_path, torch.float32)(INPUTS), expected)
    for key, value in {"prenorm": True, "moe_every_n_layers": 2, "rotary_emb_fraction": 0.5}.items():
        checkpoints.edit_config(tmp_path, **{key: value})
        with pytest.raises(CheckpointError, match=key):
            PooledRunner(tmp_path, torch.float32)
        checkpoints.edit_config(tmp_path, [key])


def test_gte_with_the_rope_of_its_remote_code(tmp_path):
    """transformers lacks that type, so its model is given the frequencies."""
    model = reference.load(save("gte", tmp_path))
    model.rotary_emb.inv_freq = (500 * 8.0) ** -(torch.arange(0, 12, 2) / 12) / 8.0 ** (2 / 12)
    pooling.as_remote_gte(tmp_path)
    assert_close(PooledRunner(tmp_path, torch.float32)(INPUTS), pooling.expected("gte", tmp_path, model=model))


def test_modernbert_under_its_released_keys(tmp_path):
    expected = pooling.expected("modernbert", save("modernbert", tmp_path))
    released = {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 2}
    checkpoints.edit_config(tmp_path, ["rope_parameters", "layer_types"], **released)
    assert_close(PooledRunner(tmp_path, torch.float32)(INPUTS), expected)


def test_embedding_gemma_does_not_generate(tmp_path):
    with pytest.raises(CheckpointError, match="use_bidirectional_attention is True"):
        Runner(save("embedding-gemma", tmp_path))


@pytest.mark.parametrize("architecture", ["Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"])
def test_a_reward_model(tmp_path, architecture):
    expected = pooling.save_reward_model(tmp_path, architecture)
    assert_close(PooledRunner(tmp_path, torch.float32)(INPUTS), torch.cat(expected))


def test_tp(tmp_path):
    names = ["mpnet", "modernbert-reranker", "nomic", "embedding-gemma"]
    folders = [save(name, tmp_path / name) for name in names]

    def work():
        backbone = Backbone(groups=Layout(tp=2).groups())
        return [PooledRunner(folder, torch.float32, backbone)(INPUTS) for folder in folders]

    for results in on_ranks(2, work):
        for name, folder, actual in zip(names, folders, results, strict=True):
            assert_close(actual, pooling.expected(name, folder))


@pytest.mark.parametrize("name", slow_except(["modernbert-classifier", "bert-tokens"], _OF_EACH_KIND))
def test_the_commands(tmp_path, monkeypatch, name):
    assert run("inspect", save(name, tmp_path), "--json")["loads"]
    assert "ATOM matches transformers" in run("verify", tmp_path)
    monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    assert "ATOM matches transformers" in run("verify", tmp_path)


def test_without_a_row_a_pair_has_two_types_of_token(tmp_path):
    runner = PooledRunner(save("deberta-classifier", tmp_path), torch.float32)
    types = [[int(2 * i >= len(ids)) for i in range(len(ids))] for ids in INPUTS]
    assert_close(runner(INPUTS, types), pooling.expected("deberta-classifier", tmp_path, token_types=types))


def test_an_encoder_can_be_forced_onto_transformers(tmp_path):
    runner = PooledRunner(pooling.save("xlm-roberta", tmp_path), torch.float32, Backbone(on_transformers=True))
    assert runner.model.on_transformers
    assert runner.model.max_length == 128
    assert_close(runner(INPUTS), pooling.expected("xlm-roberta", tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("electra-tokens", lambda tensors: tensors.pop("classifier.bias"), "Missing tensors: classifier.bias"),
        ("albert", lambda tensors: tensors.pop("embeddings.LayerNorm.bias"), "Missing tensors: embeddings"),
        ("albert", lambda tensors: tensors.update({"encoder.more": torch.ones(1)}), "Unexpected tensors: encoder.more"),
    ],
)
def test_without_a_row_the_tensors_are_still_checked(tmp_path, name, change, message):
    checkpoints.edit_tensors(save(name, tmp_path), change)
    with pytest.raises(CheckpointError, match=message):
        PooledRunner(tmp_path, torch.float32)


def test_a_model_with_a_decoder_too_is_no_encoder(tmp_path):
    checkpoints.edit_config(
        save("albert", tmp_path), architectures=["BartForSequenceClassification"], model_type="bart"
    )
    with pytest.raises(CheckpointError, match="does not support the architecture Bart"):
        PooledRunner(tmp_path, torch.float32)
