import contextlib
import gc
import os
from unittest import mock

from tests.support.models.checkpoints import prompt

SERVER_FLAGS = (
    "--served-model-name",
    "model",
    "--dtype",
    "float32",
    "--skip-tokenizer-init",
    "--kv-cache-memory-bytes",
    64 << 20,
)


@contextlib.contextmanager
def _frozen_heap():
    """vLLM collects garbage seven times for an engine. Walking its imports each time would be most of a test."""
    gc.collect()
    gc.freeze()
    with mock.patch.object(gc, "freeze"), mock.patch.object(gc, "unfreeze"):
        yield


@contextlib.contextmanager
def engine(model, in_process=True, **options):
    """A real engine inside this process, so that tests can look at it and pay for vLLM's imports once."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 64 << 20}
    with _frozen_heap():
        apart = "0" if in_process else "1"
        with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING=apart, VLLM_WORKER_MULTIPROC_METHOD="fork"):
            llm = LLM(str(model), **defaults | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def generate(llm, prompts, **sampling):
    from vllm import SamplingParams

    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(**sampling), use_tqdm=False)


def tokens_of(outputs):
    return [list(completion.token_ids) for output in outputs for completion in output.outputs]


def metric(llm, name):
    return sum(item.value for item in llm.get_metrics() if item.name == name)


def complete(client, token_ids, max_tokens):
    """Greedy tokens from a server that was started with SERVER_FLAGS."""
    options = {"temperature": 0, "max_tokens": max_tokens, "extra_body": {"return_token_ids": True}}
    return client.completions.create(model="model", prompt=token_ids, **options).choices[0].token_ids


PROMPTS = [prompt(length, seed=length) for length in (1, 9, 70, 33)]
