"""Tiny MiniMax-H3, Cosmos3 and HunyuanImage-3 generate, and the same however they are loaded or divided."""

import contextlib
import json

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.omni import holders, hunyuan
from tests.support.omni.pipelines import PROMPT, byte_tokenizer, levels_apart

pytestmark = pytest.mark.slow


def generate(folder, sampling, **options):
    from vllm_omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    with contextlib.closing(Omni(model=str(folder), **options)) as omni:
        (output,) = omni.generate(PROMPT, OmniDiffusionSamplingParams(seed=5, num_inference_steps=3, **sampling))
        return np.asarray(output.images[0])


def test_cosmos3_makes_the_same_video_through_direct_mmap(tmp_path):
    torch.manual_seed(0)
    transformer = diffusers.Cosmos3OmniTransformer(
        **holders.COSMOS | {"vocab_size": 300, "latent_channel": 16, "patch_latent_dim": 64}
    )
    transformer.bfloat16().save_pretrained(tmp_path / "transformer")
    diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1).save_pretrained(tmp_path / "vae")
    diffusers.UniPCMultistepScheduler().save_pretrained(tmp_path / "scheduler")
    words = byte_tokenizer()
    words.add_tokens(["<|vision_start|>"], special_tokens=True)
    words.save_pretrained(tmp_path / "text_tokenizer")
    index = {"_class_name": "Cosmos3OmniDiffusersPipeline", "_diffusers_version": diffusers.__version__}
    (tmp_path / "model_index.json").write_text(json.dumps(index))

    clip = {"height": 32, "width": 48, "num_frames": 5}
    # The guardrails are further models, which omni would download.
    options = {"model_config": {"guardrails": False}}
    with holders.direct_mmaps() as plans:
        copied = generate(tmp_path, clip, **options)
        assert not plans()
        mapped = generate(tmp_path, clip, **options | holders.MAPPED)
        assert plans()
    assert copied.squeeze().shape == (5, 32, 48, 3)
    assert np.array_equal(mapped, copied)
    assert not np.array_equal(generate(tmp_path, clip | {"guidance_scale": 1.0}, **options), copied)


def test_minimax_h3_denoises_the_same_through_direct_mmap(tmp_path):
    """Up to the latents. Its VAEs are code that comes only with the released checkpoint."""
    from vllm_omni.diffusion.models.minimax_h3.pipeline_minimax_h3 import MiniMaxH3Pipeline

    torch.manual_seed(0)
    holders.save(tmp_path, holders.H3Holder, holders.H3)
    text = torch.randn(7, holders.H3["text_dim"]).bfloat16()
    sizes = {"latent_t": 2, "latent_h": 4, "latent_w": 6, "audio_t": 3, "num_frames": 5, "num_steps": 4}
    absent = ("base_schedule", "visual_condition", "visual_condition_shape", "audio_condition", "ref_audio_t")
    settings = {"task": "t2va", "seed": 5, "video_shift": 12.0, "audio_shift": 3.0} | sizes | dict.fromkeys(absent)

    def denoise(text, **options):
        with (
            holders.direct_mmaps() as plans,
            holders.start(tmp_path, holders.H3Holder, holders.H3, **options) as started,
            torch.no_grad(),
        ):
            assert bool(plans()) == bool(options)
            pipeline = MiniMaxH3Pipeline.__new__(MiniMaxH3Pipeline)
            torch.nn.Module.__init__(pipeline)
            pipeline.transformer = started.model_runner.pipeline.transformer
            pipeline.device = torch.device("cpu")
            return pipeline.diffuse(text_embeddings=text, text_tags=torch.ones(len(text), dtype=torch.long), **settings)

    copied = denoise(text)
    assert all(latents.isfinite().all() for latents in copied)
    assert not torch.equal(denoise(-text)[0], copied[0])
    torch.testing.assert_close(denoise(text, **holders.MAPPED), copied, atol=0, rtol=0)


def test_hunyuan_image3_makes_the_same_image_under_expert_parallelism(tmp_path):
    folder = tmp_path / "model"
    tensors = hunyuan.save(folder)

    def draw(ranks):
        parallel = {"cfg_parallel_size": ranks, "enable_expert_parallel": ranks > 1}
        stage = {"stage_id": 0, "devices": ",".join(map(str, range(ranks))), "parallel_config": parallel}
        deploy = tmp_path / "deploy.yaml"
        deploy.write_text(json.dumps({"pipeline": "hunyuan_image3_dit", "async_chunk": False, "stages": [stage]}))
        size = {"height": hunyuan.SIDE, "width": hunyuan.SIDE}
        return generate(folder, size, deploy_config=str(deploy), trust_remote_code=True, dtype="float32")

    whole = draw(1)
    assert whole.shape == (hunyuan.SIDE, hunyuan.SIDE, 3)
    divided = draw(2)
    # What the first rank would compute without the second's experts.
    lost = {name: 0 * tensor for name, tensor in tensors.items() if ".experts.2." in name or ".experts.3." in name}
    save_file(tensors | lost, folder / "model.safetensors")
    assert levels_apart(divided, whole) <= 2 < levels_apart(draw(1), whole)
