"""`atom inspect` on pipelines that diffusers has written."""

import shutil

import diffusers
import pytest
import torch

from tests.support.cli import run


def test_the_parts_are_those_that_diffusers_loads(pipeline, monkeypatch):
    loaded = diffusers.DiffusionPipeline.from_pretrained(pipeline("sd1.5"))
    models = {name: part for name, part in loaded.components.items() if isinstance(part, torch.nn.Module)}
    counts = {name: model.num_parameters() for name, model in models.items()}
    report = run("inspect", pipeline("sd1.5"), "--json")
    assert {part["name"]: part["parameters"] for part in report["parts"]} == counts
    assert report["weight_bytes"] == 2 * sum(counts.values())
    assert "PNDMScheduler" in run("inspect", pipeline("sd1.5"))
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    assert run("inspect", pipeline("sd1.5"), "--json")["weight_bytes"] < report["weight_bytes"]


def test_damage_is_named(pipeline, tmp_path):
    folder = shutil.copytree(pipeline("sd1.5"), tmp_path / "copy")
    weights = folder / "unet/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"{weights} is truncated" in run("inspect", folder, status=1)
    shutil.rmtree(folder / "unet")
    assert "lacks the folder unet" in run("inspect", folder, status=1)


@pytest.mark.slow
def test_a_hub_name():
    (unet,) = run("inspect", "google/ddpm-cifar10-32", "--json")["parts"]
    assert (unet["name"], unet["parameters"]) == ("unet", 35_746_307)
