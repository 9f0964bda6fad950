"""Greedy generation and logits, with no host."""

import contextlib
import logging
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from pathlib import Path

import torch
from torch import Tensor

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG, GENERATION_CONFIG
from atom_core.checkpoint.plan import plan_load
from atom_core.errors import cannot_load
from atom_core.runtime.budget import logit_rows
from atom_core.settings import Settings
from atom_core.standalone.pages import Chunk, PagePool, page_size_for

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Runner:
    """Runs a checkpoint, from a folder, a GGUF file or a hub name, with no host.

    Threads and live streams take turns.
    `dtype` is that of the activations and the cache, by default the checkpoint's. Weights keep their stored type.
    `context_length` lets dynamic RoPE and LongRoPE go beyond their original context. It changes no answer within that.
    Logits that are not finite raise FloatingPointError, and a weight file that changes in use CheckpointError.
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
        self._stop_ids = _stop_ids(folder)
        self._lock = threading.Lock()
        self._bound_pool: PagePool | None = None
        logger.info("Running %s with the kernels %s", type(self.model).__name__, self.model.context.kernels.describe())

    @torch.inference_mode()
    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """[tokens, vocabulary] in float32: the scores of the token after each one."""
        prompt = self._checked(token_ids)
        pool, (pages,) = self._allocate([len(prompt)])
        logits = torch.empty(len(prompt), self.model.vocab_size, dtype=torch.float32)
        positions = range(len(prompt))
        with self._using(pool):
            for hidden in self._prefill(pool, prompt, pages, len(prompt)):
                for own_positions, piece in self._logits_in_pieces(hidden, "position", positions):
                    logits[own_positions[0] : own_positions[-1] + 1] = piece
                positions = positions[len(hidden) :]
        return logits

    def generate(self, prompts: Sequence[Sequence[int]], max_tokens: int) -> list[list[int]]:
        """Each prompt's greedy continuation. It ends after `max_tokens`, or with an end-of-sequence token."""
        _check_max_tokens(max_tokens)
        checked = {index: self._checked(prompt) for index, prompt in enumerate(prompts)}
        outputs: list[list[int]] = [[] for _ in checked]
        waiting = iter(checked.items())
        while batch := dict(islice(waiting, self.model.context.max_tokens)):
            for new_tokens in self._steps(batch, max_tokens):
                for index, token in new_tokens.items():
                    outputs[index].append(token)
        return outputs

    def stream(self, prompt: Sequence[int], max_tokens: int) -> Iterator[int]:
        """As `generate`, for one prompt and a token at a time."""
        _check_max_tokens(max_tokens)
        return (new_tokens[0] for new_tokens in self._steps({0: self._checked(prompt)}, max_tokens))

    @torch.inference_mode()
    def _steps(self, prompts: Mapping[int, list[int]], max_tokens: int) -> Iterator[dict[int, int]]:
        """After each step, the new token of each prompt that was still running, under that prompt's key."""
        if max_tokens == 0:
            return
        pool, page_ranges = self._allocate([len(prompt) + max_tokens for prompt in prompts.values()])
        pages = dict(zip(prompts, page_ranges, strict=True))
        texts = {index: list(prompt) for index, prompt in prompts.items()}
        # The RoPE length that each one's cache was computed with.
        cached: dict[int, int] = {}
        for _ in range(max_tokens):
            new_tokens: dict[int, int] = {}
            decodes: dict[int, Chunk] = {}
            for index, text in texts.items():
                rope_length = self._rope_length(len(prompts[index]), len(text))
                if cached.get(index) == rope_length:
                    decodes[index] = Chunk(text[-1:], len(text) - 1, pages[index])
                    continue
                cached[index] = rope_length
                with self._using(pool), self.model.holding_threads():
                    *_, hidden = self._prefill(pool, text, pages[index], len(prompts[index]))
                    new_tokens |= self._greedy(hidden[-1:], [index])
            if decodes:
                with self._using(pool), self.model.holding_threads():
                    hidden = torch.cat(list(pool.run(list(decodes.values()))))
                    new_tokens |= self._greedy(hidden, list(decodes))
            yield new_tokens
            for index, token in new_tokens.items():
                texts[index].append(token)
                if token in self._stop_ids:
                    del texts[index]
            if not texts:
                break

    @contextlib.contextmanager
    def _using(self, pool: PagePool) -> Iterator[None]:
        """The model has one set of buffers and of bound caches, so calls and live streams take turns."""
        with self._lock:
            if self._bound_pool is not pool:
                pool.bind()
                self._bound_pool = pool
            yield

    def _greedy(self, hidden: Tensor, prompt_indexes: Sequence[int]) -> dict[int, int]:
        tokens: dict[int, int] = {}
        for indexes, logits in self._logits_in_pieces(hidden, "prompt", prompt_indexes):
            tokens.update(zip(indexes, logits.argmax(-1).tolist(), strict=True))
        return tokens

    def _logits_in_pieces(
        self, hidden: Tensor, row_kind: str, row_numbers: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Finite logits, each piece with the numbers of its rows."""
        start = 0
        for piece in hidden.split(logit_rows(self.model.vocab_size)):
            numbers = row_numbers[start : start + len(piece)]
            logits = self.model.logits(piece)
            self._require_finite(logits, row_kind, numbers)
            yield numbers, logits
            start += len(piece)

    def _require_finite(self, logits: Tensor, row_kind: str, row_numbers: Sequence[int]) -> None:
        is_finite = logits.isfinite().all(-1).tolist()
        if not all(is_finite):
            self.model.files.check()
            first = row_numbers[is_finite.index(False)]
            raise FloatingPointError(f"At {row_kind} {first}: {self.model.explain_non_finite()}")

    def _prefill(self, pool: PagePool, text: list[int], pages: range, num_prompt_tokens: int) -> Iterator[Tensor]:
        size = self.model.context.max_tokens
        rope_length = self._rope_length(num_prompt_tokens, len(text))
        for start in range(0, len(text), size):
            yield from pool.run([Chunk(text[start : start + size], start, pages, rope_length=rope_length)])

    def _rope_length(self, num_prompt_tokens: int, num_tokens: int) -> int:
        rule = self.model.length_rule
        return rule.rope_length(num_prompt_tokens, num_tokens) if rule else 0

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
