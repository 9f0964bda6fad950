"""One request cannot exhaust the memory."""

import pytest
import torch

from atom_core.decoding.prompt_logprobs import PROMPT_ROWS
from atom_core.models.base.language_model import LanguageModel
from tests.support.models import checkpoints, reference
from tests.support.vllm.engines import engine, generate


@pytest.mark.every_version
def test_a_prompts_logits_come_in_pieces_and_its_size_is_limited(tiny, monkeypatch):
    from vllm.exceptions import VLLMValidationError

    rows = []
    logits = LanguageModel.logits
    monkeypatch.setattr(
        LanguageModel, "logits", lambda model, hidden: rows.append(len(hidden)) or logits(model, hidden)
    )
    prompt = checkpoints.prompt(230)
    with engine(tiny("llama"), skip_tokenizer_init=True) as llm:
        (output,) = generate(llm, [prompt], max_tokens=1, prompt_logprobs=3)
        with pytest.raises(VLLMValidationError, match="at most 8388608 logprobs"):
            generate(llm, [prompt], n=2000, max_tokens=1, prompt_logprobs=20)
    assert max(rows) == PROMPT_ROWS
    actual = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    expected = reference.logits(tiny("llama"), prompt).log_softmax(-1)[range(len(actual)), prompt[1:]]
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=0)
