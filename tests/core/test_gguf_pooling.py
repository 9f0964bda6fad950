"""Embedders and rerankers from GGUF. The tests that take `convert` have llama.cpp's own converter write the file."""

import json
import shutil

import pytest
import torch
from gguf import PoolingType
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.sentence_transformers.text_settings import read_text_settings
from atom_core.hosting.texts import TextEncoder
from atom_core.standalone.pooled import PooledRunner
from tests.support.core.gguf_damage import assert_loads_or_is_refused, damaged
from tests.support.models import checkpoints, gguf_encoders, gguf_files, pooling, reference
from tests.support.models.gguf_files import write
from tests.support.models.pooling import assert_close

pytestmark = pytest.mark.usefixtures("own_cache")

# A file has no position for RoBERTa's padding token, so that is left out.
INPUTS = [[max(token, 2) for token in ids] for ids in pooling.INPUTS]


def encoder(name, folder):
    mode, _ = pooling.TINY[name][2] or (None, None)
    return gguf_encoders.contents(reference.load(pooling.save(name, folder)), mode)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "xlm-roberta-reranker"])
def test_an_encoder(tmp_path, name):
    metadata, tensors = encoder(name, tmp_path)
    squeezed = {key: (data.squeeze() if data.ndim > 1 else data, kind) for key, (data, kind) in tensors.items()}
    for stored in (tensors, squeezed):  # as the converter writes them, and as the quantizer does
        file = write(tmp_path / "model.gguf", metadata, stored)
        assert_close(PooledRunner(file, torch.float32)(INPUTS), pooling.expected(name, tmp_path, INPUTS))


def test_a_classifier_that_lost_its_pooler_is_refused(tmp_path):
    file = write(tmp_path / "model.gguf", *encoder("bert-classifier", tmp_path))
    with pytest.raises(CheckpointError, match=r"lacks the pooler.*safetensors"):
        locate(file)


def test_a_damaged_subfolder_is_made_again(tmp_path):
    file = write(tmp_path / "model.gguf", *encoder("bert", tmp_path))
    settings = locate(file) / "1_Pooling" / "config.json"
    original = settings.read_text()
    for damage in (lambda: settings.write_text("{}"), lambda: shutil.rmtree(settings.parent)):
        damage()
        locate(file)
        assert settings.read_text() == original


def test_a_decoder_that_embeds(tmp_path):
    metadata, tensors, model = gguf_files.contents("qwen3", ["Q8_0"])
    file = write(tmp_path / "model.gguf", metadata | {"qwen3.pooling_type": int(PoolingType.LAST)}, tensors)
    assert json.loads((locate(file) / "config.json").read_text())["architectures"] == ["Qwen3Model"]
    assert_close(
        PooledRunner(file, torch.float32)(INPUTS), pooling.expected("qwen3-embedding", None, INPUTS, model=model)
    )


def test_a_reranker_that_answers_yes_or_no(tmp_path):
    file, expected = gguf_encoders.save_yes_or_no(tmp_path, "the keeper", ["a {query}", "fish"])
    folder = locate(file, tokenizer=True)
    texts = TextEncoder(read_text_settings(folder), str(folder))
    inputs = [texts.encode(["the keeper", document]).token_ids for document in ("a {query}", "fish")]
    assert_close(PooledRunner(file, torch.float32)(inputs)[:, 0], expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qwen3.pooling_type": 9}, "pooling_type = 9"),
        ({"qwen3.pooling_type": int(PoolingType.RANK)}, "pooling_type = 4"),
        ({"qwen3.attention.causal": False}, "causal = False"),
    ],
)
def test_a_task_that_makes_no_sense_is_refused(tmp_path, keys, message):
    metadata, tensors, _ = gguf_files.contents("qwen3", ["F16"], num_hidden_layers=1)
    with pytest.raises(CheckpointError, match=message):
        locate(write(tmp_path / "model.gguf", metadata | keys, tensors))


@pytest.mark.parametrize("name", ["bert", "xlm-roberta-reranker", "yes or no"])
def test_a_damaged_file_loads_or_is_refused(tmp_path, name):
    is_decoder = name == "yes or no"
    file = gguf_encoders.save_yes_or_no(tmp_path, "a", ["b"])[0] if is_decoder else None
    contents = gguf_files.contents_of(file) if is_decoder else encoder(name, tmp_path)

    @given(st.data())
    def load(data):
        assert_loads_or_is_refused(write(tmp_path / "damaged.gguf", *data.draw(damaged(*contents))), is_decoder)

    load()


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "xlm-roberta-reranker", "qwen3-embedding", "gte-qwen2"])
def test_the_converters_file_matches_transformers(convert, tmp_path, name):
    folder = pooling.save(name, tmp_path / "checkpoint")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    file = convert(folder, tmp_path / "model.gguf")
    assert_close(PooledRunner(file, torch.float32)(INPUTS), pooling.expected(name, folder, INPUTS))


def keep_only_the_vocabulary(folder):
    """The converter then writes no tokenizer, but for some families it reads that file's kind or size."""
    (folder / "tokenizer_config.json").unlink()
    (file := folder / "tokenizer.json").write_text(file.read_text().replace("WordLevel", "WordPiece"))


@pytest.mark.parametrize(
    "name",
    ["distilbert", "distilbert-classifier", "modernbert", "modernbert-classifier", "nomic", "embedding-gemma"],
)
def test_the_converters_file_of_each_other_family(convert, tmp_path, name):
    folder = pooling.save(name, tmp_path / "checkpoint")
    expected = pooling.expected(name, folder, INPUTS)
    keep_only_the_vocabulary(folder)
    if name == "nomic":
        saved = json.loads((folder / "config.json").read_text())
        pooling.as_remote_nomic(folder)
        checkpoints.edit_config(folder, **saved)  # as released, it has the keys of both
    if name == "distilbert-classifier":  # the converter renames its head only if the labels have names
        checkpoints.edit_config(folder, id2label={0: "no", 1: "maybe", 2: "yes"})
    file = convert(folder, tmp_path / "model.gguf", "--sentence-transformers-dense-modules")
    assert_close(PooledRunner(file, torch.float32)(INPUTS), expected)


def test_embedding_gemma_without_its_dense_modules_warns(convert, tmp_path, caplog):
    folder = pooling.save("embedding-gemma", tmp_path / "checkpoint")
    keep_only_the_vocabulary(folder)
    PooledRunner(convert(folder, tmp_path / "model.gguf"), torch.float32)
    assert "has no Dense modules" in caplog.text


def test_the_converters_file_of_a_real_embedder(convert, tmp_path):
    name = pooling.EMBEDDERS[0]
    file = convert(locate(name, tokenizer=True), tmp_path / "model.gguf")
    inputs = reference.tokenizer(locate(file, tokenizer=True))(pooling.TEXTS).input_ids
    assert_close(PooledRunner(file, torch.float32)(inputs), pooling.real_embeddings(name))
