"""What a host and the decode loop tell each other."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from atom_core.kernels.sampling import Rules
from atom_core.runtime.grammar import Grammar, Mask
from atom_core.runtime.lora import Lora
from atom_core.runtime.sampling import Fault, Logprobs, Sampling
from atom_core.runtime.state import MAX_VERIFIED_TOKENS
from atom_core.speculation.copies import Cursor

Pages = Sequence[int] | NDArray[Any]


@dataclass(eq=False)
class Image:
    """One image of a prompt."""

    spans: Sequence[range]
    """The positions that its embeddings take."""
    embeddings: Tensor | None = None
    """The vision encoder's rows. The host sets them for any step that reaches a span."""


class PromptQuery(NamedTuple):
    """Asks for logprobs at each position of a prompt, from `first` to the last but one."""

    first: int
    asked: NDArray[Any]
    """As `Request.asked`, or a row of those for each position."""


@dataclass(eq=False)
class Request:
    """A running request. One that is preempted comes back as a new one, with its output among its `tokens`."""

    tokens: InitVar[Sequence[int] | NDArray[Any]]
    num_prompt_tokens: int
    max_length: int
    """Of the prompt and the output together."""
    pages: Sequence[Pages]
    """A page table for each of the loop's groups of caches. The host extends them."""
    num_computed: int = 0
    """How many of its tokens the caches hold. The loop advances it, and the host may correct it."""
    row: int = 0
    """For a drafter: a number up to the host's most requests, which no other running request has."""
    sampling: Sampling | None = None
    """None for a request that only wants hidden states."""
    stop_tokens: Collection[int] = ()
    """Each ends a burst. The host itself decides whether the request has ended."""
    has_processor: bool = False
    """Whether the sampler's `processor` changes its scores."""
    asked: NDArray[Any] | None = None
    """The logprobs to report beside each new token's own: token ids, or TOP. None reports none at all."""
    wants_hidden: bool = False
    """Whether its outcomes have `hidden`."""
    prompt_queries: Sequence[PromptQuery] = ()
    lora: Lora | None = None
    scope: Hashable = field(default_factory=object)
    """Requests with an equal one share what they teach the drafter, as they would share a prefix cache."""
    images: Sequence[Image] = ()
    audio: Tensor | None = None
    """Its recording's features, for a model that takes audio. They are encoded whenever `num_computed` is 0."""
    prompt_positions: Tensor | None = None
    """[axes, prompt tokens], for a model that places images along several axes."""
    position_shift: int = 0
    """The position of any other token, less its index."""
    token_types: Tensor | None = None
    """[prompt tokens], for `Step.token_types`."""

    token_ids: NDArray[np.int32] = field(init=False)
    """The first `length` are its tokens. Any drafts follow them."""
    length: int = field(init=False)
    is_followed: bool = field(init=False, default=False)
    """Whether a drafter's state for its `row` is that of its newest token. It is not before its first, or in a rest."""
    cursor: Cursor = field(init=False, default_factory=Cursor)
    """For its default drafts."""
    rules: Rules | None = field(init=False, default=None)
    fault: Fault | None = field(init=False, default=None)
    """One that a burst has met after some tokens. It is the outcome of the next step."""
    prompt_logprobs: list[list[Logprobs]] = field(init=False)
    """The pieces so far, for each of `prompt_queries`."""

    def __post_init__(self, tokens: Sequence[int] | NDArray[Any]) -> None:
        self.length = len(tokens)
        self.token_ids = np.zeros(max(self.max_length, self.length) + MAX_VERIFIED_TOKENS, np.int32)
        self.token_ids[: self.length] = tokens
        self.prompt_logprobs = [[] for _ in self.prompt_queries]

    def put(self, start: int, tokens: Sequence[int]) -> None:
        """Gives it the tokens from `start` on. A host calls this for those that were chosen elsewhere."""
        self.token_ids[start : start + len(tokens)] = tokens
        self.length = max(self.length, start + len(tokens))


class Work(NamedTuple):
    """A request's part of a step. If that reaches its newest token, it gets at least one more."""

    request: Request
    num_tokens: int
    """How many to compute, drafts included."""
    drafts: Sequence[int] = ()
    masks: Sequence[Mask] | NDArray[np.int32] | None = None
    """A grammar's: for the next token, and after each draft."""
    grammar: Grammar | None = None
    """The one that has made `masks`, if the loop may follow it. Without it, a step with masks is no burst."""


@dataclass(eq=False)
class Outcome:
    """What a step gave a request."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    """One row for each token, if the request has `asked`."""
    hidden: list[Tensor] = field(default_factory=list)
    """For each token, the hidden state [hidden_size] that it was chosen from, if the request `wants_hidden`."""
    prompt_logprobs: list[tuple[PromptQuery, Logprobs]] = field(default_factory=list)
    """Once the prompt is whole, each of `prompt_queries`, with a row for each of its positions that was computed."""
    fault: Fault | None = None
    """Why the request must fail. It then has no tokens."""
