"""Dynamic RoPE and LongRoPE with vLLM's default length, and with its streamed input."""

import asyncio

import pytest

from tests.support.models import long_context
from tests.support.models.long_context import CONTEXT, NEW_TOKENS, ORIGINAL, TEXT

# Prompts are cut, and the cache cannot hold all requests at once.
_OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": CONTEXT,
    "block_size": 16,
    "num_gpu_blocks_override": 16,
    "max_num_batched_tokens": 40,
    "max_num_seqs": 8,
    "disable_log_stats": False,
}
_GREEDY = {"temperature": 0, "logprobs": 0, "max_tokens": NEW_TOKENS}


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_the_original_length_is_the_default(tmp_path, kind):
    from vllm import EngineArgs

    arguments = EngineArgs(model=str(long_context.save(kind, tmp_path)), skip_tokenizer_init=True)
    assert arguments.create_engine_config().model_config.max_model_len == ORIGINAL


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_prompt_that_is_streamed_across_the_original_length(tmp_path, kind):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    from atom_vllm import compat

    if not compat.bounds_streamed_input():
        pytest.skip("ATOM refuses streamed input in this vLLM")
    folder = long_context.save(kind, tmp_path)
    ends = [20, 40, 60, 80]

    async def pieces():
        for end in ends:
            yield StreamingInput({"prompt_token_ids": TEXT[end - 20 : end]})

    async def answers():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder), dtype="float32", **_OPTIONS))
        sampling = SamplingParams(**_GREEDY | {"max_tokens": 1}, output_kind=RequestOutputKind.DELTA)
        try:
            return [output.outputs[0] async for output in llm.generate(pieces(), sampling, "streamed")]
        finally:
            llm.shutdown()

    chosen = [pair for new in asyncio.run(answers()) for pair in zip(new.token_ids, new.logprobs or (), strict=True)]
    for end, (token, logprobs) in zip(ends, chosen, strict=True):
        long_context.assert_answer(folder, TEXT[:end], [token], [logprobs[token].logprob], max_tokens=1)
