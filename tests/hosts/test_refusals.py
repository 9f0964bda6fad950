"""Errors reach whoever starts an engine, from the front process, before any other starts."""

import re
import time

import psutil
import pytest

from atom_core import CheckpointError, Runner
from atom_core.errors import NoRoomError, UnsupportedError
from atom_core.hosting import releases
from tests.support.hosts import HOST, host, per_host
from tests.support.models import (
    checkpoints,
)
from tests.support.models.checkpoints import prompt
from tests.support.models.faults import FAULTS, bloat_config

pytestmark = pytest.mark.every_version_on("vllm")


def refusal(error, message, model, **options):
    """The text of the error with which the engine does not start."""
    before = set(psutil.Process().children())
    with pytest.raises(error, match=message) as caught, host.engine(model, **options):
        pass
    if HOST == "sglang":  # the driver keeps vLLM's engine in this process
        assert set(psutil.Process().children()) <= before
    return str(caught.value)


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_checkpoint_gets_the_cores_words(tiny, tmp_path, fault):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    FAULTS[fault][0](folder)
    with pytest.raises(CheckpointError) as standalone:
        Runner(folder)
    refusal(CheckpointError, re.escape(str(standalone.value)), folder)


@pytest.mark.every_version
def test_a_huge_config_is_refused_before_the_host_parses_it(tiny, tmp_path):
    refusal(UnsupportedError, "fp8_e5m2", tiny("llama"), kv_cache_dtype="fp8_e5m2")  # pays for the imports
    bloat_config(folder := checkpoints.copy(tiny("llama"), tmp_path))
    started = time.process_time()
    refusal(CheckpointError, r"config\.json has \d+ bytes, and ATOM reads at most", folder)
    assert time.process_time() - started < 2


_SHARED = [
    ({"kv_cache_dtype": "fp8_e5m2"}, "cache dtype fp8_e5m2"),
    ({"quantization": "fp8", "dtype": "auto"}, per_host(vllm="--quantization fp8", sglang="--quantization")),
    ({"model_impl": "transformers", "tp": 2}, "Transformers back end only on one rank"),
    ({"tp": 3}, "2 KV heads do not divide among 3 ranks"),
]
_OF_VLLM = [
    ({"load_format": "tensorizer"}, "--load-format tensorizer"),
    ({"pipeline_parallel_size": 3}, "2 layers do not divide"),
    ({"prefill_context_parallel_size": 2}, "without MLA"),
    ({"speculative_config": {"method": "eagle3", "num_speculative_tokens": 2}}, "needs a model"),
    ({"enable_prompt_embeds": True}, "prompt embeddings"),
    ({"cpu_offload_gb": 1}, "weight offloading"),
    ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, "--lora-target-modules"),
    ({"enable_sleep_mode": True}, "sleep mode"),
    ({"enable_eplb": True}, "expert load balancing"),
    ({"enable_mm_embeds": True}, "image embeddings"),
    ({"enable_return_routed_experts": True}, "routed experts"),
    ({"decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
    ({"kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
    ({"convert": "classify"}, "can only embed"),
]
_OF_SGLANG = [
    ({"load_format": "gguf"}, "--load-format gguf"),
    ({"speculative_algorithm": "DFLASH"}, "speculative decoding with DFLASH"),
    ({"pp_size": 2}, "--pp-size 2"),
    ({"dp_size": 2}, "--dp-size"),
    ({"tp_size": 4}, "6 attention heads do not divide among 4 ranks"),
    ({"enable_lora_overlap_loading": True}, "--enable-lora-overlap-loading"),
    ({"attention_backend": "triton"}, "--attention-backend triton"),
    ({"moe_runner_backend": "triton"}, "--moe-runner-backend"),
    ({"dllm_algorithm": "LowConfidence"}, r"\(--dllm-algorithm\)\. Leave it out"),
    ({"mamba_ssm_dtype": "bfloat16"}, "--mamba-ssm-dtype bfloat16. Leave it out, or give float32"),
]
_OWN = [({HOST: options}, message) for options, message in per_host(vllm=_OF_VLLM, sglang=_OF_SGLANG)]


@pytest.mark.every_version
@pytest.mark.parametrize("release", ["installed", "newer"])
@pytest.mark.parametrize(
    ("options", "message"), _SHARED + _OWN, ids=lambda value: value if isinstance(value, str) else ""
)
def test_unsupported_feature_is_named(tiny, monkeypatch, options, message, release):
    if release == "newer":
        monkeypatch.setattr(releases, "version", lambda _: "9.0.0")
    assert "ATOM" in refusal(UnsupportedError, message, tiny("llama"), **options)


@pytest.mark.every_version
def test_a_cache_too_small_is_found_before_loading_and_the_advice_works(tiny):
    small = {"vllm": {"kv_cache_memory_bytes": 90_000}, "sglang": {"max_total_tokens": 100}}
    advice = refusal(NoRoomError, "one request of 256 tokens", tiny("llama"), **small)
    flag = per_host(vllm="--max-model-len", sglang="--context-length")
    length = int(re.search(rf"{flag} (\d+)", advice)[1])
    num_new = length - per_host(vllm=20, sglang=22)  # SGLang stops short of the last position
    with host.engine(tiny("llama"), context_length=length, **small) as llm:
        (output,) = llm.generate([prompt(20)], num_new)
    assert len(output.tokens) == num_new
