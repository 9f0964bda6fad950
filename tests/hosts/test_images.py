"""Models that see, on one engine each."""

import pytest
import torch
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from benchmarks import images as smolvlm
from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import (
    PROMPTS,
    assert_chat,
    assert_tokens,
)
from tests.support.marks import slow_except
from tests.support.models import (
    checkpoints,
    images,
)


def serving(*names):
    """Each list begins alike, since pytest groups the tests of one engine by their place in it."""
    return pytest.mark.parametrize("name", slow_except(["qwen3.5"], names), scope="class")


_FIRST = ["qwen3.5", "kimi-k2.5"]


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(tiny, tmp_path_factory, name):
        folder = images.save(tiny(name), tmp_path_factory.mktemp("images"))
        steps = per_host(vllm={"step_tokens": 256, "page_size": 16}, sglang={"step_tokens": 16})
        switch = {"enable_multimodal": True} if name in ("gemma3-with-vision", "gemma4-moe-with-vision") else {}
        with host.engine(folder, tokenizer=True, trust_remote_code=True, **steps, sglang=switch) as llm:
            yield llm

    @serving(*_FIRST, *(name for name in checkpoints.SEEING if name not in _FIRST))
    def test_text_and_images(self, tiny, name, llm):
        for prompts in (PROMPTS, PROMPTS[:1], PROMPTS[2:3]):
            assert_tokens(llm, tiny(name), prompts, 16)
        with pytest.raises(Exception, match=per_host(vllm="image", sglang="(?i)image")):
            llm.chat(images.messages([images.CORRUPT]), 8)
        if HOST == "vllm":
            # vLLM 0.30 trips over Kimi's video processor before it asks ATOM.
            with pytest.raises(Exception, match=r"video|unhashable"):
                llm.chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": images.VIDEO}}]}], 8)
        for pictures in (images.PICTURES[1:], images.PICTURES):
            output = llm.chat(images.messages(map(images.url, pictures)), 8)
            assert_chat(output, *images.greedy(tiny(name), pictures, 8))
        if HOST == "sglang" and name in checkpoints.WITH_PROCESSOR:
            one_place = llm.native.tokenizer_manager.tokenizer.apply_chat_template(
                images.messages([""]), tokenize=False
            )
            with pytest.raises(ValueError, match="2 images for 1 places"):
                llm.native.generate(one_place, {"max_new_tokens": 1}, image_data=list(map(images.url, images.PICTURES)))

    @pytest.mark.only_on("vllm")
    @serving("qwen3.5")
    def test_an_image_harms_no_other_request(self, tiny, name, llm):
        messages = images.messages([images.url(images.PICTURES[0])])
        with pytest.raises(Exception, match="ATOM got an image whose patches do not fit"):
            llm.native.chat(messages, mm_processor_kwargs={"patch_size": 2})
        for picture in (images.PICTURES[0], images.PICTURES[0].rotate(180), images.PICTURES[1]):
            messages = images.messages([images.url(picture)])
            messages[0]["content"][1]["uuid"] = "the same for all"
            assert llm.chat(messages, 8).tokens == images.greedy(tiny(name), [picture], 8)[1]

    @pytest.mark.only_on("sglang")
    @serving(*_FIRST)
    def test_a_malformed_request_with_images_fails_alone(self, tiny, name, llm):
        from sglang.srt.managers.io_struct import GenerateReqInput

        manager = llm.native.tokenizer_manager
        url = images.url(images.PICTURES[0])
        mark = [checkpoints.IMAGE_START, checkpoints.IMAGE, checkpoints.IMAGE_END]
        marked = manager.tokenizer.decode([3, *mark, 4])
        refused = [
            {"text": marked * 2, "image_data": [url]},
            {"text": marked, "image_data": [url, url]},
            {"text": "[3]", "image_data": [url]},
            {"text": "", "image_data": [url]},
            {"input_ids": mark * 2, "image_data": [url]},
            {"input_ids": [3, 4], "image_data": [url]},
            {"text": marked, "image_data": [images.url(images.picture(1, 900))]},
            {"text": marked, "image_data": [images.CORRUPT]},
            {"text": marked, "image_data": [{}]},
            {"text": marked, "image_data": [{"format": "precomputed_embedding", "feature": [1.0]}]},
        ]
        answered = [
            {"text": marked},
            {"text": marked, "image_data": [url], "return_logprob": True, "logprob_start_len": 0},
            {"text": marked, "image_data": [url], "mm_processor_kwargs": {"patch_size": 2}},
            {"text": marked, "image_data": [url], "modalities": ["video"]},
        ]

        def ask(values):
            request = GenerateReqInput(**values, sampling_params={"max_new_tokens": 2})
            return llm.native.loop.run_until_complete(anext(manager.generate_request(request)))

        for values in refused:
            with pytest.raises(ValueError, match=r"(?i)ATOM|image|aspect ratio"):
                ask(values)
        for values in answered:
            assert len(ask(values)["output_ids"]) == 2
        assert_tokens(llm, tiny(name), PROMPTS[1:2], 4)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_real_smolvlm_describes_a_drawing_as_transformers_does(tmp_path):
    url = smolvlm.drawing()
    processor = AutoProcessor.from_pretrained(smolvlm.MODEL)
    inputs = smolvlm.inputs_about(processor, url)
    model = Idefics3ForConditionalGeneration.from_pretrained(smolvlm.MODEL, dtype=torch.float32)
    output = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    expected = processor.decode(output[0, inputs.input_ids.numel() :], skip_special_tokens=True)
    assert "blue" in expected.lower()

    cache = per_host(vllm=("--kv-cache-memory-bytes", 512 << 20), sglang=("--max-total-tokens", 8192))
    with host.server(smolvlm.MODEL, "--dtype", "float32", *cache, log=tmp_path / "log") as client:
        for _ in range(2):  # the second time from the prefix cache
            answer = client.chat.completions.create(
                model=smolvlm.MODEL, messages=smolvlm.chat_about(url), max_tokens=24, temperature=0
            )
            assert answer.choices[0].message.content.strip() == expected.strip()
            assert answer.usage.prompt_tokens == inputs.input_ids.numel()
