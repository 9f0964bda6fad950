"""What a client sees of defaults, refusals, progress and cancellation."""

import asyncio
import io
import re
import threading
from unittest import mock

import httpx
import pytest
import torch

from tests.support import servers
from tests.support.omni.pipelines import PROMPT

STOPPED = "Stopped cancelled diffusion request"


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


@pytest.mark.slow
def test_video_jobs_on_two_ranks(pipeline, tmp_path):
    import av

    log = tmp_path / "log"
    flags = ("--omni", "--dtype", "float32", "--cfg-parallel-size", 2)
    storage = {"VLLM_OMNI_SERVER_STORAGE__PATH": str(tmp_path / "videos")}
    small = {"prompt": PROMPT, "width": 16, "height": 16, "num_inference_steps": 2}
    long = small | {"width": 256, "height": 256, "num_inference_steps": 200}

    def count_frames(**settings):
        video = http.post("videos/sync", data=small | settings).raise_for_status()
        with av.open(io.BytesIO(video.content)) as container:
            return len(list(container.decode(video=0)))

    with (
        servers.server("vllm", pipeline("wan"), *flags, log=log, ready="startup complete", **storage) as client,
        httpx.Client(base_url=str(client.base_url), trust_env=False, timeout=300) as http,
    ):
        assert (count_frames(), count_frames(num_frames=1)) == (81, 1)
        assert "takes the defaults num_frames=81, guidance_scale=5.0." in log.read_text()
        for mistake, message in (
            ({"width": 70}, "multiple of 16"),
            ({"extra_params": '{"sample_solver": "x"}'}, "sample_solver"),
        ):
            refusal = http.post("videos/sync", data=small | mistake)
            assert refusal.status_code == 400
            assert message in refusal.text

        job = f"videos/{http.post('videos', data=long).json()['id']}"
        servers.wait_until(lambda: 0 < http.get(job).json()["progress"] < 100, 300)
        http.delete(job).raise_for_status()
        servers.wait_until(lambda: STOPPED in log.read_text(), 60)
        assert count_frames(num_frames=5) == 5

        stopped = log.read_text().count(STOPPED)
        with pytest.raises(httpx.ReadTimeout):
            http.post("videos/sync", data=long, timeout=2)
        servers.wait_until(lambda: log.read_text().count(STOPPED) > stopped, 60)
        assert count_frames(num_frames=5) == 5
