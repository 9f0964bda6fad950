"""Each replacement beside vLLM's own kernel under Triton's interpreter, on random state. test_plugin.py runs this."""

import inspect

import pytest
import torch

from atom_core.hosting import patching
from atom_vllm import patches

ROWS = 6
VOCABULARY = 70
LONGEST = 40
TARGETS = {target.partition(":")[2]: target for target in patches.runner_replacements()}


def integers(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def pick(*choices):
    return torch.tensor(choices)[torch.randint(len(choices), (ROWS,))]


def distinct_ids(count):
    return torch.rand(ROWS, VOCABULARY).argsort()[:, :count].int().contiguous()


def boundaries(counts):
    return torch.cat([torch.zeros(1), counts.cumsum(0)]).int()


def random_state():
    """Arguments by vLLM's names. Histories use three token ids, so that bad words and markers do occur."""
    requests = int(integers(1, ROWS))
    rows = torch.randperm(ROWS)[:requests]
    logit_counts = integers(1, 4, requests)
    query_lens = logit_counts + integers(0, 3, requests)
    logits = int(logit_counts.sum())
    tokens = int(query_lens.sum())
    computed = integers(0, 12, ROWS)
    prompt_len = integers(1, 10, ROWS)
    prefill_len = prompt_len + integers(0, 6, ROWS)
    scores = torch.randn(logits, VOCABULARY)
    return {
        "idx_mapping": rows,
        "req_ids": rows,
        "expanded_idx_mapping": rows.repeat_interleave(logit_counts),
        "expanded_local_pos": torch.cat([torch.arange(count) for count in logit_counts]).int(),
        "query_start_loc": boundaries(query_lens),
        "cu_num_logits": boundaries(logit_counts),
        "num_logits": logits,
        "num_tokens": tokens,
        "input_ids": integers(0, 3, tokens),
        "token_ids": integers(0, VOCABULARY, logits),
        "pos": integers(0, 9, tokens, dtype=torch.int64),
        "seq_lens": computed[rows] + query_lens,
        "all_token_ids": integers(0, 3, ROWS, LONGEST),
        "next_prefill_tokens": integers(0, 9, 2, ROWS),
        "prompt_len": prompt_len,
        "prefill_len": prefill_len,
        "max_prefill_len": int(prefill_len.max()),
        "total_len": prefill_len + integers(0, 6, ROWS),
        "num_computed_tokens": computed,
        "last_sampled_tokens": integers(0, 9, ROWS, 1, dtype=torch.int64),
        "draft_tokens": integers(0, 9, ROWS, 2, dtype=torch.int64),
        "draft_tokens_out": integers(0, 9, ROWS, 2, dtype=torch.int64),
        "sampled_tokens": integers(0, VOCABULARY, requests, 3, dtype=torch.int64),
        "num_sampled": integers(0, 3, requests),
        "single_token": bool(integers(0, 2)),
        "num_rejected": integers(0, 2, requests),
        "logits": scores,
        "temperature": pick(0.0, 1.0, 0.3),
        "min_p": pick(0.0, 0.2, 0.9),
        "repetition_penalty": pick(1.0, 1.5, 0.7),
        "frequency_penalty": pick(0.0, 0.4),
        "presence_penalty": pick(0.0, -0.6),
        "prompt_bin_mask": integers(-(2**31), 2**31, ROWS, 3),
        "output_bin_counts": integers(0, 3, ROWS, VOCABULARY),
        "num_allowed_token_ids": integers(0, 3, ROWS),
        "allowed_token_ids": (allowed := distinct_ids(4)),
        "num_logit_bias": integers(0, 5, ROWS),
        "logit_bias_token_ids": distinct_ids(4),
        "logit_bias": torch.randn(ROWS, 4),
        "min_lens": integers(0, 12, ROWS),
        "num_stop_token_ids": integers(0, 4, ROWS),
        "stop_token_ids": allowed.clone(),
        "restore_when_all_masked": integers(0, 2, ROWS),
        "check_all_masked_rows": True,
        "bad_word_token_ids": integers(0, 3, ROWS, 12),
        "bad_word_offsets": torch.stack([boundaries(integers(1, 4, 3)) for _ in range(ROWS)]),
        "num_bad_words": integers(0, 4, ROWS),
        "max_num_bad_words": 3,
        "thinking_token_budget": integers(-1, 3, ROWS),
        "cached_last_start": torch.full((ROWS,), -1, dtype=torch.int32),
        "cached_last_end": torch.full((ROWS,), -1, dtype=torch.int32),
        "cached_scan_pos": torch.zeros(ROWS, dtype=torch.int32),
        "reasoning_start_token_ids": torch.tensor([0, 1], dtype=torch.int32),
        "natural_reasoning_end_token_ids": torch.tensor([2, 2], dtype=torch.int32),
        "reasoning_end_token_ids": torch.tensor([1, 2, 2], dtype=torch.int32),
    }


@pytest.mark.parametrize(
    "name",
    [
        "prepare_prefill_inputs",
        "prepare_pos_seq_lens",
        "combine_sampled_and_draft_tokens",
        "get_num_sampled_and_rejected",
        "post_update",
        "apply_logit_bias",
        "bincount",
        "apply_penalties",
        "apply_bad_words",
        "apply_thinking_budget",
        "apply_temperature",
        "apply_min_p",
        "compute_token_logprobs",
        "get_prompt_logprobs_token_ids",
    ],
)
def test_same_effect(name):
    theirs = getattr(*patching.locate(TARGETS[name]))
    ours = patches.runner_replacements()[TARGETS[name]]
    assert theirs is not ours

    def effect(function, seed):
        torch.manual_seed(seed)
        state = random_state()
        if name == "bincount":
            state["expanded_idx_mapping"] = state["idx_mapping"]
        if name == "compute_token_logprobs":
            state["token_ids"] = integers(0, VOCABULARY, state["num_logits"], 3)
        result = function(**{key: state[key] for key in inspect.signature(theirs).parameters if key in state})
        # The cached_ tensors are the Triton kernel's own notes.
        return {"result": result, **{key: value for key, value in state.items() if not key.startswith("cached_")}}

    for seed in range(12):
        torch.testing.assert_close(effect(ours, seed), effect(theirs, seed))


def test_top_k_and_top_p_match_vllms_torch_version():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    torch.manual_seed(0)
    logits = torch.randn(200, 500) * torch.rand(200, 1) * 6
    k = integers(1, 501, 200)
    p = torch.rand(200).clamp(min=1e-6)
    for arguments in ((k, None), (None, p), (k, p)):
        actual = patches.runner_replacements()[TARGETS["apply_top_k_top_p"]](logits.clone(), *arguments)
        assert torch.equal(actual, apply_top_k_top_p_pytorch(logits.clone(), *arguments))
