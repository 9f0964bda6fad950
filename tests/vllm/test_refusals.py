"""Errors reach the caller of LLM(...), from the front process, before any engine starts."""

import dataclasses
import re
import time

import pytest

from atom_core import CheckpointError, Runner
from atom_core.errors import NoRoomError, UnsupportedError
from atom_core.hosting import releases
from tests.support.models import checkpoints
from tests.support.models.faults import FAULTS, bloat_config

pytestmark = pytest.mark.every_version


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_checkpoint_gets_the_cores_words(tiny, tmp_path, fault):
    from vllm import LLM

    folder = checkpoints.copy(tiny("llama"), tmp_path)
    FAULTS[fault][0](folder)
    with pytest.raises(CheckpointError) as standalone:
        Runner(folder)
    with pytest.raises(CheckpointError, match=re.escape(str(standalone.value))):
        LLM(str(folder), skip_tokenizer_init=True)


@pytest.mark.parametrize("release", ["installed", "newer"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "cache dtype fp8_e5m2"),
        ({"quantization": "fp8"}, "--quantization fp8"),
        ({"load_format": "tensorizer"}, "--load-format tensorizer"),
        ({"tensor_parallel_size": 3}, "2 KV heads do not divide among 3 ranks"),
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
        ({"model_impl": "transformers", "tensor_parallel_size": 2}, "Transformers back end only on one rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_feature_is_named(tiny, monkeypatch, options, message, release):
    from vllm import LLM

    if release == "newer":
        monkeypatch.setattr(releases, "version", lambda _: "9.0.0")
    with pytest.raises(UnsupportedError, match=message):
        LLM(str(tiny("llama")), skip_tokenizer_init=True, **options)


def test_a_huge_config_is_refused_before_vllm_parses_it(tiny, tmp_path):
    from vllm import LLM, EngineArgs

    EngineArgs(str(tiny("llama")), skip_tokenizer_init=True).create_engine_config()  # pays for the imports
    bloat_config(folder := checkpoints.copy(tiny("llama"), tmp_path))
    started = time.process_time()
    with pytest.raises(CheckpointError, match=r"config\.json has \d+ bytes, and ATOM reads at most"):
        LLM(str(folder), skip_tokenizer_init=True)
    assert time.process_time() - started < 2


def test_a_refused_option_that_vllm_drops_is_an_error(tiny, monkeypatch):
    from vllm import EngineArgs

    from atom_vllm import refusals

    config = EngineArgs(str(tiny("llama")), skip_tokenizer_init=True).create_engine_config()
    refusals.check(config)
    monkeypatch.delattr(type(config.parallel_config), "use_ubatching")
    with pytest.raises(RuntimeError, match=r"lacks the option parallel_config\.use_ubatching"):
        refusals.check(config)


def test_every_option_of_a_tested_release_is_classified_once():
    from vllm import AsyncEngineArgs

    from atom_vllm import options, refusals

    assert {field.name for field in dataclasses.fields(AsyncEngineArgs)} <= refusals.CLASSIFIED
    refused = {name for feature in refusals._FEATURES for name in feature.arguments}
    assert len(refusals.CLASSIFIED) == len(options.HONOURED) + len(options.WITHOUT_EFFECT) + len(refused)


def test_no_option_counts_as_set_on_a_bare_command_line():
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from atom_vllm import options

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", "/", "--no-enable-prefix-caching"]))
    assert options.given(arguments) == ["enable_prefix_caching"]


def test_an_option_that_atom_does_not_know_is_named_only_if_it_is_set(tiny, monkeypatch):
    from vllm import EngineArgs

    from atom_vllm import refusals

    monkeypatch.setattr(refusals, "CLASSIFIED", refusals.CLASSIFIED - {"stream_interval"})
    EngineArgs(str(tiny("llama")), skip_tokenizer_init=True).create_engine_config()
    with pytest.raises(UnsupportedError, match="ATOM does not know --stream-interval"):
        EngineArgs(str(tiny("llama")), skip_tokenizer_init=True, stream_interval=2).create_engine_config()


def test_a_small_cache_is_refused_from_the_headers_with_advice_that_works(tiny):
    from vllm import EngineArgs

    from tests.support.vllm.engines import engine, generate

    options = {"skip_tokenizer_init": True, "dtype": "float32", "kv_cache_memory_bytes": 90_000}
    with pytest.raises(NoRoomError, match="one request of 256 tokens") as refusal:
        EngineArgs(str(tiny("llama")), max_model_len=256, **options).create_engine_config()
    advised = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    with engine(tiny("llama"), max_model_len=advised, **options) as llm:
        (output,) = generate(llm, [[1]], max_tokens=advised - 1, ignore_eos=True)
    assert len(output.outputs[0].token_ids) == advised - 1
