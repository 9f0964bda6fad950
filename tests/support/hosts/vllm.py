"""The driver of vLLM."""

import contextlib
import sys
from pathlib import Path

from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from atom_vllm.failures import FailedRequestsError
from tests.support import servers
from tests.support.hosts import interface
from tests.support.hosts.interface import Counts, Output
from tests.support.vllm import connectors, engines

OPTIONS = {
    "context_length": "max_model_len",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
    "language_model_only": "language_model_only",
    "load_format": "load_format",
    "model_impl": "model_impl",
    "page_size": "block_size",
    "quantization": "quantization",
    "step_tokens": "max_num_batched_tokens",
    "tp": "tensor_parallel_size",
    "trust_remote_code": "trust_remote_code",
}
TINY_FLAGS = engines.SERVER_FLAGS
RequestError = VLLMValidationError
ComputeError = FailedRequestsError
complete = engines.complete

_METRICS = ("num_preemptions", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
_GRAMMARS = {"regex": "regex", "json_schema": "json"}


@contextlib.contextmanager
def engine(
    model, *, tokenizer=False, overrides=None, drafts=None, loras=None, disk=None, vllm=None, sglang=None, **options
):
    own = dict(vllm or {})
    arguments = {OPTIONS[name]: value for name, value in options.items()}
    arguments |= {"skip_tokenizer_init": not tokenizer, "disable_log_stats": False}
    if "step_tokens" in options:
        arguments["max_num_seqs"] = 8  # a step must have room for a token of each
    if overrides:
        arguments["hf_overrides"] = overrides
    if drafts:
        config = {"method": drafts.method, "num_speculative_tokens": drafts.count}
        if drafts.model:
            config["model"] = str(drafts.model)
        arguments["speculative_config"] = config | own.pop("speculative_config", {})
    if loras:
        arguments |= {"enable_lora": True, "max_loras": 2}
    if disk:
        arguments["kv_transfer_config"] = connectors.on_disk(disk.root, max_bytes=disk.max_bytes)
    with engines.engine(model, **arguments | own) as native:
        started = Engine(native)
        for name, folder in (loras or {}).items():
            started.load_lora(name, folder)
        yield started


def serve_command(model, *flags):
    return [Path(sys.executable).with_name("vllm"), "serve", model, *flags]


def server(model, *flags, log, **variables):
    return servers.server("vllm", model, *flags, log=log, ready="Application startup complete", **variables)


def _sampling_params(max_tokens, **sampling):
    grammar = {own: sampling.pop(name) for name, own in _GRAMMARS.items() if name in sampling}
    if grammar:
        sampling["structured_outputs"] = StructuredOutputsParams(**grammar)
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens} | sampling)


def _prompts(inputs, **fields):
    return [one if isinstance(one, str) else {"prompt_token_ids": one, **fields} for one in inputs]


def _logprobs(rows, tokens):
    """Those of the tokens, and all that were reported."""
    if not rows:
        return [], []
    reported = [{token: entry.logprob for token, entry in row.items()} for row in rows]
    return [row[token] for row, token in zip(reported, tokens, strict=True)], reported


def _output(request, completion):
    tokens = list(completion.token_ids)
    return Output(
        tokens,
        completion.text,
        len(request.prompt_token_ids),
        request.num_cached_tokens,
        *_logprobs(completion.logprobs, tokens),
        *_logprobs((request.prompt_logprobs or [])[1:], request.prompt_token_ids[1:]),
        native=request,
    )


class Engine(interface.Engine):
    def __init__(self, native):
        super().__init__(native)
        self._loras = {}
        self._config = native.llm_engine.model_config

    def generate(self, prompts, max_tokens, *, loras=None, salt=None, **sampling):
        requests = self.native.generate(
            _prompts(prompts, **{"cache_salt": salt} if salt else {}),
            _sampling_params(max_tokens, **sampling),
            lora_request=self._lora_requests(loras),
            use_tqdm=False,
        )
        return [_output(request, completion) for request in requests for completion in request.outputs]

    def chat(self, messages, max_tokens, **sampling):
        (request,) = self.native.chat(messages, _sampling_params(max_tokens, **sampling), use_tqdm=False)
        return _output(request, *request.outputs)

    def embed(self, inputs):
        return [output.outputs.embedding for output in self.native.embed(_prompts(inputs), use_tqdm=False)]

    def classify(self, inputs, loras=None):
        raw = PoolingParams(use_activation=False)
        outputs = self.native.classify(
            _prompts(inputs), pooling_params=raw, lora_request=self._lora_requests(loras), use_tqdm=False
        )
        return [output.outputs.probs for output in outputs]

    def classify_tokens(self, inputs, loras=None):
        options = {"pooling_params": PoolingParams(use_activation=False), "lora_request": self._lora_requests(loras)}
        outputs = self.native.encode(_prompts(inputs), pooling_task="token_classify", use_tqdm=False, **options)
        return [output.outputs.data for output in outputs]

    def score(self, query, documents):
        return [output.outputs.score for output in self.native.score(query, documents, use_tqdm=False)]

    def load_lora(self, name, folder):
        """vLLM reads the folder when a request names it. A name keeps its number."""
        number = self._loras[name].lora_int_id if name in self._loras else len(self._loras) + 1
        self._loras[name] = LoRARequest(name, number, str(folder))

    def _lora_requests(self, names):
        return names and [name and self._loras[name] for name in names]

    def reset_prefix_cache(self):
        return self.native.reset_prefix_cache()

    def forget(self):
        connectors.forget(self.native)

    def counts(self):
        return Counts(*(engines.metric(self.native, f"vllm:{name}") for name in _METRICS))

    @property
    def dtype(self):
        return self._config.dtype

    @property
    def context_length(self):
        return self._config.max_model_len

    longest_input = context_length

    @property
    def served_name(self):
        return self._config.served_model_name

    @property
    def has_drafter(self):
        return all(self.native.apply_model(lambda model: model.speculator is not None))

    @property
    def on_transformers(self):
        (answer,) = self.native.apply_model(lambda model: model.core.on_transformers)
        return answer
