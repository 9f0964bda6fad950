"""Hidden states, penalties and logprobs do not depend on chunks, hits, retraction or the size of a step."""

import os

import pytest
import torch

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime import budget
from tests.support.models import letters, reference
from tests.support.models.checkpoints import VOCABULARY, prompt
from tests.support.sglang.engines import call, engine, generate, together

pytestmark = pytest.mark.every_version

ROWS = 10
CROWD = [prompt(20 + 5 * index, seed=index) for index in range(8)]


@pytest.fixture(scope="module")
def rows_seen(tmp_path_factory):
    """A file with the number of rows of each call for logits."""
    return tmp_path_factory.mktemp("logits") / "rows"


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["plain", "mixed"])
def llm(request, tiny, rows_seen, tmp_path_factory):
    folder = letters.with_tokenizer(tiny("llama"), tmp_path_factory.mktemp("model"))
    compute = LanguageModel.logits

    def logits(model, hidden):
        with rows_seen.open("a") as file:
            print(len(hidden), file=file)
        return compute(model, hidden)

    tight = {"context_length": 128, "max_total_tokens": 200, "schedule_conservativeness": 0.01}
    options = {"chunked_prefill_size": 24, "enable_mixed_chunk": request.param, "enable_return_hidden_states": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "_LOGIT_BYTES", 4 * VOCABULARY * ROWS)
        patch.setattr(LanguageModel, "logits", logits)
        with engine(folder, skip_tokenizer_init=False, **tight, **options) as llm:
            yield llm


def retractions(outputs):
    return sum(output["meta_info"]["num_retractions"] for output in outputs)


def test_hidden_states_are_those_of_every_token(llm, tiny):
    generate(llm, CROWD[-1:], 1)  # for a radix hit
    outputs = generate(llm, CROWD[::-1], 64, {"return_hidden_states": True})
    assert retractions(outputs)
    for ids, output in zip(CROWD[::-1], outputs, strict=True):
        with torch.inference_mode():
            expected = reference.load(tiny("llama")).model(torch.tensor([ids + output["output_ids"][:-1]]))
        of_prompt, *of_output = output["meta_info"]["hidden_states"]
        assert len(of_prompt) == len(ids)
        torch.testing.assert_close(torch.tensor(of_prompt + of_output), expected[0][0], atol=1e-4, rtol=0)


def test_penalties_count_every_generated_token(llm, tiny):
    # Without the penalties, these biases would repeat a few tokens.
    bias = {7: 9.0, 8: 8.0, 9: 7.0}
    rules = {"frequency_penalty": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": bias}
    outputs = generate(llm, CROWD, 64, **rules)
    assert retractions(outputs)
    for ids, output in zip(CROWD, outputs, strict=True):
        tokens = torch.tensor(output["output_ids"])
        rows = reference.logits(tiny("llama"), ids + output["output_ids"])[len(ids) - 1 : -1]
        for step, row in enumerate(rows):
            counts = tokens[:step].bincount(minlength=VOCABULARY)
            scores = row - 0.7 * counts - 0.5 * (counts > 0)
            scores = torch.minimum(scores / 1.3, scores * 1.3).where(counts > 0, scores)
            scores[list(bias)] += torch.tensor(list(bias.values()))
            assert scores.argmax() == tokens[step]


def test_min_tokens_is_exact(llm):
    (output,) = together(llm, call([1, 2], min_new_tokens=5, stop_token_ids=[7], logit_bias={7: 100}))
    assert output["output_ids"].index(7) == 5


def test_logits_come_in_bounded_pieces(llm, tiny, rows_seen):
    os.truncate(rows_seen, 0)
    outputs = generate(llm, CROWD[:3], 1, {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2})
    assert len(generate(llm, [[1, 2]], 3, n=3 * ROWS, temperature=1)) == 3 * ROWS
    assert max(map(int, rows_seen.read_text().split())) == ROWS
    for ids, output in zip(CROWD, outputs, strict=False):
        rows = reference.logits(tiny("llama"), ids).log_softmax(-1)[:-1]
        chosen = [entry[0] for entry in output["meta_info"]["input_token_logprobs"][1:]]
        assert chosen == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=1e-4)
        top = [[entry[0] for entry in row] for row in output["meta_info"]["input_top_logprobs"][1:]]
        torch.testing.assert_close(torch.tensor(top), rows.topk(2).values, atol=1e-4, rtol=0)
