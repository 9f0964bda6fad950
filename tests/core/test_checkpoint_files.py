"""Checkpoints as people have them load with the same result, or are refused at once with the cause."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.safetensors import read_header
from atom_core.errors import UnsupportedError
from tests.support.models import checkpoints, quantization
from tests.support.models.checkpoints import edit_config, prompt

_INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny("llama"), tmp_path)


def assert_unchanged(model, tiny):
    assert Runner(model).logits(prompt(9)).equal(Runner(tiny("llama")).logits(prompt(9)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tiny, folder, encoding):
    checkpoints.shard(folder)
    edit_config(folder, hidden_size=72.0, note="réglé à la main")
    for path in folder.glob("*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False), encoding, newline="\r\n"
        )
    assert_unchanged(folder, tiny)


def test_a_read_only_hub_cache_offline(tiny, folder, tmp_path):
    checkpoints.shard(folder)
    repository = tmp_path / "hub/models--someone--tiny"
    commit = "0" * 40
    for name in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for i, path in enumerate(list(folder.iterdir())):
        path.rename(repository / f"blobs/{i}")
        (repository / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{i}")
    for path in repository.rglob("*"):
        path.chmod(0o555)
    script = "import atom_core; print(atom_core.Runner('someone/tiny').generate([[1, 2]], 5))"
    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert json.loads(printed) == Runner(tiny("llama")).generate([[1, 2]], 5)


def _renamed(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def _dangling(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../../blobs/gone")


def _pipe(folder):
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")


def _indexed(weight_map):
    def write(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
        (folder / _INDEX).write_text(json.dumps({"weight_map": weight_map}))

    return write


def _beside(name, values):
    return lambda folder: (folder / name).write_text(json.dumps(values))


def _header(entry):
    header = json.dumps({"a": {"dtype": "U8", "data_offsets": [0, 0], **entry}}).encode()
    return lambda folder: (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_renamed("pytorch_model.bin"), "pickle.*save_pretrained"),
        (_renamed("model-Q4_0.gguf"), "model-Q4_0.gguf.*not a GGUF file"),
        (_renamed("model.safetensors.incomplete"), "download"),
        (_renamed("model-00001-of-00002.safetensors"), "lacks model-00002-of-00002.safetensors"),
        (_renamed("consolidated.safetensors"), "Mistral's own format.*transformers' format"),
        (lambda f: (f / "config.json").rename(f / "params.json"), "Mistral's own format"),
        (lambda f: (f / "config.json").rename(f / "adapter_config.json"), "PEFT adapter.*merge_and_unload"),
        (
            _beside("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}),
            "weight format modelopt W4A8_AWQ",
        ),
        (_beside("quantize_config.json", {"bits": 3}), "weight format gptq"),
        (_beside("quant_config.json", {"w_bit": 3}), "weight format awq"),
        (lambda f: edit_config(f, quantization_config={"quant_algo": "W4A8_AWQ"}), "weight format modelopt W4A8_AWQ"),
        (lambda f: edit_config(f, architectures=["T5Model"]), "does not support the architecture T5Model"),
        (_dangling, "download"),
        (_pipe, "not a regular file"),
        (lambda f: (f / "config.json").write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda f: (f / "config.json").write_text('{"a": 1,}'), "not valid JSON.*line 1"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "Merge"),
        (lambda f: edit_config(f, transformers_weights="other.safetensors"), "transformers_weights"),
        (_indexed({"a": "../outside.safetensors"}), "points outside"),
        (_indexed({"a": "/outside.safetensors"}), "points outside"),
        (_indexed({"a": "x" * 5000}), "lacks"),
        (_indexed({str(i): str(i) for i in range(20000)}), "at most 10000"),
        (lambda f: os.truncate(f / "config.json", 1 << 34), "at most"),
        (lambda f: edit_config(f, deep=functools.reduce(lambda inner, _: [inner], range(99), [])), "nested"),
        (lambda f: edit_config(f, num_hidden_layers=10**9), "at most 384"),
        (lambda f: os.truncate(f / "config.json", 17_000_000), "at most 16000000"),
        (lambda f: edit_config(f, many=[0] * 500_000), "items.*at most 400000"),
        (lambda f: (f / "model.safetensors").write_bytes((49_000_000).to_bytes(8, "little")), "at most 48000000"),
        (_header({"shape": [0], "many": ["data_offsets"] * 330_000}), "tensors.*at most 320000"),
        (lambda f: edit_config(f, head_dim=2**30), "at most"),
        (_header({"shape": [0, *[2**62] * 99]}), "malformed"),
        (_header({"shape": [0, 2**70]}), "malformed"),
    ],
)
def test_refusals(folder, change, message):
    change(folder)
    with pytest.raises(CheckpointError, match=message) as refusal:
        Runner(folder)
    assert "ATOM" in str(refusal.value)


def test_remote_code_is_not_run(tiny, folder):
    (folder / "own.py").write_text("raise SystemExit")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert_unchanged(folder, tiny)


def test_counts_that_multiply_are_refused_early(tiny, tmp_path):
    edit_config(folder := checkpoints.copy(tiny("mixtral"), tmp_path), num_hidden_layers=380, num_local_experts=1000)
    with pytest.raises(CheckpointError, match=r"and 9\d\d\d more"):
        Runner(folder)


def test_a_pattern_that_never_ends(tmp_path):
    quantized, _ = quantization.save_pair("qwen3-moe", "compressed int4", tmp_path)
    edit_config(
        quantized,
        quantization_config={**quantization.FORMATS["compressed int4"][1], "ignore": [r"re:((.|..)+)+\1\2$x"]},
    )
    with pytest.raises(CheckpointError, match="too long to match"):
        Runner(quantized)


def _places(values):
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        yield values, key
        if isinstance(value, dict | list):
            yield from _places(value)


_ODD = [
    None,
    True,
    0,
    -1,
    1,
    2,
    3,
    0.5,
    1e-300,
    1e300,
    65535,
    2**31 - 1,
    2**64,
    float("inf"),
    "",
    "yarn",
    [],
    [0],
    ["x"],
    {},
    {"a": {}},
]


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v2", "glm-dsa", "deepseek-v4", "qwen3.5-moe", "kimi-k2.5"])
@given(
    place=st.integers(0, 10**6),
    value=st.sampled_from(_ODD),
    weight_format=st.sampled_from([None, *quantization.FORMATS]),
)
def test_any_config_plans_or_is_refused(tiny, name, place, value, weight_format):
    values = json.loads((tiny(name) / "config.json").read_text())
    if weight_format:
        values["quantization_config"] = json.loads(json.dumps(quantization.FORMATS[weight_format][1]))
    holder, key = (places := list(_places(values)))[place % len(places)]
    holder[key] = value
    try:
        plan = plan_load(Backbone().build(Config(values), torch.float32), tiny(name))
    except (CheckpointError, UnsupportedError):
        return
    assert plan.tensors


@given(edits=st.lists(st.tuples(st.integers(0, 400), st.binary(min_size=1, max_size=3)), min_size=1, max_size=3))
@example(edits=[(7, b"\xff")])
def test_any_header_stays_inside_its_file(tiny, tmp_path, edits):
    content = bytearray((tiny("llama") / "model.safetensors").read_bytes())
    for place, new in edits:
        content[place : place + len(new)] = new
    (path := tmp_path / "file").write_bytes(content)
    try:
        tensors = read_header(path).values()
    except CheckpointError:
        return
    assert max(tensor.offset + tensor.bytes for tensor in tensors) == len(content)
