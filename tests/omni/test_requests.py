"""What a client sees of defaults, refusals, progress and cancellation."""

import asyncio
import re
import threading
from unittest import mock

import pytest
import torch

from tests.support.omni.pipelines import PROMPT


@pytest.mark.parametrize(
    ("name", "denoiser"), [("klein", "Flux2Transformer2DModel"), ("sd1.5", "UNet2DConditionModel")]
)
def test_an_engine_refuses_cancels_and_goes_on(pipeline, name, denoiser):
    from vllm_omni import AsyncOmni
    from vllm_omni.errors import OmniClientError
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    from atom_omni.log import logger
    from atom_omni.serving import signals

    passes = []
    in_third_pass = threading.Event()
    resume = threading.Event()

    def hold_third_pass(module, inputs, output):
        if type(module).__name__.endswith(denoiser):
            passes.append(module)
            if len(passes) == 3:
                in_third_pass.set()
                resume.wait()

    async def draw(omni, prompt=PROMPT, **settings):
        params = OmniDiffusionSamplingParams(**{"height": 64, "width": 64} | settings)
        return [one async for one in omni.generate(prompt=prompt, request_id="job", sampling_params_list=[params])]

    async def main():
        omni = AsyncOmni(model=str(pipeline(name)), dtype="float32")
        try:
            with pytest.raises(OmniClientError, match=r"width of 70\. Give a positive multiple of (16, such as 64|8,)"):
                await draw(omni, width=70)
            if name == "klein":
                with pytest.raises(OmniClientError, match="`prompt` cannot be empty"):
                    await draw(omni, "")
            assert not passes

            abandoned = asyncio.create_task(draw(omni))
            assert await asyncio.to_thread(in_third_pass.wait, 300)
            assert signals.progress("job") == (4 if name == "klein" else 3)  # PNDM has 51 timesteps
            abandoned.cancel()
            await asyncio.wait([abandoned])
            resume.set()
            *_, last = await draw(omni, num_inference_steps=1)
            assert last.images[0].size == (64, 64)
            assert len(passes) == 3 + 1
        finally:
            resume.set()
            omni.shutdown()

    hook = torch.nn.modules.module.register_module_forward_hook(hold_third_pass)
    with hook, mock.patch.object(logger, "info") as info:
        asyncio.run(main())
    log = "\n".join(call.args[0] % call.args[1:] for call in info.call_args_list)
    assert "takes the defaults num_inference_steps=50, guidance_scale=" in log
    assert re.search(r"first of its 5[01] steps\. The others will take about \d+:\d\d:\d\d", log)
