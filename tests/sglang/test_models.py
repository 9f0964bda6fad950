"""Each kind of cache and weight, in float32, in chunks, cold and after a radix hit."""

import math

import pytest
import torch

from atom_core.errors import UnsupportedError
from tests.support.models import checkpoints, fp8_cache, gguf_files, outside, quantization, reference
from tests.support.models.checkpoints import prompt
from tests.support.models.reference import REAL_MOE
from tests.support.sglang.engines import PROMPTS, assert_like_transformers, engine, generate, tokens_of


@pytest.mark.parametrize(
    ("name", "page_size"), [("mistral", 1), ("gpt-oss", 1), ("gpt-oss", 16), ("deepseek-v3", 1), ("deepseek-v3", 64)]
)
def test_tiny(tiny, name, page_size):
    with engine(tiny(name), page_size=page_size, chunked_prefill_size=64) as llm:
        assert_like_transformers(llm, tiny(name), PROMPTS, 30)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("cohere2", {}, marks=pytest.mark.every_version),
        pytest.param("olmoe", {}, marks=pytest.mark.slow),
        pytest.param("llama", {"model_impl": "transformers"}, marks=pytest.mark.slow),
        pytest.param(reference.REAL_WITHOUT_ROW, {}, marks=pytest.mark.slow),
    ],
)
def test_the_transformers_backend(tiny, model, options):
    folder = model if "/" in model else tiny(model)
    with engine(folder, chunked_prefill_size=64, **options) as llm:
        assert llm.tokenizer_manager.model_config.atom_on_transformers
        assert_like_transformers(llm, folder, PROMPTS, 20)


@pytest.mark.parametrize("name", checkpoints.SLOW_IN_HOSTS)
def test_more_families(tiny, name):
    with engine(tiny(name), chunked_prefill_size=64) as llm:
        assert_like_transformers(llm, tiny(name), PROMPTS, 30)


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "served"), [(None, 256), (400, 400)])
def test_longrope_keeps_to_its_original_context_unless_asked(tiny, asked, served):
    ids = prompt(served - 20)
    with engine(tiny("phi3-longrope"), context_length=asked) as llm:
        assert llm.tokenizer_manager.model_config.context_len == served
        outputs = generate(llm, [ids], 10)
    assert tokens_of(outputs) == reference.greedy(tiny("phi3-longrope"), [ids], 10)


@pytest.mark.slow
@pytest.mark.heavy
def test_real_moe():
    with engine(REAL_MOE, chunked_prefill_size=96, page_size=16) as llm:
        assert_like_transformers(llm, REAL_MOE, reference.mixed_prompts(REAL_MOE)[-2:], 8)
    reference.load.cache_clear()


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("model", reference.REAL_LARGER)
def test_larger_models(model):
    prompts = reference.mixed_prompts(model)[1:4:2]
    with engine(model, context_length=512) as llm:
        outputs = generate(llm, prompts, 6)
    assert tokens_of(outputs) == reference.greedy(model, prompts, 6)
    reference.load.cache_clear()


@pytest.mark.parametrize(("name", "weight_format"), [("deepseek-v3", "fp8 blocks"), ("gpt-oss", "mxfp4")])
def test_quantized_weights_load_with_no_switch(tmp_path, name, weight_format):
    quantized, dequantized = quantization.save_pair(name, weight_format, tmp_path)
    with engine(quantized) as llm:
        assert tokens_of(generate(llm, PROMPTS, 10)) == reference.greedy(dequantized, PROMPTS, 10)


@pytest.mark.every_version
@pytest.mark.usefixtures("own_cache")
def test_a_gguf_file_serves_text_alone(tmp_path):
    file, dequantized = gguf_files.save_pair("granite-moe", gguf_files.TYPES[:-1], tmp_path)
    text = "<|im_start|>the lighthouse 12<|im_end|><|im_start|>"
    (expected,) = reference.greedy(dequantized, [gguf_files.tokenizer().encode(text).ids], 10)
    with engine(file, skip_tokenizer_init=False) as llm:
        output = llm.generate(text, {"temperature": 0, "max_new_tokens": 10, "ignore_eos": True})
        assert llm.tokenizer_manager.served_model_name == str(file)
    assert output["output_ids"] == expected


@pytest.mark.every_version
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def test_an_8_bit_cache(tmp_path, name):
    folder = fp8_cache.save_with_scales(name, tmp_path)
    with engine(folder, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=64) as llm:
        (output,) = generate(llm, [PROMPTS[2]], 1, {"return_logprob": True, "logprob_start_len": 0})
    actual = [entry[0] for entry in output["meta_info"]["input_token_logprobs"][1:]]
    fp8_cache.assert_prompt_logprobs(torch.tensor(actual), folder, PROMPTS[2])


def test_an_architecture_from_another_package(tiny, tmp_path):
    with engine(outside.save(tiny("llama"), tmp_path)) as llm:
        assert tokens_of(generate(llm, PROMPTS, 10)) == outside.greedy(tiny("llama"), tmp_path, PROMPTS, 10)


def test_dummy_weights(tiny, tmp_path):
    folder = checkpoints.copy(tiny("deepseek-v2-lite"), tmp_path)
    (folder / "model.safetensors").unlink()
    with engine(folder, load_format="dummy", dtype="float16") as llm:
        (output,) = generate(llm, [prompt(60)], 4, {"return_logprob": True})
    assert all(math.isfinite(entry[0]) for entry in output["meta_info"]["output_token_logprobs"])
    assert len(output["output_ids"]) == 4


def test_samples_follow_transformers_probabilities(tiny):
    with engine(tiny("llama")) as llm:
        for sampling in reference.SAMPLINGS:
            outputs = generate(llm, PROMPTS[1:2], 1, **{"temperature": 1, "n": 1500, "sampling_seed": 0} | sampling)
            reference.assert_distribution(tiny("llama"), PROMPTS[1], sampling, [t[0] for t in tokens_of(outputs)])


@pytest.mark.every_version
def test_an_override_is_applied_where_it_belongs_or_refused(tiny, tmp_path):
    with (
        pytest.raises(UnsupportedError, match=r"ATOM refuses the override of rope_thetta"),
        engine(tiny("llama"), json_model_override_args='{"rope_thetta": 90.0}'),
    ):
        pass
    edited = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_config(edited, rope_parameters={"rope_type": "default", "rope_theta": 90.0})
    expected = reference.greedy(edited, PROMPTS, 10)
    assert expected != reference.greedy(tiny("llama"), PROMPTS, 10)
    with engine(tiny("llama"), json_model_override_args='{"rope_theta": 90.0}') as llm:
        assert tokens_of(generate(llm, PROMPTS, 10)) == expected


@pytest.mark.slow
def test_text_alone_is_allowed_under_the_name_that_sglang_is_told(tiny):
    with engine(tiny("deepseek-v4"), language_model_only=True) as llm:
        assert tokens_of(generate(llm, PROMPTS[:2], 4)) == reference.greedy(tiny("deepseek-v4"), PROMPTS[:2], 4)
