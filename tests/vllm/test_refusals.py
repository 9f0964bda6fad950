"""ATOM knows each of vLLM's options, and checks them as vLLM builds its config."""

import dataclasses

import pytest

from atom_core.errors import NoRoomError, UnsupportedError
from tests.support.vllm import connectors
from tests.support.vllm.engines import engine

pytestmark = pytest.mark.every_version


def test_a_refused_option_that_vllm_drops_is_an_error(tiny, monkeypatch):
    from vllm import EngineArgs

    from atom_vllm.guards import refusals

    config = EngineArgs(str(tiny("llama")), skip_tokenizer_init=True).create_engine_config()
    refusals.check(config)
    monkeypatch.delattr(type(config.parallel_config), "use_ubatching")
    with pytest.raises(RuntimeError, match=r"lacks the option parallel_config\.use_ubatching"):
        refusals.check(config)


def test_every_option_of_a_tested_release_is_classified_once():
    from vllm import AsyncEngineArgs

    from atom_vllm.guards import options

    assert {field.name for field in dataclasses.fields(AsyncEngineArgs)} <= options.CLASSIFIED
    refused = {name for feature in options.FEATURES for name in feature.names}
    assert len(options.CLASSIFIED) == len(options.HONOURED) + len(options.WITHOUT_EFFECT) + len(refused)


def test_no_option_counts_as_set_on_a_bare_command_line():
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from atom_vllm.guards import options

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", "/", "--no-enable-prefix-caching"]))
    assert options.given(arguments) == ["enable_prefix_caching"]


def test_an_option_that_atom_does_not_know_is_named_only_if_it_is_set(tiny, monkeypatch):
    from vllm import EngineArgs

    from atom_vllm.guards import options

    monkeypatch.setattr(options, "CLASSIFIED", options.CLASSIFIED - {"stream_interval"})
    EngineArgs(str(tiny("llama")), skip_tokenizer_init=True).create_engine_config()
    with pytest.raises(UnsupportedError, match="ATOM does not know --stream-interval"):
        EngineArgs(str(tiny("llama")), skip_tokenizer_init=True, stream_interval=2).create_engine_config()


def test_a_small_cache_is_refused_from_the_headers(tiny):
    from vllm import EngineArgs

    options = {"skip_tokenizer_init": True, "dtype": "float32", "kv_cache_memory_bytes": 90_000}
    with pytest.raises(NoRoomError, match="one request of 256 tokens"):
        EngineArgs(str(tiny("llama")), max_model_len=256, **options).create_engine_config()


def test_a_small_cache_that_only_vllm_can_judge_gets_advice_too(tiny):
    from vllm.distributed import cleanup_dist_env_and_memory

    from tests.support.vllm.engines import engine

    small = {"skip_tokenizer_init": True, "block_size": 16, "num_gpu_blocks_override": 2}
    with pytest.raises(NoRoomError, match="Lower --max-model-len"), engine(tiny("llama"), **small):
        pass
    cleanup_dist_env_and_memory()


@pytest.mark.skipif(connectors.HAS_CONNECTORS, reason="this release's connectors work")
def test_an_older_releases_connectors_are_refused(tiny, tmp_path):
    for transfer in (connectors.on_disk(tmp_path), connectors.through_nixl("kv_both")):
        starting = engine(tiny("llama"), kv_transfer_config=transfer)
        with pytest.raises(UnsupportedError, match=r"Upgrade to vLLM 0\.36"), starting:
            pass
