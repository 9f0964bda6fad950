"""What needs a model of its own: kinds of cache, overrides, dummy weights, and many samples."""

import json
import math

import pytest
import torch

from tests.support.models import checkpoints, fp8_cache, gguf_files, outside, quantization, reference
from tests.support.models.checkpoints import prompt
from tests.support.vllm.engines import PROMPTS, engine, generate, tokens_of

pytestmark = pytest.mark.every_version


@pytest.mark.parametrize("name", ["mistral", "gpt-oss", "deepseek-v3", *checkpoints.SLOW_IN_HOSTS])
def test_greedy_tokens(tiny, name):
    expected = reference.greedy(tiny(name), PROMPTS, 30)
    with engine(tiny(name), skip_tokenizer_init=True, block_size=16, max_num_batched_tokens=32, max_num_seqs=8) as llm:
        for _ in range(2):
            outputs = generate(llm, PROMPTS, temperature=0, max_tokens=30)
            assert tokens_of(outputs) == expected
        assert outputs[2].num_cached_tokens > 0


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("cohere2", {}),
        pytest.param("olmoe", {}, marks=pytest.mark.slow),
        pytest.param("llama", {"model_impl": "transformers"}, marks=pytest.mark.slow),
        pytest.param(reference.REAL_WITHOUT_ROW, {}, marks=pytest.mark.slow),
    ],
)
def test_the_transformers_backend(tiny, model, options):
    folder = model if "/" in model else tiny(model)
    with engine(folder, skip_tokenizer_init=True, max_num_batched_tokens=32, max_num_seqs=8, **options) as llm:
        assert llm.apply_model(lambda loaded: loaded.core.on_transformers) == [True]
        for _ in range(2):
            assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=20)) == reference.greedy(
                folder, PROMPTS, 20
            )


@pytest.mark.parametrize(("name", "weight_format"), [("deepseek-v3", "fp8 blocks"), ("gpt-oss", "mxfp4")])
def test_quantized_weights_load_with_no_switch(tmp_path, name, weight_format):
    quantized, dequantized = quantization.save_pair(name, weight_format, tmp_path)
    with engine(quantized, skip_tokenizer_init=True) as llm:
        assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=10)) == reference.greedy(
            dequantized, PROMPTS, 10
        )


@pytest.mark.usefixtures("own_cache")
def test_a_gguf_file_chats_alone(tmp_path):
    from vllm import SamplingParams

    file, dequantized = gguf_files.save_pair("granite-moe", gguf_files.TYPES[:-1], tmp_path)
    words = gguf_files.tokenizer()
    ids = words.encode("<|im_start|>the lighthouse 12<|im_end|><|im_start|>").ids
    (expected,) = reference.greedy(dequantized, [ids], 10)
    with engine(file) as llm:
        sampling = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
        (output,) = llm.chat([{"role": "user", "content": "the lighthouse 12"}], sampling)
        assert llm.llm_engine.model_config.served_model_name == str(file)
    assert output.prompt_token_ids == ids
    assert tokens_of([output]) == [expected]


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def test_an_8_bit_cache(tmp_path, name):
    folder = fp8_cache.save_with_scales(name, tmp_path)
    ids = PROMPTS[2]
    with engine(
        folder, skip_tokenizer_init=True, kv_cache_dtype="fp8", max_num_batched_tokens=32, max_num_seqs=8
    ) as llm:
        (output,) = generate(llm, [ids], max_tokens=1, prompt_logprobs=0)
    actual = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    fp8_cache.assert_prompt_logprobs(torch.tensor(actual), folder, ids)


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "served"), [(None, 256), (400, 400)])
def test_longrope_keeps_to_its_original_context_unless_asked(tiny, asked, served):
    ids = prompt(served - 20)
    with engine(tiny("phi3-longrope"), skip_tokenizer_init=True, max_model_len=asked) as llm:
        assert llm.llm_engine.model_config.max_model_len == served
        outputs = generate(llm, [ids], temperature=0, max_tokens=10)
    assert tokens_of(outputs) == reference.greedy(tiny("phi3-longrope"), [ids], 10)


def test_an_architecture_from_another_package(tiny, tmp_path):
    with engine(outside.save(tiny("llama"), tmp_path), skip_tokenizer_init=True) as llm:
        tokens = tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=10))
    assert tokens == outside.greedy(tiny("llama"), tmp_path, PROMPTS, 10)


def test_overrides_and_remote_code(tiny, tmp_path):
    folder = checkpoints.copy(tiny("rope-yarn"), tmp_path)
    yarn = json.loads((folder / "config.json").read_text())["rope_parameters"]
    (folder / "custom.py").write_text(
        "from transformers import Qwen3Config\nclass Custom(Qwen3Config):\n  model_type = 'custom'\n"
    )
    plain = {"rope_type": "default", "rope_theta": yarn.pop("rope_theta")}
    checkpoints.edit_config(
        folder, rope_parameters=plain, model_type="custom", auto_map={"AutoConfig": "custom.Custom"}
    )
    with engine(
        folder, skip_tokenizer_init=True, trust_remote_code=True, hf_overrides={"rope_parameters": yarn}
    ) as llm:
        assert tokens_of(generate(llm, PROMPTS, temperature=0, max_tokens=10)) == reference.greedy(
            tiny("rope-yarn"), PROMPTS, 10
        )


def test_dummy_weights_up_to_the_last_position(tiny, tmp_path):
    folder = checkpoints.copy(tiny("deepseek-v2-lite"), tmp_path)
    (folder / "model.safetensors").unlink()
    with engine(folder, skip_tokenizer_init=True, load_format="dummy", dtype="float16", max_model_len=64) as llm:
        (output,) = generate(llm, [prompt(60)], max_tokens=None, logprobs=0, prompt_logprobs=0)
    assert len(output.outputs[0].token_ids) == 4
    assert math.isfinite(output.outputs[0].cumulative_logprob)


class TestDistribution:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(tiny):
        with engine(tiny("llama"), skip_tokenizer_init=True) as llm:
            yield llm

    @pytest.mark.parametrize("sampling", reference.SAMPLINGS, ids=str)
    def test_samples_follow_transformers_probabilities(self, tiny, llm, sampling):
        outputs = generate(llm, PROMPTS[1:2], n=3000, seed=0, max_tokens=1, **sampling)
        reference.assert_distribution(tiny("llama"), PROMPTS[1], sampling, [tokens[0] for tokens in tokens_of(outputs)])
