"""ATOM knows each of SGLang's options, and a refusal reaches the caller of Engine(...) from any process."""

import gc

import msgspec
import psutil
import pytest
from sglang.srt.server_args import ServerArgs

from atom_core import CheckpointError
from atom_core.errors import UnsupportedError
from atom_core.hosting.source import Source
from atom_sglang.guards import options
from tests.support.models import long_context
from tests.support.models.long_context import CONTEXT, ORIGINAL
from tests.support.sglang.engines import engine

OPTIONS = {field.name for field in msgspec.structs.fields(ServerArgs) if not field.name.startswith("_")}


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


def test_a_page_that_would_cut_a_compressed_row_is_refused(tiny):
    with pytest.raises(UnsupportedError, match="a multiple of 8"), engine(tiny("deepseek-v4"), page_size=4):
        pass


def test_a_streaming_session_is_refused_beyond_the_original_length(tmp_path):
    folder = long_context.save("dynamic", tmp_path)
    refused = pytest.raises(UnsupportedError, match=f"enable-streaming-session.*at most {ORIGINAL}")
    with refused, engine(folder, enable_streaming_session=True, context_length=CONTEXT):
        pass
