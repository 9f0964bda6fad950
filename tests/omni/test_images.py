import base64
import collections
import contextlib
import io
import math
import os
import shutil
from unittest import mock

import openai
import pytest
from PIL import Image
from transformers import AutoTokenizer

from atom_core import backbone
from atom_core.kernels.cpu.backend import CpuKernels
from tests.support import servers
from tests.support.models import checkpoints
from tests.support.omni.pipelines import PROMPT, levels_apart, reference_image


def draw(folder, sampling, **options):
    """An image from `Omni(...)`, and how often this process ran each of ATOM's CPU kernels."""
    from vllm_omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    params = OmniDiffusionSamplingParams(**{"height": 64, "width": 64, "num_inference_steps": 3, "seed": 5} | sampling)
    with contextlib.closing(Omni(model=str(folder), dtype="float32", **options)) as omni:
        with mock.patch.object(CpuKernels, "_run", autospec=True, side_effect=CpuKernels._run) as run:
            (output,) = omni.generate(PROMPT, params)
        return output.images[0], collections.Counter(call.args[1] for call in run.call_args_list)


@pytest.mark.parametrize(
    ("name", "sampling", "vae_attentions"),
    [("flux", {"guidance_scale": 3.5}, 0), ("qwen-image", {"true_cfg_scale": 1.0}, 1)],
)
def test_images_are_diffusers(pipeline, name, sampling, vae_attentions):
    image, ops = draw(pipeline(name), sampling)
    assert levels_apart(image, reference_image(pipeline(name), 5, **sampling)) <= 2
    assert levels_apart(image, reference_image(pipeline(name), 6, **sampling)) > 10
    assert ops["full_attention"] == 2 * 3 + vae_attentions
    assert ops["linear"] > 20 * 3
    assert backbone.current().host == "omni"


def test_nothing_is_drawn_before_the_first_request(pipeline):
    from vllm_omni import Omni

    with mock.patch.object(CpuKernels, "_run", autospec=True, side_effect=CpuKernels._run) as run:
        Omni(model=str(pipeline("flux")), dtype="float32").close()
    assert "full_attention" not in {call.args[1] for call in run.call_args_list}


def test_hidream_gives_the_image_of_omnis_own_moe(pipeline):
    from atom_omni import hidream

    def image(**patches):
        with mock.patch.multiple(hidream, **{"adopt": hidream.adopt} | patches):
            return draw(pipeline("hidream"), {}, auxiliary_text_encoder=str(pipeline("hidream") / "llama"))

    def silence_experts(pipeline):
        for name, weight in pipeline.named_parameters():
            if ".experts." in name:
                weight.data.zero_()

    ours, our_ops = image()
    omnis, omnis_ops = image(adopt=lambda pipeline: None)
    assert our_ops["moe"] > omnis_ops["moe"] == 0
    assert levels_apart(ours, omnis) <= 2 < levels_apart(ours, image(adopt=silence_experts)[0])


def test_quantizing_on_load(pipeline, monkeypatch):
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    image, _ = draw(pipeline("flux"), {"guidance_scale": 3.5})
    same, other = (levels_apart(image, reference_image(pipeline("flux"), seed, guidance_scale=3.5)) for seed in (5, 6))
    assert 2 < same < other / 2


@pytest.mark.slow
def test_a_server_of_two_ranks_on_loopback(pipeline, tmp_path):
    folder = shutil.copytree(pipeline("flux"), tmp_path / "flux")
    letter = AutoTokenizer.from_pretrained(folder / "tokenizer_2").convert_tokens_to_ids("z")
    checkpoints.edit_tensors(
        folder / "text_encoder_2", lambda tensors: tensors["shared.weight"][letter].fill_(math.nan)
    )
    log = tmp_path / "log"
    flags = ("--omni", "--dtype", "float32", "--tensor-parallel-size", 2)
    with servers.server("vllm", folder, *flags, log=log, ready="Application startup complete") as client:

        def generate(size, prompt=PROMPT):
            options = {"seed": 5, "num_inference_steps": 3, "guidance_scale": 3.5}
            response = client.images.generate(prompt=prompt, size=size, extra_body=options)
            return Image.open(io.BytesIO(base64.b64decode(response.data[0].b64_json)))

        with pytest.raises(openai.BadRequestError, match="size"):
            generate("large")
        with pytest.raises(openai.InternalServerError, match="ATOM computed a result that is not finite"):
            generate("64x64", "z")
        assert levels_apart(generate("64x64"), reference_image(pipeline("flux"), 5, guidance_scale=3.5)) <= 2
        sockets = [one for member in servers.members(client.process) for one in member.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}

        # transformers leaves a text encoder mapped, whatever omni does with the transformer.
        with (folder / "text_encoder" / "model.safetensors").open("r+b") as file:
            file.seek(-1000, os.SEEK_END)
            file.write(bytes(1000))
        with pytest.raises(openai.InternalServerError, match=r"text_encoder/model\.safetensors was overwritten"):
            generate("64x64")
    assert "ATOM kernels: cpu (" in log.read_text()


def test_disabled_plugin_offers_nothing(monkeypatch):
    from atom_omni import patches, plugin

    assert plugin.platform() == plugin.PLATFORM
    monkeypatch.setenv("ATOM_DISABLE_OMNI_PLUGIN", "1")
    with mock.patch.object(patches, "apply") as apply:
        plugin.register()
    assert plugin.platform() is None
    assert not apply.called
