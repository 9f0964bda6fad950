"""Models that vLLM schedules in a way of its own."""

import pytest

from tests.support.models import images, reference
from tests.support.models.checkpoints import prompt
from tests.support.vllm.engines import PROMPTS, engine, generate, tokens_of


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


@pytest.mark.slow
def test_an_image_whose_tokens_see_one_another_is_never_cut(tiny, tmp_path):
    from vllm import SamplingParams

    model = tiny("gemma3-with-vision")
    choices = [images.PICTURES[:1], images.PICTURES, images.PICTURES[::-1], images.PICTURES[:1] * 3]
    conversations = [images.messages(map(images.url, pictures)) for pictures in choices]
    with engine(images.save(model, tmp_path), block_size=16, max_num_batched_tokens=30, max_num_seqs=8) as llm:
        for _ in range(2):
            outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
            assert tokens_of(outputs) == [images.greedy(model, pictures, 8)[1] for pictures in choices]


def test_a_text_only_run_has_no_vision_encoder(tiny, tmp_path):
    with engine(images.save(tiny("qwen3.5"), tmp_path), language_model_only=True) as llm:
        assert llm.apply_model(lambda model: model.core.vision_encoder) == [None]
        for prompts in (PROMPTS, PROMPTS[:1], PROMPTS[2:3]):
            outputs = generate(llm, prompts, temperature=0, max_tokens=16)
            assert tokens_of(outputs) == reference.greedy(tiny("qwen3.5"), prompts, 16)
