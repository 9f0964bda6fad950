"""`atom quantize` writes what transformers reads, and never leaves a part of it."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import transformers

from atom_core import Runner, scratch
from atom_core.checkpoint.safetensors import read_headers
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.layout import MemoryLayout
from atom_core.quantization import compressed_tensors, writer
from tests.support.cli import run
from tests.support.core.logits import TOKENS, assert_logits
from tests.support.models import checkpoints

SIZES = {"hidden_size": 96, "intermediate_size": 128}


def save(name, folder, **changes):
    checkpoints.random_model(name, **SIZES | changes).save_pretrained(folder / "source")
    return folder / "source"


def assert_transformers_agrees(folder):
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        assert_logits(Runner(folder).logits(TOKENS), theirs(torch.tensor([TOKENS])).logits[0])


@pytest.mark.parametrize(
    ("name", "bits", "changes"),
    [
        ("llama-tied-biased", 4, {}),
        ("qwen2", 8, {"intermediate_size": 100}),
        ("qwen3-moe", 4, {"moe_intermediate_size": 64}),
        ("mixtral", 8, {}),
        ("deepseek-v3", 4, {"moe_intermediate_size": 64, "kv_lora_rank": 64}),
    ],
    ids=str,
)
def test_transformers_loads_it_and_agrees(tmp_path, monkeypatch, name, bits, changes):
    monkeypatch.setattr(compressed_tensors, "_SHARD_BYTES", 100_000)
    source = save(name, tmp_path, **changes)
    (source / "tokenizer.json").write_text("{}")
    report = run("quantize", source, tmp_path / "out", "--bits", bits, "--json")
    assert report["bytes_after"] < report["bytes_before"]
    assert (tmp_path / "out/tokenizer.json").exists()
    assert_transformers_agrees(tmp_path / "out")


def test_it_rounds_as_quantizing_on_load_does_with_even_levels(tmp_path, monkeypatch):
    checkpoints.random_model("llama", **SIZES).half().save_pretrained(tmp_path / "source")
    run("quantize", tmp_path / "source", tmp_path / "out", "--bits", 4)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")  # which is left the output layer
    monkeypatch.setattr(MemoryLayout, "encoding_for", lambda _, bits: Encoding[f"OFFSET_INT{bits}"])
    assert Runner(tmp_path / "out").logits(TOKENS).equal(Runner(tmp_path / "source").logits(TOKENS))


STACKED = {
    "granite-moe": {},
    "llama4": {"intermediate_size_mlp": 128},
    "gemma4-moe": {"moe_intermediate_size": 64},
    "qwen3-vl-moe": {"moe_intermediate_size": 64},
}


@pytest.mark.parametrize("name", STACKED)
def test_stacked_experts(tmp_path, monkeypatch, name):
    checkpoints.random_model(name, **SIZES | STACKED[name]).half().save_pretrained(source := tmp_path / "source")
    kept = run("quantize", source, tmp_path / "kept", "--bits", 4, "--keep-stacks", "--json")
    cut = run("quantize", source, tmp_path / "cut", "--bits", 4, "--json")
    stacks = [tensor for tensor in read_headers(source).values() if len(tensor.shape) == 3 and "vis" not in tensor.name]
    assert kept["bytes_left_out"] - cut["bytes_left_out"] == sum(tensor.bytes for tensor in stacks) > 0
    assert run("verify", tmp_path / "cut", "--json")["matches"]

    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    monkeypatch.setattr(MemoryLayout, "encoding_for", lambda _, bits: Encoding[f"OFFSET_INT{bits}"])
    assert Runner(tmp_path / "cut").logits(TOKENS).equal(Runner(source).logits(TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_experts_with_no_gate(tmp_path, monkeypatch, stacked):
    model = checkpoints.random_model(
        "nemotron3", hidden_size=96, moe_intermediate_size=64, moe_shared_expert_intermediate_size=64
    )
    model.half().save_pretrained(source := tmp_path / "source", save_original_format=not stacked)
    run("quantize", source, tmp_path / "out", "--bits", 4)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    monkeypatch.setattr(MemoryLayout, "encoding_for", lambda _, bits: Encoding[f"OFFSET_INT{bits}"])
    assert Runner(tmp_path / "out").logits(TOKENS).equal(Runner(source).logits(TOKENS))


def test_transformers_loads_kept_stacks_and_the_report_says_so(tmp_path):
    source = save("granite-moe", tmp_path)
    assert "--keep-stacks" in run("quantize", source, tmp_path / "cut", "--bits", 4)
    assert "--keep-stacks" not in run("quantize", source, tmp_path / "out", "--bits", 4, "--keep-stacks")
    assert_transformers_agrees(tmp_path / "out")


def test_it_overwrites_nothing_and_quantizes_nothing_twice(tmp_path):
    source = save("llama", tmp_path)
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert "overwrites nothing" in run("quantize", source, source, "--bits", 4, status=1)
    assert before == {path: path.read_bytes() for path in source.iterdir()}
    run("quantize", source, tmp_path / "out", "--bits", 8)
    assert "stored as compressed-tensors" in run(
        "quantize", tmp_path / "out", tmp_path / "again", "--bits", 4, status=1
    )


def test_a_failure_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(compressed_tensors, "_SHARD_BYTES", 1000)
    source = save("llama", tmp_path)
    name = "model.layers.1.self_attn.v_proj.weight"
    checkpoints.edit_tensors(source, lambda tensors: tensors[name][0].fill_(torch.nan))
    assert name in run("quantize", source, tmp_path / "out", "--bits", 4, status=1)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT], ids=lambda number: number.name)
def test_a_signal_leaves_nothing(tmp_path, monkeypatch, number):
    def interrupted(*arguments):
        assert signal.getsignal(number) is not signal.SIG_DFL, "it would end the tests"
        os.kill(os.getpid(), number)

    source = save("llama", tmp_path)
    monkeypatch.setattr(compressed_tensors, "_copy_other_files", interrupted)
    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            writer.write(str(source), tmp_path / "out", bits=4)
        assert list(tmp_path.iterdir()) == [source]
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        writer.write(str(source), tmp_path / "out", bits=4)
    finally:
        signal.signal(number, earlier)
    assert sorted(tmp_path.iterdir()) == [tmp_path / "out", source]


def test_a_later_run_clears_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    source = save("llama", tmp_path)
    script = f"""
import os, pathlib, runpy
with runpy.run_path({scratch.__file__!r})["folder_in"](pathlib.Path({str(tmp_path)!r}), "killed") as folder:
    (folder / "0").write_text("a shard")
    os.kill(os.getpid(), 9)
"""
    (tmp_path / ".out-notes").mkdir()
    with scratch.folder_in(tmp_path, "running") as running:
        subprocess.run([sys.executable, "-c", script])
        assert list(tmp_path.glob(".killed-*/*/0"))
        run("quantize", source, tmp_path / "out", "--bits", 4)
        assert running.is_dir()
        assert not list(tmp_path.glob(".killed-*"))
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out-notes", "out", "source"]


@pytest.mark.parametrize("name", ["llama-tied-biased", "granite-moe", "deepseek-v3"])
def test_inspect_honours_quantizing_on_load(tiny, monkeypatch, name):
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    report = run("inspect", tiny(name), "--json")
    assert report["quantize"] == "int4"
    assert report["per_rank"][0]["weight_bytes"] == Runner(tiny(name), torch.float32).model.weight_bytes
