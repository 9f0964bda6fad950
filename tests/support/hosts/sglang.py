"""The driver of SGLang."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from fastapi import HTTPException
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput

from tests.support import servers
from tests.support.hosts import interface
from tests.support.hosts.interface import Counts, Output
from tests.support.sglang import engines

OPTIONS = {
    "context_length": "context_length",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
    "language_model_only": "language_model_only",
    "load_format": "load_format",
    "model_impl": "model_impl",
    "page_size": "page_size",
    "quantization": "quantization",
    "step_tokens": "chunked_prefill_size",
    "tp": "tp_size",
    "trust_remote_code": "trust_remote_code",
}
TINY_FLAGS = ("--dtype", "float32", "--skip-tokenizer-init")
RequestError = ValueError
ComputeError = HTTPException

_ALGORITHMS = {"mtp": "NEXTN", "eagle3": "EAGLE3", "draft_model": "STANDALONE", "ngram": "NGRAM"}
_SAMPLING = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}


@contextlib.contextmanager
def engine(
    model, *, tokenizer=False, overrides=None, drafts=None, loras=None, disk=None, vllm=None, sglang=None, **options
):
    arguments = {OPTIONS[name]: value for name, value in options.items()}
    arguments["skip_tokenizer_init"] = not tokenizer
    if overrides:
        arguments["json_model_override_args"] = json.dumps(overrides)
    if drafts:
        arguments["speculative_algorithm"] = _ALGORITHMS[drafts.method]
        arguments["speculative_draft_model_path"] = drafts.model and str(drafts.model)
        arguments["speculative_num_draft_tokens"] = drafts.count + 1
    if loras:
        arguments["lora_paths"] = [f"{name}={folder}" for name, folder in loras.items()]
    if disk:
        extra = {"file_storage_path": str(disk.root), "max_size": disk.max_bytes, "prefetch_threshold": 1}
        arguments |= {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
        arguments["hicache_storage_backend_extra_config"] = json.dumps(extra)
    with engines.engine(model, **arguments | (sglang or {})) as native:
        yield Engine(native, drafts.count if drafts else 0, loras or ())


def serve_command(model, *flags):
    return [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model, *flags]


def server(model, *flags, log, **variables):
    return servers.server("sglang", "--model-path", model, *flags, log=log, ready="ready to roll", **variables)


def complete(client, token_ids, max_tokens):
    body = {"input_ids": token_ids, "sampling_params": _sampling_params(max_tokens)}
    return client.post(str(client.base_url.join("/generate")), cast_to=object, body=body)["output_ids"]


def _sampling_params(max_tokens, **sampling):
    if "logit_bias" in sampling:
        sampling["logit_bias"] = {str(token): bias for token, bias in sampling["logit_bias"].items()}
    renamed = {_SAMPLING.get(name, name): value for name, value in sampling.items()}
    return {"temperature": 0, "max_new_tokens": max_tokens} | renamed


def _logprobs(info, side, first):
    """Those of the tokens, and their alternatives."""
    chosen = info.get(f"{side}_token_logprobs") or []
    rows = info.get(f"{side}_top_logprobs") or []
    alternatives = [{token: logprob for logprob, token, _ in row} for row in rows[first:]]
    return [logprob for logprob, *_ in chosen[first:]], alternatives


class Engine(interface.Engine):
    def __init__(self, native, num_drafts, lora_names):
        super().__init__(native)
        self._manager = native.tokenizer_manager
        self._num_drafts = num_drafts
        self._lora_names = set(lora_names)
        self._infos = []

    def _output(self, answer):
        info = answer["meta_info"]
        self._infos.append(info)
        return Output(
            answer["output_ids"],
            answer.get("text", ""),
            info["prompt_tokens"],
            info["cached_tokens"],
            *_logprobs(info, "output", first=0),
            *_logprobs(info, "input", first=1),
            native=answer,
        )

    def _ask(self, request):
        """For requests that SGLang's Python API has no arguments for."""
        return self.native.loop.run_until_complete(anext(self._manager.generate_request(request, None)))

    def generate(self, prompts, max_tokens, *, logprobs=None, prompt_logprobs=None, loras=None, salt=None, **sampling):
        request = {"input_ids": prompts}
        if logprobs is not None or prompt_logprobs is not None:
            request |= {"return_logprob": True, "top_logprobs_num": max(logprobs or 0, prompt_logprobs or 0)}
        if prompt_logprobs is not None:
            request["logprob_start_len"] = 0
        if "logprob_token_ids" in sampling:
            request["token_ids_logprob"] = sampling.pop("logprob_token_ids")
        if loras:
            request["lora_path"] = loras
        request["sampling_params"] = _sampling_params(max_tokens, **sampling)
        if salt:
            (request["input_ids"],) = prompts
            return [self._output(self._ask(GenerateReqInput(**request, extra_key=salt)))]
        return [self._output(answer) for answer in self.native.generate(**request)]

    def chat(self, messages, max_tokens, **sampling):
        text = self._manager.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        return self._output(
            self.native.generate(text, _sampling_params(max_tokens, **sampling), image_data=urls or None)
        )

    def embed(self, inputs):
        is_text = isinstance(inputs[0], str)
        answers = self.native.encode(inputs) if is_text else self._ask(EmbeddingReqInput(input_ids=inputs))
        return torch.tensor([answer["embedding"] for answer in answers]).view(len(inputs), -1)

    def classify(self, inputs, loras=None):
        answers = self._ask(EmbeddingReqInput(input_ids=inputs, lora_path=loras))
        return torch.tensor([answer["embedding"] for answer in answers]).view(len(inputs), -1)

    def classify_tokens(self, inputs, loras=None):
        given = {"text" if isinstance(inputs[0], str) else "input_ids": inputs}
        return [torch.tensor(answer["embedding"]) for answer in self._ask(EmbeddingReqInput(**given, lora_path=loras))]

    def score(self, query, documents):
        return [answer["embedding"] for answer in self.native.rerank([[query, text] for text in documents])]

    def load_lora(self, name, folder):
        if name in self._lora_names:
            assert self.native.unload_lora_adapter(name).success
        result = self.native.load_lora_adapter(name, str(folder))
        if not result.success:
            raise RequestError(result.error_message)
        self._lora_names.add(name)

    def reset_prefix_cache(self):
        return self.native.flush_cache().success

    def forget(self):
        servers.wait_until(self.reset_prefix_cache, 60)

    def counts(self):
        """SGLang counts steps and not drafts, so here each step counts with all the drafts that it may have."""
        preemptions = sum(info["num_retractions"] for info in self._infos)
        if not self._num_drafts:
            return Counts(preemptions)
        steps = sum(info.get("spec_verify_ct", 0) for info in self._infos)
        after_the_first = sum(info["completion_tokens"] - 1 for info in self._infos)
        return Counts(preemptions, steps * self._num_drafts, after_the_first - steps)

    @property
    def dtype(self):
        return self._manager.model_config.dtype

    @property
    def context_length(self):
        return self._manager.model_config.context_len

    @property
    def longest_input(self):
        return self._manager.model_config.atom_longest_input

    @property
    def served_name(self):
        return self._manager.served_model_name

    @property
    def has_drafter(self):
        return self._manager.model_config.atom_speculation is not None

    @property
    def on_transformers(self):
        return self._manager.model_config.atom_on_transformers
