"""From the config to the first requests, in the order that vLLM keeps on a GPU."""

import pytest
import torch

from tests import reference
from tests.checkpoints import prompt
from tests.vllm.test_plugin import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no stand-in")]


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
from tests.vllm import absent_gpu
from tests.vllm.engines import engine, generate, tokens_of

with engine(
    {str(tiny(name))!r},
    skip_tokenizer_init=True,
    worker_cls="tests.vllm.absent_gpu.Worker",
    max_num_batched_tokens=24,
    max_num_seqs=3,
    compilation_config={{"cudagraph_capture_sizes": [3, 24]}},
    kernel_config={{"enable_jit_warmup": False}},
    **{layout},
) as llm:
    config = llm.llm_engine.vllm_config
    assert config.compilation_config.cudagraph_mode.name == "FULL"
    assert not config.kernel_config.enable_flashinfer_autotune
    llm.collective_rpc(lambda worker: absent_gpu.replayed.clear())
    assert tokens_of(generate(llm, {prompts}, temperature=0, max_tokens=2)) == {expected}
    for replayed in llm.collective_rpc(lambda worker: absent_gpu.replayed):
        assert len(replayed) >= 3
"""
    run_python(script, ATOM_GPU="1", ATOM_KERNELS="triton", TRITON_INTERPRET="1", VLLM_ALLOW_INSECURE_SERIALIZATION="1")
