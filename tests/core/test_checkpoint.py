import json
import logging
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.safetensors import read_header
from tests.support.models import checkpoints
from tests.support.models.checkpoints import edit_config, edit_tensors, prompt
from tests.support.models.faults import FAULTS
from tests.support.strategies import json_values

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny("llama"), tmp_path)


def logits(folder):
    return Runner(folder).logits(prompt(9))


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_named(folder, fault):
    damage, message = FAULTS[fault]
    damage(folder)
    with pytest.raises(CheckpointError, match=re.escape(message)):
        Runner(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", b"<!DOCTYPE html>", "not a safetensors file"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../model.safetensors"}}', "points outside"),
        ("model.safetensors.index.json", b"{}", "weight_map"),
        ("pytorch_model.bin", b"", "is a pickle"),
    ],
)
def test_wrong_file_in_place_of_the_weights(folder, file, content, message):
    (folder / "model.safetensors").unlink()
    (folder / file).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        Runner(folder)


def test_no_such_folder(tmp_path):
    with pytest.raises(CheckpointError, match="is not a folder"):
        Runner(tmp_path / "absent")


def test_shards_and_skipped_tensors_change_nothing(tiny, folder):
    edit_tensors(
        folder, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    )
    checkpoints.shard(folder)
    assert torch.equal(logits(folder), logits(tiny("llama")))


def test_untied_head_must_be_stored(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(HEAD))
    with pytest.raises(CheckpointError, match=f"Missing tensors: {HEAD}"):
        Runner(folder)


def test_tied_head_that_differs_is_used_with_a_warning(tiny, folder, caplog):
    edit_config(folder, tie_word_embeddings=True)
    with caplog.at_level(logging.WARNING):
        assert torch.equal(logits(folder), logits(tiny("llama")))
    assert "stored tensors differ" in caplog.text


@pytest.mark.parametrize("names", [[HEAD], [HEAD, EMBEDDING]])
def test_tied_weight_under_either_name(tiny, tmp_path, caplog, names):
    folder = checkpoints.copy(tiny("llama-tied-biased"), tmp_path)

    def rename(tensors):
        weight = tensors.pop(EMBEDDING)
        tensors.update({name: weight.clone() for name in names})

    edit_tensors(folder, rename)
    assert torch.equal(logits(folder), logits(tiny("llama-tied-biased")))
    assert "differ" not in caplog.text


def test_writing_to_a_weight_leaves_the_file_alone(folder):
    before = (folder / "model.safetensors").read_bytes()
    Runner(folder).model.lm_head.matrix.weight.zero_()
    assert (folder / "model.safetensors").read_bytes() == before


@given(
    st.dictionaries(
        st.text(min_size=1, max_size=5),
        st.tuples(
            st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]), st.lists(st.integers(1, 4), max_size=3)
        ),
    )
)
def test_reads_what_the_safetensors_library_writes(tmp_path, kinds):
    tensors = {name: (torch.rand(shape) * 9).to(dtype) for name, (dtype, shape) in kinds.items()}
    save_file(tensors, tmp_path / "file")
    files = MappedFiles()
    read = {name: files.view(stored) for name, stored in read_header(tmp_path / "file").items()}
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)


@given(key=st.sampled_from(["dtype", "shape", "data_offsets"]), value=json_values, missing_bytes=st.integers(0, 1))
def test_a_damaged_header_never_points_outside_its_file(tmp_path, key, value, missing_bytes):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24], key: value}}).encode()
    path = tmp_path / "file"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(24 - missing_bytes))
    try:
        stored = read_header(path)["a"]
    except CheckpointError:
        return
    assert stored.offset + stored.bytes == path.stat().st_size


@pytest.mark.parametrize("name", ["rope-yarn", "rope-llama3", "qwen2-mixed-windows"])
@given(data=st.data())
def test_a_damaged_config_builds_or_names_itself(tiny, name, data):
    values = json.loads((tiny(name) / "config.json").read_text())
    section = data.draw(st.sampled_from([values, values["rope_parameters"]]))
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(json_values)
    try:
        model = Backbone().build(Config(values), torch.float32)
    except CheckpointError as error:
        message = str(error)
    else:
        assert model.model.rope.frequencies.isfinite().all()
        return
    assert "config.json" in message or "architecture" in message
