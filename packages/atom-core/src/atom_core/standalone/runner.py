"""Greedy generation and logits, with no host."""

import contextlib
import logging
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate, shown_name
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG, GENERATION_CONFIG
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.forward import forward
from atom_core.decoding.loop import DecodeLoop, explain
from atom_core.decoding.request import Request, Work
from atom_core.errors import UnsupportedError, cannot_load
from atom_core.runtime.budget import logit_rows
from atom_core.runtime.sampling import Fault, Sampling
from atom_core.settings import Settings
from atom_core.standalone.pages import PagePool, page_size_for

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Runner:
    """Runs a checkpoint, from a folder, a GGUF file or a hub name, with no host.

    Threads and live streams take turns.
    `dtype` is that of the activations and the cache, by default the checkpoint's. Weights keep their stored type.
    `context_length` lets dynamic RoPE and LongRoPE go beyond their original context. It changes no answer within that.
    Logits that are not finite raise FloatingPointError, and a weight file that changes in use CheckpointError.
    A model that takes `audio` needs the features [bins, frames] of a recording for each prompt.
    """

    def __init__(self, model: str | Path, dtype: torch.dtype | None = None, *, context_length: int = 0) -> None:
        folder = locate(model, weights=False)
        config = Config.read(folder)
        device = "cuda" if Settings.from_environment().gpu and torch.cuda.is_available() else "cpu"
        # Never selected, so a Runner can share a process with any host.
        backbone = Backbone(device=device, images=False, context_length=context_length)
        self.model = backbone.build(config, dtype or declared_dtype(config))
        if self.model.context.task != "generate":
            raise cannot_load(
                f"{config.architectures[0]} embeds or classifies, and generates no text", "Serve it in vLLM or SGLang."
            )
        plan_load(self.model, locate(model)).bind(self.model.context.device)
        self.model.transcript_rules = self.model.transcript_rules_in(folder)
        self._stop_ids = _stop_ids(folder)
        self._lock = threading.Lock()
        self._bound_pool: PagePool | None = None
        kernels = self.model.context.kernels.describe()
        logger.info("Running %s as %s with the kernels %s", shown_name(folder), type(self.model).__name__, kernels)

    @torch.inference_mode()
    def logits(self, token_ids: Sequence[int], audio: Tensor | None = None) -> Tensor:
        """[tokens, vocabulary] in float32: the scores of the token after each one."""
        prompt = self._checked(token_ids)
        pool, (pages,) = self._allocate([len(prompt)])
        logits = torch.empty(len(prompt), self.model.vocab_size, dtype=torch.float32)
        request = Request(prompt, len(prompt), len(prompt), [np.asarray(pages)] * len(pool.groups))
        request.audio = self._checked_audio(audio)
        with self._using(pool):
            while request.num_computed < request.length:
                hidden = forward(self.model, pool.groups, [self._next_chunk(request)]).hidden
                for piece in hidden.split(logit_rows(self.model.vocab_size)):
                    rows = logits[request.num_computed : request.num_computed + len(piece)]
                    is_finite = rows.copy_(self.model.logits(piece)).isfinite().all(-1).tolist()
                    if not all(is_finite):
                        position = request.num_computed + is_finite.index(False)
                        raise self._no_token(f"position {position}", Fault.NOT_FINITE)
                    request.num_computed += len(piece)
        return logits

    def generate(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, audio: Sequence[Tensor] | None = None
    ) -> list[list[int]]:
        """Each prompt's greedy continuation. It ends after `max_tokens`, or with an end-of-sequence token."""
        _check_max_tokens(max_tokens)
        checked = {index: self._checked(prompt) for index, prompt in enumerate(prompts)}
        if audio is not None and len(audio) != len(checked):
            raise ValueError(f"There are {len(checked)} prompts for {len(audio)} recordings.")
        recordings = [self._checked_audio(None if audio is None else audio[index]) for index in checked]
        outputs: list[list[int]] = [[] for _ in checked]
        waiting = iter(checked.items())
        while batch := dict(islice(waiting, self.model.context.max_tokens)):
            for new_tokens in self._steps(batch, max_tokens, recordings):
                for index, tokens in new_tokens.items():
                    outputs[index] += tokens
        return outputs

    def stream(self, prompt: Sequence[int], max_tokens: int, audio: Tensor | None = None) -> Iterator[int]:
        """As `generate`, for one prompt and a token at a time. They are computed up to 50 ms ahead."""
        _check_max_tokens(max_tokens)
        steps = self._steps({0: self._checked(prompt)}, max_tokens, [self._checked_audio(audio)])
        return (token for new_tokens in steps for token in new_tokens[0])

    def _steps(
        self, prompts: Mapping[int, list[int]], max_tokens: int, audio: Sequence[Tensor | None]
    ) -> Iterator[dict[int, list[int]]]:
        """After each step, the new tokens of the prompts in it, under their keys."""
        if max_tokens == 0:
            return
        pool, page_ranges = self._allocate([len(prompt) + max_tokens for prompt in prompts.values()])
        # Each call has new caches, for which every size of a step with drafts would have to be recorded again.
        loop = DecodeLoop(self.model, pool.groups, may_draft=False)
        running = {
            index: Request(
                prompt,
                num_prompt_tokens=len(prompt),
                max_length=len(prompt) + max_tokens,
                pages=[np.asarray(pages)] * len(pool.groups),
                sampling=Sampling(),
                stop_tokens=self._stop_ids,
                audio=audio[index],
            )
            for (index, prompt), pages in zip(prompts.items(), page_ranges, strict=True)
        }
        while running:
            work = self._schedule(running)
            rope_lengths = {index: self._rope_length(running[index]) for index in work}
            with self._using(pool):
                outcomes = dict(zip(work, loop.step(list(work.values()), may_burst=True), strict=True))
            for index, outcome in outcomes.items():
                request = running[index]
                if outcome.fault:
                    raise self._no_token(f"prompt {index}", outcome.fault)
                if outcome.tokens and (outcome.tokens[-1] in self._stop_ids or request.length == request.max_length):
                    del running[index]
                elif self._rope_length(request) != rope_lengths[index]:
                    request.num_computed = 0
            yield {index: outcome.tokens for index, outcome in outcomes.items()}

    def _schedule(self, running: Mapping[int, Request]) -> dict[int, Work]:
        """A chunk of the first request that has a prompt to read, or else a decode of each."""
        for index, request in running.items():
            if request.num_computed < max(request.num_prompt_tokens, request.length - 1):
                return {index: self._next_chunk(request)}
        return {index: Work(request, 1) for index, request in running.items()}

    def _next_chunk(self, request: Request) -> Work:
        return Work(request, min(request.length - request.num_computed, self.model.context.max_tokens))

    @contextlib.contextmanager
    def _using(self, pool: PagePool) -> Iterator[None]:
        """The model has one set of buffers and of bound caches, so calls and live streams take turns."""
        with self._lock:
            if self._bound_pool is not pool:
                pool.bind()
                self._bound_pool = pool
            yield

    def _no_token(self, place: str, fault: Fault) -> Exception:
        self.model.files.check()
        return FloatingPointError(f"At {place}: {explain(self.model, fault)}")

    def _rope_length(self, request: Request) -> int:
        rule = self.model.length_rule
        return rule.rope_length(request.num_prompt_tokens, request.length) if rule else 0

    def _allocate(self, lengths: list[int]) -> tuple[PagePool, list[range]]:
        if (limit := self.model.max_length) and max(lengths) > limit:
            raise ValueError(
                f"This model serves {limit} tokens, and not {max(lengths)}. "
                "Ask for fewer tokens. If it has a RoPE, you may instead give a larger context_length."
            )
        size = page_size_for(self.model)
        bounds = [0, *accumulate(-(-length // size) for length in lengths)]
        needed = bounds[-1] * size * sum(spec.bytes_per_token for spec in self.model.cache_specs.values())
        if self.model.context.device.type == "cpu" and needed > (memory := machine.usable_memory().total):
            raise MemoryError(f"The cache for {sum(lengths)} tokens would take {needed} bytes, of {memory} in all.")
        with self._lock:
            if self.model.pager:
                self.model.pager.leave_for_cache(needed)
            pool = PagePool(self.model, bounds[-1], size)
            self._bound_pool = pool
        return pool, [range(*span) for span in pairwise(bounds)]

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        try:
            prompt = [operator.index(token) for token in token_ids]
        except TypeError:
            raise TypeError(f"A prompt must be a sequence of token ids, not {token_ids!r:.60}.") from None
        if not prompt:
            raise ValueError("A prompt needs at least one token.")
        for token in prompt:
            if not 0 <= token < self.model.vocab_size:
                raise ValueError(f"Token id {token} is outside the vocabulary of {self.model.vocab_size}.")
        return prompt

    def _checked_audio(self, features: Tensor | None) -> Tensor | None:
        encoder = self.model.audio_encoder
        if encoder is None and features is not None:
            raise ValueError("This model takes no audio.")
        if encoder and features is None:
            raise UnsupportedError("This model needs a recording for each prompt. Serve it, or give Runner its audio.")
        if encoder and (refusal := encoder.window.refusal(features)):
            raise ValueError(refusal)
        return features


def _check_max_tokens(max_tokens: int) -> None:
    if max_tokens < 0:
        raise ValueError(f"max_tokens is {max_tokens}, but cannot be negative.")


def declared_dtype(config: Config) -> torch.dtype:
    """The dtype that a checkpoint asks to be run in."""
    if not config.has("dtype") and not config.has("torch_dtype") and config.has("text_config"):
        config = config.section("text_config")
    key = config.first_of("dtype", "torch_dtype")
    name = config.text(key, "float32")
    if name not in _DTYPES:
        raise config.invalid(key, f"ATOM runs only in {', '.join(_DTYPES)}")
    return _DTYPES[name]


def _stop_ids(folder: Path) -> set[int]:
    for file in (folder / GENERATION_CONFIG, folder / CONFIG):
        declared = read_json(file).get("eos_token_id") if file.exists() else None
        if declared is not None:
            ids = declared if isinstance(declared, list) else [declared]
            if not all(isinstance(token, int) for token in ids):
                raise cannot_load(f"in {file}, eos_token_id is {declared!r}", "Make it a token id, or a list of them.")
            return set(ids)
    return set()
