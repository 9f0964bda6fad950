"""Errors reach the caller of Engine(...), from the front process, before any other starts."""

import gc
import re
import time

import msgspec
import psutil
import pytest
from sglang.srt.server_args import ServerArgs

from atom_core import CheckpointError, Runner
from atom_core.errors import NoRoomError, UnsupportedError
from atom_core.hosting.source import Source
from atom_sglang import options
from tests.support.models import checkpoints
from tests.support.models.faults import FAULTS, bloat_config
from tests.support.sglang.engines import engine, generate

OPTIONS = {field.name for field in msgspec.structs.fields(ServerArgs) if not field.name.startswith("_")}


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_checkpoint_gets_the_cores_words(tiny, tmp_path, fault):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    FAULTS[fault][0](folder)
    with pytest.raises(CheckpointError) as standalone:
        Runner(folder)
    before = set(psutil.Process().children())
    with pytest.raises(CheckpointError, match=re.escape(str(standalone.value))), engine(folder):
        pass
    assert set(psutil.Process().children()) <= before


@pytest.mark.every_version
def test_a_huge_config_is_refused_before_sglang_parses_it(tiny, tmp_path):
    with pytest.raises(UnsupportedError), engine(tiny("llama"), kv_cache_dtype="fp8_e5m2"):  # pays for the imports
        pass
    bloat_config(folder := checkpoints.copy(tiny("llama"), tmp_path))
    started = time.process_time()
    with pytest.raises(CheckpointError, match=r"config\.json has \d+ bytes, and ATOM reads at most"), engine(folder):
        pass
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "cache dtype fp8_e5m2"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"load_format": "gguf"}, "--load-format gguf"),
        ({"speculative_algorithm": "DFLASH"}, "speculative decoding with DFLASH"),
        ({"pp_size": 2}, "--pp-size 2"),
        ({"dp_size": 2}, "--dp-size"),
        ({"tp_size": 4}, "6 attention heads do not divide among 4 ranks"),
        ({"enable_lora_overlap_loading": True}, "--enable-lora-overlap-loading"),
        ({"attention_backend": "triton"}, "--attention-backend triton"),
        ({"model_impl": "transformers", "tp_size": 2}, "Transformers back end only on one rank"),
        ({"moe_runner_backend": "triton"}, "--moe-runner-backend"),
        ({"dllm_algorithm": "LowConfidence"}, r"\(--dllm-algorithm\)\. Leave it out"),
        ({"mamba_ssm_dtype": "bfloat16"}, "--mamba-ssm-dtype bfloat16. Leave it out, or give float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.every_version
def test_unsupported_feature_is_named(tiny, given, message):
    with pytest.raises(UnsupportedError, match=message) as refusal, engine(tiny("llama"), **given):
        pass
    assert "ATOM" in str(refusal.value)


@pytest.mark.skipif("lm_head_vp_size" not in OPTIONS, reason="These options came with SGLang 1.0.")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lm_head_vp_size", 2),
        ("dense_dwdp_size", 2),
        ("shared_experts_dwdp_size", 2),
        ("cuda_graph_persistence", "save"),
        ("training_free_loop", '{"start": 0, "end": 1, "k": 2}'),
        ("indexer_kv_cache_dtype", "int8"),
    ],
)
def test_a_newer_option_that_atom_would_ignore_is_refused(tiny, name, value):
    flag = name.replace("_", "-")
    with pytest.raises(UnsupportedError, match=f"ATOM .*--{flag}"), engine(tiny("llama"), **{name: value}):
        pass


@pytest.mark.every_version
def test_each_option_is_classified_once():
    assert set() == OPTIONS - options.CLASSIFIED
    refused = [name for feature in options.FEATURES for name in feature.names]
    assert len(options.CLASSIFIED) == len(options.HONOURED) + len(options.CHOICES) + len(refused)


@pytest.mark.every_version
def test_an_option_that_atom_does_not_know_is_named(tiny, monkeypatch):
    monkeypatch.setattr(options, "CLASSIFIED", options.CLASSIFIED - {"stream_interval", "api_key"})
    with pytest.raises(UnsupportedError, match="does not know --stream-interval,"):
        engine(tiny("llama"), stream_interval=2).__enter__()


@pytest.mark.every_version
def test_a_cache_too_small_is_found_before_loading_and_the_advice_works(tiny):
    before = set(psutil.Process().children())
    with pytest.raises(NoRoomError, match="one request of 256 tokens") as refusal:
        engine(tiny("llama"), max_total_tokens=100).__enter__()
    assert set(psutil.Process().children()) <= before
    length = int(re.search(r"--context-length (\d+)", str(refusal.value))[1])
    with engine(tiny("llama"), max_total_tokens=100, context_length=length) as llm:
        (output,) = generate(llm, [checkpoints.prompt(length - 20)], 18)
    assert len(output["output_ids"]) == 18


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp_size": 2, "attn_dp_size": 2}, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.every_version
def test_a_refusal_in_a_scheduler_is_raised_to_the_caller(tiny, monkeypatch, capfd, layout):
    def refuse(source, model):
        raise CheckpointError("ATOM found this only while loading.")

    monkeypatch.setattr(Source, "load", refuse)
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(CheckpointError, match="only while loading"):
        engine(tiny("qwen3-moe"), **layout).__enter__()
    assert set(psutil.Process().children(recursive=True)) <= before
    assert "Traceback" not in capfd.readouterr().err
    gc.collect()  # which would never return if the front process had kept its sockets
