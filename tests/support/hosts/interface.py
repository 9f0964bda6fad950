"""What the drivers of both hosts offer.

Each driver module has:

- `engine(model, **options)`, a context manager for an `Engine`. The options are the keys of its `OPTIONS`, `tokenizer`,
  `overrides`, `drafts`, `loras` and `disk`. What only one host has goes under its name, as in `sglang={"pp_size": 2}`.
- `server(model, *flags, log, **variables)`, a context manager for an openai client, and `serve_command(model, *flags)`.
- `TINY_FLAGS`, with which a server takes a tiny model, and `complete(client, token_ids, max_tokens)` for such a server.
- `RequestError` and `ComputeError`: what a refused request raises, and what a failed one raises.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class Drafts(NamedTuple):
    method: str
    """One of mtp, eagle3, draft_model and ngram."""
    count: int = 3
    model: Path | None = None


class Disk(NamedTuple):
    """A prompt cache on disk."""

    root: Path
    max_bytes: int = 10**9


@dataclass
class Output:
    """One completion. Logprobs are empty unless they were asked for, and a prompt's begin at its second token."""

    tokens: list[int]
    text: str
    num_prompt_tokens: int
    num_cached_tokens: int
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    prompt_logprobs: list[float]
    prompt_top_logprobs: list[dict[int, float]]
    native: Any


class Counts(NamedTuple):
    """What an engine has done so far. Subtract earlier counts for what it did since."""

    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def acceptance(self):
        return self.accepted / self.drafted


class Engine(ABC):
    """A running engine. `native` is the host's own, for what only that host has."""

    def __init__(self, native):
        self.native = native

    @abstractmethod
    def generate(self, prompts, max_tokens, *, logprobs=None, prompt_logprobs=None, loras=None, salt=None, **sampling):
        """An `Output` for each sample of each prompt, greedy by default.

        `logprobs` and `prompt_logprobs` count the alternatives. `loras` names an adapter, or None, for each prompt.
        `sampling` has the names of vLLM's `SamplingParams`, `regex` and `json_schema`.
        """

    @abstractmethod
    def chat(self, messages, max_tokens, **sampling):
        """The greedy `Output` for one conversation, which may have images."""

    @abstractmethod
    def embed(self, inputs):
        """A vector for each text or list of token ids."""

    @abstractmethod
    def classify(self, inputs, loras=None):
        """The labels' logits for each list of token ids."""

    @abstractmethod
    def classify_tokens(self, inputs, loras=None):
        """The logits [tokens, labels] of each text or list of token ids."""

    @abstractmethod
    def score(self, query, documents):
        """A reranker's score for each document."""

    @abstractmethod
    def load_lora(self, name, folder):
        """Gives the name to the adapter that is in the folder now."""

    @abstractmethod
    def reset_prefix_cache(self):
        """Whether that succeeded."""

    @abstractmethod
    def forget(self):
        """Lets the writes to a prompt cache on disk end, and empties the cache in memory."""

    @abstractmethod
    def counts(self):
        """The `Counts` since the start."""

    @property
    @abstractmethod
    def dtype(self): ...

    @property
    @abstractmethod
    def context_length(self): ...

    @property
    @abstractmethod
    def longest_input(self):
        """Of a model that embeds or classifies."""

    @property
    @abstractmethod
    def served_name(self): ...

    @property
    @abstractmethod
    def on_transformers(self): ...

    @property
    @abstractmethod
    def has_drafter(self): ...


def tokens_of(outputs):
    return [output.tokens for output in outputs]
