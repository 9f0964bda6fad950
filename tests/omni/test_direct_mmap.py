"""Omni's real transformers in a real worker. The pipelines around them are the least that holds one."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from atom_omni.direct_mmap import Adapter, Policy, adapters
from tests.support.omni.holders import (
    COSMOS,
    FILE,
    H3,
    MAPPED,
    CosmosHolder,
    H3Holder,
    build_h3,
    direct_mmaps,
    save,
    start,
)


def tensors_in_use(pipeline):
    """Each as a forward pass sees it. Offloading stages a block's only while the block runs."""
    seen = {}

    def look(path, block, *args, **kwargs):
        seen.update({name: tensor.clone() for name, tensor in block.state_dict(prefix=f"{path}.").items()})

    for path, block in pipeline.named_modules():
        if hasattr(block, "_omni_original_forward"):
            block._omni_original_forward = functools.partial(look, path, block)
            block()
    return {name: tensor.clone() for name, tensor in pipeline.state_dict().items()} | seen


@pytest.mark.parametrize(("holder", "config"), [(H3Holder, H3), (CosmosHolder, COSMOS)])
def test_mapped_tensors_are_those_of_the_ordinary_loader(tmp_path, holder, config):
    save(tmp_path, holder, config)
    with direct_mmaps() as plans:
        with start(tmp_path, holder, config) as started:
            expected = tensors_in_use(started.model_runner.pipeline)
        assert not plans()
        with start(tmp_path, holder, config, **MAPPED) as started:
            assert str(tmp_path / FILE) in Path("/proc/self/maps").read_text()
            torch.testing.assert_close(tensors_in_use(started.model_runner.pipeline), expected, atol=0, rtol=0)
    assert plans() == [len(expected)]


def test_a_mapped_file_that_is_cut_stops_the_results_and_not_the_process(tmp_path):
    from vllm_omni.diffusion.data import DiffusionOutput

    save(tmp_path, H3Holder, H3)
    with start(tmp_path, H3Holder, H3, **MAPPED) as started:
        runner = started.model_runner
        result = DiffusionOutput(torch.ones(3))
        assert runner._prepare_output_for_transport(result, None) is result
        (tmp_path / FILE).write_bytes(b"")
        assert not tensors_in_use(runner.pipeline)[f"transformer.{QKV}"].any()
        assert f"{FILE} was overwritten" in runner._prepare_output_for_transport(result, None).error


def test_nan_is_caught_where_a_pipeline_returns_pixels():
    from atom_core.checkpoint.watch import FileWatch
    from atom_omni.results import Inspector

    pipeline = nn.ModuleDict({"transformer": nn.Linear(2, 2)})
    inspector = Inspector(pipeline, FileWatch([]), torch.float16)
    for value, sound in ((torch.inf, False), (1.0, True)):
        inspector.begin()
        pixels = pipeline.transformer(torch.full((2,), value)).byte()
        assert inspector.fault(pixels) is None if sound else "overflowed float16" in inspector.fault(pixels)


QKV = "blocks.0.attn.qkv_proj.weight"


@pytest.fixture
def h3(tmp_path):
    """A pipeline, and its preflight."""
    from atom_omni.direct_mmap import preflight

    save(tmp_path, H3Holder, H3)
    with start(tmp_path, H3Holder, H3, load=False) as started:
        pipeline = build_h3(started)
        options = {
            "dit_modules": [("transformer", pipeline.transformer)],
            "sources": pipeline.weights_sources,
            "tensor_parallel_size": 1,
            **dict.fromkeys(("use_hsdp", "online_quantization", "has_distilled_lora"), False),
        }
        yield pipeline, lambda **changes: preflight.plan(lambda *_, **__: "omni's own", pipeline, **options | changes)


def test_each_reason_to_fall_back(h3, tmp_path, monkeypatch):
    _, plan = h3
    assert plan().plan
    for change, reason in [
        ({"tensor_parallel_size": 2}, "TP 2"),
        ({"use_hsdp": True}, "HSDP"),
        ({"online_quantization": True}, "online quantization"),
        ({"has_distilled_lora": True}, "LoRA"),
        ({"sources": []}, "No folder holds only the weights of transformer"),
    ]:
        assert reason in plan(**change).fallback_reason

    with monkeypatch.context() as patch:
        patch.setattr(H3Holder, "_remap_ckpt_key", staticmethod(lambda name: "one"), raising=False)
        assert "stored twice" in plan().fallback_reason

    with monkeypatch.context() as patch:
        patch.setattr(H3Holder, "_offload_plan", None)
        assert "would not transform" in plan().fallback_reason

    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / FILE).items()}
    for tensor, reason in [
        (None, f"Missing tensors: transformer.{QKV}"),
        (stored[QKV].float(), "torch.float32, expected bfloat16"),
        (stored[QKV][:, 1:].contiguous(), "Misshapen"),
        (stored[QKV][1:], "fails on its header"),
    ]:
        save_file({name: one for name, one in (stored | {QKV: tensor}).items() if one is not None}, tmp_path / FILE)
        assert reason in plan().fallback_reason
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes()[:-1])
    assert "truncated" in plan().fallback_reason


def test_a_module_that_is_not_h3s_attention_is_an_error(h3):
    pipeline, plan = h3
    impostor = nn.Module()
    impostor.qkv_proj = pipeline.transformer.blocks[0].attn.qkv_proj
    pipeline.transformer.blocks[0].attn = impostor
    with pytest.raises(TypeError, match=r"transformer\.blocks\.0\.attn is a Module, not MiniMax-H3's attention"):
        plan()


ADAPTER = Adapter(
    f"{H3Holder.__module__}:H3Holder", lambda pipeline, name, tensor: None if "qkv" in name else Policy(True)
)


def test_adapters_of_other_packages_and_pipelines_with_none(h3, tmp_path, monkeypatch):
    _, plan = h3
    monkeypatch.setattr(adapters, "_BUILT_IN", ())
    assert plan() == "omni's own"
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[atom.direct_mmap]\nother = {__name__}:ADAPTER\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Tensors that need their own loader" in plan().fallback_reason


@pytest.mark.slow
def test_the_adapters_are_offered_on_a_gpu_too():
    script = """
from vllm_omni.diffusion.model_loader import diffusers_loader
from vllm_omni.platforms.interface import OmniPlatform
from atom_omni import patches

assert not hasattr(diffusers_loader.build_checkpoint_mmap_plan, "atom_wrappers")
patches.apply_on_gpu(OmniPlatform)
assert hasattr(diffusers_loader.build_checkpoint_mmap_plan, "atom_wrappers")
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"ATOM_DISABLE_OMNI_PLUGIN": "1"})
