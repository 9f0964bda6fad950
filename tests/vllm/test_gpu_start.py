"""From the config to the first requests, in the order that vLLM keeps on a GPU."""

import json
import sys

import openai
import pytest
import torch

from tests.support import servers
from tests.support.models import checkpoints, fragile, heads, images, reference
from tests.support.models.checkpoints import prompt
from tests.support.processes import run_python
from tests.support.vllm.engines import SERVER_FLAGS, complete

pytestmark = [
    pytest.mark.slow,
    pytest.mark.heavy,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no stand-in"),
]

_VARIABLES = {
    "ATOM_GPU": "1",
    "ATOM_KERNELS": "triton",
    "TRITON_INTERPRET": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {}),
        ("qwen3-moe", {}),
        ("deepseek-v3", {}),
        ("qwen3-next", {}),
        ("llama", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_graphs_serve_prompts_and_decodes(tiny, name, layout):
    """The first step holds a prompt and a part of the next. The second holds a decode, the rest, and another."""
    prompts = [prompt(9), prompt(27), prompt(2)]
    expected = reference.greedy(tiny(name), prompts, 2)
    script = f"""
from tests.support.vllm import absent_gpu
from tests.support.gpu import graphs
from tests.support.vllm.engines import engine, generate, tokens_of

with engine(
    {str(tiny(name))!r},
    skip_tokenizer_init=True,
    worker_cls="tests.support.vllm.absent_gpu.Worker",
    max_num_batched_tokens=24,
    max_num_seqs=3,
    compilation_config={{"cudagraph_capture_sizes": [3, 24]}},
    kernel_config={{"enable_jit_warmup": False}},
    **{layout},
) as llm:
    config = llm.llm_engine.vllm_config
    assert config.compilation_config.cudagraph_mode.name == "FULL"
    assert not config.kernel_config.enable_flashinfer_autotune
    llm.collective_rpc(lambda worker: graphs.replayed.clear())
    tokens = tokens_of(generate(llm, {prompts}, temperature=0, max_tokens=2))
    assert tokens == {expected}, tokens
    for replayed in llm.collective_rpc(lambda worker: graphs.replayed):
        assert len(replayed) >= 3
"""
    run_python(script, **_VARIABLES)


def test_vllm_finds_a_hybrids_pages_to_clear(tiny):
    """They may have held float32 state, in which FlashAttention's whole tiles would meet NaNs."""
    script = f"""
from tests.support.vllm import absent_gpu
from tests.support.vllm.engines import engine

def addresses(worker):
    runner = worker.model_runner
    assert runner.kv_cache_config.needs_kv_cache_zeroing
    cleared, *_ = runner.kv_block_zeroer._meta
    core = runner.get_model().core
    paged = [name for name, spec in core.cache_specs.items() if spec.kind != "state"]
    return set(cleared.tolist()), {{core.get_submodule(name).tensors[0].data_ptr() for name in paged}}

with engine(
    {str(tiny("qwen3-next"))!r},
    skip_tokenizer_init=True,
    worker_cls="tests.support.vllm.absent_gpu.Worker",
    max_num_batched_tokens=8,
    max_num_seqs=1,
    enforce_eager=True,
    kernel_config={{"enable_jit_warmup": False}},
) as llm:
    ((cleared, caches),) = llm.collective_rpc(addresses)
    assert cleared == caches
"""
    run_python(script, **_VARIABLES)


def test_an_image(tiny, tmp_path):
    picture = images.PICTURES[0]
    _, expected = images.greedy(tiny("qwen3.5"), [picture], 3)
    script = f"""
from tests.support.vllm import absent_gpu
from tests.support.gpu import graphs
from tests.support.models import images
from tests.support.vllm.engines import engine, tokens_of
from vllm import SamplingParams

with engine(
    {str(images.save(tiny("qwen3.5"), tmp_path))!r},
    worker_cls="tests.support.vllm.absent_gpu.Worker",
    max_num_batched_tokens=32,
    max_num_seqs=1,
    kernel_config={{"enable_jit_warmup": False}},
    skip_mm_profiling=True,
) as llm:
    graphs.replayed.clear()
    messages = images.messages([{images.url(picture)!r}])
    assert tokens_of(llm.chat(messages, SamplingParams(temperature=0, max_tokens=3))) == [{expected}]
    assert len(graphs.replayed) == 2
"""
    run_python(script, **_VARIABLES)


def test_a_request_whose_logits_are_nan_fails_alone(tmp_path):
    folder = fragile.save(tmp_path)
    prompts = [[1, 2, 3], [1, fragile.POISON, 2]]
    script = f"""
from tests.support.vllm import absent_gpu
import pytest
from atom_vllm.failures import FailedRequestsError
from tests.support.vllm.engines import engine, generate, tokens_of

with engine(
    {str(folder)!r},
    worker_cls="tests.support.vllm.absent_gpu.Worker",
    max_num_batched_tokens=8,
    max_num_seqs=2,
    enforce_eager=True,
    kernel_config={{"enable_jit_warmup": False}},
) as llm:
    with pytest.raises(FailedRequestsError, match="1 of 2 .* index 1. .* logits that are not finite") as caught:
        generate(llm, {prompts}, temperature=0, max_tokens=3)
    assert tokens_of(caught.value.outputs) == {[*reference.greedy(folder, prompts[:1], 3), []]}
"""
    run_python(script, **_VARIABLES)


def test_a_head_drafts(tmp_path):
    """The model counts. The second request's sixth token is a draft that makes NaN, and only its seventh fails."""
    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    prompts = [[10, 11, 12], [1, 2, 3]]
    expected, doomed = reference.greedy(folder, prompts, 7)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][doomed[5]].fill_(torch.nan))
    script = f"""
from tests.support.vllm import absent_gpu
import pytest
from atom_vllm.failures import FailedRequestsError
from tests.support.vllm.engines import engine, generate, metric, tokens_of

with engine(
    {str(folder)!r},
    skip_tokenizer_init=True,
    worker_cls="tests.support.vllm.absent_gpu.Worker",
    speculative_config={{"method": "mtp", "num_speculative_tokens": 2}},
    max_num_batched_tokens=8,
    max_num_seqs=2,
    compilation_config={{"cudagraph_capture_sizes": [6]}},
    kernel_config={{"enable_jit_warmup": False}},
    disable_log_stats=False,
) as llm:
    with pytest.raises(FailedRequestsError, match="1 of 2 .* index 1. .* logits that are not finite") as caught:
        generate(llm, {prompts}, temperature=0, max_tokens=7)
    tokens = tokens_of(caught.value.outputs)
    assert tokens == {[expected, doomed[:6]]}, tokens
    assert metric(llm, "vllm:spec_decode_num_accepted_tokens") == 7  # of 8, as the last one's successor is NaN
"""
    run_python(script, **_VARIABLES)


def test_dp_attention(tiny, tmp_path):
    """One rank idles, and must still meet the other's experts."""
    port = servers.free_port()
    flags = {
        "--port": port,
        "--worker-cls": "tests.support.vllm.absent_gpu.Worker",
        "--data-parallel-size": 2,
        "--api-server-count": 1,
        "--max-model-len": 64,
        "--max-num-batched-tokens": 16,
        "--max-num-seqs": 2,
        "--compilation-config": json.dumps({"cudagraph_capture_sizes": [2, 16]}),
        "--kernel-config": json.dumps({"enable_jit_warmup": False}),
    }
    program = "from tests.support.vllm import absent_gpu; from vllm.entrypoints.cli.main import main; main()"
    command = [sys.executable, "-c", program, "serve", tiny("qwen3-moe"), *SERVER_FLAGS, "--host", "127.0.0.1"]
    command += ["--enable-expert-parallel", *(part for pair in flags.items() for part in pair)]
    log = tmp_path / "log"
    with servers.process(command, log, VLLM_WORKER_MULTIPROC_METHOD="fork", **_VARIABLES) as started:
        servers.wait_until(lambda: started.poll() is not None or "startup complete" in log.read_text(), 400)
        assert started.poll() is None, log.read_text()
        assert "Graph capturing finished" in log.read_text()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        assert [complete(client, prompt(9), 3)] == reference.greedy(tiny("qwen3-moe"), [prompt(9)], 3)
