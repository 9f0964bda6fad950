"""What SGLang's connectors refuse. tests/hosts and tests/nodes run them."""

import json
import sys
from types import SimpleNamespace

import pytest

from atom_core.errors import UnsupportedError
from atom_sglang import compat
from atom_sglang.guards import refusals
from tests.support.models import long_context
from tests.support.sglang.engines import engine

ON_DISK = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
PREFILL = {"disaggregation_mode": "prefill"}


def with_extra(**extra):
    return ON_DISK | {"hicache_storage_backend_extra_config": json.dumps(extra)}


def assert_refused(tiny, cases):
    for name, options, message in cases:
        with pytest.raises(UnsupportedError, match=message), engine(tiny(name), **options):
            pass


@pytest.mark.every_version
@pytest.mark.usefixtures("own_cache")
def test_what_a_cache_on_disk_cannot_do_is_refused(tiny, tmp_path):
    (tmp_path / "file").touch()
    cases = [
        ("llama", {"enable_hierarchical_cache": True}, "add --hicache-storage-backend file"),
        ("llama", {"hicache_storage_backend": "file"}, "needs --enable-hierarchical-cache"),
        ("llama", ON_DISK | {"hicache_storage_backend": "nixl"}, "--hicache-storage-backend nixl"),
        ("llama", ON_DISK | {"hicache_write_policy": "write_back"}, "--hicache-write-policy write_back"),
        ("llama", ON_DISK | {"hicache_size": 4}, "--hicache-size"),
        ("llama", ON_DISK | {"speculative_algorithm": "NGRAM"}, "a drafter's state"),
        ("llama", ON_DISK | {"tp_size": 2, "attn_dp_size": 2}, "under DP attention"),
        ("llama", ON_DISK | {"disable_radix_cache": True}, "with --disable-radix-cache"),
        ("llama", ON_DISK | {"is_embedding": True}, "a model that embeds"),
        ("llama", ON_DISK | {"hicache_storage_backend_extra_config": "[1"}, "cannot read --hicache"),
        ("llama", with_extra(max_size="plenty"), "cannot take 'plenty'"),
        ("llama", with_extra(min_free_space="1G"), "min_free_space"),
        ("llama", with_extra(file_storage_path=str(tmp_path / "file")), "cannot keep a prompt cache in"),
        ("qwen3-next", ON_DISK, "recurrent layers"),
        ("deepseek-v4", ON_DISK, "compressed caches"),
    ]
    assert_refused(tiny, cases)


@pytest.mark.every_version
def test_what_separate_servers_cannot_do_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    assert_refused(tiny, [("llama", PREFILL, r"(?s)needs SGLANG_HOST_IP.*needs Mooncake")])

    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    monkeypatch.setitem(sys.modules, "mooncake.engine", SimpleNamespace())  # no server gets as far as using it
    if not compat.sends_without_a_gpu():
        assert_refused(tiny, [("llama", PREFILL, "needs a GPU's driver")])
        return
    cases = [
        ("llama", {"disaggregation_transfer_backend": "mooncake_tcp"}, "needs --disaggregation-mode"),
        ("llama", PREFILL | {"disaggregation_transfer_backend": "fake"}, "--disaggregation-transfer-backend fake"),
        ("llama", PREFILL | {"enable_lora": True}, "cannot compare their adapters"),
        ("llama", ON_DISK | {"disaggregation_mode": "decode"}, "on a decode server"),
        ("qwen3-next", PREFILL, "recurrent layers"),
        ("gpt-oss", PREFILL, "--disable-hybrid-swa-memory"),
    ]
    assert_refused(tiny, cases)
    with pytest.raises(UnsupportedError, match="beyond the original context"):
        engine(long_context.save("dynamic", tmp_path), context_length=long_context.CONTEXT, **PREFILL).__enter__()


def test_no_connector_is_taken_on_a_gpu(tiny):
    from sglang.srt.server_args import ServerArgs

    with pytest.raises(UnsupportedError, match=r"--enable-hierarchical-cache\) on a GPU"):
        refusals.check(ServerArgs(model_path=str(tiny("llama")), **ON_DISK), on_gpu=True)
