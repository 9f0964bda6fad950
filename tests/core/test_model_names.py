"""The names that people give a model: files, folders and hub repositories, and a tag for one GGUF model of many."""

import logging
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.checkpoint import gguf_names
from atom_core.checkpoint.files import find_gguf, gguf_of, locate, mmproj_of
from atom_core.standalone.pooled import PooledRunner
from tests.support.cli import run
from tests.support.core.logits import TOKENS, assert_logits
from tests.support.hub import go_offline
from tests.support.models import checkpoints, gguf_files, gguf_seeing, pooling, reference

pytestmark = pytest.mark.usefixtures("own_cache")

REPOSITORY = "own/tiny-GGUF"
SPLIT = [f"UD-Q8_K_XL/tiny-UD-Q8_K_XL-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = [
    "config.json",
    "imatrix_unsloth.gguf",
    "mmproj-F32.gguf",
    "mmproj-F16.gguf",
    "mtp-tiny-Q4_K_M.gguf",
    "tiny-BF16.gguf",
    "tiny.f16.gguf",
    "tiny-Q4_K.gguf",
    "tiny-Q4_K_M.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny-UD-Q2_K_XL.gguf",
    "tiny-q5_0.gguf",
    "tiny-q5_0-00001-of-00002.gguf",
    "tiny-q5_0-00002-of-00002.gguf",
    "Q6_K/tiny.gguf",
    "tiny-Q8_0.gguf",
    "tiny-pruned-Q8_0.gguf",
    *SPLIT,
]


def fill(folder, files=FILES):
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True, parents=True)
        (folder / file).write_text(file)
    return folder


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "tiny-Q4_K_M.gguf"),
        ("q4_k_m", "tiny-Q4_K_M.gguf"),
        ("Q4_K", "tiny-Q4_K.gguf"),
        ("UD-Q4_K_M", "tiny-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "tiny-UD-Q2_K_XL.gguf"),
        ("F16", "tiny.f16.gguf"),
        ("Q5_0", "tiny-q5_0.gguf"),
        ("Q6_K", "Q6_K/tiny.gguf"),
        ("ud-q8_k_xl", SPLIT[0]),
        (SPLIT[1], SPLIT[0]),
        ("tiny-Q8_0.gguf", "tiny-Q8_0.gguf"),
        ("pruned-Q8_0", "tiny-pruned-Q8_0.gguf"),
    ],
)
def test_a_tag_chooses_a_model(tmp_path, tag, file):
    assert find_gguf(f"{fill(tmp_path)}:{tag}") == tmp_path / file


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("", r"has 11 GGUF models\. .*:Q6_K/tiny.gguf, .*:UD-Q8_K_XL, .*:BF16, "),
        (":Q8_0", r"has 2 GGUF models for Q8_0\. Name one of these: \S*:tiny-Q8_0.gguf, \S*:tiny-pruned-Q8_0.gguf$"),
        (":F32", r"has no GGUF models for F32\. .*:Q4_K_M, "),
    ],
)
def test_an_ambiguous_name_lists_the_choices(tmp_path, tag, message):
    with pytest.raises(CheckpointError, match=message):
        Runner(f"{fill(tmp_path)}{tag}")


_WORDS = st.sampled_from(["tiny", "UD", "Q4_K", "Q4_K_M", "q4_k_m", "F16", "BF16", "a(b", "00002-of-00002"])
_FILE_NAMES = st.builds(
    lambda words, mark: f"m{mark}{mark.join(words)}.gguf",
    st.lists(_WORDS, min_size=1, max_size=3),
    st.sampled_from("-./"),
)


@given(files=st.lists(_FILE_NAMES, min_size=1, max_size=8, unique=True))
def test_each_listed_choice_names_another_model(files):
    with pytest.raises(CheckpointError) as refusal:
        gguf_names.choose(files, "absent", "place")
    tags = re.findall(r"place:([^,]+)", str(refusal.value))
    chosen = {gguf_names.choose(files, tag, "place") for tag in tags}
    assert len(chosen) == len(tags) > 0


def test_a_folder_with_one_model(tmp_path):
    assert find_gguf(fill(tmp_path, ["config.json", "mmproj-F16.gguf", *SPLIT])) == tmp_path / SPLIT[0]


def test_safetensors_come_first_unless_there_is_a_tag(tiny, tmp_path):
    folder = fill(checkpoints.copy(tiny("llama"), tmp_path), ["tiny-Q8_0.gguf"])
    assert locate(folder) == folder
    assert find_gguf(f"{folder}:Q8_0") == folder / "tiny-Q8_0.gguf"
    with pytest.raises(CheckpointError, match=r"has no GGUF model\. Leave out :Q8_0"):
        locate(f"{tiny('llama')}:Q8_0")


def test_only_the_needed_files_are_downloaded(hub):
    fill(hub.repository(REPOSITORY))
    with pytest.raises(CheckpointError, match=f"{REPOSITORY}:Q4_K_M"):
        locate(REPOSITORY)
    file = find_gguf(f"{REPOSITORY}:Q8_K_XL")
    assert file.read_text() == SPLIT[0]
    assert sorted(hub.downloads) == [*SPLIT, "config.json", "mmproj-F16.gguf"]


@pytest.mark.parametrize(
    ("model", "encoder"),
    [
        ("tiny-2B-Q8_0.gguf", "mmproj-tiny-2B-F16.gguf"),
        ("tiny-4B-Q8_0.gguf", "mmproj-tiny-4B-BF16.gguf"),
        ("Q8_0/tiny-2B-Q8_0.gguf", "mmproj-tiny-2B-F16.gguf"),
        ("other/tiny-2B-Q8_0.gguf", None),
    ],
)
def test_the_encoder_that_comes_with_a_model(model, encoder):
    files = [model, "mmproj-tiny-2B-Q8_0.gguf", "mmproj-tiny-2B-F16.gguf", "mmproj-tiny-4B-BF16.gguf"]
    assert gguf_names.needed_files(files, model) == [model, *filter(None, [encoder])]


def test_a_downloaded_model_takes_images(hub):
    file = gguf_seeing.save(hub.repository(REPOSITORY))
    folder = locate(REPOSITORY, tokenizer=True)
    assert gguf_of(folder).name == file.name
    assert sorted(hub.downloads) == sorted([file.name, mmproj_of(folder).name])


def test_a_repository_runs_and_then_runs_offline(hub, tmp_path, monkeypatch, caplog):
    metadata, tensors, model = gguf_files.contents("llama", ["Q8_0"], num_hidden_layers=1)
    model.save_pretrained(tmp_path / "dequantized")
    expected = reference.logits(tmp_path / "dequantized", TOKENS)
    (folder := hub.repository(REPOSITORY) / "Q8_0").mkdir()
    first = gguf_files.write(folder / "tiny-Q8_0.gguf", metadata, tensors, split_max_tensors=5)
    with caplog.at_level(logging.INFO, "atom_core"):
        assert_logits(Runner(REPOSITORY, torch.float32).logits(TOKENS), expected)
    assert f"Q8_0/{first.name}" in caplog.text

    go_offline(monkeypatch)
    hub.requests.clear()
    name = f"{REPOSITORY}:q8_0"
    assert_logits(Runner(name, torch.float32).logits(TOKENS), expected)
    assert run("inspect", name, "--json")["file"].endswith(first.name)
    assert run("verify", name, "--tokens", 4, "--dtype", "float32", "--json")["matches"]
    assert run("generate", name, "the light", "--max-tokens", 3) == run(
        "generate", first, "the light", "--max-tokens", 3
    )
    with pytest.raises(CheckpointError, match=f"cached copy of {REPOSITORY} has no GGUF models for Q4_0"):
        locate(f"{REPOSITORY}:Q4_0")
    with pytest.raises(CheckpointError, match="own/other is not a folder, and fetching it from the hub failed"):
        locate("own/other:Q4_0")
    assert not hub.requests


def test_the_cache_serves_when_the_hub_fails(hub, tiny, caplog):
    from huggingface_hub import snapshot_download

    folder = shutil.copytree(tiny("llama"), hub.root / "own/tiny")
    # Not generation_config.json, which ATOM would fetch too.
    snapshot_download("own/tiny", allow_patterns=["config.json", "*.safetensors"])
    hub.is_down = True
    assert Runner("own/tiny").logits(TOKENS).equal(Runner(folder).logits(TOKENS))
    assert "uses its cached copy of own/tiny" in caplog.text


def test_an_embedders_dense_modules_are_downloaded(hub):
    folder = pooling.save("bert-dense", hub.repository("own/embedder"))
    pooling.assert_close(
        PooledRunner("own/embedder", torch.float32)(pooling.INPUTS), pooling.expected("bert-dense", folder)
    )


@pytest.mark.parametrize(
    "name",
    ["models/own/tiny", "my model", "out/", "./tiny", "models/tiny.gguf", "tiny.gguf", "a/b/c:Q4_0", "~/tiny:F16"],
)
def test_a_missing_path_is_not_asked_of_the_hub(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="Check the path"):
        Runner(name)
    assert not hub.requests
