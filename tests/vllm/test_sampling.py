"""vLLM's options for sampling, on the core's sampler."""

import pytest
import torch

from atom_core.hosting import patching
from tests.support.models import letters, reference
from tests.support.models.checkpoints import VOCABULARY, prompt
from tests.support.vllm.engines import engine, generate, tokens_of

pytestmark = pytest.mark.every_version

IDS = prompt(12)
_PROCESSORS = "vllm.v1.worker.gpu.sample.logits_processor:LogitsProcessor"


def echoing_processor():
    """Forces the token that came `extra_args["back"]` tokens ago, from vLLM's tables and the step's drafts."""

    class Echo(patching.find(_PROCESSORS)):
        def __init__(self, vllm_config, req_states):
            self.states = req_states
            self.distances = {}

        def add_request(self, req_idx, sampling_params):
            self.distances[req_idx] = (sampling_params.extra_args or {}).get("back")
            return self.distances[req_idx] is not None

        def apply(self, logits, ctx):
            for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
                if back := self.distances[slot]:
                    drafts = ctx.input_ids[row + 1 - ctx.expanded_local_pos[row] : row + 1]
                    tokens = torch.cat([self.states.all_token_ids.gpu[slot, : self.states.total_len.gpu[slot]], drafts])
                    assert len(tokens) == ctx.pos[row] + 1
                    logits[row, tokens[-back]] += 1000
            return logits

    return Echo


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}])
def test_a_custom_processor_beside_a_request_that_it_declines(tiny, drafts):
    from vllm import SamplingParams

    if not patching.exists(_PROCESSORS):
        pytest.skip("ATOM refuses custom processors in this vLLM")
    options = {"logits_processors": [echoing_processor()], "speculative_config": drafts and dict(drafts)}
    params = [SamplingParams(temperature=0, max_tokens=15, extra_args=extra) for extra in ({"back": 3}, None)]
    with engine(tiny("llama"), skip_tokenizer_init=True, **options) as llm:
        echoed, plain = tokens_of(llm.generate([{"prompt_token_ids": IDS}] * 2, params, use_tqdm=False))
    assert echoed == IDS[-3:] * 5
    assert [plain] == reference.greedy(tiny("llama"), [IDS], 15)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logits"])
def test_what_logprobs_report(tiny, mode):
    from vllm import SamplingParams

    warm = {"temperature": 0.5, "top_k": 4, "max_tokens": 9, "seed": 1}
    params = [SamplingParams(**warm, **asked) for asked in ({"logprobs": -1}, {"logprob_token_ids": [7, 3]}, {})]
    with engine(tiny("llama"), skip_tokenizer_init=True, logprobs_mode=mode, max_logprobs=-1) as llm:
        outputs = llm.generate([{"prompt_token_ids": IDS}] * 3, params, use_tqdm=False)
    whole, listed, silent = (output.outputs[0] for output in outputs)
    assert whole.token_ids == listed.token_ids == silent.token_ids
    assert silent.logprobs is None
    logits = reference.logits(tiny("llama"), IDS + list(whole.token_ids))[len(IDS) - 1 : -1]
    processed = (logits / 0.5).where(logits >= logits.topk(4).values[:, -1:], -torch.inf)
    expected = logits.log_softmax(1) if mode == "raw_logprobs" else processed
    actual = torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in whole.logprobs])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for row, token, scores in zip(listed.logprobs, listed.token_ids, expected, strict=True):
        assert {one: entry.logprob for one, entry in row.items()} == pytest.approx(
            {one: float(scores[one]) for one in (token, 7, 3)}, abs=1e-4
        )


def test_a_thinking_budget_forces_the_end_of_reasoning(tiny, tmp_path):
    from vllm.config import ReasoningConfig

    folder = letters.with_tokenizer(tiny("llama"), tmp_path)
    reasoning = ReasoningConfig(reasoning_start_str="ab", reasoning_end_str="yz")
    sampling = {"temperature": 0, "max_tokens": 8, "allowed_token_ids": [5]}
    with engine(folder, reasoning_config=reasoning) as llm:
        assert tokens_of(generate(llm, [[9, 0, 1]], thinking_token_budget=3, **sampling)) == [
            [5, 5, 5, 24, 25, 5, 5, 5]
        ]
        assert tokens_of(generate(llm, [[9, 0, 1]], **sampling)) == [[5] * 8]


def test_the_users_own_scheduler_keeps_its_methods(tiny):
    from vllm.v1.core.sched.scheduler import Scheduler

    sizes = []

    class Counting(Scheduler):
        def schedule(self, *args, **kwargs):
            output = super().schedule(*args, **kwargs)
            sizes.append(output.total_num_scheduled_tokens)
            return output

    with engine(tiny("llama"), skip_tokenizer_init=True, scheduler_cls=Counting) as llm:
        tokens = tokens_of(generate(llm, [IDS], temperature=0, max_tokens=60))
    assert tokens == reference.greedy(tiny("llama"), [IDS], 60)
    assert sizes[0] == len(IDS)
    assert len(sizes) < 60, "there was no burst"


def test_the_profiler_writes_a_trace(tiny, tmp_path):
    config = {"profiler": "torch", "torch_profiler_dir": str(tmp_path)}
    with engine(tiny("llama"), skip_tokenizer_init=True, profiler_config=config) as llm:
        llm.start_profile()
        generate(llm, [IDS], max_tokens=2)
        llm.stop_profile()
    assert list(tmp_path.glob("*trace*"))
