"""From the arguments to the first requests, in the order that SGLang keeps on a GPU."""

import pytest
import torch

from tests.support.models import reference
from tests.support.models.checkpoints import prompt
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.heavy,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no stand-in"),
]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {}),
        ("deepseek-v3", {}),
        ("qwen3-next", {}),
        ("qwen3-moe", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}),
    ],
    ids=str,
)
def test_graphs_serve_padded_decodes(tiny, tmp_path, name, layout):
    prompts = [prompt(9), prompt(20), prompt(2)]
    expected = reference.greedy(tiny(name), prompts, 3)
    script = f"""
from tests.support.sglang import absent_gpu
from tests.support.sglang.engines import engine, generate, tokens_of

limits = {{"chunked_prefill_size": 32, "max_running_requests": 8, "cuda_graph_bs_decode": [2, 4]}}
with engine({str(tiny(name))!r}, **limits, **{layout}) as llm:
    tokens = tokens_of(generate(llm, {prompts}, 3))
    assert tokens == {expected}, tokens
"""
    replays = tmp_path / "replays"
    run_python(script, ATOM_KERNELS="triton", TRITON_INTERPRET="1", REPLAYS=str(replays))
    assert len(replays.read_text()) >= 2


def test_drafts_are_verified_by_sglangs_sampler(tiny):
    prompts = [prompt(9), prompt(2)]
    expected = reference.greedy(tiny("llama"), prompts, 6)
    script = f"""
from tests.support.sglang import absent_gpu
from tests.support.sglang.engines import engine, generate, tokens_of

model = {str(tiny("llama"))!r}
drafts = {{"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": model}}
absent_gpu.without_graphs()
with engine(model, chunked_prefill_size=32, max_running_requests=8, **drafts) as llm:
    outputs = generate(llm, {prompts}, 6)
    assert tokens_of(outputs) == {expected}, outputs
    assert outputs[0]["meta_info"]["spec_verify_ct"] == 1
"""
    run_python(script, ATOM_KERNELS="triton", TRITON_INTERPRET="1")
