"""Rounding that is calibrated on a text."""

from pathlib import Path
from pydoc_data.topics import topics

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.checkpoint.files import locate
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize
from atom_core.quantization import writer
from atom_core.quantization.feedback import ErrorFeedback
from atom_core.quantization.rounder import Rounded
from atom_core.quantization.text import Text, read_text
from tests.support.cli import run
from tests.support.core.logits import median_error, without_choices
from tests.support.kernels.tensors import REFERENCE
from tests.support.models import checkpoints, letters, reference
from tests.support.models.reference import PASSAGE, REAL_MODEL
from tests.support.models.rounding import quantized
from tests.support.strategies import seeds

SIZES = {"hidden_size": 96, "intermediate_size": 128}


@given(st.integers(2, 5), st.sampled_from([Encoding.NONLINEAR4, Encoding.OFFSET_INT4, Encoding.OFFSET_INT8]), seeds)
def test_feedback_lowers_the_error_on_other_inputs_of_the_same_kind(groups, encoding, seed):
    torch.manual_seed(seed)
    columns = 32 * groups
    mixing = torch.randn(8, columns)
    seen, unseen = torch.randn(2, 2000, 8) @ mixing + 0.5 * torch.randn(2, 2000, columns)
    seen[:, 3] = 0
    weight = torch.randn(24, columns)
    rounded = Rounded.empty(weight.shape, encoding, torch.float16)
    ErrorFeedback(seen.T @ seen, len(seen)).round(REFERENCE, rounded, weight, encoding)
    calibrated = dequantize(Matrix(rounded.codes, None, rounded.scales, None, encoding, columns, 1, 32))
    plain = dequantize(quantized(REFERENCE, weight, encoding))
    assert (unseen @ (calibrated - weight).T).norm() < 0.75 * (unseen @ (plain - weight).T).norm()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama-tied-biased", {}),
        ("phi3", {}),
        ("granite-moe", {}),
        ("qwen2-moe", {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}),
        ("qwen3-vl-moe", {"moe_intermediate_size": 64}),
        ("qwen3-next", {"moe_intermediate_size": 64}),
    ],
    ids=str,
)
def test_every_matrix_is_calibrated_and_the_model_stays_closer(tmp_path, name, changes):
    source = tmp_path / "source"
    checkpoints.random_model(name, **SIZES | changes | without_choices(name)).save_pretrained(source)
    # A few of the tokens, so that the inputs have a pattern to learn.
    seen, unseen = torch.randint(20, (2, 1000), generator=torch.Generator().manual_seed(0)).tolist()
    writer.write(str(source), tmp_path / "plain", 4)
    report = writer.write(str(source), tmp_path / "calibrated", 4, text=Text(seen, [], 1000))
    assert report["calibrated_matrices"] == report["matrices"]
    exact, plain, calibrated = (
        Runner(tmp_path / one).logits(unseen[:100]) for one in ("source", "plain", "calibrated")
    )
    assert median_error(calibrated, exact) < 0.75 * median_error(plain, exact)


@given(st.integers(256, 5000), st.integers(256, 5000), st.integers(16, 512), st.sampled_from([[], [-1]]))
def test_windows_fit_and_spread_over_the_text(length, max_tokens, longest, start):
    windows = Text(range(length), start, max_tokens).windows(longest)
    used = [token for window in windows for token in window[len(start) :]]
    assert all(window[: len(start)] == start and len(window) <= longest for window in windows)
    assert used == sorted(set(used))
    assert 0.9 * min(length, max_tokens) < sum(map(len, windows)) <= max_tokens
    assert windows[-1][len(start)] >= length * (1 - 1 / len(windows)) - 1


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    texts = st.text(
        st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff") | st.just("\n"), max_size=300
    )
    codecs = st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])

    @given(texts, codecs, st.booleans(), st.sampled_from(["\n", "\r\n", "\r"]))
    def check(text, codec, has_mark, line_end):
        mark = "\ufeff" if has_mark or codec != "utf-8" else ""
        (file := tmp_path / "text").write_bytes((mark + text.replace("\n", line_end)).encode(codec))
        assert read_text(file) == text
        assert text.startswith(read_text(file, max_tokens=1))

    check()


def test_a_long_text_may_be_cut_inside_a_character(tmp_path):
    (file := tmp_path / "text").write_text("\u20ac" * 100, encoding="utf-8")
    assert read_text(file, max_tokens=1) == "\u20ac" * 85


def test_the_command(tmp_path, monkeypatch):
    checkpoints.random_model("llama", **SIZES).save_pretrained(tmp_path / "saved/bare")
    source = letters.with_tokenizer(tmp_path / "saved/bare", tmp_path / "saved/with")
    (text := tmp_path / "text").touch()

    def quantize(content, *options, model=source, status=1):
        text.write_bytes(content)
        return run("quantize", model, tmp_path / "out", "--bits", 4, "--calibration", text, *options, status=status)

    passage = PASSAGE * 3
    assert "Give at least 256" in quantize(b"short")
    assert "Save it as UTF-8" in quantize(f"\xe9 {passage}".encode("latin-1"))
    assert "Save it as UTF-8" in quantize(passage.encode("utf-16-le"))
    assert "tokenizer" in quantize(passage.encode(), model=tmp_path / "saved/bare")
    assert "needs --calibration" in run("quantize", source, tmp_path / "out", "--bits", 4, "--tokens", 300, status=2)
    with monkeypatch.context() as patch:
        patch.setenv("ATOM_QUANTIZE", "int8")
        assert "Unset ATOM_QUANTIZE" in quantize(passage.encode())
    assert {path.name for path in tmp_path.iterdir()} == {"saved", "text"}
    assert "14 of 14 matrices are calibrated, on 300 tokens" in quantize(passage.encode(), "--tokens", 300, status=0)
    assert run("verify", tmp_path / "out", "--json")["matches"]


@pytest.mark.slow
def test_a_real_model_diverges_less_than_in_q4_0(tmp_path, monkeypatch):
    tokens = reference.tokenizer().encode(" ".join(topics["types"].split()))[:512]
    exact = Runner(REAL_MODEL, torch.float32).logits(tokens).log_softmax(-1)

    def divergence(model):
        moved = Runner(model, torch.bfloat16).logits(tokens).float().log_softmax(-1)
        return float((exact.exp() * (exact - moved)).sum(-1).mean())

    def round_to_q4_0(tensors):
        kind = gguf.GGMLQuantizationType.Q4_0
        for weight in (weight for name, weight in tensors.items() if name.endswith("_proj.weight")):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), kind), kind)))

    checkpoints.edit_tensors(twin := checkpoints.copy(locate(REAL_MODEL), tmp_path), round_to_q4_0)
    q4_0 = divergence(twin)
    manual = Path(__file__).parents[2] / "docs/models.md"
    run("quantize", REAL_MODEL, tmp_path / "out", "--bits", 4, "--calibration", manual, "--tokens", 2048)
    calibrated = divergence(tmp_path / "out")
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    monkeypatch.setattr("atom_core.kernels.layout.MemoryLayout.int4_encoding", Encoding.NONLINEAR4)
    on_load = divergence(REAL_MODEL)
    print(f"KL divergence: Q4_0 {q4_0:.4f}, on load {on_load:.4f}, calibrated {calibrated:.4f}")
    assert on_load < 0.75 * q4_0
    assert calibrated < 0.65 * q4_0
