"""`atom quantize` makes a quantized GGUF file of a 16-bit one. The tests write those."""

import gguf
import numpy as np
import pytest
import torch

from atom_core import Runner
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.layout import MemoryLayout
from atom_core.quantization import writer
from atom_core.quantization.text import Text
from tests.support.cli import run
from tests.support.core.logits import TOKENS, assert_logits, median_error
from tests.support.models import checkpoints, gguf_files, gguf_seeing
from tests.support.models.reference import PASSAGE

pytestmark = pytest.mark.usefixtures("own_cache")


def decoded(file):
    """By the gguf package."""
    _, tensors = gguf_files.contents_of(file)
    return {
        name: data if kind == "I32" else gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
        for name, (data, kind) in tensors.items()
    }


def assert_same_weights(out, source, bits):
    expected = decoded(source)
    actual = decoded(out)
    assert list(actual) == list(expected)
    for name, weight in expected.items():
        assert np.linalg.norm(actual[name] - weight) <= {4: 0.1, 8: 0.007}[bits] * np.linalg.norm(weight), name


def typed_metadata(file):
    fields = gguf.GGUFReader(file).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


@pytest.mark.parametrize(
    ("name", "kind", "bits"),
    [
        ("llama-tied-biased", "BF16", 4),
        ("granite-moe", "F16", 4),
        ("gpt-oss", "BF16", 4),
        ("gemma4-moe", "F16", 4),
        ("phi3", "F16", 8),
        ("deepseek-v3", "F32", 8),
    ],
)
def test_the_gguf_package_reads_the_same_model_from_it(tmp_path, name, kind, bits):
    source, _ = gguf_files.save_pair(name, [kind], tmp_path)
    report = run("quantize", source, out := tmp_path / "out.gguf", "--bits", bits, "--json")
    assert report["bytes_after"] == out.stat().st_size
    assert_same_weights(out, source, bits)
    assert typed_metadata(source).items() <= typed_metadata(out).items()
    kinds = {name: kind for name, (_, kind) in gguf_files.contents_of(out)[1].items()}
    assert kinds["token_embd.weight"] == "Q8_0"
    layers = [name for name in kinds if name.endswith(("attn_q.weight", "_exps.weight", "ffn_up.weight"))]
    assert {kinds[name] for name in layers} == {"IQ4_NL" if bits == 4 else "Q8_0"}
    assert run("verify", out, "--json")["matches"]


def test_it_rounds_as_quantizing_on_load_does(tmp_path, monkeypatch):
    metadata, tensors, _ = gguf_files.contents("qwen3-moe", ["F16"])
    source = gguf_files.write(tmp_path / "model.gguf", metadata, tensors)
    run("quantize", source, tmp_path / "out.gguf", "--bits", 4)
    # Quantizing on load leaves the embeddings as they are.
    tensors["token_embd.weight"] = decoded(tmp_path / "out.gguf")["token_embd.weight"], "F32"
    twin = gguf_files.write(tmp_path / "twin.gguf", metadata, tensors)
    actual = Runner(tmp_path / "out.gguf", torch.float32).logits(TOKENS)
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    monkeypatch.setattr(MemoryLayout, "int4_encoding", Encoding.NONLINEAR4)
    assert_logits(actual, Runner(twin, torch.float32).logits(TOKENS))


@pytest.mark.parametrize("head_dim", [32, 16])
def test_heads_that_the_converter_reorders_are_calibrated_and_keep_their_places(tmp_path, head_dim):
    model = checkpoints.random_model(
        "qwen3.5", hidden_size=64, intermediate_size=64, linear_num_value_heads=6, linear_value_head_dim=head_dim
    )
    source = gguf_files.write(tmp_path / "model.gguf", *gguf_seeing.language_model(model))
    out = tmp_path / "out.gguf"
    report = writer.write(str(source), out, 8, text=Text(checkpoints.prompt(600), [], 600))
    assert report["matrices"] - report["calibrated_matrices"] == 2  # the embeddings and the output layer
    assert (gguf_files.contents_of(out)[1]["blk.0.ssm_out.weight"][1] == "Q8_0") == (head_dim == 32)
    assert median_error(Runner(out, torch.float32).logits(TOKENS), Runner(source, torch.float32).logits(TOKENS)) < 0.05


def test_a_split_file_is_calibrated_with_its_own_tokenizer_and_becomes_one(tmp_path):
    metadata, tensors, _ = gguf_files.contents("llama-tied-biased", ["BF16"])
    source = gguf_files.write(tmp_path / "model.gguf", metadata, tensors, split_max_tensors=10)
    (text := tmp_path / "text").write_text(PASSAGE * 3, encoding="utf-16")
    report = run("quantize", source, tmp_path / "out.gguf", "--bits", 4, "--calibration", text, "--json")
    assert report["calibrated_matrices"] == report["matrices"] - 1
    assert decoded(tmp_path / "out.gguf").keys() == tensors.keys()
    assert run("verify", tmp_path / "out.gguf", "--json")["matches"]


def test_what_is_refused_leaves_nothing(tmp_path, tiny):
    metadata, tensors, _ = gguf_files.contents("llama-tied-biased", ["F16"])
    source = gguf_files.write(tmp_path / "model.gguf", metadata, tensors)
    run("quantize", source, done := tmp_path / "done.gguf", "--bits", 8)
    tensors["blk.1.ffn_down.weight"][0][3, 5] = np.nan
    spoiled = gguf_files.write(tmp_path / "spoiled.gguf", metadata, tensors)
    before = set(tmp_path.iterdir())
    for model, out, cause in [
        (source, "out", "end the new name in .gguf"),
        (tiny("llama"), "out.gguf", "leave out .gguf"),
        (source, "done.gguf", "overwrites nothing"),
        (done, "out.gguf", "stored as Q8_0"),
        (spoiled, "out.gguf", "blk.1.ffn_down.weight"),
    ]:
        assert cause in run("quantize", model, tmp_path / out, "--bits", 4, status=1)
        assert set(tmp_path.iterdir()) == before
