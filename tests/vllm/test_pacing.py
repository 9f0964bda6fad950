"""A long prompt beside a stream."""

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from tests.support.models import reference
from tests.support.models.checkpoints import prompt
from tests.support.vllm.engines import engine

pytestmark = pytest.mark.every_version


def steps_of_a_prompt(llm, folder, kind_of_other):
    """How many steps a prompt takes while another request decodes. That one gets a token in each."""
    steps = llm.llm_engine
    sampling = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, output_kind=kind_of_other)
    steps.add_request("other", {"prompt_token_ids": prompt(5)}, sampling)
    steps.step()
    long = prompt(200, seed=kind_of_other.value)
    once = SamplingParams(temperature=0, max_tokens=1, output_kind=RequestOutputKind.FINAL_ONLY)
    steps.add_request("long", {"prompt_token_ids": long}, once)
    count = 0
    outputs = {}
    while "long" not in outputs:
        outputs = {output.request_id: output for output in steps.step()}
        assert "other" in outputs or kind_of_other == RequestOutputKind.FINAL_ONLY
        count += 1
    assert [list(outputs["long"].outputs[0].token_ids)] == reference.greedy(folder, [long], 1)
    while steps.has_unfinished_requests():
        steps.step()
    return count


@pytest.mark.parametrize(
    ("options", "is_cut"),
    [
        ({}, True),
        ({"max_num_batched_tokens": 256}, False),
        pytest.param({"max_num_scheduled_tokens": 256}, False, marks=pytest.mark.slow),
        pytest.param({"long_prefill_token_threshold": 200}, False, marks=pytest.mark.slow),
    ],
)
def test_a_prompt_is_cut_for_a_stream_unless_the_user_sized_the_steps(tiny, options, is_cut):
    with engine(tiny("mistral"), skip_tokenizer_init=True, **options) as llm:
        assert (steps_of_a_prompt(llm, tiny("mistral"), RequestOutputKind.DELTA) > 1) == is_cut
        assert steps_of_a_prompt(llm, tiny("mistral"), RequestOutputKind.FINAL_ONLY) == 1
