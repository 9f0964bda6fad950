"""What ATOM puts in place of the layers of omni, diffusers and transformers."""

import collections
import contextlib
import copy
import math
import random
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from torch import nn

from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.reference.dequantize import dequantize
from tests.support.omni.pipelines import PROMPT, levels_apart


@contextlib.contextmanager
def native_calls():
    """The arguments of each of the CPU kernels that runs inside, by its name. They are there after it."""
    calls = collections.defaultdict(list)
    with mock.patch.object(CpuKernels, "_run", autospec=True, side_effect=CpuKernels._run) as run:
        yield calls
    for call in run.call_args_list:
        calls[call.args[1]].append(call.args[2:])


def accelerate(pipeline, dtype):
    from atom_omni import acceleration
    from atom_omni.components import Components

    acceleration.accelerate(Components.of(pipeline), dtype)
    return pipeline


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("klein", {"rms_norm", "rope", "gated_activation", "layer_norm"}),
        ("sd1.5", {"custom_convolve", "custom_group_norm", "gelu"}),
    ],
)
def test_quantized_pipelines_take_the_integer_products(pipeline, monkeypatch, name, fused):
    from vllm_omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    from atom_omni import row_scales

    settings = {"height": 64, "width": 64, "num_inference_steps": 2, "guidance_scale": 1.0}
    monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    with contextlib.closing(Omni(model=str(pipeline(name)))) as omni, native_calls() as calls:
        image = omni.generate(PROMPT, OmniDiffusionSamplingParams(seed=5, **settings), use_tqdm=False)[0].images[0]
    assert fused <= calls.keys()
    assert {rounds for *_, rounds in calls["full_attention"]} == {True}
    wide = [filters for _, x, filters, *_ in calls["custom_convolve"] if len(filters.weight) > 32 <= x.shape[-1]]
    matrices = [matrices[0] for _, _, matrices, _ in calls["linear"]] + wide
    assert np.mean([matrix.packed is not None or row_scales.made(matrix) for matrix in matrices]) > 0.9
    assert any(map(row_scales.made, matrices))

    reference = diffusers.DiffusionPipeline.from_pretrained(pipeline(name), dtype=torch.bfloat16)
    same, other = (
        levels_apart(image, reference(prompt=PROMPT, **settings, generator=torch.manual_seed(seed)).images[0])
        for seed in (5, 6)
    )
    assert same < other / 4


def test_a_matrix_has_one_scale_a_row_only_where_the_error_allows():
    from atom_omni import row_scales

    weight = torch.randn(100, 256, generator=torch.manual_seed(0)).bfloat16()
    weight[3] = 0
    errors = (dequantize(row_scales.quantize(weight)) - weight).norm(dim=1)
    assert (errors <= row_scales.MAX_ERROR * weight.float().norm(dim=1)).all()
    for outlier in (100, torch.inf, torch.nan):
        weight[70, 5] = outlier
        assert row_scales.quantize(weight) is None


@pytest.mark.parametrize("num_keys", [0, 3])
def test_a_prompt_without_tokens_is_attended_to_as_torch_does(num_keys):
    from atom_omni.attention import attend

    query = torch.randn(2, 5, 2, 8)
    key = torch.randn(2, num_keys, 2, 8)
    mask = torch.tensor([[True], [False]]).expand(2, num_keys)
    heads_first = (one.transpose(1, 2) for one in (query, key, key))
    expected = nn.functional.scaled_dot_product_attention(*heads_first, mask[:, None, None]).transpose(1, 2)
    torch.testing.assert_close(attend(query, key, key, mask, None), expected)


def test_an_activations_memory_is_used_again_only_after_its_last_view():
    from atom_omni import activations

    chance = random.Random(0)
    alive = {}
    for value in range(100):
        alive[value] = activations.new_empty(torch.empty(0), (chance.randrange(1 << 16, 1 << 20),)).fill_(value)[5:]
        if len(alive) > 4:
            del alive[chance.choice(list(alive))]
        activations.offer_unused()
        assert all((view == own).all() for own, view in alive.items())
    alive.clear()
    assert len({activations.new_empty(torch.empty(0), (1 << 20,)).data_ptr() for _ in range(3)}) == 1


@torch.inference_mode()
def test_a_text_encoder_runs_as_deep_as_is_read_and_once_for_a_prompt(pipeline):
    reference, ours = (diffusers.DiffusionPipeline.from_pretrained(pipeline("klein")) for _ in range(2))
    ours.text_encoder_out_layers = (9, 18, 27)  # as omni's own pipeline has it
    accelerate(ours, torch.float32)
    for prompt, num_layers in [("a fox", 27), ("a fox", 0), ("a hen", 27), ("a fox", 0)]:
        with native_calls() as calls:
            embeddings, _ = ours.encode_prompt(prompt, max_sequence_length=16)
        assert len(calls["linear"]) == 7 * num_layers
        torch.testing.assert_close(embeddings, reference.encode_prompt(prompt, max_sequence_length=16)[0])


@torch.inference_mode()
def test_only_a_large_image_is_decoded_in_tiles(pipeline, monkeypatch):
    from atom_omni.layers import vae

    monkeypatch.setattr(vae, "MAX_WHOLE_PIXELS", 64 * 64)
    reference, ours = (diffusers.DiffusionPipeline.from_pretrained(pipeline("sd1.5")) for _ in range(2))
    accelerate(ours, torch.float32)
    for side, is_tiled in [(9, True), (8, False)]:
        latents = torch.randn(2, 4, side, side, generator=torch.manual_seed(0))
        reference.vae.use_tiling = is_tiled
        torch.testing.assert_close(ours.vae.decode(latents)[0], reference.vae.decode(latents)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d])
@torch.inference_mode()
def test_other_convolutions_are_widened_where_the_cpu_lacks_their_dtype(monkeypatch, kind):
    from atom_omni.layers import functions

    monkeypatch.setattr(functions, "is_slow_in", lambda dtype: dtype == torch.bfloat16)
    layer = kind(4, 4, 3, dtype=torch.bfloat16)
    x = torch.randn(1, 4, *[5] * len(layer.kernel_size)).bfloat16()
    expected = copy.deepcopy(layer).float()(x.float()).bfloat16()
    functions.adopt(layer)
    with mock.patch.object(functions, "_widened", side_effect=functions._widened) as widen:
        assert torch.equal(layer(x), expected)
    assert widen.called


@pytest.mark.slow
def test_a_real_unet_gives_diffusers_pictures(monkeypatch):
    """Omni serves no pipeline that takes no prompt, so this one runs on ATOM's layers without it."""

    def pictures(dtype, on_atom):
        ddpm = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32", dtype=dtype)
        if on_atom:
            accelerate(ddpm, dtype)
        ddpm.scheduler.set_timesteps(30)
        x = torch.randn(3, 3, 32, 32, generator=torch.manual_seed(1))
        with torch.inference_mode():
            for time in ddpm.scheduler.timesteps:
                x = ddpm.scheduler.step(ddpm.unet(x.to(dtype), time).sample.float(), time, x).prev_sample
        return (x.clamp(-1, 1) + 1) * 127.5

    expected = pictures(torch.float32, on_atom=False)
    assert (pictures(torch.float32, on_atom=True) - expected).abs().max() < 1
    monkeypatch.setenv("ATOM_QUANTIZE", "int8")
    errors = (pictures(torch.bfloat16, on_atom=True) - expected).square().mean((1, 2, 3))
    assert 10 * math.log10(255**2 / errors.max()) >= 30
