import logging
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from pathlib import Path

import torch
from torch import Tensor

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import CONFIG, GENERATION_CONFIG, locate, read_json
from atom_core.checkpoint.plan import plan_load
from atom_core.errors import CheckpointError
from atom_core.settings import Settings
from atom_core.standalone.pages import Chunk, PagePool, page_size_for

logger = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Runner:
    """Runs a checkpoint, from a folder or a hub name, with no host. Use it from one thread at a time.

    `dtype` is that of the activations and the cache, by default the checkpoint's. Weights keep their stored type.
    """

    def __init__(self, model: str | Path, dtype: torch.dtype | None = None) -> None:
        folder = locate(model, weights=False)
        config = Config.read(folder)
        device = "cuda" if Settings.from_environment().gpu and torch.cuda.is_available() else "cpu"
        # Never selected, so a Runner can share a process with any host.
        self.model = Backbone(device=device, images=False).build(config, dtype or declared_dtype(config))
        plan_load(self.model, locate(model)).bind(self.model.context.device)
        self._stop_ids = _stop_ids(folder)
        logger.info("Running %s with the kernels %s", type(self.model).__name__, self.model.context.kernels.describe())

    @torch.inference_mode()
    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """[tokens, vocabulary] in float32: the scores of the token after each one."""
        prompt = self._checked(token_ids)
        pool, (pages,) = self._allocate([len(prompt)])
        return torch.cat([self.model.logits(hidden).cpu() for hidden in self._prefill(pool, prompt, pages)])

    def generate(self, prompts: Sequence[Sequence[int]], max_tokens: int) -> list[list[int]]:
        """Each prompt's greedy continuation. It ends after `max_tokens`, or with an end-of-sequence token."""
        if max_tokens < 0:
            raise ValueError(f"max_tokens is {max_tokens}, but cannot be negative.")
        checked = [self._checked(prompt) for prompt in prompts]
        if max_tokens == 0:
            return [[] for _ in checked]
        together = self.model.context.max_tokens
        batches = (checked[first : first + together] for first in range(0, len(checked), together))
        return [output for batch in batches for output in deque(self._steps(batch, max_tokens), maxlen=1)[0]]

    def stream(self, prompt: Sequence[int], max_tokens: int) -> Iterator[int]:
        """As `generate`, for one prompt and a token at a time."""
        return (outputs[0][-1] for outputs in islice(self._steps([self._checked(prompt)], max_tokens), max_tokens))

    @torch.inference_mode()
    def _steps(self, prompts: list[list[int]], max_tokens: int) -> Iterator[list[list[int]]]:
        """The outputs so far, after each step."""
        pool, pages = self._allocate([len(prompt) + max_tokens for prompt in prompts])
        outputs = []
        for prompt, own_pages in zip(prompts, pages, strict=True):
            *_, hidden = self._prefill(pool, prompt, own_pages)
            outputs.append(self._greedy(hidden[-1:]))
        yield outputs
        for generated in range(1, max_tokens):
            running = [i for i, output in enumerate(outputs) if output[-1] not in self._stop_ids]
            if not running:
                break
            chunks = [Chunk(outputs[i][-1:], len(prompts[i]) + generated - 1, pages[i]) for i in running]
            for i, token in zip(running, self._greedy(torch.cat(list(pool.run(chunks)))), strict=True):
                outputs[i].append(token)
            yield outputs

    def _greedy(self, hidden: Tensor) -> list[int]:
        return self.model.logits(hidden).argmax(-1).tolist()

    def _prefill(self, pool: PagePool, prompt: list[int], pages: range) -> Iterator[Tensor]:
        size = self.model.context.max_tokens
        for start in range(0, len(prompt), size):
            yield from pool.run([Chunk(prompt[start : start + size], start, pages)])

    def _allocate(self, lengths: list[int]) -> tuple[PagePool, list[range]]:
        size = page_size_for(self.model)
        bounds = [0, *accumulate(-(-length // size) for length in lengths)]
        needed = bounds[-1] * size * sum(spec.bytes_per_token for spec in self.model.cache_specs.values())
        if self.model.context.device.type == "cpu" and needed > (memory := machine.usable_memory().total):
            raise MemoryError(f"The cache for {sum(lengths)} tokens would take {needed} bytes, of {memory} in all.")
        return PagePool(self.model, bounds[-1], size), [range(*span) for span in pairwise(bounds)]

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


def declared_dtype(config: Config) -> torch.dtype:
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
                raise CheckpointError(
                    f"{file}: eos_token_id is {declared!r}, but must be a token id or a list of them."
                )
            return set(ids)
    return set()
