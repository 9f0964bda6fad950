import asyncio
import contextlib
import multiprocessing
from unittest import mock

import torch

from tests.support import servers


@contextlib.contextmanager
def engine(model, **options):
    """A real engine. Its processes fork from this one, so that SGLang is imported once."""
    import sglang
    from sglang.srt.plugins import load_plugins

    load_plugins()
    defaults = {"dtype": "float32", "context_length": 256, "max_total_tokens": 2048, "skip_tokenizer_init": True}
    multiprocessing.set_start_method("spawn" if torch.cuda.is_available() else "fork", force=True)
    with mock.patch.object(multiprocessing, "set_start_method"):
        started = sglang.Engine(model_path=str(model), port=servers.free_port(), **defaults | options)
        try:
            yield started
        finally:
            started.shutdown()


def generate(llm, prompts, max_tokens, request=None, **sampling):
    sampling = {"temperature": 0, "max_new_tokens": max_tokens} | sampling
    return llm.generate(input_ids=prompts, sampling_params=sampling, **request or {})


def tokens_of(outputs):
    return [output["output_ids"] for output in outputs]


def together(llm, *calls):
    """What each call of `async_generate` returns or raises, when all run at once."""

    async def run():
        return await asyncio.gather(*(llm.async_generate(**call) for call in calls), return_exceptions=True)

    return llm.loop.run_until_complete(run())


def call(ids, request=None, **sampling):
    return {"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": 12} | sampling, **(request or {})}
