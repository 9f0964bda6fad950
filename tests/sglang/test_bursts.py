"""A burst gives what steps of one token give."""

import contextlib

import numpy as np
import pytest

from atom_core.decoding import loop
from tests.support.models import letters, reference
from tests.support.models.checkpoints import prompt
from tests.support.sglang.engines import call, engine, generate, together, tokens_of

pytestmark = pytest.mark.every_version

PROMPT = prompt(9)
STEPWISE = "stepwise"
SAMPLED = {"temperature": 3, "sampling_seed": 5, "repetition_penalty": 1.3, "ignore_eos": True, "max_new_tokens": 40}
REPORTS = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [3, 7], "return_hidden_states": True}


@contextlib.contextmanager
def bursting(model, **options):
    """Its bursts end by their counts, and never by the clock. The request called STEPWISE gets none."""
    from atom_sglang.translation import bursts

    def borrow(self, batch, original=bursts.Bursts.borrow):
        if batch.reqs[0].rid != STEPWISE:
            original(self, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "BURST_SECONDS", 1e6)
        patch.setattr(bursts, "BURST_SECONDS", 1e6)
        patch.setattr(bursts.Bursts, "borrow", borrow)
        with engine(model, enable_custom_logit_processor=True, enable_return_hidden_states=True, **options) as llm:
            generate(llm, [[1]], 4, ignore_eos=True)  # the first burst is short
            yield llm


def assert_as_stepwise(llm, ids, **sampling):
    """Returns the answer."""
    (expected,) = together(llm, call(ids, REPORTS | {"rid": STEPWISE}, **sampling))
    (output,) = together(llm, call(ids, REPORTS, **sampling))
    assert (output["text"], output["output_ids"]) == (expected["text"], expected["output_ids"])
    info = output["meta_info"]
    expected_info = expected["meta_info"]
    assert info.keys() == expected_info.keys()
    for key in ("finish_reason", "completion_tokens"):
        assert info[key] == expected_info[key]
    for key in ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"):
        ours, theirs = (np.array(one[key], object)[..., :2].astype(float) for one in (info, expected_info))
        assert len(ours) == info["completion_tokens"]
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    np.testing.assert_allclose(np.vstack(info["hidden_states"]), np.vstack(expected_info["hidden_states"]), atol=1e-4)
    return output


class TestOneEngine:
    @pytest.fixture(scope="class")
    def llm(self, tiny, tmp_path_factory):
        folder = letters.with_tokenizer(tiny("llama"), tmp_path_factory.mktemp("model"))
        with bursting(folder, skip_tokenizer_init=False, page_size=4, context_length=64) as llm:
            yield llm

    def test_a_stream_gets_bursts_and_no_word_of_speculation(self, llm):
        pieces = list(llm.generate(**call(PROMPT, {"stream": True}, **SAMPLED)))
        assert len(pieces) <= 2
        assert pieces[-1]["meta_info"]["completion_tokens"] == 40
        assert not [key for key in pieces[-1]["meta_info"] if key.startswith("spec_")]
        assert llm.get_server_info()["speculative_algorithm"] is None

    def test_whatever_ends_a_request_inside_a_burst(self, llm):
        rules = SAMPLED | {"logit_bias": dict.fromkeys(map(str, range(26)), 100)}
        whole = assert_as_stepwise(llm, PROMPT, **rules)
        text = whole["text"]
        for end in (
            {"stop": [text[20:23], text[9:12]]},  # the earlier one in the text counts
            {"stop_regex": f"{text[14]}.{text[16]}$"},
            {"stop_token_ids": whole["output_ids"][12:13], "ignore_eos": False},
            {"max_new_tokens": 7},
        ):
            assert 1 < len(assert_as_stepwise(llm, PROMPT, **rules | end)["output_ids"]) < 20

    @pytest.mark.parametrize("ignore_eos", [False, True])
    def test_a_grammar_ends_inside_a_burst(self, llm, ignore_eos):
        rules = SAMPLED | {"regex": letters.PATTERN, "ignore_eos": ignore_eos}
        assert len(list(llm.generate(**call(PROMPT, {"stream": True}, **rules)))) <= 3
        output = assert_as_stepwise(llm, PROMPT, **rules)
        assert output["output_ids"][12] == letters.END
        beside_another, _ = together(llm, call(PROMPT, **rules), call(prompt(5), **SAMPLED))
        assert beside_another["output_ids"] == output["output_ids"]

    def test_a_logit_processor_sees_each_token_so_far(self, llm):
        from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

        class Counting(CustomLogitProcessor):
            def __call__(self, logits, custom_param_list):
                logits[0, len(custom_param_list[0]["__req__"].output_ids)] += 1000
                return logits

        (output,) = generate(llm, [PROMPT], 20, {"custom_logit_processor": Counting.to_str()}, custom_params={})
        assert output["output_ids"] == list(range(20))

    def test_the_context_length_ends_a_burst(self, llm):
        output = assert_as_stepwise(llm, prompt(50), **SAMPLED | {"max_new_tokens": None})
        assert output["meta_info"]["finish_reason"]["type"] == "length"


@pytest.mark.parametrize(("name", "page_size"), [("llama", 1), ("gpt-oss", 4)])
def test_bursts_fill_the_cache_with_no_retraction(tiny, name, page_size):
    prompts = [prompt(8, seed) for seed in range(3)]
    tight = {"context_length": 64, "max_total_tokens": 3 * 48, "schedule_conservativeness": 0.01}
    with bursting(tiny(name), page_size=page_size, swa_full_tokens_ratio=1.0, **tight) as llm:
        outputs = generate(llm, prompts, 40)
        assert llm.flush_cache().success
    assert tokens_of(outputs) == reference.greedy(tiny(name), prompts, 40)
    assert not any(output["meta_info"]["num_retractions"] for output in outputs)


def test_a_hybrid_keeps_its_state_at_a_stop_string(tiny, tmp_path):
    folder = letters.with_tokenizer(tiny("qwen3-next"), tmp_path)
    rules = SAMPLED | {"logit_bias": dict.fromkeys(map(str, range(26)), 100)}
    with bursting(folder, skip_tokenizer_init=False) as llm:
        (whole,) = generate(llm, [PROMPT], 40, **rules)
        llm.flush_cache()
        (stopped,) = generate(llm, [PROMPT], 40, stop=whole["text"][9:12], **rules)
        next_turn = [*PROMPT, *stopped["output_ids"], 3, 4]
        (output,) = generate(llm, [next_turn], 8, ignore_eos=True)
    assert output["meta_info"]["cached_tokens"] > len(PROMPT)
    assert tokens_of([output]) == reference.greedy(tiny("qwen3-next"), [next_turn], 8)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
def test_the_masks_of_other_grammar_backends(tiny, tmp_path, backend):
    folder = letters.with_tokenizer(tiny("llama"), tmp_path)
    with bursting(folder, skip_tokenizer_init=False, grammar_backend=backend) as llm:
        outputs = generate(llm, [PROMPT], 30, regex=letters.PATTERN)
    assert tokens_of(outputs) == [letters.greedy(tiny("llama"), PROMPT)]


@pytest.mark.slow
def test_the_prefill_delayer_and_logprobs_before_the_temperature(tiny, monkeypatch):
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    with engine(tiny("llama"), enable_prefill_delayer=True) as llm:
        (output,) = generate(llm, [PROMPT], 8, {"return_logprob": True}, temperature=3, logit_bias={7: 2})
    tokens = output["output_ids"]
    scores = reference.logits(tiny("llama"), PROMPT + tokens)[len(PROMPT) - 1 : -1].clone()
    scores[:, 7] += 2
    logprobs = [entry[0] for entry in output["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(scores.log_softmax(-1)[range(8), tokens].tolist(), abs=1e-4)
