"""Settings of the KV connectors, and answers that can be compared bit for bit."""

import time
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support.vllm.engines import generate

HAS_CONNECTORS = Version(version("vllm")) >= Version("0.36")
needs_connectors = pytest.mark.skipif(not HAS_CONNECTORS, reason="this release's connectors are refused")
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}
"""What a router sends to a prefill server."""
KINDS = {
    "latent": ("deepseek-v3", {}),
    "sparse": ("deepseek-v32", {}),
    "compressed": ("deepseek-v4", {}),
    "window": ("mistral", {}),
    "some windows": ("gemma3", {}),
    "shared layers": ("gemma4", {}),
    "delta net": ("qwen3-next", {}),
    "mamba": ("granite4", {}),
    "only state": ("mamba2", {}),
    "fp8": ("llama", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
    "ngram": ("llama", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
    "tp": ("llama", {"tensor_parallel_size": 2}),
    "latent tp": ("deepseek-v3", {"tensor_parallel_size": 2}),
}


def on_disk(root, **extra):
    extra = {"spec_name": "FSOffloadingSpec", "root_dir": str(root), **extra}
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def through_nixl(role, policy="fail", **extra):
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": policy}
    return config | {"kv_connector_extra_config": extra}


def forget(llm):
    """Lets the stores end, and empties the cache in memory."""
    core = llm.llm_engine.engine_core.engine_core
    deadline = time.monotonic() + 120
    while core.scheduler.has_requests():
        assert time.monotonic() < deadline
        core.step()
    assert llm.reset_prefix_cache()


def bits(output):
    """Each token, with the logprobs of the likeliest."""
    (completion,) = output.outputs
    rows = [{token: one.logprob for token, one in row.items()} for row in completion.logprobs]
    return list(zip(completion.token_ids, rows, strict=True))


def sampling(params=None, **changes):
    options = {"temperature": 0, "max_tokens": 20, "logprobs": 3, "ignore_eos": True, "detokenize": False}
    return options | {"extra_args": params and {"kv_transfer_params": params}} | changes


def ask(llm, token_ids, params=None, **changes):
    return generate(llm, [token_ids], **sampling(params, **changes))[0]
