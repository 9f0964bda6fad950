import contextlib
import multiprocessing
import os
import tempfile
from unittest import mock

import torch

from tests import servers


@contextlib.contextmanager
def engine(model, **options):
    """A real engine. Its processes fork from this one, so that SGLang is imported once. The server's are spawned."""
    import sglang
    from sglang.srt.plugins import load_plugins

    # ATOM sets a variable once, which the end of the block below would take back.
    load_plugins()
    defaults = {"dtype": "float32", "context_length": 256, "max_total_tokens": 2048, "skip_tokenizer_init": True}
    multiprocessing.set_start_method("spawn" if torch.cuda.is_available() else "fork", force=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{folder}/rendezvous"),
        mock.patch.object(multiprocessing, "set_start_method"),
    ):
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
