"""Each kind of cache and weight, in float32, in chunks, cold and after a prefix hit."""

import json
import math

import pytest
import torch

from atom_core.errors import UnsupportedError
from tests.support.hosts import host, per_host
from tests.support.hosts.answers import (
    CHUNKED,
    PROMPTS,
    assert_chat,
    assert_like_transformers,
    assert_tokens,
)
from tests.support.hosts.interface import tokens_of
from tests.support.models import (
    checkpoints,
    fp8_cache,
    gguf_files,
    outside,
    quantization,
    reference,
)
from tests.support.models.checkpoints import prompt

pytestmark = pytest.mark.every_version_on("vllm")


@pytest.mark.parametrize("name", ["mistral", "gpt-oss", "deepseek-v3", *checkpoints.SLOW_IN_HOSTS])
def test_greedy_tokens_and_logprobs(tiny, name):
    with host.engine(tiny(name), **CHUNKED) as llm:
        assert_like_transformers(llm, tiny(name), PROMPTS, 30)


@pytest.mark.parametrize(
    ("name", "page_size"),
    [
        pytest.param("gpt-oss", 16, marks=pytest.mark.only_on("sglang")),  # vLLM has this size above
        pytest.param("deepseek-v3", 64, marks=pytest.mark.slow_on("vllm")),
    ],
)
def test_larger_pages(tiny, name, page_size):
    with host.engine(tiny(name), page_size=page_size, step_tokens=64) as llm:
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
    with host.engine(folder, step_tokens=CHUNKED["step_tokens"], **options) as llm:
        assert llm.on_transformers
        assert_like_transformers(llm, folder, PROMPTS, 20)


@pytest.mark.parametrize(("name", "weight_format"), [("deepseek-v3", "fp8 blocks"), ("gpt-oss", "mxfp4")])
def test_quantized_weights_load_with_no_switch(tmp_path, name, weight_format):
    quantized, dequantized = quantization.save_pair(name, weight_format, tmp_path)
    with host.engine(quantized) as llm:
        assert_tokens(llm, dequantized, PROMPTS, 10)


@pytest.mark.every_version
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def test_an_8_bit_cache(tmp_path, name):
    folder = fp8_cache.save_with_scales(name, tmp_path)
    fp8 = per_host(vllm="fp8", sglang="fp8_e4m3")
    with host.engine(folder, kv_cache_dtype=fp8, step_tokens=CHUNKED["step_tokens"]) as llm:
        (output,) = llm.generate(PROMPTS[2:3], 1, prompt_logprobs=0)
    fp8_cache.assert_prompt_logprobs(torch.tensor(output.prompt_logprobs), folder, PROMPTS[2])


def test_an_architecture_from_another_package(tiny, tmp_path):
    with host.engine(outside.save(tiny("llama"), tmp_path)) as llm:
        assert tokens_of(llm.generate(PROMPTS, 10)) == outside.greedy(tiny("llama"), tmp_path, PROMPTS, 10)


@pytest.mark.slow_on("sglang")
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
    with host.engine(folder, trust_remote_code=True, overrides={"rope_parameters": yarn}) as llm:
        assert_tokens(llm, tiny("rope-yarn"), PROMPTS, 10)


@pytest.mark.every_version
@pytest.mark.slow_on("vllm")
def test_an_override_is_applied_where_it_belongs_or_refused(tiny, tmp_path):
    refused = pytest.raises(UnsupportedError, match="ATOM refuses the override of rope_thetta")
    with refused, host.engine(tiny("llama"), overrides={"rope_thetta": 90.0}):
        pass
    edited = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_config(edited, rope_parameters={"rope_type": "default", "rope_theta": 90.0})
    with host.engine(tiny("llama"), overrides={"rope_theta": 90.0}) as llm:
        outputs = assert_tokens(llm, edited, PROMPTS, 10)
    assert tokens_of(outputs) != reference.greedy(tiny("llama"), PROMPTS, 10)


def test_dummy_weights(tiny, tmp_path):
    """vLLM runs up to the last position. SGLang stops short of that."""
    folder = checkpoints.copy(tiny("deepseek-v2-lite"), tmp_path)
    (folder / "model.safetensors").unlink()
    with host.engine(folder, load_format="dummy", dtype="float16", vllm={"max_model_len": 64}) as llm:
        (output,) = llm.generate([prompt(60)], per_host(vllm=None, sglang=4), logprobs=0, prompt_logprobs=0)
    assert len(output.tokens) == len(output.logprobs) == 4
    assert all(map(math.isfinite, output.prompt_logprobs + output.logprobs))


class TestDistribution:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(tiny):
        with host.engine(tiny("llama")) as llm:
            yield llm

    @pytest.mark.parametrize("sampling", reference.SAMPLINGS, ids=str)
    def test_samples_follow_transformers_probabilities(self, tiny, llm, sampling):
        num_draws = per_host(vllm=3000, sglang=1500)
        outputs = llm.generate(PROMPTS[1:2], 1, n=num_draws, seed=0, **{"temperature": 1} | sampling)
        reference.assert_distribution(tiny("llama"), PROMPTS[1], sampling, [output.tokens[0] for output in outputs])


@pytest.mark.every_version
@pytest.mark.usefixtures("own_cache")
def test_a_gguf_file_chats_alone(tmp_path):
    file, dequantized = gguf_files.save_pair("granite-moe", gguf_files.TYPES[:-1], tmp_path)
    ids = gguf_files.tokenizer().encode("<|im_start|>the lighthouse 12<|im_end|><|im_start|>").ids
    with host.engine(file, tokenizer=True) as llm:
        output = llm.chat([{"role": "user", "content": "the lighthouse 12"}], 10, ignore_eos=True)
        assert llm.served_name == str(file)
    assert_chat(output, ids, *reference.greedy(dequantized, [ids], 10))
