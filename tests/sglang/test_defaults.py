"""What users get with no flags: bfloat16, and the integer kernels for 4-bit weights."""

import pytest

from tests.support.hosts import defaults
from tests.support.sglang.engines import engine, generate


@pytest.mark.every_version
@pytest.mark.parametrize("case", defaults.ERROR_FACTORS)
def test_the_default_dtype_is_near_transformers(tmp_path, case):
    folder, dequantized = defaults.save(case, tmp_path)
    with engine(folder, dtype="auto") as llm:
        outputs = generate(llm, defaults.PROMPTS, defaults.NEW_TOKENS, {"return_logprob": True, "logprob_start_len": 0})
    answers = []
    for output in outputs:
        entries = output["meta_info"]["input_token_logprobs"][1:] + output["meta_info"]["output_token_logprobs"]
        answers.append((output["output_ids"], [entry[0] for entry in entries]))
    defaults.assert_near_transformers(case, dequantized, answers)
