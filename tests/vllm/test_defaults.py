"""The dtype, the kernels and the draft policy that users get with no flags."""

import pytest
import torch

from tests.support.hosts import defaults
from tests.support.models import checkpoints, reference
from tests.support.vllm.engines import engine, generate, metric, tokens_of


@pytest.mark.every_version
@pytest.mark.parametrize("case", defaults.ERROR_FACTORS)
def test_bfloat16_and_the_integer_kernels(tmp_path, case):
    served, dequantized = defaults.save(case, tmp_path)
    with engine(served, dtype="auto", skip_tokenizer_init=True) as llm:
        assert llm.llm_engine.model_config.dtype == torch.bfloat16
        sampling = {"temperature": 0, "max_tokens": defaults.NEW_TOKENS, "logprobs": 0, "prompt_logprobs": 0}
        outputs = generate(llm, defaults.PROMPTS, **sampling)
    answers = []
    for output in outputs:
        (completion,) = output.outputs
        rows = [*output.prompt_logprobs[1:], *completion.logprobs]
        answers.append((completion.token_ids, [entry.logprob for row in rows for entry in row.values()]))
    defaults.assert_near_transformers(case, dequantized, answers)


def test_adaptive_drafts_change_no_token(tiny, monkeypatch):
    monkeypatch.delenv("ATOM_FIXED_DRAFTS")
    prompts = [checkpoints.prompt(6, seed) * 4 for seed in range(3)]
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with engine(tiny("llama"), skip_tokenizer_init=True, speculative_config=drafts, disable_log_stats=False) as llm:
        assert tokens_of(generate(llm, prompts, temperature=0, max_tokens=80)) == reference.greedy(
            tiny("llama"), prompts, 80
        )
        assert metric(llm, "vllm:spec_decode_num_draft_tokens")
