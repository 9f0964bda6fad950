"""`make gpu-report`. Without a GPU only ATOM's engine can run, on the CPU, so this sees the report survive the rest."""

import asyncio
import re

import pytest
import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from benchmarks import gpu_report, random_weights
from tests.support.gpu.race import Race

_NARROW = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "vocab_size": 256}
_NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}


@pytest.mark.parametrize("name", gpu_report.MODELS)
def test_its_checkpoints_load(tmp_path, name):
    random_weights.save(gpu_report.MODELS[name].config | _NARROW, tmp_path)
    assert not plan_load(Backbone().build(Config.read(tmp_path), torch.bfloat16), tmp_path).needs


@pytest.mark.parametrize(
    ("module", "with_atom"), [("vllm.model_executor.models.llama", True), ("atom_vllm.translation.model", False)]
)
def test_it_never_compares_a_model_with_itself(module, with_atom):
    with pytest.raises(gpu_report.Failure, match="WRONG MODEL"):
        gpu_report.check_identity(module, with_atom)
    gpu_report.check_identity(module, not with_atom)


def test_a_rejected_kernel_is_a_failure(tmp_path, device, caplog):
    race = Race(device)
    race.winners(race.kernels(race.entrant("library", 1, 1, factor=2), race.entrant("triton", 2, 2)))
    (tmp_path / "engine.log").write_text(caplog.text)
    report = gpu_report.Report(tmp_path, tmp_path)
    report.note_rejections("engine")
    (failure,) = report.failures
    assert failure.startswith("engine: ATOM is not using library's linear, which differs")


@pytest.mark.parametrize(
    ("logprobs", "failures"), [([-9.02, -8.0, -7.1], 0), ([-8.0, -9.0, -7.0], 1), ([-9.0, -8.0, torch.nan], 1)]
)
def test_other_answers_are_a_failure(tmp_path, logprobs, failures):
    report = gpu_report.Report(tmp_path, tmp_path)
    seconds = {job: {"gpu": 1, "wall": 1} for job in gpu_report.JOBS}
    atom = gpu_report.Engine(report, "dense", True, results={"seconds": seconds, "logprobs": logprobs})
    stock = gpu_report.Engine(report, "dense", False, results={"seconds": seconds, "logprobs": [-9, -8, -7]})
    gpu_report._model_table(atom, stock)
    assert len(report.failures) == failures


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the report itself")
def test_it_survives_what_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "_TESTS", [("test_encodings.py", "table"), ("absent.py", "")])
    monkeypatch.setattr(gpu_report, "_COMPILERS", 1)
    name, dense = next(iter(gpu_report.MODELS.items()))
    path = tmp_path / "report.md"
    models = {name: gpu_report.Model(dense.config | _NARROW, 0.25)}
    failures = asyncio.run(gpu_report.write(path, models, gpu_report.Limits(kernels=0.1)))
    failed = {failure.rpartition(": ")[0] for failure in failures}
    assert failed == {"absent.py", "compiling 0", "kernels", f"{name} without ATOM"}
    text = path.read_text()
    assert "kernels: not done after" in text
    assert re.search(r"test_encodings.py table \| \d+ passed", text)
    assert re.search(r"Prefill of 4,096 \| nan / failed \| \d+\.\d / failed", text)
