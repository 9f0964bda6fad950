"""Whole tiny pipelines in float32, against diffusers, with default settings and with given ones."""

import contextlib

import diffusers
import numpy as np
import pytest
import torch

from tests.support.omni.pipelines import PROMPT

# Where the default is 1024 x 1024, or 81 frames of 832 x 480, it is left out to save time.
SMALL = {"height": 48, "width": 64}
CLIP = SMALL | {"num_frames": 5}
GIVEN = {"num_inference_steps": 3, "guidance_scale": 2.5}
NEGATIVE = {"negative_prompt": "a blue hen"}
CASES = {
    "sd1.5": [{}, SMALL | GIVEN | NEGATIVE, {"prompt": "", "num_inference_steps": 3}],
    "klein": [SMALL, SMALL | GIVEN],
    "klein-base": [SMALL, SMALL | GIVEN],
    "sd3.5": [{}, SMALL | GIVEN | NEGATIVE],
    "z-image": [SMALL, SMALL | GIVEN | NEGATIVE, SMALL | GIVEN | {"guidance_scale": 0.0}],
    "wan": [CLIP, CLIP | GIVEN | NEGATIVE | {"guidance_scale_2": 4.0}],
    "stable-audio": [{}, GIVEN | NEGATIVE],
    "flux": [SMALL],
    "qwen-image": [SMALL],
    "sdxl": [{}, SMALL | GIVEN | NEGATIVE],
}
QUICK = ("sd1.5", "wan")


def start(folder, **options):
    from vllm_omni import Omni

    return contextlib.closing(Omni(model=str(folder), dtype="float32", **options))


def in_levels(result):
    """Pixels, or samples and frames on the same scale."""
    values = np.asarray(result).squeeze()
    return values.astype(float) * (1 if values.dtype == np.uint8 else 255)


def ours(omni, settings):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    settings = {"prompt": PROMPT} | settings
    prompt = {name: settings.pop(name) for name in ("prompt", "negative_prompt") if name in settings}
    (output,) = omni.generate(prompt, OmniDiffusionSamplingParams(seed=5, **settings), use_tqdm=False)
    return in_levels(output.images[0] if output.images else output.multimodal_output["audio"])


def theirs(reference, settings, seed=5):
    return in_levels(reference(**{"prompt": PROMPT} | settings, generator=torch.Generator().manual_seed(seed))[0][0])


def assert_close(result, expected):
    assert result.shape == expected.shape
    assert np.abs(result - expected).max() <= 2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_results_are_diffusers(pipeline, name):
    reference = diffusers.DiffusionPipeline.from_pretrained(pipeline(name))
    with start(pipeline(name)) as omni:
        for settings in CASES[name]:
            result = ours(omni, settings)
            assert_close(result, theirs(reference, settings))
    assert np.abs(result - theirs(reference, settings, seed=6)).max() > 10


@pytest.mark.slow
def test_wan_takes_a_requests_shift_and_solver_for_that_request_alone(pipeline):
    settings = CLIP | GIVEN
    reference = diffusers.DiffusionPipeline.from_pretrained(pipeline("wan"))
    with start(pipeline("wan")) as omni:
        shifted = ours(omni, settings | {"extra_args": {"flow_shift": 9.0}})
        euler = ours(omni, settings | {"extra_args": {"sample_solver": "euler"}})
        plain = ours(omni, settings)
    assert_close(plain, theirs(reference, settings))
    assert min(np.abs(plain - other).max() for other in (shifted, euler)) > 2
    reference.scheduler = type(reference.scheduler).from_config(reference.scheduler.config, flow_shift=9.0)
    assert_close(shifted, theirs(reference, settings))
