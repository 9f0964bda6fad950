"""Sparse attention, recurrent state and images."""

import pytest

from atom_core.errors import UnsupportedError
from tests.support.marks import slow_except
from tests.support.models import checkpoints, images, reference
from tests.support.sglang.engines import PROMPTS, assert_like_transformers, engine, generate, tokens_of


@pytest.mark.parametrize("name", ["deepseek-v32", "glm-dsa"])
def test_sparse_attention(tiny, name):
    with engine(tiny(name), chunked_prefill_size=64) as llm:
        assert_like_transformers(llm, tiny(name), PROMPTS, 16)
        assert tokens_of(generate(llm, PROMPTS[:1], 16)) == reference.greedy(tiny(name), PROMPTS[:1], 16)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3-next", 1),
        ("qwen3-next", 2),
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in ("kimi-linear", "kimi-k3")),
    ],
)
def test_state_across_radix_hits_and_retraction(tiny, name, ranks):
    model = tiny(name)
    options = {"max_total_tokens": 300, "schedule_conservativeness": 0.05, "tp_size": ranks}
    with engine(model, chunked_prefill_size=64, **options) as llm:
        for prompts in (PROMPTS, PROMPTS[:1], PROMPTS[2:3]):
            outputs = generate(llm, prompts, 16)
            assert tokens_of(outputs) == reference.greedy(model, prompts, 16)
        conversation = [PROMPTS[2] + outputs[0]["output_ids"] + [3, 4]]
        (continued,) = generate(llm, conversation, 8)
        assert tokens_of([continued]) == reference.greedy(model, conversation, 8)
        assert continued["meta_info"]["cached_tokens"] > 150

        prompts = [checkpoints.prompt(30, seed) for seed in range(6)]
        outputs = generate(llm, prompts, 50)
        assert tokens_of(outputs) == reference.greedy(model, prompts, 50)
        assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0


@pytest.mark.parametrize("name", slow_except(["qwen3.5"], checkpoints.SEEING))
def test_images(tiny, tmp_path, name):
    def chat(*urls):
        text = llm.tokenizer_manager.tokenizer.apply_chat_template(images.messages(urls), tokenize=False)
        output = llm.generate(text, {"temperature": 0, "max_new_tokens": 8}, image_data=list(urls))
        return output["meta_info"]["prompt_tokens"], output["output_ids"]

    with engine(
        images.save(tiny(name), tmp_path),
        skip_tokenizer_init=False,
        trust_remote_code=True,
        chunked_prefill_size=16,
        enable_multimodal=True,
    ) as llm:
        for prompts in (PROMPTS, PROMPTS[:1]):
            assert tokens_of(generate(llm, prompts, 8)) == reference.greedy(tiny(name), prompts, 8)
        with pytest.raises(Exception, match=r"(?i)image"):
            chat(images.CORRUPT)
        for pictures in (images.PICTURES[1:], images.PICTURES):
            ids, expected = images.greedy(tiny(name), pictures, 8)
            assert chat(*map(images.url, pictures)) == (len(ids), expected)


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("kimi-k2.5", marks=pytest.mark.slow)])
def test_a_malformed_request_with_images_fails_alone(tiny, tmp_path, name):
    from sglang.srt.managers.io_struct import GenerateReqInput

    url = images.url(images.PICTURES[0])
    mark = [checkpoints.IMAGE_START, checkpoints.IMAGE, checkpoints.IMAGE_END]
    folder = images.save(tiny(name), tmp_path)
    with engine(folder, skip_tokenizer_init=False, trust_remote_code=True, chunked_prefill_size=16) as llm:
        marked = llm.tokenizer_manager.tokenizer.decode([3, *mark, 4])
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
            return llm.loop.run_until_complete(anext(llm.tokenizer_manager.generate_request(request)))

        for values in refused:
            with pytest.raises(ValueError, match=r"(?i)ATOM|image|aspect ratio"):
                ask(values)
        for values in answered:
            assert len(ask(values)["output_ids"]) == 2
        assert tokens_of(generate(llm, PROMPTS[1:2], 4)) == reference.greedy(tiny(name), PROMPTS[1:2], 4)


@pytest.mark.every_version
def test_compressed_caches(tiny):
    with engine(tiny("deepseek-v4"), chunked_prefill_size=64) as llm:
        assert_like_transformers(llm, tiny("deepseek-v4"), PROMPTS, 20)


def test_a_page_that_would_cut_a_compressed_row_is_refused(tiny):
    with pytest.raises(UnsupportedError, match="a multiple of 8"), engine(tiny("deepseek-v4"), page_size=4):
        pass
