"""Errors reach the caller of Engine(...), from the front process, before any other starts."""

import re
import time

import psutil
import pytest

from atom_core import CheckpointError, Runner
from atom_core.errors import UnsupportedError
from atom_sglang import compat, refusals
from tests import checkpoints
from tests.faults import FAULTS, bloat_config
from tests.sglang.engines import engine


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
    ("options", "message"),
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
        ({"model_impl": "transformers", "tp_size": 2}, "general path only on one rank"),
        ({"mamba_ssm_dtype": "bfloat16"}, "--mamba-ssm-dtype bfloat16. Leave it out, or give float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.every_version
def test_unsupported_feature_is_named(tiny, options, message):
    with pytest.raises(UnsupportedError, match=message) as refusal, engine(tiny("llama"), **options):
        pass
    assert "ATOM" in str(refusal.value)


@pytest.mark.skipif(compat.before_1_0(), reason="These options came with SGLang 1.0.")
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
def test_a_refused_option_that_sglang_drops_stops_the_start(tiny, monkeypatch):
    # As if SGLang had renamed --enable-lora.
    renamed = refusals.Feature("LoRA", refusals.LEAVE_OUT, ("enable_lora_as_it_was",))
    monkeypatch.setattr(refusals, "_FEATURES", (renamed,))
    with pytest.raises(RuntimeError, match="ATOM cannot check enable_lora_as_it_was"), engine(tiny("llama")):
        pass
