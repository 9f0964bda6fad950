"""Sparse attention, compressed caches, recurrent state and images."""

import pytest

from tests.support.marks import slow_except
from tests.support.models import checkpoints, images, reference
from tests.support.models.checkpoints import prompt
from tests.support.vllm.engines import PROMPTS, engine, generate, metric, tokens_of

_SMALL_STEPS = {"block_size": 16, "max_num_batched_tokens": 48, "max_num_seqs": 8}


def assert_text_like_transformers(llm, model):
    expected = reference.greedy(model, PROMPTS, 16)
    assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=16)) == expected
    assert tokens_of(generate(llm, PROMPTS[:1], temperature=0, max_tokens=16)) == expected[:1]
    (again,) = generate(llm, PROMPTS[2:3], temperature=0, max_tokens=16)
    assert tokens_of([again]) == expected[2:3]
    return again.num_cached_tokens


@pytest.mark.parametrize("name", ["deepseek-v32", "glm-dsa"])
def test_sparse_attention(tiny, name):
    with engine(tiny(name), skip_tokenizer_init=True, **_SMALL_STEPS) as llm:
        assert assert_text_like_transformers(llm, tiny(name)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kimi-linear", "kimi-k3"])
def test_state_beside_latents(tiny, name):
    """vLLM gives such a model blocks of 128 tokens."""
    prompts = [prompt(150), *PROMPTS]
    with engine(tiny(name), skip_tokenizer_init=True, max_num_batched_tokens=136, max_num_seqs=8) as llm:
        for _ in range(2):
            outputs = generate(llm, prompts, temperature=0, max_tokens=8)
            assert tokens_of(outputs) == reference.greedy(tiny(name), prompts, 8)
        assert outputs[0].num_cached_tokens > 0


@pytest.mark.parametrize(("name", "pages"), [("qwen3-next", 20), ("deepseek-v4", 64)])
def test_state_across_prefix_hits_and_preemption(tiny, tmp_path, name, pages):
    options = {"num_gpu_blocks_override": pages, "disable_log_stats": False, "max_model_len": 128, **_SMALL_STEPS}
    folder = checkpoints.count_hash_layers(checkpoints.copy(tiny(name), tmp_path))
    with engine(folder, skip_tokenizer_init=True, **options) as llm:
        assert_text_like_transformers(llm, tiny(name))
        prompts = [prompt(70 if seed == 0 else 9, seed) for seed in range(8)]
        generate(llm, prompts[:1], max_tokens=1)
        outputs = generate(llm, prompts, temperature=0, max_tokens=50)
        assert tokens_of(outputs) == reference.greedy(tiny(name), prompts, 50)
        assert outputs[0].num_cached_tokens > 0
        assert metric(llm, "vllm:num_preemptions") > 0


def assert_an_image_harms_no_other_request(llm, model):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=8)
    with pytest.raises(Exception, match="ATOM got an image whose patches do not fit"):
        llm.chat(images.messages([images.url(images.PICTURES[0])]), greedy, mm_processor_kwargs={"patch_size": 2})
    for picture in (images.PICTURES[0], images.PICTURES[0].rotate(180), images.PICTURES[1]):
        messages = images.messages([images.url(picture)])
        messages[0]["content"][1]["uuid"] = "the same for all"
        assert tokens_of(llm.chat(messages, greedy, use_tqdm=False)) == [images.greedy(model, [picture], 8)[1]]


@pytest.mark.parametrize("name", slow_except(["qwen3.5"], checkpoints.SEEING))
def test_images(tiny, tmp_path, name):
    from vllm import SamplingParams

    def chat(*urls):
        (output,) = llm.chat(images.messages(urls), SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
        return output.prompt_token_ids, list(output.outputs[0].token_ids)

    with engine(
        images.save(tiny(name), tmp_path), trust_remote_code=True, **_SMALL_STEPS | {"max_num_batched_tokens": 256}
    ) as llm:
        assert_text_like_transformers(llm, tiny(name))
        with pytest.raises(Exception, match="image"):
            chat(images.CORRUPT)
        # vLLM 0.30 trips over Kimi's video processor before it asks ATOM.
        with pytest.raises(Exception, match=r"video|unhashable"):
            llm.chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": images.VIDEO}}]}])
        for pictures in (images.PICTURES[1:], images.PICTURES):
            assert chat(*map(images.url, pictures)) == images.greedy(tiny(name), pictures, 8)
        if name == "qwen3.5":
            assert_an_image_harms_no_other_request(llm, tiny(name))


@pytest.mark.slow
def test_an_image_whose_tokens_see_one_another_is_never_cut(tiny, tmp_path):
    from vllm import SamplingParams

    model = tiny("gemma3-with-vision")
    choices = [images.PICTURES[:1], images.PICTURES, images.PICTURES[::-1], images.PICTURES[:1] * 3]
    conversations = [images.messages(map(images.url, pictures)) for pictures in choices]
    with engine(images.save(model, tmp_path), **_SMALL_STEPS | {"max_num_batched_tokens": 30}) as llm:
        for _ in range(2):
            outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
            assert tokens_of(outputs) == [images.greedy(model, pictures, 8)[1] for pictures in choices]


def test_a_text_only_run_has_no_vision_encoder(tiny, tmp_path):
    with engine(images.save(tiny("qwen3.5"), tmp_path), language_model_only=True) as llm:
        assert llm.apply_model(lambda model: model.core.vision_encoder) == [None]
        assert_text_like_transformers(llm, tiny("qwen3.5"))
